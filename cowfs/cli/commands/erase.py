"""`erase`: removes a file's saved contents from the history permanently."""

import os

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, Option
from cowfs.cli.output import confirm, lists
from cowfs.cli.output.phrases import counted, moment, shell_word, size, titled
from cowfs.cli.output.terminal import Stream
from cowfs.protocol import api


@command(
    "erase",
    "PATH [REF]",
    "erase a file's saved contents for good",
    confirm.YES,
    Option("--dry-run", "", "only list what it would erase"),
    ALL,
)
def erase(call: Invocation, operands: list[str], yes: bool, dry_run: bool, everything: bool) -> int:
    """For a secret, or to make room. It erases every saved version of PATH, or only what REF destroyed there.
    PATH may be a directory. Files in the workspace stay as they are.
    """
    client, path, ref = call.client(), call.path(operands[0]), operands[1] if operands[1:] else None
    result = client.erase(path, ref, dry_run=dry_run or not yes)
    must_ask = result["dry_run"] and result["total"] and not dry_run
    if must_ask or not call.json:
        _list(call.err if call.json else call.out, result, everything)
    amount = f"{counted(result['total'], 'saved version')} ({size(result['size'])})"
    if must_ask:
        confirm.confirm(call, f"Erase {amount}?")
        result = client.erase(path, ref)
    if call.json:
        call.print_json(result)
    elif not result["total"]:
        that = f" that {titled(ref)} destroyed" if ref else ""
        call.out.line(f"The history holds no contents of {operands[0]}{that}.")
        call.hint(f"`cowfs log {shell_word(operands[0])}` lists the turns that changed it", call.out)
    elif dry_run:
        call.out.line(f"Would erase {amount}.")
    else:
        call.out.line(
            f"Erased {counted(result['total'], 'saved version')}.",
            f" The store holds {size(result['store_size'])}.",
        )
        if os.path.lexists(path):
            call.hint(f"{operands[0]} is still in the workspace, so its next change saves it again", call.out)
    return 0


def _list(out: Stream, result: api.Erased, everything: bool) -> None:
    shown = result["versions"][: None if everything else lists.SHORT_LIST]
    if shown:
        lists.print_table(
            out,
            [
                [
                    [(titled(each["ref"]), "bold")],
                    [(moment(each["time"]), "dim")],
                    [size(each["size"])],
                    [each["path"]],
                ]
                for each in shown
            ],
        )
    lists.print_remainder(out, result["total"] - len(shown))
    lists.print_problems(out, "still held", "yellow", result["still_held"], everything)
    for name in result["checkpoints"]:
        out.labelled("warning", "yellow", f"checkpoint {name} cannot be restored in full without these")
