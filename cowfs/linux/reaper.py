"""Starts a command and reaps its descendants, for `cowfs run` and for a container's entrypoint."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.linux import libc, pids

# The exit statuses of a command that never started, as `docker run` and env(1) give them.
SETUP_FAILED, CANNOT_EXECUTE, NOT_FOUND = 125, 126, 127
_PR_SET_CHILD_SUBREAPER = 36
_ANY_CHANGE = os.WEXITED | os.WSTOPPED | os.WCONTINUED


class ChildEvent(NamedTuple):
    """A child has exited, stopped or continued."""

    pid: int
    session: int  # the child's session id, which cannot be asked for once it is reaped
    status: int  # as waitpid(2) gives it

    @property
    def has_exited(self) -> bool:
        return os.WIFEXITED(self.status) or os.WIFSIGNALED(self.status)

    @property
    def shell_status(self) -> int:
        """The exit status as a shell reports it: 128 + N for a child that signal N killed."""
        code = os.waitstatus_to_exitcode(self.status)
        return code if code >= 0 else 128 - code


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits becomes a child of this process, and not of init."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def start(
    prepare: Callable[[], None], execute: Callable[[], None], report: Callable[[Exception, int], None]
) -> int:
    """Forks a child that calls `prepare` and then `execute`, which must exec. Returns the child's pid.

    If either fails, the child calls `report` with the error and with the status that it then exits with.
    """
    if child := os.fork():
        return child
    status = SETUP_FAILED
    try:
        prepare()
        status = CANNOT_EXECUTE
        execute()
    except (CowfsError, OSError, ValueError) as error:
        if status == CANNOT_EXECUTE and isinstance(error, FileNotFoundError):
            status = NOT_FOUND
        report(error, status)
    finally:
        os._exit(status)


def events(before_sleeping: Callable[[], None] = lambda: None) -> Iterator[ChildEvent]:
    """Reaps children and yields what happened to each, until none is left.

    The process must have only one thread. SIGCHLD stays blocked, so that one which arrives between the poll
    and the sleep is not lost.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    while True:
        try:
            changed = os.waitid(os.P_ALL, 0, _ANY_CHANGE | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if changed is None:
            before_sleeping()
            signal.sigwaitinfo({signal.SIGCHLD})
            continue
        session = os.getsid(changed.si_pid)
        pid, status = os.waitpid(changed.si_pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid:
            yield ChildEvent(pid, session, status)


def end_children(spared_session: int, grace_seconds: float) -> None:
    """Sends SIGTERM to each child outside `spared_session`, and SIGKILL once the grace period is over.

    Only children are signalled, because a child's pid cannot be reused before it is reaped. Its own children
    are adopted when it exits, and are signalled in the next round.
    """
    asked: set[int] = set()
    started = time.monotonic()
    while time.monotonic() - started < 2 * grace_seconds and (
        left := [pid for pid in pids.children(os.getpid()) if os.getsid(pid) != spared_session]
    ):
        for pid in left:
            if os.waitpid(pid, os.WNOHANG)[0]:
                asked.discard(pid)
            elif time.monotonic() - started > grace_seconds:
                os.kill(pid, signal.SIGKILL)
            elif pid not in asked:
                os.kill(pid, signal.SIGTERM)
                asked.add(pid)
        time.sleep(0.01)
