"""Messages between a command's parent, the fork server and its mounter: a line of JSON, with descriptors."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from cowfs.errors import CowfsError

_MOST_DESCRIPTORS = 253  # SCM_MAX_FD


def send(channel: socket.socket, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
    line = json.dumps(message).encode() + b"\n"
    socket.send_fds(channel, [line[:1]], fds)
    channel.sendall(line[1:], socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raises ConnectionError if the other side has gone, and the CowfsError that it sent, if any."""
    data, fds, _, _ = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)
    for fd in fds:
        os.set_inheritable(fd, False)
    line = bytearray(data)
    while data and not line.endswith(b"\n"):
        line += (data := channel.recv(1 << 16))
    if not data:
        raise ConnectionResetError
    message = json.loads(line)
    if "error" in message:
        raise CowfsError(**message["error"])
    return message, fds
