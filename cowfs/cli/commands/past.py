"""`checkout`, `exec`, `bisect` and `commit`: commands that use an earlier state and leave the workspace's
files alone.
"""

import os
import sys

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation, absolute
from cowfs.cli.options import AFTER, Option
from cowfs.cli.output import lists, patches
from cowfs.cli.output.past import print_gaps, report_command, state_phrase
from cowfs.cli.output.phrases import counted, shell_word, shortened, titled
from cowfs.cli.output.progress import progress_bar
from cowfs.cli.refs import ref_and_paths
from cowfs.cli.restores import EXIT_CODES
from cowfs.errors import CowfsError
from cowfs.protocol import past_results

_ALL = Option("--all", "", "list every path that is not as it was", name="everything")
_WHY_NOT_COMMITTED = {
    "head": (
        "it does not apply to HEAD",
        "`cowfs commit FIRST..{turn}` includes the turns that it builds on; or name the other paths",
    ),
    "index": (
        "it conflicts with what is staged",
        "`git diff --cached` shows that; commit it, or unstage it with `git restore --staged PATH`",
    ),
    "programs": (
        "an agent changed a hook, a filter or the signing program, or git's settings for them",
        "read those files; then `cowfs undo TURN PATH` takes the change back, or --trust-hooks accepts it",
    ),
}
_VERDICT_STYLES = {"good": "green", "bad": "red", "skip": "yellow"}


@command(
    "checkout",
    "REF DIR",
    "write the whole tree as it was just before REF into a new or empty directory",
    AFTER,
    Option("--further-roots", "", "write the further roots too, each at its place beside the workspace"),
    _ALL,
)
def checkout(
    call: Invocation, operands: list[str], after: bool, further_roots: bool, everything: bool
) -> int:
    """Ignored files and `.git` are written too, so another agent can go on working in DIR.

    It exits with 4, and names them, if some paths are not as they were.
    """
    ref, directory = operands
    if not directory:
        raise CowfsError("usage", "the directory is an empty string", "name a new or empty directory")
    target = absolute(os.path.join(call.directory, os.path.expanduser(directory)))
    with progress_bar(call.err, "Writing") as on_progress:
        done = call.client().checkout(
            ref, target, after=after, further_roots=further_roots, on_progress=on_progress
        )
    if call.json:
        call.print_json(done)
    else:
        part = ", only in part" * bool(done["gaps"])
        state, files = state_phrase(done["state"]), counted(done["files"], "file")
        call.out.line(f"Wrote {state} to {done['directory']}{part}: {files}.")
        print_gaps(call.out, done["gaps"], everything)
        for environment in done["environments"]:
            call.warn(
                f"the virtual environment {environment} in the copy still runs or imports the original's "
                "files; make it again there, or use `cowfs fork`, in which paths stay the same"
            )
    return EXIT_CODES.get(done["outcome"], 0)


@command("exec", "REF CMD...", "run a command in the workspace as it was just before REF", AFTER, _ALL)
def execute(call: Invocation, operands: list[str], after: bool, everything: bool) -> int:
    """CMD sees the past at the workspace's own path, so virtual environments and build caches work. What it
    writes there is thrown away, and nobody else sees any of it. It is no sandbox: other writes are real.

    It exits with CMD's status, or with 125 if the state cannot be rebuilt.
    """
    ref, *words = operands
    done = call.client().exec(ref, words, after=after, directory=call.directory)
    return report_command(call, done, everything)


@command(
    "bisect",
    "CMD...",
    "find the first step after which a command fails",
    Option("--good", "REF", "CMD passed in the state after REF (default: the oldest that is kept)"),
    Option("--bad", "REF", "CMD failed in the state after REF (default: the present)"),
    Option("--quiet", "", "hide what CMD prints"),
)
def bisect(call: Invocation, operands: list[str], good: str | None, bad: str | None, quiet: bool) -> int:
    """CMD runs as under `cowfs exec`, so nothing changes. As for `git bisect run`, its status 0 means good,
    125 skips a state, any other below 128 means bad, and a higher one stops the search.

    It exits with 4 if skipped states leave several suspects, or if CMD met a path that is not as it was.
    """

    def report_trial(trial: past_results.Trial) -> None:
        if trial["verdict"]:
            error = f": {trial['error']}" if "error" in trial else ""
            verdict = (trial["verdict"], _VERDICT_STYLES[trial["verdict"]])
            call.err.line(("cowfs: ", "dim"), verdict, f" (exit {trial['status']}){error}")
        else:
            label = f" ({shortened(trial['label'])})" * bool(trial["label"])
            left = f"{counted(trial['left'], 'step')} left"
            call.err.line(("cowfs: ", "dim"), f"{left}; testing {state_phrase(trial['state'])}{label}")
        call.err.flush()

    with open(os.devnull, "wb") as nowhere:
        output = nowhere if quiet else sys.stderr.fileno()
        found = call.client().bisect(
            operands, good=good, bad=bad, directory=call.directory, output=output, on_trial=report_trial
        )
    if call.json:
        call.print_json(found)
    else:
        _print_first_bad_step(call, found)
    return EXIT_CODES.get(found["outcome"], 0)


def _print_first_bad_step(call: Invocation, found: past_results.Bisected) -> None:
    out, runs = call.out, counted(found["runs"], "run")
    if found["ref"] is None:
        out.line((f"States had to be skipped, so the first bad step is in doubt ({runs}).", "yellow"))
        out.line(f"It is one of: {', '.join(found['suspects'])}")
    else:
        session = f", of session {found['session']}" * bool(found["session"])
        out.line(
            (f"The command first fails after {titled(found['ref'], found['label'])}", "bold"),
            f"{session} ({runs}).",
        )
        patches.print_stat(out, found["files"], found["folded"], found["total"])
        if found["alongside"]:
            out.line(f"These were under way then too, and may be the cause: {', '.join(found['alongside'])}")
    print_gaps(out, found["gaps"], everything=False)
    if found["undo"]:
        call.hint(f"`cowfs diff {found['ref']}` shows it; `{found['undo']}` takes it back", out)


@command(
    "commit",
    "REF [PATH...]",
    "make a git commit of just the changes of a turn, a step or a range",
    Option("--message", "MESSAGE", "the commit's message (default: the label)", short="-m", multiple=True),
    Option("--dry-run", "", "say what would be committed, and change nothing"),
    Option("--secrets", "", "commit files that look secret too"),
    Option("--trust-hooks", "", "run hooks, filters and the signing program though an agent changed them"),
)
def commit(call: Invocation, operands: list[str], message: list[str] | None, **switches: bool) -> int:
    """It runs `git commit`, with your hooks, filters and signature. It leaves out ignored files, secret files
    and what was undone. Your files, later edits and what you had staged stay as they are.

    It changes nothing, and exits with 3, if the changes do not apply to HEAD or to what is staged, or if an
    agent changed a program that git would run.
    """

    def pass_on(line: str) -> None:
        call.err.line(line, keep="\t")
        call.err.flush()

    text = "\n\n".join(message) if message else None
    with ref_and_paths(call, operands):
        paths = [call.path(operand) for operand in operands[1:]]
        done = call.client().commit(operands[0], paths, message=text, on_output=pass_on, **switches)
    if call.json:
        call.print_json(done)
    else:
        _print_commit(call, done)
    return EXIT_CODES.get(done["outcome"], 0)


def _print_commit(call: Invocation, done: past_results.Committed) -> None:
    out, what = call.out, titled(done["ref"])
    if done["conflicts"]:
        cause, hint = _WHY_NOT_COMMITTED[done["cause"]]
        out.line((f"Cannot commit {what}: {cause}. Nothing was changed.", "red"))
        lists.print_problems(out, "conflict", "red", done["conflicts"], everything=False)
        turn = shell_word(str(done["ref"]).rpartition("..")[2])
        call.hint(hint.format(turn=turn), out)
        return
    if not done["paths"]:
        out.line(f"Nothing to commit: what {what} changed is in HEAD, ignored, undone or left out.")
    else:
        verb = f"Committed {what} as {done['commit'][:7]}" if done["commit"] else f"Would commit {what}"
        subject = done["message"].partition("\n")[0]
        out.line((f"{verb} on {done['branch'] or 'a detached HEAD'}: ", "bold"), subject)
        for path in done["paths"][: lists.SHORT_LIST]:
            out.line(f"  {path}")
        if len(done["paths"]) > lists.SHORT_LIST:
            out.line((f"  ... and {len(done['paths']) - lists.SHORT_LIST:,} more", "dim"))
    lists.print_problems(out, "left out", "yellow", done["left_out"], everything=False)
    lists.print_problems(out, "skipped", "dim", done["passed_over"], everything=False)
