"""Starts and stops daemons. This runs in the caller's process, and does not import the daemon's code."""

import contextlib
import dataclasses
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, cast

from cowfs import settings
from cowfs.daemon import enabled
from cowfs.daemon.handover import next_command
from cowfs.daemon.system import broker_client, locations
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.linux import unmount as kernel
from cowfs.locate import Mount, find_mount, is_within, mounts
from cowfs.protocol import api
from cowfs.protocol.connection import Connection


def is_alive(mount: Mount) -> bool:
    try:
        Connection(mount).close()
    except CowfsError as error:
        if error.code != "dead_mount":
            raise
        return False
    return True


def _still_served(mount: Mount) -> bool:
    """Whether a daemon still answers the kernel, as it does if only its socket file was deleted.

    The probe is statvfs, which the kernel never caches, and it runs in a child because it may hang.
    """
    probe = "import os, sys; os.statvfs(sys.argv[1])"
    process = subprocess.Popen(
        [sys.executable, "-IS", "-c", probe, mount.workspace], cwd="/", stderr=subprocess.DEVNULL
    )
    try:
        return process.wait(2) == 0
    except subprocess.TimeoutExpired:
        return False


def clear_dead_mount(mount: Mount) -> None:
    if _still_served(mount):
        raise CowfsError(
            "disconnected",
            f"{mount.workspace} is still served, but its socket {mount.socket} is out of reach",
            "run cowfs where it was mounted, or stop its daemon with SIGTERM and mount again",
        )
    kernel.abort_connection(mount.workspace, mount.device)
    if any(each.device == mount.device for each in mounts()):
        kernel.unmount(mount.workspace, lazily=True)


def refuse_if_mounted(workspace: str) -> None:
    for mount in mounts():
        if is_within(workspace, mount.workspace) or is_within(mount.workspace, workspace):
            where = "" if mount.workspace == workspace else f", which overlaps {workspace}"
            raise CowfsError(
                "already_mounted",
                f"cowfs is already mounted over {mount.workspace}{where}",
                f"only one can be mounted; `cowfs unmount {shlex.quote(mount.workspace)}` ends that one"
                if where
                else "`cowfs status` shows it; `cowfs unmount` it first to change its settings",
            )


def clear_the_way(directory: str) -> str:
    """Clears a dead mount over the directory, refuses a live one, and returns the real path."""
    workspace = os.path.realpath(directory)
    if (system := locations.holding(workspace)) and system.workspace == workspace:
        raise served_user.refusal("a daemon in the foreground")  # It would start a second history.
    if (mount := find_mount(workspace)) and not is_alive(mount):
        clear_dead_mount(mount)
    refuse_if_mounted(workspace)
    return workspace


def _launch(
    directory: str, flags: Mapping[str, object], transient: bool, detach: bool
) -> tuple[subprocess.Popen[bytes], api.Status]:
    workspace = clear_the_way(directory)
    request = {
        "workspace": workspace,
        "settings": dataclasses.asdict(settings.load(workspace, flags)),
        "flags": {name: value for name, value in flags.items() if value is not None},
        "is_transient": transient,
    }
    # -P, and "/" for a directory: nothing that the agent can write is on the daemon's import path.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "cowfs.daemon", workspace],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if detach else None,
        cwd="/",
        env={**os.environ, "COWFS_HOME": settings.state_home()},
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    with process.stdin, contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(request).encode())
    with process.stdout:
        *output, answer = process.stdout.read().splitlines() or [b""]
    if answer.startswith(b'{"status"'):
        return process, json.loads(answer)["status"]
    process.wait()
    if answer.startswith(b'{"error"'):
        raise CowfsError(**json.loads(answer)["error"])
    cause = os.fsdecode(answer or b"".join(output[-1:])) or f"status {process.returncode}"
    raise CowfsError(
        "mount_failed",
        f"the cowfs daemon did not start: {cause}",
        "`cowfs doctor` says what this machine lacks",
    )


def start(
    directory: str, flags: Mapping[str, object], *, transient: bool = False, detach: bool = True
) -> subprocess.Popen[bytes]:
    """Returns the daemon's process once it serves.

    Unless detached, it shares our standard error until then.
    """
    return _launch(directory, flags, transient, detach)[0]


def mount(directory: str, flags: Mapping[str, object], *, transient: bool = False) -> api.Status:
    """Mounts the workspace.

    If it is mounted already with the same settings, the only effect is that a mount made by `cowfs run`
    becomes permanent.
    """
    workspace = os.path.realpath(directory)
    if (system := locations.holding(workspace)) and system.workspace == workspace:
        settings.from_flags(flags)  # Report a bad flag before asking root.
        return cast(api.Status, broker_client.ask(system, "mount", {"flags": flags, "transient": transient}))
    if not transient and (found := find_mount(workspace)) and found.workspace == workspace:
        wanted = dataclasses.asdict(settings.load(workspace, flags))
        try:
            return cast(api.Status, _ask(found, "keep", {"settings": wanted}))
        except CowfsError as error:
            if error.code not in ("dead_mount", "disconnected", "not_mounted"):
                raise
    process, status = _launch(directory, flags, transient, detach=True)
    process.returncode = 0  # It is meant to outlive us, which Popen would warn of.
    return status


def _ask(mount: Mount, method: str, params: Mapping[str, object]) -> Any:
    with contextlib.closing(Connection(mount)) as connection:
        return connection.call(method, params)


def _mount_over(directory: str) -> Mount:
    mount = find_mount(os.path.realpath(directory))
    if mount is None:
        raise CowfsError(
            "not_mounted", f"cowfs is not mounted over {directory}", "`cowfs status` shows its state"
        )
    return mount


def restart(directory: str, flags: Mapping[str, object]) -> api.Status:
    """Replaces the daemon with one of this installation, and returns once that serves."""
    mount = _mount_over(directory)
    variables = {name: value for name, value in os.environ.items() if name.startswith("COWFS_")}
    if locations.holding(mount.workspace):
        variables = {served_user.PREFERENCES_VARIABLE: broker_client.preferences(mount.workspace)}
    request = {
        "flags": enabled.with_flags(mount.workspace, flags),
        "variables": variables,
        "installation": next_command.this_installation(),
    }
    with contextlib.closing(Connection(mount)) as connection:
        connection.call("restart", request)
        with contextlib.suppress(CowfsError):
            connection.receive()  # The daemon has gone when this fails.
    try:
        return cast(api.Status, _ask(mount, "status", {}))
    except CowfsError:
        raise CowfsError(
            "dead_mount",
            f"the new daemon of {mount.workspace} did not start, and the mount is dead",
            "daemon.log in the store says why; `cowfs mount` starts afresh",
        ) from None


def unmount(directory: str, *, force: bool = False) -> str:
    mount = _mount_over(directory)
    with contextlib.suppress(OSError):
        if is_within(os.getcwd(), mount.workspace):
            os.chdir("/")  # We would keep the mount busy ourselves.
    if not is_alive(mount):
        clear_dead_mount(mount)
        return mount.workspace
    with contextlib.closing(Connection(mount)) as connection:
        connection.call("unmount", {"force": force})
        with contextlib.suppress(CowfsError):
            connection.receive()  # The daemon has exited when this fails.
    return mount.workspace
