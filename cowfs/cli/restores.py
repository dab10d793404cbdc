"""Asks for a restore and prints its report, for `undo`, `restore`, `redo`, `quarantine` and `run`."""

import os
from collections.abc import Mapping

from cowfs.cli.invocation import Invocation
from cowfs.cli.output import lists, patches
from cowfs.cli.output.phrases import counted, shell_word, titled
from cowfs.cli.output.progress import progress_bar
from cowfs.cli.output.terminal import Stream
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.protocol import api

EXIT_CODES = {"conflict": 3, "partial": 4}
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
    "adopt": ("Adopted", "Would adopt", "Cannot adopt"),
}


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
    # A patch must be complete, so its list of changes is not shortened either.
    page = lists.page(call.json or everything or patch)
    report = request(call, call.client(), method, {**params, **given, **page})
    if call.json:
        call.print_json(report)
    elif patch:
        patches.print_patch(call.out, report.get("patch", ""))
        call.out.flush()
        print_report(
            call, call.out if call.out.is_terminal else call.err, report, _as_typed(call), subject, everything
        )
        patches.warn_of_omissions(call, report.get("files", []))
        if is_cut := report.get("next") is not None:
            call.warn("the patch is too long, and stops early; name fewer paths")
        if report["outcome"] == "planned":
            return EXIT_CODES["partial"] if is_cut else patches.exit_code(report.get("files", []))
    else:
        print_report(call, call.out, report, _as_typed(call), subject, everything)
    if not call.json and report["ref"] and _cwd_is_in_a_deleted_directory():
        call.hint('your shell has lost its directory: `cd "$PWD"` enters it again', call.out)
    return EXIT_CODES.get(report["outcome"], 0)


def _as_typed(call: Invocation) -> str:
    """Returns the command line as the user typed it, for a hint that repeats it with one more flag."""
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


def _cwd_is_in_a_deleted_directory() -> bool:
    try:
        os.getcwd()
    except OSError:
        return os.path.isdir(os.environ.get("PWD", ""))
    return False


def print_report(
    call: Invocation, out: Stream, report: api.Report, retry: str, subject: str = "", everything: bool = False
) -> None:
    """Prints the report of a restore, with hints for what to do next.

    `retry` is the command line that asks for the same restore again. `subject`, if given, replaces the list
    of targets in the headline.
    """
    outcome = report["outcome"]
    if "reached" in report:
        subject = f"to {titled(report['reached'])}"
    if "--hunk" in (word.partition("=")[0] for word in call.words) and report["targets"]:
        subject = f"a part of {_targets(report)}"
    out.line(
        (
            _headline(report, subject or _targets(report)),
            {"conflict": "red", "partial": "yellow"}.get(outcome, "bold"),
        )
    )
    if outcome != "conflict":
        lists.print_changes(out, report, None if report["action"] == "adopt" else lists.RESTORE_VERBS)
        lists.print_git(out, report, everything)
    lists.print_problems(out, "conflict", "red", report["conflicts"], everything)
    lists.print_problems(out, "failed", "red", report["failures"], everything)
    lists.print_problems(out, "left", "yellow", report["left"], everything)
    lists.print_problems(out, "note", "cyan", report["notes"], everything)
    lists.print_meanwhile(out, report)
    named = {entry["ref"] for entry in report.get("meanwhile", [])}
    passed_over = [target for target in report["passed_over"] if target["ref"] not in named]
    for target in passed_over:
        out.line(f"Skipped {titled(target['ref'], target['label'])}: {target.get('reason')}.")
    if passed_over:
        call.hint(f"`cowfs undo {passed_over[0]['ref']}` takes that one back", out)
    if outcome == "conflict" and report.get("meanwhile") and not report.get("ways_out"):
        call.hint("if those changes are to stay, name an earlier turn: `cowfs log` lists them", out)
    if outcome == "conflict":
        for flag, effect in _WAYS_OUT.items():
            is_safe = "ways_out" not in report or flag[2:].replace("-", "_") in report["ways_out"]
            if is_safe and flag not in call.words:
                kept = effect.replace("quarantine", "the history") if report["action"] == "adopt" else effect
                call.hint(f"`cowfs {retry} {flag}` {kept}", out)
        return
    if outcome != "nothing" or report["gaps"]:
        lists.print_coverage(out, report)
    if report["dry_run"]:
        out.line("This was a dry run: nothing changed.")
    elif report["ref"] and any(report["counts"].values()):
        command = f"undo {report['ref']}" if report["action"] in ("redo", "adopt") else "redo"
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
        (counts["added"], "added" if action == "adopt" else "brought back"),
        (counts["modified"], "modified" if action == "adopt" else "reverted"),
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
