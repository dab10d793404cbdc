"""Applies a harness's edits to its settings files for `cowfs install` and `uninstall`, and reports them."""

import contextlib
import importlib.util
import json
import os
import shutil
import stat
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from cowfs.agents import installed
from cowfs.agents.harnesses import HARNESSES, Harness
from cowfs.agents.install import start_up
from cowfs.agents.install.edits import MARK, Edit
from cowfs.agents.install.harnesses import edits_for
from cowfs.agents.mcp_server import MISSING_EXTRA
from cowfs.errors import CowfsError

_BOM = "\ufeff"
_MAX_BYTES = 64 << 20
_PLANNED = {"created": "would create", "changed": "would change", "removed": "would remove"}


class FileResult(TypedDict):
    """What installing or uninstalling did to one settings file."""

    path: str
    outcome: Literal["created", "changed", "removed", "unchanged", "left"]
    lines: str  # cowfs's part of the file; never the rest, which may hold credentials
    reason: NotRequired[str]


def harness_named(word: str) -> Harness:
    """Returns the harness that a user typed."""
    for harness in HARNESSES.values():
        if word.strip().lower() in (harness.name, *harness.aliases):
            return harness
    raise CowfsError(
        "usage", f"the harness {word!r} is not one of {', '.join(HARNESSES)}", "name one of those"
    )


def edit_settings(harness: Harness, project: str | None, *, adding: bool, dry_run: bool) -> list[FileResult]:
    """With no project directory, the user's own settings are edited."""
    # A project's settings are shared with other machines, so they cannot hold this one's paths.
    edits = edits_for(harness, ["cowfs"] if project else own_command(), project)
    return [_apply(path, edit, adding, dry_run) for path, edit in edits.items()]


def has_hooks(harness: Harness, project: str | None = None) -> bool:
    files = edit_settings(harness, project, adding=False, dry_run=True)
    return any(file["outcome"] in ("changed", "removed") for file in files)


def edit_start_up(shell: str, *, adding: bool, dry_run: bool) -> FileResult:
    return _apply(start_up.file_of(shell), start_up.StartUpLine(shell, own_command()), adding, dry_run)


def still_to_do(harness: Harness, project: str | None) -> list[str]:
    todo = [f"In {harness.title}, type `{harness.command} help`.", *harness.todo]
    todo += [*harness.project_todo] if project else []
    if not harness.tested_with:
        todo.append(
            f"cowfs follows the documentation of {harness.title}, and was not run with it. "
            "After a first prompt, check it with `cowfs doctor`."
        )
    return todo + _lacking(bool(project))


def own_command() -> list[str]:
    """Returns the command that starts this cowfs.

    It is absolute, because a harness may have another PATH, and -P keeps Python from importing modules from
    the workspace.
    """
    script = os.path.abspath(sys.argv[0])
    return [script] if os.path.basename(script) == "cowfs" else [sys.executable, "-P", "-m", "cowfs"]


def _lacking(for_project: bool) -> list[str]:
    todo = []
    if importlib.util.find_spec("mcp") is None:
        todo.append(f"The model's tools need the extra `mcp`: {MISSING_EXTRA}.")
    if for_project and not shutil.which("cowfs"):
        todo.append("Put `cowfs` on PATH: a project's settings call it by name.")
    return todo


def describe(file: FileResult, action: str, dry_run: bool) -> list[str]:
    outcome, path = file["outcome"], file["path"]
    if outcome == "left":
        advice = "Add this to it" if action == "install" else "Take this out of it"
        return [f"left {path} alone: {file['reason']}", f"{advice} yourself:", "", *file["lines"].split("\n")]
    if dry_run and outcome != "unchanged":
        if action == "uninstall" or (MARK in file["lines"] and file["lines"].count("\n") > 1):
            return [f"{_PLANNED[outcome]} {path}"]
        return [f"{_PLANNED[outcome]} {path}, adding:", *(f"  {line}" for line in file["lines"].splitlines())]
    return [f"{outcome} {path}"]


def _apply(path: Path, edit: Edit, adding: bool, dry_run: bool) -> FileResult:
    result: FileResult = {"path": str(path), "outcome": "unchanged", "lines": edit.add("")}
    try:
        saved = _read(path)
        old = (saved or "").removeprefix(_BOM)
        if not isinstance(edit, start_up.StartUpLine):
            old.encode()  # A shell reads any bytes, but JSON and TOML must be UTF-8.
        new = edit.add(old) if adding else edit.remove(old)
        if new == old:
            return result
        text = (_BOM if saved and saved != old else "") + new if new else _in_place_of_nothing(path)
        if saved is not None:
            _require_replaceable(path)
        if not dry_run:
            if adding and edit.remove(old) == old:
                installed.note_blank(str(path), None if edit.remove(new) else saved)
            _write(path, saved, text)
            if not adding:
                installed.note_blank(str(path), None)
    except (OSError, ValueError, RecursionError) as error:
        return {**result, "outcome": "left", "reason": _reason(error)}
    result["outcome"] = "created" if saved is None else "removed" if text is None else "changed"
    return result


def _in_place_of_nothing(path: Path) -> str | None:
    """The text for a file in which nothing is left once cowfs's part is out, or None to remove the file."""
    if (text := installed.blank_text(str(path))) is not None:
        return text
    # A link into someone's dotfiles stays a link, and its target stays valid.
    return ("{}\n" if path.suffix == ".json" else "\n") if path.is_symlink() else None


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "it is not UTF-8 text"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
    if isinstance(error, tomllib.TOMLDecodeError):
        return f"it is not valid TOML: {error}"
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def _read(path: Path) -> str | None:
    try:
        info = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_BYTES:
        raise ValueError(f"it is not a regular file of at most {_MAX_BYTES >> 20} MiB")
    return path.read_bytes().decode(errors="surrogateescape")


def _require_replaceable(path: Path) -> None:
    info = path.stat()
    if not info.st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        raise ValueError("it is read-only")
    if info.st_nlink > 1:
        raise ValueError("it has another hard link, which replacing it would break")


def _write(path: Path, expected: str | None, text: str | None) -> None:
    """Replaces the file in one step, so that neither a crash nor a running harness meets half of it."""
    if text is None:
        path.unlink()
        if path.parent.name == "cowfs":
            with contextlib.suppress(OSError):
                path.parent.rmdir()
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".cowfs-", dir=target.parent) as staging:
        staged = Path(staging, target.name)
        with staged.open("wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        if expected is not None:
            info = target.stat()
            os.chown(staged, info.st_uid, info.st_gid)
            shutil.copymode(target, staged)
        if _read(path) != expected:
            raise ValueError("another program changed it just now")
        staged.replace(target)
