"""One ordered key space: LMDB, with the writes that are so far only in the journal laid over it."""

import contextlib
import errno
import heapq
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import itemgetter

import lmdb

from cowfs.store.journal import Journal, Writes, sync_path
from cowfs.store.records import damaged

_FOLDED = b"!folded"
_MAP_SIZE = 1 << 40
_PAGE_OF_KEYS = 512
_BYTES_PER_ENTRY = 150
_COMPACTED = "compacted"
FOLD_AT = 4 << 20
_FOLD_BY = 24 << 20


class Tables:
    """Any thread may read and write. Each LMDB transaction is short, so the file can be swapped."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._data = f"{directory}/data.mdb"
        self._memory = threading.RLock()  # guards the overlay, the journal and the `_env` handle
        self._writer = threading.RLock()  # held across an LMDB write; taken before `_memory`
        shutil.rmtree(f"{directory}/{_COMPACTED}", ignore_errors=True)
        self._open()
        self._recent: Writes = {}
        self._folding: Writes = {}
        self._staged: Writes = {}
        self.unfolded = 0
        self.is_read_only = False
        self._journal = Journal(directory, int(self.get(_FOLDED) or 0))
        for writes in self._journal.replay():
            self._overlay(writes)
        self.torn = self._journal.torn

    def _open(self) -> None:
        try:
            self._env = lmdb.open(
                self._directory, map_size=_MAP_SIZE, mode=0o700, readahead=False, lib_version=0
            )
            self._reader: lmdb.Transaction | None = None
            self._page_size = self._env.stat()["psize"]
        except lmdb.DiskError:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        except lmdb.Error as error:
            raise damaged(f"{self._data} cannot be opened ({error})") from None

    def _snapshot(self) -> lmdb.Transaction:
        """One read transaction serves until the next commit, as beginning one costs more than a read."""
        if self._reader is None:
            self._reader = self._env.begin()
        return self._reader

    def _drop_snapshot(self) -> None:
        with self._memory:
            if self._reader is not None:
                self._reader.abort()
                self._reader = None

    def get(self, key: bytes) -> bytes | None:
        with self._memory:
            if key in self._recent:
                return self._recent[key]
            if key in self._folding:
                return self._folding[key]
            try:
                value: bytes | None = (self._reader or self._snapshot()).get(key)
            except lmdb.Error as error:
                self._drop_snapshot()
                raise damaged(str(error)) from None
            return value

    def scan(self, start: bytes, stop: bytes, reverse: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """The entries with start <= key < stop."""
        with self._memory:
            overlay = {
                key: value
                for layer in (self._folding, self._recent)
                for key, value in layer.items()
                if start <= key < stop
            }
        stored = self._stored(start, stop, reverse, values=True)
        if not overlay:
            return stored
        newer = sorted(((key, value) for key, value in overlay.items() if value is not None), reverse=reverse)
        older = (entry for entry in stored if entry[0] not in overlay)
        return heapq.merge(older, newer, key=itemgetter(0), reverse=reverse)

    def stored_keys(self, start: bytes, stop: bytes) -> Iterator[bytes]:
        """The keys that are in LMDB itself."""
        return (key for key, _ in self._stored(start, stop, reverse=False, values=False))

    def _stored(
        self, start: bytes, stop: bytes, reverse: bool, values: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        wanted = 4
        while True:
            with self._memory:
                try:
                    page = self._page(stop if reverse else start, wanted, reverse, values)
                except lmdb.Error as error:
                    self._drop_snapshot()
                    raise damaged(str(error)) from None
            for entry in page:
                if not start <= entry[0] < stop:
                    return
                yield entry
            if len(page) < wanted:
                return
            start, stop = (start, page[-1][0]) if reverse else (page[-1][0] + b"\0", stop)
            wanted = min(wanted * 4, _PAGE_OF_KEYS)

    def _page(self, key: bytes, wanted: int, reverse: bool, values: bool) -> list[tuple[bytes, bytes]]:
        with self._snapshot().cursor() as cursor:
            found = cursor.set_range(key)
            if reverse:
                found = cursor.prev() if found else cursor.last()
            if not found:
                return []
            if not values:
                return [(key, b"") for key in islice(cursor.iternext(keys=True, values=False), wanted)]
            return list(islice(cursor.iterprev() if reverse else cursor.iternext(), wanted))

    def _overlay(self, writes: Writes) -> None:
        self._recent.update(writes)
        self.unfolded += _BYTES_PER_ENTRY * len(writes) + sum(map(len, filter(None, writes.values())))

    def stage(self, key: bytes, value: bytes | None) -> None:
        """A write that cannot fail. It is seen at once, and reaches the journal with the next commit."""
        with self._memory:
            self._recent[key] = self._staged[key] = value
            self.unfolded += _BYTES_PER_ENTRY + len(value or b"")

    def commit(self, writes: Writes) -> None:
        """Makes `writes`, and all that is staged, survive this process. Raises OSError with no effect."""
        if self.is_read_only:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if self.unfolded > _FOLD_BY and writes:
            self.fold()
        with self._memory:
            if self._staged:
                self._journal.append(self._staged | writes)
                self._staged = {}
            elif writes:
                self._journal.append(writes)
            self._overlay(writes)

    def sync(self) -> None:
        """Makes all that is committed survive a power cut."""
        self._journal.sync()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[lmdb.Transaction]:
        with self._writer:
            try:
                with self._env.begin(write=True) as transaction:
                    yield transaction
            except (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.BadTxnError) as error:
                raise damaged(str(error)) from None
            except lmdb.Error as error:
                # A failed commit leaves its pages at the end of the file, filling what room there was.
                end = (self._env.info()["last_pgno"] + 1) * self._page_size
                os.truncate(self._data, min(end, os.path.getsize(self._data)))
                # LMDB reports a short write as EIO.
                raise OSError(errno.ENOSPC, str(error)) from None
            finally:
                self._drop_snapshot()

    def fold(self) -> None:
        """Moves the overlay into LMDB in one synced transaction, while reads and commits go on."""
        with self._writer:
            with self._memory:
                if not self._recent:
                    return
                self._folding, self._recent = self._recent, {}
                size, self.unfolded = self.unfolded, 0
                through = self._journal.rotate()
            try:
                self._write(self._folding | {_FOLDED: b"%d" % through})
            except BaseException:
                with self._memory:
                    self._recent = self._folding | self._recent
                    self.unfolded += size
                raise
            finally:
                with self._memory:
                    self._folding = {}
            self._journal.discard_through(through)

    def _write(self, writes: Writes) -> None:
        with self._writing() as transaction:
            for key in [key for key, value in writes.items() if value is None]:
                transaction.delete(key)
            entries = [(key, value) for key in sorted(writes) if (value := writes[key]) is not None]
            transaction.cursor().putmulti(entries)

    def put_direct(self, writes: Writes) -> None:
        """Bypasses the journal, for values that nothing refers to yet."""
        self._write(writes)

    def delete_direct(self, keys: Iterable[bytes], spared: Callable[[bytes], bool]) -> None:
        with self._writing() as transaction:
            for key in keys:
                if not spared(key):
                    transaction.delete(key)

    def unfolded_keys(self, prefix: bytes) -> list[bytes]:
        with self._memory:
            return [key for key, value in self._recent.items() if value and key.startswith(prefix)]

    def used(self) -> int:
        """Bytes of live data."""
        with self._memory:
            pages = self._env.stat()
        live = pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"]
        return int(live * self._page_size + self.unfolded)

    def reusable(self) -> int:
        """Bytes of free pages inside the file, which never shrinks by itself."""
        return max(0, os.path.getsize(self._data) - self.used() + self.unfolded)

    def release_pages(self) -> None:
        """Drops the file's pages from this process's resident set."""
        with self._writer, self._memory:
            self._drop_snapshot()
            self._env.set_mapsize(_MAP_SIZE)

    def compact(self) -> None:
        """Rewrites the file with only its live data. It needs room for the copy."""
        scratch = f"{self._directory}/{_COMPACTED}"
        with self._writer:
            try:
                os.mkdir(scratch, 0o700)
                self._copy_into(scratch)
                with self._memory:
                    self._drop_snapshot()
                    self._env.close()
                    try:
                        os.rename(f"{scratch}/data.mdb", self._data)
                    finally:
                        self._open()
                sync_path(self._directory)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def _copy_into(self, scratch: str) -> None:
        # Putting each entry afresh, where `mdb_env_copy` copies pages, carries over no deleted bytes.
        try:
            with lmdb.open(
                scratch, map_size=_MAP_SIZE, mode=0o700, lock=False, sync=False, lib_version=0
            ) as copy:
                with self._env.begin() as source:
                    entries = iter(source.cursor())
                    while batch := list(islice(entries, _PAGE_OF_KEYS // 4)):
                        with copy.begin(write=True) as transaction:
                            transaction.cursor().putmulti(batch, append=True)
                copy.sync(True)
        except (lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise damaged(str(error)) from None
        except lmdb.Error as error:
            raise OSError(errno.ENOSPC, str(error)) from None

    def close(self) -> None:
        with self._writer, self._memory:
            self._drop_snapshot()
            self._journal.close()
            self._env.close()
