"""Record locks that processes hold underneath the mount.

The kernel keeps a FUSE mount's locks apart from those on the real files. A program on the mount would take
itself for a database's only user, and SQLite then deletes the log of the other.
"""

import contextlib
import os
from stat import S_IFREG

from cowfs import units
from cowfs.linux.open_files.probes import holder_of as holder_of
from cowfs.tree.nodes import READ, Node, Tree

_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def holder_of_file(tree: Tree, node: Node, info: os.stat_result) -> int | None:
    # Opening an unreadable file would lend it permissions, and so change it.
    if node.kind != S_IFREG or (node.access < READ and not info.st_mode & 0o400):
        return None
    try:
        return holder_of(tree.fd(node, READ))
    except OSError:
        return None


def holder_of_unit(tree: Tree, directory: Node, name: bytes, size: int) -> int | None:
    """Looks at the file on which the users of a database lock, if `name` would be a part of one."""
    for kind in units.kinds_for_file(name, size):
        if lock_file := kind.lock_file(name):
            with contextlib.suppress(OSError):
                fd = os.open(lock_file, _OPEN_FLAGS, dir_fd=tree.fd(directory))
                pid = holder_of(fd)
                os.close(fd)
                if pid is not None:
                    return pid
    return None
