"""A mounted workspace: the front door that serves it, and the threads that keep its cache true."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import pyfuse3
import trio

from cowfs.capture.kernel import Kernel, Touched
from cowfs.capture.recorder import Recorder
from cowfs.errors import CowfsError
from cowfs.fs.accelerator import Accelerator, Unsupported
from cowfs.fs.invalidate import Invalidator
from cowfs.fs.nudge import Nudger
from cowfs.fs.passthrough import Passthrough
from cowfs.fs.pyfuse_door import PyfuseDoor
from cowfs.fs.watch import Watcher
from cowfs.linux import libc
from cowfs.linux.unmount import unmount
from cowfs.locate import find_mount

_FUSE_DEVICE = os.makedev(10, 229)
_STAND_DOWN_SECONDS = 5


def _device_descriptor() -> int:
    """pyfuse3 does not give out the descriptor that it mounted with."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.fstat(int(name)).st_rdev == _FUSE_DEVICE:
                return int(name)
    raise Unsupported("the FUSE descriptor was not found")


@contextlib.contextmanager
def _stderr_into(file: int) -> Iterator[None]:
    original = os.dup(2)
    os.dup2(file, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


class Mount(Kernel):
    is_mounted = True

    def __init__(self, recorder: Recorder, socket: str) -> None:
        self._recorder = recorder
        self.socket = socket
        self._invalidator = Invalidator()
        self.watcher = Watcher(recorder, self._invalidator)
        self.nudger = Nudger(recorder, self._invalidator)
        self._barriers = threading.Lock()
        self._why_slow = ""
        fs = Passthrough(recorder, self.watcher, self.nudger)
        plain = PyfuseDoor(recorder, fs)
        self._door: Accelerator | PyfuseDoor = plain
        self._mount(plain)
        if recorder.settings.accelerator:
            try:
                self._door = Accelerator(recorder, fs, _device_descriptor())
                self.is_accelerated = True
            except Unsupported as reason:
                self._why_slow = f"running on stock pyfuse3, without the accelerator: {reason}"
                pyfuse3.close()
                self._mount(plain)
        self._invalidator.drop_node = self._door.invalidate_node
        self._invalidator.drop_name = self._door.invalidate_name

    def _mount(self, operations: PyfuseDoor) -> None:
        path = self._recorder.path
        # The source names the socket, so that any process can find the daemon from the mount table alone.
        # No auto_unmount: a dead mount must fail closed, not let writes through unrecorded.
        options = {"default_permissions", "subtype=cowfs", f"fsname={quote(os.fsencode(self.socket or ''))}"}
        if self._recorder.settings.allow_other:
            options.add("allow_other")
        with open(libc.memfd_create(b"stderr"), "rb") as said:
            try:
                with _stderr_into(said.fileno()):
                    pyfuse3.init(operations, path, options)
            except RuntimeError:
                said.seek(0)
                cause = " ".join(os.fsdecode(said.read()).split()) or "libfuse gave no reason"
                raise CowfsError(
                    "mount_failed",
                    f"cannot mount over {path}: {cause}",
                    "`cowfs doctor` says what this machine lacks",
                ) from None
        mount = find_mount(path)
        assert mount is not None
        self.device = mount.device

    async def serve(self) -> None:
        """Returns when the kernel ends the connection."""
        if isinstance(self._door, PyfuseDoor):
            await self._door.serve()
        else:
            await trio.to_thread.run_sync(self._door.serve, abandon_on_cancel=True)

    def barrier(self) -> None:
        if not self._recorder.is_closed:
            with self._barriers:
                self._door.barrier()

    def refresh(self, touched: Sequence[Touched]) -> None:
        if not touched:
            return
        named = [each for each in touched if each.event != "modified"]
        nodes = {each.node for each in touched} | {each.directory for each in named}
        self._invalidator.now(self.watcher.take_stale(nodes, [(each.directory, each.name) for each in named]))
        self.nudger.tell([each for each in touched if each.directory.lookups])

    def warnings(self) -> list[str]:
        gaps = self.watcher.why_gaps
        return [
            text
            for text in (self._why_slow, gaps and f"caching is short, and so reads are slower: {gaps}")
            if text
        ]

    def requests(self) -> dict[str, int]:
        return self._door.requests() if isinstance(self._door, Accelerator) else {}

    def detach(self, force: bool) -> bool:
        """Returns False, having done nothing, if a process still uses the mount."""
        mount = find_mount(self._recorder.path)
        if mount is None or mount.device != self.device:
            return True
        with self._barriers, self.nudger.in_the_mount:
            return unmount(self._recorder.path, lazily=force)

    def stand_down(self) -> None:
        """Lets our own threads out of the kernel for good. One that waited there on a request that nobody is
        left to answer would keep the process alive, and every client hanging."""
        self._invalidator.close(_STAND_DOWN_SECONDS)
        for lock in (self._barriers, self.nudger.in_the_mount):
            lock.acquire(timeout=_STAND_DOWN_SECONDS)
