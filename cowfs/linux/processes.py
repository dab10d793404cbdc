"""Reads facts about processes from /proc."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import NamedTuple


class Process(NamedTuple):
    """A process's id, its parent's, its process group and its real user."""

    pid: int
    parent: int
    group: int
    uid: int


def read(path: str) -> bytes:
    """The contents of a file in /proc. Empty if its process has exited, or we may not read it."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def link_target(link: str) -> str:
    """The text of a symlink in /proc. Empty if its process has exited, or we may not read it."""
    try:
        return os.readlink(link)
    except OSError:
        return ""


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descriptors(pid: int) -> Iterator[tuple[str, str]]:
    """The number of each descriptor that the process has open, and the text of its link in /proc."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            yield fd, link_target(f"/proc/{pid}/fd/{fd}")


def own_descriptors() -> dict[int, int]:
    """This process's descriptors above the standard streams, each with its file status flags."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            if fd > 2:
                found[fd] = fcntl.fcntl(fd, fcntl.F_GETFL)
        except OSError:
            pass  # The descriptor that read the listing is in it, and has been closed since.
    return found


def own_target(fd: int) -> str:
    """The text of a descriptor's link in /proc. Reading it costs several times as much as a stat."""
    return link_target(f"/proc/self/fd/{fd}")


def describe(thread: int) -> Process | None:
    """The process that a thread belongs to, or None if it has exited.

    This reads only `status`, which is safe while the thread waits on a FUSE request of ours. Reading `stat`,
    `environ` or `maps` is not: it takes locks that an exec or munmap holds while it waits.
    """
    try:
        fd = os.open(f"/proc/{thread}/status", os.O_RDONLY)
        try:
            status = os.read(fd, 4096)
        finally:
            os.close(fd)
    except OSError:
        return None

    def field(name: bytes) -> int:
        _, found, rest = status.partition(name)
        return int(rest.split(None, 1)[0]) if found else 0

    return Process(field(b"\nTgid:"), field(b"\nPPid:"), field(b"\nNSpgid:"), field(b"\nUid:"))


def lineage(thread: int) -> Iterator[Process]:
    """The thread's process, then its ancestors."""
    while thread and (process := describe(thread)):
        yield process
        thread = process.parent


def start_time(pid: int) -> int | None:
    """When the process started, in clock ticks; None once it has exited.

    This tells a process from a later one with the same pid.
    """
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return None if not fields or fields[0] in b"ZX" else int(fields[19])


def environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []


def command(pid: int) -> str:
    """The process's short name; empty once it has exited."""
    return os.fsdecode(read(f"/proc/{pid}/comm").strip())


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
