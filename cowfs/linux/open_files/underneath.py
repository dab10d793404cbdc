"""Finds processes that use the real files underneath a mount, having started before it was made.

Their writes are not recorded, and their locks and sockets do not work through the mount.
"""

import contextlib
import os
import re
from typing import Literal, NamedTuple, TypedDict

from cowfs.linux import processes
from cowfs.linux.mounts import mount_id
from cowfs.linux.open_files.holders import other_processes
from cowfs.linux.sockets import bound_sockets
from cowfs.locate import is_within

_LOCK = re.compile(rb"(POSIX|OFDLCK|FLOCK) +\w+ +\w+ +(-?\d+) (\w+):(\w+):(\d+)")

HeldKind = Literal["record_lock", "flock", "socket"]


class UnderneathHolder(NamedTuple):
    """A lock or a bound socket on a real file, and the process that holds it."""

    kind: HeldKind
    path: str  # relative to the workspace
    pid: int
    command: str


class Bypasser(TypedDict):
    """A process that entered the workspace before it was mounted, so that its writes are not recorded."""

    pid: int
    command: str
    cwd: str


def bypasser(pid: int, workspace: str, real_root: int) -> Bypasser | None:
    """Describes the process if its current directory has a workspace path but lies underneath the mount."""
    cwd = processes.link_target(f"/proc/{pid}/cwd")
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
        return {"pid": pid, "command": processes.command(pid), "cwd": cwd}
    except OSError:
        return None


def bypassers(workspace: str, real_root: int) -> list[Bypasser]:
    others = (pid for pid in processes.all_pids() if pid != os.getpid())
    return [found for pid in others if (found := bypasser(pid, workspace, real_root))]


def holders(workspace: str, real_root: int, mount_device: int) -> list[UnderneathHolder]:
    """The locks and sockets underneath the workspace, each with the lowest pid that holds it.

    Only the processes whose descriptors this one may read are searched.
    """
    lockers = {int(lock[2]) for lock in _LOCK.finditer(processes.read("/proc/locks"))}
    sockets = {link: bound for link, bound in bound_sockets() if bound.device != mount_device}
    found: dict[tuple[HeldKind, str], UnderneathHolder] = {}

    def note(kind: HeldKind, pid: int, path: str, inode: int) -> None:
        if (place := _relative_path(real_root, path, inode)) and (kind, place) not in found:
            found[kind, place] = UnderneathHolder(kind, place, pid, processes.command(pid))

    descriptors = ((pid, *each) for pid in sorted(other_processes()) for each in processes.descriptors(pid))
    for pid, fd, link in descriptors:
        if bound := sockets.get(link):
            with contextlib.suppress(OSError):
                path = os.path.normpath(os.path.join(os.readlink(f"/proc/{pid}/cwd"), bound.name))
                note("socket", pid, path, bound.inode)
        # /proc/locks gives no pid for an OFD lock, and hides a `flock` whose taker has exited.
        elif is_within(link, workspace) or (pid in lockers and link.startswith("/")):
            for kind, _, major, minor, inode in _LOCK.findall(processes.read(f"/proc/{pid}/fdinfo/{fd}")):
                if os.makedev(int(major, 16), int(minor, 16)) != mount_device:
                    note("flock" if kind == b"FLOCK" else "record_lock", pid, link, int(inode))
    return sorted(found.values())


def _relative_path(real_root: int, path: str, inode: int) -> str | None:
    """The suffix of `path` that leads from the workspace to this inode.

    The rest is ignored, because the process may have reached the workspace through a bind mount.
    """
    names = path.strip("/").split("/")
    for first in range(len(names) + 1):
        with contextlib.suppress(OSError):
            if (_inode_at(real_root, names[first:]) ^ inode) & 0xFFFFFFFF == 0:
                return "/".join(names[first:]) or "."
    return None


def _inode_at(directory: int, names: list[str]) -> int:
    """The inode number at that path. No symlink is followed, because one could lead into the mount."""
    with contextlib.ExitStack() as opened:
        for name in names:
            directory = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
            opened.callback(os.close, directory)
        return os.fstat(directory).st_ino
