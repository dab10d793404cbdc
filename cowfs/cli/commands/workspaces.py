"""`workspaces`, which lists the known workspaces, and `forget`, which erases the history of one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.output import confirm, lists
from cowfs.cli.output.phrases import shell_word, size
from cowfs.cli.refs import named_workspace
from cowfs.daemon import known_workspaces
from cowfs.daemon.system import locations
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, is_within
from cowfs.store import registry

if TYPE_CHECKING:
    from cowfs.cli.output.terminal import Span

_STATE_STYLES = {"mounted": "green", "unmounted": "yellow", "dead": "red", "missing": "dim"}


@command("workspaces", "", "list every workspace, its state and its size")
def workspaces(call: Invocation) -> int:
    """One is `missing` if its directory was deleted or moved, and `dead` if its daemon does not answer."""
    found = known_workspaces.workspaces()
    if call.json:
        call.print_json({"workspaces": found})
    elif not found:
        call.out.line("There are no workspaces yet.")
        call.hint("`cowfs enable` in a project makes it one", call.out)
    else:
        lists.print_table(call.out, [_row(each) for each in found])
    return 0


def _row(workspace: known_workspaces.Known) -> list[list[Span]]:
    return [
        [(workspace["state"], _STATE_STYLES[workspace["state"]])],
        [("enabled", "cyan")] if workspace["enabled"] else [],
        [size(workspace["store_size"])],
        [workspace["path"] or f"(a store that cannot be read: {workspace['store']})"],
    ]


@command("forget", "DIR", "erase a workspace's history for good", confirm.YES)
def forget(call: Invocation, operands: list[str], yes: bool) -> int:
    """It must not be mounted. Its files stay as they are; its turns, checkpoints, forks and quarantine go.
    DIR need not exist any more, and may also be the store itself. On a terminal it asks first.
    """
    path = named_workspace(call, operands[0])
    if any(path == each.workspace or is_within(path, str(each.folder)) for each in locations.of_this_user()):
        hint = "`cowfs disable` in the workspace hands it to you; then `cowfs forget` erases it"
        raise CowfsError("busy", f"root keeps the history of {path} while it is enabled", hint)
    everything = known_workspaces.workspaces()
    own = None if find_mount(path) else known_workspaces.store_of(path)
    chosen = [
        each
        for each in everything
        if each["store"] and (path in (each["path"], each["store"]) or each["store"] == own)
        if call.store in (None, each["store"])
    ]
    if not chosen:
        above = [
            each["path"] for each in everything if each["store"] and is_within(path, each["path"] or "-")
        ]
        hint = f"it is a part of {above[-1]}" if above else "`cowfs workspaces` lists those that have one"
        raise CowfsError("no_workspace", f"{path} is not a workspace with a history", hint)
    if held := next((each for each in chosen if each["state"] in ("mounted", "dead")), None):
        way_out = f"cowfs {'disable' if held['enabled'] else 'unmount'} {shell_word(held['path'])}"
        raise CowfsError("busy", f"{held['path']} is mounted, so its history stays", f"`{way_out}` first")
    if not yes and confirm.is_on_a_terminal():
        total = size(sum(each["store_size"] for each in chosen))
        confirm.confirm(call, f"Erase the whole history of {path} ({total}), with its forks and quarantine?")
    stores = [each["store"] for each in chosen if each["store"]]
    left = [f"{store}/{name}" for store in stores for name in registry.erase(store)]
    freed = sum(each["store_size"] for each in chosen) - sum(map(registry.size_of, stores))
    if call.json:
        call.print_json({"workspace": path, "stores": stores, "freed": freed, "left": left})
        return 0
    call.out.line(f"Erased the history of {path}, which freed {size(freed)}. None of its files changed.")
    for name in left:
        call.out.line(f"Left {name}, which is not part of a store.")
    if any(each["enabled"] for each in chosen):
        call.hint(f"it is still enabled: `cowfs disable {shell_word(path)}` ends that", call.out)
    return 0
