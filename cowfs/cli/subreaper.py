"""The process between `run` and its command.

The daemon gives a write to the session whose process is among the writer's ancestors. An orphan would be
adopted by init and lose that link, so the keeper is a subreaper, and stays until its last descendant is gone.
"""

import ctypes
import json
import os
import select
import signal
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from cowfs.cli import roots
from cowfs.cli.output.phrases import shell_word
from cowfs.errors import CowfsError
from cowfs.linux import exec
from cowfs.protocol import api

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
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
        self._variables = variables  # asked for once the command's process stands in the mount
        self._run_pid = os.getpid()
        self._roots: api.Roots | None = None
        wait_for_go, self._go = os.pipe()
        self._news, tell = os.pipe()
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
        while not select.select([self._news], [], [], 0)[0]:
            received = signal.sigwaitinfo(_SIGNALS)
            if self._is_news_to_the_command(received, child):
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(child, received.si_signo)
        code = os.waitstatus_to_exitcode(self._read_number())
        return code if code >= 0 else 128 - code

    def _is_news_to_the_command(self, received: signal.struct_siginfo, child: int) -> bool:
        if received.si_signo == signal.SIGCHLD or received.si_pid in (child, self.pid):
            return False
        # A terminal signals the whole process group, except that a hang-up goes to the session leader alone.
        if received.si_code == _SI_KERNEL:
            return received.si_signo in (signal.SIGHUP, signal.SIGCONT) and os.getsid(0) == os.getpid()
        return True

    def _read_number(self) -> int:
        if not (data := os.read(self._news, _NUMBER.size)):
            raise CowfsError(
                "unavailable",
                f"process {self.pid}, which watched over {self._command[0]}, was killed",
                "the command may still be running; `cowfs log` shows what it has changed",
            )
        return int(_NUMBER.unpack(data)[0])

    def _keep(self, tell: int) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCHLD))
        child = os.fork()
        if child == 0:
            self._become_the_command()
        prctl(_PR_SET_NAME, b"cowfs-keeper")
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
        with suppress(ChildProcessError):
            while True:
                os.wait()

    def _hold_the_mount_for_orphans(self) -> None:
        """What they use in their own namespace does not keep the mount busy in this one."""
        if self._roots:
            with suppress(OSError):
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                os.chdir(os.path.dirname(self._roots["roots"][0]["source"]))

    def _wait_for(self, child: int) -> int:
        """Reaps until the command ends. A shell watches `run`, which must stop when the command does."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid == 0:
                if os.getppid() != self._run_pid:
                    with suppress(PermissionError):
                        os.kill(child, signal.SIGKILL)  # The one signal that `run` cannot pass on itself.
                signal.sigwait({signal.SIGCHLD})
            elif pid != child:
                continue
            elif os.WIFSTOPPED(status):
                self._signal_run(signal.SIGSTOP)
            elif os.WIFCONTINUED(status):
                self._signal_run(signal.SIGCONT)
            else:
                return status

    def _signal_run(self, number: int) -> None:
        if os.getppid() == self._run_pid:
            os.kill(self._run_pid, number)

    def _become_the_command(self) -> NoReturn:
        status = 125
        try:
            if self._roots:
                roots.enter(self._roots)
            os.chdir(self._directory)
            status = 126
            self._execute()
        except CowfsError as error:
            self._report(error)
        except OSError as error:
            name = self._directory if status == 125 else self._command[0]
            hint = ""
            if status == 126 and isinstance(error, FileNotFoundError):
                status = 127
                hint = f"for a shell command line: `cowfs run -- sh -c {shell_word(name)}`" * (" " in name)
            self._report(CowfsError("unavailable", f"cannot run {name}: {error.strerror}", hint))
        finally:
            os._exit(status)

    def _execute(self) -> None:
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        exec.become(self._command, self._directory, self._variables(), self._mask)
