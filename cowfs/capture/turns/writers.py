"""Notes which program makes each unmarked change. Callers hold the lock."""

import os
from typing import NamedTuple

from cowfs.capture.turns.open_turns import OpenStep
from cowfs.linux import processes
from cowfs.store.store import Store

_REMEMBERED_THREADS = 4096
_PROGRAMS_KEPT = 10  # in a turn's record
_WRITERS_KEPT = 200  # in a step's record


class Writer(NamedTuple):
    """The process that makes a change."""

    program: str  # "" where it is not known
    group: int  # its process group


_UNKNOWN = Writer("", 0)


class WritingPrograms:
    """Looks up the names of writing programs, and adds them to the records of steps and turns."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writers: dict[int, Writer] = {}

    def forget_processes(self) -> None:
        self._writers.clear()

    def writer(self, thread: int) -> Writer:
        """Thread 0 is the kernel writing back a shared mapping, or a process in an outer pid namespace."""
        writer = self._writers.get(thread)
        if writer is None:
            if len(self._writers) > _REMEMBERED_THREADS:
                self._writers.clear()
            writer = _UNKNOWN
            # A thread may have a name of its own, such as `tokio-worker`, so this asks for its process's.
            if process := processes.describe(thread):
                name = os.fsencode(processes.command(process.pid)).decode(errors="backslashreplace")
                writer = Writer(name, process.group)
            self._writers[thread] = writer
        return writer

    def note(self, step: OpenStep, thread: int) -> bool:
        """Notes the program that is about to make a change. Returns whether another made the one before.

        Programs share one step, because a step for each would save more pre-images.
        """
        program, writers, turn = self.writer(thread).program, step.record.writers, step.turn.record
        if writers and writers[-1][1] == program:
            return False
        if len(writers) <= _WRITERS_KEPT:
            is_new = all(program != known for _, known in writers)
            writers.append((self._store.state.clock, program if len(writers) < _WRITERS_KEPT else ""))
            if is_new:
                self._store.put_step(step.record)
        if program and program not in turn.programs and len(turn.programs) < _PROGRAMS_KEPT:
            turn.programs.append(program)
            self._store.put_turn(turn)
        return True
