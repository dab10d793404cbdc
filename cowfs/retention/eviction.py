"""Chooses what to evict: the least valuable first, and only as much as helps. It changes nothing.

Each version of a file gets a rank, and lower ranks are evicted first. A version is read through the blocks
that later changes saved, so a saved copy takes the highest rank among the versions that need it. Copies of
the same rank are evicted together.
"""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from cowfs.capture import block_ranges
from cowfs.capture.block_ranges import Spans
from cowfs.retention.inventory import FileHistory, FileVersion, Inventory, SavedCopy
from cowfs.store.records import block_count

RECORD_BYTES = 300  # about what a change, or a turn, takes with its keys
_LOW_WATER = 0.9  # Eviction reads the whole history, so it makes some room to spare.
# A rank is too small to help if it frees less than the available room divided by this.
_TOO_SMALL_TO_HELP = 100


class Tier(IntEnum):
    """The first part of a rank. Lower tiers are evicted first."""

    UNREAD = 0  # No version that is kept needs the copy.
    REBUILDABLE = 1
    OWN_DELETION = 2  # The person deleted the file to make room on a nearly full disk.
    LARGE = 3
    TURN = 4
    # The quota evicts none of these.
    CHECKPOINT = 5
    NEWEST = 6
    ORIGINAL = 7


Rank = tuple[Tier, int]  # within a tier, the lower number goes first
UNREAD: Rank = (Tier.UNREAD, 0)
# By rank: the blocks for which a file's earlier versions have not found a saved copy yet.
_Readers = dict[Rank, Spans]


@dataclass
class EvictionLimits:
    """What eviction must keep."""

    keep_originals: float
    large_from: int  # the size from which a superseded version goes before any turn does
    checkpoints: list[int]  # The points of the named checkpoints.
    pins: list[int]  # the points of the states that running commands are reading
    newest: set[int]  # the turns that must stay undoable: open marked ones, the newest, the newest restore
    listed: set[int]  # the turns that stay in the log, though their contents may go
    ends: dict[int, int]  # the last point of each turn that has not expired
    is_disk_full: bool = False
    # Originals that stay until the user has been told that they are about to go.
    awaiting_notice: set[FileVersion] = field(default_factory=set)


def large_from(quota: int) -> int:
    """Returns the size from which a superseded version is evicted early.

    That is 1 MiB, or less under a quota so small that a few hundred builds of that size would fill it.
    """
    return min(max(quota // 256, 128 << 10), 1 << 20)


class Ranking:
    """Ranks every version, saved copy and turn of an inventory."""

    def __init__(self, inventory: Inventory, limits: EvictionLimits) -> None:
        self.inventory = inventory
        self._limits = limits
        self._now = time.time()
        self._starts = sorted((inventory.turns[turn].point, turn) for turn in limits.ends)
        self._start_points = [point for point, _ in self._starts]
        self._checkpoints, self._pins = sorted(limits.checkpoints), sorted(limits.pins)
        self._newest_points = sorted(inventory.turns[turn].point for turn in limits.newest)
        self._tree_orders: dict[tuple[int, bytes], int] = {}
        self._step_orders: dict[tuple[int, int], int] = {}
        self.of_version: dict[FileVersion, Rank] = {}
        self.of_copy: dict[SavedCopy, Rank] = {}
        self.protected_originals: list[FileVersion] = []
        for file in inventory.files.values():
            self._rank_file(file)
        holders = [*self.protected_originals, *limits.awaiting_notice]
        staying = limits.newest | limits.listed | {version.step[0] for version in holders}
        self._staying = staying & limits.ends.keys()
        # The turns that can expire, by the rank with which each does.
        self.turn_at = {self._turn_rank(turn): turn for turn in limits.ends if turn not in staying}

    def protected_until(self, version: FileVersion) -> float:
        """Returns until when an original that an agent or a restore destroyed is kept, or 0 for other
        versions.
        """
        turn = self.inventory.turn_of(version)
        if not turn or turn.expired or not (version.is_original and version.is_destroyed):
            return 0
        if self.inventory.is_changed_by_person(version):
            return 0
        return (turn.ended or self._now) + self._limits.keep_originals

    def _turn_rank(self, turn: int) -> Rank:
        return Tier.TURN, self._limits.ends[turn]

    def _rank(self, version: FileVersion, is_intermediate: bool) -> Rank:
        """`is_intermediate` says that the same turn changed the file before, so its undo does not need this
        version.
        """
        limits, turn = self._limits, version.step[0]
        if version in limits.awaiting_notice:
            return Tier.ORIGINAL, 0
        if self.protected_until(version) > self._now:
            self.protected_originals.append(version)
            return Tier.ORIGINAL, 0
        if _is_state_at(version, self._pins):
            return Tier.NEWEST, 0
        is_own_deletion = version.is_deleted and self.inventory.is_changed_by_person(version)
        if limits.is_disk_full and is_own_deletion:
            return Tier.OWN_DELETION, self._step_orders.setdefault(version.step, version.seq)
        if _is_state_at(version, self._checkpoints) and (version.is_destroyed or not limits.is_disk_full):
            return Tier.CHECKPOINT, 0
        if not version.is_destroyed:
            is_needed = turn in limits.newest and not is_intermediate and not version.rebuildable_tree
            return (Tier.NEWEST, 0) if is_needed and not limits.is_disk_full else UNREAD
        latest = self._latest_turn_that_needs(version)
        if latest == UNREAD:
            return UNREAD
        if version.rebuildable_tree:
            return Tier.REBUILDABLE, self._tree_orders.setdefault(
                (turn, version.rebuildable_tree), version.seq
            )
        if turn in limits.newest and not is_intermediate:
            return Tier.NEWEST, 0
        if version.size >= limits.large_from and version.is_replaced:
            return Tier.LARGE, version.seq
        return latest

    def _latest_turn_that_needs(self, version: FileVersion) -> Rank:
        """Returns the rank of the newest turn that needs the version.

        The turn that changed it needs it for an undo. A turn that began while it was current needs it for a
        restore.
        """
        limits, turn = self._limits, version.step[0]
        if turn in limits.newest:
            return Tier.NEWEST, 0
        # Such a turn may stay open for days, so its versions are evicted one by one.
        if turn in limits.listed:
            return Tier.TURN, version.seq
        if _is_state_at(version, self._newest_points) and turn not in limits.ends:
            return Tier.NEWEST, 0
        rank = self._turn_rank(turn) if turn in limits.ends else UNREAD
        if index := bisect_right(self._start_points, version.seq):
            point, other = self._starts[index - 1]
            if point > version.previous:
                rank = max(rank, self._turn_rank(other))
        return rank

    def _rank_of_what_it_left(self, version: FileVersion) -> Rank:
        """Ranks the copy of what an edit run left, which only the diff of its own turn needs."""
        turn = version.step[0]
        if turn not in self._limits.ends:
            return UNREAD
        if version.rebuildable_tree:
            return Tier.REBUILDABLE, self._tree_orders.setdefault(
                (turn, version.rebuildable_tree), version.seq
            )
        return (Tier.TURN, version.seq) if turn in self._limits.listed else self._turn_rank(turn)

    def _rank_file(self, file: FileHistory) -> None:
        readers: _Readers = {}
        # Versions that were only renamed or appended to. They keep a later copy for as long as their turn is
        # kept, unless that copy is evicted before turns are. Otherwise every append to a log would keep the
        # rotated log.
        weak_readers: _Readers = {}
        last_turn = 0
        for version in file.versions:
            rank = UNREAD
            if version.size and (version.is_destroyed or not version.is_lost):
                rank = self.of_version[version] = self._rank(version, version.step[0] == last_turn)
                if rank != UNREAD:
                    _add_reader(readers, rank, version.size)
                elif not version.is_destroyed:
                    _add_reader(weak_readers, self._latest_turn_that_needs(version), version.size)
            last_turn = version.step[0]
            for copy in version.copies:
                own = self._rank_of_what_it_left(version) if copy.is_after else rank
                strong, weak = _served_by(copy, readers), _served_by(copy, weak_readers)
                self.of_copy[copy] = max(own, strong, weak if own[0] in (Tier.UNREAD, Tier.TURN) else UNREAD)

    def content_bytes(self, below: Tier | None = None) -> Counter[Rank]:
        """Returns the bytes that evicting each rank frees. A shared chunk counts for its highest rank."""
        sizes: Counter[Rank] = Counter()
        counted: set[bytes] = set()
        for copy, rank in sorted(self.of_copy.items(), key=lambda item: item[1], reverse=True):
            if below is not None and rank[0] >= below:
                counted.update(copy.chunks())
            else:
                sizes[rank] += self.inventory.stored_bytes(copy, counted)
        return sizes

    def record_bytes(self) -> Counter[Rank]:
        """What expiring each turn frees in records. See `expiry.delete_records` for those that can go."""
        inventory, ends = self.inventory, self._limits.ends
        points = [*self._checkpoints, *self._pins, *(inventory.turns[turn].point for turn in self._staying)]
        points.sort()
        first_kept = points[0] if points else float("inf")
        sizes = Counter(dict.fromkeys(self.turn_at, RECORD_BYTES))
        for turn in inventory.turns.values():
            # The records of an expired turn stay for as long as an older turn does.
            index = bisect_right(self._start_points, turn.point)
            if turn.point < first_kept and index:
                sizes[self._turn_rank(self._starts[index - 1][1])] += (
                    inventory.records[turn.id] * RECORD_BYTES
                )
        for file in inventory.files.values():
            birth, death = file.versions[0], file.versions[-1]
            if birth.is_creation and death.is_deleted and birth.seq > first_kept:
                turns = {version.step[0] for version in file.versions}
                is_unseen = bisect_right(points, birth.seq) == bisect_right(points, death.seq)
                if is_unseen and turns.isdisjoint(self._staying) and (kept := turns & ends.keys()):
                    for each in kept:
                        sizes[self._turn_rank(each)] += file.records * RECORD_BYTES // len(kept)
        return sizes

    def originals_lost_with(self, ranks: Collection[Rank]) -> Iterator[FileVersion]:
        """Yields the originals of these ranks, and those of lower ranks that may depend on their blocks."""
        last = max(ranks, default=UNREAD)
        for version, rank in self.of_version.items():
            if version.is_original and version.is_destroyed and UNREAD < rank <= last:
                saved = sum(copy.end - copy.first for copy in version.copies if not copy.is_after)
                if rank in ranks or saved < block_count(version.size):
                    yield version


def _is_state_at(version: FileVersion, points: list[int]) -> bool:
    """Whether the file was this version at one of the sorted `points`."""
    return bisect_right(points, version.previous) < bisect_right(points, version.seq)


def _add_reader(readers: _Readers, rank: Rank, size: int) -> None:
    blocks = block_count(size)
    for each in [each for each in readers if each <= rank]:
        block_ranges.take(readers[each], 0, blocks)
        if not readers[each]:
            del readers[each]
    readers[rank] = [(0, blocks), *readers.get(rank, ())]


def _served_by(copy: SavedCopy, readers: _Readers) -> Rank:
    """Returns the highest rank that needs the copy, and removes its blocks from what `readers` still need."""
    served = [rank for rank, wanted in readers.items() if block_ranges.take(wanted, copy.first, copy.end)]
    for rank in served:
        if not readers[rank]:
            del readers[rank]
    return max(served, default=UNREAD)


def choose(sizes: Counter[Rank], excess: int, room: int) -> set[Rank]:
    """Returns the lowest ranks that together free `excess` bytes. `room` is the space for evictable data."""
    chosen: list[Rank] = []
    freed, spare = 0, room * (1 - _LOW_WATER)
    for rank in sorted(sizes):
        # Free some extra room only within the current tier, never from a more valuable one.
        if freed >= excess + (spare if chosen and rank[0] == chosen[-1][0] else 0):
            break
        chosen.append(rank)
        freed += sizes[rank]
    return set(chosen) - set(
        _not_helping(reversed(chosen), sizes, max(freed - excess - spare / 2, (freed - excess) / 2), room)
    )


def _not_helping(ranks: Iterable[Rank], sizes: Counter[Rank], surplus: float, room: int) -> Iterator[Rank]:
    """Yields the small ranks that can be kept, because the others free `surplus` bytes more than needed."""
    for rank in ranks:
        if rank != UNREAD and sizes[rank] <= min(surplus, max(room // _TOO_SMALL_TO_HELP, 16 * RECORD_BYTES)):
            surplus -= sizes[rank]
            yield rank
