"""Tells a person that cowfs is not recording the agent's changes.

In an enabled workspace every prompt is refused. Elsewhere there is a warning, once per conversation.
"""

import contextlib
import os
import shlex
import time
from pathlib import Path
from typing import Literal

from cowfs.agents.harnesses import Harness
from cowfs.locate import is_within
from cowfs.settings import state_home
from cowfs.store import enabled_records, pointers

Cause = Literal["unmounted", "dead", "underneath"]
_REMEMBERED_SECONDS = 7 * 86400


def reason_to_stop(directory: str, cause: Cause, harness: Harness) -> str | None:
    """Why a prompt is refused and what mends that, or None if `directory` is in no enabled workspace."""
    real = os.path.realpath(directory) if cause == "unmounted" else directory
    workspace = next((each for each in enabled_records.workspaces() if is_within(real, each)), None)
    if workspace is None:
        return None
    mount = f"cowfs mount {shlex.quote(workspace)} && "
    trouble, first = {
        "unmounted": ("is not mounted", mount),
        "dead": ("has a mount whose daemon is gone", mount),
        "underneath": (
            "was mounted after this agent started in it",
            harness.service_stop and f"{harness.service_stop}; ",
        ),
    }[cause]
    again = "cowfs run -- COMMAND" if not harness.name else harness.program
    return (
        f"cowfs stopped this prompt: {workspace} is enabled but {trouble}, so the agent's changes could not "
        f'be undone. Quit, and run `{first}cd "$PWD" && {again}`; for an agent in an editor, open the editor '
        f"again instead. To work unrecorded, run `cowfs disable {shlex.quote(workspace)}`."
    )


def not_mounted(directory: str, session: str, program: str) -> str | None:
    real = Path(os.path.realpath(directory))
    workspace = next((str(path) for path in (real, *real.parents) if pointers.follow(str(path))), None)
    if workspace is None or not _is_first_warning(session, f"not mounted {workspace}"):
        return None
    return (
        f"cowfs: {workspace} is not mounted, so this agent's changes are not recorded and cannot be undone. "
        f"Quit, and start it with `cowfs run -- {program}`; `cowfs enable {shlex.quote(workspace)}` "
        "keeps it mounted."
    )


def underneath(workspace: str, session: str, program: str) -> str | None:
    if not _is_first_warning(session, f"underneath {workspace}"):
        return None
    return (
        f"cowfs: this agent started in {workspace} before it was mounted, so its changes may bypass cowfs "
        f"and cannot then be undone. Quit, and start it with `cowfs run -- {program}`."
    )


def forget(session: str) -> None:
    """Forgets which warnings a conversation has had, so that it gets them again if it is resumed."""
    for note in _notes().glob(f"{pointers.short_hash(session)}-*"):
        note.unlink(missing_ok=True)


def _notes() -> Path:
    return Path(state_home(), "warned")


def _is_first_warning(session: str, warning: str) -> bool:
    """Records a warning, and returns whether it is this session's first.

    If no record can be kept, it returns True every time.
    """
    with contextlib.suppress(OSError):
        _notes().mkdir(0o700, exist_ok=True)
        try:
            (_notes() / f"{pointers.short_hash(session)}-{pointers.short_hash(warning)}").touch(
                exist_ok=False
            )
        except FileExistsError:
            return False
        for note in _notes().iterdir():
            if note.stat().st_mtime < time.time() - _REMEMBERED_SECONDS:
                note.unlink()
    return True
