"""Applies a plan all or nothing: a restore that a crash or an error interrupts is rolled back.

A restore is recorded as a turn with a negative id. If that turn is still open, the restore did not finish.
The same holds for the turn that adopts a fork.
"""

import os
import time
from collections.abc import Callable, Iterable, Sequence

from cowfs.capture.kernel import Touched
from cowfs.capture.turns.open_turns import OpenTurn
from cowfs.history.reader import Reader
from cowfs.restore.applying.applier import Applier
from cowfs.restore.applying.sync import sync_restore
from cowfs.restore.plan import Plan
from cowfs.restore.planning.planner import plan_rollback
from cowfs.restore.problems import Code, Problem
from cowfs.store.records import Change, StepId
from cowfs.upkeep.recovery import recover
from cowfs.workspace.workspace import Workspace

_STRANDED_NAMED = 10


def apply(
    workspace: Workspace,
    reader: Reader,
    turn: OpenTurn,
    plan: Plan,
    changes: Sequence[Change],
    keep_times: bool,
    progress: Callable[[int, int], None],
    touched: list[Touched],
) -> Applier:
    """Applies the plan, and syncs what it wrote. If this raises, `turn` stays open and must be rolled back.

    Directories get back the mtimes that they had before `changes`.
    """
    mtimes: dict[int, int] = {}
    for change in reversed(changes):
        if change.directory_mtimes:
            mtimes.update(change.directory_mtimes)
    mtimes.update(plan.trees.mtimes)
    with workspace.lock:
        step = workspace.open_turns.begin_step(turn)
        step.is_restore = True  # The gate must also let the turn that adopts a fork through the pause.
    applier = Applier(reader, workspace.recorder, step, keep_times, touched)
    try:
        applier.apply(plan, mtimes, progress)
    finally:
        with workspace.lock:
            workspace.open_turns.end_step(step)
    try:
        sync_restore(workspace.recorder, touched, applier.tree_roots, len(plan.trees))
    except OSError as error:
        applier.failures.append(
            Problem(b".", Code.NOT_SYNCED, f"restored, but a power cut could still take it: {error.strerror}")
        )
    return applier


def finish(workspace: Workspace, turn: OpenTurn, flips: Iterable[tuple[StepId, bool]] = ()) -> None:
    """Sets the `undone` flag of each step in `flips` and ends the restore, in one commit.

    The commit is synced, because a restore that is still open on the disk is rolled back after a power cut.
    """
    with workspace.lock:
        for step_id, undone in flips:
            step = workspace.store.step(step_id)
            if step and step.undone != undone:
                turn.record.flipped.append((step_id, step.undone))
                step.undone = undone
                workspace.store.put_step(step)
        workspace.open_turns.end(turn)
        workspace.flush()
    workspace.store.tables.sync()


def take_back_interrupted(workspace: Workspace, touched: list[Touched]) -> None:
    """Rolls back every restore that is still open, and notes it so that the user is told."""
    store = workspace.store
    turns = [turn for number in store.state.open if (turn := store.turn(number)) and turn.is_all_or_nothing]
    if not turns:
        return
    with workspace.reading() as reader:
        changes = reader.changes([step for turn in turns for step in store.steps(turn.id)])
        plan = plan_rollback(reader, workspace.policy, changes)
        with workspace.lock:
            rollback = workspace.open_turns.begin(
                "rollback", "take back an interrupted restore", "", os.geteuid()
            )
        applier = apply(workspace, reader, rollback, plan, changes, True, lambda done, total: None, touched)
    stranded = [each.path for each in (*plan.conflicts, *plan.failures, *applier.failures)][:_STRANDED_NAMED]
    with workspace.lock:
        for turn in turns:
            if turn.kind != "rollback":
                turn.interrupted_kind, turn.outcome = "adopt" if turn.adopts else turn.kind, "interrupted"
                turn.stranded = stranded
                store.state.interrupted.append(turn.id)
            turn.kind, turn.ended = turn.kind if turn.adopts else "rollback", time.time()
            if turn.adopts:
                workspace.open_turns.marked.pop(turn.session, None)
            store.put_turn(turn)
            store.state.open.remove(turn.id)
    adopted = [step for turn in turns if turn.adopts for step in store.steps(turn.id)]
    finish(workspace, rollback, [(step.id, True) for step in adopted])


def recover_workspace(workspace: Workspace) -> None:
    """Closes what a crash left open, and takes back a restore that it interrupted."""
    if workspace.store.state.open:
        with workspace.reading() as reader:
            recover(
                workspace.store, reader.live, workspace.recorder.gate.identities, workspace.recorder.machine
            )
        take_back_interrupted(workspace, [])
        workspace.flush()
