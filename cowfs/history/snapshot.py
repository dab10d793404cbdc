"""Reconstructs the workspace at a point, from the present files and the pre-images of all later changes."""

from collections.abc import Iterator
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.history.live import Live
from cowfs.history.versions import Version, before
from cowfs.store.records import ROOT, Change, damaged
from cowfs.store.store import Store
from cowfs.tree.nodes import Node


class FoundVersion(NamedTuple):
    """A file or directory as it was at the snapshot's point."""

    oid: int  # 0 if the history has no record of it.
    version: Version


class ChangesSince:
    """An index of the changes from a point on. It holds no nodes, so it can outlive a query."""

    def __init__(self, point: int) -> None:
        self.point = self.reached = point
        self.first: dict[int, int] = {}  # the seq of each object's first change
        # By directory: the oid that each changed name had at the point, or 0 if the name was free.
        self.held: dict[int, dict[bytes, int]] = {}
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
            # With RENAME_EXCHANGE, the first record's new name is the second record's old name.
            if name not in held or (change.joined and change.unlinked == self._just_taken):
                held[name] = change.oid
        self._just_taken = None
        if change.linked and change.linked[1] not in self.held.setdefault(change.linked[0], {}):
            self.held[change.linked[0]][change.linked[1]] = 0
            self._just_taken = change.linked


class Snapshot:
    """The workspace as it was at a point."""

    def __init__(self, store: Store, live: Live, point: int, since: ChangesSince | None = None) -> None:
        """If `since` is given, the caller must keep it up to date: only it knows which records are final."""
        self._store = store
        self._live = live
        self.since = since or ChangesSince(point)
        if since is None:
            self.since.catch_up(store, store.state.clock)

    def node_of(self, directory: FoundVersion) -> Node | None:
        """The directory as it is now, if it is still there."""
        return directory.version.node or self._live.directory(directory.oid)

    def first_change(self, oid: int) -> Change:
        change = self._store.change(self.since.first[oid])
        if change is None:
            raise damaged(f"change {self.since.first[oid]} is missing")
        return change

    def child(self, directory: FoundVersion, name: bytes) -> FoundVersion | None:
        oid = self.since.held.get(directory.oid, {}).get(name)
        if oid is None:
            node = self.node_of(directory)
            entry = node and self._live.child(node, name)
            if not entry:
                return None
            oid = self._live.oid_of(directory.oid, entry)
            if oid not in self.since.first and entry.node.kind != S_IFDIR:
                # The history may know this file only by another hard link, which has been removed since.
                oid = self.since.linked.get(entry.info.st_ino, oid)
            if oid not in self.since.first:
                return FoundVersion(oid, Version(self._live.meta(entry.node), node=entry.node))
        version = before(self.first_change(oid)) if oid else None
        return FoundVersion(oid, version) if version else None

    def root(self) -> FoundVersion:
        node = self._live.tree.root
        was = before(self.first_change(ROOT)) if ROOT in self.since.first else None
        return FoundVersion(ROOT, was or Version(self._live.meta(node), node=node))

    def parent_of(self, path: bytes) -> tuple[FoundVersion | None, bytes]:
        """The directory that held `path`, and its name in there."""
        *above, last = self._live.tree.split(path) or [b""]
        found: FoundVersion | None = self.root()
        for name in above:
            found = found and self.child(found, name)
            if found is None or found.version.kind != S_IFDIR:
                return None, last
        return found, last

    def find(self, path: bytes) -> FoundVersion | None:
        directory, name = self.parent_of(path)
        return self.child(directory, name) if directory and name else directory

    def names_in(self, directory: FoundVersion) -> list[bytes]:
        """Returns, sorted, every name that the directory may have had.

        `child` tells which of them existed.
        """
        node = self.node_of(directory)
        return sorted({*(self._live.listing(node) if node else ()), *self.since.held.get(directory.oid, ())})

    def files_under(self, directory: FoundVersion, prefix: bytes) -> Iterator[tuple[bytes, FoundVersion]]:
        for name in self.names_in(directory):
            if found := self.child(directory, name):
                if found.version.kind == S_IFDIR:
                    yield from self.files_under(found, prefix + b"/" + name)
                else:
                    yield prefix + b"/" + name, found
