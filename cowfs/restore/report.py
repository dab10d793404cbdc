"""Builds the report of a restore from its plan, and corrects it once the plan has been applied."""

import os
from collections.abc import Sequence
from itertools import islice
from stat import S_IFDIR

from cowfs.history.reader import Reader, add_gap, is_under, unrecorded
from cowfs.history.refs import Work
from cowfs.protocol import api, params
from cowfs.restore.applying.applier import Applier
from cowfs.restore.plan import Action, Plan, TreeFile
from cowfs.restore.preview import pairs_of_plan
from cowfs.restore.problems import Problem
from cowfs.restore.scopes import Request, Scope
from cowfs.review import describe, patches
from cowfs.store.reasons import UNCERTAIN
from cowfs.store.records import Gaps
from cowfs.text.collapsed import collapsed_root
from cowfs.workspace.workspace import Peer, Workspace

_UNMARKED_LISTED = 20
_PATHS_LISTED = 20


def _change(action: Action | TreeFile) -> api.Change:
    if isinstance(action, TreeFile):
        gone = action.gone
        added: api.Change = {
            "path": os.fsdecode(action.path),
            "kind": "added",
            "type": describe.file_type(gone.kind),
        }
        return added if gone.kind == S_IFDIR else {**added, "new_size": gone.size}
    kind = action.file_kind
    entry: api.Change = {
        "path": os.fsdecode(action.path),
        "kind": action.kind,
        "type": describe.file_type(kind),
    }
    if action.moves:
        entry["from"] = os.fsdecode(action.from_path)
    if action.current and action.current.node.kind != S_IFDIR:
        entry["old_size"] = action.current.info.st_size
    if action.target and kind != S_IFDIR:
        entry["new_size"] = action.target.meta.size
    return entry


def _problems(found: Sequence[Problem]) -> list[api.Problem]:
    return describe.problems((each.path, each.message) for each in found)


def _list_actions(result: api.Report, given: params.Restoring, actions: Sequence[Action | TreeFile]) -> None:
    result["counts"] = describe.counts(action.kind for action in actions)
    shown = actions
    if given.fold:
        shown, result["folded"] = describe.collapse(
            actions, lambda action: (action.path, action.kind), lambda _: True
        )
    result["changes"] = [_change(action) for action in describe.page(shown, given)]
    result["total"] = len(shown)


def _add_gaps(result: api.Report, gaps: Gaps) -> None:
    result["gaps"] += describe.gaps(gaps)
    if result["gaps"]:
        result["coverage"] = "partial" if result["total"] or result["folded"] else "none"


def _target(work: Work) -> api.Target:
    turn = work.turn
    is_marked = turn.kind != "unmarked"
    target: api.Target = {
        "ref": work.ref,
        "label": work.label,
        "session": turn.session,
        "agent": turn.agent,
        "marked": is_marked,
    }
    describe.add_writers(target, turn)
    return target


def _targets(reader: Reader, given: params.Restoring, works: Sequence[Work]) -> list[api.Target]:
    targets = [_target(work) for work in works]
    unmarked = (pair for pair in zip(targets, works, strict=True) if not pair[0]["marked"])
    for target, work in islice(unmarked, _UNMARKED_LISTED if given.dry_run else 0):
        changed = [delta.path for delta in reader.deltas(work.steps) if delta.kind]
        # A commit changes many files in `.git`, which sort first and would hide the person's own.
        named = [path for path in changed if not collapsed_root(path)] or changed
        target["paths"] = [os.fsdecode(path) for path in named[:_PATHS_LISTED]]
        target["paths_total"] = len(named)
    return targets


def _gaps(reader: Reader, request: Request, scope: Scope, plan: Plan) -> Gaps:
    """The changes in the request whose earlier contents were never saved, or are saved no longer."""
    gaps, paths = unrecorded(request.steps), request.paths
    if paths:
        gaps = {
            reason: gap
            for reason, gap in gaps.items()
            if gap.count > len(gap.paths) or any(is_under(path, paths) for path in gap.paths)
        }
    if failed := {each.path for each in plan.failures}:
        _, lost, _ = reader.assess([], [delta for delta in scope.deltas if delta.path in failed])
        for reason, gap in lost.items():
            add_gap(gaps, reason, gap.count, gap.paths)
    return gaps


def of_plan(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    given: params.Restoring,
    request: Request,
    scope: Scope,
    plan: Plan,
) -> api.Report:
    """The report as it is before anything is applied, which is all that a dry run returns."""
    works = request.works
    quarantined = [
        entry for each in plan.actions if each.current or each.displaced for entry in each.quarantined()
    ]
    result: api.Report = {
        "action": request.action,
        "outcome": "planned",
        "dry_run": given.dry_run,
        "ref": None,
        "label": request.label,
        "session": request.session,
        "targets": _targets(reader, given, works),
        "passed_over": [{**_target(work), "reason": reason} for work, reason in request.passed_over],
        "mounted": workspace.kernel.is_mounted,
        "changes": [],
        "folded": [],
        "total": 0,
        "counts": describe.counts(()),
        "conflicts": _problems(plan.conflicts),
        "failures": _problems(plan.failures),
        "left": _problems(plan.left),
        "notes": _problems(plan.notes),
        "git": list(plan.git),
        "units": list(plan.units),
        "rebuild": [os.fsdecode(tree) for tree in plan.rebuild],
        "ways_out": list(plan.ways_out),
        "quarantined": [
            os.fsdecode(reader.live.path(each.parent, each.name)) for each in quarantined[: given.limit]
        ],
        "quarantined_total": len(quarantined),
        "coverage": "full",
        "gaps": [],
        "plan": plan.fingerprint([work.ref for work in works]) if given.dry_run or given.expect else "",
    }
    _list_actions(result, given, plan.listing())
    if plan.rebuild:
        result["coverage"] = "partial"
    _add_gaps(result, _gaps(reader, request, scope, plan))
    if given.patch:
        diff = patches.render(workspace, reader, peer, pairs_of_plan(reader, plan.actions), given)
        result["patch"], result["files"], result["next"] = diff["patch"], diff["files"], diff["next"]
    return result


def amend(result: api.Report, given: params.Restoring, plan: Plan, applier: Applier, ref: str) -> None:
    """Updates the report after the plan was applied, so that it lists only the actions that succeeded."""
    if applier.failed or applier.failed_objects:

        def has_failed(each: Action | TreeFile) -> bool:
            return (
                each.gone.oid in applier.failed_objects
                if isinstance(each, TreeFile)
                else each in applier.failed
            )

        _list_actions(result, given, [each for each in plan.listing() if not has_failed(each)])
        untouched = {os.fsdecode(action.from_path) for action in applier.failed}
        result["quarantined"] = [path for path in result["quarantined"] if path not in untouched]
        result["quarantined_total"] -= sum(len(action.quarantined()) for action in applier.failed)
    result["failures"] += _problems(applier.failures)
    _add_gaps(result, applier.gaps)
    result["ref"] = ref
    result["outcome"] = "partial" if leaves_some(result) else "done"


def leaves_some(result: api.Report) -> bool:
    """Whether some change was not taken back, which makes the outcome `partial`."""
    problems = result["conflicts"] or result["failures"] or result["left"]
    return bool(problems) or any(gap["reason"] not in map(str, UNCERTAIN) for gap in result["gaps"])
