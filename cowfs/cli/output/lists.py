"""Lists of changes, problems and gaps, shared by `show` and the reports of restores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cowfs.cli.output.phrases import counted
from cowfs.cli.output.terminal import Stream, visible
from cowfs.protocol import api
from cowfs.text import stakes

if TYPE_CHECKING:
    from cowfs.cli.output.terminal import Span

SHORT_LIST = 20
_LARGEST_TREES = 5
_KIND_STYLES = {
    "added": "green",
    "modified": "yellow",
    "deleted": "red",
    "renamed": "cyan",
    "metadata": "magenta",
}
# In a report, a change's kind is what the restore does to the path.
RESTORE_VERBS = {
    "added": "bring back",
    "modified": "revert",
    "deleted": "remove",
    "renamed": "move",
    "metadata": "metadata",
}


def page(everything: bool) -> dict[str, object]:
    """Returns the request parameters for a short listing with collapsed directories, or none for --all."""
    return {} if everything else {"fold": True, "limit": SHORT_LIST}


def tally(counts: api.Counts) -> list[Span]:
    """Formats the counts of added, modified and deleted paths as `+1 ~2 -3`."""
    spans: list[Span] = []
    for sign, count, style in (
        ("+", counts["added"], "green"),
        (" ~", counts["modified"], "yellow"),
        (" -", counts["deleted"], "red"),
    ):
        spans.append((f"{sign}{count}", style if count else "dim"))
    return spans


def print_changes(out: Stream, result: api.Show | api.Report, verbs: dict[str, str] | None = None) -> None:
    width = max(map(len, verbs.values() if verbs else _KIND_STYLES))
    for change in result["changes"]:
        kind = change["kind"]
        slash = "/" if change["type"] == "directory" else ""
        origin = f"{change['from']}{slash} -> " if "from" in change else ""
        word = verbs[kind] if verbs else kind
        mark = [(" [undone]", "magenta")] * change.get("undone", False)
        mark += [(" (replacing the file that was there)", "dim")] * change.get("replaced", False)
        mark += [(" (and edited)", "yellow")] * change.get("edited", False)
        if (old := change.get("old_mode")) and old != change.get("new_mode", old):
            mark.append((f" (mode {old} -> {change['new_mode']})", "dim"))
        out.line((f"  {word:{width}}  ", _KIND_STYLES[kind]), origin, change["path"], slash, *mark)
    print_remainder(out, result["total"] - len(result["changes"]))
    print_collapsed(out, result["folded"], f"  {'inside':{width}}  ")


def print_stakes(out: Stream, shown: api.Show, *lead: Span) -> None:
    for clause in stakes.sentences(shown):
        out.line(*lead, (clause, "red"))


def print_git(out: Stream, result: api.Show | api.Report, everything: bool) -> None:
    # Refs that a restore leaves alone are skipped here, since the report's notes name them with the reason.
    events = [event for event in result.get("git", ()) if event["kind"] != "stays"]
    shown = events if everything else events[:SHORT_LIST]
    width = max(map(len, RESTORE_VERBS.values() if "action" in result else _KIND_STYLES))
    for event in shown:
        where = "" if event["repository"] == ".git" else f" (in {event['repository']})"
        out.line((f"  {'git':{width}}  ", "blue"), event["text"], (where, "dim"))
    print_remainder(out, len(events) - len(shown))


def print_collapsed(out: Stream, trees: Sequence[api.Folded], lead: str) -> None:
    for tree in sorted(trees, key=_changes_in, reverse=True)[:_LARGEST_TREES]:
        out.line((lead, "dim"), tree["path"].rstrip("/"), "/  ", *tally(tree["counts"]))
    print_remainder(out, len(trees) - _LARGEST_TREES)


def _changes_in(tree: api.Folded) -> int:
    return tree["counts"]["added"] + tree["counts"]["modified"] + tree["counts"]["deleted"]


def print_remainder(out: Stream, count: int) -> None:
    if count > 0:
        out.line((f"  ... and {count:,} more (--all lists them)", "dim"))


def print_problems(
    out: Stream, label: str, style: str, problems: Sequence[api.Problem], everything: bool
) -> None:
    shown = problems if everything else problems[:SHORT_LIST]
    for problem in shown:
        subject = f"{problem['path']}: " if problem["path"] else ""
        out.line((f"  {label:10}  ", style), subject, problem["reason"])
    print_remainder(out, len(problems) - len(shown))


def print_refusals(out: Stream, refused: Sequence[api.Refusal], everything: bool) -> None:
    problems: list[api.Problem] = [
        {"path": each["path"], "reason": f"{each['operation']}, as {each['reason']}"} for each in refused
    ]
    print_problems(out, "refused", "red", problems, everything)


def print_meanwhile(out: Stream, result: api.Show | api.Report) -> None:
    entries = result.get("meanwhile", [])
    if entries:
        stays = ", and left as they are" if "action" in result else ""
        out.line((f"Changed by other processes while it ran{stays}:", "yellow"))
    for entry in entries[:SHORT_LIST]:
        more = entry["total"] - len(entry["paths"])
        paths = ", ".join(entry["paths"]) + (f" and {more:,} more" if more else "")
        out.line(f"  by {entry['program'] or 'an unknown program'}: ", paths)
        out.line(
            (f"    to take this back{' too' * (result.get('outcome') != 'conflict')}: ", "dim"),
            entry["command"],
        )
    if len(entries) > SHORT_LIST:
        out.line((f"  ... and {len(entries) - SHORT_LIST:,} more (--json lists them)", "dim"))


def print_coverage(out: Stream, result: api.Show | api.Report) -> None:
    coverage = result["coverage"]
    out.line("Coverage: ", (coverage, {"full": "green", "partial": "yellow", "none": "red"}[coverage]))
    for gap in result["gaps"]:
        examples = ", ".join(gap["paths"]) + (", ..." if gap["count"] > len(gap["paths"]) else "")
        paths = f" ({counted(gap['count'], 'path')}: {examples})" if gap["paths"] else ""
        out.line("  ", gap["reason"], paths)


def print_table(out: Stream, rows: Sequence[Sequence[list[Span]]]) -> None:
    """Rows of cells, aligned. A column that is empty throughout takes no room."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        spans: list[Span] = []
        for cell, width in zip(cells, widths, strict=False):
            if width:
                spans += [*cell, " " * (width - _width(cell) + 2)]
        out.line(*spans, *last)


def _width(cell: list[Span]) -> int:
    return sum(len(visible(span if isinstance(span, str) else span[0])) for span in cell)
