"""The `ui` command: listens on loopback, prints the address and opens it."""

import json
import os
import signal
import socket
import threading
import webbrowser

from cowfs.errors import CowfsError

_LOOPBACK = "127.0.0.1"


def serve(directory: str, port: int, *, open_browser: bool, as_json: bool) -> int:
    try:
        from cowfs.web.app import create_server
        from cowfs.web.guard import Guard
    except ModuleNotFoundError as error:
        raise CowfsError(
            "unavailable",
            f"`cowfs ui` needs the extra `ui`: {error.name} is not installed",
            "in the cowfs checkout, `pip install '.[ui]'` adds it",
        ) from None
    from cowfs.web.workspace import OpenWorkspaces

    workspaces = OpenWorkspaces(directory)
    # A working directory inside the mount would keep it busy, here and in the browser that we start.
    os.chdir("/")
    listener = _listen(port)
    guard = Guard(listener.getsockname()[1])
    server = create_server(workspaces, guard, listener)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if as_json:
        print(json.dumps({"url": guard.url}), flush=True)
    else:
        print(
            f"Serving at {guard.url}\nAnyone with this address can read and restore. Ctrl-C stops.",
            flush=True,
        )
    if open_browser:
        threading.Thread(target=webbrowser.open, args=[guard.single_use_url()], daemon=True).start()
    server.run()
    return 0


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise CowfsError(
            "unavailable",
            f"cannot listen on {_LOOPBACK}:{port}: {os.strerror(error.errno or 0)}",
            "`cowfs ui` without --port picks a free one",
        ) from None
