"""Separates the changes that a person would care about from the routine writes of running programs."""

import re
from collections.abc import Iterator, Sequence
from stat import S_IFDIR, S_IFREG
from typing import NamedTuple

from cowfs import units
from cowfs.git.layout import Role, role_of
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.rebuildable import Rebuildable
from cowfs.history.unit_locations import UnitSurvey
from cowfs.store.records import Step

_LOG_NAME = re.compile(rb"(?:^|[/._-])logs?(?:$|[/._-])|\.(?:out|err|jsonl|ndjson)$", re.IGNORECASE)
_VERSION_CONTROL = ("git", "jj", "mercurial")


class Significant(NamedTuple):
    """A net change that is not a routine write."""

    delta: Delta
    database: bytes | None  # If the change is in a database, that database's main file or directory.


def significant(reader: Reader, steps: Sequence[Step]) -> Iterator[Significant]:
    """Yields the net changes of `steps` that have not been undone and are not routine.

    Routine are rebuildable files, appends to logs, and the files that change when a database or a repository
    is merely read.
    """
    changes = reader.changes(steps)
    rebuildable = Rebuildable(reader, changes)
    overwritten = {change.oid for change in changes if change.before_blocks or change.why_unsaved}
    deltas = [
        delta
        for delta in reader.attempts.remaining(reader.netted(steps, changes))
        if delta.kind and not rebuildable.tree_of(delta.path, _is_directory(delta))
    ]
    survey = UnitSurvey(reader, deltas)
    for delta in deltas:
        if delta.kind == "added" and _is_directory(delta):
            continue  # The files in a new directory are counted separately.
        if (unit := _unit_of(survey, delta)) is None:
            if not _only_grew_a_log(delta, overwritten):
                yield Significant(delta, None)
        elif not unit.is_scratch:
            yield Significant(delta, None if unit.kind.name in _VERSION_CONTROL else unit.path)


def has_significant(reader: Reader, steps: Sequence[Step]) -> bool:
    return any(step.gaps for step in steps) or next(significant(reader, steps), None) is not None


def _is_directory(delta: Delta) -> bool:
    return all(side.version.kind == S_IFDIR for side in (delta.old, delta.new) if side)


def _only_grew_a_log(delta: Delta, overwritten: set[int]) -> bool:
    """Whether the change only created, appended to or rotated a log, none of which loses data."""
    old, new = delta.old, delta.new
    if new is None or new.version.kind != S_IFREG or not _LOG_NAME.search(new.path):
        return False
    return old is None or (
        old.version.oid == new.version.oid
        and old.version.oid not in overwritten
        and old.version.meta.size <= new.version.meta.size
        and _LOG_NAME.search(old.path) is not None
    )


class _Membership(NamedTuple):
    kind: units.Kind
    path: bytes  # of the unit
    is_scratch: bool  # the changed file holds none of the unit's data


def _unit_of(survey: UnitSurvey, delta: Delta) -> _Membership | None:
    side = delta.old or delta.new
    assert side is not None
    site, name = survey.site(side.place[0]), side.place[1]
    size = max(each.version.meta.size for each in (delta.old, delta.new) if each)
    if (top := site.top) and top.kind:
        inner = top.inner(site.path_of(name))
        if top.kind is not units.GIT:
            return _Membership(top.kind, top.path, top.kind.is_scratch(inner, size))
        # Editors run `git fetch` unasked, which adds objects and moves remote-tracking refs.
        role = role_of(inner)
        is_routine = inner.startswith(b"refs/remotes/") or (
            delta.new and role not in (Role.REF, Role.SETTING)
        )
        return _Membership(top.kind, top.path, bool(is_routine))
    for kind in units.kinds_for_file(name, size) if side.version.kind == S_IFREG else ():
        if main := kind.main_file(survey.markers(site), name):
            return _Membership(kind, site.path_of(main), kind.is_scratch(name, size))
    return None
