"""Serves past states as one read-only FUSE filesystem, which forks use as their lowest overlayfs layer.

The path `STATE/N` is root number N of a state. A state never changes, so the kernel may cache every answer.
The server reads the kernel's protocol itself so that it can refuse OPEN, after which cached files are read
with no request. pyfuse3 cannot do that, because its `read` is not told the inode.
"""

import base64
import errno
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from stat import S_IFDIR, S_ISDIR

from cowfs.errors import CowfsError
from cowfs.fs import protocol
from cowfs.fs.protocol import Feature, Opcode
from cowfs.past.state import PastFile, PastState, Stat, joined

_FOREVER = 10**9
_TOP = 1
_READ_AHEAD = 1 << 20
_MOST_WINDOWS = 16
_LARGEST_REQUEST = 1 << 17
_OVERLAYS_OWN = (b"trusted.overlay.", b"user.overlay.")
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


class ServedState:
    """A past state, and the nodes of it that the kernel has been given.

    `before_reading` is called with each directory before anything in it is first read.
    """

    def __init__(self, state: PastState, before_reading: Callable[[PastFile], None]) -> None:
        self.state, self.before_reading = state, before_reading
        self.node = 0  # of the directory that holds its roots
        self.nodes: dict[object, int] = {}
        self.listings: dict[int, list[PastFile]] = {}
        self.visited: set[int] = set()


class PastServer:
    """Answers the kernel on one thread. `add` and `remove` may be called from another."""

    def __init__(self, device: int, is_all_mine: bool) -> None:
        self._device = device
        # A user namespace maps only one user, and overlayfs cannot copy up a file of an unmapped owner.
        self._owner = (os.geteuid(), os.getegid()) if is_all_mine else None
        self._numbers = itertools.count(_TOP + 1)
        self._nodes: dict[int, tuple[ServedState, PastFile]] = {}
        # By node: the offsets last read from the daemon, and the blocks there. Between blocks are holes.
        self._windows: dict[int, tuple[range, list[tuple[int, bytes]]]] = {}
        self._handlers: dict[int, Callable[[ServedState, PastFile, int, bytes], Reply]] = {
            Opcode.LOOKUP: self._lookup,
            Opcode.READDIRPLUS: self._list,
            Opcode.READ: self._read,
            Opcode.READLINK: lambda served, entry, node, body: entry.target,
            Opcode.GETXATTR: self._get_xattr,
            Opcode.LISTXATTR: self._list_xattrs,
        }

    def add(self, served: ServedState) -> None:
        """Serves the state in the directory that is named by `served.node`."""
        served.node = next(self._numbers)
        self._nodes[served.node] = served, _DIRECTORY

    def remove(self, served: ServedState) -> None:
        for node in (served.node, *served.nodes.values()):
            del self._nodes[node]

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
        handler, known = self._handlers.get(opcode), self._nodes.get(node)
        if handler and known:
            try:
                return handler(*known, node, body)
            except (CowfsError, OSError) as error:
                path = joined(known[1].path, body[:-1]) if opcode == Opcode.LOOKUP else known[1].path
                known[0].state.note(path, str(error))
                return errno.EIO
        if opcode == Opcode.LOOKUP and node == _TOP:
            return self._entry(int(body[:-1]), _DIRECTORY) if body[:-1].isdigit() else errno.ENOENT
        if opcode == Opcode.GETATTR:
            described = self._entry(node, known[1] if known else _DIRECTORY)
            return protocol.ATTR_HEAD.pack(_FOREVER) + described[protocol.ENTRY_HEAD.size :]
        if opcode == Opcode.STATFS:
            return protocol.STATFS_OUT.pack(0, 0, 0, 0, 0, 4096, 255, 4096)
        if opcode == Opcode.INIT:
            _, _, read_ahead, offered = protocol.INIT_IN.unpack_from(body)
            version = protocol.MAJOR, protocol.MINOR
            return protocol.INIT_OUT.pack(*version, read_ahead, offered & _FEATURES, 64, 48, 4096, 1, 256)
        # After ENOSYS the kernel sends no more requests of that kind, so a handled kind must never get it.
        return errno.ENODATA if handler else errno.ENOSYS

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

    def _new_entry(self, served: ServedState, entry: PastFile) -> bytes:
        key = entry.identity if entry.info.st_nlink > 1 and not S_ISDIR(entry.info.st_mode) else entry.path
        if (node := served.nodes.get(key)) is None:
            node = served.nodes[key] = next(self._numbers)
            self._nodes[node] = served, entry
        return self._entry(node, self._nodes[node][1])

    @staticmethod
    def _visit(served: ServedState, directory: PastFile, node: int) -> None:
        if node not in served.visited:
            served.visited.add(node)
            served.before_reading(directory)

    def _lookup(self, served: ServedState, directory: PastFile, node: int, body: bytes) -> Reply:
        state, name = served.state, body[:-1]
        if node == served.node:
            root = next(state.ask([os.fsencode(state.description["roots"][int(name)]["name"])]), None)
            return self._new_entry(served, root) if root else errno.ENOENT
        self._visit(served, directory, node)
        if (child := state.child(directory, name)) is None:
            state.note(directory.path, directory.doubt)
            return _MISSING
        state.note(child.path, "" if S_ISDIR(child.info.st_mode) else child.doubt)
        return self._new_entry(served, child)

    def _list(self, served: ServedState, directory: PastFile, node: int, body: bytes) -> Reply:
        start, room, _, _ = protocol.IO_IN.unpack_from(body)
        if node not in served.listings:
            self._visit(served, directory, node)
            settled, unsure = served.state.listing(directory)
            served.listings[node] = [directory, directory, *settled, *served.state.ask(unsure)]
            served.state.note(directory.path, directory.doubt)
        entries = served.listings[node]
        records: list[bytes] = []
        for index in range(start, len(entries)):
            entry = entries[index]
            name = b"." * (index + 1) if index < 2 else entry.path.rpartition(b"/")[2]
            padded = name + bytes(-len(name) % 8)
            room -= protocol.ENTRY_OUT.size + protocol.DIRENT.size + len(padded)
            if room < 0:
                break
            # An entry that may be inaccurate is not cached, so that LOOKUP records a gap when it is used.
            described = _UNCACHED if index < 2 or entry.doubt else self._new_entry(served, entry)
            dirent = protocol.DIRENT.pack(
                entry.info.st_ino or 1, index + 1, len(name), entry.info.st_mode >> 12
            )
            records += described, dirent, padded
        return b"".join(records)

    def _read(self, served: ServedState, entry: PastFile, node: int, body: bytes) -> Reply:
        offset, size, _, _ = protocol.IO_IN.unpack_from(body)
        size = min(size, entry.info.st_size - offset)
        if entry.is_lost:
            return errno.EIO
        if size <= 0:
            return b""
        if (fd := served.state.open_live(entry)) is not None:
            try:
                with suppress(OSError):
                    data = os.pread(fd, size, offset)
                    if served.state.is_unchanged(entry, fd):
                        return data
            finally:
                os.close(fd)
        entry.live = None
        return self._read_from_daemon(served.state, entry, node, offset, size)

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

    def _get_xattr(self, served: ServedState, entry: PastFile, node: int, body: bytes) -> Reply:
        name = body[protocol.XATTR_IN.size : -1]
        if name.startswith(_OVERLAYS_OWN) or (value := served.state.xattrs(entry).get(name)) is None:
            return errno.ENODATA
        return _sized(value, body)

    def _list_xattrs(self, served: ServedState, entry: PastFile, node: int, body: bytes) -> Reply:
        return _sized(b"".join(name + b"\0" for name in served.state.xattrs(entry)), body)


def _sized(value: bytes, request: bytes) -> Reply:
    """Answers a request for xattrs, which asks only for the length if its buffer has no size."""
    room, _ = protocol.XATTR_IN.unpack_from(request)
    return protocol.SIZE.pack(len(value)) if not room else value if len(value) <= room else errno.ERANGE
