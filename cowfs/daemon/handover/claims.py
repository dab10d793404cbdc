"""Passes to the next daemon what the store does not hold of open turns, such as the processes they claim.

A newer cowfs may read the encoded form, so add fields with defaults, and never drop or rename one.
"""

import time

import msgspec

from cowfs.capture.turns.open_turns import OpenStep, OpenTurn, OpenTurns, unmarked_key
from cowfs.capture.turns.sessions import Claim, GuestScope, Run, Sessions
from cowfs.store.store import Store


class _Step(msgspec.Struct):
    marked: bool = False
    pid: int = 0
    recency: int = 0
    names: list[bytes] = []


class _Turn(msgspec.Struct):
    is_plain: bool = False
    is_guests: bool = False
    steps: dict[int, _Step] = {}  # by number


class _Claim(msgspec.Struct):
    started: int
    sessions: dict[str, set[bytes]]
    is_for_a_step: bool
    run: int = 0


class _Run(msgspec.Struct):
    pid: int
    turn: int
    step: int  # its number, or 0


class _Snapshot(msgspec.Struct):
    turns: dict[int, _Turn] = {}
    claims: dict[int, _Claim] = {}
    runs: dict[str, _Run] = {}
    guest_roots: set[int] = set()
    guest_scopes: dict[int, GuestScope] = {}


def describe(open_turns: OpenTurns, sessions: Sessions) -> bytes:
    turns = {
        turn.record.id: _Turn(
            turn.is_plain,
            turn.is_guests,
            {step.id[1]: _Step(step.marked, step.pid, step.recency, step.names) for step in turn.steps},
        )
        for turn in open_turns.marked.values()
    }
    claims = {
        pid: _Claim(c.started, c.sessions, c.is_for_a_step, c.run) for pid, c in sessions.claims.items()
    }
    runs = {
        ref: _Run(run.pid, run.turn.record.id, run.step.id[1] if run.step else 0)
        for ref, run in sessions.runs.items()
    }
    return msgspec.msgpack.encode(_Snapshot(turns, claims, runs, sessions.guest_roots, sessions.guest_scopes))


def resume(store: Store, open_turns: OpenTurns, sessions: Sessions, described: bytes) -> None:
    """Rebuilds the open turns from the store, and their claims from `described`.

    A turn or step that is missing from `described` was opened by a write, and has no claims.
    """
    snapshot = msgspec.msgpack.decode(described, type=_Snapshot) if described else _Snapshot()
    last_write = time.monotonic() - max(0, time.time() - store.stamps.last_change / 1e9)
    records = filter(None, map(store.turn, store.state.open))
    for record in [each for each in records if not each.is_all_or_nothing]:
        turn, known = OpenTurn(record), snapshot.turns.get(record.id, _Turn())
        turn.is_plain, turn.is_guests = known.is_plain, known.is_guests
        for step_record in store.steps(record.id):
            turn.step_count += 1
            if step_record.ended is None:
                was = known.steps.get(step_record.id[1], _Step())
                step = OpenStep(turn, step_record, was.marked)
                step.pid, step.recency, step.names = was.pid, was.recency or step.recency, was.names
                step.last_write = last_write if step_record.last else 0.0
                turn.steps.append(step)
        if record.kind == "unmarked":
            open_turns.unmarked[unmarked_key(record)] = turn
        else:
            open_turns.marked[record.session] = turn
    for pid, claimed in snapshot.claims.items():
        claim = sessions.claims[pid] = Claim(claimed.started)
        claim.sessions, claim.is_for_a_step, claim.run = claimed.sessions, claimed.is_for_a_step, claimed.run
    sessions.runs.update(
        {ref: run for ref, began in snapshot.runs.items() if (run := _resume_run(store, open_turns, began))}
    )
    sessions.guest_roots |= snapshot.guest_roots
    sessions.guest_scopes |= snapshot.guest_scopes


def _resume_run(store: Store, open_turns: OpenTurns, began: _Run) -> Run | None:
    """A run's own turn or step may have ended already, if its command marked turns or steps itself."""
    record = store.turn(began.turn)
    if record is None:
        return None
    turn = open_turns.find(began.turn) or OpenTurn(record)
    step_record = store.step((began.turn, began.step))
    if step_record is None:
        return None if began.step else Run(began.pid, turn, None)
    step = next((each for each in turn.steps if each.id == step_record.id), None)
    return Run(began.pid, turn, step or OpenStep(turn, step_record, True))
