"""Names a past state or a fork's base, and reports how a command went in one."""

from collections.abc import Sequence

from cowfs.cli.invocation import Invocation
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import titled
from cowfs.cli.output.terminal import Stream
from cowfs.errors import CowfsError
from cowfs.protocol import api, past_results

UNMOUNTED_BASE = (
    "the workspace is not mounted, so a change to it now would show in its forks; `cowfs mount` prevents that"
)


def state_phrase(title: str) -> str:
    side, _, ref = title.partition(" ")
    if title == "the present":
        return title
    return (
        f"the state {side} {titled(ref)}" if side in ("before", "after") and ref else f"the state at {title}"
    )


def print_gaps(out: Stream, gaps: Sequence[api.Problem], everything: bool) -> None:
    if gaps:
        out.line(("Not as it was:", "yellow"))
        lists.print_problems(out, "gap", "yellow", gaps, everything)


def report_command(call: Invocation, done: past_results.Executed, everything: bool) -> int:
    """Reports on standard error, since standard output is the command's. Returns the command's status."""
    if call.json:
        call.err.json(done)
        return done["status"]
    if error := done.get("error"):
        call.report(CowfsError(**error))
    print_gaps(call.err, done["gaps"], everything)
    return done["status"]
