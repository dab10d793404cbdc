"""The fast FUSE server: one thread answers the kernel directly, on the descriptor that pyfuse3 mounted.

It refuses `open`, `opendir` and `flush` with ENOSYS. The kernel then never sends them again, and serves
cached files and listings with no request at all. Unlike pyfuse3, it also sees who writes, and can answer
fallocate and lseek. The commonest requests are answered in C, in shortcuts/, and the rest in handlers.py.
"""

import contextlib
import errno
import functools
import mmap
import os
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from cowfs.capture.deferred import Deferred
from cowfs.capture.recorder import Recorder
from cowfs.fs import protocol as wire
from cowfs.fs import shortcuts
from cowfs.fs.cache.noop_filesystem import NoopFilesystem
from cowfs.fs.handlers import Answer, Body, Handler, Handlers, entry
from cowfs.fs.handover import unanswered
from cowfs.fs.passthrough import Caller, Passthrough, errno_of
from cowfs.fs.protocol import IN_HEADER, OUT_HEADER, Feature, Opcode
from cowfs.linux import libc
from cowfs.tree.nodes import ROOT_ID

_MAX_WRITE = 1 << 20
REQUEST_BYTES = _MAX_WRITE + 4096
_MAX_BACKGROUND = 64
_NEEDED = Feature.NO_OPEN_SUPPORT | Feature.NO_OPENDIR_SUPPORT | Feature.DO_READDIRPLUS
_WANTED = sum(Feature)
_MOST_WAITING = 512
_BARRIER_SECONDS = 5


class Unsupported(Exception):
    """The accelerator cannot run on this kernel or installation. The message says why."""


class Accelerator:
    """Serves one FUSE connection."""

    def __init__(
        self,
        recorder: Recorder,
        fs: Passthrough,
        noop_filesystem: NoopFilesystem,
        device: int,
        request: "bytearray | mmap.mmap",
        top: int = ROOT_ID,
    ) -> None:
        """`device` is the connection's descriptor of /dev/fuse.

        Requests are read into `request`, which holds `REQUEST_BYTES`. `top` is the id of the node at the root
        of this mount, which the kernel knows as node 1.
        """
        self.top = top
        self._recorder = recorder
        self._fs = fs
        self._device = device
        self._waiters = ThreadPoolExecutor(_MOST_WAITING)
        self._waiting_writebacks: set[int] = set()
        self._request = request
        try:
            self.shortcuts = shortcuts.for_connection(
                recorder, fs, device, top, request, noop_filesystem.shared_thread
            )
        except ImportError as error:
            raise Unsupported(f"its C extension is not built ({error}); reinstall cowfs") from None
        self._handlers = Handlers(fs)
        self._noop_filesystem = noop_filesystem

    def answer_init(self) -> None:
        """Answers FUSE_INIT, the first request on a connection, which agrees on features and limits."""
        request = os.read(self._device, REQUEST_BYTES)
        opcode, unique, *_ = IN_HEADER.unpack_from(request)
        major, _, readahead, offered = wire.INIT_IN.unpack_from(request, IN_HEADER.size)
        if opcode != Opcode.INIT or major != wire.MAJOR or offered & _NEEDED != _NEEDED:
            raise Unsupported("it needs Linux 5.1 or later")
        pages = _MAX_WRITE // os.sysconf("SC_PAGE_SIZE")
        limits = (_MAX_BACKGROUND, _MAX_BACKGROUND, _MAX_WRITE, 1, pages)
        self._reply(unique, wire.INIT_OUT.pack(wire.MAJOR, wire.MINOR, readahead, offered & _WANTED, *limits))

    def requests(self) -> dict[str, int]:
        """How many requests of each kind have been read."""
        names = {opcode.value: opcode.name.lower() for opcode in Opcode}
        return {
            names.get(opcode, f"opcode {opcode}"): count
            for opcode, count in enumerate(self.shortcuts.counts())
            if count
        }

    def serve(self) -> None:
        """Returns when the kernel ends the connection."""
        buffer, lock = self._request, self._recorder.lock
        view, next_declined = memoryview(buffer), self.shortcuts.next_declined
        noop_filesystem, noop_handlers = self._noop_filesystem, Handlers(self._noop_filesystem).by_opcode
        handlers, unpack = self._handlers.by_opcode, IN_HEADER.unpack_from
        reply = None
        while True:
            try:
                length = next_declined(reply)
            except OSError:
                return
            reply = None
            opcode, unique, node_id, uid, gid, thread = unpack(buffer)
            handler = (noop_handlers if thread == noop_filesystem.thread else handlers).get(opcode)
            if handler is None:
                self._fail(unique, errno.ENOSYS)
                continue
            try:
                with lock:
                    answer = handler((uid, gid, thread), node_id, view[40:length])
            except Deferred as deferred:
                self._defer(unanswered.parse(view[:length]), deferred.work, handler)
            except Exception as error:
                self._fail(unique, errno_of(error))
            else:
                if isinstance(answer, bytes):
                    reply = answer
                elif answer:
                    self._defer(unanswered.parse(view[:length]), answer, lambda *_: b"")

    def _defer(
        self, request: unanswered.UnansweredRequest, work: Callable[[], object], handler: Handler
    ) -> Future[None]:
        """Hands a request that must wait to another thread, which does `work` and then calls `handler`."""
        if request.opcode == Opcode.WRITE and not request.caller[2]:
            self._waiting_writebacks.add(request.unique)
        copy = unanswered.copy(request.message, self.top)
        return self._waiters.submit(self._retry, request, copy, work, handler)

    def _retry(
        self,
        request: unanswered.UnansweredRequest,
        copy: int | None,
        work: Callable[[], object],
        handler: Handler,
    ) -> None:
        try:
            while True:
                work()
                try:
                    with self._recorder.lock:
                        answer = handler(request.caller, request.node_id, request.body)
                except Deferred as deferred:
                    work = deferred.work
                    continue
                if not callable(answer):
                    break
                work, handler = answer, lambda *_: b""
            self._reply(request.unique, answer or b"")
        except Exception as error:
            self._fail(request.unique, errno_of(error))
        finally:
            self._waiting_writebacks.discard(request.unique)
            if copy is not None:
                os.close(copy)

    def find_unanswered(self, copies: Mapping[int, int], buffer: int) -> list[unanswered.UnansweredRequest]:
        """The requests that the previous daemon read from this connection and did not answer.

        `copies` maps the descriptor of each deferred request's copy to the `top` of its connection. `buffer`
        is the descriptor of the request buffer, which holds the last request read.
        """
        ours = [fd for fd, top in copies.items() if top == self.top]
        return unanswered.find(self._device, [*ours, buffer], self.top)

    def answer_unanswered(
        self, requests: list[unanswered.UnansweredRequest], stuck_threads: Collection[int]
    ) -> list[Future[None]]:
        """Answers the previous daemon's requests without applying any twice. Call before `serve`."""
        request_outcomes = unanswered.RequestOutcomes(self._fs, self._recorder.tree)

        def once(request: unanswered.UnansweredRequest, caller: Caller, node_id: int, body: Body) -> Answer:
            if caller[2] in stuck_threads:
                # The previous daemon sent this request itself. It may be a replay for file watchers, which
                # must not be applied to the real files.
                raise OSError(errno.EINTR, "")
            if isinstance(outcome := request_outcomes.outcome(request), tuple):
                return entry(*outcome, self._fs.hand_out(*outcome))
            handler = self._handlers.by_opcode.get(request.opcode)
            if handler is None:
                self._fail(request.unique, errno.ENOTTY if request.opcode == Opcode.IOCTL else errno.ENOSYS)
                return None
            return handler(caller, node_id, body) if outcome is None else outcome

        return [self._defer(each, lambda: None, functools.partial(once, each)) for each in requests]

    def knows(self, node_id: int) -> bool:
        """Whether the kernel has the inode cached. Asking drops its cached attributes, but not its pages."""
        data = wire.INVAL_INODE.pack(self._kernels_id(node_id), -1, 0)
        try:
            os.write(
                self._device, OUT_HEADER.pack(OUT_HEADER.size + len(data), wire.NOTIFY_INVAL_INODE, 0) + data
            )
        except FileNotFoundError:
            return False
        return True

    def _send(self, code: int, unique: int, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._device, OUT_HEADER.pack(OUT_HEADER.size + len(data), code, unique) + data)

    def _reply(self, unique: int, data: bytes) -> None:
        self._send(0, unique, data)

    def _fail(self, unique: int, code: int) -> None:
        self._send(-code, unique, b"")

    def invalidate_node(self, node_id: int) -> None:
        self._send(wire.NOTIFY_INVAL_INODE, 0, wire.INVAL_INODE.pack(self._kernels_id(node_id), 0, 0))

    def invalidate_name(self, directory: int, name: bytes) -> None:
        head = wire.INVAL_ENTRY.pack(self._kernels_id(directory), len(name))
        self._send(wire.NOTIFY_INVAL_ENTRY, 0, head + name + b"\0")

    def _kernels_id(self, node_id: int) -> int:
        """The id by which this connection's kernel side knows a node.

        `top` and 1 are swapped. An extra mount thus hears of the workspace's root under an id that it has not
        cached, and ignores the notification.
        """
        return ROOT_ID if node_id == self.top else self.top if node_id == ROOT_ID else node_id

    def barrier(self) -> None:
        self.drain(self._recorder.path, self._recorder.kernel.device)

    def drain(self, mount_point: str, device: int) -> None:
        """Returns once the kernel has written back the mount's dirty pages, or after a timeout.

        On FUSE, syncfs queues every dirty page without waiting. Requests are read in order, so a statfs sent
        afterwards is answered after those writes. If no write-back arrives during a statfs, none is left.
        """
        with contextlib.suppress(OSError):
            root = os.open(mount_point, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if os.fstat(root).st_dev == device:
                    self._drain(root)
            finally:
                os.close(root)

    def _drain(self, root: int) -> None:
        deadline = time.monotonic() + _BARRIER_SECONDS
        seen = self._handlers.writebacks
        with contextlib.suppress(OSError):  # syncfs also reports write-back that failed long ago.
            libc.syncfs(root)
        while time.monotonic() < deadline:
            os.fstatvfs(root)
            if self._waiting_writebacks:
                time.sleep(0.001)
            elif seen == self._handlers.writebacks:
                return
            seen = self._handlers.writebacks - bool(self._waiting_writebacks)
