"""`enable`, `disable` and `shell-init`: mounting a workspace automatically, at login or when a shell enters
it.
"""

import os
import shutil
from collections.abc import Mapping
from importlib import resources

from cowfs import settings, toolchains
from cowfs.agents import installed
from cowfs.agents.harnesses import HARNESSES
from cowfs.agents.install import start_up
from cowfs.agents.install.command import own_command
from cowfs.cli import calling_shell, sudo, systemd
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import SETTINGS, Option
from cowfs.cli.output.mount_warnings import announce, without
from cowfs.cli.output.phrases import shell_word
from cowfs.cli.refs import named_workspace
from cowfs.cli.setting_flags import given_settings
from cowfs.client import Client
from cowfs.daemon import enabled, launch
from cowfs.daemon.system import broker_client, locations
from cowfs.daemon.system.unit import is_installed, unit_name
from cowfs.errors import CowfsError
from cowfs.linux.served_user import User
from cowfs.locate import find_mount, is_within, mounts
from cowfs.protocol import api

_START_UP_LINES = {
    "bash": 'eval "$(cowfs shell-init bash)" in ~/.bashrc',
    "zsh": 'eval "$(cowfs shell-init zsh)" in ~/.zshrc',
    "fish": "cowfs shell-init fish | source in ~/.config/fish/config.fish",
}


@command("enable", "[DIR]", "mount over a project now and at every login", *SETTINGS)
def enable(call: Invocation, operands: list[str], **options: object) -> int:
    """DIR is by default the top of the repository, else the current directory. The settings given here
    hold for every later mount of it, until it is enabled again or disabled.

    Typed at a prompt inside DIR, it gets your shell into the mount. If the shell has not loaded
    `cowfs shell-init`, it starts a new one there for that.

    At login a systemd user unit mounts it. Where there is no systemd, `cowfs shell-init` does.

    Under sudo, a system unit mounts it at boot with a daemon that is root, so that containers work in it.
    The history is still yours, and no other command needs sudo.
    """
    user = sudo.asking_user()

    def choose() -> tuple[str, dict[str, object]]:
        if operands:
            call.enter(operands[0])
        workspace = call.directory
        if not operands:
            workspace = toolchains.repository_of(workspace) or workspace
        _refuse_overlap(workspace)
        flags = _settings_to_save(workspace, given_settings(call, options))
        if user or locations.holding(workspace):
            settings.refuse_for_a_root_daemon(flags)
        _refuse_shared_roots(workspace, flags)
        return workspace, flags

    # Root cannot look into a user's own mount, and does not read the user's settings.
    workspace, flags = sudo.as_user(user, choose) if user else choose()
    if user or locations.holding(workspace):
        return _enable_through_root(call, workspace, flags, user)
    return _enable_own_daemon(call, workspace, flags)


def _enable_own_daemon(call: Invocation, workspace: str, flags: Mapping[str, object]) -> int:
    before = enabled.flags_of(workspace)
    enabled.add(workspace, flags)
    try:
        has_unit = systemd.has_a_user_manager() and systemd.install(workspace)
        status, warnings = _mount_now(workspace, has_unit)
    except BaseException:
        if before is None:
            _switch_off(workspace)
        else:
            enabled.add(workspace, before)
        raise
    status["warnings"] += warnings
    unit = unit_name(workspace) if has_unit else None
    if shells_directory := calling_shell.directory_underneath(call, status):
        status = without(status, [os.getppid()])
    _report_enabled(call, status, "now and from every login on" if unit else "now", unit)
    if not call.json and not unit:
        line = _START_UP_LINES.get(os.path.basename(os.environ.get("SHELL", "")), _START_UP_LINES["bash"])
        call.out.labelled("warning", "yellow", "no systemd user manager is in reach to mount it at login")
        call.hint(f"for a shell to mount it on entering, put {line}", call.out)
    if shells_directory:
        calling_shell.move(call, shells_directory)
    return 0


def _enable_through_root(
    call: Invocation, workspace: str, flags: Mapping[str, object], user: User | None
) -> int:
    """`user` is the user who ran sudo.

    It is None if sudo was not used because root serves the workspace already.
    """

    def note_as_enabled() -> None:
        systemd.remove(workspace)
        enabled.add(workspace, flags)

    mount = find_mount(workspace)
    was_served = bool(mount and mount.workspace == workspace and locations.holding(workspace))
    warnings = []
    if user:
        warnings = sudo.set_up(user, workspace, note_as_enabled)
        sudo.become(user)
    else:
        note_as_enabled()
    if mount and was_served and launch.is_alive(mount):
        try:
            status = launch.restart(workspace, {})
        except CowfsError as error:
            if error.code not in ("unsupported", "bad_setting"):
                raise
            warnings.append("it keeps its daemon and its settings until `cowfs unmount` and `cowfs mount`")
            with Client(workspace) as client:
                status = client.status()
    else:
        status = launch.mount(workspace, flags)
    configured = settings.load(workspace, {})
    if configured.also:
        warnings.append(
            f"a root daemon serves no further root, so NOT recorded: {', '.join(configured.also)}"
        )
    unit = unit_name(workspace) if is_installed(workspace) else None
    if not unit:
        warnings.append(
            f"systemd does not run here: after a reboot, run `{broker_client.enabling_command(workspace)}`"
        )
    status["warnings"] += warnings
    _report_enabled(call, status, "now and from every boot on, by root" if unit else "now, by root", unit)
    if user and not call.json:
        call.hint('`cd "$PWD"` moves this shell into the mount; no other command needs sudo', call.out)
    return 0


def _report_enabled(call: Invocation, status: api.Status, when: str, unit: str | None) -> None:
    workspace = status["workspace"]
    backups = (
        "a backup that stays on one file system, as with --one-file-system, now leaves this project out: "
        f"add {workspace} to the paths that it backs up"
    )
    headline = f"Enabled {workspace}. Changes made in it are recorded {when}."
    announce(call, status, headline, unit=unit, notes=[backups])
    if not call.json:
        call.out.labelled("note", "cyan", backups)


def _refuse_overlap(workspace: str) -> None:
    for other in enabled.workspaces():
        if other != workspace and (is_within(other, workspace) or is_within(workspace, other)):
            raise CowfsError(
                "already_mounted",
                f"{other} is enabled, and overlaps {workspace}",
                f"only one of the two can be mounted: run `cowfs disable {shell_word(other)}` first",
            )


def _further_roots(workspace: str, flags: Mapping[str, object] | None) -> list[str]:
    also = (flags or {}).get("also")
    paths = map(os.path.realpath, also) if isinstance(also, list | tuple) else ()
    return [path for path in paths if not is_within(path, workspace)]


def _refuse_shared_roots(workspace: str, flags: Mapping[str, object]) -> None:
    """Refuses a further root that lies in another workspace, now rather than at some later mount."""
    others = [other for other in enabled.workspaces() if other != workspace]
    with Client(workspace) as client:
        is_mounted = any(mount.workspace == workspace for mount in mounts())
        own = [root["path"] for root in client.status()["roots"]] if is_mounted and flags.get("also") else []
    mounted = [mount.workspace for mount in mounts() if mount.workspace not in (workspace, *own)]
    for path in _further_roots(workspace, flags):
        if other := next((top for top in (*others, *mounted) if is_within(path, top)), None):
            raise CowfsError(
                "bad_setting",
                f"cannot record {path} too: it belongs to the workspace {other}",
                f"leave it out of `--also`; `cowfs -C {shell_word(other)} log` lists its changes",
            )
    for other in others:
        for path in _further_roots(other, enabled.flags_of(other)):
            if is_within(path, workspace):
                raise CowfsError(
                    "already_mounted",
                    f"{other} is enabled with `--also {path}`, which lies in {workspace}",
                    f"run `cowfs disable {shell_word(other)}`, then enable it again without that",
                )


def _settings_to_save(workspace: str, flags: Mapping[str, object]) -> dict[str, object]:
    """Returns the settings given by flags and COWFS_ variables, in a form that can be saved: it means the
    same in any directory and environment.
    """
    chosen = settings.load(workspace, flags)
    variables = {
        name.removeprefix("COWFS_").lower().removeprefix("no_")
        for name in os.environ
        if name.startswith("COWFS_")
    }
    named = {*flags, *(variables & vars(chosen).keys())}
    values = {name: getattr(chosen, name) for name in sorted(named)}
    # A limit that was switched off must stay off, and None would stand for a flag that was not given.
    return {
        name: "none" if value is None else value
        for name, value in values.items()
        if value is not None or name not in ("store", "socket")
    }


def _mount_now(workspace: str, has_unit: bool) -> tuple[api.Status, list[str]]:
    """Mounts through the systemd unit if there is one, so that the daemon outlives this login session."""
    mount = find_mount(workspace)
    was_mounted = mount is not None and launch.is_alive(mount)
    warnings = []
    if has_unit and not was_mounted and not systemd.start(workspace):
        journal = f"journalctl --user -u {unit_name(workspace)}"
        warnings.append(f"systemd could not mount it, and may not at login either: `{journal}` says why")
    try:
        return launch.mount(workspace, enabled.with_flags(workspace, {})), warnings
    except CowfsError as error:
        mount = find_mount(workspace)
        if error.code != "already_mounted" or not mount or mount.workspace != workspace:
            raise
    with Client(workspace) as client:
        status = client.status()
    if was_mounted:
        warnings.append("it was mounted already, and keeps its settings until `cowfs restart`")
    return status, warnings


def _switch_off(workspace: str) -> None:
    enabled.remove(workspace)
    systemd.remove(workspace)


@command(
    "disable",
    "[DIR]",
    "unmount, and stop mounting at login",
    Option("--force", "", "unmount even while the workspace is in use"),
)
def disable(call: Invocation, operands: list[str], force: bool) -> int:
    """The history is kept. A workspace that is in use stays mounted for now. DIR need not exist any more."""
    workspace = named_workspace(call, operands[0]) if operands else call.directory
    holding = [each for each in enabled.workspaces() if is_within(workspace, each)]
    if system := locations.holding(workspace):
        holding = [system.workspace]
    if holding and operands and holding != [workspace]:
        message = f"{workspace} is only a part of the enabled workspace {holding[0]}"
        raise CowfsError("no_workspace", message, f"`cowfs disable {shell_word(holding[0])}` disables that")
    workspace = holding[0] if holding else workspace
    if system:
        _take_back_from_root(call, system, force)
    _switch_off(workspace)
    is_mounted = (mount := find_mount(workspace)) is not None and mount.workspace == workspace
    if holding and is_mounted:
        try:
            launch.unmount(workspace, force=force)
            is_mounted = False
        except CowfsError as error:
            if error.code != "busy":
                raise
    if call.json:
        call.print_json({"workspace": workspace, "was_enabled": bool(holding), "mounted": is_mounted})
    elif not holding:
        call.out.line(f"{workspace} is not enabled, so nothing changed.")
        call.hint("`cowfs workspaces` shows which are", call.out)
    elif is_mounted:
        call.out.line(f"Disabled {workspace}. It is in use, so it stays mounted for now.")
        call.hint(f"once nothing uses it, `cowfs unmount {shell_word(workspace)}` ends that", call.out)
    else:
        call.out.line(f"Disabled {workspace}. Its history is kept; new changes are not recorded.")
    return 0


def _take_back_from_root(call: Invocation, system: locations.SystemWorkspace, force: bool) -> None:
    """Stops root's daemon and moves the history to the user.

    That requires an unmount, so a workspace that is in use is an error here.
    """
    if os.geteuid() == 0:
        os.environ.update(system.users_variables)
        sudo.become(User.with_uid(system.uid))
    if (mount := find_mount(system.workspace)) and mount.workspace == system.workspace:
        launch.unmount(system.workspace, force=force)
    for store in broker_client.ask(system, "disable", {})["stores"]:
        try:
            with Client(system.workspace, store=store) as client:
                client.status()  # Opening it lets later commands find it.
        except CowfsError:
            call.warn(f"the history of a directory that is no longer at {system.workspace} is in {store}")


@command(
    "shell-init",
    "SHELL",
    "print shell code that starts harnesses under cowfs",
    choices=tuple(_START_UP_LINES),
)
def shell_init(call: Invocation, operands: list[str]) -> int:
    """With it, each harness that `cowfs install` has set up runs under `cowfs run --harness`; `command NAME`
    bypasses that. The shell also mounts an enabled workspace on entering it, and moves into a mount that was
    made while it was there. It starts no program at an ordinary prompt.

    \b
    In ~/.bashrc:                   eval "$(cowfs shell-init bash)"
    In ~/.zshrc:                    eval "$(cowfs shell-init zsh)"
    In ~/.config/fish/config.fish:  cowfs shell-init fish | source
    """
    shell = os.path.basename(operands[0]).lower()
    if shell not in _START_UP_LINES:
        raise CowfsError("usage", f"there is no shell code for {operands[0]!r}", "name bash, zsh or fish")
    parts = ["init.fish"] if shell == "fish" else ["common.sh", f"{shell}.sh"]
    script = _own_functions(shell)
    script += "".join((resources.files("cowfs.cli") / "shells" / part).read_text() for part in parts)
    script += "".join(f"cowfs_wrap {HARNESSES[name].program}\n" for name in installed.names())
    if call.json:
        call.print_json({"shell": shell, "script": script})
    else:
        call.out.write(os.fsencode(script))
    return 0


def _own_functions(shell: str) -> str:
    """Defines `cowfs_itself`, which starts this cowfs whatever PATH becomes, and `cowfs` if PATH has none."""
    own = start_up.quoted(shell, own_command())
    form = "function {}; {} $argv; end\n" if shell == "fish" else 'function {} {{ {} "$@"; }}\n'
    names = ["cowfs_itself"] if shutil.which("cowfs") else ["cowfs_itself", "cowfs"]
    return "".join(form.format(name, own) for name in names)
