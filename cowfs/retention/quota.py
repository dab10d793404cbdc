"""Keeps the store within its limits: decides when eviction is due, and carries it out.

`eviction` chooses what to remove, `expiry` removes it, and `warnings` tracks whether the person has been told
first.
"""

import contextlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from cowfs.capture.policy import Policy
from cowfs.forks.records import Forks
from cowfs.history.reader import Reader
from cowfs.history.refs import is_marked
from cowfs.history.secret_files import SecretFiles
from cowfs.linux.pins import held
from cowfs.retention import eviction, expiry
from cowfs.retention.eviction import UNREAD, EvictionLimits, Rank, Ranking, Tier
from cowfs.retention.inventory import FileVersion, Inventory
from cowfs.retention.warnings import ExpiryWarnings, PendingExpiry
from cowfs.settings import Settings
from cowfs.store.reasons import Reason
from cowfs.store.records import Extent, Turn
from cowfs.store.store import Store

PINS = "pins"
_SWEEP_AT_FRACTION = 8
_MOST_ROUNDS = 4  # Sizes are estimates, so one round may fall short.
# Queries wait while eviction runs, so after a long run it pauses for this many times as long.
_PAUSE_PER_WORK = 5
_LONGEST_UNPAUSED_SECONDS = 0.5
# A disk is nearly full with less than this free, or less than a tenth if that is smaller.
_NEARLY_FULL_BYTES = 2 << 30
_WORTH_FREEING = 1 << 20  # on a nearly full disk
# For this long after the disk was nearly full, a person's deletions are taken as making room.
_MAKING_ROOM_SECONDS = 300
_OVERSHOOT_FOR_A_NOTICE = 1.25
_PATHS_IN_A_NOTICE = 3
_REASONS = {Tier.REBUILDABLE: Reason.REBUILDABLE_EXPIRED, Tier.OWN_DELETION: Reason.RELEASED}


@dataclass
class Evicted:
    """Counts what one call of `Retention.apply` removed."""

    turns: int = 0
    versions: int = 0  # Versions whose contents were dropped, whether or not their turn expired.


class Retention:
    """Applies the limits to one store. Callers hold the history lock, but not the gate's lock."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        gate_lock: threading.Lock,
        reading: Callable[[], AbstractContextManager[Reader]],
    ) -> None:
        self._store = store
        self._settings = settings
        self._lock = gate_lock
        self._reading = reading
        self.warnings = ExpiryWarnings(store, settings.keep_originals)
        self._settled_at: tuple[int, int, int] | None = None
        self._used_when_settled = 0
        # The time at which more can be evicted even if nothing changes.
        self._next_expiry = 0.0 if settings.keep_age is not None else math.inf
        self._paused_until = 0.0
        self._disk_was_full_at = 0.0
        self._cleared_for: list[int] | None = None  # the pinned points at the last deletion of records
        self.over_quota = False  # True if the store exceeds its quota and nothing more can be evicted.

    def disk_shortage(self) -> int:
        """Returns how many bytes must be freed for the store's disk to be no longer nearly full."""
        disk = os.statvfs(self._store.directory)
        shortage = (
            min(disk.f_blocks * disk.f_frsize // 10, _NEARLY_FULL_BYTES) - disk.f_bavail * disk.f_frsize
        )
        if shortage > 0:
            self._disk_was_full_at = time.time()
        return max(0, shortage)

    def is_making_room(self) -> bool:
        """Whether the store's disk is nearly full, or was so within the last few minutes."""
        return self.disk_shortage() > 0 or time.time() < self._disk_was_full_at + _MAKING_ROOM_SECONDS

    def is_due(self, at_once: bool = False) -> bool:
        return self._is_wanted() and (at_once or time.time() >= self._paused_until)

    def _is_wanted(self) -> bool:
        store, settings, used = self._store, self._settings, self._store.used()
        too_many = settings.keep_turns is not None and store.state.turns > settings.keep_turns
        too_large = used > settings.max_store_size
        self.over_quota &= too_large
        self._used_when_settled = min(self._used_when_settled, used)
        if self.is_making_room() and used >= self._used_when_settled + _WORTH_FREEING:
            return True
        if time.time() >= self._next_expiry:
            return True
        return (too_many or too_large) and self._settled_at != self._situation()

    def seconds_until_due(self) -> float:
        """Returns how long it is until eviction is due, if the history does not change meanwhile."""
        return max(self._paused_until, 0 if self._is_wanted() else self._next_expiry) - time.time()

    def reconsider(self) -> None:
        """Makes the next check try eviction again, even if the last attempt could free nothing."""
        self._settled_at = None

    def _situation(self) -> tuple[int, int, int]:
        """Summarises the store. While this stays the same, another attempt would evict nothing more."""
        state = self._store.state
        growth = self._store.used() * 16 // self._settings.max_store_size
        return state.next_turn + state.next_restore, len(state.open), growth

    def apply(self, is_asked_for: bool = False) -> Evicted:
        """Evicts until the limits are met or nothing more may go.

        `is_asked_for` is set by `cowfs gc`. Originals that the person destroyed themselves then need no
        warning.
        """
        store, quota = self._store, self._settings.max_store_size
        started, evicted = time.monotonic(), Evicted()
        if store.used() > quota:
            self._flush_journal()
        if store.state.garbage and store.used() > quota:
            self.sweep()
        self._next_expiry, is_settled = math.inf, False
        try:
            for _ in range(_MOST_ROUNDS):
                situation, used = self._situation(), store.used()
                with self._reading() as reader:
                    has_evicted = self._evict_once(reader, evicted, is_asked_for)
                is_pressed = store.used() > quota or self.is_making_room()
                if (has_evicted and is_pressed) or store.state.garbage > store.used() // _SWEEP_AT_FRACTION:
                    self.sweep()
                    self._flush_journal()
                if not has_evicted or not (store.used() > quota or self.is_making_room()):
                    is_settled = True
                    break
        finally:
            took = time.monotonic() - started
            if took > _LONGEST_UNPAUSED_SECONDS:
                self._paused_until = time.time() + took * _PAUSE_PER_WORK
        # `situation` is from before the history was read, because later changes have not been considered.
        self._settled_at = situation if is_settled else None
        self._used_when_settled = min(used, store.used())
        self.over_quota = is_settled and store.used() > quota
        return evicted

    def _flush_journal(self) -> None:
        """Moves the journal into LMDB, where records take less room and deleted ones take none."""
        if self._store.has_room_to_flush():
            self._store.tables.flush_journal_if_there_is_room()

    def limits(self, reader: Reader, inventory: Inventory) -> EvictionLimits:
        store = self._store
        kept = [turn for turn in inventory.turns.values() if not turn.expired]
        kept.sort(key=lambda turn: turn.point, reverse=True)
        steps = {turn.id: store.steps(turn.id) for turn in kept}

        def changed(turn: Turn) -> bool:
            return turn.summary.changed if turn.summary else any(step.first for step in steps[turn.id])

        unfinished = [turn for turn in kept if turn.ended is None or turn.point >= reader.horizon]
        newest = [
            *(turn for turn in unfinished if turn.kind != "unmarked"),
            next((turn for turn in kept if is_marked(turn) and turn.ended and changed(turn)), None),
            next((turn for turn in kept if turn.id < 0 and turn.kind != "rollback"), None),
        ]
        listed = [
            *unfinished,
            next((turn for turn in kept if turn.id > 0), None),
            next((turn for turn in kept if turn.id > 0 and changed(turn)), None),
        ]
        return EvictionLimits(
            keep_originals=self._settings.keep_originals,
            large_from=eviction.large_from(self._settings.max_store_size),
            checkpoints=[checkpoint.point for checkpoint in store.checkpoints() if checkpoint.pinned],
            pins=self._points_in_use(),
            newest={turn.id for turn in newest if turn},
            listed={turn.id for turn in listed if turn},
            ends={turn.id: max([turn.point, *(step.last for step in steps[turn.id])]) for turn in kept},
        )

    def _evict_once(self, reader: Reader, evicted: Evicted, is_asked_for: bool) -> bool:
        """Runs one round of eviction, and returns whether it removed anything."""
        store = self._store
        used = store.used()
        inventory = Inventory.of_everything(reader)
        limits = self.limits(reader, inventory)
        limits.is_disk_full = self.is_making_room()
        turns = self._past_count_or_age(inventory, limits)
        expiry.mark_expired(store, self._lock, turns)
        for turn in turns:
            del limits.ends[turn.id]
        ranking = Ranking(inventory, limits)
        chosen: set[Rank] = set()
        if not turns:  # Otherwise the next round measures what those have freed.
            ranking, chosen = self._choose(ranking, limits, used, is_asked_for)
            turns = [inventory.turns[turn] for rank, turn in ranking.turn_at.items() if rank in chosen]
            expiry.mark_expired(store, self._lock, turns)
        chosen.add(UNREAD)
        why = {
            copy: _REASONS.get(rank[0], Reason.EXPIRED)
            for copy, rank in ranking.of_copy.items()
            if rank in chosen
        }
        lost = [v for v in inventory.versions() if any(c in why and not c.is_after for c in v.copies)]
        ids = {turn.id for turn in turns}
        unlisted = (version for version in inventory.versions() if version.step[0] in ids)
        expiry.note_paths(store, inventory, [*lost, *unlisted], max(100, self._settings.max_store_size >> 14))
        expiry.drop_copies(store, self._lock, inventory, why)
        pinned = [*limits.checkpoints, *limits.pins]
        if turns or (store.state.expired_before and pinned != self._cleared_for):
            self._cleared_for = pinned
            points = [turn.point for turn in inventory.turns.values() if not turn.expired]
            points = sorted([*points, *pinned, reader.horizon])
            secrets = SecretFiles(reader, Policy(self._settings).is_secret)
            expiry.mark_secret(store, self._lock, secrets.secret_because_of_changes_before(points[0]))
            expiry.delete_records(store, self._lock, inventory, points)
        evicted.turns += sum(turn.id > 0 for turn in turns)
        evicted.versions += len(lost)
        return bool(turns or why)

    def _past_count_or_age(self, inventory: Inventory, limits: EvictionLimits) -> list[Turn]:
        """Returns the turns that `keep_turns` and `keep_age` evict.

        The person chose those limits, so they apply to originals too.
        """
        most, age, now = self._settings.keep_turns, self._settings.keep_age, time.time()
        excess = sum(turn > 0 for turn in limits.ends) - most if most is not None else 0
        candidates = [inventory.turns[turn] for turn in limits.ends.keys() - limits.newest - limits.listed]
        found = []
        for turn in sorted(candidates, key=lambda turn: turn.point):
            if excess <= 0 and (age is None or (turn.ended or 0) >= now - age):
                break
            excess -= turn.id > 0
            found.append(turn)
        if age is not None:
            ends = (inventory.turns[turn].ended or now for turn in limits.ends)
            self._expire_by(min((end + age for end in ends if end + age > now), default=now + age))
        return found

    def _expire_by(self, moment: float) -> None:
        self._next_expiry = min(self._next_expiry, max(moment, time.time() + 1))

    def _choose(
        self, ranking: Ranking, limits: EvictionLimits, used: int, is_asked_for: bool
    ) -> tuple[Ranking, set[Rank]]:
        """Chooses the ranks to evict for the quota and the disk, except those awaiting a warning."""
        quota = self._settings.max_store_size
        if used <= quota and not limits.is_disk_full:
            self._announce(ranking, [])
            return ranking, set()
        sizes = ranking.content_bytes(below=Tier.CHECKPOINT)
        sizes.update(ranking.record_bytes())
        unevictable = used - sizes.total()
        # If what must be kept already exceeds the quota, evicting everything else would not meet it. The rest
        # is then limited to a quarter of the quota.
        room = quota - unevictable if unevictable < quota else quota // 4
        chosen = eviction.choose(sizes, sizes.total() - room, room)
        if limits.is_disk_full:
            chosen |= self._for_the_disk(ranking, sizes)
        waiting = [
            version
            for version in ranking.originals_lost_with(chosen)
            if self._needs_notice(ranking, version, used, is_asked_for)
        ]
        self._announce(ranking, waiting, ranking.protected_originals if unevictable >= quota else [])
        if ranking.protected_originals:
            self._expire_by(min(map(ranking.protected_until, ranking.protected_originals)))
        if not waiting:
            return ranking, chosen
        chosen -= {ranking.of_version[version] for version in waiting}
        return Ranking(ranking.inventory, replace(limits, awaiting_notice=set(waiting))), chosen

    def _for_the_disk(self, ranking: Ranking, sizes: Counter[Rank]) -> set[Rank]:
        """Chooses ranks for a nearly full disk: the person's recent deletions, then others that help."""
        inventory, recently = ranking.inventory, time.time() - _MAKING_ROOM_SECONDS
        chosen = {
            rank
            for version, rank in ranking.of_version.items()
            if rank[0] == Tier.OWN_DELETION and sizes[rank] >= _WORTH_FREEING
            if (turn := inventory.turn_of(version)) and (turn.ended or math.inf) > recently
        }
        shortage = self.disk_shortage() - self._store.tables.reusable() - sum(sizes[rank] for rank in chosen)
        # Other programs may have filled the disk. So evict whole turns only if the store can no longer
        # record, and if that would end the shortage.
        takes_turns = bool(self._store.full) and sizes.total() > shortage
        others = Counter(
            {
                rank: size
                for rank, size in sizes.items()
                if rank not in chosen and (takes_turns or (rank[0] < Tier.TURN and size >= _WORTH_FREEING))
            }
        )
        return chosen | eviction.choose(others, shortage, shortage) if shortage > 0 else chosen

    def _needs_notice(self, ranking: Ranking, version: FileVersion, used: int, is_asked_for: bool) -> bool:
        """Whether an original that is next to go must wait until the person has been told."""
        told_at, tier = self.warnings.told_at(version.seq), ranking.of_version[version][0]
        if not ranking.inventory.is_changed_by_person(version):
            if told_at is None:
                return True
            if is_asked_for or time.time() >= told_at + self.warnings.grace:
                return False
            self._expire_by(told_at + self.warnings.grace)
            return True
        if told_at or is_asked_for or tier == Tier.OWN_DELETION:
            return False
        # A server's writes count as a person's, and there may be nobody to warn. So contents that were both
        # written and destroyed outside agents' turns wait only until the store is somewhat over its quota.
        is_within_limit = tier == Tier.TURN and used < self._settings.max_store_size * _OVERSHOOT_FOR_A_NOTICE
        return not version.written_at or is_within_limit

    def _announce(
        self, ranking: Ranking, waiting: Collection[FileVersion], protected: Collection[FileVersion] = ()
    ) -> None:
        """Updates the warning about originals that are about to expire.

        `waiting` are next to be evicted. `protected` keep the store over its quota, and go when
        `keep_originals` ends.
        """
        warnings, everything = self.warnings, [*waiting, *protected]
        untold = sum(version.size for version in protected if not warnings.told_at(version.seq))
        is_new = untold > self._settings.max_store_size // 10 or any(
            not warnings.told_at(version.seq) for version in waiting
        )
        notice = warnings.notice if everything else None
        if is_new:
            everything.sort(key=lambda version: version.size, reverse=True)
            notice = PendingExpiry(
                through=max(version.seq for version in everything),
                count=len(everything),
                size=sum(version.size for version in everything),
                paths=[ranking.inventory.path(version) for version in everything[:_PATHS_IN_A_NOTICE]],
                kept_until=0 if waiting else min(map(ranking.protected_until, protected)),
            )
        with self._lock:
            warnings.announce(notice)

    def _pinned(self) -> list[int]:
        """The points of named checkpoints, and of the states that are in use."""
        named = [checkpoint.point for checkpoint in self._store.checkpoints() if checkpoint.pinned]
        return named + self._points_in_use()

    def _points_in_use(self) -> list[int]:
        """The bases of forks, and the states that a checkout or a command is reading."""
        return [*Forks(self._store.directory).points(), *held(f"{self._store.directory}/{PINS}")]

    def has_kept(self, point: int) -> bool:
        """Whether every record from `point` on is still there."""
        oldest = (
            next(each, None)
            for each in (self._store.turns(reverse=False), self._store.restores(reverse=False))
        )
        points = [*self._pinned(), *(turn.point for turn in oldest if turn and not turn.expired)]
        return point > self._store.state.expired_before or any(each <= point for each in points)

    def sweep(self) -> None:
        """Deletes the chunks and held files that no record refers to."""
        store = self._store
        if store.held.files:
            with self._lock, contextlib.suppress(OSError):
                store.commit_staged()
            store.chunker.drop_unneeded(self._lock)
        with self._lock:
            store.state.garbage = 0
            store.put_state()
            try:
                store.commit_staged()
            except OSError:
                store.tables.flush_journal()  # With no room in the journal, LMDB may still have free pages.
            store.chunks.begin_sweep()
        store.chunks.finish_sweep(self._named_extents(), self._lock)

    def _named_extents(self) -> Iterator[Extent]:
        self._store.tables.sync()
        for change in self._store.readable_changes():
            yield from (extent for extent in (change.before_blocks, change.after_blocks) if extent)
