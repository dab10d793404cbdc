"""Whether two groups of processes are connected by a Unix socket or by TCP."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterable

# From linux/netlink.h, linux/sock_diag.h and linux/unix_diag.h. See sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_UDIAG_SHOW_PEER = 4
_UNIX_DIAG_PEER = 2
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBHIIIII")  # unix_diag_req
_REPLY_SIZE = 16  # unix_diag_msg, which the attributes follow
_ATTRIBUTE = struct.Struct("=HHI")  # a length, a type, and a value of four bytes


def sockets_of(pids: Iterable[int]) -> set[int]:
    """The inode numbers of the sockets that these processes have open."""
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:["):
                        found.add(int(target[8:-1]))
    return found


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
            reply, offset = diag.recv(4096), _HEADER.size + _REPLY_SIZE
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
