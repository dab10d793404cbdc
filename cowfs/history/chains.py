"""Follows an object's chain of changes, to find its names and paths at any point.

Each change holds the seq of the same object's previous change, so a chain is read newest first.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cowfs.store import cancellation
from cowfs.store.records import ROOT, Change, Object, Place, damaged
from cowfs.store.store import Store

NOW = 2**63
_SHORT = 8  # The result of a walk through at most this many changes is not cached.


@dataclass(slots=True)
class NameTrail:
    """Where a name of a file has ended up after renames, and whether the file still exists there."""

    place: Place
    is_alive: bool = True
    replaced_a_file: bool = False


@dataclass(slots=True)
class _Namings:
    """An object's changes that add or remove a name, newest first, and its names before each of them."""

    changes: list[Change] = field(default_factory=list)
    names_before: list[list[Place]] = field(default_factory=list)
    scanned: int = 0  # how many changes of the whole chain have been looked at


class Chains:
    """Reads and caches the chains of changes. The cache is valid for one query only."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._objects: dict[int, Object] = {}
        self._chains: dict[int, list[Change | int]] = {}  # newest first; only the seq after `shrink`
        # By oid: the index at which the changes read since the last `shrink` begin.
        self._unshrunk: dict[int, int] | None = None
        self._paths: dict[tuple[int, int], bytes] = {}
        self._namings: dict[int, _Namings] = {}
        # By (seq, place, replaced_a_file): where that name ends up.
        self._trails: dict[tuple[int, Place, bool], NameTrail] = {}
        self.changes_read = 0
        self.rereads = 0  # How many of the changes read lie at or after `read_before_from`.
        # A caller that discarded an earlier `Chains` sets this to the oldest point which that one had read.
        self.read_before_from = NOW

    def object(self, oid: int, keep: bool = True) -> Object:
        """Without `keep`, a record that has to be read is not cached."""
        record = self._objects.get(oid)
        if record is None:
            record = self._store.object(oid) or Object([])
            if keep:
                self._objects[oid] = record
        return record

    def since(self, oid: int, point: int) -> list[Change]:
        """The object's changes from `point` on, oldest first."""
        chain = self._load(oid, point)
        return [self._whole(each) for each in reversed(chain[: _count_from(chain, point)])]

    def _whole(self, entry: Change | int) -> Change:
        change = self._store.change(entry) if isinstance(entry, int) else entry
        if change is None:
            raise damaged(f"change {entry} is missing")
        return change

    def shrink(self) -> None:
        """Frees memory by keeping only the seq of most cached changes. They are read again if needed."""
        for oid, start in (
            dict.fromkeys(self._chains, 0) if self._unshrunk is None else self._unshrunk
        ).items():
            chain = self._chains[oid]
            if len(chain) > 1:
                # Scan for names now, while the changes are still in memory, and keep the result.
                self._namings[oid] = self._namings_since(oid, NOW)[0]
            chain[start:-1] = map(_seq_of, chain[start:-1])
        self._unshrunk = {}
        self._paths.clear()

    def _load(self, oid: int, point: int) -> list[Change | int]:
        chain = self._chains.get(oid)
        seq = self._whole(chain[-1]).previous if chain else self.object(oid).last
        if seq < point or not seq:
            return chain or []
        chain = self._chains.setdefault(oid, [])
        if self._unshrunk is not None:
            self._unshrunk.setdefault(oid, max(0, len(chain) - 1))
        while seq >= point and seq:
            change = self._store.change(seq)
            if change is None or change.previous >= seq:
                raise damaged(f"change {seq} is missing")
            chain.append(change)
            self.changes_read += 1
            self.rereads += seq >= self.read_before_from
            seq = change.previous
        return chain

    def read_again(self, change: Change) -> Change | None:
        """Reads the change from the store, bypassing the cache."""
        return self._store.change(change.seq)

    def following(self, change: Change) -> Change | None:
        """Returns the same object's next change."""
        chain = self._load(change.oid, change.seq + 1)
        later = _count_from(chain, change.seq + 1)
        return self._whole(chain[later - 1]) if later else None

    def _namings_since(self, oid: int, point: int) -> tuple[_Namings, int]:
        """Returns the object's namings, and how many of them lie at or after `point`."""
        chain = self._load(oid, point)
        namings = self._namings.get(oid) or _Namings()
        for change in map(self._whole, chain[namings.scanned :]):
            if change.linked or change.unlinked:
                after = namings.names_before[-1] if namings.changes else self.object(oid).names
                names = [place for place in after if place not in (change.linked, change.unlinked)]
                namings.changes.append(change)
                namings.names_before.append([*names, change.unlinked] if change.unlinked else names)
        namings.scanned = len(chain)
        if len(chain) > _SHORT:
            self._namings[oid] = namings
        return namings, _count_from(namings.changes, point)

    def names_at(self, oid: int, point: int) -> list[Place]:
        namings, later = self._namings_since(oid, point)
        return namings.names_before[later - 1] if later else self.object(oid).names

    def place_at(self, oid: int, point: int) -> Place | None:
        """Returns where the object was at `point`. If it did not exist then, its next or last place."""
        if names := self.names_at(oid, point):
            return names[0]
        made = next((change.linked for change in self.since(oid, point) if change.linked), None)
        return made or self.object(oid).last_place

    def path(self, place: Place, point: int) -> bytes:
        """Returns the path of `place` at `point`. A directory whose record is damaged appears as "?"."""
        cancellation.check()
        directory, name = place
        if directory == ROOT:
            return name
        prefix = self._paths.get((directory, point))
        if prefix is None:
            self._paths[directory, point] = b"?"
            above = self.place_at(directory, point)
            prefix = self._paths[directory, point] = self.path(above, point) if above else b"?"
        return prefix + b"/" + name

    def follow(self, oid: int, place: Place, point: int) -> NameTrail:
        """Finds where the object's name `place` has gone since `point`.

        After an atomic save, which renames a new file over the old one, the trail continues with the new
        file.
        """
        trail = self._retrace(oid, place, point)
        names = self.object(oid).names
        # Hard links are interchangeable, so compare the set of names then with the set of names now.
        if place in names:
            return trail if trail.is_alive and trail.place == place else NameTrail(place)
        if trail.is_alive and trail.place in names and trail.place in (then := self.names_at(oid, point)):
            gained = [name for name in names if name not in then]
            lost = [name for name in then if name not in names]
            if place in lost[: len(gained)]:
                return NameTrail(gained[lost.index(place)])
            return NameTrail(place, is_alive=False)
        return trail

    def _retrace(self, oid: int, place: Place, point: int) -> NameTrail:
        trail = NameTrail(place)
        namings, left = self._namings_since(oid, point)
        successor = None
        passed = []
        while left or successor:
            if not left and successor:
                namings, left = self._namings_since(successor.oid, successor.seq + 1)
                trail.is_alive, successor = True, None
                continue
            left -= 1
            change = namings.changes[left]
            if trail.is_alive:
                # Cache the result. Otherwise a file that every turn replaces would be walked once per turn.
                passed.append(key := (change.seq, trail.place, trail.replaced_a_file))
                if known := self._trails.get(key):
                    trail = replace(known)
                    break
            if trail.is_alive and change.unlinked == trail.place:
                trail.place, trail.is_alive = change.linked or trail.place, change.linked is not None
                trail.replaced_a_file = change.joined and change.step[0] > 0
                following = None if change.linked else self._store.change(change.seq + 1)
                successor = following if following and following.joined else None
            elif not trail.is_alive and change.linked and change.step[0] < 0:
                # A restore brings back each hard link under its own name, possibly in a later restore.
                later = (namings.changes[index] for index in reversed(range(left)))
                if change.linked == trail.place or (
                    change.before is None
                    and not any(each.linked == trail.place and each.step[0] < 0 for each in later)
                ):
                    trail, successor = NameTrail(change.linked), None
        if len(passed) > _SHORT:
            self._trails.update(dict.fromkeys(passed, replace(trail)))
        return trail


def _seq_of(entry: Change | int) -> int:
    return entry if isinstance(entry, int) else entry.seq


def _count_from(chain: Sequence[Change | int], point: int) -> int:
    return bisect_left(chain, -point + 1, key=lambda entry: -_seq_of(entry)) if chain else 0
