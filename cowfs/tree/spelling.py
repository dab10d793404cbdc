"""How a name is spelled on a disk that ignores case. History must have that spelling, not the caller's."""

import os
import unicodedata

from cowfs.tree.nodes import Node, Tree, stamp_of


def _folded(name: bytes) -> str:
    return unicodedata.normalize("NFD", os.fsdecode(name)).casefold()


class Spellings:
    """Callers hold the lock."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._listed = (0, 0)  # the id and stamp of the directory that `_by_folded` was made from
        self._by_folded: dict[str, list[bytes]] = {}

    def on_disk(self, directory: Node, name: bytes) -> bytes:
        """`name` itself, unless the disk takes it for an entry that is spelled differently."""
        # A directory that is known to ignore case is never watched, and nor is one on a shared filesystem.
        if (
            directory.watch >= 0
            or name in (directory.children or ())
            or name in (directory.attached_roots or ())
        ):
            return name
        other_case = os.fsencode(os.fsdecode(name).swapcase())
        try:
            fd = self._tree.fd(directory)
            if other_case == name or not all(_exists(fd, each) for each in (name, other_case)):
                return name
            spellings = self._spellings(directory, _folded(name))
        except OSError:
            return name
        return spellings[0] if len(spellings) == 1 else name

    def _spellings(self, directory: Node, folded: str) -> list[bytes]:
        version = directory.id, stamp_of(self._tree.stat(directory))
        if version != self._listed or folded not in self._by_folded:
            self._listed, self._by_folded = version, {}
            for name in self._tree.listing(directory):
                self._by_folded.setdefault(_folded(name), []).append(name)
        return self._by_folded.get(folded, [])


def _exists(directory: int, name: bytes) -> bool:
    return os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False)
