"""The fast front door: one thread answers the kernel directly, on the descriptor that pyfuse3 mounted.

It refuses `open`, `opendir` and `flush` with ENOSYS. The kernel then never sends them again, and serves
cached files and listings with no request at all. Unlike pyfuse3, it also sees who writes, and can answer
fallocate and lseek. The commonest requests are answered in _shortcuts.c, and the rest come here.
"""

import contextlib
import errno
import functools
import mmap
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from stat import S_IFDIR, S_IFLNK

from cowfs.capture.deferred import Deferred
from cowfs.capture.editor import OMIT
from cowfs.capture.recorder import Recorder
from cowfs.fs import protocol as wire
from cowfs.fs import unanswered
from cowfs.fs.passthrough import Caller, Passthrough, errno_of
from cowfs.fs.protocol import ENTRY_OUT, IN_HEADER, IO_IN, OUT_HEADER, Feature, Opcode
from cowfs.linux import libc
from cowfs.tree.nodes import Node

Body = memoryview
Answer = bytes | None | Callable[[], None]  # None for no reply; a function for work that answers with nothing
Handler = Callable[[Caller, int, Body], Answer]

_MAX_WRITE = 1 << 20
REQUEST_BYTES = _MAX_WRITE + 4096
_MAX_BACKGROUND = 64
_NEEDED = Feature.NO_OPEN_SUPPORT | Feature.NO_OPENDIR_SUPPORT | Feature.DO_READDIRPLUS
_WANTED = sum(Feature) - Feature.POSIX_ACL
_SECOND = 10**9
_NOW = (0, libc.UTIME_NOW)
_MOST_WAITING = 512
_BARRIER_SECONDS = 5
_OPCODES = 64


class Unsupported(Exception):
    """This kernel cannot do without opens."""


def _entry(node: Node, info: os.stat_result, seconds: int) -> bytes:
    mode, _, _, nlink, uid, gid, size, atime, mtime, ctime = info
    return ENTRY_OUT.pack(
        node.id, node.generation, seconds, seconds, node.id, size, info.st_blocks, atime, mtime, ctime,
        info.st_atime_ns % _SECOND, info.st_mtime_ns % _SECOND, info.st_ctime_ns % _SECOND,
        mode, nlink, uid, gid, info.st_rdev, info.st_blksize,
    )  # fmt: skip


def _attributes(node: Node, info: os.stat_result, seconds: int) -> bytes:
    return wire.ATTR_HEAD.pack(seconds) + _entry(node, info, 0)[wire.ENTRY_HEAD.size :]


_NO_ENTRY = bytes(ENTRY_OUT.size)


def _names(body: Body, start: int = 0) -> list[bytes]:
    return bytes(body[start:]).split(b"\0")


def _sized(value: bytes, size: int) -> bytes:
    if len(value) > size > 0:
        raise OSError(errno.ERANGE, "")
    return value if size else wire.SIZE.pack(len(value))


class Accelerator:
    def __init__(
        self, recorder: Recorder, fs: Passthrough, device: int, request: "bytearray | mmap.mmap"
    ) -> None:
        """The kernel's requests are read into `request`, which has `REQUEST_BYTES`."""
        self._recorder = recorder
        self._fs = fs
        self._device = device
        self._waiters = ThreadPoolExecutor(_MOST_WAITING)
        self._writebacks = 0  # seen so far
        self._waiting_writebacks: set[int] = set()
        self._request = request
        try:
            self._shortcuts = fs.shortcuts(device, self._request)
        except ImportError as error:
            raise Unsupported(f"its C extension is not built ({error}); reinstall cowfs") from None
        self._handlers: list[Handler | None] = [None] * _OPCODES
        for opcode in Opcode:
            self._handlers[opcode] = getattr(self, f"_{opcode.name.lower()}", None)

    def shake_hands(self) -> None:
        request = os.read(self._device, REQUEST_BYTES)
        opcode, unique, *_ = IN_HEADER.unpack_from(request)
        major, _, readahead, offered = wire.INIT_IN.unpack_from(request, IN_HEADER.size)
        if opcode != Opcode.INIT or major != wire.MAJOR or offered & _NEEDED != _NEEDED:
            raise Unsupported("it needs Linux 5.1 or later")
        wanted = _WANTED | (Feature.POSIX_ACL if self._recorder.settings.allow_other else 0)
        pages = _MAX_WRITE // os.sysconf("SC_PAGE_SIZE")
        limits = (_MAX_BACKGROUND, _MAX_BACKGROUND, _MAX_WRITE, 1, pages)
        self._reply(unique, wire.INIT_OUT.pack(wire.MAJOR, wire.MINOR, readahead, offered & wanted, *limits))

    def requests(self) -> dict[str, int]:
        names = {opcode.value: opcode.name.lower() for opcode in Opcode}
        return {
            names.get(opcode, f"opcode {opcode}"): count
            for opcode, count in enumerate(self._shortcuts.counts())
            if count
        }

    def serve(self) -> None:
        """Returns when the kernel ends the connection."""
        buffer, device, lock = self._request, self._device, self._recorder.lock
        view, next_declined = memoryview(buffer), self._shortcuts.next_declined
        handlers, unpack, pack = self._handlers, IN_HEADER.unpack_from, OUT_HEADER.pack
        while True:
            try:
                length = next_declined()
            except OSError:
                return
            opcode, unique, node_id, uid, gid, thread = unpack(buffer)
            handler = handlers[opcode] if opcode < _OPCODES else None
            if handler is None:
                self._fail(unique, errno.ENOSYS)
                continue
            try:
                with lock:
                    answer = handler((uid, gid, thread), node_id, view[40:length])
            except Deferred as deferred:
                self._put_aside(unanswered.parse(view[:length]), deferred.work, handler)
            except Exception as error:
                self._fail(unique, errno_of(error))
            else:
                if isinstance(answer, bytes):
                    try:
                        os.writev(device, (pack(16 + len(answer), 0, unique), answer))
                    except OSError:
                        continue  # Its client was killed, or the mount is going.
                elif answer:
                    self._put_aside(unanswered.parse(view[:length]), answer, lambda *_: b"")

    def _put_aside(
        self, request: unanswered.Request, work: Callable[[], object], handler: Handler
    ) -> Future[None]:
        """Another thread does the work that the request waits for, and then tries `handler`."""
        if request.opcode == Opcode.WRITE and not request.caller[2]:
            self._waiting_writebacks.add(request.unique)
        return self._waiters.submit(self._retry, request, unanswered.copy(request.message), work, handler)

    def _retry(
        self, request: unanswered.Request, copy: int | None, work: Callable[[], object], handler: Handler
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

    def take_up(
        self, requests: list[unanswered.Request], stuck_threads: Collection[int]
    ) -> list[Future[None]]:
        """Answers what the last daemon had read, applying none of it twice. Call before `serve`."""
        hindsight = unanswered.Hindsight(self._fs, self._recorder.tree)

        def once(request: unanswered.Request, caller: Caller, node_id: int, body: Body) -> Answer:
            if caller[2] in stuck_threads:
                # The last daemon's own, such as a change that it only pretended to make for file watchers.
                raise OSError(errno.EINTR, "")
            if isinstance(outcome := hindsight.outcome(request), tuple):
                return _entry(*outcome, self._fs.hand_out(*outcome))
            handler = self._handlers[request.opcode] if request.opcode < _OPCODES else None
            if handler is None:
                self._fail(request.unique, errno.ENOTTY if request.opcode == Opcode.IOCTL else errno.ENOSYS)
                return None
            return handler(caller, node_id, body) if outcome is None else outcome

        return [self._put_aside(each, lambda: None, functools.partial(once, each)) for each in requests]

    def knows(self, node_id: int) -> bool:
        """Whether the kernel has the inode. It drops the cached attributes, and no page."""
        data = wire.INVAL_INODE.pack(node_id, -1, 0)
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
        self._send(wire.NOTIFY_INVAL_INODE, 0, wire.INVAL_INODE.pack(node_id, 0, 0))

    def invalidate_name(self, directory: int, name: bytes) -> None:
        self._send(wire.NOTIFY_INVAL_ENTRY, 0, wire.INVAL_ENTRY.pack(directory, len(name)) + name + b"\0")

    def barrier(self) -> None:
        """syncfs queues every dirty page without waiting. Requests are read in order, so a statfs sent after
        it is answered after them; one that sees no write-back pass shows that none is left."""
        with contextlib.suppress(OSError):
            root = os.open(self._recorder.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if os.fstat(root).st_dev == self._recorder.kernel.device:
                    self._drain(root)
            finally:
                os.close(root)

    def _drain(self, root: int) -> None:
        deadline = time.monotonic() + _BARRIER_SECONDS
        seen = self._writebacks
        with contextlib.suppress(OSError):  # It also reports write-back that failed long ago.
            libc.syncfs(root)
        while time.monotonic() < deadline:
            os.fstatvfs(root)
            if self._waiting_writebacks:
                time.sleep(0.001)
            elif seen == self._writebacks:
                return
            seen = self._writebacks - bool(self._waiting_writebacks)

    # Each handler is named after its opcode.

    def _lookup(self, caller: Caller, node_id: int, body: Body) -> bytes:
        fs = self._fs
        parent = fs.node(node_id)
        if found := fs.lookup(caller, parent, bytes(body[:-1])):
            return _entry(*found, fs.hand_out(*found))
        return _NO_ENTRY[:16] + wire.NUMBER.pack(fs.miss_lifetime(parent, caller)) + _NO_ENTRY[24:]

    def _forget(self, caller: Caller, node_id: int, body: Body) -> None:
        self._fs.forget(node_id, *wire.NUMBER.unpack_from(body))

    def _batch_forget(self, caller: Caller, node_id: int, body: Body) -> None:
        for forgotten, count in wire.FORGET_ONE.iter_unpack(body[8:]):
            self._fs.forget(forgotten, count)

    def _getattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        node = self._fs.node(node_id)
        return _attributes(node, self._fs.getattr(node), self._fs.lifetime(node))

    def _setattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        valid, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = wire.SETATTR_IN.unpack_from(body)
        if valid & wire.SET_SIZE and valid & wire.SET_MTIME_NOW:
            valid &= ~(
                wire.SET_MTIME | wire.SET_MTIME_NOW
            )  # Truncating sets it, even for one who is not the owner.
        node = self._fs.node(node_id)
        info = self._fs.setattr(
            caller,
            node,
            mode=mode if valid & wire.SET_MODE else None,
            uid=uid if valid & wire.SET_UID else -1,
            gid=gid if valid & wire.SET_GID else -1,
            size=size if valid & wire.SET_SIZE else None,
            atime=_NOW
            if valid & wire.SET_ATIME_NOW
            else (atime, atime_ns)
            if valid & wire.SET_ATIME
            else OMIT,
            mtime=_NOW
            if valid & wire.SET_MTIME_NOW
            else (mtime, mtime_ns)
            if valid & wire.SET_MTIME
            else OMIT,
            drop_privileges=bool(valid & wire.SET_KILL_SUIDGID),
        )
        return _attributes(node, info, self._fs.lifetime(node))

    def _readlink(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return self._fs.readlink(self._fs.node(node_id))

    def _make(
        self, caller: Caller, node_id: int, name: bytes, mode: int, rdev: int = 0, target: bytes = b""
    ) -> bytes:
        node, info = self._fs.make(caller, self._fs.node(node_id), name, mode, rdev, target)
        return _entry(node, info, self._fs.hand_out(node, info))

    def _symlink(self, caller: Caller, node_id: int, body: Body) -> bytes:
        name, target, *_ = _names(body)
        return self._make(caller, node_id, name, S_IFLNK | 0o777, target=target)

    def _mknod(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return self._make(
            caller, node_id, bytes(body[wire.MKNOD_IN.size : -1]), *wire.MKNOD_IN.unpack_from(body)
        )

    def _mkdir(self, caller: Caller, node_id: int, body: Body) -> bytes:
        (mode,) = wire.MKDIR_IN.unpack_from(body)
        return self._make(caller, node_id, bytes(body[wire.MKDIR_IN.size : -1]), mode | S_IFDIR)

    def _link(self, caller: Caller, node_id: int, body: Body) -> bytes:
        fs = self._fs
        node, info = fs.link(
            caller, fs.node(*wire.NUMBER.unpack_from(body)), fs.node(node_id), bytes(body[8:-1])
        )
        return _entry(node, info, fs.hand_out(node, info))

    def _unlink(self, caller: Caller, node_id: int, body: Body) -> bytes:
        self._fs.remove(caller, self._fs.node(node_id), bytes(body[:-1]), False)
        return b""

    def _rmdir(self, caller: Caller, node_id: int, body: Body) -> bytes:
        self._fs.remove(caller, self._fs.node(node_id), bytes(body[:-1]), True)
        return b""

    def _move(self, caller: Caller, node_id: int, new_parent: int, flags: int, names: list[bytes]) -> bytes:
        self._fs.rename(caller, self._fs.node(node_id), names[0], self._fs.node(new_parent), names[1], flags)
        return b""

    def _rename(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return self._move(
            caller, node_id, wire.NUMBER.unpack_from(body)[0], 0, _names(body, wire.NUMBER.size)
        )

    def _rename2(self, caller: Caller, node_id: int, body: Body) -> bytes:
        new_parent, flags = wire.RENAME2_IN.unpack_from(body)
        names = _names(body, wire.RENAME2_IN.size)
        if flags & libc.RENAME_EXCHANGE and (
            first := self._fs.lookup(caller, self._fs.node(node_id), names[0])
        ):
            unanswered.mark_exchange(body, first[0])
        return self._move(caller, node_id, new_parent, flags, names)

    def _read(self, caller: Caller, node_id: int, body: Body) -> bytes:
        offset, size, _, _ = IO_IN.unpack_from(body)
        return self._fs.read(self._fs.node(node_id), offset, size)

    def _write(self, caller: Caller, node_id: int, body: Body) -> bytes:
        offset, _, flags, open_flags = IO_IN.unpack_from(body)
        if flags & wire.WRITE_CACHE:
            self._writebacks += 1
            open_flags = 0
        node = self._fs.node(node_id)
        append, drop_privileges = open_flags & os.O_APPEND != 0, flags & wire.WRITE_KILL_SUIDGID != 0
        return wire.SIZE.pack(
            self._fs.write(caller, node, offset, body[IO_IN.size :], append, drop_privileges)
        )

    def _readdirplus(self, caller: Caller, node_id: int, body: Body) -> bytes:
        cookie, room, _, _ = IO_IN.unpack_from(body)
        fs = self._fs
        parts: list[bytes] = []
        for name, following, node, info in fs.listing(fs.node(node_id), cookie, max(512, room // 4)):
            padding = -len(name) % 8
            room -= ENTRY_OUT.size + wire.DIRENT.size + len(name) + padding
            if room < 0:
                fs.prune(node)
                break
            parts += (
                _NO_ENTRY if name in (b".", b"..") else _entry(node, info, fs.hand_out(node, info)),
                wire.DIRENT.pack(node.id, following, len(name), node.kind >> 12),
                name,
                _NO_ENTRY[:padding],
            )
        return b"".join(parts)

    def _statfs(self, caller: Caller, node_id: int, body: Body) -> bytes:
        disk = self._fs.statfs()
        counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
        return wire.STATFS_OUT.pack(*counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def _fsync(self, caller: Caller, node_id: int, body: Body) -> Callable[[], None]:
        return self._fs.fsync(
            self._fs.node(node_id), bool(wire.FSYNC_IN.unpack_from(body)[0] & wire.FSYNC_DATA_ONLY)
        )

    _fsyncdir = _fsync

    def _fallocate(self, caller: Caller, node_id: int, body: Body) -> bytes:
        offset, length, mode = wire.FALLOCATE_IN.unpack_from(body)
        self._fs.allocate(caller, self._fs.node(node_id), mode, offset, length)
        return b""

    def _lseek(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return wire.NUMBER.pack(self._fs.seek(self._fs.node(node_id), *wire.LSEEK_IN.unpack_from(body)))

    def _getxattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        size, _ = wire.XATTR_IN.unpack_from(body)
        return _sized(self._fs.getxattr(self._fs.node(node_id), bytes(body[wire.XATTR_IN.size : -1])), size)

    def _listxattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        keys = self._fs.listxattr(self._fs.node(node_id))
        return _sized(b"".join(key + b"\0" for key in keys), wire.XATTR_IN.unpack_from(body)[0])

    def _setxattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        key, _, value = bytes(body[wire.XATTR_IN.size :]).partition(b"\0")
        self._fs.set_xattr(caller, self._fs.node(node_id), key, value, wire.XATTR_IN.unpack_from(body)[1])
        return b""

    def _removexattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        self._fs.set_xattr(caller, self._fs.node(node_id), bytes(body[:-1]), None)
        return b""

    def _release(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return b""

    _releasedir = _destroy = _release
