"""The FUSE server on plain pyfuse3 and trio, which is used where the accelerator is off or cannot run."""

import contextlib
import errno
import itertools
import mmap
import os
import signal
from collections.abc import Callable, Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG
from typing import Any, NamedTuple, TypeVar, cast

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FileNameT, FUSEError, InodeT, RequestContext

from cowfs.capture.deferred import Deferred
from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.noop_filesystem import NoopFilesystem
from cowfs.fs.passthrough import Caller, Found, Passthrough, errno_of
from cowfs.linux import libc
from cowfs.tree.nodes import KIND_MASK, ROOT_ID, Node, stale

Result = TypeVar("Result")
_LISTING_BATCH_BYTES = 2048
_INTERRUPT_SECONDS = 0.2
_MOST_TASKS = 1000
_NOW = (0, libc.UTIME_NOW)


class _OpenFile(NamedTuple):
    node: Node
    opener: Caller  # pyfuse3 does not say who writes, so writes are attributed to the opener
    flags: int
    generation: int

    def same_node(self) -> Node:
        """The node, or ESTALE if another file underneath the mount has reused its inode number."""
        if self.node.generation != self.generation:
            raise stale()
        return self.node


def _caller(ctx: RequestContext) -> Caller:
    return ctx.uid, ctx.gid, ctx.pid


def _attributes(node: Node, info: os.stat_result, seconds: int) -> EntryAttributes:
    entry = EntryAttributes()
    for field in (
        "mode",
        "nlink",
        "uid",
        "gid",
        "rdev",
        "size",
        "blksize",
        "blocks",
        "atime_ns",
        "mtime_ns",
        "ctime_ns",
    ):
        setattr(entry, f"st_{field}", getattr(info, f"st_{field}"))
    entry.st_ino, entry.generation = InodeT(node.id), node.generation
    entry.entry_timeout = entry.attr_timeout = seconds
    return entry


class _ReadInterrupter(trio.abc.Instrument):
    """Keeps a blocking read of /dev/fuse from freezing the daemon.

    pyfuse3 reads the device with the GIL held. If a request is withdrawn just before the read, as when its
    client is killed, every thread would stop until the next request. A timer signal interrupts the read. The
    timer runs only while trio is not waiting for I/O.
    """

    def __init__(self) -> None:
        signal.signal(signal.SIGALRM, lambda *_: None)
        self.after_io_wait(1)

    def before_io_wait(self, timeout: float) -> None:
        if timeout:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def after_io_wait(self, timeout: float) -> None:
        if timeout:
            signal.setitimer(signal.ITIMER_REAL, _INTERRUPT_SECONDS, _INTERRUPT_SECONDS)


class PyfuseServer(pyfuse3.Operations):
    """Translates pyfuse3's calls into those of `Passthrough`."""

    supports_dot_lookup = False
    enable_acl = True

    def __init__(self, recorder: Recorder, fs: Passthrough, noop_filesystem: NoopFilesystem) -> None:
        self._lock = recorder.lock
        self._fs = fs
        self._noop_filesystem = noop_filesystem
        self._handles: dict[int, _OpenFile] = {}
        self._handle_numbers = itertools.count(1)
        self._threads = trio.CapacityLimiter(_MOST_TASKS)

    async def serve(self) -> None:
        trio.lowlevel.add_instrument(_ReadInterrupter())
        await pyfuse3.main(max_tasks=_MOST_TASKS)

    def barrier(self) -> None:
        """Flushes shared mappings: invalidating an inode returns only once its dirty pages are written."""
        with self._lock:
            mappable = {
                each.node.id for each in self._handles.values() if each.flags & os.O_ACCMODE == os.O_RDWR
            }
        for node_id in mappable:
            self.invalidate_node(node_id)

    def invalidate_node(self, node_id: int) -> None:
        with contextlib.suppress(OSError):
            pyfuse3.invalidate_inode(InodeT(node_id))

    def invalidate_name(self, directory: int, name: bytes) -> None:
        with contextlib.suppress(OSError):
            pyfuse3.invalidate_entry(InodeT(directory), FileNameT(name))

    async def _do(self, operation: Callable[[], Result]) -> Result:
        """Runs `operation` under the lock. On `Deferred`, does that work in a thread and retries."""
        try:
            while True:
                try:
                    with self._lock:
                        return operation()
                except Deferred as deferred:
                    await trio.to_thread.run_sync(
                        deferred.work, limiter=self._threads, abandon_on_cancel=True
                    )
        except Exception as error:
            raise FUSEError(errno_of(error)) from None

    def _fs_for(self, ctx: RequestContext) -> Passthrough:
        return self._noop_filesystem if ctx.pid == self._noop_filesystem.thread else self._fs

    def _entry(self, found: Found) -> EntryAttributes:
        return _attributes(*found, self._fs.hand_out(*found))

    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        def lookup() -> EntryAttributes:
            fs, parent = self._fs_for(ctx), self._fs.node(parent_inode)
            if found := fs.lookup(_caller(ctx), parent, name):
                return _attributes(*found, fs.hand_out(*found))
            miss = EntryAttributes()
            miss.entry_timeout = fs.miss_lifetime(parent)
            return miss

        return await self._do(lookup)

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        with self._lock:
            for inode, count in inode_list:
                self._fs.forget(inode, count)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        def getattr() -> EntryAttributes:
            node = self._fs.node(inode)
            return _attributes(node, self._fs.getattr(node), self._fs.lifetime(node))

        return await self._do(getattr)

    async def setattr(
        self,
        inode: InodeT,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        offered = {
            "mode": (fields.update_mode, attr.st_mode),
            "uid": (fields.update_uid, attr.st_uid),
            "gid": (fields.update_gid, attr.st_gid),
            "size": (fields.update_size, attr.st_size),
            "atime": (fields.update_atime, divmod(attr.st_atime_ns, 10**9)),
            "mtime": (fields.update_mtime and not fields.update_size, divmod(attr.st_mtime_ns, 10**9)),
        }
        changes = {name: value for name, (is_given, value) in offered.items() if is_given}

        def setattr() -> EntryAttributes:
            node = self._fs.node(inode)
            try:
                info = self._fs_for(ctx).setattr(_caller(ctx), node, **changes)
            except PermissionError:
                # pyfuse3 turns "now" into a time, which only the owner may set. `touch` needs no more than
                # write permission, and the kernel lets no other time through from one who is not the owner.
                if changes.keys() != {"atime", "mtime"} or ctx.uid != os.geteuid():
                    raise
                info = self._fs.setattr(_caller(ctx), node, atime=_NOW, mtime=_NOW)
            return _attributes(node, info, self._fs.lifetime(node))

        return await self._do(setattr)

    async def readlink(self, inode: InodeT, ctx: RequestContext) -> FileNameT:
        return FileNameT(await self._do(lambda: self._fs.readlink(self._fs.node(inode))))

    async def _make(
        self, ctx: RequestContext, parent: int, name: bytes, mode: int, **more: Any
    ) -> EntryAttributes:
        fs = self._fs_for(ctx)
        return await self._do(lambda: self._entry(fs.make(_caller(ctx), fs.node(parent), name, mode, **more)))

    async def mknod(
        self, parent_inode: InodeT, name: FileNameT, mode: int, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(ctx, parent_inode, name, mode, rdev=rdev)

    async def mkdir(
        self, parent_inode: InodeT, name: FileNameT, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(ctx, parent_inode, name, mode | S_IFDIR)

    async def symlink(
        self, parent_inode: InodeT, name: FileNameT, target: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        return await self._make(ctx, parent_inode, name, S_IFLNK | 0o777, target=target)

    async def create(
        self, parent_inode: InodeT, name: FileNameT, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        entry = await self._make(ctx, parent_inode, name, mode & ~KIND_MASK | S_IFREG)
        return await self.open(entry.st_ino, flags & ~os.O_TRUNC, ctx), entry

    async def link(
        self, inode: InodeT, new_parent_inode: InodeT, new_name: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        fs = self._fs_for(ctx)
        return await self._do(
            lambda: self._entry(fs.link(_caller(ctx), fs.node(inode), fs.node(new_parent_inode), new_name))
        )

    async def unlink(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        await self._do(
            lambda: self._fs_for(ctx).remove(_caller(ctx), self._fs.node(parent_inode), name, False)
        )

    async def rmdir(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        await self._do(
            lambda: self._fs_for(ctx).remove(_caller(ctx), self._fs.node(parent_inode), name, True)
        )

    async def rename(
        self,
        parent_inode_old: InodeT,
        name_old: FileNameT,
        parent_inode_new: InodeT,
        name_new: FileNameT,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        fs = self._fs_for(ctx)
        await self._do(
            lambda: fs.rename(
                _caller(ctx), fs.node(parent_inode_old), name_old, fs.node(parent_inode_new), name_new, flags
            )
        )

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> FileInfo:
        def open() -> FileInfo:
            node = self._fs.node(inode)
            if flags & os.O_TRUNC:
                # Truncation on open arrives only as this flag, and the kernel leaves setuid bits for us to
                # drop.
                self._fs.setattr(_caller(ctx), node, size=0, drop_privileges=ctx.uid != 0)
            number = next(self._handle_numbers)
            self._handles[number] = _OpenFile(node, _caller(ctx), flags, node.generation)
            return FileInfo(fh=FileHandleT(number))

        return await self._do(open)

    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        return await self._do(lambda: self._fs.read(self._handles[fh].same_node(), off, size))

    async def write(self, fh: FileHandleT, off: int, buf: bytes) -> int:
        handle = self._handles[fh]
        # A handle that can be mapped may be carrying write-back, which starts on a page and is no append.
        may_be_write_back = handle.flags & os.O_ACCMODE == os.O_RDWR and not off % mmap.PAGESIZE
        append = bool(handle.flags & os.O_APPEND) and not may_be_write_back
        return await self._do(
            lambda: self._fs.write(handle.opener, handle.same_node(), off, buf, append, False)
        )

    async def flush(self, fh: FileHandleT) -> None:
        raise FUSEError(errno.ENOSYS)  # The kernel takes this as success, and never asks again.

    async def release(self, fh: FileHandleT) -> None:
        with self._lock:
            del self._handles[fh]

    async def _sync(self, node: Node, data_only: bool) -> None:
        sync = await self._do(lambda: self._fs.fsync(node, data_only))
        try:
            await trio.to_thread.run_sync(sync, limiter=self._threads)
        except Exception as error:
            raise FUSEError(errno_of(error)) from None

    async def fsync(self, fh: FileHandleT, datasync: bool) -> None:
        await self._sync(self._handles[fh].node, datasync)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(inode)

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        def readdir() -> None:
            for name, cookie, node, info in self._fs.listing(
                self._fs.node(fh), start_id, _LISTING_BATCH_BYTES
            ):
                is_dot = name in (b".", b"..")
                entry = _attributes(node, info, 0) if is_dot else self._entry((node, info))
                if not pyfuse3.readdir_reply(token, FileNameT(name), entry, cookie):
                    if not is_dot:
                        self._fs.forget(node.id, 1)
                    return

        await self._do(readdir)

    async def releasedir(self, fh: FileHandleT) -> None:
        """A listing keeps no state."""

    async def fsyncdir(self, fh: FileHandleT, datasync: bool) -> None:
        await self._sync(await self._do(lambda: self._fs.node(fh)), datasync)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        """pyfuse3 does not say which file was asked about."""
        disk, answer = await self._do(lambda: self._fs.statfs(ROOT_ID)), pyfuse3.StatvfsData()
        for field in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail", "namemax"):
            setattr(answer, f"f_{field}", getattr(disk, f"f_{field}"))
        return answer

    async def getxattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> bytes:
        return await self._do(lambda: self._fs.getxattr(self._fs.node(inode), name))

    async def listxattr(self, inode: InodeT, ctx: RequestContext) -> Sequence[pyfuse3.XAttrNameT]:
        return cast(
            list[pyfuse3.XAttrNameT], await self._do(lambda: self._fs.listxattr(self._fs.node(inode)))
        )

    async def setxattr(self, inode: InodeT, name: bytes, value: bytes, ctx: RequestContext) -> None:
        await self._do(lambda: self._fs.set_xattr(_caller(ctx), self._fs.node(inode), name, value))

    async def removexattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> None:
        await self._do(lambda: self._fs.set_xattr(_caller(ctx), self._fs.node(inode), name, None))
