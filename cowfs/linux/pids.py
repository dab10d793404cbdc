"""Identifies processes: by their ancestry, by their start time, and across pid namespaces."""

import contextlib
import os
import time
from itertools import chain

from cowfs.linux import processes

TICK_SECONDS = 2 / os.sysconf("SC_CLK_TCK")  # `started_at` may be this much too early.


def children(parent: int) -> list[int]:
    return [
        each.pid for each in map(processes.describe, processes.all_pids()) if each and each.parent == parent
    ]


def descendants(root: int) -> list[int]:
    """Parents come before their children, and `root` is left out."""
    by_parent: dict[int, list[int]] = {}
    for process in filter(None, map(processes.describe, processes.all_pids())):
        by_parent.setdefault(process.parent, []).append(process.pid)
    found = by_parent.pop(root, [])
    for pid in found:
        found += by_parent.pop(pid, [])
    return found


def started_at(pid: int) -> float:
    """When the process started, in seconds since the epoch; 0 once it has exited."""
    ticks = processes.start_time(pid)
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return 0 if ticks is None else booted + ticks / os.sysconf("SC_CLK_TCK")


def command_line(pid: int) -> list[bytes]:
    return processes.read(f"/proc/{pid}/cmdline").split(b"\0")


def _ids(pid: int) -> list[int]:
    """The process's id in our namespace, and then in each that is nested in it down to its own."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"NSpid:"):
                return [int(word) for word in line.split()[1:]]
    return [pid]


def as_seen_here(pid: int, caller: int) -> int | None:
    """Translates `pid` from the pid namespace of process `caller` to ours. None if it is not visible."""
    depth = len(_ids(caller))
    if depth == 1:
        return pid if caller else None
    namespace = processes.link_target(f"/proc/{caller}/ns/pid")
    ancestors = (process.pid for process in processes.lineage(caller))
    neighbours = (
        each
        for each in processes.all_pids()
        if namespace and processes.link_target(f"/proc/{each}/ns/pid") == namespace
    )
    return next((each for each in chain(ancestors, neighbours) if _ids(each)[depth - 1 :] == [pid]), None)
