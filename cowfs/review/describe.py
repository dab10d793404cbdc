"""Converts stored records to the result objects of `cowfs.protocol.api`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE
from typing import TypeVar, cast

from cowfs.capture.turns.open_turns import step_ref, turn_ref
from cowfs.history.reader import is_under
from cowfs.history.refs import Work, is_marked
from cowfs.protocol import api
from cowfs.protocol.params import Page
from cowfs.store.records import Checkpoint, Gaps, Meta, Step, Summary, Turn, Unmounted
from cowfs.text.collapsed import collapsed_root

Item = TypeVar("Item")
_FILE_TYPES: dict[int, api.FileType] = {S_IFREG: "file", S_IFDIR: "directory", S_IFLNK: "symlink"}
_WHY_REFUSED = {
    "protected": "it is protected",
    "cowfs": "cowfs needs it in order to undo",
    "locked": "{process} has it locked underneath the mount; stop that, or restart it inside the mount",
}


def file_type(kind: int) -> api.FileType:
    return _FILE_TYPES.get(kind, "special")


def mode(meta: Meta) -> str:
    return f"{S_IMODE(meta.mode):03o}"


def add_writers(entry: api.Writers, record: Turn, only: Step | None = None) -> None:
    """Adds the programs that wrote an unmarked turn, and the turn that started them."""
    if record.kind == "unmarked":
        names = (program for _, program in only.writers if program) if only else record.programs
        entry["programs"] = list(dict.fromkeys(names))
    if record.started_by:
        entry["started_by"] = record.started_by


def turn(record: Turn, undone: bool = False) -> api.Turn:
    entry: api.Turn = {
        "id": record.id,
        "label": record.label,
        "key": record.key,
        "session": record.session,
        "marked": is_marked(record),
        "started": record.started,
        "ended": record.ended,
        "undone": undone,
    }
    add_writers(entry, record)
    return entry


def step(record: Step, session: str) -> api.Step:
    return {
        "id": step_ref(record.id),
        "turn": record.id[0],
        "label": record.label,
        "key": record.key,
        "session": session,
        "started": record.started,
        "ended": record.ended,
        "undone": record.undone,
    }


def outcome(record: Turn, daemon_is_dead: bool = False) -> api.RestoreOutcome:
    return record.outcome if record.ended else "interrupted" if daemon_is_dead else "running"


def restore(work: Work, daemon_is_dead: bool = False) -> api.Restore:
    record = work.turn
    return {
        "ref": turn_ref(record.id),
        "action": cast(api.Action, record.interrupted_kind or record.kind),
        "label": record.label,
        "session": record.session,
        "time": record.started,
        "agent": record.agent,
        "after_turn": record.after_turn,
        "undone": work.is_undone,
        "outcome": outcome(record, daemon_is_dead),
        "stranded": [os.fsdecode(path) for path in record.stranded],
        "ended": record.ended,
    }


def unmounted(span: Unmounted) -> api.Unmounted:
    return {"from": span.start / 1e9, "to": span.end and span.end / 1e9, "after_turn": span.after_turn}


def checkpoint(record: Checkpoint) -> api.Checkpoint:
    return {
        "name": record.name,
        "time": record.time,
        "after_turn": record.after_turn,
        "pinned": record.pinned,
    }


def summary_counts(summary: Summary) -> api.Counts:
    return {"added": summary.added, "modified": summary.modified, "deleted": summary.deleted}


def counts(kinds: Iterable[str | None]) -> api.Counts:
    tally = Counter(kinds)
    modified = tally["modified"] + tally["renamed"] + tally["metadata"]
    return {"added": tally["added"], "modified": modified, "deleted": tally["deleted"]}


def gaps(found: Gaps) -> list[api.Gap]:
    return [
        {"reason": str(reason), "count": gap.count, "paths": [os.fsdecode(path) for path in gap.paths]}
        for reason, gap in found.items()
    ]


def refusals(steps: Iterable[Step]) -> list[api.Refusal]:
    found: dict[tuple[bytes, str, str], api.Refusal] = {}
    for each in (each for step in steps for each in step.refused):
        entry: api.Refusal = {
            "path": os.fsdecode(each.path),
            "operation": each.operation,
            "cause": each.cause,
            "reason": _WHY_REFUSED[each.cause].format(process=each.process),
            "count": 0,
        }
        found.setdefault((each.path, each.operation, each.cause), entry)["count"] += each.count
    return list(found.values())


def problems(found: Iterable[tuple[bytes, str]]) -> list[api.Problem]:
    return [{"path": os.fsdecode(path), "reason": reason} for path, reason in found]


def collapse(
    items: Sequence[Item],
    path_and_kind: Callable[[Item], tuple[bytes, str | None]],
    wanted: Callable[[bytes], bool],
    expanded: Sequence[bytes] = (),
) -> tuple[list[Item], list[api.Folded]]:
    """Returns the items that stay listed, and a summary of each `.git` or dependency tree that does not.

    A tree is collapsed if `wanted` accepts its root and none of the paths `expanded` lies in it.
    """
    shown: list[Item] = []
    hidden: dict[bytes, list[str | None]] = {}
    for item in items:
        path, kind = path_and_kind(item)
        root = collapsed_root(path)
        if root and (root in hidden or (wanted(root) and not any(is_under(top, [root]) for top in expanded))):
            hidden.setdefault(root, []).append(kind)
        else:
            shown.append(item)
    return shown, [{"path": os.fsdecode(root), "counts": counts(kinds)} for root, kinds in hidden.items()]


def page(items: Sequence[Item], params: Page) -> Sequence[Item]:
    return items[params.offset : None if params.limit is None else params.offset + params.limit]
