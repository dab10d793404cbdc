"""`blame`: the step that wrote each line."""

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import SECRETS, Option
from cowfs.cli.output.patches import pager
from cowfs.cli.output.phrases import moment, shortened
from cowfs.cli.output.progress import progress_bar
from cowfs.cli.output.terminal import visible
from cowfs.protocol import api, past_results

_LABEL_WIDTH = 28
_SESSION_WIDTH = 16


@command(
    "blame",
    "PATH",
    "show the step, session and label that wrote each line of a file",
    Option("--at", "REF", "of the file as REF left it, instead of as it is now"),
    SECRETS,
)
def blame(call: Invocation, operands: list[str], at: str | None, secrets: bool) -> int:
    """It follows the file through renames. A line that an undo brought back goes to whoever first wrote it.

    `-` marks a line that is older than the history, and `?` one whose writer was not recorded.
    """
    params = {"path": call.path(operands[0]), "ref": at, "secrets": secrets}
    with progress_bar(call.err, "Reading versions") as on_progress:
        found: api.Blame = call.client().call("blame", params, on_progress)
    if call.json:
        call.print_json(found)
        return 0
    rows = [_columns(line, found["path"]) for line in found["lines"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    styles = ("bold", "dim", "cyan", "", "dim")
    with pager(call.out) as out:
        for line, row in zip(found["lines"], rows, strict=True):
            cells = [
                (f"{cell:{n}}  ", style) for cell, n, style in zip(row, widths, styles, strict=True) if n
            ]
            number = f"{line['number']:{len(str(found['total']))}}  "
            out.line(*cells, (number, "dim"), line["text"].removesuffix("\r"), keep="\t")
    for why in dict.fromkeys(
        line["why"] for line, row in zip(found["lines"], rows, strict=True) if row[0] == "?"
    ):
        call.warn(f"lines marked ?: {why}")
    return 0


def _columns(line: api.BlamedLine, path: str) -> list[str]:
    return [
        line["ref"] or ("-" if line.get("why") == past_results.OLDER_THAN_THE_HISTORY else "?"),
        moment(line["time"]) if line["time"] else "",
        shortened(visible(line["session"]), _SESSION_WIDTH),
        shortened(visible(line["label"]), _LABEL_WIDTH) or ("(no label)" if line["ref"] else ""),
        visible(line["path"]) if line["path"] != path else "",
    ]
