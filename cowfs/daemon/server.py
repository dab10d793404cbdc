"""The control socket: JSON-RPC 2.0, one message a line."""

import contextlib
import errno
import json
import logging
import math
import os
import re
import socket
import stat
import struct
import time
from collections import Counter
from typing import Any

import trio

from cowfs.errors import CowfsError
from cowfs.service.dispatch import Service
from cowfs.service.workspace import Peer, forbidden

MAX_MESSAGE = 1 << 20
MAX_NESTING = 16
MAX_BATCH = 32
MAX_CONNECTIONS = 64
MAX_UNREAD_EVENTS = 1000
SEND_PATIENCE_SECONDS = 30
_PROGRESS_SECONDS = 0.1
_LONGEST_SOCKET_PATH = 107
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


def _failure(request_id: object, error: CowfsError) -> dict[str, Any]:
    code = error.rpc_code if isinstance(error, Malformed) else _RPC_CODES.get(error.code, -32000)
    body = {"code": code, "message": error.message, "data": error.as_json()}
    return {"jsonrpc": "2.0", "id": request_id, "error": body}


def _line(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def listen(path: str, guest: int | None) -> socket.socket:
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
        if guest is not None:
            os.chown(path, guest, -1, follow_symlinks=False)
        listener.listen(MAX_CONNECTIONS * 2)
    except OSError as error:
        raise refuse(error.strerror) from None
    return listener


class _Client:
    def __init__(self, stream: trio.SocketStream, peer: Peer) -> None:
        self.stream = stream
        self.peer = peer
        self._sending = trio.Lock()
        self.notifications, self._queued = trio.open_memory_channel[bytes](MAX_UNREAD_EVENTS)
        self.scope = trio.CancelScope()

    async def send(self, data: bytes) -> None:
        with trio.fail_after(SEND_PATIENCE_SECONDS):
            async with self._sending:
                await self.stream.send_all(data)

    def notify(self, method: str, params: object) -> None:
        try:
            self.notifications.send_nowait(_line({"jsonrpc": "2.0", "method": method, "params": params}))
        except trio.WouldBlock:
            self.scope.cancel()

    async def send_notifications(self) -> None:
        async for line in self._queued:
            await self.send(line)


class Server:
    def __init__(self, service: Service, listener: socket.socket) -> None:
        self._service = service
        self._workspace = service.workspace
        self._listener = trio.socket.from_stdlib_socket(listener)
        self._connections: Counter[int] = Counter()
        self._subscribers: set[_Client] = set()
        self._threads = trio.CapacityLimiter(MAX_CONNECTIONS * 3)
        self.calls_under_way = 0

    async def serve(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._workspace.ledger.listeners.append(self._on_event)
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    connection, _ = await self._listener.accept()
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error)
                    await trio.sleep(0.1)
                else:
                    nursery.start_soon(self._converse, trio.SocketStream(connection))

    def _on_event(self, event: str, ref: str, label: str, session: str) -> None:
        if self._subscribers:
            message = {
                "event": event,
                "time": time.time(),
                "ref": ref or None,
                "label": label,
                "session": session,
            }
            self._token.run_sync_soon(self._broadcast, message)

    def _broadcast(self, event: dict[str, Any]) -> None:
        for client in self._subscribers:
            client.notify("event", {**event, "label": "", "session": ""} if client.peer.is_guest else event)

    def _admit(self, peer: Peer) -> None:
        guest = self._workspace.settings.guest_uid
        if peer.uid not in (0, os.geteuid(), guest):
            raise forbidden(f"user {peer.uid} may not use this workspace's socket")
        if self._connections[peer.uid] > MAX_CONNECTIONS:
            raise CowfsError(
                "too_large", f"{MAX_CONNECTIONS} connections are open already", "close some, and try again"
            )
        if peer.uid == guest:
            peer.is_guest = guest not in (0, os.geteuid()) or self._workspace.is_in_a_guests_run(peer.pid)

    async def _converse(self, stream: trio.SocketStream) -> None:
        pid, uid, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        client = _Client(stream, Peer(pid, uid))
        self._connections[uid] += 1
        try:
            with client.scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(client.send_notifications)
                    try:
                        self._admit(client.peer)
                        await self._answer_lines(client)
                    except CowfsError as error:
                        await client.send(_line(_failure(None, error)))
                    if client in self._subscribers:
                        await self._until_hung_up(client)
                    nursery.cancel_scope.cancel()
        except* (trio.BrokenResourceError, trio.TooSlowError, OSError):
            pass
        except* Exception:
            log.exception("a connection failed")
        finally:
            self._connections[uid] -= 1
            self._subscribers.discard(client)
            stream.socket.close()

    @staticmethod
    async def _until_hung_up(client: _Client) -> None:
        """socat may close only its sending side. An empty send fails once it is gone altogether."""
        while True:
            await client.stream.socket.send(b"", socket.MSG_NOSIGNAL)
            await trio.sleep(1)

    async def _answer_lines(self, client: _Client) -> None:
        pending = bytearray()
        while True:
            data = await client.stream.receive_some()
            pending += data or b"\n"
            *lines, pending = pending.split(b"\n") if b"\n" in data or not data else [pending]
            for line in (*lines, pending):
                if len(line) > MAX_MESSAGE:
                    raise Malformed(f"the message is longer than {MAX_MESSAGE} bytes", code="too_large")
                if line is not pending and line.strip():
                    await self._answer(client, bytes(line))
            if not data:
                return

    async def _answer(self, client: _Client, line: bytes) -> None:
        self.calls_under_way += 1
        try:
            if reply := await trio.to_thread.run_sync(self._reply_to, client, line, limiter=self._threads):
                await client.send(reply)
        finally:
            self.calls_under_way -= 1

    def _reply_to(self, client: _Client, line: bytes) -> bytes:
        try:
            message = decode(line)
        except CowfsError as error:
            return _line(_failure(None, error))
        if isinstance(message, list) and message:
            replies = [reply for request in message if (reply := self._call(client, request))]
            return _line(replies) if replies else b""
        reply = self._call(client, message)
        return _line(reply) if reply else b""

    def _call(self, client: _Client, request: Any) -> dict[str, Any] | None:
        request_id = request.get("id") if isinstance(request, dict) else None
        try:
            method, params = unpack(request)
            if method == "events":
                trio.from_thread.run_sync(self._subscribers.add, client)
                result = {}
            else:
                peer = client.peer
                if params.get("progress"):
                    peer = Peer(peer.pid, peer.uid, peer.is_guest, _Progress(client, self._token))
                result = self._service.call(peer, method, params)
            reply = {"jsonrpc": "2.0", "id": request_id, "result": result}
        except Malformed as error:
            return _failure(request_id, error)
        except CowfsError as error:
            reply = _failure(request_id, error)
        except Exception as error:
            log.exception("a call failed")
            hint = f"this is a bug in cowfs; {self._workspace.store.directory}/daemon.log has the details"
            reply = _failure(request_id, CowfsError("internal", f"the call failed: {error!r}", hint))
        return reply if "id" in request else None


class _Progress:
    def __init__(self, client: _Client, token: trio.lowlevel.TrioToken) -> None:
        self._client = client
        self._token = token
        self._due = time.monotonic() + _PROGRESS_SECONDS

    def __call__(self, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _PROGRESS_SECONDS
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._client.notify, "progress", {"done": done, "total": total})
