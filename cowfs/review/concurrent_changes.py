"""Reports, in `show` and after an undo, what other processes changed while an agent's commands ran."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from cowfs.capture.turns.open_turns import step_ref
from cowfs.history import refs
from cowfs.history.concurrent_changes import only_others_changed, others_during, program_of
from cowfs.history.reader import Reader, is_under
from cowfs.history.refs import Work
from cowfs.history.routine_writes import Significant, has_significant, significant
from cowfs.protocol import api
from cowfs.workspace.workspace import Peer, Workspace

_PATHS_NAMED = 10
_WORKS_LOOKED_AT = 100


def visible_others(reader: Reader, peer: Peer, work: Work) -> list[Work]:
    return [other for other in others_during(reader, work) if peer.may_see(other.turn)]


def changes_during(
    workspace: Workspace, reader: Reader, peer: Peer, works: Sequence[Work], paths: Sequence[bytes] = ()
) -> list[api.Meanwhile]:
    """Returns one entry for each unmarked turn and program. Steps that belong to `works` are left out."""
    seen = {step.id for work in works for step in work.steps}
    entries = []
    for work in works[:_WORKS_LOOKED_AT]:
        for other in visible_others(reader, peer, work):
            if steps := [step for step in other.steps if step.id not in seen]:
                seen.update(step.id for step in steps)
                part = Work(other.turn, steps, other.is_whole and len(steps) == len(other.steps))
                entries += _entries(workspace, reader, work, part, paths)
    return entries


def _entries(
    workspace: Workspace, reader: Reader, work: Work, other: Work, paths: Sequence[bytes]
) -> list[api.Meanwhile]:
    by_program: defaultdict[str, list[Significant]] = defaultdict(list)
    for change in significant(reader, other.steps):
        if not paths or is_under(change.delta.path, paths):
            side = change.delta.new or change.delta.old
            by_program[program_of(reader.store, side.version.change if side else None)].append(change)
    first, last = other.steps[0].id, other.steps[-1].id
    ref = other.ref if other.is_whole or first == last else f"{step_ref(first)}..{step_ref(last)}"
    changed = sum(1 for delta in reader.deltas(other.steps) if delta.kind)
    is_unbroken = last[1] - first[1] + 1 == len(other.steps)
    entries: list[api.Meanwhile] = []
    for program, changes in by_program.items():
        names = list(dict.fromkeys(os.fsdecode(each.database or each.delta.path) for each in changes))
        # The steps may also hold appends to a log, or another program's changes. The suggested command then
        # names paths, so that it leaves those alone.
        is_all = is_unbroken and len(changes) == changed
        operands = [] if is_all else _operands(workspace, names)
        entries.append(
            {
                "during": work.ref,
                "ref": ref,
                "program": program,
                "paths": names[:_PATHS_NAMED],
                "total": len(names),
                "databases": sorted({os.fsdecode(each.database) for each in changes if each.database}),
                "command": shlex.join(["cowfs", "undo", ref, *operands]),
            }
        )
    return entries


def _operands(workspace: Workspace, names: list[str]) -> list[str]:
    """Returns absolute paths, so that the command works in any directory.

    If there are too many, their directories are named instead.
    """
    while len(names) > _PATHS_NAMED and (depth := max(name.count("/") for name in names)):
        names = list(dict.fromkeys("/".join(name.split("/")[:depth]) for name in names))
    return [os.path.join(workspace.path, name) for name in names] if len(names) <= _PATHS_NAMED else []


def stops_a_bare_undo(reader: Reader, peer: Peer, work: Work) -> bool:
    """Whether `cowfs undo` without a REF must stop at `work`, during which only others changed files.

    Skipping to an earlier turn would keep the damage and undo good work. Once the person has undone an
    earlier turn by name, the undo no longer stops here.
    """
    others = visible_others(reader, peer, work)
    if not others or not only_others_changed(reader, work, others):
        return False
    first = (work.turn.id, 0) if work.is_whole else work.steps[0].id
    since = takewhile(lambda restore: restore.point > work.point, reader.store.restores())
    return not any((0, 0) < step < first for restore in since for step, _ in restore.flipped)


def add_to_undo(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    works: Sequence[Work],
    paths: Sequence[bytes],
    is_bare: bool,
    result: api.Report,
) -> bool:
    """Adds the concurrent changes to the report.

    Returns whether the undo must stop because only other processes changed files.
    """
    result["meanwhile"] = entries = changes_during(workspace, reader, peer, works, paths)
    during = {entry["during"] for entry in entries}
    stuck = {
        work.ref
        for work in works
        if work.ref in during
        and not paths
        and only_others_changed(reader, work, visible_others(reader, peer, work))
    }
    # The undo goes ahead if other work that the person named, or background work, has significant changes.
    rest = [work for work in works if work.ref not in stuck and not (is_bare and refs.is_marked(work.turn))]
    if stuck and not any(has_significant(reader, work.steps) for work in rest):
        result["conflicts"] = [
            {"path": path, "reason": f"{_changed_by(entry)}, which has nothing of its own to take back"}
            for entry in entries
            if entry["during"] in stuck
            for path in entry["paths"]
        ]
        result["ways_out"] = []
        return True
    result["left"] += [
        {"path": path, "reason": f"this database was {_changed_by(entry)}, perhaps at its request"}
        for entry in entries
        for path in entry["databases"]
    ]
    return False


def _changed_by(entry: api.Meanwhile) -> str:
    noun = "step" if "." in entry["during"] else "turn"
    return f"changed by {entry['program'] or 'another process'} during {noun} {entry['during']}"
