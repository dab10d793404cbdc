"""Carries out `install` and `uninstall`: each harness's settings, and then the shell's start-up file."""

import contextlib
import io
import json
import shutil
import sys

from cowfs.agents import installed
from cowfs.agents.dsh import install as dsh
from cowfs.agents.harnesses import HARNESSES, Harness
from cowfs.agents.install import command, start_up
from cowfs.agents.install.command import FileResult
from cowfs.cli.invocation import Invocation
from cowfs.cli.output.confirm import is_on_a_terminal
from cowfs.daemon import enabled
from cowfs.errors import CowfsError


def run(
    call: Invocation,
    names: list[str],
    profiles: list[str],
    user: bool,
    project: bool,
    dry_run: bool,
    yes: bool = False,
) -> int:
    adding, place = call.command == "install", call.directory if project else None
    harnesses = [*dict.fromkeys(map(command.harness_named, names))] or _found(adding, place)
    hint = f"`cowfs {call.command} --help` lists what it takes"
    if names and HARNESSES["dsh"] in harnesses and (user or project):
        raise CowfsError("usage", "dsh takes --profile, and neither --user nor --project", hint)
    if profiles and harnesses != [HARNESSES["dsh"]]:
        raise CowfsError("usage", "only dsh takes --profile", hint)
    if user and project:
        raise CowfsError("usage", "give either --user or --project", hint)

    reports: list[dict[str, object]] = []
    files: list[FileResult] = []
    todo: list[str] = []
    for harness in harnesses:
        if harness.files:
            edited = command.edit_settings(harness, place, adding=adding, dry_run=dry_run)
            _show(call, edited, dry_run)
            own = command.still_to_do(harness, place) if adding else []
            scope = "project" if project else "user"
            summary = {"harness": harness.name, "scope": scope, "dry_run": dry_run}
            reports.append({**summary, "tested_with": harness.tested_with, "files": edited, "todo": own})
            files += edited
            todo += own
        else:
            reports += _edit_dsh(call, profiles, dry_run)
        if adding and not dry_run:
            installed.add(harness.name, place)
        elif not dry_run and not profiles:
            installed.remove(harness.name, place)

    if adding:
        shell_files, advice = _offer_the_line(call, harnesses, dry_run, yes)
    else:
        shell_files, advice = _take_the_line_out(harnesses, place, dry_run)
    _show(call, shell_files, dry_run)
    if call.json:
        result = reports[0] if len(names) == 1 else {"harnesses": reports}
        call.print_json({**result, "start_up": {"files": shell_files, "todo": advice}})
    elif (advice or todo) and not dry_run:
        call.out.line()
        call.out.line("Still to do:")
        for item in dict.fromkeys([*advice, *todo]):
            call.out.line(f"- {item}")
    elif not harnesses:
        call.out.line("No harness is installed.")
    left = sum(file["outcome"] == "left" for file in files)
    if left and left == len(files):
        return 1
    return 4 if left or any(file["outcome"] == "left" for file in shell_files) else 0


def _found(adding: bool, place: str | None) -> list[Harness]:
    """The harnesses to act on when none is named."""
    known = [harness for harness in HARNESSES.values() if harness.files or not place]
    if not adding:
        return [
            each for each in known if place in installed.places(each.name) or command.has_hooks(each, place)
        ]
    if on_path := [each for each in known if shutil.which(each.program) or shutil.which(each.name)]:
        return on_path
    hint = f"name one of {', '.join(HARNESSES)}; `cowfs run -- COMMAND` records any other program"
    raise CowfsError("unavailable", "no harness that cowfs knows is on PATH", hint)


def _show(call: Invocation, files: list[FileResult], dry_run: bool) -> None:
    for file in [] if call.json else files:
        for line in command.describe(file, call.command, dry_run):
            call.out.line(line.expandtabs(4))


def _edit_dsh(call: Invocation, profiles: list[str], dry_run: bool) -> list[dict[str, object]]:
    """DSH's installer prints its own report. With --json, that is returned instead."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        dsh.run(call.command, profiles, dry_run=dry_run, as_json=call.json)
    if call.json:
        return [json.loads(printed.getvalue())]
    for line in printed.getvalue().splitlines():
        call.out.line(line)
    return []


def _offer_the_line(
    call: Invocation, harnesses: list[Harness], dry_run: bool, yes: bool
) -> tuple[list[FileResult], list[str]]:
    """Returns what was done to the start-up file, and what is left for the user to do."""
    shell, program = start_up.users_shell(), harnesses[0].program
    by_hand = f"start it with `cowfs run --harness -- {program}`"
    if shell not in start_up.SHELLS:
        return [], [f"cowfs has no code for the shell {shell}, so {by_hand}."]
    planned = command.edit_start_up(shell, adding=True, dry_run=True)
    if planned["outcome"] in ("created", "changed") and not dry_run:
        if not (yes or _agrees(call, planned, program)):
            adding = f"`cowfs install {' '.join(each.name for each in harnesses)} --yes`"
            return [], [
                f"Until {planned['path']} loads `cowfs shell-init`, typing `{program}` is protected only "
                f"in a mounted project. {adding} adds that line; or {by_hand}."
            ]
        planned = command.edit_start_up(shell, adding=True, dry_run=False)
    after = "Once that line is there, open" if planned["outcome"] == "left" else "Open"
    return [planned], [f"{after} a new terminal. There, `{program}` is protected in any repository."]


def _agrees(call: Invocation, planned: FileResult, program: str) -> bool:
    if call.json or not is_on_a_terminal():
        return False
    call.out.flush()
    call.err.line(f"With this line in {planned['path']}, `{program}` is recorded wherever you start it:")
    call.err.line(f"  {planned['lines'].strip()}")
    call.err.line("Add it? [Y/n]")
    call.err.flush()
    answer = sys.stdin.buffer.readline(100)
    return bool(answer) and answer.strip().lower() in (b"", b"y", b"yes")


def _take_the_line_out(
    harnesses: list[Harness], place: str | None, dry_run: bool
) -> tuple[list[FileResult], list[str]]:
    going = {(harness.name, place) for harness in harnesses if dry_run}
    if any((name, each) not in going for name in HARNESSES for each in installed.places(name)):
        return [], []
    # The user may have changed shells since the line was added.
    results = [command.edit_start_up(shell, adding=False, dry_run=dry_run) for shell in start_up.SHELLS]
    results = [result for result in results if result["outcome"] != "unchanged"]
    if results and enabled.workspaces():
        return results, ["For shells to go on entering enabled workspaces, see `cowfs shell-init --help`."]
    return results, []
