"""Annexes: further roots with a FUSE connection of their own, since only root may bind one for everyone.

All connections serve the one tree under the one lock, with the same node ids. Each calls its own top 1.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from cowfs.capture.recorder import Recorder
from cowfs.fs.accelerator import REQUEST_BYTES, Accelerator
from cowfs.fs.cache.noop_filesystem import NoopFilesystem
from cowfs.fs.handover import unanswered
from cowfs.fs.passthrough import Passthrough
from cowfs.linux import fusermount, libc, mounts
from cowfs.locate import EXTRA_MOUNT_TYPE


class ExtraMount(NamedTuple):
    path: str
    device: int
    connection: int
    request: int  # the file in memory that its requests are read into


def inherited(descriptors: Mapping[str, int]) -> Iterator[ExtraMount]:
    """The reverse of `Annexes.handover_descriptors`."""
    for key, connection in descriptors.items():
        if key.startswith("connection "):
            _, device, path = key.split(" ", 2)
            yield ExtraMount(path, int(device), connection, descriptors[f"request {device}"])


def is_mounted(annex: ExtraMount) -> bool:
    return any((each.type, each.device_number) == (EXTRA_MOUNT_TYPE, annex.device) for each in mounts.table())


class ExtraMounts:
    def __init__(self, recorder: Recorder, fs: Passthrough, noop_filesystem: NoopFilesystem) -> None:
        self._recorder = recorder
        self._fs = fs
        self._noop_filesystem = noop_filesystem
        self.doors: dict[
            ExtraMount, Accelerator
        ] = {}  # replaced, never changed, so that any thread may walk it

    def open(self, path: str, options: Iterable[str]) -> ExtraMount:
        """Mounts over a root. Whoever touches it then waits until it is served."""
        request = libc.memfd_create(b"cowfs-buffer")
        try:
            os.ftruncate(request, REQUEST_BYTES)
            connection = fusermount.mount(
                path, [*options, f"subtype={EXTRA_MOUNT_TYPE.removeprefix('fuse.')}"]
            )
        except OSError:
            os.close(request)
            raise
        device = next(each.device_number for each in reversed(mounts.table()) if each.path == path)
        annex = ExtraMount(path, device, connection, request)
        self.attach(annex).shake_hands()
        return annex

    def attach(self, annex: ExtraMount) -> Accelerator:
        recorder = self._recorder
        buffer = unanswered.shared_buffer(annex.request, REQUEST_BYTES)
        with recorder.lock:
            top = recorder.roots.note_extra_mount(annex.path)
            door = Accelerator(recorder, self._fs, self._noop_filesystem, annex.connection, buffer, top.id)
            self.doors = {**self.doors, annex: door}
        return door

    def server(self, annex: ExtraMount) -> Callable[[], None]:
        """The work of a thread, until somebody unmounts the annex."""

        def serve_annex() -> None:
            self.doors[annex].serve()
            with self._recorder.lock:
                self._recorder.roots.extra_mounts.discard(annex.path)
                self.doors = {each: door for each, door in self.doors.items() if each != annex}

        return serve_annex

    def handover_descriptors(self) -> dict[str, int]:
        return {
            key: fd
            for each in self.doors
            for key, fd in (
                (f"connection {each.device} {each.path}", each.connection),
                (f"request {each.device}", each.request),
            )
        }

    def barrier(self) -> None:
        for annex, door in self.doors.items():
            door.drain(annex.path, annex.device)
