"""Which processes are in a fork, as the mount tables in /proc show."""

import os
from collections import defaultdict

from cowfs.forks.mounter import PROCESS_NAME
from cowfs.linux import mounts, processes
from cowfs.locate import FORK_SOURCE


def processes_by_layer() -> dict[str, list[int]]:
    """Returns the pids in each mounted fork, by the id of the fork's newest layer."""
    found, prefix = defaultdict(list), FORK_SOURCE.encode()
    layers_in: dict[str, set[str]] = {}
    for pid in processes.all_pids():
        namespace = processes.link_target(f"/proc/{pid}/ns/mnt") or str(pid)
        if namespace not in layers_in:
            # A process that has just exited has an empty table, which says nothing about its namespace.
            if not (table := processes.read(f"/proc/{pid}/mountinfo")):
                continue
            sources = [each.source for each in mounts.parse(table)] if prefix in table else []
            layers_in[namespace] = {
                os.fsdecode(s.removeprefix(prefix)) for s in sources if s.startswith(prefix)
            }
        for layer in layers_in[namespace]:
            if processes.command(pid) != PROCESS_NAME:
                found[layer].append(pid)
    return found
