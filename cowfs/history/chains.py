"""Each object's changes are linked, newest first. Walking back gives its names at any point."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cowfs.store import cancellation
from cowfs.store.records import ROOT, Change, Object, Place, damaged
from cowfs.store.store import Store

NOW = 2**63
_SHORT = 8  # A walk through no more changes than this is not worth remembering.


@dataclass(slots=True)
class Trail:
    place: Place
    is_alive: bool = True
    replaced_a_file: bool = False


@dataclass(slots=True)
class _Namings:
    """Those of an object's changes that give or take a name, newest first, and its names before each."""

    changes: list[Change] = field(default_factory=list)
    names_before: list[list[Place]] = field(default_factory=list)
    scanned: int = 0  # how many changes of the whole chain have been looked at


class Chains:
    """A cache for the length of one query."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._objects: dict[int, Object] = {}
        self._chains: dict[int, list[Change | int]] = {}  # newest first; only the seq after `shrink`
        self._unshrunk: dict[int, int] | None = None  # by object: where the changes read since then begin
        self._paths: dict[tuple[int, int], bytes] = {}
        self._namings: dict[int, _Namings] = {}
        self._trails: dict[tuple[int, Place, bool], Trail] = {}  # where a name at that change ends up
        self.changes_read = 0
        self.rereads = 0  # how many of those lie at or after `read_before_from`
        self.read_before_from = NOW  # a caller that has dropped a cache says here what that had reached

    def object(self, oid: int) -> Object:
        record = self._objects.get(oid)
        if record is None:
            record = self._objects[oid] = self._store.object(oid) or Object([])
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
        """Keeps only the seqs of most changes, for a walk back through history that is past them."""
        for oid, start in (
            dict.fromkeys(self._chains, 0) if self._unshrunk is None else self._unshrunk
        ).items():
            chain = self._chains[oid]
            if len(chain) > _SHORT:
                self._namings_since(oid, NOW)  # Otherwise it would have to read them again.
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
        return self._store.change(change.seq)

    def following(self, change: Change) -> Change | None:
        chain = self._load(change.oid, change.seq + 1)
        later = _count_from(chain, change.seq + 1)
        return self._whole(chain[later - 1]) if later else None

    def _namings_since(self, oid: int, point: int) -> tuple[_Namings, int]:
        """Its namings, and how many of them lie at or after `point`. A long chain is scanned only once."""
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
        """Where the object was then or, if it did not exist, where it was nearest to then."""
        if names := self.names_at(oid, point):
            return names[0]
        made = next((change.linked for change in self.since(oid, point) if change.linked), None)
        return made or self.object(oid).last_place

    def path(self, place: Place, point: int) -> bytes:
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

    def follow(self, oid: int, place: Place, point: int) -> Trail:
        """Where that name has gone since. After an atomic save, the trail goes on with the new file."""
        trail = self._retrace(oid, place, point)
        names = self.object(oid).names
        # The names of one file stand for each other, so only the sets of them, then and now, mean anything.
        if place in names:
            return trail if trail.is_alive and trail.place == place else Trail(place)
        if trail.is_alive and trail.place in names and trail.place in (then := self.names_at(oid, point)):
            gained = [name for name in names if name not in then]
            lost = [name for name in then if name not in names]
            if place in lost[: len(gained)]:
                return Trail(gained[lost.index(place)])
            return Trail(place, is_alive=False)
        return trail

    def _retrace(self, oid: int, place: Place, point: int) -> Trail:
        trail = Trail(place)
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
                # The trail of a file that every turn saves anew would otherwise be walked once for each turn.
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
                # Of a file with several names, each comes back as itself, perhaps in a later restore.
                later = (namings.changes[index] for index in reversed(range(left)))
                if change.linked == trail.place or (
                    change.before is None
                    and not any(each.linked == trail.place and each.step[0] < 0 for each in later)
                ):
                    trail, successor = Trail(change.linked), None
        if len(passed) > _SHORT:
            self._trails.update(dict.fromkeys(passed, replace(trail)))
        return trail


def _seq_of(entry: Change | int) -> int:
    return entry if isinstance(entry, int) else entry.seq


def _count_from(chain: Sequence[Change | int], point: int) -> int:
    return bisect_left(chain, -point + 1, key=lambda entry: -_seq_of(entry)) if chain else 0
