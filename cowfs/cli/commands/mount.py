"""`mount`, `unmount` and `restart`: starting, stopping and replacing a workspace's daemon."""

import os

from cowfs import settings
from cowfs.cli import all_workspaces, transient_mount
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import SETTINGS, Option
from cowfs.cli.output import mount_warnings
from cowfs.cli.setting_flags import given_settings
from cowfs.daemon import enabled
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, fork_holding
from cowfs.protocol import api


@command(
    "mount",
    "[DIR]",
    "mount over DIR and record every change",
    Option("--foreground", "", "serve in this process, until unmounted or stopped"),
    Option("--from-shell", "", "for `shell-init`: the calling shell is about to enter", hidden=True),
    *SETTINGS,
)
def mount(
    call: Invocation, operands: list[str], foreground: bool, from_shell: bool, **options: object
) -> int:
    """DIR is by default the current directory. Its files stay ordinary files on the disk underneath.

    The mount lasts until `cowfs unmount` or a reboot; `cowfs enable` makes one that comes back.
    """
    from cowfs.daemon import launch

    if operands:
        call.enter(operands[0])
    directory = call.directory
    if from_shell and fork_holding(directory):
        return 0  # A shell in a fork of an enabled workspace has nothing to mount.
    if not operands and (holding := find_mount(directory)) and not launch.is_alive(holding):
        directory = holding.workspace
    flags = enabled.with_flags(directory, given_settings(call, options))

    def report_mounted(status: api.Status) -> None:
        status = mount_warnings.without(status, [os.getppid()] * from_shell)
        mount_warnings.announce(
            call, status, f"Mounted {status['workspace']}. Changes made in it are recorded."
        )

    if foreground:
        from cowfs.daemon.main import serve

        workspace = launch.clear_the_way(directory)
        return serve(workspace, settings.load(workspace, flags), report_mounted, flags=flags)
    report_mounted(launch.mount(directory, flags))
    return 0


@command(
    "unmount",
    "[DIR]",
    "stop recording; the history stays",
    Option("--force", "", "unmount even while the workspace is in use"),
    Option("--all", "", "every workspace that `cowfs workspaces` lists as mounted or dead", name="every_one"),
    Option("--if-unused", "", "only if `run` mounted it and nothing uses it; print nothing"),
)
def unmount(call: Invocation, operands: list[str], force: bool, every_one: bool, if_unused: bool) -> int:
    """Open turns are closed. `log`, `undo` and the others go on working while nothing is mounted."""
    from cowfs.daemon import launch

    if if_unused and (every_one or force):
        raise CowfsError("usage", "--if-unused takes no --all or --force", "`cowfs unmount --help` explains")
    if every_one:
        if operands:
            raise CowfsError("usage", "give either DIR or --all", "`cowfs unmount --help` explains")
        return all_workspaces.for_each(
            call,
            ("mounted", "dead"),
            lambda each: {"unmounted": bool(launch.unmount(each["path"], force=force))},
            lambda _: "unmounted",
        )
    if operands:
        call.enter(operands[0])
    if if_unused:
        is_unmounted = transient_mount.release(call.directory)
        if call.json:
            call.print_json({"unmounted": is_unmounted})
        return 0
    workspace = launch.unmount(call.directory, force=force)
    if call.json:
        call.print_json({"unmounted": True, "workspace": workspace})
        return 0
    call.out.line("Unmounted ", (workspace, "bold"), ". Its history is kept; new changes are not recorded.")
    if workspace in enabled.workspaces():
        call.hint("it is enabled, so it will be mounted again; `cowfs disable` ends that", call.out)
    return 0


@command("restart", "[DIR]", "replace the daemon without unmounting", *SETTINGS)
def restart(call: Invocation, operands: list[str], **options: object) -> int:
    """Run it after an upgrade, or to apply new settings. Calls wait for a moment, and open turns stay open.

    The config file is read again. The flags of the mount still hold, unless they are given anew here.
    """
    from cowfs.daemon import launch

    if operands:
        call.enter(operands[0])
    status = launch.restart(call.directory, given_settings(call, options))
    if call.json:
        call.print_json(status)
        return 0
    now = f"It is now version {status['version']}, pid {status['pid']}."
    call.out.line("Restarted the daemon of ", (status["workspace"], "bold"), f". {now}")
    for warning in status["warnings"]:
        call.out.labelled("warning", "yellow", warning)
    return 0
