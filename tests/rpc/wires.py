"""A bare connection to the control socket."""

import contextlib
import json
import os
import socket


def request(method, request_id=1, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def code_of(reply):
    return reply["error"]["data"]["code"] if "error" in reply else None


def _not_json(name):
    raise AssertionError(f"the reply holds {name}")


class Wire:
    def __init__(self, path, uid=None):
        """The kernel takes a peer's credentials as it connects."""
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(20)
        self._lines = self.socket.makefile("rb")
        own = os.geteuid()
        os.seteuid(own if uid is None else uid)
        try:
            self.socket.connect(path)
        except OSError:
            self.close()
            raise
        finally:
            os.seteuid(own)

    def send(self, message):
        line = message if isinstance(message, bytes) else json.dumps(message).encode()
        with contextlib.suppress(ConnectionError):  # A refusal may come before the last byte has gone.
            self.socket.sendall(line + b"\n")

    def receive(self):
        """None once the daemon has hung up."""
        with contextlib.suppress(ConnectionResetError):
            if line := self._lines.readline():
                return json.loads(line, parse_constant=_not_json)
        return None

    def ask(self, message):
        self.send(message)
        return self.receive()

    def call(self, method, **params):
        return self.ask(request(method, **params))

    def close(self):
        self._lines.close()
        self.socket.close()
