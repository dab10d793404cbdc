"""The store's key-value layer: LMDB, overlaid with the writes that are so far only in the journal.

A write is first staged in memory, then committed to the journal, and at last flushed into LMDB. Readers see
it from the start.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Literal, cast

import lmdb

from cowfs.errors import CowfsError
from cowfs.store import cancellation
from cowfs.store.copy import COPIED_AT_ONCE, DataFileCopy
from cowfs.store.environment import Environment
from cowfs.store.index import DERIVED, derive, net_writes
from cowfs.store.journal import Journal, Operation, Writes, frame, sync_path
from cowfs.store.keys import loss_key, name_key
from cowfs.store.overlay import Overlay, laid_over
from cowfs.store.pages import AFTER_EVERY_KEY, PageFile
from cowfs.store.records import Loss, Place, damaged, encode

OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
CHUNKS = b"k"
_FLUSHED_KEY = b"!folded"  # the number of the last journal file that is in LMDB
_LOCK_TABLE_BYTES = 8192
_PAGE_OF_KEYS = 512
_BYTES_PER_ENTRY = 150
_BYTES_PER_CHANGE = 3 * _BYTES_PER_ENTRY + 150
FLUSH_AT = 8 << 20
_FLUSH_LIMIT = 24 << 20


def _flushed_marker(number: int) -> Writes:
    return {_FLUSHED_KEY: b"%d %d" % (number, number)}


class Tables:
    """One ordered key space that any thread may read and write.

    LMDB transactions are kept short, so that a compaction can replace the file.
    """

    def __init__(
        self,
        directory: str,
        verify: Literal["no", "trees", "thoroughly"] = "no",
        sync_first: Callable[[], None] = lambda: None,
    ) -> None:
        """`sync_first` syncs the held files.

        It is called before any records that refer to them are synced.
        """
        self._directory = directory
        self._sync_first = sync_first
        self._data = f"{directory}/data.mdb"
        self._damaged_data = f"{directory}/damaged.mdb"
        self._memory = threading.RLock()  # guards the overlay, the journal and the `_env` handle
        self._writer = threading.RLock()  # held across an LMDB write; taken before `_memory`
        DataFileCopy.discard(directory)
        self._written_meanwhile: set[bytes] | None = None  # not None during a compaction
        self._env: Environment
        self._is_open = False
        if verify != "no" and os.path.exists(self._data) and os.path.getsize(self._data):
            self.repair(thoroughly=verify == "thoroughly")
        if not self._is_open:
            self._open()
        self._recent, self._flushing = Overlay(), Overlay()
        self._staged: Writes = {}
        self._operations: list[Operation] = []  # in the journal, and not yet in the overlay
        self._renamed: set[Place | None] = set()  # the names that those operations add or remove
        self.unflushed = 0
        self.is_read_only = False
        # With more unflushed bytes than this, a writer should wait for a flush.
        self.flush_limit = _FLUSH_LIMIT
        try:
            self._replay()
        except BaseException:
            self._env.close()
            raise

    def _replay(self) -> None:
        # The number of the last flushed journal file is stored twice, to detect damage. If it is damaged,
        # every file is replayed, which does no harm.
        flushed, _, copy = (self.get(_FLUSHED_KEY) or b"").partition(b" ")
        self._journal = Journal(self._directory, int(flushed) if flushed == copy and flushed.isdigit() else 0)
        self._overlay(net_writes(self._journal.replay(), self._get))
        if self._journal.torn:
            self.stage(loss_key(), encode(Loss("the journal is damaged, and ends early", is_tail=True)))

    def _open(self) -> None:
        # LMDB writes its lock table through a mapping, where a full disk is SIGBUS.
        with open(os.open(f"{self._directory}/lock.mdb", os.O_RDWR | os.O_CREAT, 0o600), "rb") as table:
            os.posix_fallocate(table.fileno(), 0, _LOCK_TABLE_BYTES)
        self._env = Environment(self._directory, self._memory, readahead=False)
        self._is_open = True

    def get(self, key: bytes) -> bytes | None:
        cancellation.check()
        with self._memory:
            if self._operations and key[0] in DERIVED:
                self._derive()
            return self._get(key)

    def get_name(self, place: Place) -> bytes | None:
        """As `get(name_key(place))`, but pending operations are derived only if one touches
        this name.
        """
        with self._memory:
            if place in self._renamed:
                self._derive()
            return self._get(name_key(place))

    def _get(self, key: bytes) -> bytes | None:
        if key in self._recent:
            return self._recent[key]
        if key in self._flushing:
            return self._flushing[key]
        return self._get_stored(key)

    def _get_stored(self, key: bytes) -> bytes | None:
        try:
            return self._env.snapshot().get(key)  # type: ignore[return-value]
        except lmdb.Error as error:
            self._env.drop_snapshot()
            raise damaged(str(error)) from None

    def derive(self) -> None:
        """Derives the indexes for pending operations. Every committed change then has its `previous`."""
        if self._operations:
            with self._memory:
                self._derive()

    def _derive(self) -> None:
        self._recent.update(derive(self._operations, self._get))
        self._operations.clear()
        self._renamed.clear()

    def scan(self, start: bytes, stop: bytes, reverse: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """The entries with start <= key < stop."""
        with self._memory:
            if self._operations and any(start[:1] <= bytes([table]) <= stop[:1] for table in DERIVED):
                self._derive()
            layers = [
                layer.between(start, stop, reverse) for layer in (self._recent, self._flushing) if layer
            ]
        stored = self._stored(start, stop, reverse, values=True)
        return laid_over(layers, stored, reverse) if layers else stored

    def stored_keys(self, start: bytes, stop: bytes) -> Iterator[bytes]:
        """The keys that are in LMDB itself."""
        return (key for key, _ in self._stored(start, stop, reverse=False, values=False))

    def _stored(
        self, start: bytes, stop: bytes, reverse: bool, values: bool, most: int = _PAGE_OF_KEYS
    ) -> Iterator[tuple[bytes, bytes]]:
        wanted = 4
        while True:
            with self._memory:
                try:
                    page = self._page(stop if reverse else start, wanted, reverse, values)
                except lmdb.Error as error:
                    self._env.drop_snapshot()
                    raise damaged(str(error)) from None
            for entry in page:
                if not start <= entry[0] < stop:
                    return
                yield entry
            if len(page) < wanted:
                return
            start, stop = (start, page[-1][0]) if reverse else (page[-1][0] + b"\0", stop)
            wanted = min(wanted * 4, most)

    def _page(self, key: bytes, wanted: int, reverse: bool, values: bool) -> list[tuple[bytes, bytes]]:
        with self._env.snapshot().cursor() as cursor:
            found = cursor.set_range(key) if key else cursor.first()
            if reverse:
                found = cursor.prev() if found else cursor.last()
            if not found:
                return []
            if not values:
                return [(bytes(key), b"") for key in islice(cursor.iternext(keys=True, values=False), wanted)]
            entries = cursor.iterprev() if reverse else cursor.iternext()
            return cast(list[tuple[bytes, bytes]], list(islice(entries, wanted)))

    def _overlay(self, writes: Writes) -> None:
        self._recent.update(writes)
        self.unflushed += _BYTES_PER_ENTRY * len(writes) + sum(map(len, filter(None, writes.values())))

    def stage(self, key: bytes, value: bytes | None) -> None:
        """Writes in memory only, so it cannot fail.

        Readers see it at once, and the next commit puts it in the journal.
        """
        with self._memory:
            if self._operations and key[0] in DERIVED:
                self._derive()
            self._recent[key] = self._staged[key] = value
            self.unflushed += _BYTES_PER_ENTRY + len(value or b"")

    def stage_unrelated(self, writes: Writes) -> None:
        """As `stage`, for keys that no pending operation touches, so that nothing has to be derived first."""
        with self._memory:
            self._staged |= writes
            self._overlay(writes)

    def commit(self, writes: Writes, operation: Operation | None = None) -> None:
        """Appends the staged writes, `writes` and `operation` to the journal, where they survive a kill.

        If it raises OSError, nothing was committed.
        """
        if self.is_read_only:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if self.unflushed > 2 * self.flush_limit and (writes or operation):
            self.flush_journal_if_there_is_room()
        with self._memory:
            data = frame(operation) if operation else b""
            if self._staged or writes:
                self._journal.append(frame(self._staged | writes) + data)
                if self._flushing:
                    # The flush in progress will not delete this journal file, so count these towards the
                    # next.
                    self._overlay(self._staged)
                self._staged = {}
                if self._operations and any(key[0] in DERIVED for key in writes):
                    self._derive()
                self._overlay(writes)
            elif operation:
                self._journal.append(data)
            if operation:
                self._operations.append(operation)
                for change in operation:
                    self._renamed.update((change.unlinked, change.linked))
                    self.unflushed += _BYTES_PER_CHANGE

    def flush_journal_if_there_is_room(self) -> None:
        try:
            self.flush_journal()
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
            self.flush_limit = self.unflushed + FLUSH_AT

    def sync(self) -> None:
        """Makes all that is committed survive a power cut."""
        self._sync_first()
        self._journal.sync()

    def flush_journal(self) -> None:
        """Moves the overlay into LMDB in one synced transaction, while reads and commits go on."""
        with self._writer:
            with self._memory:
                self._derive()
                if not self._recent:
                    return
                self._flushing, self._recent = self._recent, Overlay()
                size, self.unflushed = self.unflushed, 0
                through, staged = self._journal.rotate(), dict(self._staged)
            try:
                self._sync_first()
                has_room = self.free_disk() + self.reusable() > 2 * size
                self._write(
                    (self._flushing if has_room else self._flush_by_file(through)) | _flushed_marker(through)
                )
            except BaseException:
                with self._memory:
                    self._recent = Overlay(self._flushing | self._recent)
                    self.unflushed += size
                raise
            finally:
                with self._memory:
                    self._flushing = Overlay()
            with self._memory:
                self._staged = {k: v for k, v in self._staged.items() if k not in staged or staged[k] != v}
            self._journal.discard_through(through)
            self.flush_limit = _FLUSH_LIMIT

    def _flush_by_file(self, through: int) -> Writes:
        """Flushes and deletes one journal file at a time, so that on a full disk each makes room for the
        next. Returns the writes that are left, which were only staged.
        """
        for number, frames in self._journal.files_through(through):
            with self._memory:
                writes = net_writes(frames, self._get_stored)
            # A chunk is deleted only once no record that is on the disk names it.
            needed = {k: v for k, v in writes.items() if k[:1] != CHUNKS or self._flushing.get(k, v)}
            self._write(needed | _flushed_marker(number))
            self._journal.discard_through(number)
        with self._memory:
            stored = self._env.snapshot()
            return {key: value for key, value in self._flushing.items() if stored.get(key) != value}

    def _write(self, writes: Writes) -> None:
        def write(transaction: lmdb.Transaction) -> None:
            for key in [key for key, value in writes.items() if value is None]:
                transaction.delete(key)
            entries = [(key, value) for key in sorted(writes) if (value := writes[key]) is not None]
            transaction.cursor().putmulti(entries)

        with self._writer:
            if self._written_meanwhile is not None:
                self._written_meanwhile.update(writes)
            self._env.write(write)

    def put_direct(self, writes: Writes) -> None:
        """Writes straight to LMDB, bypassing the journal.

        Use it only for values that no record refers to yet.
        """
        with self._writer:
            self._write(writes)
            with self._memory:
                # A sweep's deletion, still in the overlay, would hide the new value and then remove it.
                for key in [key for key in writes if key in self._recent]:
                    self.stage(key, writes[key])

    def delete_direct(self, keys: Sequence[bytes], spared: Callable[[bytes], bool]) -> None:
        with self._writer:
            self._write({key: None for key in keys if not spared(key)})

    def delete_unflushed(self, prefix: bytes, spared: Callable[[bytes], bool]) -> None:
        with self._memory:
            for key, value in (self._flushing | self._recent).items():
                if value and key.startswith(prefix) and not spared(key):
                    self.stage(key, None)

    def free_disk(self) -> int:
        disk = os.statvfs(self._directory)
        return disk.f_bavail * disk.f_frsize

    def used(self) -> int:
        """Bytes of live data."""
        with self._memory:
            return self._env.live_bytes() + self.unflushed

    def reusable(self) -> int:
        """Bytes of free pages inside the file, which never shrinks by itself."""
        return max(0, os.stat(self._data).st_blocks * 512 - self.used() + self.unflushed)

    def release_pages(self) -> None:
        """Drops the file's pages from this process's resident set."""
        with self._writer:
            self._env.remap()

    def verify_range(self, start: bytes, stop: bytes) -> None:
        """Raises unless a scan of that range will find every entry. LMDB may skip a damaged page silently."""
        with self._writer, PageFile(self._data) as pages:
            if faults := pages.verify_range(start, stop):
                raise damaged(faults[0].what)

    def repair(self, thoroughly: bool) -> None:
        """If any page is damaged, rewrites the file from those that are not, and notes each loss in it."""
        with self._writer, PageFile(self._data) as pages:
            faults = list(pages.verify(thoroughly))
            if not pages.is_readable:
                raise CowfsError(
                    "store_damaged",
                    f"the store is damaged: both header pages of {self._data} are unreadable",
                    f"the workspace is unharmed; move {self._directory} aside to start a new history",
                )
            if faults:
                losses = {loss_key(): encode(fault) for fault in faults}
                with contextlib.suppress(OSError):
                    os.link(self._data, self._damaged_data)
                with DataFileCopy(self._directory, pages.entries()) as copy:
                    copy.update(losses.items())
                    self._replace_with(copy)

    def discard_damaged_file(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._damaged_data)

    def erase_unused(self) -> None:
        """Erases deleted data from the file in place, for a disk with no room for the copy that `compact`
        makes.
        """
        with self._writer, PageFile(self._data) as pages:
            if faults := pages.verify(thoroughly=True):
                raise damaged(faults[0].what)
            pages.erase_unused()

    def compact(self) -> None:
        """Rewrites the file with only its live data, while writes go on. It needs room for the copy."""
        with self._writer:
            self.verify_range(b"", AFTER_EVERY_KEY)
            self._written_meanwhile = set()
        try:
            # Copy entry by entry. `mdb_env_copy` copies whole pages, which may still contain deleted data.
            entries = self._stored(b"", AFTER_EVERY_KEY, False, True, COPIED_AT_ONCE)
            with DataFileCopy(self._directory, entries) as copy:
                copy.update(self._take_written())
                with self._writer:
                    copy.update(self._take_written())
                    self._replace_with(copy)
        finally:
            self._written_meanwhile = None

    def _take_written(self) -> Iterator[tuple[bytes, bytes | None]]:
        with self._writer:
            keys, self._written_meanwhile = self._written_meanwhile or set(), set()
        for key in sorted(keys):
            with self._memory:
                value = self._get_stored(key)
            yield key, value

    def _replace_with(self, copy: DataFileCopy) -> None:
        """Call with `_writer` held."""
        finished = copy.finish()
        # Keep the old file open across the rename. Freeing its blocks is slow, and then happens after
        # `_memory` is released.
        with open(self._data, "rb"):
            with self._memory:
                if self._is_open:
                    self._env.close()
                try:
                    os.rename(finished, self._data)
                finally:
                    self._open()
            sync_path(self._directory)

    def close(self) -> None:
        with self._writer, self._memory:
            self._journal.close()
            self._env.close()
