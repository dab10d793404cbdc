"""Begins and ends turns and steps, and keeps those that are open in memory. Callers hold the gate's lock."""

import os
import time
from collections.abc import Callable
from typing import Literal

from cowfs.capture.edit_runs import EditRuns
from cowfs.store.reasons import Reason
from cowfs.store.records import Gap, Step, Turn
from cowfs.store.store import Store
from cowfs.text.secrets import mask

Kind = Literal["marked", "run", "unmarked", "undo", "restore", "redo", "rollback"]
_WRITE_SECONDS = 0.3  # Under a lease, writes go on for nearly this long after `last_write`.
_GAP_PATHS_KEPT = 10
_GAP_PATHS_COUNTED = 50_000


def turn_ref(turn: int) -> str:
    return str(turn) if turn > 0 else f"r{-turn}"


def step_ref(step: tuple[int, int]) -> str:
    return f"{step[0]}.{step[1]}" if step[0] > 0 else turn_ref(step[0])


def unmarked_key(record: Turn) -> tuple[str, int, int]:
    """Unmarked changes share a turn if they have the same session, user and turn that started them."""
    return record.session, record.uid, record.started_by


class OpenStep:
    """A step that has not ended: its record, and what is needed to attribute changes to it."""

    def __init__(self, turn: "OpenTurn", record: Step, marked: bool) -> None:
        self.turn = turn
        self.record = record
        self.id = record.id
        self.is_restore = record.id[0] < 0
        self.marked = marked  # False for the step that takes writes between the marked ones
        self.pid = 0  # the process tree that it claims
        self.recency = record.point
        self.names: list[bytes] = []  # of the files that it said it would write
        self.directories: set[int] = set()  # whose mtime it has noted
        self.returns = 0  # the held inodes that it has moved back
        self.last_write = 0.0
        self._gap_paths: set[int] = set()

    def note_gap(self, reason: Reason, path: bytes) -> bool:
        """Counts an unrecorded change.

        Returns whether the record lists a new path, and so should be stored again.
        """
        if hash((reason, path)) in self._gap_paths:
            return False
        if len(self._gap_paths) < _GAP_PATHS_COUNTED:
            self._gap_paths.add(hash((reason, path)))
        gap = self.record.gaps.setdefault(reason, Gap(0, []))
        gap.count += 1
        if len(gap.paths) < _GAP_PATHS_KEPT:
            gap.paths.append(path)
        return gap.count <= _GAP_PATHS_KEPT


class OpenTurn:
    """A turn or restore that has not ended."""

    def __init__(self, record: Turn) -> None:
        self.record = record
        self.steps: list[OpenStep] = []  # those still open, oldest first
        self.step_count = 0
        self.is_plain = False  # it gets the changes of processes that belong to no session
        self.is_guests = False
        # Also true of a restore that an agent asked for.
        self.is_agents = record.kind in ("marked", "run") or bool(record.started_by)
        self._last_write = 0.0

    def last_write(self) -> float:
        return max([self._last_write, *(step.last_write for step in self.steps)])

    def remove(self, step: OpenStep) -> None:
        self._last_write = self.last_write()
        self.steps.remove(step)


class OpenTurns:
    """A workspace's open turns: at most one marked turn for each session, and any unmarked turns."""

    def __init__(self, store: Store, edit_runs: EditRuns, machine: str) -> None:
        self._store = store
        self._edit_runs = edit_runs
        self._machine = machine
        self.marked: dict[str, OpenTurn] = {}  # by session, oldest first
        self.unmarked: dict[tuple[str, int, int], OpenTurn] = {}  # by `unmarked_key`
        self.listeners: list[Callable[[str, str, str, str], None]] = []

    def announce(self, event: str, ref: str, label: str = "", session: str = "") -> None:
        for listener in self.listeners:
            listener(event, ref, mask(label), session)

    def open_turns(self) -> list[OpenTurn]:
        return [*self.marked.values(), *self.unmarked.values()]

    def find(self, turn: int) -> OpenTurn | None:
        return next((each for each in self.open_turns() if each.record.id == turn), None)

    def point(self) -> int:
        """A new point that the workspace can be restored to.

        Every edit run is sealed first, because none may span a point.
        """
        self._edit_runs.seal_all()
        return self._store.tick()

    def begin(
        self,
        kind: Kind,
        label: str,
        session: str,
        uid: int,
        key: str = "",
        within: str = "",
        origin: Turn | None = None,
    ) -> OpenTurn:
        """Begins a turn or a restore.

        With `origin`, it is background work that turn started, and has the same `protect` patterns.
        """
        state = self._store.state
        if kind != "unmarked":
            self.end_unmarked()
        if kind in ("marked", "run") and session in self.marked:
            self.end(self.marked[session])
        if kind in ("marked", "run", "unmarked"):
            number, state.next_turn, state.turns = state.next_turn, state.next_turn + 1, state.turns + 1
        else:
            number, state.next_restore = -state.next_restore, state.next_restore + 1
        record = Turn(number, kind, label, session, key, uid, time.time(), self.point())
        record.after_turn, record.within = state.next_turn - 1, within
        if origin:
            record.started_by, record.within, record.protect = origin.id, origin.within, origin.protect
        return self._open(record)

    def reopen(self, record: Turn) -> OpenTurn:
        """Reopens a marked turn that was ended too soon. Its session must have no open turn."""
        self.end_unmarked()
        record.ended = record.summary = None
        turn = self._open(record)
        turn.step_count = max((step.id[1] for step in self._store.steps(record.id)), default=0)
        return turn

    def _open(self, record: Turn) -> OpenTurn:
        state, turn = self._store.state, OpenTurn(record)
        if record.kind == "unmarked":
            self.unmarked[unmarked_key(record)] = turn
        elif record.id > 0:
            self.marked[record.session] = turn
            state.ever_marked = True
        state.open.append(record.id)
        state.machine, state.heartbeat = self._machine, time.time_ns()
        self._store.put_state()
        self._store.put_turn(record)
        if record.id > 0:
            self.announce("begin", turn_ref(record.id), record.label, record.session)
        return turn

    def begin_step(self, turn: OpenTurn, label: str = "", key: str = "", marked: bool = True) -> OpenStep:
        if marked:
            self._end_unmarked_steps()
        turn.step_count += 1
        record = Step((turn.record.id, turn.step_count), label, key, time.time(), self.point())
        step = OpenStep(turn, record, marked)
        turn.steps.append(step)
        self._store.put_step(record)
        if marked and not step.is_restore:
            self.announce("step", step_ref(step.id), label, turn.record.session)
        return step

    def end_step(self, step: OpenStep) -> None:
        self._edit_runs.seal_all()
        step.turn.remove(step)
        step.record.ended = time.time()
        self._store.put_step(step.record)
        if step.marked:
            self._end_unmarked_steps()

    def _end_unmarked_steps(self) -> None:
        """Keeps what other processes change during a tool call apart from what they change around it."""
        for turn in self.unmarked.values():
            for step in list(turn.steps):
                self.end_step(step)
                # Date its end from its last write, so that a restore to any later time includes the whole
                # step.
                wrote_at = time.time() - (time.monotonic() - step.last_write)
                step.record.ended = max(step.record.started, min(time.time(), wrote_at + _WRITE_SECONDS))
                self._store.put_step(step.record)

    def end(self, turn: OpenTurn) -> None:
        record = turn.record
        for step in list(turn.steps):
            self.end_step(step)
        record.ended = time.time()
        if record.kind == "unmarked":
            del self.unmarked[unmarked_key(record)]
        elif record.id > 0:
            del self.marked[record.session]
            self._end_unmarked_steps()
        self._store.state.open.remove(record.id)
        self._store.put_state()
        self._store.put_turn(record)
        if record.id > 0:
            self.announce("end", turn_ref(record.id), record.label, record.session)

    def end_unmarked(self, idle_since: float = float("inf")) -> None:
        for turn in list(self.unmarked.values()):
            if turn.last_write() < idle_since:
                self.end(turn)

    def end_all(self) -> None:
        for turn in self.open_turns():
            self.end(turn)

    def publish(self) -> None:
        """Stages the current state of the open steps, so that a reader of the history sees it."""
        self._edit_runs.seal_all()
        for turn in self.open_turns():
            for step in turn.steps:
                self._store.put_step(step.record)


def describe_machine(boot_id: str, store_directory: str) -> str:
    """Changes whenever unsynced writes to the store may have been lost: a reboot, or a disk attached anew."""
    device = os.stat(store_directory).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open(f"/sys/dev/block/{number}/diskseq") as file:
            return f"{boot_id} {number} {file.read().strip()}"
    except OSError:
        return f"{boot_id} {number}"
