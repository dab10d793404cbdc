"""Computes the net effect of a set of changes: what each name held before them and after them.

A file that was created and deleted again disappears from the result, several renames become one, and an
atomic save becomes a modification. The entry point is `net`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from stat import S_IFDIR, S_IFREG
from typing import Literal

from cowfs.git.index import Neighbours, same_entries
from cowfs.history.chains import Chains
from cowfs.history.versions import Version, Versions, after, before, links_up, same_attributes
from cowfs.store.chunks import Unavailable
from cowfs.store.records import ROOT, Change, Place

Kind = Literal["added", "modified", "deleted", "renamed", "metadata"]
# An edit by another writer: the version that our changes left, and the version that they found next.
OtherEdit = tuple[Version | None, Version | None]
Read = Callable[[Place], bytes | None]  # Reads the file that is at a place now.
_LARGEST_INDEX = 256 << 20


class Side:
    """The old or the new side of a net change: a version of a file, and where it was."""

    __slots__ = ("other_end", "path", "place", "version")

    def __init__(self, place: Place, version: Version, path: bytes = b"") -> None:
        self.place = place
        self.version = version
        self.path = path
        # For a file that was renamed and then deleted, its last place. For a new one, its last place but one.
        self.other_end: Place | None = None


class Delta:
    """One net change. `old` is None for an addition, and `new` is None for a deletion."""

    __slots__ = ("kind", "new", "old", "other_edits", "path", "rewritten")

    def __init__(self, old: Side | None, new: Side | None, kind: Kind | None) -> None:
        self.old = old
        self.new = new
        self.kind = kind  # None if only timestamps differ, including those cached in git's index.
        self.path = b""
        self.rewritten = False  # both sides exist, and their contents differ
        self.other_edits: Sequence[OtherEdit] = ()  # Edits that other writers made in between.


class _Name:
    """One name of an object, followed through renames."""

    __slots__ = ("arrived", "current", "former", "left", "origin")

    def __init__(self, origin: Place | None, when: int) -> None:
        self.origin = origin
        self.current: Place | None = None
        self.former: Place | None = None
        self.left = self.arrived = when


class _Track:
    """The changes of one object, reduced to the first, the last, and what became of its names."""

    __slots__ = ("first", "last", "names", "other_edits", "wrote")

    def __init__(self, change: Change) -> None:
        self.first = self.last = change
        self.names: list[_Name] = []
        self.other_edits: list[tuple[Place | None, OtherEdit]] = []
        self.wrote = False

    def add(self, change: Change, when: int) -> None:
        last, self.last = self.last, change
        self.wrote = self.wrote or change.wrote or change.before is None
        if last is not change and not change.continues and last.after and change.before:
            unbroken = change.kind == S_IFDIR or links_up(last.after, change.before)
            if change.previous != last.seq or not unbroken:
                place = next((name.current for name in self.names if name.current), None)
                self.other_edits.append((place, (after(last), before(change))))
        if change.unlinked:
            name = self._named(change.unlinked, change)
            if name is None:
                self.names.append(name := _Name(change.unlinked, when))
        elif change.linked:
            name = next((each for each in self.names if each.current in (None, change.linked)), None)
            if name is None:
                self.names.append(name := _Name(None, when))
        else:
            return
        name.former, name.current, name.arrived = change.unlinked, change.linked, when

    def _named(self, place: Place, change: Change) -> _Name | None:
        for name in self.names:
            if name.current == place:
                return name
        # An object with one name that we find under another was renamed by someone else in between.
        has_one_name = change.kind == S_IFDIR or (change.before and change.before.nlink == 1)
        may_be_moved = has_one_name and not change.continues
        return next((name for name in self.names if name.current), None) if may_be_moved else None


def _match_up(names: list[_Name]) -> None:
    """Treats hard links as interchangeable: a name that the file had and still has did not move."""
    holders = {name.current: name for name in names if name.current}
    for name in names:
        if name.origin and (holder := holders.get(name.origin)) and holder is not name:
            name.current, holder.current = holder.current, name.current
            name.arrived, holder.arrived = holder.arrived, name.arrived
            holders.update((each.current, each) for each in (name, holder) if each.current)
    gone = [name for name in names if name.origin and not name.current]
    made = [name for name in names if name.current and not name.origin]
    for new, name in zip(made, gone, strict=False):
        name.current, name.arrived, new.current = new.current, new.arrived, None


# (seq, 0 if the name loses an object or 1 if it gains one, side, track). Sorting puts the loss first, as in a
# rename over a file.
_Event = tuple[int, int, Side, _Track]


class _Netting:
    """Turns tracks into deltas. Renames come from one track; all else from the events at each place."""

    def __init__(self, chains: Chains, versions: Versions, read: Read, start: int, end: int) -> None:
        self._read = read
        self._chains = chains
        self._versions = versions
        self._start, self._end = start, end
        self._events: defaultdict[Place, list[_Event]] = defaultdict(list)
        self._other_edits: defaultdict[Place, list[OtherEdit]] = defaultdict(list)
        self.deltas: list[Delta] = []

    def add_object(self, track: _Track) -> None:
        old, last = before(track.first), track.last
        names = track.names
        if len(names) > 1:
            _match_up(names)
        is_alive = last.after is not None or last.linked is not None or last.unlinked is None
        new = after(last) if is_alive else None
        for name in names:
            origin, current = name.origin if old else None, name.current if new else None
            if old and new and origin and current and origin != current:
                delta = self._compared(Side(origin, old), Side(current, new), track.wrote)
                delta.kind = "renamed"
                delta.other_edits = [other_edit for _, other_edit in track.other_edits]
                self._finish(delta)
                continue
            if old and origin:
                side = Side(origin, old)
                side.other_end = name.former if not current and name.former != origin else None
                self._events[origin].append((name.left, 0, side, track))
            if new and current:
                side = Side(current, new)
                side.other_end = None if origin else name.former
                self._events[current].append((name.arrived, 1, side, track))
            if not origin and not current:
                for place, other_edit in track.other_edits:
                    if place:
                        self._other_edits[place].append(other_edit)
        is_linked = old and new and old.kind != S_IFDIR and max(old.meta.nlink, new.meta.nlink) > 1
        if old and new and (is_linked or not any(name.origin for name in names)):
            touched = {name.current for name in names}
            places = self._chains.names_at(last.oid, last.seq + 1)
            for place in places if last.oid != ROOT else [(ROOT, b".")]:
                if place not in touched:
                    self._events[place].append((track.first.seq, 0, Side(place, old), track))
                    self._events[place].append((last.seq, 1, Side(place, new), track))

    def pair_up(self) -> None:
        """Compares the first object that each place held with the last."""
        for events in self._events.values():
            if len(events) > 1:
                events.sort(key=itemgetter(0, 1))
        self._unite_remade_directories()
        for place, events in self._events.items():
            old = None if events[0][1] else events[0][2]
            new = events[-1][2] if events[-1][1] else None
            if old and new:
                is_one_object = events[0][3] is events[-1][3]
                delta = self._compared(old, new, events[0][3].wrote or not is_one_object)
            elif old or new:
                delta = Delta(old, new, "deleted" if old else "added")
            else:
                continue
            if (
                len(events) > 2
                or place in self._other_edits
                or events[0][3].other_edits
                or events[-1][3].other_edits
            ):
                delta.other_edits = self._other_edits_among(events) + self._other_edits.get(place, [])
            elif len(events) == 2 and not (old and new):
                delta.other_edits = self._other_edits_among(events)
            self._finish(delta)

    def _unite_remade_directories(self) -> None:
        """After `rm -r d; mkdir d`, treats a name in the new directory as the same name in the old one."""
        removed: dict[Place, int] = {}
        made = []
        for place, events in self._events.items():
            for _, takes, side, _ in events:
                if side.version.kind == S_IFDIR:
                    if takes:
                        made.append(side)
                    else:
                        removed.setdefault(place, side.version.oid)
        if not removed or not made:
            return
        old_of: dict[int, int] = {}
        for side in sorted(made, key=lambda side: self._chains.path(side.place, self._end).count(b"/")):
            directory, name = side.place
            old = removed.get((old_of.get(directory, directory), name))
            if old and old != side.version.oid:
                old_of[side.version.oid] = old
        # Keep the old directory's events first, even if the new one was filled before the old one was
        # removed.
        for place in [place for place in self._events if place[0] in old_of]:
            self._events[old_of[place[0]], place[1]] += self._events.pop(place)

    @staticmethod
    def _other_edits_among(events: list[_Event]) -> list[OtherEdit]:
        found: list[OtherEdit] = []
        seen: set[_Track] = set()
        for index, (_, takes, side, track) in enumerate(events):
            _, took, earlier, _ = events[index - 1]
            if index and (took or not takes):
                found.append((earlier.version if took else None, None if takes else side.version))
            if track not in seen:
                seen.add(track)
                found += [other_edit for _, other_edit in track.other_edits]
        return found

    def _compared(self, old: Side, new: Side, wrote: bool) -> Delta:
        delta = Delta(old, new, None)
        was, now = old.version, new.version
        if wrote and not self._versions.same_contents(was, now):
            delta.rewritten = True
            delta.kind = None if self._is_index_refresh(old, new) else "modified"
        elif not same_attributes(was.meta, now.meta):
            delta.kind = "metadata"
        elif _is_relinked_or_touched(was, now, wrote) and not new.place[1].startswith(b"sharedindex."):
            delta.kind = "metadata"  # Git touches the shared half of a split index whenever it reads it.
        return delta

    def _is_index_refresh(self, old: Side, new: Side) -> bool:
        directory, name = new.place
        return name == b"index" and is_index_refresh(
            self._versions, old.version, new.version, lambda name: self._read((directory, name))
        )

    def _finish(self, delta: Delta) -> None:
        if delta.old:
            delta.path = delta.old.path = self._chains.path(delta.old.place, self._start)
        if delta.new:
            delta.path = delta.new.path = self._chains.path(delta.new.place, self._end)
        self.deltas.append(delta)


def _is_relinked_or_touched(was: Version, now: Version, wrote: bool) -> bool:
    if was.oid != now.oid:
        return was.kind != S_IFDIR and max(was.meta.nlink, now.meta.nlink) > 1
    # Writing a file changes its mtime anyway, so a new mtime counts only without a write. For a directory,
    # `wrote` means that its mtime was set explicitly.
    return was.meta.mtime != now.meta.mtime and wrote == (was.kind == S_IFDIR)


def is_index_refresh(
    versions: Versions, one: Version, other: Version, neighbours: Neighbours = lambda name: None
) -> bool:
    """Whether both versions are git indexes that differ only in cached `stat` data."""
    if any(each.kind != S_IFREG or each.meta.size > _LARGEST_INDEX for each in (one, other)):
        return False
    try:
        is_index = versions.read(one, 0, 4) == b"DIRC"
        return is_index and same_entries(versions.read(one), versions.read(other), neighbours)
    except Unavailable:
        return False


def net(
    changes: Sequence[Change], chains: Chains, versions: Versions, read: Read = lambda place: None
) -> list[Delta]:
    """Returns the net changes, sorted by path.

    `changes` must be in order. Other writers' changes from the same period may be missing from them.
    """
    if not changes:
        return []
    tracks: dict[int, _Track] = {}
    when = 0
    for change in changes:
        if not change.joined:
            when = change.seq
        track = tracks.get(change.oid)
        if track is None:
            track = tracks[change.oid] = _Track(change)
        track.add(change, when)
    netting = _Netting(chains, versions, read, changes[0].seq, changes[-1].seq + 1)
    for track in tracks.values():
        netting.add_object(track)
    netting.pair_up()
    return sorted(netting.deltas, key=attrgetter("path"))
