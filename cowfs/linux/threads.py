"""Marks the threads that call into the daemon's own mount.

SIGKILL cannot end such a thread while it waits for an answer, so it outlasts the rest of a killed daemon.
The next daemon must not wait for it: it changes nothing, and only that daemon can free it.
"""

import contextlib
from collections.abc import Iterator

from cowfs.linux import libc

_INSIDE = b"cowfs-in-mount"


@contextlib.contextmanager
def inside_the_mount() -> Iterator[None]:
    libc.name_thread(_INSIDE)
    try:
        yield
    finally:
        libc.name_thread(b"cowfs")
