"""Stores file contents as chunks: fixed-size blocks that are named by their hash, compressed, stored once,
and verified on every read.
"""

import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import zstandard
from blake3 import blake3

from cowfs.errors import CowfsError
from cowfs.store.journal import Writes
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, HASH_SIZE, Extent, block_count
from cowfs.store.tables import CHUNKS, Tables

_PREFIX, _AFTER_PREFIX = CHUNKS, b"l"
_RAW, _ZSTD = b"r", b"z"
_ZEROS = bytes(BLOCK)
_BATCH_BYTES = 4 << 20
_KEYS_PER_DELETE = 256


class Unavailable(Exception):
    """A file's contents cannot be read. `reason` is a sentence only if it is never stored or compared."""

    def __init__(self, reason: Reason | str) -> None:
        super().__init__(reason)
        self.reason = reason


def digest(data: bytes) -> bytes:
    return blake3(data).digest(HASH_SIZE)


def data_blocks(fd: int, first: int, end: int) -> Iterator[int]:
    """The blocks of that range that are not wholly inside a hole."""
    if end - first <= 2:
        yield from range(first, end)
        return
    while first < end:
        try:
            data = os.lseek(fd, first * BLOCK, os.SEEK_DATA)
            hole = os.lseek(fd, data, os.SEEK_HOLE)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        first = min(block_count(hole), end)
        yield from range(data // BLOCK, first)


class _Codecs(threading.local):
    """A compressor and decompressor for each thread, because a zstd context is not thread-safe."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


class PendingChunks:
    """The chunks of a save in progress.

    No record names them yet, so a sweep keeps them while this object lives.
    """

    def __init__(self) -> None:
        self.hashes: list[tuple[int, bytearray]] = []
        self.reached = 0  # the block after the last that it was given

    def extent(self, first: int, end: int) -> Extent:
        return Extent(first, end, [(block, bytes(hashes)) for block, hashes in list(self.hashes)])


class Chunks:
    """Saves and reads chunks, and sweeps (deletes) those that no record names."""

    def __init__(self, tables: Tables, has_room: Callable[[int], bool]) -> None:
        self._tables = tables
        self._has_room = has_room
        self._codecs = _Codecs()
        self._savings: weakref.WeakSet[PendingChunks] = weakref.WeakSet()
        self._spared: set[bytes] | None = None  # not None during a sweep
        self.abandoned = False  # a save failed part way, and its chunks await a sweep

    def _add(self, data: bytes, name: bytes, writes: Writes) -> int:
        key = _PREFIX + name
        if self._spared is not None:
            # The sweep may be deleting this very chunk, so an existing copy is not to be relied on.
            self._spared.add(name)
        elif key in writes or self._holds(key, data):
            return 0
        packed = self._codecs.compress(data)
        value = writes[key] = _ZSTD + packed if len(packed) < len(data) else _RAW + data
        return len(value)

    def _holds(self, key: bytes, data: bytes) -> bool:
        """Whether the store has this chunk intact.

        A new pre-image must not be deduplicated against a damaged one.
        """
        value = self._tables.get(key)
        return value is not None and self._unpack(value) == data

    def _unpack(self, value: bytes) -> bytes | None:
        if value[:1] == _RAW:
            return value[1:]
        try:
            if zstandard.frame_content_size(value[1:]) > BLOCK:
                return None
            return self._codecs.decompress(value[1:], BLOCK)
        except zstandard.ZstdError:
            return None

    def save(self, fd: int, first: int, end: int, writes: Writes) -> Extent:
        """Reads a few blocks into `writes`, to be committed with the record that names them."""
        runs: list[tuple[int, bytes]] = []
        following = -1
        for block in data_blocks(fd, first, end):
            data = os.pread(fd, BLOCK, block * BLOCK)
            if _ZEROS.startswith(data):
                continue
            name = digest(data)
            self._add(data, name, writes)
            if block == following:
                runs[-1] = (runs[-1][0], runs[-1][1] + name)
            else:
                runs.append((block, name))
            following = block + 1
        return Extent(first, end, runs)

    def keep(self, blocks: Iterable[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Stores numbered blocks, and returns an extent's runs. No sweep may run until a record has them."""
        runs = []
        for number, data in blocks:
            if not _ZEROS.startswith(data):
                writes: Writes = {}
                runs.append((number, digest(data)))
                self._add(data, runs[-1][1], writes)
                self._tables.commit(writes)
        return runs

    def begin_saving(self) -> PendingChunks:
        saving = PendingChunks()
        self._savings.add(saving)
        return saving

    def add(self, saving: PendingChunks, block: int, data: bytes, writes: Writes) -> int:
        """Blocks must come in order. Returns how many bytes it added to `writes`."""
        saving.reached = block + 1
        if _ZEROS.startswith(data):
            return 0
        runs, name = saving.hashes, digest(data)
        if runs and runs[-1][0] + len(runs[-1][1]) // HASH_SIZE == block:
            runs[-1][1].extend(name)
        else:
            runs.append((block, bytearray(name)))
        return self._add(data, name, writes)

    def stream(self, saving: PendingChunks, fd: int, first: int, end: int) -> Extent:
        """Saves any number of blocks straight into LMDB, a batch at a time so that memory use is bounded."""
        writes: Writes = {}
        size = 0
        try:
            for block in data_blocks(fd, first, end):
                size += self.add(saving, block, os.pread(fd, BLOCK, block * BLOCK), writes)
                if size >= _BATCH_BYTES:
                    self.put_batch(writes)
                    writes, size = {}, 0
            self.put_batch(writes)
        except OSError:
            self.abandoned = True
            saving.hashes.clear()
            raise
        return saving.extent(first, end)

    def put_batch(self, writes: Writes) -> None:
        if size := sum(len(value or b"") for value in writes.values()):
            if not self._has_room(size + size // 8):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._tables.put_direct(writes)

    def read(self, name: bytes) -> bytes:
        try:
            value = self._tables.get(_PREFIX + name)
        except CowfsError:
            value = b""
        if value is None:
            raise Unavailable(Reason.MISSING)
        data = self._unpack(value)
        if data is None or digest(data) != name:
            raise Unavailable("its saved contents are damaged")
        return data

    def begin_sweep(self) -> None:
        """Starts noting chunks that the sweep must keep.

        Call with the gate's lock held, so that no record is half way to being committed.
        """
        spared = self._spared = set()
        self.abandoned = False
        for saving in list(self._savings):
            spared.update(name for _, name in saving.extent(0, 0).blocks())

    def finish_sweep(self, named: Iterable[Extent], gate_lock: threading.Lock) -> None:
        """Deletes every chunk that is not in `named`, nor saved since `begin_sweep`."""
        spared = self._spared
        assert spared is not None
        try:
            for extent in named:
                spared.update(name for _, name in extent.blocks())
            with gate_lock:
                self._tables.delete_unflushed(_PREFIX, lambda key: key[1:] in spared)
            unnamed = (
                key for key in self._tables.stored_keys(_PREFIX, _AFTER_PREFIX) if key[1:] not in spared
            )
            # Start with small transactions. A deletion needs free pages too, so on a full disk each makes
            # room for the next.
            count = 8
            while keys := list(islice(unnamed, count)):
                self._tables.delete_direct(keys, lambda key: key[1:] in spared)
                count = min(
                    count * 2, _KEYS_PER_DELETE * 16 if self._has_room(64 << 20) else _KEYS_PER_DELETE // 4
                )
        finally:
            self._spared = None
