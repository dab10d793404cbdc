"""Bind-mounts the attached roots that a mount serves over their real paths, so that writes are recorded."""

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping, Sequence

from cowfs.linux import mounts
from cowfs.linux.namespaces import MS_BIND, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT, mount
from cowfs.locate import EXTRA_MOUNT_TYPE, HIDDEN_ROOT_PREFIX, is_within

_SOCKET_PATH_FIELD = 7
# These statvfs flags equal the mount flags. A remount must repeat them, because a user namespace may not
# clear them.
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def is_shown(path: str, device: int) -> bool:
    """Whether, in this mount namespace, `path` already leads into the mount of that device."""
    return any(is_within(path, each.path) for each in of_device(device))


def of_device(device: int) -> list[mounts.MountPoint]:
    """The attached roots of that mount which are bound or mounted in this namespace, newest first."""
    number, table = f"{os.major(device)}:{os.minor(device)}".encode(), mounts.table()
    sources = {each.source for each in table if each.device == number}
    return [
        each
        for each in reversed(table)
        if (each.device == number and each.root.startswith(f"/{HIDDEN_ROOT_PREFIX}"))
        or (each.type == EXTRA_MOUNT_TYPE and each.source in sources)
    ]


def make_read_only(path: str) -> None:
    mount("none", path, MS_REMOUNT | MS_BIND | MS_RDONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)


def sockets_under(tops: Iterable[str]) -> list[str]:
    """The Unix sockets below these directories.

    The kernel finds a socket by its inode, so one cannot be connected to through a FUSE mount that covers it.
    """
    with open("/proc/net/unix", "rb") as table:
        lines = [line.rstrip(b"\n").split(None, _SOCKET_PATH_FIELD) for line in table]
    bound = [os.fsdecode(fields[-1]) for fields in lines if fields[-1].startswith(b"/")]
    found = []
    # Search each socket's whole directory: the table has the name that it was bound under, and ssh then
    # renames its control socket.
    for directory in {os.path.realpath(above) for above in set(map(os.path.dirname, bound))}:
        if any(is_within(directory, top) for top in tops):
            with contextlib.suppress(OSError):
                entries = list(os.scandir(directory))
                found += [each.path for each in entries if stat.S_ISSOCK(os.lstat(each).st_mode)]
    return found


def show(sources: Mapping[str, str], kept: Sequence[str], read_only: Sequence[str]) -> None:
    """Binds each source over its path.

    The paths in `kept` and `read_only`, and any sockets, are then bound back on top, so that they still lead
    to the real files.
    """
    inner = sorted({*kept, *read_only})
    with contextlib.ExitStack() as opened:

        def hold(path: str) -> str:
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            opened.callback(os.close, fd)
            return f"/proc/self/fd/{fd}"

        held = [(hold(source), path) for path, source in sorted(sources.items())]
        real = [(hold(path), path) for path in inner]
        sockets = [
            (hold(path), path)
            for path in sockets_under(sources)
            if not any(is_within(path, top) for top in inner)
        ]
        for source, path in held:
            mount(source, path, MS_BIND)
            # A shared bind would propagate whatever is mounted inside it to the workspace's mount.
            mount("none", path, MS_PRIVATE)
        for source, path in real:
            mount(source, path, MS_BIND | MS_REC)
            if path in read_only:
                make_read_only(path)
        for source, path in sockets:
            with contextlib.suppress(FileNotFoundError):
                mount(source, path, MS_BIND)
