"""The whole workspace at a point: what is there now, with every later change laid back over it."""

from collections import defaultdict
from collections.abc import Iterator
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.history.live import Live
from cowfs.history.versions import Version, before
from cowfs.store.records import ROOT, Change
from cowfs.store.store import Store
from cowfs.tree.nodes import Node


class Found(NamedTuple):
    oid: int  # 0 if history has never met it
    version: Version


class Snapshot:
    def __init__(self, store: Store, live: Live, point: int) -> None:
        self._live = live
        self._first: dict[int, Change] = {}
        self._held: defaultdict[int, dict[bytes, int]] = defaultdict(dict)  # 0 for a name that was free
        just_taken = None
        for change in store.changes(point):
            self._first.setdefault(change.oid, change)
            if change.unlinked:
                directory, name = change.unlinked
                # In an exchange, the first record's new name is the second's old one.
                if name not in self._held[directory] or (change.joined and change.unlinked == just_taken):
                    self._held[directory][name] = change.oid
            just_taken = None
            if change.linked and change.linked[1] not in self._held[change.linked[0]]:
                self._held[change.linked[0]][change.linked[1]] = 0
                just_taken = change.linked

    def _node(self, directory: Found) -> Node | None:
        return directory.version.node or self._live.directory(directory.oid)

    def child(self, directory: Found, name: bytes) -> Found | None:
        oid = self._held[directory.oid].get(name) if directory.oid else None
        if oid is None:
            node = self._node(directory)
            entry = node and self._live.child(node, name)
            if not entry:
                return None
            oid = self._live.oid_of(directory.oid, entry)
            if oid not in self._first:
                return Found(oid, Version(self._live.meta(entry.node), node=entry.node))
        version = before(self._first[oid]) if oid else None
        return Found(oid, version) if version else None

    def find(self, path: bytes) -> Found | None:
        root = self._live.tree.root
        found: Found | None = Found(ROOT, Version(self._live.meta(root), node=root))
        for name in path.split(b"/"):
            if found is None or found.version.kind != S_IFDIR:
                return None
            found = self.child(found, name)
        return found

    def files_under(self, directory: Found, prefix: bytes) -> Iterator[tuple[bytes, Found]]:
        node = self._node(directory)
        names = {
            *(self._live.listing(node) if node else ()),
            *(self._held[directory.oid] if directory.oid else ()),
        }
        for name in sorted(names):
            if found := self.child(directory, name):
                if found.version.kind == S_IFDIR:
                    yield from self.files_under(found, prefix + b"/" + name)
                else:
                    yield prefix + b"/" + name, found
