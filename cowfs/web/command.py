"""The `ui` command: listens on loopback, prints the address and opens it."""

import argparse
import json
import os
import signal
import socket
import threading
import webbrowser
from typing import NoReturn

from cowfs.errors import CowfsError

_LOOPBACK = "127.0.0.1"
_LARGEST_PORT = 65535


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CowfsError("usage", message, "`cowfs ui --help` lists what it takes")


def main(argv: list[str], directory: str) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from cowfs.web.app import create_server
        from cowfs.web.guard import Guard
    except ModuleNotFoundError as error:
        raise CowfsError(
            "unavailable",
            f"`cowfs ui` needs the extra `ui`: {error.name} is not installed",
            "in the cowfs checkout, `pip install '.[ui]'` adds it",
        ) from None
    from cowfs.web.workspace import Workspaces

    workspaces = Workspaces(directory)
    # A working directory inside the mount would keep it busy, here and in the browser that we start.
    os.chdir("/")
    listener = _listen(arguments.port)
    guard = Guard(listener.getsockname()[1])
    server = create_server(workspaces, guard, listener)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.json:
        print(json.dumps({"url": guard.url}), flush=True)
    else:
        print(
            f"Serving at {guard.url}\nAnyone with this address can read and restore. Ctrl-C stops.",
            flush=True,
        )
    if not arguments.no_open:
        threading.Thread(target=webbrowser.open, args=[guard.single_use_url()], daemon=True).start()
    server.run()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cowfs ui", description="Review turns and undo them in a browser.")
    parser.add_argument(
        "--port", type=_port, default=0, help=f"the port on {_LOOPBACK} (default: a free one)"
    )
    parser.add_argument("--no-open", action="store_true", help="only print the address")
    parser.add_argument("--json", action="store_true", help='print {"url": ...}')
    return parser


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > _LARGEST_PORT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LARGEST_PORT}")
    return int(text)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise CowfsError(
            "unavailable",
            f"cannot listen on {_LOOPBACK}:{port}: {os.strerror(error.errno or 0)}",
            "`cowfs ui` without --port picks a free one",
        ) from None
