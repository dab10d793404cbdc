"""Finds out, for `cowfs doctor`, whether each harness's hooks are there, are current and have been heard."""

import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass

from cowfs.agents import installed
from cowfs.agents.dsh import install as dsh
from cowfs.agents.harnesses import HARNESSES, Harness
from cowfs.agents.install import command, start_up
from cowfs.locate import is_within


@dataclass
class Health:
    """The state of one harness, or of the shell's start-up file. `fix` is empty if all is well."""

    name: str
    detail: str
    fix: str = ""


def check(directory: str) -> Iterator[Health]:
    """Covers the user's own settings, and those of the project that holds `directory`."""
    for harness in HARNESSES.values():
        places = installed.places(harness.name)
        for project in places:
            if project is None or is_within(directory, project):
                yield _settings(harness, project) or _heard(harness)
        # An older cowfs kept no record of what it had installed.
        if None not in places and _has_hooks(harness):
            detail = "has hooks from an older cowfs, so the shell does not start it under cowfs"
            yield Health(harness.name, detail, f"cowfs install {harness.name}")
    if installed.names() and (shell := start_up.users_shell()) in start_up.SHELLS:
        result = command.edit_start_up(shell, adding=True, dry_run=True)
        if result["outcome"] == "unchanged":
            yield Health("shell", f"{result['path']} starts the harnesses under cowfs")
        else:
            detail = (
                f"{result['path']} lacks cowfs's line, so a harness is recorded only in a mounted project"
            )
            yield Health("shell", detail, "cowfs install --yes")


def _has_hooks(harness: Harness) -> bool:
    return command.has_hooks(harness) if harness.files else bool(dsh.profiles_with_plugin())


def _settings(harness: Harness, project: str | None) -> Health | None:
    fix = f"cowfs install {harness.name}" + (f" --project -C {shlex.quote(project)}" if project else "")
    if not harness.files and (fault := dsh.fault()):
        return Health(harness.name, fault, fix)
    for file in command.edit_settings(harness, project, adding=True, dry_run=True):
        if file["outcome"] == "left":
            return Health(harness.name, f"{file['path']} lacks what cowfs needs, and {file['reason']}", fix)
        if file["outcome"] != "unchanged":
            state = "is out of date, or lacks cowfs's part" if os.path.exists(file["path"]) else "is missing"
            return Health(harness.name, f"{file['path']} {state}", fix)
    return None


def _heard(harness: Harness) -> Health:
    heard, silent = (installed.time_of(harness.name, fact) for fact in ("heard", "silent"))
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(heard, silent)))
    fix = f"give {harness.program} a prompt; if this stays, see that its hooks are switched on and trusted"
    if silent > heard:
        return Health(harness.name, f"changed files at {when} without calling its hooks", fix)
    if not heard:
        return Health(harness.name, "has current hooks, but they have never been heard from", fix)
    return Health(harness.name, f"has current hooks, last heard from at {when}")
