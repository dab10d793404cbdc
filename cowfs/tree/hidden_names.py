"""Names that NFS, SMB and libfuse give to a file that is deleted while it is open.

The daemon keeps a deleted file open until the kernel forgets it, a moment after the unlink unless a program
has it open too. During that moment the hidden name keeps its directory from being removed.
"""

import time

from cowfs.tree.nodes import Node, Tree

_PREFIXES = (b".nfs", b".fuse_hidden", b".__smb")
_PATIENCE_SECONDS = 2


def is_hidden(name: bytes) -> bool:
    return name.startswith(_PREFIXES)


class HiddenNames:
    """Delays an rmdir while the directory contains nothing but hidden names."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._deadlines: dict[int, float] = {}  # by the id of each directory that is being waited for

    def are_about_to_go(self, directory: Node) -> bool:
        """Whether an rmdir should be tried again in a moment. After _PATIENCE_SECONDS the answer is False."""
        if self._tree.is_local(directory):
            return False
        now = time.monotonic()
        deadline = self._deadlines.pop(directory.id, now + _PATIENCE_SECONDS)
        try:
            names = self._tree.listing(directory)
        except OSError:
            return False
        if not names or not all(map(is_hidden, names)) or now > deadline:
            return False
        self._deadlines[directory.id] = deadline
        return True
