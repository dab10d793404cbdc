"""Mounts a workspace, and connects its FUSE server to the watcher, the cache and the handover."""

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
from cowfs.fs.cache.warming import CacheWarmer
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.flocks import FlockMirrors
from cowfs.fs.handover import unanswered
from cowfs.fs.handover.node_table import NodeTable
from cowfs.fs.handover.takeover import NODE_TABLE, InheritedMount, Takeover
from cowfs.fs.nested_mounts import NestedMounts, note_gaps
from cowfs.fs.outward_links import OutwardLinks
from cowfs.fs.passthrough import Passthrough
from cowfs.fs.pyfuse_server import PyfuseServer
from cowfs.linux import libc, served_user
from cowfs.linux.isolated import IsolatedThreads
from cowfs.linux.threads import inside_the_mount
from cowfs.linux.unmount import unmount
from cowfs.locate import find_mount, mounts

_FUSE_DEVICE = os.makedev(10, 229)
_STOP_SECONDS = 5


def _device_descriptor() -> int:
    """Finds the descriptor of /dev/fuse that pyfuse3 mounted with, which pyfuse3 does not expose."""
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
    """A mounted workspace. It makes a new mount, or takes over `inherited` from the previous daemon."""

    is_mounted = True

    def __init__(self, recorder: Recorder, socket: str, inherited: InheritedMount | None = None) -> None:
        self._recorder = recorder
        self.socket = socket
        self._invalidator = Invalidator()
        self.watcher = Watcher(recorder, self._invalidator)
        self._noop_filesystem = NoopFilesystem(recorder, self.watcher)
        self._replayer = Replayer(recorder, self._invalidator, self._noop_filesystem)
        self.watcher.on_outside_changes = self._replayer.replay_later
        self._barriers = threading.Lock()
        self._call_isolated = IsolatedThreads(1).call  # Call it only with `_barriers` held.
        self._nested = NestedMounts(recorder)
        self.flocks = FlockMirrors(recorder)
        self._why_slow = ""
        self.why_no_handover = ""  # why no other daemon could take over from this accelerator
        self._handover_descriptors: dict[str, int] = {}
        self._takeover: Takeover | None = None
        self._real_path = self._read_real_path()
        self._outward = OutwardLinks(recorder, self.serves)
        fs = Passthrough(recorder, self.watcher)
        fs.on_readlink = self._outward.note
        self._extra_mounts = extra_mounts.ExtraMounts(recorder, fs, self._noop_filesystem)
        self.on_extra_mount: Callable[[Callable[[], None]], None] = lambda serve: None
        self._server = self._take_over(fs, inherited) if inherited else self._start_server(fs)
        self.is_accelerated = isinstance(self._server, Accelerator)
        self._invalidator.notify_node = self._invalidate_node
        self._invalidator.notify_name = self._invalidate_name
        self._connection = inherited.descriptors["connection"] if inherited else _device_descriptor()
        self._note_connections()
        self._warmer = CacheWarmer(
            recorder, self.watcher, self._connection, lambda: sum(self.requests().values())
        )
        # The pyfuse3 server is asked about every open, so it would gain little.
        if self.is_accelerated and recorder.settings.warm_cache:
            recorder.open_turns.listeners.append(self._warmer.on_event)

    def _note_connections(self) -> None:
        extra = [extra.connection for extra in self._extra_mounts.servers]
        self._invalidator.use_connections([self._connection, *extra])

    def _invalidate_node(self, node_id: int) -> None:
        for server in (self._server, *self._extra_mounts.servers.values()):
            server.invalidate_node(node_id)

    def _invalidate_name(self, directory: int, name: bytes) -> None:
        for server in (self._server, *self._extra_mounts.servers.values()):
            server.invalidate_name(directory, name)

    def serves(self, device: int) -> bool:
        return device == self.device or any(extra.device == device for extra in self._extra_mounts.servers)

    def add_extra_mount(self, path: str) -> None:
        """pyfuse3 serves one connection in a process, so this takes the accelerator."""
        if self.is_accelerated:
            extra = self._extra_mounts.open(path, self._options())
            self._note_connections()
            self.on_extra_mount(self._extra_mounts.serving_job(extra))

    def inherited_extra_mounts(self) -> list[Callable[[], None]]:
        """One function for each extra mount, which serves it until it is unmounted."""
        return list(map(self._extra_mounts.serving_job, self._extra_mounts.servers))

    def _start_server(self, fs: Passthrough) -> Accelerator | PyfuseServer:
        """Mounts, and returns the accelerator if it is enabled and can run, or else the pyfuse3 server."""
        plain = PyfuseServer(self._recorder, fs, self._noop_filesystem)
        self._mount(plain)
        if self._recorder.settings.accelerator:
            try:
                connection = _device_descriptor()
                server = Accelerator(
                    self._recorder, fs, self._noop_filesystem, connection, self._prepare_handover(connection)
                )
                server.answer_init()
                return server
            except Unsupported as reason:
                self._why_slow = f"running on plain pyfuse3, without the accelerator: {reason}"
                self._handover_descriptors, self._recorder.tree.on_name = (
                    {},
                    lambda node, directory, name: None,
                )
                pyfuse3.close()
                self._mount(plain)
        return plain

    def _prepare_handover(self, connection: int) -> "bytearray | mmap.mmap":
        """Puts the request buffer and the node table in memfds that outlive us. Returns the buffer."""
        try:
            request = libc.memfd_create(b"cowfs-buffer")
            buffer = unanswered.shared_buffer(request, REQUEST_BYTES)
            node_table = NodeTable(self._recorder.tree)
        except OSError as error:  # `ulimit -f` limits the size of a memfd too.
            self.why_no_handover = f"there was no memory for its table of open files ({error.strerror})"
            return bytearray(REQUEST_BYTES)
        node_table.follow_tree()
        # Daemons of other versions read these keys, so they keep their spelling.
        self._handover_descriptors = {"connection": connection, "request": request, NODE_TABLE: node_table.fd}
        return buffer

    def handover_descriptors(self) -> dict[str, int]:
        """The descriptors that the next daemon needs to take over.

        Empty under the pyfuse3 server, which cannot serve a connection that another process began.
        """
        return (
            self._handover_descriptors
            and self._handover_descriptors | self._extra_mounts.handover_descriptors()
        )

    def _take_over(self, fs: Passthrough, inherited: InheritedMount) -> Accelerator:
        self.device = inherited.device
        connection = inherited.descriptors["connection"]
        buffer = unanswered.shared_buffer(inherited.descriptors["request"], REQUEST_BYTES)
        try:
            server = Accelerator(self._recorder, fs, self._noop_filesystem, connection, buffer)
        except Unsupported as reason:
            raise CowfsError("mount_failed", f"the accelerator cannot run: {reason}") from None
        servers = {server: inherited.descriptors["request"]}
        for extra in filter(extra_mounts.is_mounted, extra_mounts.inherited(inherited.descriptors)):
            servers[self._extra_mounts.attach(extra)] = extra.request
        self._takeover = Takeover(self._recorder, self.watcher, servers, inherited)
        return server

    def finish_takeover(self, on_answered: Callable[[], None]) -> None:
        """Calls `on_answered` once the previous daemon's requests are answered, then tidies up."""
        if self._takeover:
            self._takeover.await_answers()
        on_answered()
        if self._takeover:
            with self._barriers:
                self._takeover.finish(self._invalidator, self.flocks)
                self._outward.note_all_known()

    def jobs(self) -> list[Callable[[], None]]:
        """Background jobs for the daemon to call in a loop. Each call waits for work and does it."""
        return [self.watcher.run_once, self._replayer.run_once, self._warmer.warm_once]

    def _read_real_path(self) -> str:
        return os.readlink(f"/proc/self/fd/{self._recorder.tree.root.fd}")

    def _mount_point(self) -> str | None:
        points = [each.workspace for each in mounts() if each.device == self.device]
        return self._recorder.path if self._recorder.path in points else next(iter(points), None)

    def follow_rename(self) -> bool:
        """Updates the workspace's path if a directory above it was renamed. Returns whether one was."""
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
        # A root daemon mounts on the descriptor that it checked, because the user it serves could replace the
        # path with a symlink.
        target = f"/proc/self/fd/{self._recorder.tree.root.fd}" if served_user.user() else path
        with open(libc.memfd_create(b"stderr"), "rb") as stderr:
            try:
                with _stderr_into(stderr.fileno()):
                    pyfuse3.init(operations, target, options)
            except RuntimeError:
                stderr.seek(0)
                cause = " ".join(os.fsdecode(stderr.read()).split()) or "libfuse gave no reason"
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
        if isinstance(self._server, PyfuseServer):
            await self._server.serve()
        else:
            await trio.to_thread.run_sync(self._server.serve, abandon_on_cancel=True)

    def barrier(self) -> None:
        if not self._recorder.is_closed:
            with self._barriers, inside_the_mount():
                if self.is_accelerated:
                    self._call_isolated(self._server.barrier)
                else:
                    self._invalidator.notifiers.call(self._server.barrier)
                if self._extra_mounts.servers:
                    self._call_isolated(self._extra_mounts.barrier)
                self._nested.note_writes(self.device)
                self._note_writes_through_symlinks()

    def _note_writes_through_symlinks(self) -> None:
        if released := self._outward.release():
            self._invalidator.drop({node.id: set() for node in released})
        elif (links := self._outward.followed()) and (gaps := self._call_isolated(self._outward.gaps, links)):
            note_gaps(self._recorder, gaps)

    def catch_up(self) -> None:
        self.watcher.catch_up()

    def refresh(self, touched: Sequence[Touched]) -> None:
        if not touched:
            return
        named = [each for each in touched if each.event != "modified"]
        nodes = {each.node for each in touched} | {each.directory for each in named}
        self._invalidator.now(self.watcher.take_stale(nodes, [(each.directory, each.name) for each in named]))
        self._replayer.replay([each for each in touched if each.directory.lookups])

    def warnings(self) -> list[str]:
        gaps = self.watcher.why_gaps
        return self._nested.warnings(self.device) + [
            text
            for text in (
                self._why_slow,
                gaps and f"reads are slower, because cowfs cannot watch every directory for changes: {gaps}",
            )
            if text
        ]

    def requests(self) -> dict[str, int]:
        return self._server.requests() if isinstance(self._server, Accelerator) else {}

    def detach(self, force: bool) -> bool:
        """Returns False, having done nothing, if a process still uses the mount."""
        point = self._mount_point()
        on_top = find_mount(point) if point else None
        if on_top is None or on_top.device != self.device:
            return True
        with self._barriers, self._replayer.in_the_mount, self._warmer.in_the_mount, inside_the_mount():
            locked = self.flocks.release_all()
            if not (is_unmounted := unmount(on_top.workspace, lazily=force)):
                self.flocks.mirror(locked)
            return is_unmounted

    def stop_calling_in(self) -> None:
        """Waits for the daemon's threads to return from calls into the mount, and lets them make no more.

        Call before exiting. A thread that waited on a request which nobody is left to answer would keep the
        process alive, and every client of the mount would hang.
        """
        self._invalidator.close(_STOP_SECONDS)
        for lock in (self._barriers, self._replayer.in_the_mount, self._warmer.in_the_mount):
            lock.acquire(timeout=_STOP_SECONDS)
