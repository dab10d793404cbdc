"""Takes over a connection from a daemon that has gone: its nodes, its open files and its requests."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import wait
from typing import NamedTuple

from cowfs.capture.recorder import Recorder
from cowfs.fs import extra_mounts
from cowfs.fs.accelerator import Accelerator
from cowfs.fs.cache.invalidate import Invalidator
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.flocks import FlockMirrors, is_flocked
from cowfs.fs.handover import unanswered
from cowfs.fs.handover.node_table import NodeTable
from cowfs.linux import libc, processes
from cowfs.linux.threads import inside_the_mount
from cowfs.tree.nodes import UNCOUNTED

# The key of the node table's descriptor, as daemons of every version spell it.
NODE_TABLE = "roll"


class InheritedMount(NamedTuple):
    """What the previous daemon left of its mount."""

    device: int  # the mount's
    descriptors: Mapping[str, int]  # from `MountedFilesystem.handover_descriptors`
    requests: dict[int, int]  # from each deferred request's memfd to the top node of its connection
    files: list[int]  # descriptors of real files; one may be the last reference to a deleted file
    in_the_mount: list[int]  # descriptors inside the mount; closing one may block until it is served
    stuck_threads: Collection[int]


def classify_descriptors(
    device: int, descriptors: Mapping[str, int], others: Iterable[int], stuck_threads: Collection[int]
) -> InheritedMount:
    """Sorts the previous daemon's unnamed descriptors by kind."""
    found = InheritedMount(device, descriptors, {}, [], [], stuck_threads)
    devices = {device, *(extra.device for extra in extra_mounts.inherited(descriptors))}
    real_device = libc.device_of(descriptors["root"])
    for fd in others:
        found_on = libc.device_of(fd)
        if found_on != real_device and (top := unanswered.top_of_copy(processes.own_target(fd))):
            found.requests[fd] = top
            continue
        os.set_inheritable(fd, False)
        (found.in_the_mount if found_on in devices else found.files).append(fd)
    return found


class Takeover:
    """A takeover in two phases: before the mount is served again, and after."""

    def __init__(
        self,
        recorder: Recorder,
        watcher: Watcher,
        servers: Mapping[Accelerator, int],
        inherited: InheritedMount,
    ) -> None:
        """Does all that must precede reading a new request. `servers` maps each to its request buffer."""
        self._recorder = recorder
        self._watcher = watcher
        self._servers = servers
        self._in_the_mount = inherited.in_the_mount
        waiting = {
            server: server.find_unanswered(inherited.requests, buffer) for server, buffer in servers.items()
        }
        in_flight = {name for requests in waiting.values() for name in unanswered.names(requests)}
        self._node_table = NodeTable(recorder.tree, inherited.descriptors[NODE_TABLE])
        shortcut = next(iter(servers)).shortcuts.rebuild_unchanged
        self._rebuilt = self._node_table.rebuild(in_flight, inherited.files, watcher.watch, shortcut)
        self._answers = [
            each
            for server in servers
            for each in server.answer_unanswered(waiting[server], inherited.stuck_threads)
        ]
        for fd in inherited.requests:
            os.close(fd)

    def await_answers(self) -> None:
        """Waits until the requests that the previous daemon had read are answered."""
        wait(self._answers)

    def finish(self, invalidator: Invalidator, flocks: FlockMirrors) -> None:
        """Does the work that needs the mount to be served. Call after `await_answers`."""
        with inside_the_mount():
            for fd in self._in_the_mount:
                with contextlib.suppress(OSError):
                    (flocks.adopt if is_flocked(fd) else os.close)(fd)
            # The previous daemon may have read a FORGET and died before acting on it, so ask the kernel.
            forgotten = [node for node in self._rebuilt.nameless if not self._is_known(node.id)]
            for (directory, name), found in self._rebuilt.doubtful.items():
                # Invalidating a name that was created since would fail `getcwd` for a process inside it.
                now = (directory.children or {}).get(name)
                if now is found or not (now and now.lookups):
                    invalidator.drop_name(directory.id, name)
        invalidator.now(self._watcher.take_stale())
        with self._recorder.lock:
            for node in forgotten:
                if node.lookups == UNCOUNTED:  # Otherwise its number has been handed out again since.
                    self._recorder.tree.forget(node, 0)
            # Only now: had we died earlier, the next daemon would have needed the old stamps to find what is
            # stale.
            self._node_table.renew()
        self._rebuilt.doubtful.clear()
        self._rebuilt.nameless.clear()

    def _is_known(self, node_id: int) -> bool:
        return any(server.knows(node_id) for server in self._servers)
