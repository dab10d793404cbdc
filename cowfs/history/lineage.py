"""Lists the revisions of one file, following it through renames and through saves that replace it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cowfs.history.reader import Reader
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version, after, before, links_up
from cowfs.store.records import Change, Place, StepId

Kind = Literal["added", "modified", "renamed", "metadata", "deleted", "unrecorded", "oldest"]


class Revision(NamedTuple):
    """The file as one step left it.

    `step` is None for the oldest known state, and for the state after an unrecorded edit.
    """

    kind: Kind
    step: StepId | None
    version: Version | None
    place: Place
    point: int  # A point at which the file was in this state.


def revisions(reader: Reader, path: bytes, point: int, reach: int = 0) -> Iterator[Revision]:
    """Yields the revisions of the file that was at `path` at `point`, newest first.

    If no file was there, uses the last one that left the path within the `reach` changes before `point`.
    """
    snapshot = Snapshot(reader.store, reader.live, point)
    directory, name = snapshot.parent_of(path)
    if directory and (found := snapshot.child(directory, name)):
        later = reader.chains.since(found.oid, point) if found.oid else []
        seq = later[0].previous if later else reader.chains.object(found.oid).last if found.oid else 0
        yield from _Walk(reader, found.version, (directory.oid, name), point, seq).back()
    elif gone := _last_to_leave(reader, path, name, max(0, point - reach), point):
        assert gone.unlinked
        yield Revision("deleted", gone.step, None, gone.unlinked, gone.seq + 1)
        walk = _Walk(reader, None, gone.unlinked, gone.seq, 0)
        walk.step_over(gone)
        yield from (revision for revision in walk.back() if revision.step != gone.step)


def last_seen(reader: Reader, path: bytes, point: int) -> tuple[bytes, int]:
    """Follows the file that was at `path` at `point` forward, through renames and saves that replace it.

    Returns the path and the point from which `revisions` lists its whole history: its present path, or its
    last one and the point just after it was deleted.
    """
    snapshot = Snapshot(reader.store, reader.live, point)
    directory, name = snapshot.parent_of(path)
    found = directory and snapshot.child(directory, name)
    if not directory or not found:
        return path, point
    place, objects = (directory.oid, name), {found.oid}
    deletion: Change | None = None
    # The objects that the current step created, and the names that the file lost in that step.
    step, created, vacated = None, set[int](), set[Place]()
    for change in reader.store.changes(point, reader.horizon):
        if change.step != step:
            step, created, vacated = change.step, set(), set()
        if change.before is None:
            created.add(change.oid)
        if change.oid in objects and change.unlinked == place:
            vacated.add(place)
            place, deletion = change.linked or place, None if change.linked else change
        elif change.linked and (
            (change.oid in created and change.linked in vacated) or (deletion and change.oid in objects)
        ):
            place, deletion = change.linked, None
            objects.add(change.oid)
    if deletion:
        return reader.chains.path(place, deletion.seq), deletion.seq + 1
    return reader.chains.path(place, reader.horizon), reader.horizon


def _last_to_leave(reader: Reader, path: bytes, name: bytes, start: int, end: int) -> Change | None:
    """Finds the newest change between `start` and `end` that removed the name `path`.

    Changes are not indexed by name. The one wanted is usually just before `end`, so the search starts there
    and widens.
    """
    width = 4
    while end > start:
        first = max(start, end - width)
        for change in reversed(list(reader.store.changes(first, end))):
            place = change.unlinked
            if place and place[1] == name and reader.chains.path(place, change.seq) == path:
                return change
        end, width = first, min(width * 8, 20_000)
    return None


class _Walk:
    """Walks back through a file's changes, one step at a time."""

    def __init__(self, reader: Reader, version: Version | None, place: Place, point: int, seq: int) -> None:
        self._reader = reader
        self._version, self._place, self._point = version, place, point
        # The change that made `_version`, unless an unrecorded edit followed it.
        self._change = self._kept(seq)
        self._is_mid_run = False

    def _kept(self, seq: int) -> Change | None:
        store = self._reader.store
        change = store.change(seq) if seq else None
        if change and seq <= store.state.expired_before:
            turn = store.turn(change.step[0])
            return change if turn and not turn.expired else None
        return change

    def step_over(self, change: Change) -> None:
        self._version, self._point, self._is_mid_run = before(change), change.seq, change.continues
        self._change = self._kept(change.previous)

    def _is_unbroken(self, change: Change) -> bool:
        """Whether `change` left the file in the current version, with no unrecorded edit in between."""
        return self._is_mid_run or links_up(change.after, self._version.meta if self._version else None)

    def back(self) -> Iterator[Revision]:
        while (change := self._change) and self._version:
            if not self._is_unbroken(change):
                yield Revision("unrecorded", None, self._version, self._place, self._point)
                self._version, self._is_mid_run = after(change), True
            version, place = self._version, self._place
            yield Revision(self._through_step(change.step), change.step, version, place, change.seq + 1)
        if self._version:
            yield Revision("oldest", None, self._version, self._place, self._point)

    def _through_step(self, step: StepId) -> Kind:
        """Walks back over all of the step's changes to the file, and returns their combined kind."""
        left_at, wrote = self._place, False
        arrivals: list[Change] = []
        while (change := self._change) and change.step == step and self._is_unbroken(change):
            wrote |= change.wrote or change.before is None
            if change.linked == self._place:
                arrivals.append(change)
                others = [] if change.unlinked else self._reader.chains.names_at(change.oid, change.seq)
                self._place = change.unlinked or (others[0] if others else self._place)
            self.step_over(change)
            if change.before is None:
                former = self._former_holder(arrivals, change)
                if former is None:
                    return "added"
                assert former.unlinked
                self._place, arrivals = former.unlinked, []
                self.step_over(former)
        return "renamed" if self._place != left_at else "modified" if wrote else "metadata"

    def _former_holder(self, arrivals: list[Change], birth: Change) -> Change | None:
        """Finds the change by which the file that this new one replaced lost its name."""
        reader = self._reader
        for arrival in arrivals:
            assert arrival.linked
            displaced = reader.store.change(arrival.seq - 1) if arrival.joined else None
            if displaced and displaced.unlinked == arrival.linked:
                return displaced
        step = reader.store.step(birth.step)
        for arrival in arrivals if step else ():
            assert arrival.linked and step
            path = reader.chains.path(arrival.linked, arrival.seq)
            found = _last_to_leave(reader, path, arrival.linked[1], step.point, arrival.seq)
            if found and found.oid != birth.oid and found.kind == birth.kind:
                return found
        # A restore brings a file back as the same object.
        return self._change if self._change and self._change.unlinked else None
