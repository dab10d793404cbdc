"""Searches the real tree for the files and directories that have changed since a given time.

Every change to an inode moves its ctime, which no program can set back. The search reads no contents.
"""

import os
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_ISDIR
from typing import NamedTuple

from cowfs.history.live import Live
from cowfs.store.keys import name_key
from cowfs.store.records import ROOT, Meta, meta_of
from cowfs.text.rebuildable import CACHE_TAG, VENV_CONFIG
from cowfs.tree.nodes import Node

_NAMES_PER_LOCK = 256
_Directory = tuple[Node, os.stat_result, bytes, int]  # with its path and its oid


class Found(NamedTuple):
    """A name whose ctime is newer than the time that was asked for."""

    path: bytes
    meta: Meta
    oid: int  # the object that the history has under this name, or 0
    is_root: bool = False  # the workspace itself, or a further root
    is_absent: bool = False  # `path` does not exist, and the rest describes the nearest directory above it


class TreeSearch:
    """One search. `is_skipped(path, is_directory)` leaves out a file, or a whole directory."""

    def __init__(self, live: Live, since: int, is_skipped: Callable[[bytes, bool], bool]) -> None:
        self._live = live
        self._since = since
        self._is_skipped = is_skipped
        self.unsearched: list[tuple[bytes, str]] = []  # directories, each with the cause

    def from_path(self, path: bytes) -> Iterator[Found]:
        """Searches at and below `path`, without entering another root."""
        live = self._live
        node, oid = live.tree.root, ROOT
        for name in live.tree.split(path):
            entry = live.child(node, name) if node.kind == S_IFDIR else None
            if entry is None:
                yield from self._if_newer(node, live.stat(node), path, oid, is_absent=True)
                return
            node, oid = entry.node, self._oid(oid, name)
        if node.kind != S_IFDIR:
            yield from self._if_newer(node, live.stat(node), path, oid)
            return
        waiting: list[_Directory] = [(node, live.stat(node), path, oid)]
        while waiting:
            node, info, path, oid = directory = waiting.pop()
            try:
                yield from self._directory(directory, waiting)
            except OSError as error:
                # A `lost+found` that only root can list must not make every restore partial.
                if not isinstance(error, PermissionError) or info.st_ctime_ns > self._since:
                    self.unsearched.append((path, error.strerror or ""))

    def _oid(self, directory: int, name: bytes) -> int:
        return directory and self._live.store.id_at(name_key((directory, name)))

    def _is_root(self, node: Node) -> bool:
        tree = self._live.tree
        return node is tree.root or (node.parent is tree.root and node.name.split(b"/")[0] == b"..")

    def _if_newer(
        self, node: Node, info: os.stat_result, path: bytes, oid: int, is_absent: bool = False
    ) -> Iterator[Found]:
        if info.st_ctime_ns > self._since:
            yield Found(path, meta_of(info, None), oid, self._is_root(node), is_absent)

    def _directory(self, directory: _Directory, waiting: list[_Directory]) -> Iterator[Found]:
        """Yields the directory itself and its files, and adds its subdirectories to `waiting`."""
        live, since, (parent, parent_info, path, oid) = self._live, self._since, directory
        names = live.listing(parent)
        if CACHE_TAG in names and VENV_CONFIG not in names and not self._is_root(parent):
            return
        yield from self._if_newer(parent, parent_info, path, oid)
        prefix = path + b"/" if path else b""
        for start in range(0, len(names), _NAMES_PER_LOCK):
            for name, info in live.stat_names(parent, names[start : start + _NAMES_PER_LOCK]):
                if not S_ISDIR(info.st_mode):
                    if info.st_ctime_ns > since and not self._is_skipped(prefix + name, False):
                        yield Found(prefix + name, meta_of(info, None), self._oid(oid, name))
                elif not self._is_skipped(prefix + name, True) and (node := self._enter(parent, name)):
                    if info.st_dev == parent_info.st_dev or live.is_local(node):
                        waiting.append((node, info, prefix + name, self._oid(oid, name)))
                    else:
                        self.unsearched.append(
                            (prefix + name, "a network or FUSE filesystem is mounted there")
                        )

    def _enter(self, parent: Node, name: bytes) -> Node | None:
        """None for another root, which is searched by itself, and for the placeholder of a mount or store."""
        entry = self._live.child(parent, name)
        if entry is None or self._is_root(entry.node):
            return None
        is_attached = name in (parent.attached_roots or ())
        return None if is_attached and self._live.tree.id_of(entry.info) != entry.node.id else entry.node
