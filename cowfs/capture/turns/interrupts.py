"""Distinguishes an agent's commands from those that a person runs through the same harness, as with `!`.

Claude Code and Gemini CLI send no event for an interrupt or for such a command, so the open turn would be
credited with it. Two other signs are used: the harness notes an interrupt in its transcript, and every
command of the agent's starts inside a step.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable
from datetime import datetime
from math import inf

from cowfs.capture.deferred import Deferred
from cowfs.capture.turns.open_turns import OpenTurn, OpenTurns
from cowfs.linux import pids, processes
from cowfs.store.records import StepId

# A process that starts this soon after an event is taken for another of the harness's hooks, such as a
# formatter.
HOOKS_SECONDS = 2.0
_TRANSCRIPT_TAIL = 1 << 20
# How Claude Code and Gemini CLI note an interrupt. The same text in a tool's output does not match, because
# its quotes are escaped there.
_INTERRUPTED = re.compile(
    rb'"(?:text|content)": ?"(?:\[Request interrupted by user[ a-z]*\]|Request cancelled\.)"'
)
_TIMESTAMP = re.compile(rb'"timestamp": ?"([^"]*)"')


class Transcript:
    """The lines that a harness adds to its transcript from now on.

    Methods block, so call them without the gate's lock.
    """

    def __init__(self, path: str, uid: int, is_own_device: Callable[[int], bool]) -> None:
        self._path, self._uid, self._offset = os.path.realpath(path), uid, 0
        with contextlib.suppress(OSError):
            info = os.stat(self._path)
            self._offset = info.st_size
            if is_own_device(info.st_dev):
                self._path = ""  # It is on cowfs's own mount, so reading it could deadlock.

    def _added(self) -> bytes:
        handle = os.open(self._path, os.O_PATH | os.O_NOFOLLOW)
        try:
            info = os.fstat(handle)
            if not stat.S_ISREG(info.st_mode) or self._uid not in (0, info.st_uid):
                return b""
            with open(f"/proc/self/fd/{handle}", "rb") as file:
                file.seek(max(self._offset, info.st_size - _TRANSCRIPT_TAIL))
                return file.read(_TRANSCRIPT_TAIL)
        finally:
            os.close(handle)

    def interrupted_at(self) -> float:
        """When the user interrupted the agent.

        `inf` if they did not, and 0 if the transcript gives no time.
        """
        with contextlib.suppress(OSError):
            for line in filter(_INTERRUPTED.search, self._added().split(b"\n")):
                try:
                    return datetime.fromisoformat(_TIMESTAMP.findall(line)[-1].decode()).timestamp()
                except (IndexError, ValueError):
                    return 0
        return inf


class Harness:
    """What one session's hooks have reported.

    It is not handed over to a new daemon, because the next hook event restores it. Callers hold the gate's
    lock.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.transcript: Transcript | None = None
        self.last_event = inf
        self.announces_commands = False  # its tool hooks are installed, and cover every command
        self.may_be_in_a_call = False  # a step of this turn was closed on a guess
        self.subagents: dict[StepId, str] = {}  # of this turn's steps
        self.earlier_tasks: set[str] = set()  # background tasks that earlier turns started
        self.tasks: set[str] = set()
        self.persons_commands: set[int] = set()  # the pids of its children that a person started in a turn
        self._commands: dict[int, int] = {}  # by thread: the harness's child above it, or 0
        self._inspected: dict[int, tuple[float, bool]] = {}  # by child: its start, and if after an interrupt

    def forget_processes(self) -> None:
        self._commands.clear()
        self._inspected = {}

    def is_agents(self, thread: int, turn: OpenTurn, open_turns: OpenTurns) -> bool:
        """Whether `thread`, which is in the harness's tree, works for `turn`. Ends an interrupted turn."""
        if thread not in self._commands:
            above = (each.pid for each in processes.lineage(thread) if each.parent == self.pid)
            self._commands[thread] = next(above, 0)
        if not (command := self._commands[thread]):
            return True
        if command not in self._inspected:
            inspected, transcript = self._inspected, self.transcript
            raise Deferred(lambda: inspected.setdefault(command, _inspect_command(command, transcript)))
        started, follows_an_interrupt = self._inspected[command]
        if follows_an_interrupt:
            open_turns.end(turn)
            self.persons_commands.add(command)
            return False
        if not self.announces_commands or self.may_be_in_a_call or any(step.marked for step in turn.steps):
            return True
        return started < self.last_event + HOOKS_SECONDS


def _inspect_command(pid: int, transcript: Transcript | None) -> tuple[float, bool]:
    started = pids.started_at(pid)
    return started, bool(started and transcript and transcript.interrupted_at() < started + pids.TICK_SECONDS)
