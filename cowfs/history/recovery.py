"""Closes what a killed daemon, or a power cut, left open."""

import time
from stat import S_IFDIR

from cowfs.capture.identity import Identities
from cowfs.capture.policy import POWER_CUT
from cowfs.history.live import Live
from cowfs.store.records import ROOT, Change, Gap, Step, StepId
from cowfs.store.store import Store

# Coarse clocks stamp a file up to a tick before or after we read the time; the heartbeat is older still.
_PULSE_SLACK_NS = 10**6
_HEARTBEAT_SLACK_NS = 2 * 10**9
_POWER_CUTS_KEPT = 16


def recover(store: Store, live: Live, identities: Identities, machine: str) -> list[int]:
    """Returns the restores that were interrupted. They stay listed as open until they are taken back."""
    state = store.state
    lost_writes = bool(state.machine) and state.machine != machine
    if lost_writes:
        state.power_cuts = [*state.power_cuts, state.heartbeat][-_POWER_CUTS_KEPT:]
    latest_own = max(store.pulse[0] + _PULSE_SLACK_NS, state.heartbeat + _HEARTBEAT_SLACK_NS * lost_writes)
    turns = [turn for number in state.open if (turn := store.turn(number))]
    steps = {step.id: step for turn in turns for step in store.steps(turn.id) if step.ended is None}
    if steps:
        changes = list(store.readable_changes(min(step.point for step in steps.values())))
        _retract_unperformed(changes, live, identities, state.sealed)
        spans: dict[StepId, list[int]] = {}
        for change in changes:
            spans.setdefault(change.step, [change.seq, 0])[1] = change.seq
        for change in {change.oid: change for change in changes}.values():
            if change.after is None and (change.linked or not change.unlinked or _has_other_names(change)):
                _seal(store, live, change, latest_own)
        for step in steps.values():
            step.first, step.last = spans.get(step.id, (0, 0))
    ended = max(store.pulse[0], state.heartbeat) / 1e9
    for step in steps.values():
        step.ended = min(time.time(), max(ended, step.started))
        store.put_step(step)
    for turn in turns:
        if turn.id > 0:
            turn.ended = min(time.time(), max(ended, turn.started))
            store.put_turn(turn)
            if lost_writes:
                _note_power_cut(store, turn.id, turn.point, turn.ended)
    state.open = [turn.id for turn in turns if turn.id < 0]
    state.machine, state.sealed = "", state.clock
    store.put_state()
    return list(state.open)


def _note_power_cut(store: Store, turn: int, point: int, ended: float) -> None:
    steps = store.steps(turn) or [Step((turn, 1), "", "", ended, point, ended)]
    steps[-1].gaps[POWER_CUT] = Gap(1, [])
    store.put_step(steps[-1])


def _has_other_names(change: Change) -> bool:
    return change.kind != S_IFDIR and change.before is not None and change.before.nlink > 1


def _retract_unperformed(changes: list[Change], live: Live, identities: Identities, sealed: int) -> None:
    """Operations run one at a time, so only the last one recorded can have been cut off."""
    if not changes or changes[-1].seq < sealed or changes[-1].after:
        return
    last = changes[-1]
    if last.unlinked and last.before:
        entry = live.at(last.unlinked)
        happened = not entry or (entry.info.st_ino, entry.info.st_ctime_ns) != (
            last.before.ino,
            last.before.ctime,
        )
    else:
        happened = not last.linked or live.at(last.linked) is not None
    if not happened:
        count = 2 if last.joined else 1
        identities.retract(changes[-count:])
        del changes[-count:]
        live.forget_directories()


def _seal(store: Store, live: Live, change: Change, latest_own: int) -> None:
    entry = live.locate(change.oid)
    node = live.tree.root if change.oid == ROOT else entry and entry.node
    if node is None:
        return
    change.after = live.meta(node)
    # Whether it was written is not known; saying so only makes readers compare the contents.
    change.wrote = True
    if change.after.ctime > latest_own and node.kind != S_IFDIR:
        change.after.ctime = 0  # Changed underneath since the daemon died: this links up with nothing.
    store.put_change(change)
