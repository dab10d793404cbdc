"""Finds the sockets that processes have open, what they are connected to, and where they are bound."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cowfs.linux import processes

# From linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h. See sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST, _NLM_F_DUMP = 1, 0x300
_UDIAG_SHOW_NAME_AND_VFS, _UDIAG_SHOW_PEER = 3, 4
_UNIX_DIAG_NAME, _UNIX_DIAG_VFS, _UNIX_DIAG_PEER = 0, 1, 2
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBHIIIII")  # unix_diag_req
_REPLY = struct.Struct("=4xI8x")  # unix_diag_msg, which the attributes follow
_ATTRIBUTE = struct.Struct("=HHI")  # a length, a type, and a value of four bytes


def sockets_of(pids: Iterable[int]) -> set[int]:
    """The inode numbers of the sockets that these processes have open."""
    links = (link for pid in pids for _, link in processes.descriptors(pid))
    return {int(link[8:-1]) for link in links if link.startswith("socket:[")}


def peers_of(sockets: set[int]) -> set[int]:
    """The inode numbers of the other ends, where those are in this network namespace."""
    return (_unix_peers(sockets) | _tcp_peers(sockets)) - {0} if sockets else set()


def _unix_peers(sockets: set[int]) -> set[int]:
    found = set()
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as diag,
    ):
        header = _HEADER.pack(_HEADER.size + _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        for inode in sockets:
            request = (socket.AF_UNIX, 0, 0, _ALL_STATES, inode, _UDIAG_SHOW_PEER, _NO_COOKIE, _NO_COOKIE)
            diag.send(header + _REQUEST.pack(*request))
            reply, offset = diag.recv(4096), _HEADER.size + _REPLY.size
            # For a socket of another family, the reply is an error message.
            if (
                _HEADER.unpack_from(reply)[1] == _SOCK_DIAG_BY_FAMILY
                and len(reply) >= offset + _ATTRIBUTE.size
            ):
                _, kind, peer = _ATTRIBUTE.unpack_from(reply, offset)
                if kind == _UNIX_DIAG_PEER:
                    found.add(peer)
    return found


def _tcp_peers(sockets: set[int]) -> set[int]:
    """The two ends are paired by their ports, since one may be IPv4 and the other IPv6."""
    by_ports = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as file:
            for fields in map(str.split, list(file)[1:]):
                by_ports[fields[1][-4:], fields[2][-4:]] = int(fields[9])
    return {
        by_ports.get((remote, local), 0) for (local, remote), inode in by_ports.items() if inode in sockets
    }


class BoundSocket(NamedTuple):
    """The file that a Unix socket is bound to."""

    name: str  # as it was given to bind(2), so perhaps relative
    device: int
    inode: int  # only its low 32 bits


def bound_sockets() -> Iterator[tuple[str, BoundSocket]]:
    """Each bound Unix socket, with the text of its link in /proc/PID/fd.

    This uses sock_diag, because /proc/net/unix gives no device and so cannot tell a mount from what is
    underneath.
    """
    for message in _socket_table():
        attributes, offset = {}, _REPLY.size
        while offset < len(message):
            length, kind = struct.unpack_from("=HH", message, offset)
            attributes[kind] = message[offset + 4 : offset + length]
            offset += (length + 3) & ~3
        if _UNIX_DIAG_VFS in attributes and _UNIX_DIAG_NAME in attributes:
            inode, device = struct.unpack("=II", attributes[_UNIX_DIAG_VFS])
            name = os.fsdecode(attributes[_UNIX_DIAG_NAME].rstrip(b"\0"))
            link = f"socket:[{_REPLY.unpack_from(message)[0]}]"
            yield link, BoundSocket(name, os.makedev(device >> 20, device & 0xFFFFF), inode)


def _socket_table() -> Iterator[bytes]:
    """The unix_diag message of every Unix socket. Empty on a kernel without unix_diag."""
    request = _REQUEST.pack(socket.AF_UNIX, 0, 0, _ALL_STATES, 0, _UDIAG_SHOW_NAME_AND_VFS, 0, 0)
    header = _HEADER.pack(
        _HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST | _NLM_F_DUMP, 0, 0
    )
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += (length + 3) & ~3
