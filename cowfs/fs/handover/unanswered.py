"""The requests that a daemon has read and not yet answered, kept where the next daemon finds them.

Each request is read straight into shared memory, and one that has to wait is copied to a memfd. So this needs
no FUSE_NOTIFY_RESEND (Linux 6.9), and costs an ordinary request nothing.

Such a request may have been applied already. The kernel has held the locks of its directories and its file
ever since, so the real tree shows whether it was.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_ISGID, S_ISUID
from typing import NamedTuple

from cowfs.fs import protocol as wire
from cowfs.fs.passthrough import Caller, Found, Passthrough
from cowfs.fs.protocol import IN_HEADER, IO_IN, OUT_HEADER, Opcode
from cowfs.linux import libc
from cowfs.tree.nodes import KIND_MASK, ROOT_ID, Node, Tree

_COPY_NAME = "cowfs-request"
_INTERRUPT_BIT = 1
_NAME_OFFSETS: dict[int, int] = {
    Opcode.MKNOD: wire.MKNOD_IN.size,
    Opcode.MKDIR: wire.MKDIR_IN.size,
    Opcode.SYMLINK: 0,
    Opcode.LINK: wire.NUMBER.size,
}
_EXCHANGE_MARK = slice(12, 16)  # the padding of fuse_rename2_in


class UnansweredRequest(NamedTuple):
    """A copy of a FUSE request, with its header decoded."""

    opcode: int
    unique: int
    node_id: int
    caller: Caller
    message: bytearray

    @property
    def body(self) -> memoryview:
        return memoryview(self.message)[IN_HEADER.size :]


def parse(message: bytes | memoryview) -> UnansweredRequest:
    opcode, unique, node_id, uid, gid, thread = IN_HEADER.unpack_from(message)
    return UnansweredRequest(opcode, unique, node_id, (uid, gid, thread), bytearray(message))


def shared_buffer(fd: int, size: int) -> mmap.mmap:
    """Maps the request buffer.

    Its pages are populated in advance: a page fault while the daemon is being killed would make the kernel
    fail the request.
    """
    if os.fstat(fd).st_size < size:
        os.ftruncate(fd, size)
    return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def top_of_copy(link: str) -> int | None:
    """If a descriptor's `link` in /proc names a request's copy, the top node of its connection."""
    name, _, top = link.removesuffix(" (deleted)").partition(" ")
    return int(top or ROOT_ID) if name == f"/memfd:{_COPY_NAME}" else None


def copy(message: bytearray, top: int) -> int | None:
    """Copies a request to a memfd, to be closed once it is answered. None if no memfd can be made."""
    with contextlib.suppress(OSError):
        fd = libc.memfd_create(f"{_COPY_NAME} {top}".encode())
        with contextlib.suppress(OSError):
            os.set_inheritable(fd, True)  # A daemon may be about to exec the next.
            os.write(fd, message)
        return fd
    return None


def find(device: int, descriptors: Iterable[int], top: int) -> list[UnansweredRequest]:
    """The requests in these memfds that the kernel still waits for, oldest first."""
    found = {}
    for fd in descriptors:
        length = int.from_bytes(os.pread(fd, 4, 0), sys.byteorder)
        message = os.pread(fd, length, 0)
        if len(message) == length >= IN_HEADER.size:
            request = _normalised(parse(message), top)
            if _is_awaited(device, request.unique):
                found[request.unique] = request
    return [found[unique] for unique in sorted(found)]


def _normalised(request: UnansweredRequest, top: int) -> UnansweredRequest:
    """Does what `normalise` in shortcuts/loop.c does, in case the previous daemon died before that."""
    if request.opcode == Opcode.WRITE and IO_IN.unpack_from(request.body)[2] & wire.WRITE_CACHE:
        return request._replace(caller=(*request.caller[:2], 0))
    is_rename = request.opcode in (Opcode.RENAME, Opcode.RENAME2)
    if is_rename and wire.NUMBER.unpack_from(request.body) == (ROOT_ID,):
        wire.NUMBER.pack_into(request.body, 0, top)
    return request._replace(node_id=top) if request.node_id == ROOT_ID else request


def _is_awaited(device: int, unique: int) -> bool:
    """Whether the kernel still waits for an answer to the request.

    An empty reply to a request's interrupt has no effect, but fails with ENOENT if the request is finished.
    """
    if unique & _INTERRUPT_BIT:
        return False
    try:
        os.write(device, OUT_HEADER.pack(OUT_HEADER.size, 0, unique | _INTERRUPT_BIT))
    except FileNotFoundError:
        return False
    return True


def _rename_parts(request: UnansweredRequest) -> tuple[int, int, bytes, bytes]:
    """The new directory, the flags, the old name and the new."""
    body = request.body
    if request.opcode == Opcode.RENAME:
        (directory,), flags, start = wire.NUMBER.unpack_from(body), 0, wire.NUMBER.size
    else:
        (directory, flags), start = wire.RENAME2_IN.unpack_from(body), wire.RENAME2_IN.size
    name, new_name, *_ = bytes(body[start:]).split(b"\0")
    return directory, flags, name, new_name


def names(requests: Iterable[UnansweredRequest]) -> Iterator[tuple[int, bytes]]:
    """The names that the requests create or move, each with its directory's node id."""
    for request in requests:
        if request.opcode in (Opcode.RENAME, Opcode.RENAME2):
            directory, _, name, new_name = _rename_parts(request)
            yield from ((request.node_id, name), (directory, new_name))
        elif request.opcode in _NAME_OFFSETS:
            yield request.node_id, _name(request)


def _name(request: UnansweredRequest) -> bytes:
    return bytes(request.body[_NAME_OFFSETS[request.opcode] :]).partition(b"\0")[0]


def _mark_of(node: Node) -> bytes:
    return (node.id % 0xFFFFFFFF + 1).to_bytes(4)


def mark_exchange(body: memoryview, first: Node) -> None:
    """Notes in a RENAME_EXCHANGE request which file had the first name.

    Both names exist before and after an exchange, so the next daemon could not otherwise tell whether it
    happened.
    """
    body[_EXCHANGE_MARK] = _mark_of(first)


class RequestOutcomes:
    """Finds out whether the previous daemon applied a request. Callers hold the workspace's lock."""

    def __init__(self, fs: Passthrough, tree: Tree) -> None:
        self._fs = fs
        self._tree = tree

    def outcome(self, request: UnansweredRequest) -> Found | bytes | None:
        """What to answer if it was applied. None if it was not, or if applying it again does no harm."""
        body = request.body
        match request.opcode:
            case Opcode.MKNOD:
                mode, *_ = wire.MKNOD_IN.unpack_from(body)
                return self._made(request, mode)
            case Opcode.MKDIR:
                return self._made(request, S_IFDIR)
            case Opcode.SYMLINK:
                return self._made(request, S_IFLNK)
            case Opcode.LINK:
                found = self._at(request.node_id, _name(request))
                return found if found and (found[0].id,) == wire.NUMBER.unpack_from(body) else None
            case Opcode.UNLINK | Opcode.RMDIR:
                return None if self._at(request.node_id, bytes(body[:-1])) else b""
            case Opcode.RENAME | Opcode.RENAME2:
                return b"" if self._was_renamed(request) else None
            case Opcode.WRITE:
                return self._appended(self._fs.node(request.node_id), body)
            case Opcode.SETXATTR:
                key, _, value = bytes(body[wire.XATTR_IN.size :]).partition(b"\0")
                return b"" if self._xattrs(request).get(key) == value else None
            case Opcode.REMOVEXATTR:
                return None if bytes(body[:-1]) in self._xattrs(request) else b""
        return None

    def _at(self, directory_id: int, name: bytes) -> Found | None:
        try:
            return self._tree.lookup(self._fs.node(directory_id), name)
        except FileNotFoundError:
            return None

    def _xattrs(self, request: UnansweredRequest) -> dict[bytes, bytes]:
        return self._tree.xattrs(self._fs.node(request.node_id))

    def _made(self, request: UnansweredRequest, mode: int) -> Found | None:
        found = self._at(request.node_id, _name(request))
        if found is None:
            return None
        node, info = found
        if node.kind != mode & KIND_MASK or (node.kind == S_IFREG and info.st_size):
            return None
        uid, gid, _ = request.caller
        inherits_group = self._tree.stat(self._fs.node(request.node_id)).st_mode & S_ISGID
        gid = info.st_gid if inherits_group else gid
        privileges = mode & (S_ISUID | S_ISGID) & ~info.st_mode
        if os.geteuid() == 0 and (privileges or (info.st_uid, info.st_gid) != (uid, gid)):
            # The previous daemon died after it created the file and before it set the owner.
            full_mode = info.st_mode | privileges if privileges else None
            info = self._fs.setattr(request.caller, node, uid=uid, gid=gid, mode=full_mode)
        return node, info

    def _was_renamed(self, request: UnansweredRequest) -> bool:
        directory, flags, name, new_name = _rename_parts(request)
        moved = self._at(directory, new_name)
        if flags & libc.RENAME_EXCHANGE:
            return moved is not None and request.body[_EXCHANGE_MARK] == _mark_of(moved[0])
        return moved is not None and self._at(request.node_id, name) is None

    def _appended(self, node: Node, body: memoryview) -> bytes | None:
        """The reply to an append that was applied, or None.

        Repeating any other write is harmless, but a repeated append would land at the file's new end.
        """
        offset, length, flags, open_flags = IO_IN.unpack_from(body)
        size, data = self._tree.stat(node).st_size, bytes(body[IO_IN.size :])
        if flags & wire.WRITE_CACHE or not open_flags & os.O_APPEND or size <= offset:
            return None
        there = self._fs.read(node, offset, length)
        if data in (there, self._fs.read(node, max(offset, size - length), length)):
            return wire.SIZE.pack(length)
        if data.startswith(there):
            node.end_has_moved = False  # Only part was written, so write it again at the same offset.
        return None
