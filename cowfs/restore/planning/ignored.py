"""A conflict in a file that git ignores, such as a test's log, does not stop the rest of a restore."""

from collections.abc import Container, Sequence
from stat import S_IFDIR

from cowfs.history.git.ignore import Ignores
from cowfs.history.net_changes import Delta
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext


def leave_ignored_conflicts(
    context: PlanContext, deltas: Sequence[Delta], locked: Container[bytes], plan: Draft
) -> None:
    """Moves the conflicts in ignored files to `plan.left`. `deltas` are those that belong to no unit."""
    if not plan.conflicts or not context.around.workspace:
        return
    reader, ignores = context.reader, Ignores(context.reader.live, context.around.workspace)
    conflicting = {each.path for each in plan.conflicts}
    ignored: set[bytes] = set()
    firm = set(context.around.paths)  # A conflict in a file that the user named stays a conflict.
    for delta in deltas:
        sides = [side for side in (delta.old, delta.new) if side]
        now = [reader.present_path(side) for side in sides]
        if paths := conflicting.intersection([delta.path, *now]):
            # A file that was moved to an ignored name, or from one, is not merely output.
            names = {*paths, *now, *(side.path for side in sides)}
            is_directory = all(side.version.kind == S_IFDIR for side in sides)
            is_ignored = all(
                b".git" not in name.split(b"/") and ignores.matches(name, is_directory) for name in names
            )
            (ignored if is_ignored else firm).update(paths)
    ignored = {path for path in ignored - firm if path not in locked}
    plan.left += [
        Problem(path, Code.IGNORED_BY_GIT, f"{reason}; git ignores it, so it stays unless you pass `--force`")
        for path, _, reason in sorted(set(plan.conflicts))
        if path in ignored
    ]
    plan.conflicts = [conflict for conflict in plan.conflicts if conflict.path not in ignored]
