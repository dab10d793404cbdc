"""Mounts over the workspace, runs a command inside the mount with no privileges, and unmounts."""

import argparse
import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from cowfs import api, settings
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import LABEL, SESSION, SETTINGS, Option
from cowfs.client import Client
from cowfs.container import guest as guests
from cowfs.container import kernel
from cowfs.container.aliases import aliases_of, is_on_a_volume
from cowfs.container.confine import View
from cowfs.container.guest import Guest
from cowfs.container.init import Init, standard_streams_owned_by
from cowfs.container.preflight import require_ability_to_mount
from cowfs.daemon import launch
from cowfs.errors import CowfsError
from cowfs.locate import is_within

_OWN_OPTIONS = (
    Option("--user", "UID:GID", "who runs the command; by default the workspace's owner"),
    Option("--workspace", "DIR", "the directory to protect; by default the current one"),
    LABEL,
    SESSION,
)
_SETTINGS = (
    Option("--store", "PATH", "the directory that holds the history; put it on a volume"),
    *(option for option in SETTINGS if option.name not in ("allow_other", "guest_uid")),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CowfsError("usage", message, "`cowfs entrypoint --help` lists the options")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="cowfs entrypoint",
        usage="%(prog)s [OPTIONS] -- CMD...",
        description=__doc__,
        epilog="Each option is also a variable: --user is COWFS_USER, --keep-turns is COWFS_KEEP_TURNS.",
        allow_abbrev=False,
    )
    for option in (*_OWN_OPTIONS, *_SETTINGS):
        parser.add_argument(option.flag, help=option.summary, **option.details)
    parser.set_defaults(**{one.name: os.environ.get(f"COWFS_{one.name.upper()}") for one in _OWN_OPTIONS})
    parser.add_argument("--json", action="store_true", help="print a failure of cowfs itself as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        raise CowfsError("usage", "there is no command to run", "name one: cowfs entrypoint -- bash")
    return options


def main(argv: list[str], directory: str) -> int:
    init = Init()
    options = _parse(argv)
    workspace = _workspace(os.path.join(directory, options.workspace or ""))
    guest = guests.parse(options.user) if options.user else guests.owner_of(workspace)
    require_ability_to_mount()
    _require_config_out_of_reach(guest)
    given = {one.name: value for one in _SETTINGS if (value := getattr(options, one.name)) is not None}
    chosen = settings.load(workspace, given)
    if guest.uid == 0:
        _warn(
            f"the command runs as root{'' if options.user else ', who owns ' + workspace}. It has no"
            " capabilities, but can change root's files in this container, cowfs among them."
            " To confine it, set COWFS_USER to a user who can write to the workspace"
        )
    # From here on this process must not stand underneath the mount, where /proc/1/cwd would lead.
    os.chdir("/")
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    second_paths = aliases_of(workspace)
    with _socket_directory() as sockets:
        flags = {
            **given,
            "store": chosen.store,
            "socket": chosen.socket or os.path.join(sockets, "socket"),
            "allow_other": True,
            "guest_uid": guest.uid,
        }
        with _mounted(workspace, flags) as daemon, Client(workspace) as client:
            view = View(workspace, second_paths, _store_paths(client.status(), workspace), sockets)
            return _run_as_a_turn(init, client, daemon.pid, guest, view, options)


def _warn(text: str) -> None:
    Invocation([]).warn(text)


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
def _mounted(workspace: str, flags: Mapping[str, object]) -> Iterator[subprocess.Popen[bytes]]:
    daemon = launch.start(workspace, flags, detach=False)
    try:
        yield daemon
    finally:
        # It closes the turn and unmounts. The socket would refuse that where the guest is user 0 too.
        daemon.terminate()
        if daemon.wait() != 0:
            with contextlib.suppress(CowfsError):
                launch.unmount(workspace, force=True)
    if daemon.returncode != 0:
        message = f"the cowfs daemon of {workspace} failed while unmounting, with status {daemon.returncode}"
        raise CowfsError("disconnected", message, "`cowfs check` verifies the store")


def _store_paths(status: api.Status, workspace: str) -> list[str]:
    """Every path to this store, and to those of other workspaces."""
    for warning in status["warnings"]:
        _warn(warning)
    store = os.path.realpath(status["store"])
    if not is_on_a_volume(store):
        _warn(f"the store {store} is not on a volume, so the history goes with this container")
    home = os.path.realpath(settings.state_home())
    stores = [store] if is_within(workspace, home) or not os.path.isdir(home) else [store, home]
    return [*stores, *(alias.path for one in stores for alias in aliases_of(one))]


def _run_as_a_turn(
    init: Init, client: Client, daemon: int, guest: Guest, view: View, options: argparse.Namespace
) -> int:
    def confine() -> None:
        view.enter()
        guest.become()

    label = options.label or shlex.join(options.command)
    # This process is claimed, and not the command, because orphans become its children.
    claim = {"pid": os.getpid(), "uid": guest.uid, "label": label, "session": options.session or None}
    client.call("run", claim)
    with standard_streams_owned_by(guest.uid):
        status = init.run(options.command, guest.environment(), confine, daemon)
    if status is None:
        raise CowfsError(
            "disconnected",
            f"the cowfs daemon of {view.workspace} ended, so the command was stopped",
            "what it recorded is kept; start the container again, or run `cowfs log` in a new one",
        )
    return status
