"""Locks held, and sockets bound, on the real files underneath a mount. Neither reaches through it."""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypedDict

from cowfs.linux import processes
from cowfs.linux.mounts import mount_id
from cowfs.linux.open_files.holders import other_processes
from cowfs.locate import is_within

_LOCK = re.compile(rb"(POSIX|OFDLCK|FLOCK) +\w+ +\w+ +(-?\d+) (\w+):(\w+):(\d+)")
# From sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBHIIIII")
_REPLY = struct.Struct("=4xI8x")
_SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 20, 0x301
_EVERY_STATE = 0xFFFFFFFF
_SHOW_NAME_AND_FILE = 0x3
_NAME, _FILE = 0, 1

HeldKind = Literal["record_lock", "flock", "socket"]


class UnderneathHolder(NamedTuple):
    kind: HeldKind
    path: str  # relative to the workspace
    pid: int
    command: str


class _Bound(NamedTuple):
    name: str  # as it was given to bind(2), so perhaps relative
    device: int
    inode: int  # only its low 32 bits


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
    """Among the processes whose descriptors this one may see. Of those that share one, the first is named."""
    lockers = {int(lock[2]) for lock in _LOCK.finditer(processes.read("/proc/locks"))}
    sockets = {link: bound for link, bound in _bound_sockets() if bound.device != mount_device}
    found: dict[tuple[HeldKind, str], UnderneathHolder] = {}

    def note(kind: HeldKind, pid: int, path: str, inode: int) -> None:
        if (place := _place(real_root, path, inode)) and (kind, place) not in found:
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


def _place(real_root: int, path: str, inode: int) -> str | None:
    """The end of `path` that leads to this inode from the root: its start may be that of a bind mount."""
    names = path.strip("/").split("/")
    for first in range(len(names) + 1):
        with contextlib.suppress(OSError):
            if (_inode_at(real_root, names[first:]) ^ inode) & 0xFFFFFFFF == 0:
                return "/".join(names[first:]) or "."
    return None


def _inode_at(directory: int, names: list[str]) -> int:
    """Follows no symlink, as one could lead into the mount."""
    with contextlib.ExitStack() as opened:
        for name in names:
            directory = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
            opened.callback(os.close, directory)
        return os.fstat(directory).st_ino


def _bound_sockets() -> Iterator[tuple[str, _Bound]]:
    """Each by its link in /proc/PID/fd. /proc/net/unix would not tell the mount from what is underneath."""
    for message in _socket_table():
        attributes, offset = {}, _REPLY.size
        while offset < len(message):
            length, kind = struct.unpack_from("=HH", message, offset)
            attributes[kind] = message[offset + 4 : offset + length]
            offset += (length + 3) & ~3
        if _FILE in attributes and _NAME in attributes:
            inode, device = struct.unpack("=II", attributes[_FILE])
            name = os.fsdecode(attributes[_NAME].rstrip(b"\0"))
            link = f"socket:[{_REPLY.unpack_from(message)[0]}]"
            yield link, _Bound(name, os.makedev(device >> 20, device & 0xFFFFF), inode)


def _socket_table() -> Iterator[bytes]:
    """Empty on a kernel without unix_diag."""
    request = _REQUEST.pack(socket.AF_UNIX, 0, 0, _EVERY_STATE, 0, _SHOW_NAME_AND_FILE, 0, 0)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += (length + 3) & ~3
