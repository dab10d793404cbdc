"""Threads that can call into the daemon's own mount without keeping a killed daemon alive.

SIGKILL does not end a thread whose FUSE request has been read, nor one that waits for a lock which such a
request holds. The kernel fails those requests when the /dev/fuse file that read them is closed, but that file
stays open while any thread that shares the descriptor table lives. If the guardian process is killed too, as
when a container stops, nothing could end the wait. So each of these threads has a descriptor table of its
own, without that file.
"""

import contextlib
import fcntl
import os
import signal
import struct
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from cowfs.linux import namespaces, threads

_CLONE_FILES = 0x400
_FUSE_DEV_IOC_CLONE = 0x8004E500

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class IsolatedThreads:
    """A pool of up to `most` threads, each with a private descriptor table."""

    def __init__(self, most: int, connections: Collection[int] = ()) -> None:
        """Each thread can send notifications on the FUSE `connections`, under the same descriptor numbers."""
        self._pool = ThreadPoolExecutor(most, "isolated", _isolate, (connections,))

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """`function` must not log, start a thread or use the process's descriptors.

        A descriptor that it opens is valid only on the thread that ran it.
        """
        return self._pool.submit(function, *args, **kwargs).result()

    def call_within(self, seconds: float, function: Callable[[], Result]) -> Result | None:
        """Like `call`, but returns None on a timeout. A function that has started runs on."""
        outcome = self._pool.submit(function)
        try:
            return outcome.result(seconds)
        except TimeoutError:
            outcome.cancel()
            return None


def _isolate(connections: Collection[int]) -> None:
    # Python's signal handler writes to a wake-up descriptor, which this thread will not have.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threads.mark_as_inside_the_mount()
    try:
        namespaces.unshare(_CLONE_FILES)
    except OSError:
        return  # A seccomp filter forbids it. The calls still work, on the shared table.
    first = 0
    for kept in sorted(connections):
        os.closerange(first, kept)
        first = kept + 1
    os.closerange(first, os.sysconf("SC_OPEN_MAX"))
    for connection in connections:
        _replace_with_a_clone(connection)


def _replace_with_a_clone(connection: int) -> None:
    """A clone belongs to the same connection, but has its own list of requests that were read from it."""
    with contextlib.suppress(OSError), open("/dev/fuse", "r+b", buffering=0) as clone:
        fcntl.ioctl(clone, _FUSE_DEV_IOC_CLONE, struct.pack("I", connection))
        os.dup2(clone.fileno(), connection, inheritable=False)
