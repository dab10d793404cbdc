"""The report of a restore."""

import os
from collections.abc import Sequence
from stat import S_IFDIR

from cowfs import api
from cowfs.capture.policy import POWER_CUT
from cowfs.history.reader import Reader, add_gap, is_under, unrecorded
from cowfs.history.refs import Work
from cowfs.restore.apply import Applier
from cowfs.restore.plan import Action, Plan, Problem
from cowfs.service import describe, params, patches
from cowfs.service.workspace import Peer, Workspace
from cowfs.store.records import Gap, Step


def _change(action: Action) -> api.Change:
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


def _list_actions(result: api.Report, given: params.Restoring, actions: Sequence[Action]) -> None:
    result["counts"] = describe.counts(action.kind for action in actions)
    shown = actions
    if given.fold:
        shown, result["folded"] = describe.fold(
            actions, lambda action: (action.path, action.kind), lambda _: True
        )
    result["changes"] = [_change(action) for action in describe.page(shown, given)]
    result["total"] = len(shown)


def _add_failures(result: api.Report, failures: Sequence[Problem]) -> None:
    gaps: dict[str, Gap] = {}
    for path, reason in failures:
        add_gap(gaps, reason, 1, [path])
    result["failures"] += describe.problems(failures)
    result["gaps"] += describe.gaps(gaps)
    if result["gaps"]:
        result["coverage"] = "partial" if result["total"] or result["folded"] else "none"


def of_plan(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    given: params.Restoring,
    action: api.Action,
    works: Sequence[Work],
    steps: Sequence[Step],
    paths: Sequence[bytes],
    plan: Plan,
) -> api.Report:
    gaps = unrecorded(steps)
    if paths:
        gaps = {
            reason: gap
            for reason, gap in gaps.items()
            if gap.count > len(gap.paths) or any(is_under(path, paths) for path in gap.paths)
        }
    quarantined = [
        entry for each in plan.actions if each.current or each.displaced for entry in each.quarantined()
    ]
    result: api.Report = {
        "action": action,
        "outcome": "planned",
        "dry_run": given.dry_run,
        "ref": None,
        "label": "",
        "session": "",
        "targets": [
            {"ref": work.ref, "label": work.label, "session": work.turn.session, "agent": work.turn.agent}
            for work in works
        ],
        "changes": [],
        "folded": [],
        "total": 0,
        "counts": describe.counts(()),
        "conflicts": describe.problems(plan.conflicts),
        "failures": [],
        "notes": describe.problems(plan.notes),
        "quarantined": [
            os.fsdecode(reader.live.path(each.parent, each.name)) for each in quarantined[: given.limit]
        ],
        "quarantined_total": len(quarantined),
        "coverage": "full",
        "gaps": describe.gaps(gaps),
        "plan": plan.fingerprint([work.ref for work in works]) if given.dry_run or given.expect else "",
    }
    _list_actions(result, given, plan.actions)
    _add_failures(result, plan.failures)
    if given.patch:
        diff = patches.render(workspace, reader, peer, patches.pairs_of_plan(reader, plan.actions), given)
        result["patch"], result["files"], result["next"] = diff["patch"], diff["files"], diff["next"]
    return result


def amend(result: api.Report, given: params.Restoring, plan: Plan, applier: Applier, ref: str) -> None:
    """Leaves in the report only what was really done."""
    if applier.failed:
        _list_actions(result, given, [action for action in plan.actions if action not in applier.failed])
        untouched = {os.fsdecode(action.from_path) for action in applier.failed}
        result["quarantined"] = [path for path in result["quarantined"] if path not in untouched]
        result["quarantined_total"] -= sum(len(action.quarantined()) for action in applier.failed)
    _add_failures(result, applier.failures)
    result["ref"] = ref
    # What a power cut may have lost is unknown, so it lowers the coverage but is no failure of this restore.
    has_left_some = result["conflicts"] or any(gap["reason"] != POWER_CUT for gap in result["gaps"])
    result["outcome"] = "partial" if has_left_some else "done"
