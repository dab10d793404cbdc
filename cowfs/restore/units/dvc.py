"""A restore leaves the objects in DVC's cache, since a commit that stays may hold the only pointer to one."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from cowfs import units
from cowfs.history.net_changes import Delta, Side
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext
from cowfs.store.records import Change

# DVC 3 keeps objects in `files/md5`, and earlier versions directly in `cache`. Directories match too.
_OBJECT = re.compile(
    rb"((?:.*/)?\.dvc)/cache(?:/files(?:/md5)?)?(?:/[0-9a-f]{2}(?:/[0-9a-f]{30}(?:\.dir)?)?)?", re.DOTALL
)


def _project_of(side: Side | None) -> bytes | None:
    """The `.dvc` directory, if this is a part of its cache."""
    match = _OBJECT.fullmatch(side.path) if side and b".dvc/cache" in side.path else None
    return match[1] if match else None


def keeping_objects(
    context: PlanContext, deltas: Sequence[Delta], kept: Callable[[], list[Change]], plan: Draft
) -> Sequence[Delta]:
    """`deltas` without those that would remove an object from a cache. Call it after planning git."""
    arrivals: defaultdict[bytes, list[Delta]] = defaultdict(list)
    for delta in deltas:
        if delta.kind in ("added", "renamed") and (project := _project_of(delta.new)):
            arrivals[project].append(delta)
    made = {delta.path for delta in deltas if delta.kind == "added"} if arrivals else set()
    staying: set[Delta] = set()
    copies = []
    for project, inside in arrivals.items():
        is_named = any(path.startswith(project + b"/cache") for path in context.around.paths)
        if is_named or (project in made and not _may_be_committed(context, kept)):
            continue
        staying.update(inside)
        plan.notes.append(
            Problem(
                project + b"/cache",
                Code.CACHE_STAYS,
                "its objects stay, as a commit may need them; see `dvc gc`",
            )
        )
        # `dvc add` moves a file into the cache. It returns as a copy.
        for delta in inside:
            if delta.old:
                copies.append(copy := Delta(delta.old, None, "deleted"))
                copy.path = delta.old.path
    return [*(delta for delta in deltas if delta not in staying), *copies] if staying else deltas


def _may_be_committed(context: PlanContext, kept: Callable[[], list[Change]]) -> bool:
    """Whether any git commit remains after the restore, and so might point into the cache."""
    places = (place for change in kept() for place in context.survey.places(change))
    tops = map(context.survey.top_of, places)
    return context.keeps_commits or any(top and top.kind is units.GIT for top in tops)
