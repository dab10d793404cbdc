"""`mount`, `unmount` and `status`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from cowfs import api, settings
from cowfs.cli import listing
from cowfs.cli.declaring import command
from cowfs.cli.invocation import Invocation, absolute
from cowfs.cli.options import SETTINGS, Option
from cowfs.cli.phrases import counted, moment, shell_word, shortened, size, titled
from cowfs.locate import find_mount


def given_settings(call: Invocation, options: Mapping[str, Any]) -> dict[str, object]:
    """Only the flags that were given, so that variables and the config file decide the rest."""
    flags = {**options, "store": call.store, "socket": options["socket"] and absolute(options["socket"])}
    return {name: value for name, value in flags.items() if value is not None}


@command(
    "mount",
    "[DIR]",
    "mount over DIR and record every change",
    Option("--foreground", "", "serve in this process, until unmounted or stopped"),
    *SETTINGS,
)
def mount(call: Invocation, operands: list[str], foreground: bool, **options: object) -> int:
    from cowfs.daemon import launch

    if operands:
        call.enter(operands[0])
    directory = call.directory
    if not operands and (holding := find_mount(directory)) and not launch.is_alive(holding):
        directory = holding.workspace
    flags = given_settings(call, options)

    def announce(status: api.Status) -> None:
        status = _without_this_process(status)
        if call.json:
            call.print_json(status)
        else:
            call.out.line("Mounted ", (status["workspace"], "bold"), ". Changes made in it are recorded.")
            _print_warnings(call, status)
            if not status["bypassers"] and _stands_in_a_detached_mount():
                call.hint('your shell still stands in the mount that died: `cd "$PWD"` enters the new one')
        call.out.flush()

    if foreground:
        from cowfs.daemon.main import serve

        workspace = launch.clear_the_way(directory)
        return serve(workspace, settings.load(workspace, flags), announce)
    announce(launch.mount(directory, flags))
    return 0


def _stands_in_a_detached_mount() -> bool:
    try:
        os.statvfs(".")
    except OSError:
        return True
    return False


@command(
    "unmount",
    "[DIR]",
    "stop recording; the history stays",
    Option("--force", "", "unmount even while the workspace is in use"),
)
def unmount(call: Invocation, operands: list[str], force: bool) -> int:
    from cowfs.daemon import launch

    if operands:
        call.enter(operands[0])
    workspace = launch.unmount(call.directory, force=force)
    if call.json:
        call.print_json({"unmounted": True, "workspace": workspace})
    else:
        call.out.line(
            "Unmounted ", (workspace, "bold"), ". Its history is kept; new changes are not recorded."
        )
    return 0


@command("status", "", "describe the mount, its open turns and its store")
def status(call: Invocation) -> int:
    found = _without_this_process(call.client().status())
    if call.json:
        call.print_json(found)
        return 0
    out = call.out
    state = {
        "mounted": ("mounted", "green"),
        "unmounted": ("not mounted: changes are not being recorded", "yellow"),
        "dead": ("a dead mount: its daemon is gone", "red"),
    }[found["state"]]
    out.line((found["workspace"], "bold"), " is ", state)
    rows = []
    if found["mounted"]:
        mode = "accelerated" if found["accelerated"] else "not accelerated"
        rows += [("daemon", f"pid {found['pid']}, version {found['version']}, {mode}")]
        rows += [("socket", found["socket"] or "")]
    quota = f" of {size(found['max_store_size'])}" if found["max_store_size"] else ""
    rows += [("store", found["store"])]
    rows += [("history", f"{counted(found['turns'], 'turn')}, {size(found['store_size'])}{quota}")]
    for turn in found["open_turns"]:
        author = f"session {turn['session']}" if turn["marked"] else "unmarked"
        rows += [("open", f"{titled(turn['id'], turn['label'])}, {author}, since {moment(turn['started'])}")]
    settings = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}"
        for name, value in found["settings"].items()
        if value not in (None, []) and name not in ("store", "socket")
    ]
    rows += [("" if index else "settings", setting) for index, setting in enumerate(settings)]
    listing.print_table(out, [[[(f"  {name}", "dim")], [value]] for name, value in rows])
    _print_warnings(call, found)
    if not found["mounted"]:
        call.hint(f"`cowfs mount {shell_word(found['workspace'])}` mounts it", out)
    return 0


def _without_this_process(status: api.Status) -> api.Status:
    return {**status, "bypassers": [found for found in status["bypassers"] if found["pid"] != os.getpid()]}


def _print_warnings(call: Invocation, status: api.Status) -> None:
    out = call.out
    for warning in status["warnings"]:
        out.labelled("warning", "yellow", warning)
    if not (bypassers := status["bypassers"]):
        return
    subject = counted(len(bypassers), "process stands", "processes stand")
    out.labelled("warning", "yellow", f"{subject} underneath the mount, where writes are NOT recorded:")
    shown = sorted(bypassers, key=lambda found: found["pid"] != os.getppid())[: listing.SHORT_LIST]
    for found in shown:
        ours = " (ran this command)" if found["pid"] == os.getppid() else ""
        out.line(
            f"  {found['pid']:>7}  {shortened(found['command'], 40)}{ours}  ", (f"in {found['cwd']}", "dim")
        )
    if len(bypassers) > len(shown):
        out.line(
            (f"  ... and {len(bypassers) - len(shown):,} more (`cowfs status --json` lists them)", "dim")
        )
    call.hint('type `cd "$PWD"` in each such shell, and restart the other programs', out)
