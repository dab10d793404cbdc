"""Remembers which harnesses `cowfs install` has set up, and whether their hooks have been heard from.

Each fact is a small file in the folder `harnesses` beside the stores: `NAME.user`, `NAME.project-HASH` with
the project's path in it, and `NAME.heard` and `NAME.silent`, whose mtimes count. `blank-HASH` has the text
of a settings file that existed with no settings in it.
The hook imports this module at each prompt, so it imports little.
"""

import os

from cowfs.agents.harnesses import HARNESSES
from cowfs.locate import state_home


def _folder() -> str:
    return os.path.join(state_home(), "harnesses")


def _record(name: str, fact: str) -> str:
    return os.path.join(_folder(), f"{name}.{fact}")


def _install_record(name: str, project: str | None) -> str:
    from cowfs.store import pointers

    return _record(name, f"project-{pointers.short_hash(project)}" if project else "user")


def _write(record: str, text: str = "") -> None:
    os.makedirs(state_home(), 0o700, exist_ok=True)
    os.makedirs(_folder(), 0o700, exist_ok=True)
    with open(record, "wb") as file:
        file.write(os.fsencode(text))


def _read(record: str) -> str:
    with open(record, "rb") as file:
        return os.fsdecode(file.read())


def add(name: str, project: str | None) -> None:
    _write(_install_record(name, project), project or "")


def remove(name: str, project: str | None) -> None:
    records = [_install_record(name, project)]
    if not set(places(name)) - {project}:
        records += [_record(name, "heard"), _record(name, "silent")]
    for record in filter(os.path.exists, records):
        os.unlink(record)


def _blank_record(path: str) -> str:
    from cowfs.store import pointers

    return os.path.join(_folder(), f"blank-{pointers.short_hash(os.path.realpath(path))}")


def note_blank(path: str, text: str | None) -> None:
    """Remembers the text, such as "" or "{}", that a file had before cowfs added to it. None forgets it."""
    if text is not None:
        _write(_blank_record(path), text)
    elif os.path.exists(_blank_record(path)):
        os.unlink(_blank_record(path))


def blank_text(path: str) -> str | None:
    return _read(record) if os.path.exists(record := _blank_record(path)) else None


def places(name: str) -> list[str | None]:
    """Where the harness is set up: None for the user's own settings, and each project that still exists."""
    records = os.listdir(_folder()) if os.path.isdir(_folder()) else []
    projects = (_read(f"{_folder()}/{each}") for each in records if each.startswith(f"{name}.project-"))
    return [*([None] if f"{name}.user" in records else []), *sorted(filter(os.path.isdir, projects))]


def names() -> list[str]:
    return [name for name in HARNESSES if places(name)]


def note(name: str, fact: str) -> None:
    """Notes that the harness's hook was "heard" just now, or that it changed files and stayed "silent"."""
    try:
        _write(_record(name, fact))
    except OSError:
        return  # The folder is read-only to a command that has the home directory as a further root.


def heard_record(name: str) -> str:
    """The file to write for a plugin that notes by itself that it was heard."""
    return _record(name, "heard")


def time_of(name: str, fact: str) -> float:
    """When that was last noted, or 0."""
    try:
        return os.stat(_record(name, fact)).st_mtime
    except OSError:
        return 0
