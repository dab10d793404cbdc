"""Finds the directories that a set of changes touched, and the units that lie in them.

A unit is a group of files that must be restored together, such as a git repository or a database.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from stat import S_IFREG

from cowfs import units
from cowfs.history.chains import NOW
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.store.chunks import Unavailable
from cowfs.store.records import ROOT, Change, Place, meta_of
from cowfs.tree.nodes import Node


class ChangeSite:
    """A directory that holds changes, or lies above one.

    It is identified by its present path, so a directory that was removed and made again is one site.
    """

    __slots__ = ("children", "deltas", "kind", "node", "oid", "parent", "path", "top")

    def __init__(self, parent: "ChangeSite | None", path: bytes, node: Node | None) -> None:
        self.parent = parent
        self.path = path
        self.node = node  # None where it is gone
        self.oid = 0
        self.children: dict[bytes, ChangeSite] = {}
        self.deltas: list[Delta] = []  # The net changes that have a side directly in this directory.
        self.kind: units.Kind | None = None  # Set if the whole directory is a unit.
        self.top: ChangeSite | None = None  # The top directory of the unit that this one is, or lies in.

    def path_of(self, name: bytes) -> bytes:
        return self.path + b"/" + name if self.path else name

    def inner(self, path: bytes) -> bytes:
        """A path at or below this directory, made relative to it."""
        return path[len(self.path) + 1 :] if self.path else path


class Markers:
    """The files by which a site is recognised as a unit.

    Files from before and after the changes count as well as present ones, because a destructive change may
    have removed them.
    """

    def __init__(self, reader: Reader, survey: "UnitSurvey", site: ChangeSite) -> None:
        self._reader = reader
        self._survey = survey
        self._site = site

    @cached_property
    def _past(self) -> dict[bytes, list[Version]]:
        found = defaultdict(list)
        for delta in self._site.deltas:
            for side in (delta.old, delta.new):
                if side and self._survey.site(side.place[0]) is self._site:
                    found[side.place[1]].append(side.version)
        return found

    def entry(self, name: bytes) -> LiveEntry | None:
        return self._reader.live.child(self._site.node, name) if self._site.node else None

    def has(self, name: bytes) -> bool:
        return name in self._site.children or name in self._past or self.entry(name) is not None

    def begins(self, name: bytes, prefix: bytes, offset: int = 0) -> bool:
        entry, read = self.entry(name), self._reader.versions.read
        present = [Version(meta_of(entry.info, None), node=entry.node)] if entry else []
        for version in (*present, *self._past.get(name, ())):
            try:
                if version.kind == S_IFREG and read(version, offset, len(prefix)) == prefix:
                    return True
            except Unavailable:
                continue
        return False

    def names(self) -> Iterable[bytes]:
        return {*self._past, *(self._reader.live.listing(self._site.node) if self._site.node else ())}


class UnitSurvey:
    """The sites of a set of net changes. It reads only directories that hold a change, and their parents."""

    def __init__(self, reader: Reader, deltas: Iterable[Delta]) -> None:
        self._reader = reader
        self.root = ChangeSite(None, b"", reader.live.tree.root)
        self.root.oid = ROOT
        self._sites = {ROOT: self.root}
        self.sites = [self.root]  # parents first
        self._is_classified = False
        for delta in deltas:
            first = delta.old and self.site(delta.old.place[0])
            second = delta.new and self.site(delta.new.place[0])
            if first:
                first.deltas.append(delta)
            if second and second is not first:
                second.deltas.append(delta)
        for site in self.sites:
            self._classify(site)
        self._is_classified = True

    def _classify(self, site: ChangeSite) -> None:
        site.top = above = site.parent and site.parent.top
        # A submodule's git directory is a repository of its own. The one inside `.jj` is not.
        if above is None or above.kind is units.GIT:
            is_named_so = site.path.rpartition(b"/")[2] == b".git"
            site.kind = units.GIT if is_named_so else units.kind_of_directory(self.markers(site))
            site.top = site if site.kind else above

    def markers(self, site: ChangeSite) -> Markers:
        return Markers(self._reader, self, site)

    def site(self, oid: int) -> ChangeSite:
        site = self._sites.get(oid)
        if site is None:
            self._sites[oid] = lost = ChangeSite(None, b"?", None)  # Damaged records may form a ring.
            place = self._reader.chains.place_at(oid, NOW)
            site = self._sites[oid] = self._child(self.site(place[0]), place[1]) if place else lost
            if not site.oid or (site.node and self._reader.live.directory(oid)):
                site.oid = oid
        return site

    def _child(self, parent: ChangeSite, name: bytes) -> ChangeSite:
        if name not in parent.children:
            entry = self._reader.live.child(parent.node, name) if parent.node else None
            node = entry.node if entry and entry.node.children is not None else None
            site = parent.children[name] = ChangeSite(parent, parent.path_of(name), node)
            self.sites.append(site)
            if self._is_classified:
                self._classify(site)
        return parent.children[name]

    def oid_of(self, entry: LiveEntry) -> int:
        """Returns the entry's oid, or 0 if it has no record.

        `Node.oid` is set only once a file is changed.
        """
        return self._reader.live.oid_of(self.directory_oid(entry.parent), entry)

    def directory_oid(self, node: Node) -> int:
        entry = self._reader.live.child(node.parent, node.name) if node.parent and not node.oid else None
        return self.oid_of(entry) if entry else node.oid

    def top_of(self, place: Place) -> ChangeSite | None:
        """Returns the top directory of the unit that the place lies in."""
        return self.site(place[0]).top

    def path(self, place: Place) -> bytes:
        return self.site(place[0]).path_of(place[1])

    def places(self, change: Change) -> Iterator[Place]:
        if change.linked or change.unlinked:
            yield from filter(None, (change.unlinked, change.linked))
        else:
            record = self._reader.chains.object(change.oid)
            yield from record.names or filter(None, [record.last_place])
