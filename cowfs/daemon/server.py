"""The control socket: JSON-RPC 2.0, one message a line."""

import contextlib
import dataclasses
import errno
import json
import logging
import math
import os
import queue
import re
import select
import socket
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import cowfs
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.review.masking import masked_at_once
from cowfs.rpc.dispatch import Dispatcher
from cowfs.workspace.workspace import Peer, forbidden

MAX_MESSAGE = 1 << 20
MAX_NESTING = 16
MAX_BATCH = 32
MAX_CONNECTIONS = 64
MAX_UNREAD_EVENTS = 1000
SEND_TIMEOUT_SECONDS = 30
_PROGRESS_SECONDS = 0.1
_LONGEST_SOCKET_PATH = 107
_RECEIVE_BYTES = 1 << 16
_RPC_CODES = {
    "bad_request": -32600,
    "too_large": -32600,
    "unknown_method": -32601,
    "usage": -32602,
    "internal": -32603,
}
_PARSE_ERROR = -32700
_TOKENS = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]', re.DOTALL)
_SHAPE = 'send one line such as {"jsonrpc":"2.0","id":1,"method":"status"}'

log = logging.getLogger(__name__)


class Malformed(CowfsError):
    """A message that is not a valid JSON-RPC request."""

    def __init__(self, message: str, rpc_code: int = -32600, code: str = "bad_request") -> None:
        super().__init__(code, message, _SHAPE)
        self.rpc_code = rpc_code


def _finite(text: str) -> float:
    """NaN and Infinity are not JSON, and 1e999 could not be sent back as an id."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:30]} is not a finite number")
    return number


def decode(line: bytes) -> Any:
    depth = 0
    if line.count(b"[") + line.count(b"{") > MAX_NESTING:
        for token in _TOKENS.finditer(line):
            depth += (token[0] in b"[{") - (token[0] in b"]}")
            if depth > MAX_NESTING:
                raise Malformed(f"the message nests deeper than {MAX_NESTING} levels", code="too_large")
    try:
        message = json.loads(line.decode("utf-8-sig"), parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise Malformed(f"the message is not JSON: {error}", _PARSE_ERROR) from None
    if isinstance(message, list) and len(message) > MAX_BATCH:
        raise Malformed(f"the batch has more than {MAX_BATCH} requests", code="too_large")
    return message


def unpack(request: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(request, dict) or not isinstance(request.get("method"), str):
        raise Malformed("the message is not a JSON-RPC request: it needs a method")
    params = {} if request.get("params") in (None, []) else request["params"]
    if not isinstance(params, dict):
        raise CowfsError("usage", "params must be an object", "pass parameters by name")
    return request["method"], params


def failure(request_id: object, error: CowfsError) -> dict[str, Any]:
    code = error.rpc_code if isinstance(error, Malformed) else _RPC_CODES.get(error.code, -32000)
    body = {"code": code, "message": error.message, "data": error.as_json()}
    return {"jsonrpc": "2.0", "id": request_id, "error": body}


def line_of(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def listen(path: str, owner: int | None) -> socket.socket:
    def refuse(cause: object) -> CowfsError:
        hint = "set COWFS_SOCKET to a short path in a directory of yours"
        return CowfsError("mount_failed", f"cannot make the control socket {path}: {cause}", hint)

    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise refuse(f"the path is longer than {_LONGEST_SOCKET_PATH} bytes")
    listener = socket.socket(socket.AF_UNIX)
    try:
        if os.path.lexists(path):
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) != errno.ECONNREFUSED:
                    raise refuse("it is in use")
            os.unlink(path)
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(path)
        if owner is not None:
            os.chown(path, owner, -1, follow_symlinks=False)
        listener.listen(MAX_CONNECTIONS * 2)
    except OSError as error:
        raise refuse(error.strerror) from None
    return listener


def _until_readable(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    poller.poll()


class Caller:
    """The server's side of one connection: reads request lines, and sends replies and notifications."""

    def __init__(self, connection: socket.socket) -> None:
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        connection.settimeout(SEND_TIMEOUT_SECONDS)
        self.peer = Peer(pid, uid, has_gone=lambda: self.wait_until_hung_up(0))
        self.is_busy = False
        self.has_called = False
        self._socket = connection
        self._sending = threading.Lock()
        self._notifications: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._notifier: threading.Thread | None = None
        self._progress_due = 0.0

    def lines(self) -> Iterator[bytes]:
        pending = bytearray()
        while True:
            _until_readable(self._socket)
            data = self._socket.recv(_RECEIVE_BYTES)
            pending += data or b"\n"
            *lines, pending = pending.split(b"\n") if b"\n" in data or not data else [pending]
            for line in (*lines, pending):
                if len(line) > MAX_MESSAGE:
                    raise Malformed(f"the message is longer than {MAX_MESSAGE} bytes", code="too_large")
                if line is not pending and line.strip():
                    yield bytes(line)
            if not data:
                return

    def send(self, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def start_notifying(self) -> None:
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS
        if self._notifier is None:
            self._notifier = threading.Thread(target=self._send_notifications, daemon=True)
            self._notifier.start()

    def notify(self, method: str, params: object) -> None:
        """Queues a notification. It never blocks, because its callers hold the workspace's lock."""
        if self._notifications.qsize() < MAX_UNREAD_EVENTS:
            self._notifications.put(line_of({"jsonrpc": "2.0", "method": method, "params": params}))
        else:
            self._hang_up()

    def report_progress(self, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._progress_due:
            self._progress_due = now + _PROGRESS_SECONDS
            self.notify("progress", {"done": done, "total": total})

    def _send_notifications(self) -> None:
        try:
            while line := self._notifications.get():
                self.send(line)
        except OSError:
            self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def wait_until_hung_up(self, milliseconds: int | None = None) -> bool:
        """socat may close only its sending side. POLLHUP comes once both are shut."""
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(milliseconds))

    def close(self) -> None:
        if self._notifier:
            self._hang_up()
            self._notifications.put(b"")
            self._notifier.join()
        self._socket.close()


class Server:
    """Accepts connections and answers them.

    Each connection has a thread, since nearly every call waits for a lock or for the mount.
    """

    def __init__(self, dispatcher: Dispatcher, listener: socket.socket) -> None:
        self._dispatcher = dispatcher
        self._workspace = dispatcher.workspace
        self._listener = listener
        self._clients: set[Caller] = set()
        self._subscribers: set[Caller] = set()
        self._accepting = threading.Lock()
        self.around_calls: Callable[[], None] = lambda: None  # called before each, and after it
        self._workspace.open_turns.listeners.append(self._on_event)

    def is_busy(self) -> bool:
        return any(client.is_busy for client in self._clients.copy())

    def drain(self, timeout: float) -> None:
        """Stops accepting, and waits for the calls in progress. New connections queue for the successor."""
        self._accepting.acquire(timeout=timeout)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(
            c.is_busy or not c.has_called for c in self._clients.copy()
        ):
            time.sleep(0.002)

    def accept(self) -> None:
        _until_readable(self._listener)
        with self._accepting:
            self._start_serving(Caller(self._listener.accept()[0]))

    def _start_serving(self, client: Caller) -> None:
        try:
            self._admit(client.peer)
            self._clients.add(client)
            threading.Thread(target=self._serve_connection, args=(client,), daemon=True).start()
        except Exception as error:
            self._clients.discard(client)
            with contextlib.closing(client), contextlib.suppress(OSError):
                if not isinstance(error, CowfsError):
                    raise
                client.send(line_of(failure(None, error)))

    def _on_event(self, event: str, ref: str, label: str, session: str) -> None:
        for client in self._subscribers.copy():
            label = masked_at_once(self._workspace, label)
            told = (
                {"label": "", "session": ""} if client.peer.is_guest else {"label": label, "session": session}
            )
            client.notify("event", {"event": event, "time": time.time(), "ref": ref or None, **told})

    def _admit(self, peer: Peer) -> None:
        guest = self._workspace.settings.guest_uid
        user = served_user.user()
        if peer.uid not in (0, os.geteuid(), guest, user and user.uid):
            raise forbidden(f"user {peer.uid} may not use this workspace's socket")
        if sum(each.peer.uid == peer.uid for each in self._clients.copy()) >= MAX_CONNECTIONS:
            raise CowfsError(
                "too_large", f"{MAX_CONNECTIONS} connections are open already", "close some, and try again"
            )
        if peer.uid == guest:
            peer.is_guest = guest not in (0, os.geteuid()) or self._workspace.sessions.is_in_a_guests_run(
                peer.pid
            )
            peer.scope = self._workspace.sessions.guest_scope(peer.pid) if peer.is_guest else None

    def _serve_connection(self, client: Caller) -> None:
        try:
            self._answer_lines(client)
            if client in self._subscribers:
                client.wait_until_hung_up()
        except OSError:
            pass
        except Exception:
            log.exception("a connection failed")
        finally:
            self._subscribers.discard(client)
            self._clients.discard(client)
            client.close()

    def _answer_lines(self, client: Caller) -> None:
        try:
            for line in client.lines():
                client.is_busy = client.has_called = True
                self.around_calls()
                if reply := self._reply_to(client, line):
                    client.send(reply)
                client.is_busy = False
                self.around_calls()
        except Malformed as error:
            client.send(line_of(failure(None, error)))

    def _reply_to(self, client: Caller, line: bytes) -> bytes:
        try:
            message = decode(line)
        except CowfsError as error:
            return line_of(failure(None, error))
        if isinstance(message, list) and message:
            replies = [reply for request in message if (reply := self._call(client, request))]
            return line_of(replies) if replies else b""
        reply = self._call(client, message)
        return line_of(reply) if reply else b""

    def _call(self, client: Caller, request: Any) -> dict[str, Any] | None:
        request_id = request.get("id") if isinstance(request, dict) else None
        try:
            method, params = unpack(request)
            if method == "events":
                client.start_notifying()
                self._subscribers.add(client)
                result = {}
            elif method == "version":
                result = {"version": cowfs.__version__}
            else:
                peer = client.peer
                if params.get("progress"):
                    client.start_notifying()
                    peer = dataclasses.replace(peer, progress=client.report_progress)
                result = self._dispatcher.call(peer, method, params)
            reply = {"jsonrpc": "2.0", "id": request_id, "result": result}
        except Malformed as error:
            return failure(request_id, error)
        except CowfsError as error:
            reply = failure(request_id, error)
        except Exception as error:
            log.exception("a call failed")
            hint = f"this is a bug in cowfs; {self._workspace.store.directory}/daemon.log has the details"
            reply = failure(request_id, CowfsError("internal", f"the call failed: {error!r}", hint))
        return reply if "id" in request else None
