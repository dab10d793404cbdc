"""Decides when unmarked steps and turns end.

Each time a person saves a file, the save should get its own step. A server's constant writes should not, and
only their rate tells the two apart. So each file name has a token bucket, which a person seldom empties and
a server soon does. Once its bucket is empty, a file neither ends a step nor keeps one open.

The steps of an agent that marks none end in the same way, or hours of its work would be one step, and no
time within them could be restored.
"""

import time
from dataclasses import dataclass, field

from cowfs.capture.recorder import Recorder
from cowfs.capture.turns.open_turns import OpenStep, OpenTurn
from cowfs.history.live import Live
from cowfs.store.records import BLOCK, Change, Place, StepId

QUIET_SECONDS = 2
IDLE_SECONDS = 60
LONGEST_TURN_SECONDS = 3600  # An open turn cannot be evicted.
_SAVES_AT_ONCE, _SECONDS_FOR_A_SAVE = 60, 60  # for each name
_STEPS_AT_ONCE, _SECONDS_FOR_A_STEP = 200, 10  # for all of them together
_MOST_STEPS = 500
_ROUTINE_AFTER = 3  # turns in a row that changed no new name
_BULK = 400  # more changes than this between two checks are a bulk change, and are not read
_NAMES_REMEMBERED = 5000
_APPEND_COST = 10  # An append destroys nothing and usually goes to a log, so it empties the bucket sooner.
_BYTES_PER_COST = 256 << 10


@dataclass
class _TokenBucket:
    most: float
    seconds_for_one: float
    spent: float = 0
    spent_at: float = 0

    def wait(self, now: float) -> float:
        """The seconds until a token is available; zero or less if one is."""
        return (self.spent - self.most) * self.seconds_for_one - (now - self.spent_at) + self.seconds_for_one

    def spend(self, cost: float, now: float) -> None:
        self.spent = max(0, self.spent - (now - self.spent_at) / self.seconds_for_one) + cost
        self.spent_at = now


@dataclass
class _StepActivity:
    """What one open step has changed, up to the change numbered `reached`."""

    is_agents: bool
    reached: int = 0
    costs: dict[Place, float] = field(default_factory=dict)
    is_bulk: bool = False
    new_name_at: float = 0  # when the step last changed a name for the first time


class UnmarkedTurns:
    """Ends unmarked steps and turns when they are due. Callers hold the history lock, and not the gate's."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._watches: dict[StepId, _StepActivity] = {}
        self._by_name: dict[Place, _TokenBucket] = {}
        # By whether the steps are an agent's, so that an agent never uses up a person's allowance.
        self._overall = {each: _TokenBucket(_STEPS_AT_ONCE, _SECONDS_FOR_A_STEP) for each in (False, True)}
        self._names: dict[int, set[Place] | None] = {}  # of each open turn; None after a bulk change
        self._usual: set[Place] = set()
        self._repeats = 0

    def end_what_is_due(self) -> None:
        recorder, now = self._recorder, time.monotonic()
        with recorder.lock:
            turns = list(recorder.open_turns.unmarked.values())
            steps = self._steps()
            numbers = [turn.record.id for turn in recorder.open_turns.open_turns()]
        self._watches = {
            step.id: self._watches.get(step.id) or _StepActivity(step.turn.is_agents) for step in steps
        }
        self._names = {number: self._names.get(number, set()) for number in numbers}
        for step in steps:
            self._read_new_changes(step, watch := self._watches[step.id])
            if self._wait_for_step(watch, now) <= 0 and self._has_a_finished_save(watch, now):
                self._end_step(step, watch, now)
        for turn in turns:
            with recorder.lock:
                if turn.record.ended is None and self._wait_for_turn(turn, now) <= 0:
                    recorder.open_turns.end(turn)
                    self._note_routine(self._names[turn.record.id])

    def seconds_until_due(self) -> float:
        """The time until something must be ended, if nothing more is written.

        Call with the gate's lock held.
        """
        now, waits = time.monotonic(), [float("inf")]
        for turn in self._recorder.open_turns.unmarked.values():
            waits.append(self._wait_for_turn(turn, now))
        for step in self._steps():
            watch = self._watches.get(step.id)
            waits.append(
                self._wait_for_step(watch, now) if watch and watch.reached >= step.record.last else 0
            )
        return max(0, min(waits))

    def _steps(self) -> list[OpenStep]:
        """The open steps that a write began, and that no mark is going to end. Hold the gate's lock."""
        return [
            step for turn in self._recorder.open_turns.open_turns() for step in turn.steps if not step.marked
        ]

    def _read_new_changes(self, step: OpenStep, watch: _StepActivity) -> None:
        with self._recorder.lock:
            first, last, wrote_at = (
                max(step.record.first, watch.reached + 1),
                step.record.last,
                step.last_write,
            )
        if last < first:
            return
        watch.reached, known = last, len(watch.costs)
        if last - first > _BULK or known > _BULK:
            watch.is_bulk, watch.new_name_at, self._names[step.id[0]] = True, wrote_at, None
            return
        for change in self._recorder.store.readable_changes(first, last + 1):
            if change.step == step.id and (place := self._lasting_name(change)):
                watch.costs[place] = max(watch.costs.get(place, 0), _cost(change))
        if len(watch.costs) > known:
            watch.new_name_at = wrote_at
            if (names := self._names[step.id[0]]) is not None and step.turn.record.kind == "unmarked":
                names.update(watch.costs)

    def _lasting_name(self, change: Change) -> Place | None:
        """The name that a change affected, or None for a temporary file that no longer exists."""
        if change.unlinked and not change.continues:
            return change.unlinked
        record = self._recorder.store.object(change.oid)
        return record.names[0] if record and record.names else None

    def _wait_for_step(self, watch: _StepActivity, now: float) -> float:
        names = (self._by_name[place].wait(now) if place in self._by_name else 0 for place in watch.costs)
        by_name = 0 if watch.is_bulk else min(names, default=float("inf"))
        return max(by_name, self._overall[watch.is_agents].wait(now), watch.new_name_at + QUIET_SECONDS - now)

    def _has_a_finished_save(self, watch: _StepActivity, now: float) -> bool:
        recorder, long_ago = self._recorder, time.time_ns() - QUIET_SECONDS * 10**9
        if watch.is_bulk or recorder.store.stamps.last_change < long_ago:
            return True
        with Live(recorder.store, recorder.tree, recorder.lock) as live:
            allowed = (p for p in watch.costs if p not in self._by_name or self._by_name[p].wait(now) <= 0)
            return any(
                (entry := live.at(place)) is None or entry.info.st_ctime_ns < long_ago for place in allowed
            )

    def _end_step(self, step: OpenStep, watch: _StepActivity, now: float) -> None:
        recorder = self._recorder
        with recorder.lock:
            if step not in step.turn.steps:
                return
            recorder.open_turns.end_step(step)
            # Date the end at the last write, so that a restore to any later time includes the whole step.
            last_change = recorder.store.stamps.last_change / 1e9
            step.record.ended = max(step.record.started, min(time.time(), last_change))
            recorder.store.put_step(step.record)
        self._overall[watch.is_agents].spend(1, now)
        for place, cost in watch.costs.items():
            allowance = self._by_name.pop(place, _TokenBucket(_SAVES_AT_ONCE, _SECONDS_FOR_A_SAVE))
            self._by_name[place] = allowance
            if allowance.wait(now) <= 0:
                allowance.spend(cost, now)
        for place in list(self._by_name)[:-_NAMES_REMEMBERED]:
            del self._by_name[place]

    def _wait_for_turn(self, turn: OpenTurn, now: float) -> float:
        """The seconds until the turn ends.

        Repeated changes to the same files, as by a cron job, stay in one turn.
        """
        names = self._names.get(turn.record.id)
        is_routine = self._repeats >= _ROUTINE_AFTER and names is not None and names <= self._usual
        idle = turn.last_write() + (LONGEST_TURN_SECONDS if is_routine else IDLE_SECONDS) - now
        is_full = turn.step_count >= _MOST_STEPS and not turn.steps
        return 0 if is_full else min(idle, turn.record.started + LONGEST_TURN_SECONDS - time.time())

    def _note_routine(self, names: set[Place] | None) -> None:
        if names and names <= self._usual:
            self._repeats += 1
        else:
            self._usual, self._repeats = names or set(), 0


def _cost(change: Change) -> float:
    if change.before and not (change.before_blocks or change.why_unsaved or change.linked or change.unlinked):
        return _APPEND_COST
    blocks = change.before_blocks.end - change.before_blocks.first if change.before_blocks else 0
    return 1 + min(blocks * BLOCK, change.before.size if change.before else 0) / _BYTES_PER_COST
