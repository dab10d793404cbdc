"""Replaces this Python process with a command, with the signals and environment that a shell would give."""

import errno
import os
import signal
from collections.abc import Iterable, Mapping
from typing import NoReturn


def become(
    command: list[str],
    directory: str,
    variables: Mapping[str, str],
    mask: Iterable[int] | None = None,
    inherited: Mapping[str, str] | None = None,
) -> NoReturn:
    """Execs `command` with `variables` added, `directory` as PWD, and `mask` as the signal mask.

    `inherited` takes the place of the environment that this process was started with.
    """
    # Python ignores SIGPIPE and SIGXFSZ, and catches SIGINT. Restore the defaults before unblocking signals,
    # because one may be pending.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if inherited is None:
        # Not `os.environ`, to which Python adds LC_CTYPE in the C locale.
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        environment = {name: value for name, _, value in entries if name}
    else:
        environment = {os.fsencode(name): os.fsencode(value) for name, value in inherited.items()}
    environment |= {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    environment[b"PWD"] = os.fsencode(directory)
    program, *arguments = command
    if not program:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        os.execvpe(program, command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        import shutil  # late, since `run --fork` must start quickly

        # As execvp(3) does for a script with no `#!` line.
        os.execve("/bin/sh", ["sh", shutil.which(program) or program, *arguments], environment)
