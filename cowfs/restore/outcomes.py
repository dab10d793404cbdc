"""Decides which steps the history marks as undone after a restore.

A step is marked only if all of it was taken back. For the others an `Attempt` records what is left, so that a
later undo can try again.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cowfs.history.net_changes import Delta
from cowfs.history.partial_undos import objects_of
from cowfs.history.refs import Work
from cowfs.restore.hunks import SomeHunks
from cowfs.restore.plan import Action, Plan
from cowfs.restore.problems import Problem
from cowfs.restore.scopes import Request, Scope
from cowfs.store.reasons import UNCERTAIN
from cowfs.store.records import Attempt, Step, StepId


class Marks(NamedTuple):
    """What a restore writes into the history about the steps that it was asked to take back."""

    undone: dict[StepId, bool]  # the new value of each step's `undone` flag
    attempt: Attempt | None  # for the steps that were taken back in part, or not at all


def marks(
    request: Request,
    scope: Scope,
    plan: Plan,
    failed: Collection[Action] = (),
    failures: Sequence[Problem] = (),
    failed_objects: Collection[int] = (),
) -> Marks:
    """`failed`, `failures` and `failed_objects` come from the applier, and are empty before it has run."""
    problems = [*plan.conflicts, *plan.failures, *plan.left, *failures]
    troubled = {each.path for each in problems}
    succeeded = [action for action in plan.actions if action not in failed and action.path not in troubled]
    if hunks := [each for delta in scope.deltas if isinstance(delta, SomeHunks) for each in delta.ids]:
        objects = objects_of(scope.deltas)
        steps = sorted({change.step for change in scope.changes if change.oid in objects})
        return Marks({}, Attempt(steps, True, hunks=hunks) if set(plan.actions).difference(failed) else None)
    left = _untouched(scope.deltas, succeeded, troubled) if problems else []
    if request.paths and (unasked := [d for d in set(scope.remaining).difference(scope.deltas) if d.kind]):
        taken = objects_of(scope.deltas) - objects_of([*left, *unasked]) if succeeded else set()
        steps = sorted({change.step for change in scope.changes if change.oid in taken})
        return Marks({}, Attempt(steps, True, taken=taken) if steps else None)
    objects = objects_of(left)
    # A name may have passed through files that no net change shows, as in a run of atomic saves.
    places = {side.place for delta in left for side in (delta.old, delta.new) if side}
    objects.update(
        c.oid for c in (scope.changes if left else ()) if c.linked in places or c.unlinked in places
    )
    unfinished = {change.step for change in (scope.changes if left else ()) if change.oid in objects}
    if failed_objects or plan.trees.stranded:
        objects.update(failed_objects, plan.trees.stranded)
        unfinished |= plan.trees.steps
    undone: dict[StepId, bool] = {}
    tried: list[StepId] = []
    whole = {
        step.id
        for step in request.steps
        if request.point is None or (step.first or step.point) >= request.point
    }
    # The changes of a turn are taken back as one net change, so either all its steps are marked or none is.
    short = {step.id[0] for step in request.steps if step.id in unfinished or step.gaps.keys() - UNCERTAIN}
    for work in request.works:
        steps = [step.id for step in work.steps if step.id in whole and _did_something(work, step)]
        if work.turn.id in short:
            tried += steps
        else:
            undone.update(dict.fromkeys(steps, True))
    # Taking back a restore also reverses the `undone` flags that it set, even if only some of its files
    # return.
    for work in request.works:
        if succeeded or work.turn.id not in short:
            undone.update((step, was) for step, was in work.turn.flipped if step not in whole)
    if undone.keys() <= {step.id for step in request.steps if step.undone}:
        undone = {}
    return Marks(undone, Attempt(tried, bool(succeeded), left=objects) if tried else None)


def _did_something(work: Work, step: Step) -> bool:
    return bool(work.turn.id < 0 or step.first or step.gaps)


def _untouched(deltas: Sequence[Delta], succeeded: Sequence[Action], troubled: set[bytes]) -> list[Delta]:
    """The deltas that were not taken back. One too many is harmless: the next attempt looks at it again."""
    restored = {id(action.target) for action in succeeded if action.target}
    moved = {action.goal for action in succeeded if action.moves}
    removed = {action.from_path for action in succeeded if action.removes}

    def is_done(delta: Delta) -> bool:
        if delta.old is None:
            return delta.path in removed
        return id(delta.old.version) in restored or (delta.kind == "renamed" and delta.old.place in moved)

    return [delta for delta in deltas if delta.kind and (delta.path in troubled or not is_done(delta))]
