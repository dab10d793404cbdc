"""Takes over a connection from a daemon that has gone: its nodes, its open files and its requests."""

import contextlib
import os
from collections.abc import Collection, Mapping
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
from cowfs.linux import libc
from cowfs.linux.threads import inside_the_mount
from cowfs.tree.nodes import UNCOUNTED


class InheritedMount(NamedTuple):
    device: int  # the mount's
    descriptors: Mapping[str, int]  # those that `Mount.handover_descriptors` gave
    requests: dict[int, int]  # copies of those that had to wait, each with the top of its connection
    files: list[int]  # any of these may be all that is left of a deleted file
    in_the_mount: list[int]  # closing one may wait for the mount to be served
    stuck_threads: Collection[int]


def classify_descriptors(
    device: int, descriptors: Mapping[str, int], others: Mapping[int, str], stuck_threads: Collection[int]
) -> InheritedMount:
    """`others` is what each further descriptor of the last daemon leads to."""
    found = InheritedMount(device, descriptors, {}, [], [], stuck_threads)
    devices = {device, *(annex.device for annex in extra_mounts.inherited(descriptors))}
    for fd, target in others.items():
        if top := unanswered.top_of_copy(target):
            found.requests[fd] = top
            continue
        os.set_inheritable(fd, False)
        (found.in_the_mount if libc.device_of(fd) in devices else found.files).append(fd)
    return found


class Takeover:
    def __init__(
        self,
        recorder: Recorder,
        watcher: Watcher,
        doors: Mapping[Accelerator, int],
        inherited: InheritedMount,
    ) -> None:
        """Does all that must be done before a new request is read. `doors` has the buffer of each."""
        self._recorder = recorder
        self._watcher = watcher
        self._doors = doors
        self._in_the_mount = inherited.in_the_mount
        waiting = {door: door.left_waiting(inherited.requests, buffer) for door, buffer in doors.items()}
        in_flight = {name for requests in waiting.values() for name in unanswered.names(requests)}
        self._roll = NodeTable(recorder.tree, inherited.descriptors["roll"])
        self._recalled = self._roll.recall(in_flight, inherited.files, watcher.watch)
        self._answers = [
            each for door in doors for each in door.take_up(waiting[door], inherited.stuck_threads)
        ]
        for fd in inherited.requests:
            os.close(fd)

    def await_answers(self) -> None:
        """To the requests that the last daemon had read."""
        wait(self._answers)

    def finish(self, invalidator: Invalidator, flocks: FlockMirrors) -> None:
        """What has to wait until the mount is served. Call after `await_answers`."""
        with inside_the_mount():
            for fd in self._in_the_mount:
                with contextlib.suppress(OSError):
                    (flocks.adopt if is_flocked(fd) else os.close)(fd)
            # The word that the kernel had let go of one may have died with the last daemon.
            forgotten = [node for node in self._recalled.nameless if not self._is_known(node.id)]
            for (directory, name), found in self._recalled.doubtful.items():
                # Dropping a name that has been made since would fail `getcwd` for whoever stands there.
                now = (directory.children or {}).get(name)
                if now is found or not (now and now.lookups):
                    invalidator.drop_name(directory.id, name)
        invalidator.now(self._watcher.take_stale())
        with self._recorder.lock:
            for node in forgotten:
                if node.lookups == UNCOUNTED:  # Otherwise its number has been handed out again since.
                    self._recorder.tree.forget(node, 0)
            self._roll.renew()  # Not before: its old stamps would tell the next daemon what is stale.
        self._recalled.doubtful.clear()
        self._recalled.nameless.clear()

    def _is_known(self, node_id: int) -> bool:
        return any(door.knows(node_id) for door in self._doors)
