"""Notices a daemon that is older than this cowfs, as one is after an upgrade."""

import re
from typing import Any

import cowfs
from cowfs.errors import CowfsError
from cowfs.protocol.connection import Connection


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def older_daemon(connection: Connection) -> CowfsError | None:
    """What to say of it, if it is."""
    try:
        version = connection.call("version", {})["version"]
    except CowfsError as error:
        if error.code != "unknown_method":
            raise
        message = (
            f"the daemon of {connection.workspace} is older than this cowfs, and cannot hand its mount over"
        )
        return CowfsError("older_daemon", message, "`cowfs unmount` and then `cowfs mount` replace it")
    if _numbers(version) >= _numbers(cowfs.__version__):
        return None
    message = f"the daemon of {connection.workspace} is version {version}, older than this cowfs"
    return CowfsError(
        "older_daemon", message, "`cowfs restart` replaces it, and disturbs nothing that is open"
    )


def fill_in(method: str, result: dict[str, Any]) -> None:
    """Gives an older daemon's answer the fields that it lacks, so that `log` and `undo` work with it."""
    if method == "log":
        result.setdefault("unmounted", [])
    elif method == "diff" and "outcome" not in result:
        is_whole = not any("omitted" in file for file in result["files"])
        result.update(outcome="done" if is_whole else "partial", gaps=[])
    elif method in ("undo", "restore", "redo", "quarantine.restore") and "left" not in result:
        result.update(left=[], passed_over=[], mounted=True)
        for target in result["targets"]:
            target["marked"] = True
