"""What a restore is asked to take back, and the net changes that this covers."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.history.deleted_trees import DeletedTrees
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.history.shared_values import with_shared_values
from cowfs.protocol import api
from cowfs.restore import hunks
from cowfs.review import selection
from cowfs.store.records import Change, Goal, Step


@dataclass
class Request:
    """What a command asks to take back. A `Work` is a turn or restore, or some of its steps."""

    action: api.Action
    label: str
    works: list[Work]  # newest first
    paths: Sequence[bytes] = ()
    point: int | None = None  # for `restore`: take back every change from this sequence number on
    deltas: list[Delta] | None = None  # for a quarantine entry: the deltas to take back, instead of `works`
    origin: Sequence[Step] = ()  # the steps of the restore that made `deltas`
    session: str = ""
    fork: str = ""  # for `adopt`: the name of the fork
    when: float = 0  # the time of `point`
    passed_over: list[tuple[Work, str]] = field(default_factory=list)  # newer work that stays, and why
    goal: Goal | None = None  # for a `restore` that later ones may start from; see resets.py
    # If `point` is the end of a reset: the point at which that reset began, and so last looked for changes
    # that have no record. `when` is then the time of this point.
    checked_until: int | None = None
    hunks: Sequence[int] = ()  # take back only these hunks of the one file in `paths`
    paths_by_turn: dict[int, list[bytes]] = field(default_factory=dict)  # if each turn has its own `paths`

    def key(self) -> Hashable:
        """Equal for two requests that lead to the same plan."""
        works = tuple((work.ref, *(step.id for step in work.steps)) for work in self.works)
        return self.action, works, tuple(self.paths), self.point, tuple(self.deltas or ()), tuple(self.hunks)

    @property
    def steps(self) -> list[Step]:
        steps = [step for work in self.works for step in work.steps]
        return [step for step in steps if self.point is None or max(step.last, step.point) >= self.point]


class Scope(NamedTuple):
    """The recorded changes that a request covers. A `Delta` is their net effect on one file."""

    changes: list[Change]
    everything: Sequence[Delta]  # their net effect
    remaining: Sequence[Delta]  # without what earlier attempts took back
    deltas: Sequence[Delta]  # what to take back now
    # Deleted trees, which are in none of the above and are restored in batches.
    trees: DeletedTrees | None = None
    kept: list[Change] | None = None  # later changes by other steps, if they have been read already


def scope_of(reader: Reader, request: Request) -> Scope:
    if request.point is not None:
        changes = list(with_shared_values(reader.store.changes(request.point, reader.horizon)))
    else:
        changes = reader.changes(request.steps)
    if len(request.paths_by_turn) > 1:
        return _scope_by_turn(reader, request, changes)
    everything = request.deltas or reader.netted(request.steps if request.point is None else (), changes)
    is_exact = request.point is not None or request.deltas
    remaining = everything if is_exact else reader.attempts.remaining(everything)
    if request.paths and request.works and request.point is None:
        _require_paths(reader, request)
    deltas = reader.within(everything, request.paths) if request.paths else remaining
    if request.hunks and request.works:
        deltas = hunks.narrowed(reader, request.works[0].ref, request.paths[0], deltas, request.hunks)
    return Scope(changes, everything, remaining, deltas)


def _scope_by_turn(reader: Reader, request: Request, changes: list[Change]) -> Scope:
    """Nets each turn by itself, so that a path does not also lose what an older one of them did to it."""
    everything: list[Delta] = []
    chosen: list[Delta] = []
    for work in request.works:
        everything += (deltas := reader.deltas(work.steps))
        chosen += reader.within(deltas, request.paths_by_turn[work.turn.id])
    chosen.sort(key=lambda delta: delta.path)
    return Scope(changes, everything, reader.attempts.remaining(everything), chosen)


def _require_paths(reader: Reader, request: Request) -> None:
    """Raises if the user named a path that the chosen turns did not change."""
    works = [
        *request.works,
        *(refs.whole(reader.store, work.turn) for work in request.works if work.is_whole),
    ]
    for path in request.paths:
        if not any(selection.touches(reader, work, [path]) for work in works):
            ref = request.works[0].ref
            raise CowfsError(
                "no_such_path",
                f"{ref} did not change {os.fsdecode(path)}",
                f"`cowfs show {ref}` lists what it changed",
            )
