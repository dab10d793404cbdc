"""The user's side of the broker: asks root to run the calls that would otherwise run in this process."""

import contextlib
import json
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from cowfs import settings
from cowfs.daemon.system.locations import SystemWorkspace
from cowfs.errors import CowfsError
from cowfs.locate import Mount
from cowfs.protocol.connection import Connection

_ON_SUDOS_PATH = ("/usr/local/bin", "/usr/bin")
# Each connection costs the start of a Python, and `checkout` makes thousands of calls.
_connections: dict[str, Connection] = {}
_one_call_at_a_time = threading.Lock()


def enabling_command(workspace: str) -> str:
    """The `sudo cowfs enable` command to suggest. It may need a full path: sudo's PATH lacks ~/.local/bin."""
    launcher = shutil.which("cowfs")
    if launcher and os.path.dirname(launcher) in _ON_SUDOS_PATH:
        launcher = "cowfs"
    return shlex.join(
        ["sudo", *([launcher] if launcher else [sys.executable, "-m", "cowfs"]), "enable", workspace]
    )


def preferences(workspace: str) -> str:
    """The config file and the variables are read here, as the user. Root gets only their values."""
    return json.dumps({"settings": settings.for_a_root_daemon(workspace), "path": os.environ.get("PATH", "")})


def ask(
    system: SystemWorkspace,
    method: str,
    params: Mapping[str, object],
    on_progress: Callable[[int, int], None] | None = None,
) -> Any:
    with _one_call_at_a_time:
        connection = _connections.get(system.workspace)
        if connection is None or connection.was_closed():
            connection = _connections[system.workspace] = _connect(system)
        try:
            request = {"params": params, "preferences": preferences(system.workspace)}
            return connection.call(method, request, on_progress)
        except KeyboardInterrupt:
            _connections.pop(system.workspace).close()
            raise


def is_answering(system: SystemWorkspace) -> bool:
    with contextlib.suppress(CowfsError):
        _connect(system).close()
        return True
    return False


def _connect(system: SystemWorkspace) -> Connection:
    try:
        return Connection(Mount(system.workspace, system.broker_socket, 0))
    except CowfsError as error:
        if error.code != "dead_mount":
            raise
        raise CowfsError(
            "unavailable",
            f"root keeps the history of {system.workspace}, and its service is not running",
            f"`{enabling_command(system.workspace)}` starts it",
        ) from None
