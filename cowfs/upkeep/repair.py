"""Makes the records consistent again after some were lost to damage, so that the rest are never misread.

A lost change is replaced by a placeholder whose pre-image is unavailable. A restore then reports that path
and leaves it alone.
"""

import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from stat import S_IFREG

from cowfs.history.live import Live
from cowfs.store.keys import change_key, id_value, name_key
from cowfs.store.reasons import Reason
from cowfs.store.records import ROOT, Change, Gap, Meta, Object, Place, Step, StepId, Turn
from cowfs.store.store import Store

_REBUILT = "(its record was damaged)"
_UNKNOWN_FILE = Meta(S_IFREG | 0o600, 0, 0, 1, 0, 0, 0, 1, 0, False, None, b"")


def needs_repair(store: Store) -> bool:
    return any(not loss.mended for loss in store.losses().values())


def repair_records(store: Store, live: Live, lock: threading.Lock) -> None:
    """Rebuilds missing records. Changes must be paused. It is safe to interrupt this and run it again."""
    with lock:
        store.drop_damaged_records()
        changes = list(store.changes())
        steps = _repair_steps(store, changes)
        floor = _repair_turns(store, steps)
        objects = _repair_objects(store, changes)
    placeholders = _placeholders(changes, objects, steps, floor)
    for change in placeholders:
        if change.after is None and (entry := live.locate(change.oid)):
            change.after = live.meta(entry.node)
    with lock:
        for change in placeholders:
            store.put_change(change)
        _mark_gaps(store, {change.seq for change in placeholders}, changes, objects)
        for key, loss in store.losses().items():
            loss.mended = True
            store.note_loss(loss, key)


def _repair_steps(store: Store, changes: list[Change]) -> dict[StepId, Step]:
    """Rebuilds the steps that changes or later steps refer to, and returns all steps."""
    steps = {step.id: step for step in store.all_steps()}
    rebuilt: dict[StepId, Step] = {}
    for change in changes:
        if change.step not in steps:
            when = change.after.ctime / 1e9 if change.after and change.after.ctime else time.time()
            step = Step(change.step, _REBUILT, "", when, change.seq, when, change.seq)
            rebuilt.setdefault(change.step, step).last = change.seq
    steps |= rebuilt
    for (turn, number), following in sorted(steps.items(), reverse=True):
        while (number := number - 1) and (turn, number) not in steps:
            step = Step((turn, number), _REBUILT, "", following.started, following.point, following.started)
            steps[step.id] = rebuilt[step.id] = step
    for step in rebuilt.values():
        store.put_step(step)
    return steps


def _repair_turns(store: Store, steps: dict[StepId, Step]) -> int:
    """Rebuilds missing turns and the store's counters, and returns the earliest point that can be restored.

    Changes missing before that point may have been evicted rather than damaged.
    """
    turns = {turn.id: turn for each in (store.turns(), store.restores()) for turn in each}
    state = store.state
    for (number, _), step in sorted(steps.items()):
        if number not in turns:
            turn = turns[number] = Turn(
                number, "marked" if number > 0 else "restore", _REBUILT, "", "", 0, step.started, step.point
            )
            turn.ended = None if number in state.open else step.ended or step.started
            store.put_turn(turn)
    checkpoints = store.checkpoints()
    state.next_turn = max([state.next_turn, *(number + 1 for number in turns)])
    state.next_restore = max([state.next_restore, *(1 - number for number in turns)])
    state.turns = sum(turn.id > 0 and not turn.expired for turn in turns.values())
    state.ever_marked |= any(turn.kind in ("marked", "run") for turn in turns.values())
    state.open += [turn.id for turn in turns.values() if turn.ended is None and turn.id not in state.open]
    state.clock = max(
        [
            state.clock,
            *(max(step.point, step.last) + 1 for step in steps.values()),
            *(turn.point + 1 for turn in turns.values()),
            *(checkpoint.point + 1 for checkpoint in checkpoints),
        ]
    )
    store.put_state()
    points = [turn.point for turn in turns.values() if not turn.expired]
    return min([state.clock, *points, *(each.point for each in checkpoints if each.pinned)])


def _repair_objects(store: Store, changes: list[Change]) -> dict[int, Object]:
    """Rebuilds objects from the index of names, and the index from the objects."""
    objects = dict(store.objects())
    indexed = dict(store.names())
    names: defaultdict[int, list[Place]] = defaultdict(list)
    for place, oid in indexed.items():
        names[oid].append(place)
    rebuilt = {oid: Object(places) for oid, places in names.items() if oid not in objects}
    for change in changes:
        if change.oid not in objects:
            record = rebuilt.setdefault(change.oid, Object([]))
            record.last = change.seq
            if change.unlinked:
                record.remember_place(change.unlinked)
            record.names = [place for place in record.names if place not in (change.unlinked, change.linked)]
            record.names += [change.linked] if change.linked else []
    for oid, record in rebuilt.items():
        store.put_object(oid, record)
    for oid, record in reversed(objects.items()):
        for place in record.names:
            if indexed.get(place) not in objects:
                indexed[place] = oid
                store.tables.stage(name_key(place), id_value(oid))
    return objects | rebuilt


def _placeholders(
    changes: list[Change], objects: dict[int, Object], steps: dict[StepId, Step], floor: int
) -> list[Change]:
    """Makes a placeholder for each missing change that an object or a later change refers to."""
    present = {change.seq for change in changes}
    of_object: defaultdict[int, list[int]] = defaultdict(list)
    for change in changes:
        of_object[change.oid].append(change.seq)
    wanted: list[tuple[int, int, Change | None]] = [(each.previous, each.oid, each) for each in changes]
    wanted += [(record.last, oid, None) for oid, record in objects.items()]
    newest_first = sorted(steps.values(), key=lambda step: step.point, reverse=True)
    found = []
    for seq, oid, following in wanted:
        if seq < floor or seq in present:
            continue
        earlier = [step for step in newest_first if step.point <= seq]
        holder = next((step for step in earlier if step.ended is None or seq <= step.last), None)
        step = following.step if following and following.continues else holder.id if holder else (0, 0)
        index = bisect_left(of_object[oid], seq)
        previous = of_object[oid][index - 1] if index else 0
        change = Change(
            seq, step, oid, previous, S_IFREG, _UNKNOWN_FILE, None, None, None, Reason.RECORD_LOST
        )
        change.wrote = True
        if following:
            change.after = following.before
        if (following and not following.before) or (not following and not objects[oid].names):
            change.unlinked = following.linked if following else objects[oid].last_place
        found.append(change)
    return found


def _mark_gaps(
    store: Store, placeholders: set[int], changes: list[Change], objects: dict[int, Object]
) -> None:
    """Adds a gap to each step that may have lost a change, or that changed a file whose place is lost."""
    survivors = [change.seq for change in changes]
    placeless = {oid for oid, record in objects.items() if not record.names and not record.last_place}
    with_lost_places = {change.step for change in changes if change.oid in placeless and change.oid != ROOT}
    explained = {change_key(seq) for seq in placeholders}
    ranges = [
        (loss.start, loss.stop)
        for loss in store.losses().values()
        if not loss.mended and not (loss.start in explained and loss.stop == loss.start + b"\0")
    ]
    for step in store.all_steps():
        last = store.state.clock if step.ended is None else step.last
        first = step.first or step.point
        is_hit = any(start <= change_key(last) and change_key(first) < stop for start, stop in ranges)
        is_hit = is_hit and bisect_right(survivors, last) - bisect_left(survivors, first) <= last - first
        if is_hit or step.id in with_lost_places:
            step.gaps[Reason.RECORDS_LOST] = Gap(1, [])
        elif not any(first <= seq <= last for seq in placeholders):
            continue
        step.summary = None
        store.put_step(step)
        if turn := store.turn(step.id[0]):
            turn.summary = None
            store.put_turn(turn)
