"""Shows directories that a mount serves at their own paths, by binding them over the real ones."""

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping, Sequence

from cowfs.linux import mounts
from cowfs.linux.namespaces import MS_BIND, MS_PRIVATE, MS_RDONLY, MS_REC, MS_REMOUNT, mount
from cowfs.locate import EXTRA_MOUNT_TYPE, HIDDEN_ROOT_PREFIX, is_within

_SOCKET_PATH_FIELD = 7
# These have the same values as mount flags, and a user namespace may not clear them.
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def is_shown(path: str, device: int) -> bool:
    """Whether this namespace reaches `path` through the mount of that device already."""
    return any(is_within(path, each.path) for each in of_device(device))


def of_device(device: int) -> list[mounts.MountPoint]:
    """The further roots of that mount which are bound or mounted in this namespace, newest first."""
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
    """Unix sockets that something listens on. The kernel finds one by its inode, which a mount hides."""
    with open("/proc/net/unix", "rb") as table:
        lines = [line.rstrip(b"\n").split(None, _SOCKET_PATH_FIELD) for line in table]
    bound = [os.fsdecode(fields[-1]) for fields in lines if fields[-1].startswith(b"/")]
    found = []
    # The table has the name that a socket was bound under. ssh then gives its control socket another.
    for directory in {os.path.realpath(above) for above in set(map(os.path.dirname, bound))}:
        if any(is_within(directory, top) for top in tops):
            with contextlib.suppress(OSError):
                entries = list(os.scandir(directory))
                found += [each.path for each in entries if stat.S_ISSOCK(os.lstat(each).st_mode)]
    return found


def show(sources: Mapping[str, str], kept: Sequence[str], read_only: Sequence[str]) -> None:
    """Binds each source over its path. What is `kept` or `read_only` inside stays the real thing."""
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
            # As a peer of the workspace's mount, it would pass on to that whatever is mounted in it.
            mount("none", path, MS_PRIVATE)
        for source, path in real:
            mount(source, path, MS_BIND | MS_REC)
            if path in read_only:
                make_read_only(path)
        for source, path in sockets:
            with contextlib.suppress(FileNotFoundError):
                mount(source, path, MS_BIND)
