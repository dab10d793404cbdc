"""Finds how a name is spelled on a disk that ignores case.

History must record that spelling, not the caller's.
"""

import os
import unicodedata

from cowfs.tree.nodes import Node, Tree, stamp_of


def _caseless(name: bytes) -> str:
    return unicodedata.normalize("NFD", os.fsdecode(name)).casefold()


class Spellings:
    """Looks up spellings, and caches the listing of one directory. Callers hold the gate's lock."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._listed = (0, 0)  # the id and stamp of the directory that `_by_caseless` was made from
        self._by_caseless: dict[str, list[bytes]] = {}

    def on_disk(self, directory: Node, name: bytes) -> bytes:
        """`name` itself, unless the disk takes it for an entry that is spelled differently."""
        # A watched directory is case-sensitive: the watcher skips those that ignore case, and those on a
        # shared filesystem.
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
            spellings = self._spellings(directory, _caseless(name))
        except OSError:
            return name
        return spellings[0] if len(spellings) == 1 else name

    def _spellings(self, directory: Node, caseless: str) -> list[bytes]:
        version = directory.id, stamp_of(self._tree.stat(directory))
        if version != self._listed or caseless not in self._by_caseless:
            self._listed, self._by_caseless = version, {}
            for name in self._tree.listing(directory):
                self._by_caseless.setdefault(_caseless(name), []).append(name)
        return self._by_caseless.get(caseless, [])


def _exists(directory: int, name: bytes) -> bool:
    return os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False)
