"""Passes the signals that this process receives on to a command that it runs."""

import os
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from typing import Self

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, *_FROM_THE_TERMINAL)


class SignalForwarder(ExitStack):
    """Enter this before starting the command. Otherwise a signal that is sent as soon as the command shows
    signs of life could end this process instead. Signals are kept until `forward_to` names the command.
    """

    def __enter__(self) -> Self:
        self._process: subprocess.Popen[bytes] | None = None
        self._kept: list[int] = []
        if threading.current_thread() is threading.main_thread():
            # An ignored signal stays so, as after `nohup`: exec would reset a handler to the default.
            for number in (each for each in _FORWARDED if signal.getsignal(each) != signal.SIG_IGN):
                self.callback(signal.signal, number, signal.signal(number, self._receive))
        return self

    def forward_to(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        for number in self._kept:
            process.send_signal(number)

    def _receive(self, number: int, _frame: object) -> None:
        if self._process is None:
            self._kept.append(number)
        elif not _sent_to_the_whole_group(number):
            self._process.send_signal(number)


def _sent_to_the_whole_group(number: int) -> bool:
    """A terminal sends Ctrl-C to its whole foreground group, so the command already has it."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return number in _FROM_THE_TERMINAL and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
