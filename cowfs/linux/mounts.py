"""Queries of the mount table, such as which paths overlap and what is mounted inside a cowfs mount."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cowfs.linux import processes
from cowfs.locate import MountPoint as MountPoint
from cowfs.locate import is_within


def table() -> list[MountPoint]:
    with open("/proc/self/mountinfo", "rb") as file:
        return parse(file.read())


def parse(mountinfo: bytes) -> list[MountPoint]:
    return [MountPoint(line) for line in mountinfo.split(b"\n")[:-1]]


def mount_id(fd: int) -> int:
    with open(f"/proc/self/fdinfo/{fd}") as info:
        return int(next(line for line in info if line.startswith("mnt_id:")).split()[1])


def _sources(path: str, mounts: list[MountPoint]) -> list[tuple[bytes, str]]:
    """The device and source directory of each filesystem that is visible at or below a real path."""
    existing = path
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    fd = os.open(existing, os.O_PATH)
    try:
        holder = mount_id(fd)
    finally:
        os.close(fd)
    return [
        (each.device, os.path.normpath(os.path.join(each.root, os.path.relpath(path, each.path))))
        for each in mounts
        if each.id == holder
    ] + [(each.device, each.root) for each in mounts if each.path != path and is_within(each.path, path)]


def overlap(one: str, other: str) -> bool:
    """Whether a file can be reached below both real paths, bind mounts included. They need not exist."""
    if is_within(one, other) or is_within(other, one):
        return True
    mounts = table()
    others = _sources(other, mounts)
    return any(
        device == other_device and (is_within(path, other_path) or is_within(other_path, path))
        for device, path in _sources(one, mounts)
        for other_device, other_path in others
    )


class InnerMount(NamedTuple):
    """A place in a cowfs mount on which another filesystem is mounted."""

    device: int  # of the cowfs mount that it is on
    names: tuple[bytes, ...]  # the path of the mount point, from the root of the cowfs filesystem


def inner_mounts(is_ours: Callable[[int], bool]) -> set[InnerMount]:
    """The filesystems mounted inside the devices that `is_ours` accepts, in any mount namespace.

    Only /proc is read, so no request reaches any mount. A namespace is found if /proc lists one of its
    processes.
    """
    found = set()
    for listed in _tables():
        by_id = {each.id: each for each in listed}
        for each in listed:
            above = by_id.get(each.parent)
            if above and is_ours(above.device_number) and not is_ours(each.device_number):
                path = f"{above.root}/{each.path.removeprefix(above.path)}"
                found.add(InnerMount(above.device_number, tuple(filter(None, os.fsencode(path).split(b"/")))))
    return found


def _tables() -> Iterator[list[MountPoint]]:
    """The mount table of each namespace.

    Namespaces are told apart by the start of their tables, because other users' /proc/PID/ns is unreadable.
    """
    seen = set()
    for pid in processes.all_pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb", buffering=0) as file:
            if (start := file.read(64)) not in seen:
                seen.add(start)
                yield parse(start + file.readall())
