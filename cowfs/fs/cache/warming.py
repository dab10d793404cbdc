"""Decides when to fill the kernel's caches, so that an agent's first search does not wait for every file.

A new mount has nothing cached. While a turn is open and no program is using the mount, the agent is
thinking, so the daemon reads the workspace through its own mount.
"""

import math
import os
import threading
import time
from collections.abc import Callable

from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.read_ahead import ReadAhead
from cowfs.fs.cache.watcher import Watcher
from cowfs.linux import mounts
from cowfs.linux.isolated import IsolatedThreads
from cowfs.locate import is_within

_SLICE_SECONDS = 0.025
_LISTEN_SECONDS = 0.002  # after each slice, for the requests of other programs
_QUIET_SECONDS = 0.15  # without a request, before reading begins or goes on
_BUSY_MACHINE_SECONDS = 0.075
_REPEAT_SECONDS = 3600


class CacheWarmer:
    """Runs one `ReadAhead` in slices. Nothing waits for it, except that an unmount waits for one slice."""

    def __init__(
        self, recorder: Recorder, watcher: Watcher, connection: int, count_requests: Callable[[], int]
    ) -> None:
        self._recorder = recorder
        self._watcher = watcher
        self._connection = connection
        self._count_requests = count_requests
        self._call_isolated = IsolatedThreads(1).call
        self._turn_began = threading.Event()
        self._pass: ReadAhead | None = None
        self._next_pass_at = -math.inf
        # Held during a slice, whose descriptors would make an unmount fail.
        self.in_the_mount = threading.Lock()

    def on_event(self, event: str, ref: str, label: str, session: str) -> None:
        if event == "begin" and time.monotonic() >= self._next_pass_at:
            self._turn_began.set()

    def warm_once(self) -> None:
        """Waits for a turn to begin, and reads until the pass is over or no marked turn is open."""
        self._turn_began.wait()
        self._turn_began.clear()
        pause = _QUIET_SECONDS
        while self._recorder.open_turns.marked and time.monotonic() >= self._next_pass_at:
            before = self._count_requests()
            time.sleep(pause)
            if self._count_requests() != before:
                pause = _QUIET_SECONDS
            elif self._recorder.open_turns.marked and self._read_a_slice():
                pause = _BUSY_MACHINE_SECONDS if _is_every_processor_busy() else _LISTEN_SECONDS

    def _read_a_slice(self) -> bool:
        """Returns whether the pass goes on."""
        path = self._recorder.path
        if self._pass is None:
            inside = (each.path for each in mounts.table() if is_within(each.path, path))
            points = {"." + each.removeprefix(path) for each in inside}
            self._pass = ReadAhead(self._recorder.kernel.device, points)
        # The kernel keeps nothing of a directory that cannot be watched.
        if self._watcher.has_watches_to_spare():
            with self.in_the_mount:
                if self._call_isolated(self._advance, self._pass, path):
                    return True
        self._pass, self._next_pass_at = None, time.monotonic() + _REPEAT_SECONDS
        return False

    def _advance(self, read_ahead: ReadAhead, path: str) -> bool:
        """Reads nothing if the thread still has the connection's descriptor.

        That happens where seccomp forbids `unshare`, and a read could then keep a killed daemon alive.
        """
        try:
            os.fstat(self._connection)
        except OSError:
            return read_ahead.advance(path, _SLICE_SECONDS)
        return False


def _is_every_processor_busy() -> bool:
    """A build that finds its files cached sends no requests, but still needs the processors."""
    with open("/proc/loadavg") as file:
        running = int(file.read().split()[3].partition("/")[0])
    return running > (os.cpu_count() or 1)  # This thread is one of them.
