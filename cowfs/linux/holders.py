"""Which processes have a file open. Only /proc is read, so no request reaches any mount."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _target(pid: int, fd: int | str) -> bytes:
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}".encode())
    except OSError:
        return b""


def other_processes() -> list[int]:
    """The guardian shares our table of descriptors, so a pipe that is made now shows in it too."""
    reading, writing = os.pipe()
    try:
        ours = os.readlink(b"/proc/self/fd/%d" % reading)
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in pids if _target(pid, reading) != ours]
    finally:
        os.close(reading)
        os.close(writing)


def command_of(pid: int) -> str:
    return os.fsdecode(_read(f"/proc/{pid}/comm").strip()) or "a process"


def works_in(pid: int, name: bytes) -> bool:
    """Whether the process lives and, as far as we may see, stands in a directory of that name."""
    try:
        return os.path.basename(os.readlink(b"/proc/%d/cwd" % pid)) == name
    except PermissionError:
        return True
    except OSError:
        return False


class OpenFiles:
    """A file is known by its name and inode number: its path and device depend on the way it was reached."""

    @cached_property
    def _descriptors(self) -> dict[bytes, list[tuple[int, str]]]:
        found = defaultdict(list)
        for pid in other_processes():
            with contextlib.suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    found[os.path.basename(_target(pid, fd))].append((pid, fd))
        return found

    @cached_property
    def _locks(self) -> dict[tuple[int, int], list[int]]:
        """By device and inode. These show even for other users' processes, whose descriptors do not."""
        found = defaultdict(list)
        for line in _read("/proc/locks").splitlines():
            with contextlib.suppress(ValueError):
                *_, pid, file, _, _ = line.split()
                major, minor, inode = file.split(b":")
                found[os.makedev(int(major, 16), int(minor, 16)), int(inode)].append(int(pid))
        return found

    def holders(self, files: Iterable[tuple[bytes, int]], devices: Iterable[int]) -> set[int]:
        pids: set[int] = set()
        for name, inode in files:
            pids.update(pid for device in devices for pid in self._locks.get((device, inode), ()) if pid > 0)
            for pid, fd in self._descriptors.get(name, ()):
                info = _read(f"/proc/{pid}/fdinfo/{fd}")
                # Before Linux 5.14 it does not give the inode, and the name alone must do.
                if b"\nino:\t%d\n" % inode in info or (info and b"\nino:" not in info):
                    pids.add(pid)
        return pids
