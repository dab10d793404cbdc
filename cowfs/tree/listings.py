"""Directory listings that can be resumed from a cookie alone, whatever was created or removed meanwhile.

The kernel reads a listing in pieces, and with the accelerator it sends no directory handle. If the real
filesystem's offsets are stable, they serve as cookies. Otherwise a name's cookie is its hash, and names are
listed in that order. Either way a cookie means the same to every reader and to the next daemon, so the state
here is only a cache.
"""

import os
import struct
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from hashlib import blake2b

from cowfs.linux import filesystems, libc

_DOTS = [(1, b"."), (2, b"..")]
_END = 2**63 - 1
_MOST_SORTED = 32
_RECORD_HEAD = struct.Struct("=8xqHx")  # of getdents64: the cookie and the record's length

_Sorted = tuple["array[int]", list[bytes]]


def _hash(name: bytes) -> int:
    return (int.from_bytes(blake2b(name, digest_size=8).digest()) >> 2) + len(_DOTS) + 1


def _sorted_by_hash(fd: int) -> _Sorted:
    os.lseek(fd, 0, os.SEEK_SET)
    entries = _DOTS + sorted((_hash(name), name) for name in map(os.fsencode, os.listdir(fd)))
    cookies = array("q", [0])
    for cookie, _ in entries:
        cookies.append(max(cookie, cookies[-1] + 1))  # Two names may have one hash.
    cookies[-1] = _END
    return cookies[1:], [name for _, name in entries]


class Listings:
    """Lists directories from a cookie. Callers hold the gate's lock."""

    def __init__(self) -> None:
        self._is_stable: dict[int, bool] = {}  # by device
        self._sorted: OrderedDict[tuple[int, int], _Sorted] = OrderedDict()  # by device and inode

    def entries(self, fd: int, cookie: int, batch_bytes: int) -> Iterator[tuple[bytes, int]]:
        """The names after `cookie`, each with the cookie that resumes after it.

        A name may have been removed since.
        """
        if (by_hash := self._by_hash(fd, cookie)) is None:
            # Do not seek to the end. On ext4, if that is a descriptor's first read, its next listing from the
            # start is empty.
            return iter(()) if cookie == _END else libc.directory_entries(fd, cookie, batch_bytes)
        return by_hash

    def batch(self, fd: int, cookie: int, batch_bytes: int) -> bytes | None:
        """The entries in the layout of getdents64, or None if the caller can use getdents64 itself."""
        if (by_hash := self._by_hash(fd, cookie)) is None:
            return None
        records = []
        for name, following in by_hash:
            size = (_RECORD_HEAD.size + len(name) + 8) & ~7
            if (batch_bytes := batch_bytes - size) < 0:
                break
            records.append((_RECORD_HEAD.pack(following, size) + name).ljust(size, b"\0"))
        return b"".join(records)

    def _by_hash(self, fd: int, cookie: int) -> Iterator[tuple[bytes, int]] | None:
        info = os.fstat(fd)
        if info.st_dev not in self._is_stable:
            self._is_stable[info.st_dev] = filesystems.has_stable_offsets(fd)
        if self._is_stable[info.st_dev]:
            return None
        directory = info.st_dev, info.st_ino
        known = self._sorted.pop(directory, None)
        if cookie == _END:
            return iter(())
        cookies, names = self._sorted[directory] = known if known and cookie else _sorted_by_hash(fd)
        if len(self._sorted) > _MOST_SORTED:
            self._sorted.popitem(last=False)
        return ((names[at], cookies[at]) for at in range(bisect_right(cookies, cookie), len(names)))
