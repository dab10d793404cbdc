"""Gets the shell at which `cowfs enable` was typed into the new mount.

No process can change another's current directory. A shell that has loaded `cowfs shell-init` moves by itself
at its next prompt; for any other, cowfs starts a new shell inside the mount.
"""

import os
import signal
import subprocess

from cowfs.cli.invocation import Invocation
from cowfs.linux import pids
from cowfs.locate import is_within
from cowfs.protocol import api

_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"fish", b"ksh", b"zsh")


def directory_underneath(call: Invocation, status: api.Status) -> str | None:
    """The current directory of the calling shell, if a person types at it and it bypasses the mount."""
    # Only a shell with job control gives a command a process group of its own, and the terminal with it.
    if call.json or not (os.isatty(0) and call.out.is_terminal) or os.getpgrp() != os.getpid():
        return None
    program, *arguments = pids.command_line(os.getppid())
    runs_a_script = any(word == b"-c" or word.endswith(b".sh") for word in arguments)
    if os.path.basename(program).lstrip(b"-") not in _SHELLS or runs_a_script:
        return None
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return None
    except OSError:
        return None
    found = (each["cwd"] for each in status["bypassers"] if each["pid"] == os.getppid())
    return next((path for path in found if is_within(path, status["workspace"])), None)


def move(call: Invocation, directory: str) -> None:
    """Returns at once if the shell moves by itself, and otherwise when the new shell exits."""
    if os.environ.get("_COWFS_SHELL") == str(os.getppid()):
        return
    call.out.line("This is now a new shell, inside the mount, so that what you type next is recorded.")
    call.out.flush()
    shell = os.readlink(f"/proc/{os.getppid()}/exe").removesuffix(" (deleted)")
    os.chdir("/")
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, a handler is not inherited.
    subprocess.run([shell], cwd=directory, env={**os.environ, "PWD": directory})
    call.warn('this shell is underneath the mount, where writes are NOT recorded; `cd "$PWD"` moves it in')
