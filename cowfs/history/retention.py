"""Eviction, oldest first. Records go before their chunks, so a crash in between leaves only garbage."""

import contextlib
import math
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator

from cowfs.errors import CowfsError
from cowfs.history import unmounted
from cowfs.history.refs import is_marked
from cowfs.linux.pins import held
from cowfs.settings import Settings
from cowfs.store.keys import change_key, object_key
from cowfs.store.records import BLOCK, HASH_SIZE, Change, Extent, Turn, block_count
from cowfs.store.store import Store

PINS = "pins"
EXPIRED = "its pre-image has expired"
_LOW_WATER = 0.8
_RECORD_BYTES = 200
_SWEEP_AT_FRACTION = 8
_UNPINNED_KEPT = 100


def _weight(change: Change) -> int:
    """An upper bound, as chunks are compressed and may be shared."""
    total = 0
    for extent, meta in ((change.before_blocks, change.before), (change.after_blocks, change.after)):
        if extent and meta and extent.is_held:
            total += min(meta.size, (extent.end - extent.first) * BLOCK)
        elif extent and meta:
            total += min(meta.size, sum(len(hashes) for _, hashes in extent.runs) // HASH_SIZE * BLOCK)
    return total


def _ends_the_search(change: Change) -> bool:
    """Whether a version from before this change can be read without looking past it."""
    if change.is_return or (change.unlinked and change.before_blocks and change.before_blocks.is_held):
        return False  # Until it is folded, an inode that was moved back is read through later changes.
    if change.before is None or (change.why_unsaved and not change.before_blocks):
        return True
    copies = ((change.before_blocks, change.before), (change.after_blocks, change.after))
    return any(
        each and meta and not each.first and each.end >= block_count(meta.size) for each, meta in copies
    )


class Retention:
    """Callers hold the history lock, not the gate's."""

    def __init__(self, store: Store, settings: Settings, gate_lock: threading.Lock) -> None:
        self._store = store
        self._settings = settings
        self._lock = gate_lock
        self._settled_at: tuple[int, int, int] | None = None
        self._next_expiry = 0.0
        self._next_eviction = 0.0
        self._pins: list[int] | None = None
        self.over_quota = False

    def is_due(self) -> bool:
        store, settings = self._store, self._settings
        if settings.keep_age is not None and time.time() >= self._next_expiry:
            return True
        too_many = settings.keep_turns is not None and store.state.turns > settings.keep_turns
        too_large = store.used() > settings.max_store_size
        self.over_quota &= too_large
        return (too_many or too_large) and self._settled_at != self._situation()

    def seconds_until_due(self) -> float:
        """If the history does not change meanwhile."""
        return math.inf if self._settings.keep_age is None else self._next_eviction - time.time()

    def reconsider(self) -> None:
        self._settled_at = None

    def _situation(self) -> tuple[int, int, int]:
        """Until this changes, trying again would evict nothing more."""
        state = self._store.state
        growth = self._store.used() * 16 // self._settings.max_store_size
        return state.next_turn + state.next_restore, len(state.open), growth

    def apply(self) -> int:
        """Returns how many turns it evicted."""
        store, settings = self._store, self._settings
        with self._lock:
            started = store.state.clock
            still_open = set(store.state.open)
        everything = [*store.turns(reverse=False), *store.restores(reverse=False)]
        everything = sorted(
            (turn for turn in everything if turn.point < started), key=lambda turn: turn.point
        )
        kept = [turn for turn in everything if not turn.expired]
        protected = self._protected(kept) | still_open
        candidates = [turn for turn in kept if turn.id not in protected]
        turns_before = sum(turn.id > 0 for turn in kept)
        excess = turns_before - settings.keep_turns if settings.keep_turns is not None else 0
        oldest_kept = time.time() - settings.keep_age if settings.keep_age is not None else 0
        count = 0
        for turn in candidates:
            if excess <= 0 and (turn.ended or 0) >= oldest_kept:
                break
            excess -= turn.id > 0
            count += 1
        self._evict(candidates[:count], everything, started)
        if store.used() > settings.max_store_size:
            self.sweep()
            while count < len(candidates) and store.used() > settings.max_store_size * _LOW_WATER:
                batch = self._enough_for_quota(candidates[count:])
                count += len(batch)
                self._evict(batch, everything, started)
                self.sweep()
        elif store.state.garbage > store.used() // _SWEEP_AT_FRACTION:
            self.sweep()
        ends = [turn.ended or 0 for turn in candidates[count:]]
        self._next_expiry = min([time.time() + 60, *(end + (settings.keep_age or 0) for end in ends)])
        self._next_expiry = min(self._next_expiry, time.time() + max(1, settings.keep_age or 0))
        now, age = time.time(), max(1, settings.keep_age or 0)
        self._next_eviction = min(moment for end in (now, *ends) if (moment := end + age) > now)
        self._settled_at = self._situation()
        self.over_quota = store.used() > settings.max_store_size
        return sum(turn.id > 0 for turn in candidates[:count])

    def _protected(self, kept: list[Turn]) -> set[int]:
        def changed(turn: Turn) -> bool:
            return (
                turn.summary.changed
                if turn.summary
                else any(step.first for step in self._store.steps(turn.id))
            )

        newest = kept[::-1]
        found = [
            next((turn for turn in newest if turn.id > 0), None),
            next((turn for turn in newest if is_marked(turn) and changed(turn)), None),
            next((turn for turn in newest if turn.id > 0 and changed(turn)), None),
            next((turn for turn in newest if turn.id < 0 and turn.kind != "rollback"), None),
        ]
        return {turn.id for turn in found if turn}

    def _changes_of(self, turn: Turn) -> Iterator[Change]:
        steps = [step for step in self._store.steps(turn.id) if step.first]
        if steps:
            first, last = min(step.first for step in steps), max(step.last for step in steps)
            yield from (
                each for each in self._store.readable_changes(first, last + 1) if each.step[0] == turn.id
            )

    def _enough_for_quota(self, candidates: list[Turn]) -> list[Turn]:
        wanted = self._store.used() - self._settings.max_store_size * _LOW_WATER
        # Each round ends in a sweep of the whole store, so rounds must be few.
        least = len(candidates) // 32
        for index, turn in enumerate(candidates):
            wanted -= _RECORD_BYTES + sum(
                _RECORD_BYTES + _weight(change) for change in self._changes_of(turn)
            )
            if wanted <= 0 and index >= least:
                return candidates[: index + 1]
        return candidates

    def _pinned(self) -> list[int]:
        """The points of named checkpoints, and of the states that a checkout or a command is reading."""
        named = [checkpoint.point for checkpoint in self._store.checkpoints() if checkpoint.pinned]
        return named + held(f"{self._store.directory}/{PINS}")

    def has_kept(self, point: int) -> bool:
        """Whether every record from `point` on is still there."""
        oldest = (
            next(each, None)
            for each in (self._store.turns(reverse=False), self._store.restores(reverse=False))
        )
        points = [*self._pinned(), *(turn.point for turn in oldest if turn and not turn.expired)]
        return point > self._store.state.expired_before or any(each <= point for each in points)

    def _evict(self, turns: list[Turn], everything: list[Turn], started: int) -> None:
        """Deletes what lies before every point that can still be restored, and thins what lies after."""
        store, state = self._store, self._store.state
        for turn in turns:
            turn.expired = True
        kept = {turn.id: turn.point for turn in everything if not turn.expired}
        pins = self._pinned()
        points = sorted([*pins, *kept.values(), started])
        with self._lock:
            for turn in turns:
                store.put_turn(turn)
                state.turns -= turn.id > 0
                state.expired_before = max(
                    [state.expired_before, *(step.last for step in store.steps(turn.id))]
                )
            store.put_state()
        if pins != self._pins:
            turns = [turn for turn in everything if turn.expired]
        self._pins = pins
        for turn in turns:
            for change in self._changes_of(turn):
                if change.seq >= points[0] and _weight(change) and not self._is_needed(change, points, kept):
                    self._thin(change.seq)
        self._delete_before(points[0])
        unmounted.forget_before(store, points[0])
        for turn in [turn for turn in everything if turn.expired and turn.point < points[0]]:
            if all(step.last < points[0] for step in store.steps(turn.id)):
                with self._lock:
                    store.delete_turn(turn.id)
        for checkpoint in store.checkpoints()[_UNPINNED_KEPT:]:
            if not checkpoint.pinned and checkpoint.point < state.expired_before:
                store.delete_checkpoint(checkpoint.name)

    def _is_needed(self, change: Change, points: list[int], kept: dict[int, int]) -> bool:
        """Whether reading the object at one of `points` would come to this change."""
        while bisect_right(points, change.previous) == bisect_right(points, change.seq):
            earlier = self._store.change(change.previous) if change.before or change.is_return else None
            if earlier is None:
                return False
            if earlier.step[0] in kept:
                return True
            if _ends_the_search(earlier):
                return False
            change = earlier
        return True

    def _thin(self, seq: int) -> None:
        with self._lock:
            if change := self._store.change(seq):
                self._store.state.garbage += _weight(change)
                change.why_unsaved = EXPIRED if change.before_blocks else change.why_unsaved
                change.before_blocks = change.after_blocks = None
                self._store.put_change(change)

    def _delete_before(self, floor: int) -> None:
        store = self._store
        for seq, value in store.encoded_changes(0, floor):
            with self._lock:
                store.tables.stage(change_key(seq), None)
                try:
                    change = store.decode_change(seq, value)
                    record = store.object(change.oid)
                except CowfsError:
                    continue
                store.state.garbage += _weight(change)
                is_dead = record and not record.names and change.unlinked and not change.after
                if is_dead and record and record.last == seq:
                    store.tables.stage(object_key(change.oid), None)

    def sweep(self) -> None:
        store = self._store
        if store.held.files:
            with self._lock, contextlib.suppress(OSError):
                store.flush()
            store.folder.drop_unneeded(self._lock)
        with self._lock:
            store.state.garbage = 0
            store.put_state()
            try:
                store.flush()
            except OSError:
                store.tables.fold()  # With no room in the journal, LMDB may still have free pages.
            store.chunks.begin_sweep()
        store.chunks.finish_sweep(self._named_extents(), self._lock)

    def _named_extents(self) -> Iterator[Extent]:
        self._store.tables.sync()
        for change in self._store.readable_changes():
            yield from (extent for extent in (change.before_blocks, change.after_blocks) if extent)
