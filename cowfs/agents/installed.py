"""Remembers which harnesses `cowfs install` has set up, and whether their hooks have been heard from.

Each fact is a small file in the folder `harnesses` beside the stores: `NAME.user`, `NAME.project-HASH` with
the project's path in it, and `NAME.heard` and `NAME.silent`, whose mtimes count.
"""

import contextlib
import os
from pathlib import Path

from cowfs.agents.harnesses import HARNESSES
from cowfs.settings import state_home
from cowfs.store import pointers


def _record(name: str, fact: str) -> Path:
    return Path(state_home(), "harnesses", f"{name}.{fact}")


def _install_record(name: str, project: str | None) -> Path:
    return _record(name, f"project-{pointers.short_hash(project)}" if project else "user")


def _write(record: Path, text: str = "") -> None:
    os.makedirs(state_home(), 0o700, exist_ok=True)
    record.parent.mkdir(0o700, exist_ok=True)
    record.write_bytes(os.fsencode(text))


def add(name: str, project: str | None) -> None:
    _write(_install_record(name, project), project or "")


def remove(name: str, project: str | None) -> None:
    _install_record(name, project).unlink(missing_ok=True)
    if not places(name):
        for fact in ("heard", "silent"):
            _record(name, fact).unlink(missing_ok=True)


def places(name: str) -> list[str | None]:
    """Where the harness is set up: None for the user's own settings, and each project that still exists."""
    own = _install_record(name, None)
    projects = (os.fsdecode(record.read_bytes()) for record in own.parent.glob(f"{name}.project-*"))
    return [*([None] if own.exists() else []), *sorted(filter(os.path.isdir, projects))]


def names() -> list[str]:
    return [name for name in HARNESSES if places(name)]


def note(name: str, fact: str) -> None:
    """Notes that the harness's hook was "heard" just now, or that it changed files and stayed "silent"."""
    # The folder is read-only to a command that has the home directory as a further root.
    with contextlib.suppress(OSError):
        _write(_record(name, fact))


def time_of(name: str, fact: str) -> float:
    """When that was last noted, or 0."""
    try:
        return _record(name, fact).stat().st_mtime
    except OSError:
        return 0
