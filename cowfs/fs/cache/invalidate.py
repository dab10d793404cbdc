"""Drops names and inodes from the kernel's cache.

Each call waits, inside the kernel, for the requests under way on that inode: an unlink that is saving a large
pre-image holds its directory for as long as that takes. So never call with the workspace's lock held.
"""

import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from cowfs.linux.isolated import IsolatedThreads

StaleEntries = dict[int, set[bytes]]  # inodes by id, each with the names in it to drop first
_MOST_BLOCKED = 64


class Invalidator:
    """Sends invalidations to the kernel, either at once or from a pool of background threads."""

    def __init__(self) -> None:
        self.notify_node: Callable[[int], None] = lambda node_id: None
        self.notify_name: Callable[[int, bytes], None] = lambda node_id, name: None
        self.use_connections(())
        self._changed = threading.Condition()
        self._waiting: StaleEntries = {}
        self._under_way: StaleEntries = {}
        self._again: StaleEntries = {}  # went out of date once more while under location
        self._workers = ThreadPoolExecutor(_MOST_BLOCKED, "invalidate")
        self._running_workers = 0
        self._is_closed = False

    def use_connections(self, connections: Collection[int]) -> None:
        """Names the descriptors that `notify_node` and `notify_name` write to."""
        self.notifiers = IsolatedThreads(2 * _MOST_BLOCKED, connections)

    def drop_node(self, node_id: int) -> None:
        self.notifiers.call(self.notify_node, node_id)

    def drop_name(self, directory: int, name: bytes) -> None:
        self.notifiers.call(self.notify_name, directory, name)

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def soon(self, stale: StaleEntries) -> None:
        """Queues invalidations. Each call may add a thread, so that one blocked inode delays no other."""
        with self._changed:
            for node_id, names in stale.items():
                queue = self._again if node_id in self._under_way else self._waiting
                queue.setdefault(node_id, set()).update(names)
            if self._waiting and self._running_workers < _MOST_BLOCKED and not self._is_closed:
                self._running_workers += 1
                self._workers.submit(self._work)

    def now(self, stale: StaleEntries) -> None:
        """Returns once these are invalidated, along with everything that `soon` has queued."""
        with self._changed:
            for queue in (self._waiting, self._under_way, self._again):
                for node_id, names in queue.items():
                    stale.setdefault(node_id, set()).update(names)
        self.drop(stale)

    def close(self, timeout: float) -> None:
        """Stops the workers. One that was still waiting in the kernel would keep the process from exiting."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._under_way, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting or self._is_closed:
                    self._running_workers -= 1
                    return
                node_id, names = self._waiting.popitem()
                self._under_way[node_id] = names
            self.drop({node_id: names})
            with self._changed:
                del self._under_way[node_id]
                if node_id in self._again:
                    self._waiting[node_id] = self._again.pop(node_id)
                self._changed.notify_all()

    def drop(self, stale: Mapping[int, set[bytes]]) -> None:
        def notify_all() -> None:
            for node_id, names in stale.items():
                for name in names:
                    self.notify_name(node_id, name)
                self.notify_node(node_id)

        self.notifiers.call(notify_all)
