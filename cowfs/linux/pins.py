"""Lets processes pin numbers, as read locks on those offsets of a file. A process's death releases them."""

import fcntl
import os
import struct

_LOCK = struct.Struct("hhqqi4x")  # struct flock


def hold(fd: int, number: int) -> None:
    """Pins `number` until `fd` is closed. An OFD lock survives closing the file's other descriptors."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0))


def held(path: str) -> list[int]:
    """The numbers that any process has pinned.

    F_OFD_GETLK reports one lock in a range, so the ranges on both sides of each are searched in turn.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return []
    found, ranges = [], [(0, 2**62)]
    try:
        while ranges:
            first, end = ranges.pop()
            if first < end:
                asked = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, end - first, 0)
                kind, _, start, length, _ = _LOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))
                if kind != fcntl.F_UNLCK:
                    found.append(start)
                    ranges += (first, start), (start + length if length else end, end)
    finally:
        os.close(fd)
    return sorted(found)
