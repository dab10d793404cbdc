"""The mount table: which directories are one and the same by way of a bind mount."""

import os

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
    """Each filesystem that shows at or below a real path, with the directory of it that does."""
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
    """Whether some file could be reached below both of these real paths. They need not exist."""
    if is_within(one, other) or is_within(other, one):
        return True
    mounts = table()
    others = _sources(other, mounts)
    return any(
        device == other_device and (is_within(path, other_path) or is_within(other_path, path))
        for device, path in _sources(one, mounts)
        for other_device, other_path in others
    )
