"""Which process is which: across pid namespaces, and by when and from what it started."""

import contextlib
import os
import time
from itertools import chain

from cowfs.linux import processes

TICK_SECONDS = 2 / os.sysconf("SC_CLK_TCK")  # `started_at` may be this much too early.


def _all() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(parent: int) -> list[int]:
    return [each.pid for each in map(processes.describe, _all()) if each and each.parent == parent]


def descendants(root: int) -> list[int]:
    """Parents come before their children, and `root` is left out."""
    by_parent: dict[int, list[int]] = {}
    for process in filter(None, map(processes.describe, _all())):
        by_parent.setdefault(process.parent, []).append(process.pid)
    found = by_parent.pop(root, [])
    for pid in found:
        found += by_parent.pop(pid, [])
    return found


def started_at(pid: int) -> float:
    """In seconds since the epoch; 0 once it has exited."""
    ticks = processes.start_time(pid)
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return 0 if ticks is None else booted + ticks / os.sysconf("SC_CLK_TCK")


def command_line(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return [b""]


def _ids(pid: int) -> list[int]:
    """The process's id in our namespace, and then in each that is nested in it down to its own."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"NSpid:"):
                return [int(word) for word in line.split()[1:]]
    return [pid]


def _namespace(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return ""


def as_seen_here(pid: int, speaker: int) -> int | None:
    """Our id for the process that `speaker` calls `pid`. None if there is none that we can see."""
    depth = len(_ids(speaker))
    if depth == 1:
        return pid if speaker else None
    namespace = _namespace(speaker)
    ancestors = (process.pid for process in processes.lineage(speaker))
    neighbours = (each for each in _all() if namespace and _namespace(each) == namespace)
    return next((each for each in chain(ancestors, neighbours) if _ids(each)[depth - 1 :] == [pid]), None)
