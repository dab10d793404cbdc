"""Keeps DVC's cache complete.

A restore leaves the objects in it, since a commit that stays may hold the only pointer to one. If a pointer
returns after `dvc gc` has removed its object, the object returns too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from stat import S_IFREG

from cowfs import units
from cowfs.history.net_changes import Delta, Side
from cowfs.history.versions import before
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change

# DVC 3 keeps objects in `files/md5`, and earlier versions directly in `cache`. Directories match too.
_OBJECT = re.compile(
    rb"((?:.*/)?\.dvc)/cache(?:/files(?:/md5)?)?(?:/[0-9a-f]{2}(?:/[0-9a-f]{30}(?:\.dir)?)?)?", re.DOTALL
)
_OBJECT_NAME = re.compile(rb"[0-9a-f]{30}(?:\.dir)?")
# In a pointer file, which is YAML, and in the JSON listing of a directory.
_HASH = re.compile(rb"""md5["']?: *["']?([0-9a-f]{32}(?:\.dir)?)""")


def _project_of(side: Side | None) -> bytes | None:
    """The `.dvc` directory, if this is a part of its cache."""
    match = _OBJECT.fullmatch(side.path) if side and b".dvc/cache" in side.path else None
    return match[1] if match else None


def keeping_objects(
    context: PlanContext, deltas: Sequence[Delta], kept: Callable[[], list[Change]], plan: Draft
) -> Sequence[Delta]:
    """`deltas` without those that would remove an object, and with those that must bring one back.

    Call it after planning git.
    """
    deltas = [*deltas, *collected] if (collected := list(_collected(context, deltas, kept))) else deltas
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


def _collected(
    context: PlanContext, deltas: Sequence[Delta], kept: Callable[[], list[Change]]
) -> Iterator[Delta]:
    """Yields the deletions of objects that must be undone, because a pointer to them returns.

    `deltas` are being undone already.
    """
    pointers = [d.old for d in deltas if d.kind and d.old and d.old.path.endswith((b".dvc", b"dvc.lock"))]
    if not pointers and not context.returning_blobs:
        return
    reader = context.reader
    removed: dict[bytes, list[Side]] = defaultdict(list)
    returning = {delta.old.path for delta in deltas if delta.old and b".dvc/cache" in delta.old.path}
    for change in (*reversed(kept()), *reversed(context.around.changes)):
        place = change.unlinked
        if place and not change.linked and _OBJECT_NAME.fullmatch(place[1]) and (version := before(change)):
            side = Side(place, version, reader.chains.path(place, change.seq))
            if _project_of(side) and side.path not in returning and not reader.live.at_path(side.path):
                returning.add(side.path)
                removed[b"".join(side.path.split(b"/")[-2:])].append(side)
    if not removed:
        return

    def hashes_in(side: Side) -> list[bytes]:
        with suppress(Unavailable):
            return _HASH.findall(reader.versions.read(side.version)) if side.version.kind == S_IFREG else []
        return []

    needed = [each for side in pointers for each in hashes_in(side)]
    needed += (each for blobs in context.returning_blobs for data in blobs() for each in _HASH.findall(data))
    while needed:
        for side in removed.pop(needed.pop(), ()):
            needed += hashes_in(side) if side.path.endswith(b".dir") else ()
            delta = Delta(side, None, "deleted")
            delta.path = side.path
            yield delta
