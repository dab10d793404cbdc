"""Disk space that is set aside, so that undo, gc and purge still work when the disk is full."""

import contextlib
import os
from collections.abc import Callable

RESERVE_BYTES = 4 << 20
# How much of the reserve restores and turn boundaries must leave. The remainder is for gc and purge, which
# free space.
FOR_RESTORES = 2 << 20
FOR_BOUNDARIES = 3 << 19
JOURNAL_MARGIN = 1 << 20
_SPENT_AT_ONCE = 2 << 20


class Reserve:
    """A preallocated file that is truncated to free space, and grown again when there is room."""

    def __init__(self, path: str, free_disk: Callable[[], int]) -> None:
        self._path = path
        self._free_disk = free_disk

    def _size(self) -> int:
        try:
            info = os.stat(self._path)
        except FileNotFoundError:
            return 0
        return info.st_size

    def spend(self, down_to: int) -> bool:
        """Frees part of the reserve, leaving at least `down_to` bytes. Returns whether it freed any."""
        size = self._size()
        if size > down_to:
            os.truncate(self._path, down_to and max(down_to, size - _SPENT_AT_ONCE))
        return size > down_to

    def refill(self, even_in_part: bool = False) -> bool:
        """Grows the reserve, and returns whether it has its full size.

        It leaves a little space free, or the next commit would spend it again.
        """
        size = self._size()
        wanted = min(RESERVE_BYTES, size + self._free_disk() - JOURNAL_MARGIN // 4)
        if wanted > size and (wanted == RESERVE_BYTES or even_in_part):
            with contextlib.suppress(OSError):
                fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    os.posix_fallocate(fd, 0, wanted)
                finally:
                    os.close(fd)
            size = self._size()
        return size >= RESERVE_BYTES
