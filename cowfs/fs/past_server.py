"""Serves a past state as a read-only FUSE filesystem, which forks use as their lowest overlayfs layer.

The directory `N` is root number N of the state. A state never changes, so the kernel may cache every answer.
The server reads the kernel's protocol itself so that it can refuse OPEN, after which cached files are read
with no request. pyfuse3 cannot do that, because its `read` is not told the inode.
"""

import base64
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from stat import S_IFDIR, S_ISDIR

from cowfs.errors import CowfsError
from cowfs.fs import protocol
from cowfs.fs.protocol import Feature, Opcode
from cowfs.past.state import PastFile, PastState, Stat, joined
from cowfs.past.xattr_search import XattrSearch

_FOREVER = 10**9
_TOP = 1
_READ_AHEAD = 1 << 20
_MOST_WINDOWS = 16
_LARGEST_REQUEST = 1 << 17
_OVERLAYS_OWN = (b"trusted.overlay.", b"user.overlay.")
_QUESTIONS_BEFORE_SEARCHING = 500
_FILES_SEARCHED_PER_QUESTION = 4
_INTERRUPT = 36
_UNANSWERED = frozenset({Opcode.FORGET, Opcode.BATCH_FORGET, _INTERRUPT})
_FEATURES = (
    Feature.ASYNC_READ
    | Feature.DO_READDIRPLUS
    | Feature.PARALLEL_DIROPS
    | Feature.MAX_PAGES
    | Feature.CACHE_SYMLINKS
)
_UNCACHED = bytes(protocol.ENTRY_OUT.size)
_MISSING = protocol.ENTRY_HEAD.pack(0, 0, _FOREVER, 0).ljust(protocol.ENTRY_OUT.size, b"\0")
_DIRECTORY = PastFile(b"", Stat(S_IFDIR | 0o755, 1, 2, 0, 0, 0, 0, 0, 0, 0), None)

Reply = bytes | int  # a body, or an errno


class PastServer:
    """Answers the kernel on one thread.

    `before_reading` is called with each directory before anything in it is first read.
    """

    def __init__(
        self, device: int, state: PastState, before_reading: Callable[[PastFile], None], is_all_mine: bool
    ) -> None:
        self._device, self._state, self._before_reading = device, state, before_reading
        # A user namespace maps only one user, and overlayfs cannot copy up a file of an unmapped owner.
        self._owner = (os.geteuid(), os.getegid()) if is_all_mine else None
        self._nodes: dict[int, PastFile] = {_TOP: _DIRECTORY}
        self._numbers: dict[object, int] = {}
        self._listings: dict[int, list[PastFile]] = {}
        self._visited: set[int] = set()
        self._xattr_search, self._overlays_questions = XattrSearch(state), 0
        # By node: the offsets last read from the daemon, and the blocks there. Between blocks are holes.
        self._windows: dict[int, tuple[range, list[tuple[int, bytes]]]] = {}
        self._handlers: dict[int, Callable[[PastFile, int, bytes], Reply]] = {
            Opcode.LOOKUP: self._lookup,
            Opcode.READDIRPLUS: self._list,
            Opcode.READ: self._read,
            Opcode.READLINK: lambda entry, node, body: entry.target,
            Opcode.GETXATTR: self._get_xattr,
            Opcode.LISTXATTR: self._list_xattrs,
        }

    def serve(self) -> None:
        """Answers requests until the filesystem is unmounted."""
        device, header, reply_header = self._device, protocol.IN_HEADER, protocol.OUT_HEADER
        while True:
            try:
                request = os.read(device, _LARGEST_REQUEST)
                opcode, unique, node, _, _, _ = header.unpack_from(request)
                if opcode not in _UNANSWERED:
                    reply = self._answer(opcode, node, request[header.size :])
                    error, body = (-reply, b"") if isinstance(reply, int) else (0, reply)
                    os.write(device, reply_header.pack(reply_header.size + len(body), error, unique) + body)
            except OSError as failure:
                if failure.errno != errno.ENOENT:  # ENOENT means only that the caller was interrupted.
                    return

    def _answer(self, opcode: int, node: int, body: bytes) -> Reply:
        if handler := self._handlers.get(opcode):
            entry = self._nodes[node]
            try:
                return handler(entry, node, body)
            except (CowfsError, OSError) as error:
                path = joined(entry.path, body[:-1]) if opcode == Opcode.LOOKUP else entry.path
                self._state.note(path, str(error))
                return errno.EIO
        if opcode == Opcode.GETATTR:
            described = self._entry(node, self._nodes[node])
            return protocol.ATTR_HEAD.pack(_FOREVER) + described[protocol.ENTRY_HEAD.size :]
        if opcode == Opcode.STATFS:
            return protocol.STATFS_OUT.pack(0, 0, 0, 0, 0, 4096, 255, 4096)
        if opcode == Opcode.INIT:
            _, _, read_ahead, offered = protocol.INIT_IN.unpack_from(body)
            version = protocol.MAJOR, protocol.MINOR
            return protocol.INIT_OUT.pack(*version, read_ahead, offered & _FEATURES, 64, 48, 4096, 1, 256)
        return errno.ENOSYS

    def _entry(self, node: int, entry: PastFile) -> bytes:
        """Describes a file with its real inode number, or git would read every file again."""
        info = entry.info
        modified, modified_ns = divmod(info.st_mtime_ns, 10**9)
        changed, changed_ns = divmod(info.st_ctime_ns, 10**9)
        return protocol.ENTRY_OUT.pack(
            *(node, 0, _FOREVER, _FOREVER, info.st_ino or node, info.st_size, info.st_blocks),
            *(modified, modified, changed, modified_ns, modified_ns, changed_ns, info.st_mode, info.st_nlink),
            *(self._owner or (info.st_uid, info.st_gid)),
            *(info.st_rdev & 0xFFFFFFFF, 4096),
        )

    def _new_entry(self, entry: PastFile) -> bytes:
        key = entry.identity if entry.info.st_nlink > 1 and not S_ISDIR(entry.info.st_mode) else entry.path
        if (node := self._numbers.get(key)) is None:
            node = self._numbers[key] = _TOP + len(self._nodes)
            self._nodes[node] = entry
        return self._entry(node, self._nodes[node])

    def _visit(self, directory: PastFile, node: int) -> None:
        if node not in self._visited:
            self._visited.add(node)
            self._before_reading(directory)

    def _lookup(self, directory: PastFile, node: int, body: bytes) -> Reply:
        state, name = self._state, body[:-1]
        if node == _TOP:
            root = next(state.ask([os.fsencode(state.description["roots"][int(name)]["name"])]), None)
            return self._new_entry(root) if root else errno.ENOENT
        self._visit(directory, node)
        if (child := state.child(directory, name)) is None:
            state.note(directory.path, directory.doubt)
            return _MISSING
        state.note(child.path, "" if S_ISDIR(child.info.st_mode) else child.doubt)
        return self._new_entry(child)

    def _list(self, directory: PastFile, node: int, body: bytes) -> Reply:
        start, room, _, _ = protocol.IO_IN.unpack_from(body)
        if node not in self._listings:
            self._visit(directory, node)
            settled, unsure = self._state.listing(directory)
            self._listings[node] = [directory, directory, *settled, *self._state.ask(unsure)]
            self._state.note(directory.path, directory.doubt)
        entries = self._listings[node]
        records: list[bytes] = []
        for index in range(start, len(entries)):
            entry = entries[index]
            name = b"." * (index + 1) if index < 2 else entry.path.rpartition(b"/")[2]
            padded = name + bytes(-len(name) % 8)
            room -= protocol.ENTRY_OUT.size + protocol.DIRENT.size + len(padded)
            if room < 0:
                break
            # An entry that may be inaccurate is not cached, so that LOOKUP records a gap when it is used.
            described = _UNCACHED if index < 2 or entry.doubt else self._new_entry(entry)
            dirent = protocol.DIRENT.pack(
                entry.info.st_ino or 1, index + 1, len(name), entry.info.st_mode >> 12
            )
            records += described, dirent, padded
        return b"".join(records)

    def _read(self, entry: PastFile, node: int, body: bytes) -> Reply:
        offset, size, _, _ = protocol.IO_IN.unpack_from(body)
        size = min(size, entry.info.st_size - offset)
        if entry.is_lost:
            return errno.EIO
        if size <= 0:
            return b""
        if (fd := self._state.open_live(entry)) is not None:
            try:
                with suppress(OSError):
                    data = os.pread(fd, size, offset)
                    if self._state.is_unchanged(entry, fd):
                        return data
            finally:
                os.close(fd)
        entry.live = None
        return self._read_from_daemon(self._state, entry, node, offset, size)

    def _read_from_daemon(
        self, state: PastState, entry: PastFile, node: int, offset: int, size: int
    ) -> bytes:
        window, blocks = self._windows.pop(node, (range(0), []))
        if offset not in window or offset + size - 1 not in window:
            [piece] = state.read([entry.path], offset, size + _READ_AHEAD)
            if piece["error"]:
                raise CowfsError("unavailable", piece["error"])
            # If the file has changed with no record since it was listed, the daemon too has only new bytes.
            state.note(entry.path, next((again.doubt for again in state.ask([entry.path])), ""))
            window = range(offset, piece["next"] or entry.info.st_size)
            blocks = [(start, base64.b64decode(data)) for start, data in piece["blocks"]]
        self._windows[node] = window, blocks
        if len(self._windows) > _MOST_WINDOWS:
            del self._windows[next(iter(self._windows))]
        found = bytearray(size)
        for start, data in blocks:
            first, end = max(start, offset), min(start + len(data), offset + size)
            if first < end:
                found[first - offset : end - offset] = data[first - start : end - start]
        return bytes(found)

    def _get_xattr(self, entry: PastFile, node: int, body: bytes) -> Reply:
        """Each overlay asks for its own marks on every file that it looks up, and no answer is cached.

        After ENOSYS the kernel never asks for any xattr again, so that is right only if the state has none.
        The search for them advances with these questions, so its cost follows what commands read.
        """
        name = body[protocol.XATTR_IN.size : -1]
        if name.startswith(_OVERLAYS_OWN):
            self._overlays_questions += 1
            if self._overlays_questions > _QUESTIONS_BEFORE_SEARCHING:
                self._xattr_search.advance(_FILES_SEARCHED_PER_QUESTION)
            return errno.ENOSYS if self._xattr_search.has_ruled_them_out else errno.ENODATA
        value = self._state.xattrs(entry).get(name)
        return errno.ENODATA if value is None else _sized(value, body)

    def _list_xattrs(self, entry: PastFile, node: int, body: bytes) -> Reply:
        # overlayfs cannot copy a file that lists an xattr which it cannot get.
        names = () if self._xattr_search.has_ruled_them_out else self._state.xattrs(entry)
        return _sized(b"".join(name + b"\0" for name in names), body)


def _sized(value: bytes, request: bytes) -> Reply:
    """Answers a request for xattrs, which asks only for the length if its buffer has no size."""
    room, _ = protocol.XATTR_IN.unpack_from(request)
    return protocol.SIZE.pack(len(value)) if not room else value if len(value) <= room else errno.ERANGE
