"""The whole workspace at a point: what is there now, with every later change laid back over it."""

from collections.abc import Iterator
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.history.live import Live
from cowfs.history.versions import Version, before
from cowfs.store.records import ROOT, Change, damaged
from cowfs.store.store import Store
from cowfs.tree.nodes import Node


class Found(NamedTuple):
    oid: int  # 0 if history has never met it
    version: Version


class Since:
    """What has changed from a point on. It holds only numbers and names, so it can outlive a query."""

    def __init__(self, point: int) -> None:
        self.point = self.reached = point
        self.first: dict[int, int] = {}  # the seq of each object's first change
        self.held: dict[int, dict[bytes, int]] = {}  # by directory, whose each name was; 0 if it was free
        self.linked: dict[int, int] = {}  # by inode number, the files that had several names
        self._just_taken: object = None

    def catch_up(self, store: Store, end: int) -> None:
        for change in store.changes(self.reached, end):
            self._add(change)
        self.reached = max(self.reached, end)

    def _add(self, change: Change) -> None:
        if change.oid not in self.first:
            self.first[change.oid] = change.seq
            if change.before and change.before.nlink > 1 and change.kind != S_IFDIR:
                self.linked.setdefault(change.before.ino, change.oid)
        if change.unlinked:
            held, name = self.held.setdefault(change.unlinked[0], {}), change.unlinked[1]
            # In an exchange, the first record's new name is the second's old one.
            if name not in held or (change.joined and change.unlinked == self._just_taken):
                held[name] = change.oid
        self._just_taken = None
        if change.linked and change.linked[1] not in self.held.setdefault(change.linked[0], {}):
            self.held[change.linked[0]][change.linked[1]] = 0
            self._just_taken = change.linked


class Snapshot:
    def __init__(self, store: Store, live: Live, point: int, since: Since | None = None) -> None:
        """A `since` is taken as it is: only its keeper knows up to where the records are final."""
        self._store = store
        self._live = live
        self.since = since or Since(point)
        if since is None:
            self.since.catch_up(store, store.state.clock)

    def node_of(self, directory: Found) -> Node | None:
        """The directory as it is now, if it is still there."""
        return directory.version.node or self._live.directory(directory.oid)

    def first_change(self, oid: int) -> Change:
        change = self._store.change(self.since.first[oid])
        if change is None:
            raise damaged(f"change {self.since.first[oid]} is missing")
        return change

    def child(self, directory: Found, name: bytes) -> Found | None:
        oid = self.since.held.get(directory.oid, {}).get(name)
        if oid is None:
            node = self.node_of(directory)
            entry = node and self._live.child(node, name)
            if not entry:
                return None
            oid = self._live.oid_of(directory.oid, entry)
            if oid not in self.since.first and entry.node.kind != S_IFDIR:
                # History may know the file only by another name, which it has lost since.
                oid = self.since.linked.get(entry.info.st_ino, oid)
            if oid not in self.since.first:
                return Found(oid, Version(self._live.meta(entry.node), node=entry.node))
        version = before(self.first_change(oid)) if oid else None
        return Found(oid, version) if version else None

    def root(self) -> Found:
        node = self._live.tree.root
        was = before(self.first_change(ROOT)) if ROOT in self.since.first else None
        return Found(ROOT, was or Version(self._live.meta(node), node=node))

    def parent_of(self, path: bytes) -> tuple[Found | None, bytes]:
        """The directory that held `path`, and its name in there."""
        *above, last = self._live.tree.split(path) or [b""]
        found: Found | None = self.root()
        for name in above:
            found = found and self.child(found, name)
            if found is None or found.version.kind != S_IFDIR:
                return None, last
        return found, last

    def find(self, path: bytes) -> Found | None:
        directory, name = self.parent_of(path)
        return self.child(directory, name) if directory and name else directory

    def names_in(self, directory: Found) -> list[bytes]:
        """Every name that it may have had, in order."""
        node = self.node_of(directory)
        return sorted({*(self._live.listing(node) if node else ()), *self.since.held.get(directory.oid, ())})

    def files_under(self, directory: Found, prefix: bytes) -> Iterator[tuple[bytes, Found]]:
        for name in self.names_in(directory):
            if found := self.child(directory, name):
                if found.version.kind == S_IFDIR:
                    yield from self.files_under(found, prefix + b"/" + name)
                else:
                    yield prefix + b"/" + name, found
