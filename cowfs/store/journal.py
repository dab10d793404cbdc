"""The write-ahead journal.

A commit is one `write` to it, which survives a kill of the daemon. Its contents are later flushed into LMDB.
"""

import errno
import os
import struct
import threading
import zlib
from collections.abc import Iterator

import msgspec

from cowfs.store.records import Change

Writes = dict[bytes, bytes | None]  # None deletes the key
Operation = list[Change]  # index.py derives its writes
Frame = Writes | Operation

# On a full disk the journal is flushed one file at a time, so one file must fit in the reserve.
FILE_BYTES = 512 << 10
_HEADER = struct.Struct("<III")  # the body's length, its complement, and the body's checksum
_ONES = 0xFFFFFFFF
_PREFIX = "journal."
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode


def frame(content: Frame) -> bytes:
    body = _encode(content)
    return _HEADER.pack(len(body), len(body) ^ _ONES, zlib.crc32(body)) + body


def frames(data: bytes) -> Iterator[tuple[Frame, int]]:
    """Each whole frame with the offset of its end, up to the first that is cut short or damaged."""
    position = 0
    while position + _HEADER.size <= len(data):
        length, complement, checksum = _HEADER.unpack_from(data, position)
        position += _HEADER.size + length
        body = data[position - length : position]
        if length ^ _ONES != complement or len(body) != length or zlib.crc32(body) != checksum:
            return
        try:
            yield _decode(body), position
        except msgspec.DecodeError:
            return


def is_cut_short(rest: bytes) -> bool:
    """Whether `rest` is an unfinished frame, as a killed writer leaves one.

    That is no damage: its operation never ran.
    """
    if len(rest) < _HEADER.size:
        return True
    length, complement, _ = _HEADER.unpack_from(rest)
    return bool(length ^ _ONES == complement and len(rest) < _HEADER.size + length)


class Journal:
    """The numbered journal files, of which the newest is appended to.

    The caller serialises `append` and `rotate`.
    """

    def __init__(self, directory: str, flushed: int) -> None:
        self._directory = directory
        found = [int(name[len(_PREFIX) :]) for name in os.listdir(directory) if _is_journal(name)]
        self._files = sorted(found)
        self._number = max([flushed, *found]) + 1
        self._fd = -1
        self._length = 0
        self._synced_through = 0
        self._syncing = threading.Lock()
        self.torn = False  # committed writes were lost, to damage or to a power cut
        self.discard_through(flushed)
        self._appends, self._synced_appends = len(self._files), 0  # A killed daemon's frames are not synced.

    def _path(self, number: int) -> str:
        return f"{self._directory}/{_PREFIX}{number}"

    def replay(self) -> Iterator[Frame]:
        """Yields every frame, and truncates the journal at the first damaged one, because later frames may
        refer to what was lost.
        """
        for number in list(self._files):
            with open(self._path(number), "r+b") as file:
                data = file.read()
                end = 0
                for content, end in () if self.torn else frames(data):  # noqa: B007
                    yield content
                if end < len(data):
                    self.torn |= number != self._files[-1] or not is_cut_short(data[end:])
                    file.truncate(end)
                    os.fsync(file.fileno())

    def files_through(self, last: int) -> Iterator[tuple[int, list[Frame]]]:
        """The number and frames of each file up to `last`, which `rotate` must have closed."""
        for number in [number for number in self._files if number <= last]:
            with open(self._path(number), "rb") as file:
                data = file.read()
            yield number, [content for content, _ in frames(data)]

    def append(self, data: bytes) -> None:
        """Uses `write`, which reports a full disk as an error.

        With a mapping, a full copy-on-write filesystem would raise SIGBUS.
        """
        if self._length > FILE_BYTES:
            self.rotate()
        if self._fd < 0:
            self._fd = os.open(self._path(self._number), os.O_WRONLY | os.O_CREAT, 0o600)
            self._files.append(self._number)
        if os.pwrite(self._fd, data, self._length) < len(data):
            os.ftruncate(self._fd, self._length)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._length += len(data)
        self._appends += 1

    def rotate(self) -> int:
        """Ends the current file, and returns the number through which files hold all writes so far."""
        self.close()
        self._number += 1
        return self._number - 1

    def sync(self) -> None:
        with self._syncing:
            appends, files = self._appends, list(self._files)
            if appends == self._synced_appends:
                return
            for number in files:
                if number >= self._synced_through:
                    sync_path(self._path(number))
            if files and files[-1] > self._synced_through:
                sync_path(self._directory)
                self._synced_through = files[-1]
            self._synced_appends = appends

    def discard_through(self, number: int) -> None:
        with self._syncing:
            while self._files and self._files[0] <= number:
                os.unlink(self._path(self._files.pop(0)))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._length = -1, 0


def _is_journal(name: str) -> bool:
    return name.startswith(_PREFIX) and name[len(_PREFIX) :].isdecimal()


def sync_path(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
