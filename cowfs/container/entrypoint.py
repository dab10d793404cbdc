"""Mounts over the workspace, runs a command inside the mount with no privileges, and unmounts."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cowfs import settings
from cowfs.client import Client
from cowfs.container import guest as guests
from cowfs.container.aliases import aliases_of, is_on_a_volume
from cowfs.container.confine import ConfinedView
from cowfs.container.guest import Guest
from cowfs.container.init import Init, standard_streams_owned_by
from cowfs.container.preflight import require_ability_to_mount
from cowfs.daemon import launch
from cowfs.errors import CowfsError
from cowfs.linux import libc
from cowfs.locate import is_within
from cowfs.protocol import api


class Job(NamedTuple):
    command: list[str]
    user: str | None
    label: str | None
    session: str | None


def run(job: Job, directory: str, given: Mapping[str, object], warn: Callable[[str], None]) -> int:
    """`given` holds the settings that were named as flags."""
    init = Init()
    workspace = _workspace(directory)
    guest = guests.parse(job.user) if job.user else guests.owner_of(workspace)
    require_ability_to_mount()
    _require_config_out_of_reach(guest)
    chosen = settings.load(workspace, given)
    if guest.uid == 0:
        warn(
            f"the command runs as root{'' if job.user else ', who owns ' + workspace}. It has no"
            " capabilities, but can change root's files in this container, cowfs among them."
            " To confine it, set COWFS_USER to a user who can write to the workspace"
        )
    # Leave the workspace before mounting, or /proc/1/cwd would lead the command underneath the mount.
    os.chdir("/")
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    second_paths = [
        alias for top in (workspace, *filter(os.path.isdir, chosen.also)) for alias in aliases_of(top)
    ]
    with _socket_directory() as sockets:
        flags = {
            **given,
            "store": chosen.store,
            "socket": chosen.socket or os.path.join(sockets, "socket"),
            "allow_other": True,
            "guest_uid": guest.uid,
        }
        with _mounted(init, workspace, flags) as daemon, Client(workspace) as client:
            view = ConfinedView(
                workspace,
                second_paths,
                _store_paths(client.status(), workspace, warn),
                sockets,
                client.call("roots"),
            )
            return _run_as_a_turn(init, client, daemon.pid, guest, view, job)


def _workspace(path: str) -> str:
    hint = 'mount the project and name it, as in: -v "$PWD":/workspace -w /workspace'
    workspace = os.path.realpath(path)
    if workspace == "/":
        raise CowfsError("no_workspace", "the workspace would be /, the whole container", hint)
    if not os.path.isdir(workspace):
        raise CowfsError("no_workspace", f"the workspace {workspace} is not a directory", hint)
    return workspace


def _require_config_out_of_reach(guest: Guest) -> None:
    """An image may set HOME to the guest's, and the config file names commands that root runs."""
    config = Path(settings.config_path())
    if guest.uid == 0 or not os.path.lexists(config):
        return
    for path in (config, *config.parents, config.resolve(), *config.resolve().parents):
        if os.path.lexists(path) and path.lstat().st_uid == guest.uid:
            raise CowfsError(
                "bad_setting",
                f"user {guest.uid} owns {path}, so the command could rewrite the settings in {config}",
                "set XDG_CONFIG_HOME to a directory of root's, or remove that file",
            )


@contextlib.contextmanager
def _socket_directory() -> Iterator[str]:
    parent = "/run" if os.access("/run", os.W_OK) else "/dev/shm"  # The latter survives --read-only.
    with tempfile.TemporaryDirectory(prefix="cowfs-", dir=parent) as directory:
        os.chmod(directory, 0o755)
        yield directory


@contextlib.contextmanager
def _mounted(init: Init, workspace: str, flags: Mapping[str, object]) -> Iterator[subprocess.Popen[bytes]]:
    daemon = launch.start(workspace, flags, detach=False)
    try:
        yield daemon
    finally:
        # SIGTERM makes the daemon end the turn and unmount. The `unmount` method would be refused if the
        # guest is user 0 too.
        daemon.returncode = init.stop(daemon.pid)
        if daemon.returncode != 0:
            with contextlib.suppress(CowfsError):
                launch.unmount(workspace, force=True)
    if daemon.returncode != 0:
        message = f"the cowfs daemon of {workspace} failed while unmounting, with status {daemon.returncode}"
        raise CowfsError("disconnected", message, "`cowfs check` verifies the store")


def _store_paths(status: api.Status, workspace: str, warn: Callable[[str], None]) -> list[str]:
    """Every path to this store, and to those of other workspaces."""
    for warning in status["warnings"]:
        warn(warning)
    store = os.path.realpath(status["store"])
    if not is_on_a_volume(store):
        warn(f"the store {store} is not on a volume, so the history goes with this container")
    home = os.path.realpath(settings.state_home())
    stores = [store] if is_within(workspace, home) or not os.path.isdir(home) else [store, home]
    return [*stores, *(alias.path for one in stores for alias in aliases_of(one))]


def _run_as_a_turn(
    init: Init, client: Client, daemon: int, guest: Guest, view: ConfinedView, job: Job
) -> int:
    def confine() -> None:
        view.enter()
        guest.become()

    label = job.label or shlex.join(job.command)
    # This process is claimed, and not the command, because orphans become its children.
    claim = {"pid": os.getpid(), "uid": guest.uid, "label": label, "session": job.session or None}
    client.call("run", claim)
    with standard_streams_owned_by(guest.uid):
        status = init.run(job.command, guest.environment(), confine, daemon)
    if status is None:
        raise CowfsError(
            "disconnected",
            f"the cowfs daemon of {view.workspace} ended, so the command was stopped",
            "what it recorded is kept; start the container again, or run `cowfs log` in a new one",
        )
    return status
