"""Runs the commands of the `on_restore` setting after each restore, with its report as their input."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

from cowfs.linux import served_user
from cowfs.protocol import api

PATIENCE_SECONDS = 30
# The daemon removes the workspace from its own PATH, and saves the original in this variable.
USERS_PATH = "PATH_BEFORE_COWFS"


def run(commands: Sequence[str], workspace: str, report: api.Report) -> list[api.Problem]:
    """Runs the commands in order, and returns a note for each one that failed."""
    if not commands:
        return []
    text = json.dumps(report).encode() + b"\n"
    failures = ((command, _run_one(command, workspace, text)) for command in commands)
    return [
        {"path": "", "reason": f"on_restore command `{command}` {why}"} for command, why in failures if why
    ]


def _run_one(command: str, workspace: str, report: bytes) -> str:
    # The shell changes directory, instead of Popen's `cwd`. Until the child execs, the daemon's GIL stays
    # held, so the mount could not answer the chdir.
    script = ["/bin/sh", "-c", 'cd "$0" && exec /bin/sh -c "$1"', workspace, command]
    variables = dict(os.environ)
    if USERS_PATH in variables:
        variables["PATH"] = variables.pop(USERS_PATH)
    options: dict[str, Any] = {"env": variables}
    if user := served_user.user():
        options = user.popen_options({"PATH": str(served_user.preferences().get("path") or os.defpath)})
    try:
        process = subprocess.Popen(
            script, stdin=subprocess.PIPE, stdout=2, start_new_session=True, umask=0o022, **options
        )
    except OSError as error:
        return f"could not start: {error.strerror}"
    try:
        process.communicate(report, PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        return f"took over {PATIENCE_SECONDS} s, and was stopped"
    return f"failed with status {process.returncode}" if process.returncode else ""
