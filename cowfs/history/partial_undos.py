"""Tracks work that a restore undid only in part. Such work is not marked undone, so it can be retried."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property

from cowfs.errors import CowfsError
from cowfs.history.chains import Chains
from cowfs.history.net_changes import Delta
from cowfs.history.refs import Work, pending, resolve
from cowfs.store.records import TARGETS_RECORDED, Attempt, Change, Place, Step, StepId, Turn
from cowfs.store.store import Store


def _sides(delta: Delta) -> Iterator[Change]:
    return (side.version.change for side in (delta.old, delta.new) if side and side.version.change)


def objects_of(deltas: Iterable[Delta]) -> set[int]:
    return {change.oid for delta in deltas for change in _sides(delta)}


def is_of_hunks(restore: Turn) -> bool:
    """Whether the restore took back single hunks. Only then does its attempt name no whole file."""
    return restore.attempt is not None and restore.attempt.left is None and not restore.attempt.taken


def hunk_id(path: bytes, new_start: int, text: bytes) -> bytes:
    """Identifies a hunk without its number, which differs between the diff of a turn and that of its step."""
    return hashlib.blake2b(b"%b\0%d\0%b" % (path, new_start, text), digest_size=6).digest()


class Attempts:
    """The partial undos of each step.

    An attempt counts only while its restore is not undone, so a redo has no record to update.
    """

    def __init__(self, store: Store, chains: Chains) -> None:
        self._store = store
        self._chains = chains

    @cached_property
    def _by_step(self) -> dict[StepId, list[tuple[Turn, Attempt]]]:
        found = defaultdict(list)
        for restore in self._store.restores():
            if restore.attempt and not restore.expired:
                own = self._store.step((restore.id, 1))
                for step in restore.attempt.steps if own and not own.undone else ():
                    found[step].append((restore, restore.attempt))
        return dict(found)

    def on_all_of(self, step: Step) -> list[Attempt]:
        """Returns the attempts on the step that were not limited to some paths, newest first."""
        return [attempt for _, attempt in self._by_step.get(step.id, ()) if attempt.left is not None]

    def undone_hunks(self, steps: Iterable[Step]) -> set[bytes]:
        """Returns the `hunk_id` of each hunk of these steps that was taken back by itself."""
        return {
            each for step in steps for _, attempt in self._by_step.get(step.id, ()) for each in attempt.hunks
        }

    def restores_of_hunks(self, steps: Iterable[Step]) -> list[Turn]:
        """Returns the restores that took back single hunks of these steps, oldest first."""
        found = {
            restore.id: restore
            for step in steps
            for restore, attempt in self._by_step.get(step.id, ())
            if attempt.hunks
        }
        return sorted(found.values(), key=lambda restore: restore.point)

    def is_partly_undone(self, work: Work) -> bool:
        remaining = pending(work.steps)
        return bool(remaining) and (
            any(step.undone for step in work.steps)
            or any(attempt.took_some for step in remaining for _, attempt in self._by_step.get(step.id, ()))
        )

    def took_back(self, change: Change) -> bool:
        """Whether a partial undo reverted the change, and no later restore may have reapplied it."""
        restore = self.restore_that_reverted(change)
        if restore is None:
            return False
        later = {each.step[0] for each in self._chains.since(change.oid, restore.point)} - {restore.id}
        return not any(self._may_reapply(number, change, restore) for number in later if number < 0)

    def restore_that_reverted(self, change: Change) -> Turn | None:
        """Returns the newest partial undo that reverted the change, whatever has happened since."""
        for restore, attempt in self._by_step.get(change.step, ()):
            if change.oid in attempt.taken if attempt.left is None else change.oid not in attempt.left:
                return restore
        return None

    def _may_reapply(self, number: int, change: Change, reverted_by: Turn) -> bool:
        """Whether restore `number` may have reapplied a change that an earlier restore had reverted.

        A restore puts a file back as the work that it takes back found it. So it reapplies the change only if
        that work ran while the change was in effect, and does not include the change itself.
        """
        restore = self._store.turn(number)
        if restore is None or not 0 < len(restore.targets) < TARGETS_RECORDED:
            return True
        try:
            works = [work for ref in restore.targets if isinstance(work := resolve(self._store, ref), Work)]
        except CowfsError:
            return True  # That work has expired.
        return any(
            work.point <= reverted_by.point
            and any(step.last > change.seq or step.ended is None for step in work.steps)
            and all(step.id != change.step for step in work.steps)
            for work in works
        )

    def in_effect(self, changes: Sequence[Change]) -> list[Change]:
        """Leaves out the changes that were taken back.

        An atomic save unlinks one object and links another. If either may have been reapplied, both stay:
        the first alone would read as a deletion.
        """

        def names(change: Change) -> set[tuple[int, Place]]:
            return {(change.step[0], place) for place in (change.unlinked, change.linked) if place}

        reverted = [change for change in changes if self.restore_that_reverted(change)]
        gone = {change.seq for change in reverted if self.took_back(change)}
        doubtful = {name for change in reverted if change.seq not in gone for name in names(change)}
        staying = {(change.step[0], change.oid) for change in reverted if names(change) & doubtful}
        return [each for each in changes if each.seq not in gone or (each.step[0], each.oid) in staying]

    def is_taken_back(self, delta: Delta, undone: Container[StepId] = ()) -> bool:
        """Whether every side of the delta was reverted, by a partial undo or with an `undone` step."""
        return all(change.step in undone or self.took_back(change) for change in _sides(delta))

    def remaining(self, deltas: Sequence[Delta]) -> Sequence[Delta]:
        """Returns the deltas that no partial undo has reverted."""
        if not self._by_step:
            return deltas
        return [delta for delta in deltas if not self.is_taken_back(delta)]
