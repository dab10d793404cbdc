"""Filesystems that are mounted on a file or directory of a cowfs mount, in any mount namespace.

Only /proc is read, so no request reaches any mount. A namespace shows if /proc lists one of its processes.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cowfs.linux import mounts


class InnerMount(NamedTuple):
    device: int  # of the cowfs mount that it is on
    names: tuple[bytes, ...]  # those that lead to it from the top of that filesystem


def find(is_ours: Callable[[int], bool]) -> set[InnerMount]:
    """`is_ours` knows the devices of the cowfs mounts."""
    found = set()
    for table in _tables():
        by_id = {each.id: each for each in table}
        for each in table:
            above = by_id.get(each.parent)
            if above and is_ours(above.device_number) and not is_ours(each.device_number):
                path = f"{above.root}/{each.path.removeprefix(above.path)}"
                found.add(InnerMount(above.device_number, tuple(filter(None, os.fsencode(path).split(b"/")))))
    return found


def _tables() -> Iterator[list[mounts.MountPoint]]:
    """One for each namespace, told apart by its first line: /proc/PID/ns is closed to other users."""
    seen = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb", buffering=0) as file:
            if (start := file.read(64)) not in seen:
                seen.add(start)
                yield mounts.parse(start + file.readall())
