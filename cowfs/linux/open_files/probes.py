"""Finds out whether a file is in use by opening it through our own mount, and testing its locks.

A write that is blocked during a restore holds a kernel lock that an open or a close may need, so every probe
has a timeout.
"""

import fcntl
import os
import struct
from collections.abc import Callable, Iterable, Sequence

from cowfs.linux import libc, mounts, served_user
from cowfs.linux.isolated import IsolatedThreads
from cowfs.linux.leases import can_lease
from cowfs.linux.open_files.holders import sees_every_process

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_QUICK_CHECK_SECONDS = 0.05
_BATCH_SECONDS = 2
_BATCH = 200
_threads = IsolatedThreads(32)


def holder_of(fd: int) -> int | None:
    """A process with a lock on any part of the file. Zero or less where the kernel does not say which."""
    try:
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _WHOLE_FILE))
    except OSError:
        return None
    return None if kind == fcntl.F_UNLCK else int(pid)


def _open_and_test(path: bytes, test: Callable[[int], bool]) -> bool:
    try:
        with served_user.without_symlinks(os.fsdecode(path)) as safe_path:
            fd = os.open(safe_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return False
    try:
        return test(fd)
    finally:
        os.close(fd)


def surely_closed(paths: Sequence[bytes], device: int) -> bool:
    """Whether no process has any of these files open through the mount of that device. False if in doubt."""

    def is_closed(fd: int) -> bool:
        return libc.device_of(fd) == device and can_lease(fd, fcntl.F_WRLCK)

    def probe() -> bool:
        return all(_open_and_test(path, is_closed) for path in paths)

    return bool(_threads.call_within(_QUICK_CHECK_SECONDS, probe))


def may_have_unseen_users(device: int) -> bool:
    """Whether that mount propagates out of our container, to processes that /proc/locks leaves out."""
    if sees_every_process():
        return False
    return any(each.device_number == device and each.is_shared for each in mounts.table())


def _is_locked(fd: int) -> bool:
    if holder_of(fd) is not None:
        return True
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # flock(2) has no query. Closing gives it back.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def locked(paths: Iterable[bytes]) -> set[bytes]:
    """The files among these that anyone has locked. One whose probe blocks is in use, and counts too."""
    waiting = list(paths)
    found = set(waiting)

    def probe_some() -> None:
        for _ in range(_BATCH):
            if waiting and not _open_and_test(path := waiting.pop(), _is_locked):
                found.discard(path)

    # If a thread blocks, it is abandoned and another takes over the remaining paths.
    while remaining := len(waiting):
        _threads.call_within(_BATCH_SECONDS, probe_some)
        if len(waiting) == remaining:
            break
    return set(found)
