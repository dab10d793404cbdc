"""Serves a past state as a read-only filesystem, with a numbered directory for each root.

A command that runs in the past gets a writable overlayfs on top of it.
"""

import base64
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from stat import S_IFDIR, S_ISDIR

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FileNameT, FUSEError, InodeT, RequestContext

from cowfs.errors import CowfsError
from cowfs.past.state import PastFile, PastState, Stat, joined

_FOREVER = 10**9
_SPARE_IDS = 2**62
_READ_AHEAD = 1 << 20
_OVERLAYS_OWN = (b"trusted.overlay.", b"user.overlay.")


class _OpenPastFile:
    def __init__(self, entry: PastFile, fd: int | None) -> None:
        self.entry, self.fd = entry, fd
        self.window = range(0)  # the offsets that `blocks` cover; those between blocks are holes
        self.blocks: list[tuple[int, bytes]] = []


class PastServer(pyfuse3.Operations):
    """The FUSE operations. A past state never changes, so the kernel may cache every answer."""

    supports_dot_lookup = False

    def __init__(self, state: PastState, is_all_mine: bool, on_gap: Callable[[], None]) -> None:
        self._state, self._on_gap = state, on_gap
        # A user namespace maps only one user, and overlayfs cannot copy up a file of an unmapped owner.
        self._owner = (os.geteuid(), os.getegid()) if is_all_mine else None
        self._entries = {
            pyfuse3.ROOT_INODE: PastFile(b"", Stat(S_IFDIR | 0o755, 1, 2, 0, 0, 0, 0, 0, 0, 0), None)
        }
        self._ids: dict[object, InodeT] = {}
        self._numbers = itertools.count(_SPARE_IDS)
        self._files: dict[int, _OpenPastFile] = {}
        self._listings: dict[int, list[PastFile]] = {}

    @contextmanager
    def _reporting_gaps(self, path: bytes) -> Iterator[None]:
        """Turns a failure to read `path` into a gap and EIO, and calls `on_gap` if there are new gaps."""
        known = len(self._state.gaps)
        try:
            yield
        except (CowfsError, OSError) as error:
            self._state.note(path, str(error))
            raise FUSEError(errno.EIO) from None
        finally:
            if len(self._state.gaps) != known:
                self._on_gap()

    def _attributes(self, entry: PastFile) -> EntryAttributes:
        """Assigns the entry an inode number: its real one if that is free, or git would re-read the file."""
        info = entry.info
        key = entry.identity if info.st_nlink > 1 and not S_ISDIR(info.st_mode) else entry.path
        if key not in self._ids:
            is_free = 0 < info.st_ino < _SPARE_IDS and info.st_ino not in self._entries
            self._ids[key] = InodeT(info.st_ino if is_free else next(self._numbers))
            self._entries[self._ids[key]] = entry
        return self._described(self._ids[key])

    def _described(self, inode: InodeT) -> EntryAttributes:
        info, found = self._entries[inode].info, EntryAttributes()
        for field in Stat._fields:
            setattr(found, field, getattr(info, field))
        found.st_ino, found.st_atime_ns = inode, info.st_mtime_ns
        found.st_uid, found.st_gid = self._owner or (info.st_uid, info.st_gid)
        found.entry_timeout = found.attr_timeout = _FOREVER
        return found

    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        directory = self._entries[parent_inode]
        with self._reporting_gaps(joined(directory.path, name)):
            if parent_inode == pyfuse3.ROOT_INODE:
                entry = next(
                    self._state.ask([os.fsencode(self._state.description["roots"][int(name)]["name"])])
                )
                return self._attributes(entry)
            if (child := self._state.child(directory, name)) is None:
                miss = EntryAttributes()
                miss.entry_timeout = _FOREVER
                self._state.note(directory.path, directory.doubt)
                return miss
            self._state.note(child.path, "" if S_ISDIR(child.info.st_mode) else child.doubt)
            return self._attributes(child)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return self._described(inode)

    async def readlink(self, inode: InodeT, ctx: RequestContext) -> FileNameT:
        return FileNameT(self._entries[inode].target)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(inode)

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        directory = self._entries[InodeT(fh)]
        with self._reporting_gaps(directory.path):
            if fh not in self._listings:
                settled, unsure = self._state.listing(directory)
                self._listings[fh] = [*settled, *self._state.ask(unsure)]
                self._state.note(directory.path, directory.doubt)
            entries = self._listings[fh]
            for index in range(start_id, len(entries)):
                entry = entries[index]
                attributes = self._attributes(entry)
                # An entry that may be inaccurate is not cached, so that `lookup` records a gap when it is
                # used.
                attributes.entry_timeout = 0 if entry.doubt else _FOREVER
                if not pyfuse3.readdir_reply(
                    token, FileNameT(entry.path.rpartition(b"/")[2]), attributes, index + 1
                ):
                    break

    async def releasedir(self, fh: FileHandleT) -> None:
        pass

    async def open(self, inode: InodeT, flags: pyfuse3.FlagT, ctx: RequestContext) -> FileInfo:
        entry = self._entries[inode]
        if entry.is_lost:
            raise FUSEError(errno.EIO)
        number = next(self._numbers)
        self._files[number] = _OpenPastFile(entry, self._state.open_live(entry))
        return FileInfo(fh=FileHandleT(number))

    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        handle = self._files[fh]
        entry = handle.entry
        size = max(0, min(size, entry.info.st_size - off))
        if handle.fd is not None:
            with suppress(OSError):
                data = os.pread(handle.fd, size, off)
                if self._state.is_unchanged(entry, handle.fd):
                    return data
        with self._reporting_gaps(entry.path):
            return self._read_from_daemon(handle, off, size) if size else b""

    def _read_from_daemon(self, handle: _OpenPastFile, offset: int, size: int) -> bytes:
        entry = handle.entry
        if entry.live is not None:
            # The live file has changed since it was listed. If that change was not recorded, the daemon too
            # has only the new bytes, so ask it whether this is a gap.
            entry.live = None
            self._state.note(entry.path, next((again.doubt for again in self._state.ask([entry.path])), ""))
        if offset not in handle.window or offset + size - 1 not in handle.window:
            [piece] = self._state.read([entry.path], offset, size + _READ_AHEAD)
            if piece["error"]:
                raise CowfsError("unavailable", piece["error"])
            handle.window = range(offset, piece["next"] or entry.info.st_size)
            handle.blocks = [(start, base64.b64decode(data)) for start, data in piece["blocks"]]
        found = bytearray(size)
        for start, data in handle.blocks:
            first, end = max(start, offset), min(start + len(data), offset + size)
            if first < end:
                found[first - offset : end - offset] = data[first - start : end - start]
        return bytes(found)

    async def release(self, fh: FileHandleT) -> None:
        if (fd := self._files.pop(fh).fd) is not None:
            os.close(fd)

    def _xattrs(self, inode: InodeT) -> dict[bytes, bytes]:
        with self._reporting_gaps(self._entries[inode].path):
            return self._state.xattrs(self._entries[inode])

    async def getxattr(self, inode: InodeT, name: pyfuse3.XAttrNameT, ctx: RequestContext) -> bytes:
        if name.startswith(_OVERLAYS_OWN) or (value := self._xattrs(inode).get(name)) is None:
            raise FUSEError(errno.ENODATA)
        return value

    async def listxattr(self, inode: InodeT, ctx: RequestContext) -> list[pyfuse3.XAttrNameT]:
        return [pyfuse3.XAttrNameT(key) for key in self._xattrs(inode)]

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        found = pyfuse3.StatvfsData()
        found.f_bsize, found.f_frsize, found.f_namemax = 4096, 4096, 255
        return found


def serve(server: PastServer, device: int) -> None:
    """Serves a descriptor of /dev/fuse that another process has mounted, until it is unmounted."""
    pyfuse3.init(server, f"/dev/fd/{device}", set())
    trio.run(pyfuse3.main)
