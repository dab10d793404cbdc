"""`undo`, `restore` and `redo`, and the report that each ends with."""

import os
from collections.abc import Mapping

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import AFTER, ALL, OF_SESSION, RESTORING, Option, one_or_more
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, shell_word, titled
from cowfs.cli.output.progress import progress_bar
from cowfs.cli.output.terminal import Stream
from cowfs.cli.refs import ref_and_paths
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.protocol import api

_EXIT_CODES = {"conflict": 3, "partial": 4}
_WAYS_OUT = {
    "--merge": "keeps the later changes too, where text merges cleanly",
    "--skip-conflicts": "leaves those paths and does the rest",
    "--force": "overwrites them, and keeps what it overwrote in quarantine",
}
# What was done, what would be done, and what was not.
_VERBS = {
    "undo": ("Undid", "Would undo", "Cannot undo"),
    "restore": ("Restored", "Would restore", "Cannot restore"),
    "redo": ("Took back", "Would take back", "Cannot take back"),
}


@command(
    "undo",
    "[REF] [PATH...]",
    "take back the newest turn, or just REF",
    Option("--count", "N", "take back the newest N turns", type=one_or_more),
    Option("--steps", "N", "take back the newest N steps", type=one_or_more),
    OF_SESSION,
    *RESTORING,
)
def undo(
    call: Invocation,
    operands: list[str],
    count: int | None,
    steps: int | None,
    session: str | None,
    **switches: bool,
) -> int:
    """Again goes further back. With a REF, or paths of one, later work is kept. Nothing is destroyed:
    `cowfs redo` reverses it, and what it overwrites goes to the quarantine.

    If a path has changed since, that is a conflict: nothing is changed, and it exits with 3. --merge,
    --skip-conflicts and --force are the ways on. It exits with 4 if it did only a part.
    """
    if sum(map(bool, (operands, count, steps))) > 1:
        raise CowfsError("usage", "give only one of REF, --count and --steps", "`cowfs undo --help` explains")
    with ref_and_paths(call, operands) as params:
        params |= {"count": count, "steps": steps, "session": session}
        return apply(call, switches, "undo", params)


@command(
    "restore", "REF [PATH...]", "return the workspace, or those paths, to just before REF", AFTER, *RESTORING
)
def restore(call: Invocation, operands: list[str], **switches: bool) -> int:
    """Unlike `undo REF`, it also takes back all that came later, whoever made it. Given a
    checkpoint or a time, it returns to that. `cowfs redo` reverses it.
    """
    with ref_and_paths(call, operands) as params:
        point = "the last turn" if operands[0].lower() == "last" else titled(operands[0])
        side = "after" if switches["after"] else "before"
        subject = f"to {point}" if point.startswith(("checkpoint", "time")) else f"to {side} {point}"
        return apply(call, switches, "restore", params, subject)


@command(
    "redo",
    "",
    "reverse the newest undo or restore",
    OF_SESSION,
    Option(
        "--all",
        "",
        "take back every undo and restore since the last other change, and list every path",
        name="everything",
    ),
    *(option for option in RESTORING if option is not ALL),
)
def redo(call: Invocation, session: str | None, **switches: bool) -> int:
    """Again goes further back. It exits with 3, and changes nothing, if a path has changed since."""
    return apply(call, switches, "redo", {"session": session, "all": switches["everything"] or None})


def apply(
    call: Invocation,
    switches: Mapping[str, bool],
    method: str,
    params: Mapping[str, object],
    subject: str = "",
) -> int:
    given = {name: True for name, is_on in switches.items() if is_on}
    everything, patch = given.pop("everything", False), switches["patch"]
    if patch and not switches["dry_run"]:
        raise CowfsError("usage", "--patch shows a plan, so it needs --dry-run", "add --dry-run")
    # A patch lacks nothing, so its list of changes is whole too.
    page = lists.page(call.json or everything or patch)
    report = request(call, call.client(), method, {**params, **given, **page})
    if call.json:
        call.print_json(report)
    elif patch:
        from cowfs.cli.commands import diff

        diff.print_patch(call.out, report.get("patch", ""))
        call.out.flush()
        print_report(
            call, call.out if call.out.is_terminal else call.err, report, _as_typed(call), subject, everything
        )
        diff.warn_of_omissions(call, report.get("files", []))
        if is_cut := report.get("next") is not None:
            call.warn("the patch is too long, and stops early; name fewer paths")
        if report["outcome"] == "planned":
            return _EXIT_CODES["partial"] if is_cut else diff.exit_code(report.get("files", []))
    else:
        print_report(call, call.out, report, _as_typed(call), subject, everything)
    if not call.json and report["ref"] and _stands_in_a_deleted_directory():
        call.hint('your shell has lost its directory: `cd "$PWD"` enters it again', call.out)
    return _EXIT_CODES.get(report["outcome"], 0)


def _as_typed(call: Invocation) -> str:
    # A flag is going to be appended, so the operands that followed `--` become paths that cannot be flags.
    end = call.words.index("--") if "--" in call.words else len(call.words)
    operands = [f"./{word}" if word.startswith("-") else word for word in call.words[end + 1 :]]
    return " ".join([call.command, *map(shell_word, call.words[:end] + operands)])


def request(call: Invocation, client: Client, method: str, params: Mapping[str, object]) -> api.Report:
    try:
        with progress_bar(call.err, "Restoring") as on_progress:
            report: api.Report = client.call(method, params, on_progress)
    except KeyboardInterrupt:
        if not params.get("dry_run"):
            call.warn("interrupted, but a restore that has begun never stays half done")
            call.hint("`cowfs log` shows whether it took place")
        raise
    return report


def _stands_in_a_deleted_directory() -> bool:
    try:
        os.getcwd()
    except OSError:
        return os.path.isdir(os.environ.get("PWD", ""))
    return False


def print_report(
    call: Invocation, out: Stream, report: api.Report, retry: str, subject: str = "", everything: bool = False
) -> None:
    """`retry` is the command that asks for this restore again; `subject` stands in for its targets."""
    outcome = report["outcome"]
    if "reached" in report:
        subject = f"to {titled(report['reached'])}"
    out.line(
        (
            _headline(report, subject or _targets(report)),
            {"conflict": "red", "partial": "yellow"}.get(outcome, "bold"),
        )
    )
    if outcome != "conflict":
        lists.print_changes(out, report, lists.RESTORE_VERBS)
        lists.print_git(out, report, everything)
    lists.print_problems(out, "conflict", "red", report["conflicts"], everything)
    lists.print_problems(out, "failed", "red", report["failures"], everything)
    lists.print_problems(out, "left", "yellow", report["left"], everything)
    lists.print_problems(out, "note", "cyan", report["notes"], everything)
    lists.print_meanwhile(out, report)
    named = {entry["ref"] for entry in report.get("meanwhile", [])}
    passed_over = [target for target in report["passed_over"] if target["ref"] not in named]
    for target in passed_over:
        out.line(f"Passed over {titled(target['ref'], target['label'])}: {target.get('reason')}.")
    if passed_over:
        call.hint(f"`cowfs undo {passed_over[0]['ref']}` asks for that one", out)
    if outcome == "conflict" and report.get("meanwhile") and not report.get("ways_out"):
        call.hint("if those changes are to stay, name an earlier turn: `cowfs log` lists them", out)
    if outcome == "conflict":
        for flag, effect in _WAYS_OUT.items():
            is_safe = "ways_out" not in report or flag[2:].replace("-", "_") in report["ways_out"]
            if is_safe and flag not in call.words:
                call.hint(f"`cowfs {retry} {flag}` {effect}", out)
        return
    if outcome != "nothing" or report["gaps"]:
        lists.print_coverage(out, report)
    if report["dry_run"]:
        out.line("This was a dry run: nothing changed.")
    elif report["ref"]:
        command = f"undo {report['ref']}" if report["action"] == "redo" else "redo"
        displaced = counted(report["quarantined_total"], "file")
        call.hint(f"`cowfs {command}` takes this back", out)
        if report["quarantined_total"]:
            call.hint(f"`cowfs quarantine list` has the {displaced} that this overwrote or removed", out)
    if not report["mounted"] and not report["dry_run"]:
        out.line("The directory is not mounted: nothing that changes in it now is recorded.")


def _targets(report: api.Report) -> str:
    targets = report["targets"]
    names = [titled(target["ref"], target["label"] if len(targets) == 1 else "") for target in targets[:5]]
    return ", ".join(names) + (f" and {len(targets) - 5:,} more" if len(targets) > 5 else "")


def _headline(report: api.Report, subject: str) -> str:
    action, outcome = report["action"], report["outcome"]
    if outcome == "nothing":
        return f"Nothing to {action}" + (f": no path would change ({subject})." if subject else ".")
    done, planned, refused = _VERBS[action]
    if outcome == "conflict":
        return f"{refused} {subject}: {counted(len(report['conflicts']), 'conflict')}. Nothing was changed."
    counts = report["counts"]
    effects = [
        (counts["added"], "brought back"),
        (counts["modified"], "reverted"),
        (counts["deleted"], "removed"),
        (len(report["conflicts"]), "in conflict"),
        (len(report["failures"]), "failed"),
        (len(report["left"]), "left as it is" if len(report["left"]) == 1 else "left as they are"),
    ]
    summary = ", ".join(f"{count:,} {effect}" for count, effect in effects if count) or "no path changed"
    if outcome == "partial" and not any(counts.values()):
        return f"{refused} {subject}: {summary}."
    words = [planned if report["dry_run"] else done, subject, "only in part" * (outcome == "partial")]
    return f"{' '.join(filter(None, words))}: {summary}."
