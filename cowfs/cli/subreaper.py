"""The keeper: the process named `cowfs-keeper`, which is the parent of the command of `cowfs run`.

The daemon gives a write to the session whose process is among the writer's ancestors. An orphan would be
adopted by init and lose that link, so the keeper is a subreaper, and stays until its last descendant is gone.
"""

import json
import os
import select
import signal
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

from cowfs.cli import roots
from cowfs.cli.output.phrases import shell_word
from cowfs.errors import CowfsError
from cowfs.linux import exec, libc, reaper
from cowfs.protocol import api

_SI_KERNEL = 0x80
_NUMBER = struct.Struct("i")
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Subreaper:
    """Forks at once, so that the daemon can learn `pid` before the command writes anything."""

    def __init__(
        self,
        command: list[str],
        directory: str,
        report: Callable[[CowfsError], None],
        variables: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._command = command
        self._directory = directory
        self._report = report
        self._variables = variables  # asked for once the command's process is in the mount
        self._run_pid = os.getpid()
        self._roots: api.Roots | None = None
        wait_for_go, self._go = os.pipe()
        self._from_keeper, tell = os.pipe()
        # While SIGCHLD is ignored, the kernel reaps children itself and their status is lost.
        self._ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._go)
                with open(wait_for_go, "rb") as orders:
                    self._roots = json.loads(orders.readline())
                self._keep(tell)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        os.close(wait_for_go)
        os.close(tell)

    def run(self, further: api.Roots | None = None) -> int:
        """Starts the command, passes signals on, and returns its status as a shell would give it.

        Signals stay blocked afterwards, so that a second Ctrl-C cannot keep the turn from being closed.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        with open(self._go, "w") as orders:
            json.dump(further if further and further["roots"] else None, orders)
        child = self._read_number()
        while not select.select([self._from_keeper], [], [], 0)[0]:
            received = signal.sigwaitinfo(_SIGNALS)
            if self._must_forward(received, child):
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(child, received.si_signo)
        return self._read_number()

    def _must_forward(self, received: signal.struct_siginfo, child: int) -> bool:
        if received.si_signo == signal.SIGCHLD or received.si_pid in (child, self.pid):
            return False
        # A terminal signals the whole process group, except that a hang-up goes to the session leader alone.
        if received.si_code == _SI_KERNEL:
            return received.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
        return True

    def _read_number(self) -> int:
        if not (data := os.read(self._from_keeper, _NUMBER.size)):
            raise CowfsError(
                "unavailable",
                f"process {self.pid}, which watched over {self._command[0]}, was killed",
                "the command may still be running; `cowfs log` shows what it has changed",
            )
        return int(_NUMBER.unpack(data)[0])

    def _keep(self, tell: int) -> None:
        reaper.adopt_orphans()
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGCHLD)  # The death of `run` then wakes `_wait_for`.
        child = reaper.start(self._prepare, self._execute, self._report_failure)
        libc.name_thread(b"cowfs-keeper")
        # Whoever reads the command's output waits for every copy of the pipe to close.
        os.chdir("/")
        os.closerange(0, tell)
        os.closerange(tell + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        with suppress(BrokenPipeError):
            os.write(tell, _NUMBER.pack(child))
        status = self._wait_for(child)
        os.setsid()
        self._hold_the_mount_for_orphans()
        with suppress(BrokenPipeError):
            os.write(tell, _NUMBER.pack(status))
        self._signal_run(signal.SIGCONT)
        # From here on a SIGTERM ends the keeper. Ignoring it first drops one that was meant for the command.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        for _ in reaper.events():
            pass

    def _hold_the_mount_for_orphans(self) -> None:
        """Keeps the mount busy while orphans remain. Files open in their own mount namespace would not."""
        if self._roots:
            with suppress(OSError):
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                os.chdir(os.path.dirname(self._roots["roots"][0]["source"]))

    def _wait_for(self, child: int) -> int:
        """Returns the command's status.

        The shell watches `run`, so `run` is stopped whenever the command is.
        """

        def kill_the_command_if_run_died() -> None:
            if os.getppid() != self._run_pid:
                with suppress(PermissionError):
                    os.kill(child, signal.SIGKILL)  # `run` cannot forward a SIGKILL itself.

        for event in reaper.events(before_sleeping=kill_the_command_if_run_died):
            if event.pid == child and event.has_exited:
                return event.shell_status
            if event.pid == child:
                self._signal_run(signal.SIGSTOP if os.WIFSTOPPED(event.status) else signal.SIGCONT)
        raise AssertionError("the command is a child until it is reaped")

    def _signal_run(self, number: int) -> None:
        if os.getppid() == self._run_pid:
            os.kill(self._run_pid, number)

    def _prepare(self) -> None:
        if self._roots:
            roots.enter(self._roots)
        os.chdir(self._directory)

    def _execute(self) -> None:
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        exec.become(self._command, self._directory, self._variables(), self._mask)

    def _report_failure(self, error: Exception, status: int) -> None:
        if not isinstance(error, CowfsError):
            name = self._directory if status == reaper.SETUP_FAILED else self._command[0]
            hint = ""
            if status == reaper.NOT_FOUND and " " in name:
                hint = f"for a shell command line: `cowfs run -- sh -c {shell_word(name)}`"
            cause = error.strerror if isinstance(error, OSError) else error
            error = CowfsError("unavailable", f"cannot run {name}: {cause}", hint)
        self._report(error)
