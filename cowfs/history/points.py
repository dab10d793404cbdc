"""Computes points that no record holds: the one just after some steps, and the one at a given time."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain

from cowfs.errors import CowfsError
from cowfs.history.refs import expired
from cowfs.store.records import Checkpoint, Step
from cowfs.store.store import Store
from cowfs.text import times

BEFORE_THE_HISTORY = "before_history"


def point_after(store: Store, steps: Sequence[Step], start: int, horizon: int) -> int:
    """Returns the first point, from `start` on, at which these steps have made all their changes.

    If another writer is in the middle of an edit run there, the point moves to the end of that run, because a
    file's contents are saved only at the start of a run.
    """
    point = min(max([start, *(step.last + 1 for step in steps)]), horizon)
    # Beginning a step ends every edit run, so the search can stop at the first step that began later.
    began = {step.id for step in steps}
    for change in store.changes(point, horizon):
        if (change.continues and change.previous < point) or (change.joined and change.seq == point):
            point = change.seq + 1
        elif change.step not in began:
            began.add(change.step)
            if (step := store.step(change.step)) and step.point >= point:
                break
    return point


def oldest_point(store: Store, horizon: int) -> int:
    """Returns the oldest point from which nothing has expired."""
    turns = (
        next((turn for turn in each if not turn.expired and turn.point >= store.state.expired_before), None)
        for each in (store.turns(reverse=False), store.restores(reverse=False))
    )
    return min([horizon, *(turn.point for turn in turns if turn)])


def _birth(store: Store) -> int:
    """Returns when the store was created. Its empty directory is made then, and never changes."""
    return int(os.path.getmtime(store.empty_directory))


def beginning(store: Store, horizon: int) -> Checkpoint:
    """Returns the start of the history as an unnamed checkpoint."""
    return Checkpoint(times.spelled(_birth(store)), _birth(store), oldest_point(store, horizon), 0, False, 0)


def at_time(store: Store, when: float, horizon: int) -> Checkpoint:
    """Returns the state at time `when` as an unnamed checkpoint.

    If only a slightly earlier state can be reconstructed, the checkpoint's name gives that earlier time.
    """
    point, after_turn, is_covered = horizon, 0, False
    under_way: list[Step] = []
    for turn in chain(store.turns(), store.restores()):
        if turn.started > when:
            point = min(point, turn.point)
            continue
        is_covered, after_turn = True, max(after_turn, turn.id)
        if turn.ended is None or turn.ended > when:
            for step in store.steps(turn.id):
                if step.started > when:
                    point = min(point, step.point)
                elif step.first and (step.ended is None or step.ended > when):
                    under_way.append(step)
    if under_way:
        point, when = _within(store, under_way, when, point)
    if store.state.expired_before and (point < store.state.expired_before or not is_covered):
        raise expired(f"the state at {times.spelled(int(when))[1:]}")
    if not is_covered and when < (began := _birth(store)):
        raise CowfsError(
            BEFORE_THE_HISTORY,
            f"{times.spelled(int(when))[1:]} is before this history began, at {times.spelled(began)[1:]}",
            "`cowfs log` lists the turns; the REF `1` is the oldest state",
        )
    return Checkpoint(times.spelled(when), when, point, after_turn, False, os.geteuid())


def _within(store: Store, steps: Iterable[Step], when: float, end: int) -> tuple[int, float]:
    """Finds the point for `when` within steps that were running then, and the time that it really shows.

    The point lies before the first edit run that may have ended after `when`. The ctime that a run left tells
    when it ended. A removal leaves no ctime, so it is grouped with the change after it.
    """
    began = {step.id: step for step in steps}
    point = min(step.first for step in began.values())
    reached = min(step.started for step in began.values())
    running: set[int] = set()
    is_exact, is_cut = True, False
    for change in store.changes(point, end):
        if change.after is None and (change.linked or not change.unlinked):
            running.add(change.oid)
            continue
        running.discard(change.oid)
        ended = change.after.ctime / 1e9 if change.after else None
        if change.step in began and (ended is None or ended > when):
            is_cut |= ended is not None
            is_exact &= ended is not None
        elif is_cut or running:
            is_exact = False
        else:
            point, reached, is_exact = change.seq + 1, max(reached, ended or 0), True
    return point, when if is_exact else int(reached * 1000) / 1000
