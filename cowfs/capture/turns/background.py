"""Finds the turn that started a process which is still running after that turn has ended.

A process belongs to a turn if it is in the session's process tree and it, or an ancestor, started while one
of the turn's commands ran. The time matters because the same tree contains what a person runs through the
harness.
"""

import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

from cowfs.capture.deferred import Deferred
from cowfs.linux import pids, processes, sockets
from cowfs.store.records import Step, Turn
from cowfs.store.store import Store

_TURNS_SEARCHED = 300
_LABEL_LENGTH = 1000
_REMEMBERED = 4096
_SESSIONS_REMEMBERED = 100
_SHORTEST_ID = 16  # A shorter session id may be some unrelated variable's value too.


class Ancestor(NamedTuple):
    """A writing process, or one of the processes above it."""

    pid: int
    started: float
    command: str


class StartedBy(NamedTuple):
    """The turn and the command that started a background process."""

    turn: Turn
    command: str


def ancestors(thread: int, roots: Collection[int], may_block: bool = True) -> list[Ancestor]:
    """The thread's process and its ancestors below any of `roots`, oldest first. It may block.

    Reading a command line takes a kernel lock that munmap holds while it waits for write-back. So to
    attribute a write-back, pass `may_block=False`, which gives short names instead.
    """
    below = takewhile(lambda process: process.pid not in roots, processes.lineage(thread))
    return [
        Ancestor(each.pid, pids.started_at(each.pid), _command_of(each.pid, may_block))
        for each in reversed(list(below))
    ]


def _command_of(pid: int, in_full: bool) -> str:
    words = list(filter(None, pids.command_line(pid))) if in_full else []
    words = words or [os.fsencode(processes.command(pid))]
    return shlex.join(word.decode(errors="backslashreplace") for word in words)[:_LABEL_LENGTH]


def command_times(turn: Turn, steps: Iterable[Step]) -> Sequence[Turn | Step]:
    """The spans of time in which the turn's commands ran: its tool calls if it has them, else all of it."""
    return [step for step in steps if step.key or step.label] if turn.announces_tools else [turn]


def started_during(process: Ancestor, span: Turn | Step) -> bool:
    """Whether the process started within the span.

    The kernel rounds start times down to a clock tick, so half a tick is added.
    """
    return span.started <= process.started + pids.TICK_SECONDS / 2 <= (span.ended or inf)


def is_client(run: int, server: Iterable[int]) -> bool:
    """Whether a process under `run` is connected to one of the processes in `server`. It may block."""
    peers = sockets.peers_of(sockets.sockets_of(server))
    return bool(peers) and not peers.isdisjoint(sockets.sockets_of(pids.descendants(run)))


class BackgroundProcesses:
    """Attributes background processes to turns.

    Callers hold the gate's lock, so methods raise `Deferred` to read /proc.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # Sessions, by the id that their processes have in the environment.
        self.session_ids: dict[bytes, str] = {}
        self._lineages: dict[int, list[Ancestor]] = {}  # by thread
        self._origins: dict[int, StartedBy | None] = {}  # by thread
        self._named: dict[int, tuple[str, ...]] = {}  # by process group
        self._clients: dict[tuple[int, int], bool] = {}  # by a run's pid and a process that outlived its run

    def forget_processes(self) -> None:
        self._lineages, self._origins, self._named, self._clients = {}, {}, {}, {}

    def note_id(self, session_id: bytes, session: str) -> None:
        if len(session_id) >= _SHORTEST_ID:
            self.session_ids.pop(session_id, None)
            self.session_ids[session_id] = session
            if len(self.session_ids) > _SESSIONS_REMEMBERED:
                del self.session_ids[next(iter(self.session_ids))]

    def sessions_in(self, environment: Iterable[bytes]) -> tuple[str, ...]:
        values = (variable.partition(b"=")[2] for variable in environment)
        return tuple(filter(None, map(self.session_ids.get, values)))

    def sessions_named_by(self, thread: int, group: int) -> tuple[str, ...]:
        """The sessions whose id is in the thread's environment.

        That is an orphan's only link to its session, because harnesses give each command its own process
        group.
        """
        named = self._named
        if group not in named:
            raise Deferred(lambda: named.setdefault(group, self.sessions_in(processes.environment(thread))))
        return named[group]

    def lineage(self, thread: int, roots: Collection[int], is_write_back: bool) -> list[Ancestor]:
        if len(self._lineages) > _REMEMBERED:
            self.forget_processes()
        lineages = self._lineages
        if thread not in lineages:
            raise Deferred(lambda: lineages.setdefault(thread, ancestors(thread, roots, not is_write_back)))
        return lineages[thread]

    def origin(self, thread: int, lineage: Sequence[Ancestor], sessions: Collection[str]) -> StartedBy | None:
        if thread not in self._origins:
            self._origins[thread] = self._search(lineage, sessions) if lineage else None
        return self._origins[thread]

    def _search(self, lineage: Sequence[Ancestor], sessions: Collection[str]) -> StartedBy | None:
        found = None
        for turn in islice(self._store.turns(), _TURNS_SEARCHED):
            if turn.kind == "unmarked" or turn.session not in sessions:
                continue
            for process in (each for each in lineage if started_during(each, turn)):
                for span in command_times(turn, self._store.steps(turn.id)):
                    if started_during(process, span):
                        found = StartedBy(turn, span.label if span is not turn else process.command)
                if found and found.turn is turn:
                    break
            # An older turn may have started an ancestor, which then decides.
            if turn.started < lineage[0].started:
                break
        return found

    def serves(self, lineage: Sequence[Ancestor], run: int) -> bool:
        """Whether these processes, which an earlier run left, are a service that `run` is now using."""
        clients, key = self._clients, (run, lineage[0].pid)
        if key not in clients:
            raise Deferred(lambda: clients.setdefault(key, is_client(run, [each.pid for each in lineage])))
        return clients[key]
