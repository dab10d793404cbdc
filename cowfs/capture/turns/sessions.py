"""Attributes each change to a session, a turn and a step.

A session claims a process and all its descendants. A change belongs to the nearest claim at or above the
process that makes it.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cowfs.capture.deferred import Deferred
from cowfs.capture.turns.background import Ancestor, BackgroundProcesses, StartedBy
from cowfs.capture.turns.interrupts import Harness
from cowfs.capture.turns.open_turns import OpenStep, OpenTurn, OpenTurns
from cowfs.capture.turns.writers import WritingPrograms
from cowfs.linux import processes
from cowfs.linux.open_files import holders
from cowfs.store.store import Store
from cowfs.tree.nodes import Node, Tree

_REMEMBERED_PROCESSES = 4096


class Claim:
    """The sessions that have claimed one process and its descendants."""

    def __init__(self, started: int) -> None:
        self.started = started  # the root process's start time
        self.sessions: dict[str, set[bytes]] = {}  # each with the "NAME=value" that mark its children
        self.is_for_a_step = False
        self.run = 0  # if this process supervises a `run`, that run's turn


class Run(NamedTuple):
    """A `cowfs run` that is in progress."""

    pid: int
    turn: OpenTurn
    step: OpenStep | None  # where it began inside an open turn


class GuestScope(NamedTuple):
    """The part of the history that a `run` for another user may see: its own and its session's."""

    first_turn: int
    session: str


class Owner(NamedTuple):
    """The claims that cover a writing process."""

    roots: tuple[int, ...]  # the claimed processes at or above the writer, nearest first
    sessions: tuple[str, ...]  # those that claim the nearest


_NOBODY = Owner((), ())


class Sessions:
    """The claims on processes, and the choice of a step for each change. Callers hold the gate's lock."""

    def __init__(
        self,
        store: Store,
        open_turns: OpenTurns,
        tree: Tree,
        workspace: str,
        revoke_leases: Callable[[], None],
    ) -> None:
        self._revoke_leases = revoke_leases
        self._store = store
        self._programs = WritingPrograms(store)
        self.background = BackgroundProcesses(store)
        self._open_turns = open_turns
        self._tree = tree
        self.workspace = workspace
        self.claims: dict[int, Claim] = {}
        self.runs: dict[str, Run] = {}  # by the REF of the turn or step that each began as
        self.guest_roots: set[int] = set()  # of the runs that were opened for another user
        self.guest_scopes: dict[int, GuestScope] = {}  # by the same roots
        self.harnesses: dict[str, Harness] = {}  # by session
        self._owners: dict[int, Owner] = {}
        self._environments: dict[int, list[bytes]] = {}
        self._mappers: dict[int, int] = {}
        self.alarm: Callable[[], None] | None = None  # is called, once, at the next change
        self.pause: threading.Event | None = None  # set while a restore has the workspace to itself

    def claim(self, pid: int, started: int, session: str, env: bytes = b"") -> Claim:
        claim = self.claims.get(pid)
        if claim is None or claim.started != started:
            claim = self.claims[pid] = Claim(started)
        claim.sessions[session] = claim.sessions.pop(session, set()) | ({env} if env else set())
        self.background.note_id(env.partition(b"=")[2], session)
        self.forget_processes()
        return claim

    def forget_processes(self) -> None:
        """Process ids are reused, so what is known of them is kept for a second or two only."""
        self._revoke_leases()
        self._owners.clear()
        self._environments.clear()
        self._mappers.clear()
        self._programs.forget_processes()
        self.background.forget_processes()
        self.harnesses = {name: each for name, each in self.harnesses.items() if each.pid in self.claims}
        for harness in self.harnesses.values():
            harness.forget_processes()

    def owner(self, thread: int) -> Owner:
        if not self.claims:
            return _NOBODY
        owner = self._owners.get(thread)
        if owner is None:
            if len(self._owners) > _REMEMBERED_PROCESSES:
                self._owners.clear()
            owner = self._trace(thread)
        return owner

    def _trace(self, thread: int) -> Owner:
        unknown = []
        owner = _NOBODY
        for process in processes.lineage(thread):
            if process.pid == os.getpid():
                break  # The daemon's own children, such as on_restore commands, belong to no session.
            unknown.append(process)
            if process.parent in self._owners:
                owner = self._owners[process.parent]
                break
        for process in reversed(unknown):
            # An orphan has lost its ancestors, but is still in the process group of the one that led it.
            root = process.pid if process.pid in self.claims or owner.roots else process.group
            if root in self.claims:
                owner = Owner((root, *owner.roots), tuple(self.claims[root].sessions))
            self._owners[process.pid] = owner
        self._owners[thread] = owner
        return owner

    def is_in_a_guests_run(self, pid: int) -> bool:
        """True also where its ancestry can no longer be told. A pid of 0 is in another namespace."""
        if not self.guest_roots or not pid:
            return False
        lineage = list(processes.lineage(pid))
        return not lineage or lineage[-1].parent != 0 or any(each.pid in self.guest_roots for each in lineage)

    def guest_scope(self, pid: int) -> GuestScope | None:
        """The scope of the guest's run that `pid` is in.

        A process outside all such runs gets the newest scope.
        """
        above = (self.guest_scopes.get(each.pid) for each in processes.lineage(pid)) if pid else ()
        return next(filter(None, above), None) or max(self.guest_scopes.values(), default=None)

    def session_of(self, thread: int) -> str | None:
        """The thread's session.

        If several share its process, this is the one with the most recently active turn.
        """
        sessions = self.owner(thread).sessions
        turn = self._turn_among(sessions, b"")
        return turn.record.session if turn else sessions[-1] if sessions else None

    def step_for(self, thread: int, uid: int, node: Node, name: bytes = b"") -> OpenStep:
        """The step that is changing `node`, or `name` in it. Opens one if need be."""
        if alarm := self.alarm:
            self.alarm = None
            alarm()
        if self.pause:
            raise Deferred(self.pause.wait)
        owner, is_write_back = _NOBODY, not thread
        if self.claims:
            thread = thread or self._mapper(node)
            owner = self._owners.get(thread) or self.owner(thread)
        sessions = owner.sessions
        if len(sessions) > 1:
            sessions = self._narrow(thread, owner)
        if len(sessions) == 1:
            turn = self._open_turns.marked.get(sessions[0])
        else:
            turn = (
                self._turn_among(sessions, self._tree.path(node, name)) if sessions else self.plain_turn(uid)
            )
        harness = self.harnesses.get(turn.record.session) if turn and sessions else None
        if turn and harness and not harness.is_agents(thread, turn, self._open_turns):
            turn = self._rest_of_run(sessions[-1], owner)
        elif turn is None:
            turn = self._rest_of_run(sessions[-1], owner) if sessions else None
            turn = turn or self._turn_of_leftover(thread, uid, sessions, owner, is_write_back)
        elif len(sessions) > 1 and turn.record.kind == "run":
            # The `run` around a harness adopts the orphans of the harness's turns.
            inner = tuple(session for session in sessions if session != turn.record.session)
            turn = self._turn_of_leftover(thread, uid, inner, owner, is_write_back) or turn
        if turn is None:
            session = sessions[-1] if sessions else ""
            turn = self._open_turns.unmarked.get((session, uid, 0))
            turn = turn or self._open_turns.begin("unmarked", "", session, uid)
        steps = turn.steps
        step = (
            steps[0]
            if len(steps) == 1 and not steps[0].pid
            else self._step_among(turn, owner, self._tree.path(node, name))
        )
        step.last_write = time.monotonic()
        if turn.record.kind == "unmarked" and self._programs.note(step, thread):
            self._revoke_leases()  # The program that wrote before must be noted again when it next writes.
        return step

    def goes_by_path(self) -> bool:
        """Whether `step_for` may give one thread different steps for different files."""
        steps = [step for turn in self._open_turns.marked.values() for step in turn.steps]
        return any(step.names for step in steps)

    def _rest_of_run(self, session: str, owner: Owner) -> OpenTurn | None:
        """Begins a turn for what a `run` writes after or between the turns that its command marks."""
        for run in self.runs.values():
            began = run.turn.record
            if began.session == session and run.pid in owner.roots and not run.step:
                return self._open_turns.begin("marked", began.label, session, began.uid, within=session)
        return None

    def _turn_of_leftover(
        self, thread: int, uid: int, sessions: tuple[str, ...], owner: Owner, is_write_back: bool
    ) -> OpenTurn | None:
        """The turn for a process that an earlier turn started and left running. None for other processes."""
        background, open_turns = self.background, self._open_turns
        if not sessions and background.session_ids and not is_write_back:
            sessions = background.sessions_named_by(thread, self._programs.writer(thread).group)
        if not sessions:
            return None
        lineage = background.lineage(thread, owner.roots, is_write_back)
        origin = background.origin(thread, lineage, sessions) or self._ended_run(lineage, owner)
        if origin is None:
            return None
        session = origin.turn.session
        if (harness := self.harnesses.get(session)) and lineage[0].pid in harness.persons_commands:
            return None
        turn = open_turns.marked.get(session) or self._turn_of_client(lineage, owner)
        turn = turn or open_turns.unmarked.get((session, uid, origin.turn.id))
        return turn or open_turns.begin("unmarked", origin.command, session, uid, origin=origin.turn)

    def _ended_run(self, lineage: list[Ancestor], owner: Owner) -> StartedBy | None:
        """Attributes any process under the supervisor of an ended `run` to that run, whenever the process
        started.
        """
        supervisor = owner.roots[0] if owner.roots else 0
        if not lineage or not self.outlives_its_run(supervisor):
            return None
        turn = self._store.turn(self.claims[supervisor].run)
        return StartedBy(turn, lineage[0].command) if turn else None

    def outlives_its_run(self, pid: int) -> bool:
        """Whether `pid` is the supervising process of a `run` that has ended."""
        claim = self.claims.get(pid)
        return bool(claim and claim.run) and all(run.pid != pid for run in self.runs.values())

    def _turn_of_client(self, lineage: list[Ancestor], owner: Owner) -> OpenTurn | None:
        """The turn of a `run` that is connected to these processes.

        A harness may run its tools in a service that an earlier `run` started.
        """
        for run in reversed(self.runs.values()) if any(map(self.outlives_its_run, owner.roots)) else ():
            turn = self._open_turns.marked.get(run.turn.record.session)
            if turn and self.background.serves(lineage, run.pid):
                return turn
        return None

    def plain_turn(self, uid: int) -> OpenTurn | None:
        for turn in reversed(self._open_turns.marked.values()):
            if turn.is_plain and (not turn.is_guests or turn.record.uid == uid):
                return turn
        return None

    def _mapper(self, node: Node) -> int:
        """The process that has this file mapped.

        Write-back from a shared mapping comes from the kernel, with no pid.
        """
        if node.id not in self._mappers:
            path = f"{self.workspace}/{os.fsdecode(self._tree.path(node))}"
            # The process may be exiting, and so no longer be found. The newest claim is then the best guess.
            busy = [
                pid for pid, claim in self.claims.items() if claim.sessions.keys() & self._open_turns.marked
            ]
            fallback = busy[-1] if busy and not self.plain_turn(0) else 0
            raise Deferred(
                lambda: self._mappers.setdefault(node.id, holders.newest_user_of(path) or fallback)
            )
        return self._mappers[node.id]

    def _narrow(self, thread: int, owner: Owner) -> tuple[str, ...]:
        claim = self.claims.get(owner.roots[0])
        if claim is None or not any(claim.sessions.values()):
            return owner.sessions
        if thread not in self._environments:
            raise Deferred(lambda: self._environments.setdefault(thread, processes.environment(thread)))
        variables = self._environments[thread]
        return (
            tuple(name for name, marks in claim.sessions.items() if marks.intersection(variables))
            or owner.sessions
        )

    def _turn_among(self, sessions: tuple[str, ...], path: bytes) -> OpenTurn | None:
        def rank(turn: OpenTurn) -> tuple[int, int, int]:
            marked = [step for step in turn.steps if step.marked]
            named = max((_naming(step, path) for step in marked), default=0)
            return named, max((step.recency for step in marked), default=0), turn.record.point

        turns = [
            self._open_turns.marked[session] for session in sessions if session in self._open_turns.marked
        ]
        return max(turns, key=rank, default=None)

    def _step_among(self, turn: OpenTurn, owner: Owner, path: bytes) -> OpenStep:
        def rank(step: OpenStep) -> tuple[int, int, bool, int]:
            nearness = len(owner.roots) - owner.roots.index(step.pid) if step.pid else 0
            return nearness, _naming(step, path), step.marked, step.recency

        eligible = [step for step in turn.steps if not step.pid or step.pid in owner.roots]
        return max(eligible, key=rank) if eligible else self._open_turns.begin_step(turn, marked=False)


def _naming(step: OpenStep, path: bytes) -> int:
    """1 if the step said that it would write this file; -1 if it named only others."""
    if not step.names:
        return 0
    return 1 if any(_leads_to(path, named) for named in step.names) else -1


def _leads_to(path: bytes, named: bytes) -> bool:
    """Whether `path` is that file, a directory above it, or a temporary like `.NAME.123` beside it."""
    directory, slash, name = named.rpartition(b"/")
    beside = directory + slash
    return (named + b"/").startswith(path + b"/") or path.startswith(
        (named + b".", beside + b"." + name + b".")
    )
