"""`fork`, `forks` and `discard`: commands that make, list and delete writable copies of the workspace."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import AFTER, Option
from cowfs.cli.output import lists
from cowfs.cli.output.past import state_phrase, warn_about_a_new_fork
from cowfs.cli.output.phrases import counted, size

if TYPE_CHECKING:
    from cowfs.cli.output.terminal import Span
    from cowfs.protocol.fork_results import ForkInfo

_PROCESSES_SHOWN = 3


@command(
    "fork",
    "NAME [REF]",
    "make a writable copy of the workspace, as it is or as it was just before REF",
    AFTER,
    Option("--from", "FORK", "copy that fork as it is now", name="parent"),
)
def fork(call: Invocation, operands: list[str], after: bool, parent: str | None) -> int:
    """It has every file, including ignored ones and `.git`, and takes only the space of what changes in it.
    `cowfs run --fork NAME -- CMD` works in it. It is no sandbox: writes elsewhere and the network are real.
    """
    name, ref = operands[0], operands[1] if operands[1:] else None
    made = call.client().fork(name, ref, after=after, parent=parent)
    if call.json:
        call.print_json(made)
        return 0
    source = f"the fork {parent}" if parent else state_phrase(made["base"]) if ref else "the workspace"
    call.out.line(f"Made the fork {name} from {source}.")
    warn_about_a_new_fork(call)
    call.hint(f"`cowfs run --fork {name} -- COMMAND` works in it", call.out)
    return 0


@command("forks", "", "list the forks, with their base, changes, size and running commands")
def forks(call: Invocation) -> int:
    """A fork's size includes what it shares with the forks that it was made from."""
    listed = call.client().forks()
    if call.json:
        call.print_json(listed)
    elif listed["forks"]:
        lists.print_table(call.out, [_row(each) for each in listed["forks"]])
    else:
        call.out.line("There are no forks.")
        call.hint("`cowfs fork NAME` makes one", call.out)
    return 0


def _row(info: ForkInfo) -> list[list[Span]]:
    notes: list[Span] = []
    if info["in_use"]:
        shown = [f"{each['command']} ({each['pid']})" for each in info["running"][:_PROCESSES_SHOWN]]
        more = len(info["running"]) - len(shown)
        notes.append((f"running {', '.join(shown)}{f' and {more} more' * bool(more)}".strip() + " ", "green"))
    if info["gaps"]:
        notes.append((f"{counted(len(info['gaps']), 'path')} of its base not as it was", "yellow"))
    return [
        [(info["name"], "bold")],
        [info["base"] + (f", by way of {info['parent']}" if info["parent"] else "")],
        [counted(info["changes"], "change")] if "changes" in info else [],
        [size(info["size"])],
        notes,
    ]


@command("discard", "NAME...", "delete forks, and all that was changed in them")
def discard(call: Invocation, operands: list[str]) -> int:
    """This cannot be undone. Forks that were made from them are unaffected.

    It deletes nothing, and exits with 3, if a process is still running in one of them.
    """
    done = call.client().discard(*operands)
    if call.json:
        call.print_json(done)
    else:
        call.out.line(f"Discarded {', '.join(done['discarded'])}.")
    return 0
