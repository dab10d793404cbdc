"""Names a past state or a fork's base, and reports how a command went in one."""

from collections.abc import Sequence

from cowfs.cli.invocation import Invocation
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import shell_word, titled
from cowfs.cli.output.terminal import Stream
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, outside_git_directory
from cowfs.protocol import api, past_results

_UNMOUNTED_BASE = (
    "the workspace is not mounted, so a change to it now would show in its forks; `cowfs mount` prevents that"
)


def warn_about_a_new_fork(call: Invocation) -> None:
    if (mount := find_mount(call.directory)) is None:
        call.warn(_UNMOUNTED_BASE)
    elif not outside_git_directory(mount.workspace):
        return
    status = call.client().status()
    roots = [status["workspace"], *(root["path"] for root in status["roots"])]
    if directory := outside_git_directory(*roots):
        call.warn(
            "this worktree's git directory lies outside it, so a fork cannot stage or commit; "
            f"forks get their own copy once the workspace is mounted with `--also {shell_word(directory)}`"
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
