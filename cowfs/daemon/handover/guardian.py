"""A small process that becomes the next daemon when this one dies.

It shares the daemon's table of descriptors (CLONE_FILES), so the FUSE connection, the control socket and
every deleted-but-open file outlive the daemon at no cost to a request. Callers simply wait.

Where no daemon can carry on, it aborts the connection. A daemon thread may be waiting inside the kernel on
its own mount; SIGKILL cannot end that wait, so every caller would otherwise hang instead of failing.
"""

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from cowfs.daemon.handover.state import HandoverState
from cowfs.errors import CowfsError
from cowfs.linux import descriptors, libc, threads
from cowfs.locate import mounts

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
MOST_STRIKES = 8
_SETTLED_SECONDS = 5
_DYING_SECONDS = 1
_STARTING_SECONDS = 60


class Guardian:
    def __init__(self, will: HandoverState) -> None:
        """Call from the main thread while it is the only one, and early: the copy stays this small."""
        daemon = os.getpid()
        # They stay blocked in the guardian, so that one sent while it takes over reaches the next daemon.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.pid = libc.fork_sharing_descriptors()
        except OSError as error:
            raise CowfsError(
                "mount_failed",
                f"cannot start the daemon's guardian: {error.strerror}",
                "raise the limit on processes, or end some",
            ) from None
        if not self.pid:
            try:
                _guard(daemon, will.fd, will.settings.get("guest_uid") is not None)
            finally:
                os._exit(1)
        signal.alarm(0)
        self._is_dismissed = False

    def wait(self) -> bool:
        """Returns when it has ended, and whether somebody else ended it. It is left to be reaped."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return not self._is_dismissed

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None

    def dismiss(self) -> None:
        if not self._is_dismissed:
            self._is_dismissed = True
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def _guard(daemon: int, will_fd: int, is_for_a_guest: bool) -> None:
    # Not before the fork, which is urgent, nor after the death, when cowfs itself may be out of reach.
    from cowfs.linux.unmount import abort_connection

    os.setpgid(0, 0)
    os.chdir("/")
    libc.name_thread(b"cowfs-guardian")
    if is_for_a_guest:
        libc.prctl(libc.PR_SET_DUMPABLE, 0)  # Its descriptors lead to the store.
    _wait_for_death(daemon)
    will = HandoverState(will_fd)
    has_settled = will.serving_since and time.monotonic() > will.serving_since + _SETTLED_SECONDS
    will.strikes = 0 if will.is_planned else 1 if has_settled else will.strikes + 1
    try:
        if will.descriptors and will.strikes < MOST_STRIKES:
            will.stuck_threads = [*will.stuck_threads, *_wait_until_harmless(daemon)]
            _let_go(will)
            start_successor(will)
    finally:
        _fail_closed(will, abort_connection)


def _wait_for_death(daemon: int) -> None:
    """The signal comes when the main thread ends. `waitpid` or a pidfd would wait for the stuck ones too."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGUSR1)
    while os.getppid() == daemon and signal.sigwaitinfo([signal.SIGUSR1]).si_pid != daemon:
        pass
    libc.prctl(libc.PR_SET_PDEATHSIG, 0)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Each further thread that ended has sent another.
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


def _wait_until_harmless(daemon: int) -> list[int]:
    """A killed thread still finishes its system call, which may be a write. Returns those that are stuck."""
    died = time.monotonic()
    while (waited := time.monotonic() - died) < _STARTING_SECONDS:
        left = threads.survivors(daemon)
        is_late = waited > _DYING_SECONDS
        if all(is_inside or (is_late and threads.waits_for_fuse(daemon, t)) for t, is_inside in left.items()):
            return list(left)
        time.sleep(0.05 if is_late else 0.001)
    raise TimeoutError("a thread of the last one is still in a system call")


def _is_handed_on(fd: int, target: str, will: HandoverState) -> bool:
    """LMDB's record locks go when any descriptor of the file is closed, so the next daemon must get none."""
    return fd in will.descriptors.values() or (target[0] == "/" and os.path.dirname(target) != will.store)


def _let_go(will: HandoverState) -> None:
    """A stuck thread keeps the table of descriptors and its process's mappings, and with them every lock."""
    for fd, target in descriptors.targets().items():
        with contextlib.suppress(OSError):
            # A lock in the mount stands for another process's, and must last: see fs/flocks.py.
            if libc.device_of(fd) != will.device:
                fcntl.flock(fd, fcntl.LOCK_UN)
        if not _is_handed_on(fd, target, will):
            os.close(fd)


def start_successor(will: HandoverState) -> NoReturn:
    """Turns this process into the next daemon. No thread of the last may still be changing anything."""
    will.restarts, will.serving_since, will.is_planned = will.restarts + 1, 0.0, False
    will.save()
    for fd, target in descriptors.targets().items():
        with contextlib.suppress(OSError):
            os.set_inheritable(fd, _is_handed_on(fd, target, will))
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.alarm(_STARTING_SECONDS)  # Should it hang before it has a guardian, callers fail and do not wait.
    os.execv(will.command[0], [*will.command, will.workspace, str(will.fd)])


def _fail_closed(will: HandoverState, abort: Callable[[str, int], None]) -> None:
    if will.descriptors:
        cause = sys.exception() or f"it died {will.strikes} times in a row"
        with contextlib.suppress(OSError):
            os.write(2, f"no new daemon was started: {cause}\n".encode())
    for mount in mounts():
        if mount.device == will.device:
            abort(mount.workspace, mount.device)
