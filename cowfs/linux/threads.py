"""Marks, by their names, the threads that call into the daemon's own mount.

SIGKILL cannot end such a thread while it waits for an answer, so it outlives the rest of a killed daemon. The
next daemon must not wait for it to exit: it changes nothing, and only that daemon's answer can release it.
"""

import contextlib
import os
from collections.abc import Iterator

from cowfs.linux import libc

_INSIDE = b"cowfs-in-mount"


def mark_as_inside_the_mount() -> None:
    libc.name_thread(_INSIDE)


@contextlib.contextmanager
def inside_the_mount() -> Iterator[None]:
    """Marks this thread for the block.

    Prefer `IsolatedThreads`: a thread that is only marked can still keep a container from stopping.
    """
    mark_as_inside_the_mount()
    try:
        yield
    finally:
        libc.name_thread(b"cowfs")


def survivors(pid: int) -> dict[int, bool]:
    """The threads of a dying process that have yet to end, each with whether it is inside the mount."""
    found = {}
    with contextlib.suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/status", "rb") as file:
                name, *lines = file.read().splitlines()
                if not any(line.startswith((b"State:\tZ", b"State:\tX")) for line in lines):
                    found[thread] = name.endswith(_INSIDE)
    return found


def waits_for_fuse(pid: int, thread: int) -> bool:
    """Whether an unmarked thread waits in FUSE, as after following a symlink into the mount.

    This reads `wchan`, which some kernels leave empty.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/wchan", "rb") as file:
        return file.read().startswith((b"request_wait_answer", b"fuse_", b"__fuse_"))
    return False
