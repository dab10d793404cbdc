"""Chunks held files: turns the pre-images in `held/` into compressed chunks, a batch at a time.

The order protects against a crash. The chunks are written to LMDB, the records are changed to name them, the
journal is synced, and only then are the held files deleted. A crash between any two steps leaves unused data
and loses nothing.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Literal

from cowfs.errors import CowfsError
from cowfs.store import cancellation
from cowfs.store.catalog import Catalog
from cowfs.store.chunks import Chunks, PendingChunks, Unavailable
from cowfs.store.held import LARGE_BYTES, HeldFiles
from cowfs.store.journal import Writes
from cowfs.store.keys import RETURNED, change_key, returned_key
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, Change, Extent, encode
from cowfs.store.reserve import JOURNAL_MARGIN

Blocks = list[tuple[int, bytes]]
# Reads a change's pre-image. It takes the change, the first block wanted and a maximum count, and returns
# numbered blocks. It may leave out blocks that are all zeros.
Source = Callable[[Change, int, int], Blocks]
GateLock = AbstractContextManager[object]
# Which held files to chunk. "small" is those up to LARGE_BYTES and "large" adds the rest, both only while the
# disk has plenty of room for each file. "all" is every file whose chunks fit on the disk.
Which = Literal["small", "large", "all"]

BATCH_FILES = 128
_BATCH_BLOCKS = 128
_BATCH_BYTES = 2 << 20
_ROOM_PER_FILE = 8  # Plenty of room is this many times the file's size.


class Chunker:
    """Chooses held files and chunks them.

    It takes the gate's lock only to choose files and to update records.
    """

    def __init__(
        self, catalog: Catalog, chunks: Chunks, held: HeldFiles, has_room: Callable[[int], bool]
    ) -> None:
        self._catalog = catalog
        self._tables = catalog.tables
        self._chunks = chunks
        self._held = held
        self._has_room = has_room
        self._batch_lock = threading.RLock()  # held for a batch; taken before the gate's lock
        self._begun: dict[
            int, PendingChunks
        ] = {}  # partly chunked files that are too large for one batch, by seq
        # The seqs of deletions whose inode a restore moved back into the workspace. The store has no copy of
        # those pre-images yet, so their blocks are read from the workspace.
        self.returned = {int.from_bytes(key[1:]) for key, _ in self._tables.scan(RETURNED, b"i")}

    def _largest(self, which: Which) -> int:
        """The size of the largest file to chunk now.

        A file and its chunks both take disk space until the last chunk is written.
        """
        room = self._tables.free_disk() + self._tables.reusable()
        if which == "all":
            return (room - JOURNAL_MARGIN) * 8 // 9
        return min(room // _ROOM_PER_FILE, LARGE_BYTES) if which == "small" else room // _ROOM_PER_FILE

    def _next_batch(self, which: Which) -> list[int]:
        """The seqs of the oldest held files that `which` selects. Call with the gate's lock held."""
        largest, batch, total = self._largest(which), list[int](), 0
        for seq, size in self._held.files.items() if self._has_room(0) else ():
            if size <= largest or seq in self._begun:
                total += size
                if len(batch) == BATCH_FILES or (batch and total > largest):
                    break
                batch.append(seq)
        return batch

    def next_returned(self, which: Which) -> list[int]:
        """The next seqs in `returned` to chunk. Call with the gate's lock held.

        Large files are always included, because the store has no other copy of them.
        """
        largest = self._largest("all" if which == "all" else "large")

        def fits(seq: int) -> bool:
            change = self._still_held(seq)
            found = change and change.before
            return not found or found.sparse or found.size <= largest or seq in self._begun

        return list(islice(filter(fits, self.returned), BATCH_FILES)) if self._has_room(0) else []

    def chunk_some(self, lock: GateLock, which: Which = "small") -> bool:
        """Chunks one batch of held files. Returns whether it made progress."""
        with lock:
            seqs = self._next_batch(which)
        return self.chunk_batch(seqs, self._held.read_some, lock)

    def _fits(self, size: int) -> bool:
        return self._has_room(size + size // 8)

    def has_work(self, which: Which) -> bool:
        """Call with the gate's lock held."""
        if self._begun or self.next_returned(which):
            return self._has_room(2 * _BATCH_BYTES)
        return bool(self._next_batch(which))

    def chunk_all(self, lock: GateLock, which: Which = "small") -> None:
        """Chunks the files that are held now.

        Files that arrive meanwhile are left, so that it ends on a busy mount.
        """
        with lock:
            last = max(self._held.files, default=0)
        while last:
            with lock:
                seqs = [seq for seq in self._next_batch(which) if seq <= last]
            if not self.chunk_batch(seqs, self._held.read_some, lock):
                return

    def chunk_one(self, seq: int, lock: GateLock) -> None:
        """Chunks the whole held file of one change. Raises OSError if it cannot."""
        while (size := self._held.files.get(seq)) is not None:
            if seq not in self._begun and not self._fits(size):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.chunk_batch([seq], self._held.read_some, lock)

    def revert_writes(self) -> None:
        """Frees what was appended to deleted files, once their writers have closed them."""
        for seq in self._held.written_to():
            if change := self._still_held(seq):
                self._held.revert_writes(change)

    def _still_held(self, seq: int) -> Change | None:
        with contextlib.suppress(CowfsError):
            change = self._catalog.change(seq)
            if change and change.before_blocks and change.before_blocks.is_held:
                return change
        return None

    def chunk_batch(self, seqs: Iterable[int], read: Source, lock: GateLock) -> bool:
        """Chunks as much of `seqs` as fits in one batch. Returns whether it made progress."""
        if self._tables.is_read_only:
            return False
        cancellation.check()
        with self._batch_lock, cancellation.shielded():
            writes: Writes = {}
            try:
                results = dict(self._chunked(seqs, read, writes))
                self._chunks.put_batch(writes)
            except OSError:
                self._chunks.abandoned |= bool(self._begun)
                self._begun.clear()
                raise
            finished = {seq: result for seq, result in results.items() if seq not in self._begun}
            if finished:
                self._finish(finished, lock)
            return bool(results)

    def _chunked(
        self, seqs: Iterable[int], read: Source, writes: Writes
    ) -> Iterator[tuple[int, PendingChunks | Reason]]:
        """Yields each seq with the chunks saved for it so far, or with the reason why there are none."""
        room = _BATCH_BYTES
        for seq in seqs:
            saving = self._begun.pop(seq, None) or self._chunks.begin_saving()
            change = self._still_held(seq)
            if change is None or change.before_blocks is None:
                yield seq, Reason.NONE
                continue
            most = min(_BATCH_BLOCKS, room // BLOCK + 1)
            try:
                blocks = read(change, max(saving.reached, change.before_blocks.first), most)
            except Unavailable as error:
                yield seq, error.reason if isinstance(error.reason, Reason) else Reason.UNKNOWN
                continue
            for number, data in blocks:
                self._chunks.add(saving, number, data, writes)
                room -= len(data)
            if len(blocks) == most and saving.reached < change.before_blocks.end:
                self._begun[seq] = saving
            yield seq, saving
            if room <= 0 or seq in self._begun:
                return

    def _finish(self, results: dict[int, PendingChunks | Reason], lock: GateLock) -> None:
        with lock:
            writes: Writes = {}
            ours = [seq for seq in results if seq in self._held.files]
            settled = []
            for seq, result in results.items():
                change = self._still_held(seq)
                if change and change.before_blocks and isinstance(result, PendingChunks):
                    change.before_blocks = result.extent(change.before_blocks.first, change.before_blocks.end)
                elif change and change.before_blocks and isinstance(result, Reason) and seq in ours:
                    change.before_blocks, change.why_unsaved = (
                        Extent(change.before_blocks.first, change.before_blocks.end, []),
                        result,
                    )
                elif change:
                    continue  # A restore has moved it back meanwhile.
                if change:
                    writes[change_key(seq)] = encode(change)
                settled.append(seq)
            writes.update((returned_key(seq), None) for seq in settled if seq in self.returned)
            self._tables.commit(writes)
            self.returned.difference_update(settled)
            for seq in ours:
                self._held.let_go(seq)
        self._remove(ours)

    def _remove(self, seqs: list[int]) -> None:
        if seqs:
            self._tables.sync()
        for seq in seqs:
            self._held.unlink(seq)

    def give_up(self, seq: int) -> None:
        """Stops trying to chunk a file that was moved back and no longer has the pre-image.

        Call with the gate's lock held.
        """
        self.returned.discard(seq)
        self._tables.stage(returned_key(seq), None)

    def drop_unneeded(self, lock: GateLock) -> None:
        """Deletes the held files of changes that were evicted or purged.

        Commit the eviction or purge first.
        """
        with self._batch_lock:
            with lock:
                seqs = [*self._held.files, *self._begun]
            unneeded = [seq for seq in seqs if not self._still_held(seq)]
            with lock:
                for seq in unneeded:
                    self._begun.pop(seq, None)
                    self._held.let_go(seq)
            self._remove(unneeded)
