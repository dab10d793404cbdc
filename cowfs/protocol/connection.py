"""One connection to a daemon. Like `locate`, it is on the hook's path and imports little."""

from __future__ import annotations

import _socket
import json
import os
import sys

from cowfs.errors import CowfsError
from cowfs.locate import Mount, find_mount, require_outside_forks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_UCRED_SIZE = 12
_MOST_TRIES = 4
_ONLY_READING = ("status", "version", "whoami", "log", "show", "diff", "cat", "blame", "tools", "check")


def _is_repeatable(method: str, params: Mapping[str, object]) -> bool:
    if method in ("begin", "step", "end"):
        return bool(params.get("key") or params.get("ref"))
    return method in _ONLY_READING or method in ("quarantine.list", "quarantine.cat")


class Connection:
    """Sends JSON-RPC calls over the control socket of one mount."""

    def __init__(self, mount: Mount, timeout: float | None = None) -> None:
        self.workspace = mount.workspace
        self._mount = mount
        self._timeout = timeout
        self._connect()

    def _connect(self) -> None:
        mount, timeout = self._mount, self._timeout
        # Any user can make a FUSE mount that names any socket. Root, serving a user, must not call that one.
        if os.environ.get("SERVED_SOCKET_OF_COWFS", mount.socket) != mount.socket:
            message = f"the mount over {mount.workspace} is not that of root's daemon"
            raise CowfsError("forbidden", message, "`fusermount3 -u` unmounts it")
        self._received = bytearray()
        self.was_hung_up_on = False
        self.left_unread = False  # the daemon went without reading the last request
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._socket.settimeout(timeout)
        try:
            self._socket.connect(mount.socket)
        except (ConnectionRefusedError, FileNotFoundError):
            self.close()
            require_outside_forks(mount.workspace)  # A fork hides the socket.
            raise CowfsError(
                "dead_mount",
                f"the cowfs daemon of {mount.workspace} does not answer at {mount.socket}",
                "`cowfs mount` clears a dead mount and starts the daemon again",
            ) from None
        except OSError as error:
            self.close()
            raise CowfsError(
                "forbidden" if isinstance(error, PermissionError) else "disconnected",
                f"cannot connect to {mount.socket}: {error.strerror or error}",
                "run cowfs as the user who mounted the workspace",
            ) from None
        credentials = self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _UCRED_SIZE)
        server_uid = int.from_bytes(credentials[4:8], sys.byteorder)
        if os.geteuid() not in (0, server_uid) and server_uid != 0:
            self.close()
            raise CowfsError(
                "forbidden",
                f"{mount.socket} is served by user {server_uid}",
                "run cowfs as the user who mounted the workspace",
            )

    def close(self) -> None:
        self._socket.close()

    def shut_down(self) -> None:
        """Hangs up. Unlike `close`, this wakes a thread that is waiting in `receive`."""
        if self._socket.fileno() >= 0:
            self._socket.shutdown(_socket.SHUT_RDWR)

    def was_closed(self) -> bool:
        """Whether the daemon hung up since the last call, as it does when it is unmounted."""
        import select

        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    def call(
        self,
        method: str,
        params: Mapping[str, object],
        on_progress: Callable[[int, int], None] | None = None,
    ) -> Any:
        """If the daemon dies meanwhile, the next one is asked, unless that might do something twice."""
        for _ in range(_MOST_TRIES - 1):
            try:
                return self._call_once(method, params, on_progress)
            except CowfsError:
                is_harmless = self.left_unread or _is_repeatable(method, params)
                if not (self.was_hung_up_on and is_harmless and self._reconnect()):
                    raise
        return self._call_once(method, params, on_progress)

    def _reconnect(self) -> bool:
        self.close()
        try:
            self._connect()
        except CowfsError:
            self.left_unread = True  # The call is safe to repeat, so the caller may treat it as never sent.
            return False
        return True

    def _call_once(
        self, method: str, params: Mapping[str, object], on_progress: Callable[[int, int], None] | None
    ) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n", _socket.MSG_NOSIGNAL)
        except BrokenPipeError:
            self.left_unread = True  # If the daemon refused us, its reason is waiting to be read.
        except OSError as error:
            raise self._lost(error) from None
        while "method" in (message := self.receive()):
            if on_progress and message["method"] == "progress":
                on_progress(message["params"]["done"], message["params"]["total"])
        if "error" in message:
            raise CowfsError(**message["error"]["data"])
        return message["result"]

    def receive(self) -> Any:
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            try:
                data = self._socket.recv(1 << 18)
            except OSError as error:
                # A Unix socket is reset only when its peer closes with data unread.
                self.left_unread |= isinstance(error, ConnectionResetError)
                self.was_hung_up_on = isinstance(error, ConnectionResetError)
                raise self._lost(error) from None
            if not data:
                self.was_hung_up_on = True
                raise self._lost("it closed the connection")
            self._received += data
        line = self._received[:end]
        del self._received[: end + 1]
        return json.loads(line)

    def _lost(self, cause: object) -> CowfsError:
        return CowfsError(
            "disconnected",
            f"lost the cowfs daemon of {self.workspace}: {cause}",
            "`cowfs status` says whether it still runs",
        )


def connect(directory: str, timeout: float | None = None) -> Connection:
    """Connects to the daemon of the workspace that holds `directory`, which must be a real path."""
    mount = find_mount(directory)
    if mount is None:
        raise CowfsError(
            "not_mounted",
            f"cowfs is not mounted over {directory}",
            "`cowfs mount` mounts it; `cowfs run -- COMMAND` does so for one command",
        )
    return Connection(mount, timeout)
