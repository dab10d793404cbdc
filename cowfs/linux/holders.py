"""Which processes use a file: they lock it, have it open, map it, or stand in it.

Only /proc is read, so no request reaches any mount. Locks show for every user. Descriptors, mappings and
working directories show only for the processes that this one may trace.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from cowfs.linux import libc
from cowfs.linux.deadline import within

UNKNOWN = 0  # in place of a pid, where the kernel does not say who holds a lock
# A process that only waits for a lock has `->` after the number of its line.
_LOCK = re.compile(rb"^\d+: (?:POSIX|OFDLCK|FLOCK) +\w+ +\w+ +(-?\d+) (\w+):(\w+):(\d+)", re.MULTILINE)
_FLAGS = re.compile(rb"^flags:\t(\d+)", re.MULTILINE)
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_SECONDS_FOR_MAPS = 5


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


def describe(pids: Iterable[int]) -> str:
    """The first few, for a sentence."""
    names = [f"{command_of(pid)} (pid {pid})" for pid in sorted(pids) if pid != UNKNOWN]
    return ", ".join(names[:3]) or "a process of another user or container"


def sees_every_process() -> bool:
    """Whether this is the initial pid namespace, to which the processes of every container also belong."""
    return os.readlink("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE


def status_numbers(pid: int, field: bytes) -> list[int]:
    """A line of /proc/PID/status, which is readable by all. Empty once the process has gone."""
    line = _read(f"/proc/{pid}/status").partition(b"\n" + field + b":")[2].partition(b"\n")[0]
    return [int(number) for number in line.split()]


class File(NamedTuple):
    """A file has one device and inode number on the disk, and others when it is reached through a mount."""

    name: bytes
    device: int
    inode: int
    mounted_inode: int


class _Descriptor(NamedTuple):
    pid: int
    number: str
    path: bytes  # in that process's own mount namespace

    @property
    def info(self) -> bytes:
        return _read(f"/proc/{self.pid}/fdinfo/{self.number}")

    @property
    def holds_a_lock(self) -> bool:
        return b"\nlock:" in self.info

    @property
    def can_edit_in_place(self) -> bool:
        flags = _FLAGS.search(self.info)
        return flags is not None and int(flags[1], 8) & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR

    def leads_to(self, file: File) -> bool:
        info = self.info
        # Before Linux 5.14 fdinfo does not give the inode, and the name alone must do.
        return any(b"\nino:\t%d\n" % inode in info for inode in (file.inode, file.mounted_inode)) or (
            bool(info) and b"\nino:" not in info
        )


_ByName = dict[bytes, list[_Descriptor]]


class OpenFiles:
    """Each table in /proc is read once, when it is first needed. `is_mount` knows our mounts' devices."""

    def __init__(self, is_mount: Callable[[int], bool]) -> None:
        self._is_mount = is_mount
        self._descriptors: dict[int, list[_Descriptor]] = {}

    @cached_property
    def processes(self) -> list[int]:
        return other_processes()

    def _is(self, file: File, device: int, inode: int) -> bool:
        return (device, inode) == (file.device, file.inode) or (
            inode == file.mounted_inode and self._is_mount(device)
        )

    def _descriptors_of(self, pid: int) -> list[_Descriptor]:
        if pid not in self._descriptors:
            found = self._descriptors[pid] = []
            with contextlib.suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    found.append(_Descriptor(pid, fd, _target(pid, fd).removesuffix(b" (deleted)")))
        return self._descriptors[pid]

    def _by_name(self, pids: Iterable[int]) -> _ByName:
        found = defaultdict(list)
        for pid in pids:
            for descriptor in self._descriptors_of(pid):
                found[os.path.basename(descriptor.path)].append(descriptor)
        return found

    @cached_property
    def _all_descriptors(self) -> _ByName:
        return self._by_name(self.processes)

    @cached_property
    def _locks(self) -> dict[int, list[tuple[int, int]]]:
        """By inode number: the device, and the process that took the lock, which is -1 for an OFD lock."""
        found = defaultdict(list)
        for pid, major, minor, inode in _LOCK.findall(_read("/proc/locks")):
            found[int(inode)].append((os.makedev(int(major, 16), int(minor, 16)), int(pid)))
        return found

    @cached_property
    def _descriptors_of_lockers(self) -> _ByName:
        # In any other pid namespace, /proc/locks leaves out a `flock` whose taker has exited, as flock(1)
        # does once it has locked a shell's descriptor.
        if not sees_every_process():
            return self._all_descriptors
        pids = {pid for locks in self._locks.values() for _, pid in locks if pid > 0}
        return self._by_name(pids - {os.getpid()})

    def locking(self, file: File) -> set[int]:
        """Those that lock the file, or that lock one beside or above it and have it open to edit.

        A program with several data files usually locks only one file, which stands for all of them.
        """
        pids: set[int] = set()
        descriptors = self._descriptors_of_lockers
        for inode in {file.inode, file.mounted_inode}:
            for device, pid in self._locks.get(inode, ()):
                is_named = pid > 0 and os.path.exists(f"/proc/{pid}")
                if self._is(file, device, inode):
                    pids.add(pid if is_named else UNKNOWN)
                if not is_named:
                    descriptors = self._all_descriptors
        # These also find a lock on btrfs, where /proc/locks gives another device than stat does.
        for each in descriptors.get(file.name, ()):
            if each.leads_to(file) and (each.holds_a_lock or self._edits_under_a_lock(each)):
                pids.add(each.pid)
        return pids - {UNKNOWN} or pids

    def _edits_under_a_lock(self, descriptor: _Descriptor) -> bool:
        return descriptor.can_edit_in_place and any(
            descriptor.path.startswith(os.path.dirname(other.path) + b"/") and other.holds_a_lock
            for other in self._descriptors_of(descriptor.pid)
        )

    def having_open(self, file: File) -> set[int]:
        """The file may have been deleted."""
        return {each.pid for each in self._all_descriptors.get(file.name, ()) if each.leads_to(file)}

    def stands_in(self, pid: int, directory: File) -> bool | None:
        """None where we may not look."""
        try:
            fd = os.open(f"/proc/{pid}/cwd", os.O_PATH)
        except OSError as error:
            return None if isinstance(error, PermissionError) else False
        try:
            return self._is(directory, *libc.device_and_inode_of(fd))
        finally:
            os.close(fd)

    @cached_property
    def _maps(self) -> list[bytes] | None:
        # Reading `maps` waits while that process is in a munmap, which may itself wait for this restore.
        return within(_SECONDS_FOR_MAPS, lambda: [_read(f"/proc/{pid}/maps") for pid in self.processes])

    def may_be_mapped(self, file: File) -> bool:
        """As a running program and its libraries are. It is slow: ask only where nothing else will do."""
        mapping = re.compile(rb" (\w+):(\w+) (%d|%d) " % (file.inode, file.mounted_inode))
        return self._maps is None or any(
            self._is(file, os.makedev(int(major, 16), int(minor, 16)), int(inode))
            for maps in self._maps
            for major, minor, inode in mapping.findall(maps)
        )
