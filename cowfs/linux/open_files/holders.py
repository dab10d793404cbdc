"""Finds the processes that lock a file, have it open, map it, or have it as their current directory.

No request reaches any mount. /proc shows locks for every user, but descriptors, mappings and current
directories only for the processes that this one may trace.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from cowfs.linux import libc, processes
from cowfs.linux.deadline import within
from cowfs.locate import is_within

UNKNOWN = 0  # in place of a pid, where the kernel does not say who holds a lock
# A process that only waits for a lock has `->` after the number of its line.
_LOCK = re.compile(rb"^\d+: (?:POSIX|OFDLCK|FLOCK) +\w+ +\w+ +(-?\d+) (\w+):(\w+):(\d+)", re.MULTILINE)
_MAPPING = re.compile(rb"^\S+ \S+ \S+ (\w+):(\w+) (\d+) ", re.MULTILINE)
_FLAGS = re.compile(rb"^flags:\t(\d+)", re.MULTILINE)
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_SECONDS_FOR_MAPS = 5


def other_processes() -> list[int]:
    """Every pid but those of this daemon and its guardian.

    The guardian shares our descriptor table, so both are recognised by having a pipe that is made here.
    """
    reading, writing = os.pipe()
    try:
        ours = os.readlink(f"/proc/self/fd/{reading}")
        return [
            pid for pid in processes.all_pids() if processes.link_target(f"/proc/{pid}/fd/{reading}") != ours
        ]
    finally:
        os.close(reading)
        os.close(writing)


def command_of(pid: int) -> str:
    return processes.command(pid) or "a process"


def describe(pids: Iterable[int]) -> str:
    """Names the first three processes, for use in a message."""
    names = [f"{command_of(pid)} (pid {pid})" for pid in sorted(pids) if pid != UNKNOWN]
    return ", ".join(names[:3]) or "a process of another user or container"


def sees_every_process() -> bool:
    """Whether this is the initial pid namespace, to which the processes of every container also belong."""
    return os.readlink("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE


def status_numbers(pid: int, field: bytes) -> list[int]:
    """A line of /proc/PID/status, which is readable by all. Empty once the process has gone."""
    line = processes.read(f"/proc/{pid}/status").partition(b"\n" + field + b":")[2].partition(b"\n")[0]
    return [int(number) for number in line.split()]


class FileIdentity(NamedTuple):
    """A file's name, its device and inode number on disk, and its inode number in the mount."""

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
        return processes.read(f"/proc/{self.pid}/fdinfo/{self.number}")

    @property
    def holds_a_lock(self) -> bool:
        return b"\nlock:" in self.info

    @property
    def can_edit_in_place(self) -> bool:
        flags = _FLAGS.search(self.info)
        return flags is not None and int(flags[1], 8) & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR

    def refers_to(self, file: FileIdentity) -> bool:
        info = self.info
        # Before Linux 5.14 fdinfo does not give the inode, and the name alone must do.
        return any(b"\nino:\t%d\n" % inode in info for inode in (file.inode, file.mounted_inode)) or (
            bool(info) and b"\nino:" not in info
        )


_ByName = dict[bytes, list[_Descriptor]]


class OpenFiles:
    """Answers questions about who uses files, reading each table in /proc only once."""

    def __init__(self, is_mount: Callable[[int], bool]) -> None:
        """`is_mount` says whether a device number is that of one of our mounts."""
        self._is_mount = is_mount
        self._descriptors: dict[int, list[_Descriptor]] = {}

    @cached_property
    def processes(self) -> list[int]:
        return other_processes()

    def _matches(self, file: FileIdentity, device: int, inode: int) -> bool:
        return (device, inode) == (file.device, file.inode) or (
            inode == file.mounted_inode and self._is_mount(device)
        )

    def _descriptors_of(self, pid: int) -> list[_Descriptor]:
        if pid not in self._descriptors:
            self._descriptors[pid] = [
                _Descriptor(pid, fd, os.fsencode(target.removesuffix(" (deleted)")))
                for fd, target in processes.descriptors(pid)
            ]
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
        for pid, major, minor, inode in _LOCK.findall(processes.read("/proc/locks")):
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

    def locking(self, file: FileIdentity) -> set[int]:
        """The processes that lock the file, or have it open read-write and lock one beside or above it.

        A program with several data files usually takes a single lock file for all of them.
        """
        pids: set[int] = set()
        descriptors = self._descriptors_of_lockers
        for inode in {file.inode, file.mounted_inode}:
            for device, pid in self._locks.get(inode, ()):
                is_named = pid > 0 and os.path.exists(f"/proc/{pid}")
                if self._matches(file, device, inode):
                    pids.add(pid if is_named else UNKNOWN)
                if not is_named:
                    descriptors = self._all_descriptors
        # These also find a lock on btrfs, where /proc/locks gives another device than stat does.
        for each in descriptors.get(file.name, ()):
            if each.refers_to(file) and (each.holds_a_lock or self._edits_under_a_lock(each)):
                pids.add(each.pid)
        return pids - {UNKNOWN} or pids

    def _edits_under_a_lock(self, descriptor: _Descriptor) -> bool:
        return descriptor.can_edit_in_place and any(
            descriptor.path.startswith(os.path.dirname(other.path) + b"/") and other.holds_a_lock
            for other in self._descriptors_of(descriptor.pid)
        )

    def having_open(self, file: FileIdentity) -> set[int]:
        """The processes that have the file open, even if it has been deleted."""
        return {each.pid for each in self._all_descriptors.get(file.name, ()) if each.refers_to(file)}

    def has_current_directory(self, pid: int, directory: FileIdentity) -> bool | None:
        """Whether that is the process's current directory. None if we may not look."""
        try:
            return self._matches(directory, *_file_behind(f"/proc/{pid}/cwd"))
        except OSError as error:
            return None if isinstance(error, PermissionError) else False

    @cached_property
    def _maps(self) -> list[bytes] | None:
        return _read_maps(self.processes)

    def may_be_mapped(self, file: FileIdentity) -> bool:
        """Whether a process may have the file mapped, as a running program does. This is slow."""
        mapping = re.compile(rb" (\w+):(\w+) (%d|%d) " % (file.inode, file.mounted_inode))
        return self._maps is None or any(
            self._matches(file, os.makedev(int(major, 16), int(minor, 16)), int(inode))
            for maps in self._maps
            for major, minor, inode in mapping.findall(maps)
        )


def _read_maps(pids: list[int]) -> list[bytes] | None:
    """None on a timeout. The read waits while that process is in munmap, which may wait for our mount."""
    return within(_SECONDS_FOR_MAPS, lambda: [processes.read(f"/proc/{pid}/maps") for pid in pids])


def _file_behind(link: str) -> tuple[int, int]:
    """The device and inode number that a link in /proc leads to. O_PATH sends a FUSE mount no request."""
    fd = os.open(link, os.O_PATH)
    try:
        return libc.device_and_inode_of(fd)
    finally:
        os.close(fd)


def open_inodes(is_ours: Callable[[int], bool]) -> set[int]:
    """The inode numbers that other processes have open or mapped, on the devices that `is_ours` accepts."""
    pids = other_processes()
    mapped = {
        (os.makedev(int(major, 16), int(minor, 16)), int(inode))
        for maps in _read_maps(pids) or ()
        for major, minor, inode in set(_MAPPING.findall(maps))
    }
    return {inode for device, inode in (*mapped, *_opened(pids)) if is_ours(device)}


def _opened(pids: list[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        for fd, _ in processes.descriptors(pid):
            with contextlib.suppress(OSError):
                yield _file_behind(f"/proc/{pid}/fd/{fd}")


def newest_user_of(path: str) -> int:
    """The newest process that maps `path`, or failing that holds it open; 0 if there is none."""
    pids = sorted(other_processes(), reverse=True)
    for folder in ("map_files", "fd"):
        for pid in pids:
            with contextlib.suppress(OSError):
                links = os.listdir(f"/proc/{pid}/{folder}")
                if any(processes.link_target(f"/proc/{pid}/{folder}/{link}") == path for link in links):
                    return pid
    return 0


def any_uses(top: str, device: int, apart_from: Container[int] = ()) -> bool:
    """Whether another process has an open file or its current directory in that device's mount at `top`."""
    for pid in (pid for pid in processes.all_pids() if pid != os.getpid() and pid not in apart_from):
        with contextlib.suppress(OSError):
            links = [f"/proc/{pid}/cwd", *(f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))]
            if any(
                is_within(processes.link_target(link), top) and _file_behind(link)[0] == device
                for link in links
            ):
                return True
    return False
