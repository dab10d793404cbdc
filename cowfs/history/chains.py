"""Each object's changes are linked, newest first. Walking back gives its names at any point."""

from bisect import bisect_left
from dataclasses import dataclass

from cowfs.store.records import ROOT, Change, Object, Place, damaged
from cowfs.store.store import Store

NOW = 2**63


@dataclass(slots=True)
class Trail:
    place: Place
    is_alive: bool = True
    replaced_a_file: bool = False


class Chains:
    """A cache for the length of one query."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._objects: dict[int, Object] = {}
        self._chains: dict[int, list[Change]] = {}  # newest first
        self._paths: dict[tuple[int, int], bytes] = {}
        self.changes_read = 0

    def object(self, oid: int) -> Object:
        record = self._objects.get(oid)
        if record is None:
            record = self._objects[oid] = self._store.object(oid) or Object([])
        return record

    def since(self, oid: int, point: int) -> list[Change]:
        """The object's changes from `point` on, oldest first."""
        chain = self._load(oid, point)
        return chain[: _count_from(chain, point)][::-1]

    def _load(self, oid: int, point: int) -> list[Change]:
        chain = self._chains.get(oid)
        seq = chain[-1].previous if chain else self.object(oid).last
        if seq < point or not seq:
            return chain or []
        chain = self._chains.setdefault(oid, [])
        while seq >= point and seq:
            change = self._store.change(seq)
            if change is None or change.previous >= seq:
                raise damaged(f"change {seq} is missing")
            chain.append(change)
            self.changes_read += 1
            seq = change.previous
        return chain

    def read_again(self, change: Change) -> Change | None:
        return self._store.change(change.seq)

    def following(self, change: Change) -> Change | None:
        chain = self._load(change.oid, change.seq + 1)
        later = _count_from(chain, change.seq + 1)
        return chain[later - 1] if later else None

    def names_at(self, oid: int, point: int) -> list[Place]:
        names = self.object(oid).names
        for change in reversed(self.since(oid, point)):
            names = [place for place in names if place not in (change.linked, change.unlinked)]
            if change.unlinked:
                names.append(change.unlinked)
        return names

    def place_at(self, oid: int, point: int) -> Place | None:
        """Where the object was then or, if it did not exist, where it was nearest to then."""
        if names := self.names_at(oid, point):
            return names[0]
        made = next((change.linked for change in self.since(oid, point) if change.linked), None)
        return made or self.object(oid).last_place

    def path(self, place: Place, point: int) -> bytes:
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
        waiting = self.since(oid, point)[::-1]
        heir = None
        while waiting or heir:
            if not waiting and heir:
                waiting, trail.is_alive, heir = self.since(heir.oid, heir.seq + 1)[::-1], True, None
                continue
            change = waiting.pop()
            if trail.is_alive and change.unlinked == trail.place:
                trail.place, trail.is_alive = change.linked or trail.place, change.linked is not None
                trail.replaced_a_file = change.joined and change.step[0] > 0
                following = None if change.linked else self._store.change(change.seq + 1)
                heir = following if following and following.joined else None
            elif not trail.is_alive and change.linked and change.step[0] < 0:
                # Of a file with several names, each comes back as itself, perhaps in a later restore.
                comes_later = any(each.linked == trail.place and each.step[0] < 0 for each in waiting)
                if change.linked == trail.place or (change.before is None and not comes_later):
                    trail, heir = Trail(change.linked), None
        return trail


def _count_from(chain: list[Change], point: int) -> int:
    return bisect_left(chain, -point + 1, key=lambda change: -change.seq) if chain else 0
