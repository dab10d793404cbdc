"""What /proc says of other processes."""

import contextlib
import os
from collections.abc import Container, Iterator
from typing import NamedTuple, TypedDict

from cowfs.linux import libc
from cowfs.linux.holders import other_processes
from cowfs.linux.mounts import mount_id
from cowfs.locate import is_within


class Bypasser(TypedDict):
    pid: int
    command: str
    cwd: str


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    uid: int


def describe(thread: int) -> Process | None:
    """Safe while the thread waits on one of our requests.

    `stat`, `environ` and `maps` are not: they take locks that an exec or munmap holds while it waits.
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
    """Tells a process from a later one with the same id. None once it has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if not fields or fields[0] in b"ZX" else int(fields[19])


def environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []


def command(pid: int) -> str:
    """Its short name; empty once it has gone."""
    try:
        with open(f"/proc/{pid}/comm", "rb") as name:
            return os.fsdecode(name.read().strip())
    except OSError:
        return ""


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid()]


def holder_of(path: str) -> int:
    """The newest process that maps `path`, or failing that holds it open; 0 if there is none."""
    pids = sorted(other_processes(), reverse=True)
    for folder in ("map_files", "fd"):
        for pid in pids:
            with contextlib.suppress(OSError):
                links = os.listdir(f"/proc/{pid}/{folder}")
                if any(_target(f"/proc/{pid}/{folder}/{link}") == path for link in links):
                    return pid
    return 0


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


def any_uses(top: str, device: int, apart_from: Container[int] = ()) -> bool:
    """Whether a process that we may see stands, or has a file open, in the mount of that device at `top`."""
    for pid in (pid for pid in _all_pids() if pid not in apart_from):
        with contextlib.suppress(OSError):
            links = [f"/proc/{pid}/cwd", *(f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))]
            if any(is_within(_target(link), top) and _device_behind(link) == device for link in links):
                return True
    return False


def _device_behind(link: str) -> int:
    fd = os.open(link, os.O_PATH)
    try:
        return libc.device_of(fd)
    finally:
        os.close(fd)


def standing_underneath(pid: int, workspace: str, real_root: int) -> Bypasser | None:
    """A process whose directory predates the mount: its path looks right, but it is on the covered mount."""
    cwd = _target(f"/proc/{pid}/cwd")
    if not cwd or not is_within(cwd, workspace):
        return None
    try:
        # O_PATH sends no request, so this cannot hang on a FUSE mount.
        fd = os.open(f"/proc/{pid}/cwd", os.O_PATH)
        try:
            if mount_id(fd) != mount_id(real_root):
                return None
        finally:
            os.close(fd)
        return {"pid": pid, "command": command(pid), "cwd": cwd}
    except OSError:
        return None


def all_standing_underneath(workspace: str, real_root: int) -> list[Bypasser]:
    return [found for pid in _all_pids() if (found := standing_underneath(pid, workspace, real_root))]


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
