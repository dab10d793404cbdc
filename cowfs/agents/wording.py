"""Results as short plain text, for a model or for a person inside a harness."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby

from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.text import stakes, writers
from cowfs.text.secrets import mask_contents, mask_patch, mask_tokens

MAX_TEXT = 16_000
PAGE = 50
_MAX_PATH = 240
_MAX_LINE = 120
# How much of a line is searched for credentials. It is more than is shown, so that none is cut in half first.
_MAX_SCANNED = 1000
_MAX_LABEL = 100
_MAX_STEPS = 10
_MAX_PROBLEMS = 10
_MARKS = {"added": "+", "modified": "~", "deleted": "-", "renamed": ">", "metadata": "~"}
_EFFECTS = {
    "added": "bring back",
    "modified": "revert",
    "deleted": "remove",
    "renamed": "move",
    "metadata": "reset the metadata of",
}
_DONE = {"undo": "Undid", "restore": "Took back", "redo": "Reversed"}
_PLANNED = {"undo": "undo", "restore": "take back", "redo": "reverse"}


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in mask_tokens(text))


def quoted(text: str, limit: int = _MAX_PATH) -> str:
    """A JSON string on one line. Harnesses wrap notices in tags, which a name must not be able to close."""
    text = mask_tokens(text)  # before the cut, which could leave a token too short to be recognised
    cut = text if len(text) <= limit else text[:limit] + "…"
    return printable(json.dumps(cut, ensure_ascii=False)).replace("<", "\\u003c")


def label(text: str) -> str:
    return quoted(" ".join(text.split()), _MAX_LABEL)


def bounded(text: str) -> str:
    """Escapes lone surrogates, which some JSON parsers reject, and cuts the text to fit a model's context."""
    text = text.encode(errors="backslashreplace").decode()
    note = "\n[cut here; name paths to see the rest]"
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - len(note)] + note


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def named(ref: int | str) -> str:
    ref = str(ref)
    if ".." in ref or ref.startswith(("@", "session:")):
        return f"the changes of {quoted(ref)}"
    return f"{'step' if '.' in ref else 'turn' if ref.isdigit() else 'restore'} {ref}"


def and_more(shown: int, total: int) -> list[str]:
    return [f"  and {total - shown:,} more"] if total > shown else []


def error(failure: CowfsError) -> str:
    lines = [f"error: {failure.message}", *([f"hint: {failure.hint}"] if failure.hint else [])]
    return "\n".join(printable(line[:1000]) for line in lines)


def _counts(counts: api.Counts) -> str:
    return f"+{counts['added']} ~{counts['modified']} -{counts['deleted']}"


def _change(change: api.Change) -> str:
    path = quoted(change["path"] + ("/" if change["type"] == "directory" else ""))
    return f"{quoted(change['from'])} to {path}" if "from" in change else path


def _collapsed(trees: Sequence[api.Folded]) -> list[str]:
    shown = trees[:_MAX_PROBLEMS]
    lines = [f"  inside {quoted(tree['path'])}: {_counts(tree['counts'])}" for tree in shown]
    return lines + and_more(len(shown), len(trees))


def problems(heading: str, found: Sequence[api.Problem]) -> list[str]:
    shown = found[:_MAX_PROBLEMS]
    lines = [f"  {quoted(each['path'])}: {printable(each['reason'][:300])}" for each in shown]
    return [heading, *lines, *and_more(len(shown), len(found))] if found else []


def git(events: Sequence[api.GitEvent]) -> list[str]:
    """Lists git's events. They are quoted, because an agent may have chosen the names of the branches."""
    shown = events[:_MAX_PROBLEMS]
    lines = [f"  {quoted(event['repository'])}: {quoted(event['text'])}" for event in shown]
    return ["In git:", *lines, *and_more(len(shown), len(events))] if events else []


def meanwhile(entries: Sequence[api.Meanwhile]) -> list[str]:
    shown = entries[:_MAX_PROBLEMS]
    lines = [
        f"  by {quoted(each['program'] or 'an unknown program')}: {', '.join(map(quoted, each['paths'][:3]))}"
        + (f" and {each['total'] - 3:,} more" if each["total"] > 3 else "")
        + f"; the user can take this back with {quoted(each['command'], 1000)}"
        for each in shown
    ]
    heading = "Changed by other processes while it ran, perhaps at its request. Undoing it leaves these:"
    return [heading, *lines, *and_more(len(shown), len(entries))] if entries else []


def gaps(found: Iterable[api.Gap]) -> list[str]:
    return [
        f"Cannot be brought back ({printable(gap['reason'])}): {plural(gap['count'], 'path')}"
        + "".join(f", {quoted(path)}" for path in gap["paths"][:3])
        for gap in found
    ]


def _entry(entry: api.Turn | api.Step) -> str:
    words = [named(entry["id"]), _counts(entry["counts"])]
    words += [label(entry["label"])] if entry["label"] else []
    words += ["(partly undone)"] * entry.get("partly_undone", False)
    return " ".join(words) + (" (undone)" if entry["undone"] else "")


def _steps(steps: Iterable[api.Step]) -> list[str]:
    changing = [step for step in steps if any(step["counts"].values())]
    earlier = len(changing) - _MAX_STEPS
    lines = [f"  {_entry(step)}" for step in changing[-_MAX_STEPS:]]
    return [f"  {plural(earlier, 'earlier step')} not listed", *lines] if earlier > 0 else lines


def log(history: api.Log, session: str | None) -> str:
    lines = []
    for turn in history["turns"]:
        remarks = ["in progress"] if turn["ended"] is None else []
        if not turn["marked"]:
            remarks.append(f"outside any agent's turn, {printable(writers.phrase(turn))}")
        elif turn["session"] != session:
            remarks.append("another session")
        if turn["coverage"] != "full":
            remarks.append(f"coverage {turn['coverage']}")
        lines.append(_entry(turn) + "".join(f" ({remark})" for remark in remarks))
        lines += _steps(turn.get("steps", [])) if turn["marked"] else []
    lines += [
        f"restore {restore['ref']} after turn {restore['after_turn']}: {label(restore['label'])}"
        + ("" if restore["outcome"] == "done" else f" ({restore['outcome']})")
        + (" (reversed)" if restore["undone"] else "")
        for restore in history["restores"][:_MAX_STEPS]
    ]
    lines += [
        f"checkpoint {quoted(checkpoint['name'])} after turn {checkpoint['after_turn']}"
        for checkpoint in history["checkpoints"][:_MAX_STEPS]
    ]
    lines += [
        f"versions of {quoted(each['path'])} have expired, the newest of them from {each['ref']}"
        for each in history.get("expired", [])
    ]
    return "\n".join(lines)


def at_stake(shown: api.Show) -> list[str]:
    return stakes.sentences(shown, lambda name: quoted(name, _MAX_LABEL))


def show(shown: api.Show, offset: int) -> str:
    heading = f"{named(shown['id'])} {_counts(shown['counts'])} {label(shown['label'])}"
    lines = [f"{heading}, coverage {shown['coverage']}" + (" (undone)" if shown["undone"] else "")]
    lines += [f"It {clause}." for clause in at_stake(shown)]
    lines += [f"  {_MARKS[change['kind']]} {_change(change)}" for change in shown["changes"]]
    end = offset + len(shown["changes"])
    if end < shown["total"]:
        lines.append(f"  and {shown['total'] - end:,} more; pass offset {end}")
    lines += (
        [] if shown["marked"] else [f"Made outside any agent's turn, {printable(writers.phrase(shown))}."]
    )
    lines += meanwhile(shown.get("meanwhile", []))
    return "\n".join([*lines, *_collapsed(shown["folded"]), *git(shown.get("git", [])), *gaps(shown["gaps"])])


def diff(page: api.Diff) -> str:
    lines = [f"{named(page['id'])} changed {plural(page['total'], 'file')}.", *_collapsed(page["folded"])]
    omitted = [file for file in page["files"] if "omitted" in file or file["binary"]]
    lines += problems(
        "Contents not shown:",
        [{"path": file["path"], "reason": file.get("omitted", "binary")} for file in omitted],
    )
    shared = [file for file in page["files"] if "shared" in file]
    lines += problems(
        "Not its changes alone:", [{"path": file["path"], "reason": file["shared"]} for file in shared]
    )
    lines += gaps(page["gaps"])
    if page["next"] is not None:
        lines.append(f"For the next page pass offset {page['next']}.")
    patch = mask_patch(page["patch"])
    if patch != page["patch"]:
        lines.append("What looks like a credential reads *** here. The files hold the real text.")
    return "\n".join([*lines, patch])


def blame(found: api.Blame, session: str) -> str:
    """Lists each run of lines under the step that wrote it."""
    lines = [f"{quoted(found['path'])} has {plural(found['total'], 'line')}."]
    masked = mask_contents("\n".join(line["text"][:_MAX_SCANNED] for line in found["lines"]), found["path"])
    texts = iter(masked.split("\n"))
    for (ref, why), run in groupby(found["lines"], lambda line: (line["ref"], line.get("why"))):
        first, *rest = run
        whose = (
            "yours"
            if first["session"] == session
            else "another agent's"
            if first["session"]
            else "outside any agent's turn"
        )
        lines.append(f"{named(ref)} {label(first['label'])} ({whose}):" if ref else f"No step ({why}):")
        lines += [f"  {line['number']}: {printable(next(texts)[:_MAX_LINE])}" for line in (first, *rest)]
    if found["lines"] and (end := found["lines"][-1]["number"]) < found["total"]:
        lines.append(f"For the next lines pass line {end + 1}.")
    return "\n".join(lines)


def targets(taken: Sequence[api.Target]) -> str:
    names = [
        named(target["ref"]) + (f" {label(target['label'])}" if target["label"] else "")
        for target in taken[:5]
    ]
    return ", ".join(names) + (f" and {len(taken) - 5} more" if len(taken) > 5 else "")


def report(result: api.Report, is_of_hunks: bool = False) -> str:
    action, counts = result["action"], result["counts"]
    taken = "a part of " * is_of_hunks + targets(result["targets"])
    remarks = [*problems("Notes:", result["notes"]), *gaps(result["gaps"])]
    remarks += (by_others := meanwhile(result.get("meanwhile", [])))
    remarks += [f"The state is that of {quoted(result['reached'])}."] if "reached" in result else []
    remarks += [
        f"Skipped {targets([each])}: {printable(each.get('reason', ''))}." for each in result["passed_over"]
    ]
    if result["outcome"] == "nothing":
        return "\n".join([f"Nothing to {action}.", *remarks])
    if result["outcome"] == "conflict":
        heading = f"Cannot {_PLANNED[action]} {taken}; nothing was changed. Conflicts:"
        return "\n".join(problems(heading, result["conflicts"]) + by_others)
    effect = f"{counts['added'] + counts['modified']:,} restored, {counts['deleted']:,} removed"
    if result["dry_run"]:
        lines = [f"Preview; nothing was changed. Would {_PLANNED[action]} {taken}: {effect}."]
    else:
        partly = " in part" if result["outcome"] == "partial" else ""
        lines = [f"{_DONE[action]} {taken}{partly}: {effect}."]
    lines += problems("Not restored:", result["failures"])
    lines += problems("Left as they are:", result["left"])
    lines += problems("Conflicts:", result["conflicts"])
    lines += git(result.get("git", [])) + remarks
    lines += ["Paths:"] * bool(len(lines) > 1 and result["changes"])
    lines += [f"  {_EFFECTS[change['kind']]} {_change(change)}" for change in result["changes"]]
    lines += and_more(len(result["changes"]), result["total"])
    return "\n".join(lines + _collapsed(result["folded"]))


def is_incomplete(result: api.Report) -> bool:
    return result["outcome"] in ("conflict", "partial")
