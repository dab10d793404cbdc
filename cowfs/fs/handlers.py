"""The accelerator's request handlers. Each decodes a request's body and encodes the reply's.

Callers hold the workspace's lock.
"""

import errno
import os
from collections.abc import Callable
from stat import S_IFDIR, S_IFLNK

from cowfs.capture.editor import OMIT
from cowfs.fs import protocol as wire
from cowfs.fs.handover import unanswered
from cowfs.fs.passthrough import Caller, Passthrough
from cowfs.fs.protocol import ENTRY_OUT, IO_IN, Opcode
from cowfs.linux import libc
from cowfs.tree.nodes import Node

Body = memoryview
# A handler returns the reply's body, None if the request takes no reply, or a function to run without the
# lock before an empty reply is sent.
Answer = bytes | None | Callable[[], None]
Handler = Callable[[Caller, int, Body], Answer]

_SECOND = 10**9
_NOW = (0, libc.UTIME_NOW)


def entry(node: Node, info: os.stat_result, seconds: int) -> bytes:
    """Encodes a fuse_entry_out, which the kernel may cache for `seconds`."""
    mode, _, _, nlink, uid, gid, size, atime, mtime, ctime = info
    return ENTRY_OUT.pack(
        node.id, node.generation, seconds, seconds, node.id, size, info.st_blocks, atime, mtime, ctime,
        info.st_atime_ns % _SECOND, info.st_mtime_ns % _SECOND, info.st_ctime_ns % _SECOND,
        mode, nlink, uid, gid, info.st_rdev, info.st_blksize,
    )  # fmt: skip


def _attributes(node: Node, info: os.stat_result, seconds: int) -> bytes:
    return wire.ATTR_HEAD.pack(seconds) + entry(node, info, 0)[wire.ENTRY_HEAD.size :]


_NO_ENTRY = bytes(ENTRY_OUT.size)


def _names(body: Body, start: int = 0) -> list[bytes]:
    return bytes(body[start:]).split(b"\0")


def _sized(value: bytes, size: int) -> bytes:
    """The reply to an xattr request. A `size` of 0 asks only for the value's length."""
    if len(value) > size > 0:
        raise OSError(errno.ERANGE, "")
    return value if size else wire.SIZE.pack(len(value))


class Handlers:
    """Has one method for each opcode, named after it. `by_opcode` is the dispatch table."""

    def __init__(self, fs: Passthrough) -> None:
        self._fs = fs
        self.writebacks = 0  # the number of writes so far that came from the page cache
        self.by_opcode: dict[int, Handler] = {
            opcode.value: handler
            for opcode in Opcode
            if (handler := getattr(self, f"_{opcode.name.lower()}", None))
        }

    def _lookup(self, caller: Caller, node_id: int, body: Body) -> bytes:
        fs = self._fs
        parent = fs.node(node_id)
        if found := fs.lookup(caller, parent, bytes(body[:-1])):
            return entry(*found, fs.hand_out(*found))
        return _NO_ENTRY[:16] + wire.NUMBER.pack(fs.miss_lifetime(parent)) + _NO_ENTRY[24:]

    def _forget(self, caller: Caller, node_id: int, body: Body) -> None:
        self._fs.forget(node_id, *wire.NUMBER.unpack_from(body))

    def _batch_forget(self, caller: Caller, node_id: int, body: Body) -> None:
        for forgotten, count in wire.FORGET_ONE.iter_unpack(body[8:]):
            self._fs.forget(forgotten, count)

    def _getattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        node = self._fs.node(node_id)
        return _attributes(node, self._fs.getattr(node), self._fs.lifetime(node))

    def _statx(self, caller: Caller, node_id: int, body: Body) -> bytes:
        node = self._fs.node(node_id)
        info, born = self._fs.getattr(node), self._fs.birth_time(node)
        times = (info.st_atime_ns, born, info.st_ctime_ns, info.st_mtime_ns)
        return wire.STATX_HEAD.pack(self._fs.lifetime(node)) + wire.STATX.pack(
            wire.STATX_BASIC_STATS | (wire.STATX_BTIME if born else 0), info.st_blksize,
            info.st_nlink, info.st_uid, info.st_gid, info.st_mode, node.id, info.st_size, info.st_blocks,
            *(part for time in times for part in divmod(time, _SECOND)),
            os.major(info.st_rdev), os.minor(info.st_rdev),
        )  # fmt: skip

    def _setattr(self, caller: Caller, node_id: int, body: Body) -> bytes:
        valid, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = wire.SETATTR_IN.unpack_from(body)
        if valid & wire.SET_SIZE and valid & wire.SET_MTIME_NOW:
            # Truncating sets the mtime anyway, and setting it explicitly fails for anyone but the owner.
            valid &= ~(wire.SET_MTIME | wire.SET_MTIME_NOW)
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
        self,
        caller: Caller,
        node_id: int,
        name: bytes,
        mode: int,
        rdev: int = 0,
        umask: int = 0,
        target: bytes = b"",
    ) -> bytes:
        fs, parent = self._fs, self._fs.node(node_id)
        node, info = fs.make(caller, parent, name, fs.masked(parent, mode, umask), rdev, target)
        return entry(node, info, fs.hand_out(node, info))

    def _symlink(self, caller: Caller, node_id: int, body: Body) -> bytes:
        name, target, *_ = _names(body)
        return self._make(caller, node_id, name, S_IFLNK | 0o777, target=target)

    def _mknod(self, caller: Caller, node_id: int, body: Body) -> bytes:
        return self._make(
            caller, node_id, bytes(body[wire.MKNOD_IN.size : -1]), *wire.MKNOD_IN.unpack_from(body)
        )

    def _mkdir(self, caller: Caller, node_id: int, body: Body) -> bytes:
        mode, umask = wire.MKDIR_IN.unpack_from(body)
        return self._make(caller, node_id, bytes(body[wire.MKDIR_IN.size : -1]), mode | S_IFDIR, umask=umask)

    def _tmpfile(self, caller: Caller, node_id: int, body: Body) -> bytes:
        parent = self._fs.node(node_id)
        mode = self._fs.masked(parent, *wire.CREATE_IN.unpack_from(body))
        node, info = self._fs.make_nameless(caller, parent, mode)
        return entry(node, info, self._fs.hand_out(node, info)) + wire.OPENED

    def _link(self, caller: Caller, node_id: int, body: Body) -> bytes:
        fs = self._fs
        node, info = fs.link(
            caller, fs.node(*wire.NUMBER.unpack_from(body)), fs.node(node_id), bytes(body[8:-1])
        )
        return entry(node, info, fs.hand_out(node, info))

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
            self.writebacks += 1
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
                _NO_ENTRY if name in (b".", b"..") else entry(node, info, fs.hand_out(node, info)),
                wire.DIRENT.pack(node.id, following, len(name), node.kind >> 12),
                name,
                _NO_ENTRY[:padding],
            )
        return b"".join(parts)

    def _statfs(self, caller: Caller, node_id: int, body: Body) -> bytes:
        disk = self._fs.statfs(node_id)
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
