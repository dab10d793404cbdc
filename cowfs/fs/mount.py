"""A mounted workspace: the front door that serves it, and the threads that keep its cache true."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote

import pyfuse3
import trio

from cowfs.capture.kernel import Kernel, Touched
from cowfs.capture.recorder import Recorder
from cowfs.errors import CowfsError
from cowfs.fs import extra_mounts
from cowfs.fs.accelerator import REQUEST_BYTES, Accelerator, Unsupported
from cowfs.fs.cache.invalidate import Invalidator
from cowfs.fs.cache.noop_filesystem import NoopFilesystem
from cowfs.fs.cache.replay import Replayer
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.flocks import FlockMirrors
from cowfs.fs.handover import unanswered
from cowfs.fs.handover.node_table import NodeTable
from cowfs.fs.handover.takeover import InheritedMount, Takeover
from cowfs.fs.inner_mounts import NestedMounts, note_gaps
from cowfs.fs.outward_links import OutwardLinks
from cowfs.fs.passthrough import Passthrough
from cowfs.fs.pyfuse_server import PyfuseServer
from cowfs.linux import libc, served_user
from cowfs.linux.isolated import IsolatedThreads
from cowfs.linux.threads import inside_the_mount
from cowfs.linux.unmount import unmount
from cowfs.locate import find_mount, mounts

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


class MountedFilesystem(Kernel):
    is_mounted = True

    def __init__(self, recorder: Recorder, socket: str, inherited: InheritedMount | None = None) -> None:
        self._recorder = recorder
        self.socket = socket
        self._invalidator = Invalidator()
        self.watcher = Watcher(recorder, self._invalidator)
        self._noop_filesystem = NoopFilesystem(recorder, self.watcher)
        self._replayer = Replayer(recorder, self._invalidator, self._noop_filesystem)
        self.watcher.on_news = self._replayer.tell_later
        self._barriers = threading.Lock()
        self._inside = IsolatedThreads(1).call  # with `_barriers` held
        self._nested = NestedMounts(recorder)
        self.flocks = FlockMirrors(recorder)
        self._why_slow = ""
        self.why_no_handover = ""  # why no other daemon could take over from this accelerator
        self._bequest: dict[str, int] = {}
        self._takeover: Takeover | None = None
        self._real_path = self._read_real_path()
        self._outward = OutwardLinks(recorder, self.serves)
        fs = Passthrough(recorder, self.watcher)
        fs.on_readlink = self._outward.note
        self._annexes = extra_mounts.ExtraMounts(recorder, fs, self._noop_filesystem)
        self.on_extra_mount: Callable[[Callable[[], None]], None] = lambda serve: None
        self._door = self._take_over(fs, inherited) if inherited else self._open_a_door(fs)
        self.is_accelerated = isinstance(self._door, Accelerator)
        self._invalidator.notify_node = self._drop_node
        self._invalidator.notify_name = self._drop_name
        self._connection = inherited.descriptors["connection"] if inherited else _device_descriptor()
        self._note_connections()

    def _note_connections(self) -> None:
        annexed = [annex.connection for annex in self._annexes.doors]
        self._invalidator.use_connections([self._connection, *annexed])

    def _drop_node(self, node_id: int) -> None:
        for door in (self._door, *self._annexes.doors.values()):
            door.invalidate_node(node_id)

    def _drop_name(self, directory: int, name: bytes) -> None:
        for door in (self._door, *self._annexes.doors.values()):
            door.invalidate_name(directory, name)

    def serves(self, device: int) -> bool:
        return device == self.device or any(annex.device == device for annex in self._annexes.doors)

    def add_extra_mount(self, path: str) -> None:
        """pyfuse3 serves one connection in a process, so this takes the accelerator."""
        if self.is_accelerated:
            annex = self._annexes.open(path, self._options())
            self._note_connections()
            self.on_extra_mount(self._annexes.server(annex))

    def inherited_extra_mounts(self) -> list[Callable[[], None]]:
        """Each serves one until it is unmounted."""
        return list(map(self._annexes.server, self._annexes.doors))

    def _open_a_door(self, fs: Passthrough) -> Accelerator | PyfuseServer:
        plain = PyfuseServer(self._recorder, fs, self._noop_filesystem)
        self._mount(plain)
        if self._recorder.settings.accelerator:
            try:
                connection = _device_descriptor()
                door = Accelerator(
                    self._recorder, fs, self._noop_filesystem, connection, self._prepare_bequest(connection)
                )
                door.shake_hands()
                return door
            except Unsupported as reason:
                self._why_slow = f"running on stock pyfuse3, without the accelerator: {reason}"
                self._bequest, self._recorder.tree.on_name = {}, lambda node, directory, name: None
                pyfuse3.close()
                self._mount(plain)
        return plain

    def _prepare_bequest(self, connection: int) -> "bytearray | mmap.mmap":
        """Returns the buffer for requests."""
        try:
            request = libc.memfd_create(b"cowfs-buffer")
            buffer = unanswered.shared_buffer(request, REQUEST_BYTES)
            roll = NodeTable(self._recorder.tree)
        except OSError as error:  # `ulimit -f` bounds files in memory too.
            self.why_no_handover = f"there is no room to note its open files in ({error.strerror})"
            return bytearray(REQUEST_BYTES)
        roll.keep_up()
        self._bequest = {"connection": connection, "request": request, "roll": roll.fd}
        return buffer

    def handover_descriptors(self) -> dict[str, int]:
        """What another daemon needs to take over. pyfuse3 serves no connection but its own."""
        return self._bequest and self._bequest | self._annexes.handover_descriptors()

    def _take_over(self, fs: Passthrough, inherited: InheritedMount) -> Accelerator:
        self.device = inherited.device
        connection = inherited.descriptors["connection"]
        buffer = unanswered.shared_buffer(inherited.descriptors["request"], REQUEST_BYTES)
        try:
            door = Accelerator(self._recorder, fs, self._noop_filesystem, connection, buffer)
        except Unsupported as reason:
            raise CowfsError("mount_failed", f"the accelerator cannot run: {reason}") from None
        doors = {door: inherited.descriptors["request"]}
        for annex in filter(extra_mounts.is_mounted, extra_mounts.inherited(inherited.descriptors)):
            doors[self._annexes.attach(annex)] = annex.request
        self._takeover = Takeover(self._recorder, self.watcher, doors, inherited)
        return door

    def finish_takeover(self, on_answered: Callable[[], None]) -> None:
        """Finishes a takeover. `on_answered` is called once no request of the last daemon's is left."""
        if self._takeover:
            self._takeover.await_answers()
        on_answered()
        if self._takeover:
            with self._barriers:
                self._takeover.finish(self._invalidator, self.flocks)
                self._outward.note_all_known()

    def jobs(self) -> list[Callable[[], None]]:
        """Each waits for work, does it, and is then to be called again."""
        return [self.watcher.run_once, self._replayer.run_once]

    def _read_real_path(self) -> str:
        return os.readlink(f"/proc/self/fd/{self._recorder.tree.root.fd}")

    def _mount_point(self) -> str | None:
        points = [each.workspace for each in mounts() if each.device == self.device]
        return self._recorder.path if self._recorder.path in points else next(iter(points), None)

    def follow_rename(self) -> bool:
        """A mount moves along with any directory above it. Returns whether this one has."""
        if (real_path := self._read_real_path()) == self._real_path:
            return False
        self._real_path, self._recorder.path = real_path, self._mount_point() or self._recorder.path
        self._recorder.sessions.workspace = self._recorder.path
        return True

    def _options(self) -> set[str]:
        # The source names the socket, so that any process can find the daemon from the mount table alone.
        # No auto_unmount: a dead mount must fail closed, not let writes through unrecorded.
        options = {"default_permissions", f"fsname={quote(os.fsencode(self.socket or ''))}"}
        if self._recorder.settings.allow_other:
            options.add("allow_other")
        return options

    def _mount(self, operations: PyfuseServer) -> None:
        path, options = self._recorder.path, {*self._options(), "subtype=cowfs"}
        # Root mounts on the directory that was checked, as its user could make the path a symlink.
        target = f"/proc/self/fd/{self._recorder.tree.root.fd}" if served_user.user() else path
        with open(libc.memfd_create(b"stderr"), "rb") as said:
            try:
                with _stderr_into(said.fileno()):
                    pyfuse3.init(operations, target, options)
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
        if isinstance(self._door, PyfuseServer):
            await self._door.serve()
        else:
            await trio.to_thread.run_sync(self._door.serve, abandon_on_cancel=True)

    def barrier(self) -> None:
        if not self._recorder.is_closed:
            with self._barriers, inside_the_mount():
                if self.is_accelerated:
                    self._inside(self._door.barrier)
                else:
                    self._invalidator.notifiers.call(self._door.barrier)
                if self._annexes.doors:
                    self._inside(self._annexes.barrier)
                self._nested.note_writes(self.device)
                self._note_writes_through_symlinks()

    def _note_writes_through_symlinks(self) -> None:
        if released := self._outward.release():
            self._invalidator.drop({node.id: set() for node in released})
        elif (links := self._outward.followed()) and (gaps := self._inside(self._outward.gaps, links)):
            note_gaps(self._recorder, gaps)

    def catch_up(self) -> None:
        self.watcher.catch_up()

    def refresh(self, touched: Sequence[Touched]) -> None:
        if not touched:
            return
        named = [each for each in touched if each.event != "modified"]
        nodes = {each.node for each in touched} | {each.directory for each in named}
        self._invalidator.now(self.watcher.take_stale(nodes, [(each.directory, each.name) for each in named]))
        self._replayer.tell([each for each in touched if each.directory.lookups])

    def warnings(self) -> list[str]:
        gaps = self.watcher.why_gaps
        return self._nested.warnings(self.device) + [
            text
            for text in (self._why_slow, gaps and f"caching is short, and so reads are slower: {gaps}")
            if text
        ]

    def requests(self) -> dict[str, int]:
        return self._door.requests() if isinstance(self._door, Accelerator) else {}

    def detach(self, force: bool) -> bool:
        """Returns False, having done nothing, if a process still uses the mount."""
        point = self._mount_point()
        on_top = find_mount(point) if point else None
        if on_top is None or on_top.device != self.device:
            return True
        with self._barriers, self._replayer.in_the_mount, inside_the_mount():
            locked = self.flocks.release_all()
            if not (is_unmounted := unmount(on_top.workspace, lazily=force)):
                self.flocks.mirror(locked)
            return is_unmounted

    def stop_calling_in(self) -> None:
        """Lets our own threads out of the kernel for good. One that waited there on a request that nobody is
        left to answer would keep the process alive, and every client hanging."""
        self._invalidator.close(_STAND_DOWN_SECONDS)
        for lock in (self._barriers, self._replayer.in_the_mount):
            lock.acquire(timeout=_STAND_DOWN_SECONDS)
