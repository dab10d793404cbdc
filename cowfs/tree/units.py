"""The unit that a file of the real directory belongs to. Callers hold the lock."""

import os
from collections.abc import Iterable
from stat import S_ISREG
from typing import NamedTuple

from cowfs import units
from cowfs.tree.nodes import Node, Tree


class Extent(NamedTuple):
    title: str  # "SQLite database", or "file" for one that stands alone
    directory: Node
    names: frozenset[bytes] | None  # in `directory`, taken or not; None for everything beneath it


class _RealDirectory:
    """Makes no nodes, so there are none to let go of afterwards."""

    def __init__(self, tree: Tree, node: Node) -> None:
        self._tree = tree
        self._node = node

    def stat(self, name: bytes) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self._tree.fd(self._node), follow_symlinks=False)
        except OSError:
            return None

    def has(self, name: bytes) -> bool:
        return self.stat(name) is not None

    def begins(self, name: bytes, prefix: bytes) -> bool:
        info = self.stat(name)
        if info is None or not S_ISREG(info.st_mode):
            return False
        try:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._tree.fd(self._node))
            with open(fd, "rb", buffering=0) as file:
                return file.read(len(prefix)) == prefix
        except OSError:
            return False

    def names(self) -> Iterable[bytes]:
        return self._tree.listing(self._node)


def unit_around(tree: Tree, directory: Node, name: bytes) -> Extent:
    """Costs a few `stat` calls for each directory above the file.

    A git directory does not count: git takes no record locks, and its own lock files work across a mount.
    """
    for node in reversed(list(tree.ancestry(directory))):
        kind = units.kind_of_directory(_RealDirectory(tree, node))
        if kind and kind is not units.GIT:
            return Extent(kind.title, node, None)
    real = _RealDirectory(tree, directory)
    info = real.stat(name)
    for kind in units.kinds_for_file(name, info.st_size if info else 0):
        if main := kind.main_file(real, name):
            return Extent(kind.title, directory, frozenset(kind.members(real, main)))
    return Extent("file", directory, frozenset([name]))
