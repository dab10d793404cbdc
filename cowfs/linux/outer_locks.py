"""Locks that /proc/locks leaves out, because their holders are outside this process's pid namespace.

That happens when cowfs runs in one container and shares its mount with another. The kernel keeps a FUSE
mount's locks to itself, so the only way to ask is to open the file through the mount.
"""

import fcntl
import os
import struct
from collections.abc import Iterable

from cowfs.linux.deadline import within
from cowfs.linux.holders import sees_every_process
from cowfs.linux.threads import inside_the_mount

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_SECONDS_WITHOUT_PROGRESS = 1
_BATCH = 200


def holder_of(fd: int) -> int | None:
    """A process with a lock on any part of the file. Zero or less where the kernel does not say which."""
    try:
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _WHOLE_FILE))
    except OSError:
        return None
    return None if kind == fcntl.F_UNLCK else int(pid)


def may_exist(device: int) -> bool:
    """Whether processes that this one cannot see may use that mount: it propagates to other namespaces."""
    if sees_every_process():
        return False
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.partition(b" - ")[0].split(b" ") for line in table]
    return any(row[2] == wanted and field.startswith(b"shared:") for row in rows for field in row[6:])


def _is_locked(path: bytes) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return False
    try:
        if holder_of(fd) is not None:
            return True
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # flock(2) has no query. Closing gives it back.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False


def locked(paths: Iterable[bytes]) -> set[bytes]:
    """Of these absolute paths in our own mount, those that anyone has locked."""
    waiting = list(paths)
    found: set[bytes] = set()

    def probe_some() -> None:
        with inside_the_mount():
            for _ in range(min(_BATCH, len(waiting))):
                if waiting and _is_locked(path := waiting.pop()):
                    found.add(path)

    # A change that the restore holds back keeps a kernel lock that an open or a close may need. The thread
    # that meets one is left waiting, and another takes over the remaining paths.
    while waiting:
        within(_SECONDS_WITHOUT_PROGRESS, probe_some)
    return set(found)
