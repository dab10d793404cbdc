"""Erases quarantined versions of files from the store, without losing blocks that other versions need.

An old version is read through the pre-images of later changes. So before a pre-image is erased, each older
version that depends on it gets its own copy of the blocks that it needs.
"""

import threading
from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from stat import S_IFREG
from typing import NamedTuple

from cowfs.capture import block_ranges
from cowfs.capture.block_ranges import Spans
from cowfs.history.reader import Reader
from cowfs.history.refs import is_marked
from cowfs.history.versions import Version, after, before
from cowfs.retention.expiry import forget_summaries
from cowfs.store.chunks import Unavailable, digest
from cowfs.store.reasons import Reason
from cowfs.store.records import HASH_SIZE, Change, Extent, block_count


def hashes(extent: Extent | None) -> set[bytes]:
    return {name for _, name in extent.blocks()} if extent else set()


def hashes_of_version(reader: Reader, version: Version) -> set[bytes]:
    """Returns the hashes of the version's saved blocks.

    They are computed for a file that is still held, as happens when the disk has no room for its chunks.
    """
    try:
        content = reader.versions.content(version)
        return {
            name if len(name) == HASH_SIZE else digest(reader.versions.block(content, number))
            for number, name in content.stored.items()
        }
    except Unavailable:
        return set()


def hashes_saved_by(reader: Reader, change: Change) -> set[bytes]:
    saved, found = change.before_blocks, before(change)
    return hashes_of_version(reader, found) if saved and saved.is_held and found else hashes(saved)


class Pin(NamedTuple):
    """A point whose state must stay whole, and the named checkpoint or the fork that needs it."""

    point: int
    checkpoint: str = ""
    fork: str = ""


def pin_holding(reader: Reader, entry: Change, pinned: Sequence[Pin]) -> Pin | None:
    """Finds a pin whose state needs the contents that `entry` saved, and has no other copy of them."""
    for pin in pinned:
        chain = reader.chains.since(entry.oid, pin.point)
        then = before(chain[0]) if chain else None
        now = before(entry)
        if then and now and pin.point < entry.seq and reader.versions.same_contents(then, now):
            wanted = [(0, block_count(then.meta.size))]
            for change in chain:
                saved = change.before_blocks
                if saved and block_ranges.take(wanted, saved.first, saved.end) and change.step == entry.step:
                    return pin
    return None


def erase(
    reader: Reader, lock: threading.Lock, chosen: Sequence[Change], staying: Collection[Change]
) -> None:
    """Erases the versions that the `chosen` changes found, and keeps those that the `staying` ones found.

    Each change is a restore's first change to a file. Unused chunks remain until the next sweep.
    """
    store = reader.store
    entries, others, chains = _by_object(chosen), _by_object(staying), defaultdict(list)
    for change in store.readable_changes(0, reader.horizon):
        if change.oid in entries:
            chains[change.oid].append(change)
    pins = [checkpoint.point for checkpoint in store.checkpoints() if checkpoint.pinned]
    altered = [
        change
        for oid, chain in chains.items()
        for change in _FileEraser(reader, entries[oid], others.get(oid, ()), pins).erase(chain)
    ]
    with lock:
        for change in altered:
            current = store.change(change.seq) or change
            current.before_blocks, current.after_blocks, current.why_unsaved = (
                change.before_blocks,
                change.after_blocks,
                change.why_unsaved,
            )
            store.put_change(current)
        forget_summaries(store, {change.step for change in altered})


def _by_object(changes: Collection[Change]) -> dict[int, list[Change]]:
    found = defaultdict(list)
    for change in changes:
        found[change.oid].append(change)
    return dict(found)


class _FileEraser:
    """Erases the chosen versions of one file, working back from its newest edit run."""

    def __init__(
        self, reader: Reader, chosen: Sequence[Change], staying: Sequence[Change], pins: Sequence[int]
    ) -> None:
        self._reader = reader
        self._chosen = chosen
        self._chosen_steps = {change.step for change in chosen}
        self._staying_steps = {change.step for change in staying}
        self._pins = pins
        self._versions = [version for change in chosen if (version := before(change))]
        self._hashes = {name for version in self._versions for name in hashes_of_version(reader, version)}
        self._exposed: Spans = []  # The blocks that older versions would look for in an erased pre-image.

    def erase(self, chain: list[Change]) -> Iterator[Change]:
        """Alters the records in `chain`, and yields those that changed.

        The reader's own records are untouched.
        """
        starts = [index for index, change in enumerate(chain) if not change.continues or not index]
        for start, end in reversed(list(zip(starts, [*starts[1:], len(chain)], strict=True))):
            run, maker = chain[start:end], chain[start - 1] if start else None
            was = [(change.before_blocks, change.after_blocks, change.why_unsaved) for change in run]
            self._update_post_image(run[-1])
            self._update_pre_image(run, maker)
            yield from (
                each
                for each, old in zip(run, was, strict=True)
                if (each.before_blocks, each.after_blocks, each.why_unsaved) != old
            )

    def _is_in_effect(self, change: Change) -> bool:
        """Whether the change belongs to a turn and has not been undone."""
        step = self._reader.store.step(change.step) if change.step[0] > 0 else None
        return bool(step and not step.undone and not self._reader.attempts.took_back(change))

    def _is_chosen(self, version: Version | None) -> bool:
        return version is not None and any(
            self._reader.versions.same_contents(version, each) for each in self._versions
        )

    def _update_post_image(self, last: Change) -> None:
        """Keeps or drops the copy of what an edit run left. An undo uses it to detect later edits."""
        if self._is_in_effect(last):
            if last.after_blocks:
                block_ranges.take(self._exposed, last.after_blocks.first, last.after_blocks.end)
            if last.after:
                last.after_blocks = self._own_copy(after(self._unaltered(last)), last.after_blocks)
        elif not hashes(last.after_blocks).isdisjoint(self._hashes):
            last.after_blocks = None
        elif last.after_blocks:
            block_ranges.take(self._exposed, last.after_blocks.first, last.after_blocks.end)

    def _update_pre_image(self, run: list[Change], maker: Change | None) -> None:
        """Erases what the edit run found, or else gives it its own copy of the blocks that it needs.

        `maker` is the change before the run.
        """
        first = run[0]
        found = before(self._unaltered(first))
        is_entry = first.step in self._chosen_steps
        is_touched = self._exposed or any(
            not hashes_saved_by(self._reader, each).isdisjoint(self._hashes) for each in run
        )
        may_go = not is_entry and bool(is_touched) and self._is_unwanted(first, maker)
        goes = is_entry or (may_go and self._is_chosen(found))
        for change in reversed(run):
            saved = change.before_blocks
            if saved:
                block_ranges.take(self._exposed, saved.first, saved.end)
            if goes and (saved or any(change.seq == each.seq for each in self._chosen)):
                # Keep the range, so that a version which needs none of these blocks can still be read past
                # this change.
                change.before_blocks = Extent(saved.first, saved.end, []) if saved else Extent(0, 0, [])
                change.why_unsaved = Reason.PURGED
                if saved and (saved.runs or saved.is_held):
                    insort(self._exposed, (saved.first, saved.end))
        if found is None:
            self._exposed.clear()
        elif not goes and not first.why_unsaved and not (may_go and self._is_a_draft(maker)):
            first.before_blocks = self._own_copy(found, first.before_blocks)

    def _is_unwanted(self, first: Change, maker: Change | None) -> bool:
        """Whether the version that `first` found was both written and replaced by undone work."""
        if first.step in self._staying_steps or any(first.previous < pin < first.seq for pin in self._pins):
            return False
        if first.step[0] < 0:
            return not (maker and self._is_in_effect(maker))
        return bool(
            maker and maker.step[0] > 0 and not self._is_in_effect(maker) and not self._is_in_effect(first)
        )

    def _is_a_draft(self, maker: Change | None) -> bool:
        """Whether an agent wrote this earlier state of the erased file, such as before an append.

        It is erased too.
        """
        turn = self._reader.store.turn(maker.step[0]) if maker else None
        return bool(turn and is_marked(turn) and not self._staying_steps)

    def _unaltered(self, change: Change) -> Change:
        return self._reader.chains.read_again(change) or change

    def _own_copy(self, version: Version, present: Extent | None) -> Extent | None:
        """Extends `present` with the version's blocks that would be lost with an erased pre-image."""
        needed = block_ranges.overlap(self._exposed, 0, block_count(version.meta.size))
        if not needed or version.kind != S_IFREG:
            return present
        first, end = needed[0][0], needed[-1][1]
        if present and present.first < present.end:
            first, end = min(first, present.first), max(end, present.end)
        versions = self._reader.versions
        try:
            content = versions.content(version)
            blocks = (number for number in versions.data_blocks(content) if first <= number < end)
            runs = self._reader.store.chunks.keep(
                (number, versions.block(content, number)) for number in blocks
            )
        except Unavailable:
            return present
        block_ranges.take(self._exposed, first, end)
        return Extent(first, end, runs)
