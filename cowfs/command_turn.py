"""`Client.run`: runs a command as one turn, and returns its status and changes.

The work is done by `cowfs run` in a process of its own. That forks, blocks signals and changes directory,
none of which a library may do to its caller.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Literal, NotRequired, TypedDict, Unpack, cast

from cowfs.errors import CowfsError
from cowfs.protocol import api

File = int | IO[bytes] | None
_LABEL_LENGTH = 1000
_SECONDS_TO_EXIT = 2  # between the SIGTERM and the SIGKILL of a command that has timed out


class RunOptions(TypedDict, total=False):
    label: str
    undo_on_failure: bool
    env: Mapping[str, str]
    stdin: File
    stdout: File
    stderr: File
    timeout: float


class Ran(api.Run):
    """What `cowfs run --json` reports, and what the command changed."""

    status: int
    changes: list[api.Change]
    coverage: Literal["full", "partial", "none"]
    undo: NotRequired[api.Report]
    error: NotRequired[dict[str, str]]  # why the command could not be started


def run(
    command: Sequence[str],
    directory: str,
    session: str | None,
    show: Callable[[str], api.Show],
    **options: Unpack[RunOptions],
) -> Ran:
    if isinstance(command, str) or not command:
        raise CowfsError("usage", "a command is a list of words", 'for a shell: ["sh", "-c", LINE]')
    words = [os.fspath(word) for word in command]
    flags = [f"--label={options.get('label', shlex.join(words)[:_LABEL_LENGTH])}"]
    flags += [f"--session={session}"] * bool(session)
    flags += ["--undo-on-failure"] * options.get("undo_on_failure", False)
    if (seconds := options.get("timeout")) is not None:
        if not seconds > 0:
            raise CowfsError("usage", f"the timeout is {seconds}", "give a number of seconds above 0")
        words = ["timeout", f"--kill-after={_SECONDS_TO_EXIT}", str(seconds), *words]
    result = _report_of(["-C", directory, "--json", "run", *flags, "--", *words], options)
    shown = show(result["ref"])
    result["changes"], result["coverage"] = shown["changes"], shown["coverage"]
    return result


def _report_of(arguments: list[str], options: RunOptions) -> Ran:
    """Runs `cowfs` with these arguments. Raises its error if it opened no turn."""
    with tempfile.TemporaryFile() as report:
        descriptor = report.fileno()
        status = subprocess.call(
            [sys.executable, "-P", "-m", "cowfs.cli.report_to_descriptor", str(descriptor), *arguments],
            cwd="/",
            env=options.get("env"),
            stdin=options.get("stdin"),
            stdout=options.get("stdout"),
            stderr=options.get("stderr"),
            pass_fds=[descriptor],
        )
        report.seek(0)
        lines = report.read().splitlines()
    # A command that cannot be started gives two objects: the error, and then the summary of its turn.
    result = {name: value for line in lines if line[:1] == b"{" for name, value in json.loads(line).items()}
    if "ref" in result:
        return cast(Ran, result)
    if "error" in result:
        raise CowfsError(**result["error"])
    cause = os.fsdecode(lines[-1]) if lines else f"status {status}"
    raise CowfsError("unavailable", f"`cowfs run` ended early: {cause}", "`cowfs log` shows what had changed")
