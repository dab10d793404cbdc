"""Detects writes to other filesystems that are mounted inside the workspace.

Such writes never reach cowfs and cannot be undone, so each is recorded as a gap in its step.
"""

import contextlib
import os
import select
import threading
import time
from collections.abc import Container, Iterator
from itertools import islice

from cowfs.capture.recorder import Recorder
from cowfs.linux import mounts, served_user
from cowfs.linux.isolated import IsolatedThreads
from cowfs.store.reasons import Reason

MOST_SEARCHED = 2000
_TICK_NS = 10**7  # File timestamps come from a coarse clock, which may be this far behind `time_ns`.
# Only these are searched: a network or FUSE filesystem could block the end of a step for ever.
_LOCAL = frozenset({"tmpfs", "ramfs", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay"})
WITHOUT_FILES = frozenset({"proc", "sysfs", "devtmpfs", "devpts", "cgroup2", "nsfs", "mqueue"})


class NestedMounts:
    """Tracks the filesystems that were mounted on top of the workspace's mount.

    One that was mounted earlier lies underneath our mount, and is recorded like any directory.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._table = open("/proc/self/mountinfo", "rb")  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._table, select.POLLPRI)
        self._looking = threading.Lock()
        self._call_isolated = IsolatedThreads(1).call
        self._found: list[tuple[mounts.MountPoint, bytes]] | None = None
        self._seen: dict[bytes, int] = {}  # the ctimes of files that were new at the last search
        self._searched_at = time.time_ns()

    def warnings(self, device: int) -> list[str]:
        return [
            f"{os.fsdecode(path)} is another mount, and writes under it are not recorded; "
            "they would be if it were mounted before cowfs"
            for _, path in self._writable(device)
        ]

    def _writable(self, device: int) -> list[tuple[mounts.MountPoint, bytes]]:
        """The writable mounts inside that of `device`, each with its path in the workspace."""
        with self._looking:
            has_changed = self._changes.poll(0)
        if has_changed or self._found is None:
            ours = b"%d:%d" % (os.major(device), os.minor(device))
            table = {each.id: each for each in mounts.table()}

            def is_inside(mount: mounts.MountPoint) -> bool:
                above = table.get(mount.parent)
                return bool(above and above is not mount and (above.device == ours or is_inside(above)))

            self._found = [
                (each, os.fsencode(os.path.relpath(each.path, self._recorder.path)))
                for each in table.values()
                if each.device != ours
                and each.is_writable
                and each.type not in WITHOUT_FILES
                and is_inside(each)
            ]
        return self._found

    def note_writes(self, device: int) -> None:
        """Records a gap for each file in a nested mount that has changed since the last call.

        Call at each step boundary, from one thread at a time. Do not hold the workspace's lock, because the
        paths searched lead through our own mount.
        """
        since, self._searched_at = self._searched_at - _TICK_NS, time.time_ns()
        seen, self._seen = self._seen, {}
        gaps = []
        for mount, top in self._writable(device):
            # A root daemon does not search: the user it serves could redirect the path with a symlink.
            is_searched = mount.type in _LOCAL and not served_user.user()
            found = islice(ctimes_beneath(os.fsencode(mount.path), top), MOST_SEARCHED * is_searched)
            stamps = self._call_isolated(lambda: list(found))  # noqa: B023
            new = {path: stamp for path, stamp in stamps if stamp >= since}
            self._seen |= new
            gaps += [(Reason.OTHER_MOUNT, path) for path, stamp in new.items() if seen.get(path) != stamp]
            if not is_searched or len(stamps) == MOST_SEARCHED:
                gaps.append((Reason.OTHER_MOUNT_UNSEARCHED, top))
        if gaps:
            note_gaps(self._recorder, gaps)


def note_gaps(recorder: Recorder, gaps: list[tuple[Reason, bytes]]) -> None:
    """Adds the gaps to every open turn, because the writer is unknown."""
    with recorder.lock:
        for turn in recorder.open_turns.marked.values():
            step = turn.steps[-1] if turn.steps else recorder.open_turns.begin_step(turn, marked=False)
            for reason, path in gaps:
                step.note_gap(reason, path)
            recorder.store.put_step(step.record)


def ctimes_beneath(
    top: bytes, shown_as: bytes, skipped: Container[bytes] = ()
) -> Iterator[tuple[bytes, int]]:
    """The ctime of everything at or below `top` on its filesystem. It may be a single file."""
    try:
        info = os.lstat(top)
    except OSError:
        return
    yield shown_as, info.st_ctime_ns
    waiting = [top]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in (entry for entry in entries if entry.path not in skipped):
                found = entry.stat(follow_symlinks=False)
                if found.st_dev == info.st_dev:
                    yield shown_as + entry.path[len(top) :], found.st_ctime_ns
                    waiting += [entry.path] * entry.is_dir(follow_symlinks=False)
