"""`log`, `show`, `cat`, `checkpoint` and `events`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, NO_IGNORED, OF_SESSION, SECRETS, Option, one_or_more, zero_or_more
from cowfs.cli.output import lists, patches
from cowfs.cli.output.phrases import counted, moment, shell_word, shortened, titled
from cowfs.cli.output.progress import progress_bar
from cowfs.cli.output.terminal import Stream
from cowfs.cli.refs import similar_paths, subject_and_paths
from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.text import writers

if TYPE_CHECKING:
    from cowfs.cli.output.terminal import Span

_FILTERS = ("session", "no_ignored", "deleted", "since", "grep")
_LISTING_VERBS = ("list", "ls", "show", "log")
_OTHER_VERBS = ("delete", "remove", "rm", "create", "add", "restore", "help")


class _Row(NamedTuple):
    """One line of `cowfs log`: a turn, a step, a restore, a checkpoint or a period without a mount."""

    ref: tuple[str, str]
    time: float
    session: str
    counts: api.Counts | None
    text: list[Span]


@command(
    "log",
    "[PATH...]",
    "list turns, newest first",
    Option("-n", "N", "how many turns (20; 0 for all)", type=zero_or_more),
    Option("--before", "TURN", "only turns older than this one", type=one_or_more),
    Option("--steps", "", "list each turn's steps"),
    OF_SESSION,
    Option("--patch", "", "print each turn's diff too", short="-p"),
    Option("--search", "TEXT", "only turns that added or removed this text", short="-S"),
    Option("--deleted", "", "only turns that deleted something"),
    Option("--since", "TIME", "only turns since this time, such as 2h or yesterday"),
    Option("--grep", "TEXT", "only turns whose label, or a step's, holds this text"),
    NO_IGNORED,
    SECRETS,
)
def log(call: Invocation, operands: list[str], search: str | None, patch: bool, **given: Any) -> int:
    """With a PATH it counts only that, and follows it back through renames and moved directories.
    A PATH in quotes may be a glob, such as '*.sql'.
    """
    if given["grep"] == "":
        raise CowfsError("usage", "the text to search for is empty", "give it after --grep")
    if search == "":
        raise CowfsError("usage", "the text to search for is empty", "give it after -S")
    paths = [call.path(operand) for operand in operands]
    with progress_bar(call.err, "Searching") as on_progress:
        found = call.client().log(
            paths, search=search, patch=patch and call.json, on_progress=on_progress, **given
        )
    if call.json:
        call.print_json(found)
        return 0
    filtered = bool(paths or search or any(map(given.get, _FILTERS)))
    if filtered:
        found["unmounted"] = []
    if given["since"] or given["grep"] or given["deleted"]:
        found["checkpoints"] = []
    expired = found.get("expired", [])
    if not found["turns"] and not expired:
        call.out.line("No turn matches." if filtered or given["before"] else "No turns yet.")
        is_only_a_name = len(operands) == 1 and not (
            search or given["before"] or any(map(given.get, _FILTERS))
        )
        if (
            is_only_a_name
            and not os.path.lexists(paths[0])
            and (hint := similar_paths(call, operands[0], "log"))
        ):
            call.hint(hint, call.out)
    rows = (
        list(_timeline(found, given["before"])) if found["turns"] or found["restores"] or not filtered else []
    )
    if patch:
        _print_with_diffs(call, rows, found, paths, given)
    else:
        _print_rows(call.out, rows)
    if found["more"]:
        call.out.line(("... older turns follow (-n 0 lists them all)", "dim"))
    for each in expired:
        newest = f"{titled(each['ref'])}, of {moment(each['time'])}"
        call.out.line(
            (f"Versions of {each['path']} have expired, the newest of them from {newest}.", "yellow")
        )
    for problem in found.get("unsearched", []):
        call.warn(f"a version of {problem['path']} was not searched: {problem['reason']}")
    return 0


def _print_with_diffs(
    call: Invocation, rows: list[_Row], found: api.Log, paths: list[str], given: dict[str, Any]
) -> None:
    options = {"no_ignored": given["no_ignored"], "secrets": given["secrets"]}
    turns = {str(turn["id"]): turn for turn in found["turns"]}
    with patches.pager(call.out) as out:
        for row in rows:
            _print_rows(out, [row])
            ref = row.ref[0].strip()
            turn = turns.get(ref.partition(".")[0])
            params = {**options, "paths": turn.get("paths") if turn else paths}
            if turn and not turn["marked"] and not given["steps"]:
                # Each step of an unmarked turn is one save by a person, so each gets a diff of its own.
                [alone] = call.client().log(paths, n=1, before=turn["id"] + 1, steps=True, **options)["turns"]
                for step in reversed(alone["steps"]):
                    _print_rows(out, [_step_row(step)] * (len(alone["steps"]) > 1))
                    patches.print_diff(call, out, params | {"ref": step["id"]})
            elif ref.startswith("r") or (turn and ("." in ref or not turn.get("steps"))):
                patches.print_diff(call, out, params | {"ref": ref})


def _timeline(found: api.Log, before: int | None) -> Iterator[_Row]:
    """Newest first, with each restore and checkpoint above the turn that it came after."""
    oldest = found["turns"][-1]["id"] if found["more"] and found["turns"] else 0
    entries = [((turn["id"], 0.0), _turn_rows(turn)) for turn in found["turns"]]
    for restore in found["restores"]:
        text: list[Span] = [(shortened(restore["label"] or restore["action"]), "magenta")]
        text += _outcome(restore) + [(" [taken back]", "dim")] * restore["undone"]
        text += [(" [partly taken back]", "dim")] * restore.get("partly_undone", False)
        row = _Row((restore["ref"], "magenta"), restore["time"], restore["session"], None, text)
        entries.append(((restore["after_turn"], restore["time"]), [row]))
    for span in found["unmounted"]:
        until = f"until {moment(span['to'])}" if span["to"] else "since then"
        row = _Row(("-", "dim"), span["from"], "", None, [(f"not mounted {until}", "dim")])
        entries.append(((span["after_turn"], span["from"]), [row]))
    for point in found["checkpoints"]:
        if oldest <= point["after_turn"] and (before is None or point["after_turn"] < before):
            row = _Row(("*", "cyan"), point["time"], "", None, [(f"checkpoint {point['name']}", "cyan")])
            entries.append(((point["after_turn"], point["time"]), [row]))
    for _, rows in sorted(entries, key=lambda entry: entry[0], reverse=True):
        yield from rows


def _outcome(restore: api.Restore | api.Show) -> list[Span]:
    if restore.get("outcome") == "interrupted":
        return [(f" [interrupted, {'and' if restore['ended'] else 'yet to be'} taken back]", "red")]
    return [(" [done in part]", "yellow")] if restore.get("outcome") == "partial" else []


def _turn_rows(turn: api.Turn) -> list[_Row]:
    text = _label_and_state(
        turn, "(no label)" if turn["marked"] else f"(outside any agent's turn, {writers.phrase(turn)})"
    )
    if turn["label"] and not turn["marked"]:
        text.append((f" ({writers.phrase(turn)})", "dim"))
    if turn.get("coverage", "full") != "full":
        text.append((f" [coverage: {turn['coverage']}]", "yellow"))
    row = _Row((str(turn["id"]), "bold"), turn["started"], turn["session"], turn.get("counts"), text)
    return [row, *map(_step_row, reversed(turn.get("steps", [])))]


def _step_row(step: api.Step) -> _Row:
    text = ["  ", *_label_and_state(step, "(no label)")]
    return _Row((f"  {step['id']}", "dim"), step["started"], "", step.get("counts"), text)


def _label_and_state(part: api.Turn | api.Step, placeholder: str) -> list[Span]:
    return [shortened(part["label"]) or (placeholder, "dim"), *_state(part)]


def _state(part: api.Turn | api.Step | api.Show) -> list[Span]:
    states: list[Span] = [(" [open]", "green")] if part["ended"] is None else []
    states += [(" [partly undone]", "yellow")] * part.get("partly_undone", False)
    return [*states, (" [undone]", "magenta")] if part["undone"] else states


def _print_rows(out: Stream, rows: list[_Row]) -> None:
    table: list[list[list[Span]]] = [
        [
            [row.ref],
            [(moment(row.time), "dim")],
            lists.tally(row.counts) if row.counts else [],
            [(shortened(row.session, 24), "cyan")],
            row.text,
        ]
        for row in rows
    ]
    lists.print_table(out, table)


@command(
    "show",
    "[REF] [PATH...]",
    "list what a turn, a step or a range changed",
    Option("--session", "NAME", "all that this session changed, or its part of REF"),
    Option("--fork", "NAME", "what this fork has changed, instead of a REF"),
    NO_IGNORED,
    SECRETS,
    ALL,
)
def show(call: Invocation, operands: list[str], everything: bool, **given: Any) -> int:
    """REF is by default `last`, the newest turn of an agent that changed something. The coverage says whether
    all of it can be brought back.
    """
    with subject_and_paths(call, operands, given["session"], given["fork"]) as params:
        params |= {name: value for name, value in given.items() if value}
        shown: api.Show = call.client().call("show", params | lists.page(call.json or everything))
    if call.json:
        call.print_json(shown)
        return 0
    out = call.out
    is_fork = str(shown["id"]).startswith("fork:")
    title = str(shown["id"]).replace("fork:", "fork ") if is_fork else titled(shown["id"], shown["label"])
    out.line((title[0].upper() + title[1:], "bold"), *([] if is_fork else [*_outcome(shown), *_state(shown)]))
    author = f"session {shown['session']}" if shown["session"] else "no session"
    author += "" if shown["marked"] else f", {writers.phrase(shown)}"
    author = counted(len(shown["turns"]), "turn") if "turns" in shown else author
    author = "" if is_fork else f"{author}, "
    out.line(f"{moment(shown['started'])}, {author}", *lists.tally(shown["counts"]))
    lists.print_stakes(out, shown, ("It ", "red"))
    if len(shown["steps"]) > 1:
        steps = shown["steps"] if everything else shown["steps"][: lists.SHORT_LIST]
        out.line("Steps:")
        _print_rows(out, [_step_row(step) for step in steps])
        lists.print_remainder(out, len(shown["steps"]) - len(steps))
    out.line("Changes:" if shown["changes"] or shown["folded"] else "No changes.")
    lists.print_changes(out, shown)
    lists.print_refusals(out, shown.get("refused", []), everything)
    lists.print_git(out, shown, everything)
    lists.print_meanwhile(out, shown)
    lists.print_coverage(out, shown)
    return 0


@command(
    "cat",
    "REF PATH",
    "print PATH as it was just before REF",
    Option("--after", "", "the bytes that REF left, instead"),
)
def cat(call: Invocation, operands: list[str], after: bool) -> int:
    """It works for a file that REF deleted: `cowfs cat last notes.txt > notes.txt`."""
    ref, path = operands
    params = {"ref": ref, "path": call.path(path), "after": after}
    patches.print_contents(call, call.client().stream("cat", params))
    return 0


@command(
    "checkpoint",
    "[NAME]",
    "name the present state, to return to it later",
    Option("--delete", "", "forget the checkpoint NAME"),
    Option("--list", "", "list the checkpoints, newest first", name="lists_them"),
)
def checkpoint(call: Invocation, operands: list[str], delete: bool, lists_them: bool) -> int:
    """`cowfs restore NAME` returns to it. No file is copied, and what a named checkpoint needs is never
    evicted.
    """
    name = operands[0] if operands else None
    if lists_them and (name or delete):
        raise CowfsError("usage", "--list takes no name and no --delete", "`cowfs checkpoint --list`")
    verb = name.lower() if name and not delete and "--" not in call.words else ""
    if lists_them or verb in _LISTING_VERBS:
        return _list_checkpoints(call)
    if verb in _OTHER_VERBS:
        raise CowfsError(
            "usage",
            f"{name} reads as a command, so no checkpoint was made",
            f"`cowfs checkpoint --help` lists the flags; `cowfs checkpoint -- {name}` uses it as a name",
        )
    if delete and not name:
        raise CowfsError(
            "usage", "--delete needs the checkpoint's name", "`cowfs checkpoint --list` lists them"
        )
    point: api.Checkpoint = call.client().call("checkpoint", {"name": name, "delete": delete or None})
    if call.json:
        call.print_json(point)
    elif delete:
        call.out.line(f"Deleted checkpoint {point['name']}. No file changed.")
    else:
        call.out.line(f"Made checkpoint {point['name']}.")
        call.hint(f"`cowfs restore {shell_word(point['name'])}` returns to it", call.out)
    return 0


def _list_checkpoints(call: Invocation) -> int:
    points = call.client().log(n=1)["checkpoints"]
    if call.json:
        call.print_json({"checkpoints": points})
    elif not points:
        call.out.line("No checkpoints yet.")
        call.hint("`cowfs checkpoint NAME` makes one", call.out)
    else:
        rows: list[list[list[Span]]] = [
            [[(each["name"], "cyan")], [(moment(each["time"]), "dim")], [f"after turn {each['after_turn']}"]]
            for each in points
        ]
        lists.print_table(call.out, rows)
    return 0


@command("events", "", "stream turns and restores as JSON lines")
def events(call: Invocation) -> int:
    for event in call.client().events():
        call.print_json(event)
        call.out.flush()
    return 0
