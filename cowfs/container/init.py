"""What a container's first process must do: forward signals, pass on the terminal and reap orphans."""

import contextlib
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from cowfs.linux import pids, reaper

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = {
    *_STOPPING,
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCONT, signal.SIGWINCH, signal.SIGPWR),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_GRACE_SECONDS = 2  # well inside the ten that `docker stop` allows


class Init:
    """Runs the command beside the daemon.

    Create it early: PID 1 gets no signal that it has no handler for.
    """

    def __init__(self) -> None:
        self._command: int | None = None
        self._stop_requested: int | None = None
        self._daemon_status = 0
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        # Orphans come here even where this is not PID 1, as under `docker run --init`.
        reaper.adopt_orphans()

    def _forward(self, number: int, _: object) -> None:
        if self._command:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._command, number)
        elif number in _STOPPING:
            self._stop_requested = number

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None], daemon: int
    ) -> int | None:
        """The command's exit status, or None if `daemon` ended first and had no successor."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        if self._stop_requested:
            return 128 + self._stop_requested
        with _foreground() as terminal:
            self._command = child = _start(command, environment, prepare, terminal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
            try:
                return self._wait(child, daemon)
            finally:
                self._command = None
                reaper.end_children(daemon, _GRACE_SECONDS)

    def _wait(self, command: int, daemon: int) -> int | None:
        for event in reaper.events():
            if not event.has_exited:
                is_suspended = os.WIFSTOPPED(event.status) and os.WSTOPSIG(event.status) == signal.SIGTSTP
                if event.pid == command and is_suspended:
                    os.killpg(os.getpgid(command), signal.SIGCONT)  # There is no shell to type `fg` in.
            elif event.pid == command:
                return event.shell_status
            elif event.session == daemon:
                self._daemon_status = os.waitstatus_to_exitcode(event.status)
                if not _daemons(daemon):
                    break
        return None

    def stop(self, daemon: int) -> int:
        """Tells `daemon` or its successor to unmount. Returns the exit status of the last daemon."""
        while left := _daemons(daemon):
            for pid in left:
                os.kill(pid, signal.SIGTERM)
            for pid in left:
                self._daemon_status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return self._daemon_status


def _start(
    command: Sequence[str], environment: Mapping[str, str], confine: Callable[[], None], terminal: int | None
) -> int:
    def prepare() -> None:
        # In a process group of its own, Ctrl-C reaches the command and not the daemon.
        os.setpgid(0, 0)
        if terminal is not None:
            _take_terminal(terminal)
        confine()
        # An inherited descriptor could lead underneath the mount.
        os.closerange(3, 2**31 - 1)
        for number in (*_FORWARDED, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def execute() -> None:
        try:
            os.execvpe(command[0], list(command), environment)
        except (OSError, ValueError) as error:
            if _exists(command[0], environment):
                raise OSError(str(error)) from None  # ENOENT here means that its interpreter is missing.
            raise FileNotFoundError("no such command") from None

    def report(error: Exception, status: int) -> None:
        action = "confine" if status == reaper.SETUP_FAILED else "run"
        print(f"error: cannot {action} {command[0]!r}: {error}", file=sys.stderr, flush=True)

    return reaper.start(prepare, execute, report)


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
    """Yields the terminal if this process is in the foreground, and takes it back afterwards."""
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
    with contextlib.ExitStack() as undo:
        for descriptor in (0, 1, 2):
            with contextlib.suppress(OSError):
                info = os.fstat(descriptor)
                if stat.S_ISFIFO(info.st_mode) or os.isatty(descriptor):
                    os.fchown(descriptor, uid, -1)
                    undo.callback(os.fchown, descriptor, info.st_uid, -1)
        yield


def _daemons(first: int) -> list[int]:
    """The children in the first daemon's session, which also holds its guardian and every successor."""
    return [pid for pid in pids.children(os.getpid()) if os.getsid(pid) == first]
