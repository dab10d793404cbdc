"""The duties of a first process: pass on signals and the terminal, reap orphans, leave nothing running."""

import contextlib
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from cowfs.container import kernel

OWN_FAILURE, CANNOT_EXECUTE, NOT_FOUND = 125, 126, 127
_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = {
    *_STOPPING,
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCONT, signal.SIGWINCH, signal.SIGPWR),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_GRACE_SECONDS = 2  # well inside the ten that `docker stop` allows


class Init:
    """Make it early: the kernel drops a signal sent to PID 1 while it has no handler."""

    def __init__(self) -> None:
        self._command: int | None = None
        self._stop_requested: int | None = None
        self._daemon_status = 0
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        # Orphans come here even where this is not PID 1, as under `docker run --init`.
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)

    def _forward(self, number: int, _: object) -> None:
        if self._command:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._command, number)
        elif number in _STOPPING:
            self._stop_requested = number

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None], daemon: int
    ) -> int | None:
        """The command's exit status, or None if `daemon` ended first and no other carried on."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        if self._stop_requested:
            return 128 + self._stop_requested
        with _foreground() as terminal:
            if (child := os.fork()) == 0:
                _execute(command, environment, prepare, terminal)
            self._command = child
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
            try:
                return self._wait(child, daemon)
            finally:
                self._command = None
                _end_children(sparing=daemon)

    def _wait(self, command: int, daemon: int) -> int | None:
        while True:
            event = os.waitid(os.P_ALL, 0, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert event is not None
            if event.si_code == os.CLD_STOPPED:
                os.waitid(os.P_PID, event.si_pid, os.WSTOPPED | os.WNOHANG)
                if event.si_pid == command and event.si_status == signal.SIGTSTP:
                    os.killpg(os.getpgid(command), signal.SIGCONT)  # There is no shell to type `fg` in.
            elif os.getsid(event.si_pid) == daemon:
                self._daemon_status = os.waitstatus_to_exitcode(os.waitpid(event.si_pid, 0)[1])
                if not _daemons(daemon):
                    return None
            else:
                os.waitpid(event.si_pid, 0)
                if event.si_pid == command:
                    return event.si_status + (0 if event.si_code == os.CLD_EXITED else 128)

    def stop(self, daemon: int) -> int:
        """Has `daemon`, or whichever carries on from it, unmount. Returns the last one's exit status."""
        while left := _daemons(daemon):
            for pid in left:
                os.kill(pid, signal.SIGTERM)
            for pid in left:
                self._daemon_status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return self._daemon_status


def _execute(
    command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None], terminal: int | None
) -> NoReturn:
    status, doing = OWN_FAILURE, "confine"
    try:
        # In a group of its own, Ctrl-C reaches the command and not the daemon.
        os.setpgid(0, 0)
        if terminal is not None:
            _take_terminal(terminal)
        prepare()
        # An inherited descriptor could lead underneath the mount.
        os.closerange(3, 2**31 - 1)
        for number in (*_FORWARDED, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        status, doing = CANNOT_EXECUTE, "run"
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        if doing == "run" and not _exists(command[0], environment):
            status, cause = NOT_FOUND, "no such command"
        else:
            cause = str(error)
        print(f"error: cannot {doing} {command[0]!r}: {cause}", file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def _exists(program: str, environment: Mapping[str, str]) -> bool:
    """exec reports EACCES for a missing program too, if PATH has a directory that only root may search."""
    directories = ["."] if "/" in program else os.get_exec_path(environment)
    return bool(program) and any(os.path.exists(os.path.join(one, program)) for one in directories)


def _take_terminal(descriptor: int) -> None:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
    os.tcsetpgrp(descriptor, os.getpgrp())
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _foreground() -> Iterator[int | None]:
    """The terminal, if this process has it to give. It is taken back afterwards."""
    terminal = None
    for descriptor in (2, 1, 0):
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(descriptor) == os.getpgrp():
                terminal = descriptor
    try:
        yield terminal
    finally:
        if terminal is not None:
            with contextlib.suppress(OSError):
                _take_terminal(terminal)


@contextlib.contextmanager
def standard_streams_owned_by(uid: int) -> Iterator[None]:
    """Opening /dev/stdout checks the owner of the pipe or terminal, which the engine made for root."""
    with contextlib.ExitStack() as lent:
        for descriptor in (0, 1, 2):
            with contextlib.suppress(OSError):
                info = os.fstat(descriptor)
                if stat.S_ISFIFO(info.st_mode) or os.isatty(descriptor):
                    os.fchown(descriptor, uid, -1)
                    lent.callback(os.fchown, descriptor, info.st_uid, -1)
        yield


def _children() -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(pid)


def _daemons(first: int) -> list[int]:
    """A dead daemon's guardian becomes our child, and then the next daemon. All share one session."""
    return [pid for pid in _children() if os.getsid(pid) == first]


def _end_children(sparing: int) -> None:
    """A child's pid cannot be reused before it is reaped, and its own children come here as it ends."""
    asked: set[int] = set()
    started = time.monotonic()
    while (
        left := {pid for pid in _children() if os.getsid(pid) != sparing}
    ) and time.monotonic() - started < 2 * _GRACE_SECONDS:
        for pid in left:
            if os.waitpid(pid, os.WNOHANG)[0]:
                asked.discard(pid)
            elif time.monotonic() - started > _GRACE_SECONDS:
                os.kill(pid, signal.SIGKILL)
            elif pid not in asked:
                os.kill(pid, signal.SIGTERM)
                asked.add(pid)
        time.sleep(0.01)
