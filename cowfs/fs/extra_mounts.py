"""Extra mounts: roots outside the workspace that have a FUSE connection of their own.

Only root can bind-mount a directory for every process, so a daemon without privileges mounts over each such
root instead. All connections serve one tree, under one lock and with the same node ids, except that each
knows its own top directory as node 1.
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
    """One extra mount, and the descriptors that serve it."""

    path: str
    device: int
    connection: int
    request: int  # the memfd that its requests are read into


def inherited(descriptors: Mapping[str, int]) -> Iterator[ExtraMount]:
    """The previous daemon's extra mounts. This decodes what `ExtraMounts.handover_descriptors` returns."""
    for key, connection in descriptors.items():
        if key.startswith("connection "):
            _, device, path = key.split(" ", 2)
            yield ExtraMount(path, int(device), connection, descriptors[f"request {device}"])


def is_mounted(extra: ExtraMount) -> bool:
    return any((each.type, each.device_number) == (EXTRA_MOUNT_TYPE, extra.device) for each in mounts.table())


class ExtraMounts:
    """The extra mounts of a workspace, each with the accelerator that serves it."""

    def __init__(self, recorder: Recorder, fs: Passthrough, noop_filesystem: NoopFilesystem) -> None:
        self._recorder = recorder
        self._fs = fs
        self._noop_filesystem = noop_filesystem
        # This dict is replaced and never modified, so that any thread may iterate over it without the lock.
        self.servers: dict[ExtraMount, Accelerator] = {}

    def open(self, path: str, options: Iterable[str]) -> ExtraMount:
        """Mounts over a root. Any access to it blocks until `serving_job` runs."""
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
        extra = ExtraMount(path, device, connection, request)
        self.attach(extra).answer_init()
        return extra

    def attach(self, extra: ExtraMount) -> Accelerator:
        recorder = self._recorder
        buffer = unanswered.shared_buffer(extra.request, REQUEST_BYTES)
        with recorder.lock:
            top = recorder.roots.note_extra_mount(extra.path)
            server = Accelerator(recorder, self._fs, self._noop_filesystem, extra.connection, buffer, top.id)
            self.servers = {**self.servers, extra: server}
        return server

    def serving_job(self, extra: ExtraMount) -> Callable[[], None]:
        """A function for a thread to run, which serves the mount until it is unmounted."""

        def serve_extra_mount() -> None:
            self.servers[extra].serve()
            with self._recorder.lock:
                self._recorder.roots.extra_mounts.discard(extra.path)
                self.servers = {each: server for each, server in self.servers.items() if each != extra}

        return serve_extra_mount

    def handover_descriptors(self) -> dict[str, int]:
        """The descriptors that the next daemon needs. Other versions read the keys, so keep them."""
        return {
            key: fd
            for each in self.servers
            for key, fd in (
                (f"connection {each.device} {each.path}", each.connection),
                (f"request {each.device}", each.request),
            )
        }

    def barrier(self) -> None:
        for extra, server in self.servers.items():
            server.drain(extra.path, extra.device)
