"""Answers one connection to the broker, as root. The connection is its standard input.

It speaks the control socket's protocol. A request's `params` hold the method's own `params`, and the user's
`preferences`. No request names a workspace or a store: those come from root's record.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import msgspec

from cowfs.daemon import launch, offline, server
from cowfs.daemon.system import locations, unit
from cowfs.daemon.system.locations import SystemWorkspace
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.locate import find_mount
from cowfs.store import registry
from cowfs.store.directory import Lock, Locked
from cowfs.upkeep import chunking


class _Request(msgspec.Struct):
    params: dict[str, Any] = {}
    preferences: str = "{}"


class _Mount(msgspec.Struct):
    flags: dict[str, Any] = {}
    transient: bool = False


def _answer(system: SystemWorkspace, caller: server.Caller, method: str, request: _Request) -> Any:
    os.environ[served_user.PREFERENCES_VARIABLE] = request.preferences
    with open(system.folder / "state/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if method == "disable" else fcntl.LOCK_SH)
        if not (system.folder / "record").exists():
            raise CowfsError("no_workspace", f"{system.workspace} has just been disabled", "run it again")
        if method == "disable":
            return _disable(system)
        if method == "mount":
            given = msgspec.convert(request.params, _Mount)
            return launch.mount(system.workspace, given.flags, transient=given.transient)
        on_progress = None
        if request.params.get("progress"):
            caller.start_notifying()
            on_progress = caller.report_progress
        return offline.call(system.workspace, None, method, request.params, on_progress, caller.peer)


def _disable(system: SystemWorkspace) -> dict[str, list[str]]:
    """Gives the history to the user, and removes everything else."""
    if (mount := find_mount(system.workspace)) and mount.workspace == system.workspace:
        raise CowfsError("busy", f"{system.workspace} is mounted", "`cowfs unmount` it first")
    # A deleted file that the store still holds whole has its old owner, and the user could not read it.
    with contextlib.suppress(CowfsError), offline.unmounted(system.workspace, None) as workspace:
        chunking.chunk_everything(workspace, "all")
    stores = [
        _give_to_the_user(Path(store), served_user.User.with_uid(system.uid)) for store in registry.stores()
    ]
    unit.remove(system.workspace)
    os.unlink(system.broker_socket)
    os.kill(os.getppid(), signal.SIGTERM)
    shutil.rmtree(system.folder)
    return {"stores": stores}


def _give_to_the_user(store: Path, user: served_user.User) -> str:
    """The user can reach the store only once it is moved, and root never opens it again."""
    try:
        lock = Lock(str(store))
    except Locked:
        raise CowfsError("busy", f"the store {store} is in use", "wait, then disable it again") from None
    try:
        for path in (store, *store.iterdir()):
            os.chown(path, user.uid, user.gid, follow_symlinks=False)
        returned = locations.HOME / f"returned-to-{user.uid}"
        returned.mkdir(0o700, exist_ok=True)
        os.chown(returned, user.uid, user.gid)
        return str(store.rename(returned / f"{store.name}-{os.urandom(4).hex()}"))
    finally:
        lock.release()


def main(folder: str) -> None:
    system = locations.load(folder)
    caller = server.Caller(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    broker = os.getppid()
    with contextlib.closing(caller), contextlib.suppress(OSError, CowfsError):
        for line in caller.lines():
            request_id = None
            try:
                message = server.decode(line)
                method, params = server.unpack(message)
                request_id = message.get("id")
                if os.getppid() != broker:
                    return
                result = _answer(system, caller, method, msgspec.convert(params, _Request))
                reply = {"jsonrpc": "2.0", "id": request_id, "result": result}
            except CowfsError as error:
                reply = server.failure(request_id, error)
            except (OSError, ValueError, TypeError, msgspec.ValidationError) as error:
                hint = f"`journalctl -u {unit.unit_name(system.workspace)}` may say more"
                reply = server.failure(
                    request_id, CowfsError("unavailable", f"the call failed: {error}", hint)
                )
            caller.send(server.line_of(reply))


if __name__ == "__main__":
    main(sys.argv[1])
