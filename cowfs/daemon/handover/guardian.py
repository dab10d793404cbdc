"""A small process that becomes the next daemon when this one dies.

It shares the daemon's table of descriptors (CLONE_FILES), so the FUSE connection, the control socket and
every deleted-but-open file outlive the daemon at no cost to a request. Callers simply wait.

If no successor can take over, the guardian aborts the connection. A daemon thread may be waiting inside the
kernel on its own mount. SIGKILL cannot end that wait, so every caller would hang instead of failing.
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
from cowfs.linux import libc, processes, threads
from cowfs.locate import mounts

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
MOST_CRASHES = 8
_SETTLED_SECONDS = 5
_DYING_SECONDS = 1
_STARTING_SECONDS = 60


class Guardian:
    """The daemon's handle on its guardian process."""

    def __init__(self, handover: HandoverState) -> None:
        """Forks the guardian.

        Call before any thread starts, and before the large imports, to keep it small.
        """
        daemon = os.getpid()
        # These signals stay blocked in the guardian, so that one sent during a takeover reaches the
        # successor.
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
                _guard(daemon, handover.fd, handover.settings.get("guest_uid") is not None)
            finally:
                os._exit(1)
        signal.alarm(0)
        self._is_stopped = False

    def wait(self) -> bool:
        """Waits for the guardian to exit, without reaping it. Returns True unless `stop` ended it."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return not self._is_stopped

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


def _guard(daemon: int, handover_fd: int, is_for_a_guest: bool) -> None:
    # Imported here because the fork must not be delayed, and because cowfs's own files may lie in the mount,
    # which nobody serves after the daemon's death.
    from cowfs.linux.unmount import abort_connection

    os.setpgid(0, 0)
    os.chdir("/")
    libc.name_thread(b"cowfs-guardian")
    if is_for_a_guest:
        libc.prctl(libc.PR_SET_DUMPABLE, 0)  # Its descriptors lead to the store.
    _wait_for_death(daemon)
    handover = HandoverState(handover_fd)
    has_settled = handover.serving_since and time.monotonic() > handover.serving_since + _SETTLED_SECONDS
    handover.crashes_in_a_row = (
        0 if handover.is_planned else 1 if has_settled else handover.crashes_in_a_row + 1
    )
    try:
        if handover.descriptors and handover.crashes_in_a_row < MOST_CRASHES:
            handover.stuck_threads = [*handover.stuck_threads, *_wait_for_threads(daemon)]
            start_successor(handover, _release_locks_and_descriptors(handover))
    finally:
        _fail_closed(handover, abort_connection)


def _wait_for_death(daemon: int) -> None:
    """Waits for the daemon's main thread to end. A pidfd would also wait for threads stuck in FUSE."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGUSR1)
    while os.getppid() == daemon and signal.sigwaitinfo([signal.SIGUSR1]).si_pid != daemon:
        pass
    libc.prctl(libc.PR_SET_PDEATHSIG, 0)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Each further thread that ended has sent another.
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


def _wait_for_threads(daemon: int) -> list[int]:
    """Waits until no thread of the dead daemon can change anything.

    A killed thread still finishes its system call, which may be a write. Returns the threads that are stuck
    waiting for the mount.
    """
    died = time.monotonic()
    while (waited := time.monotonic() - died) < _STARTING_SECONDS:
        left = threads.survivors(daemon)
        is_late = waited > _DYING_SECONDS
        if all(is_inside or (is_late and threads.waits_for_fuse(daemon, t)) for t, is_inside in left.items()):
            return list(left)
        time.sleep(0.05 if is_late else 0.001)
    raise TimeoutError("a thread of the previous daemon is still in a system call")


def _is_inherited(fd: int, flags: int, handover: HandoverState) -> bool:
    """LMDB's record locks go when any descriptor of the file is closed, so the next daemon must get none.

    Most are O_PATH or directories, and closing those releases no such lock.
    """
    if flags & (os.O_PATH | os.O_DIRECTORY) or fd in handover.descriptors.values():
        return True
    target = processes.own_target(fd)
    return target.startswith("/") and target.rpartition("/")[0] != handover.store


def _release_locks_and_descriptors(handover: HandoverState) -> list[int]:
    """Releases the dead daemon's locks explicitly, and returns the descriptors that stay open.

    A stuck thread keeps the table of descriptors and the mappings alive, so the kernel would not release
    them.
    """
    kept = []
    for fd, flags in processes.own_descriptors().items():
        if not flags & os.O_PATH:
            with contextlib.suppress(OSError):
                # A lock in the mount mirrors another process's lock, and must be kept: see fs/flocks.py.
                if libc.device_of(fd) != handover.device:
                    fcntl.flock(fd, fcntl.LOCK_UN)
        if _is_inherited(fd, flags, handover):
            kept.append(fd)
        else:
            os.close(fd)
    return kept


def start_successor(handover: HandoverState, kept: list[int] | None = None) -> NoReturn:
    """Turns this process into the next daemon. `kept` are its descriptors, if it has closed those to drop.

    No thread of the previous one may still be changing anything.
    """
    handover.restarts, handover.serving_since, handover.is_planned = handover.restarts + 1, 0.0, False
    handover.save()
    if kept is None:
        for fd, flags in processes.own_descriptors().items():
            with contextlib.suppress(OSError):
                os.set_inheritable(fd, _is_inherited(fd, flags, handover))
    for fd in kept or ():
        os.set_inheritable(fd, True)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    # If the successor hangs before it has a guardian, the alarm kills it, so callers fail rather than hang.
    signal.alarm(_STARTING_SECONDS)
    os.execv(handover.command[0], [*handover.command, handover.workspace, str(handover.fd)])


def _fail_closed(handover: HandoverState, abort: Callable[[str, int], None]) -> None:
    if handover.descriptors:
        cause = sys.exception() or f"it died {handover.crashes_in_a_row} times in a row"
        with contextlib.suppress(OSError):
            os.write(2, f"no new daemon was started: {cause}\n".encode())
    for mount in mounts():
        if mount.device == handover.device:
            abort(mount.workspace, mount.device)
