"""The workspaces that `cowfs enable` keeps mounted, each with the flags that `enable` was given.

A record is the workspace's path, a NUL and the flags as JSON, so that a shell can read the path unaided.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping

from cowfs.errors import CowfsError
from cowfs.linux.mounts import overlap
from cowfs.settings import state_home
from cowfs.store import enabled_records
from cowfs.store.enabled_records import workspaces as workspaces


def name_of(workspace: str) -> str:
    """A unique name for the workspace that is valid both as a file name and in a systemd unit's name."""
    readable = re.sub(r"\W", "_", os.path.basename(workspace), flags=re.ASCII)[:40]
    return f"{readable}-{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:12]}"


def _records_overlap(workspace: str) -> bool:
    """The flags may name commands to run, so an agent must not be able to write them."""
    return overlap(os.path.realpath(enabled_records.folder()), workspace)


def flags_of(workspace: str) -> dict[str, object] | None:
    """None unless the workspace is enabled."""
    record = enabled_records.folder() / name_of(workspace)
    if not os.path.exists(record) or record.stat().st_uid != os.geteuid() or _records_overlap(workspace):
        return None
    try:
        return dict(json.loads(record.read_bytes().partition(b"\0")[2]))
    except (ValueError, TypeError):
        raise CowfsError(
            "bad_setting",
            f"{record}, which holds the settings that {workspace} was enabled with, is damaged",
            "`cowfs disable` removes it; then `cowfs enable` the workspace again",
        ) from None


def with_flags(workspace: str, flags: Mapping[str, object]) -> dict[str, object]:
    """The flags that the workspace was enabled with, overridden by `flags`."""
    return {**(flags_of(workspace) or {}), **flags}


def add(workspace: str, flags: Mapping[str, object]) -> None:
    if _records_overlap(workspace):
        raise CowfsError(
            "bad_setting",
            f"{state_home()} is inside {workspace}, where an agent could rewrite what cowfs keeps there",
            "name the project with `cowfs enable DIR`, or set COWFS_HOME to a directory outside it",
        )
    os.makedirs(state_home(), 0o700, exist_ok=True)
    enabled_records.folder().mkdir(0o700, exist_ok=True)
    scratch = enabled_records.folder() / f".{os.getpid()}"
    with open(scratch, "wb") as file:
        file.write(os.fsencode(workspace) + b"\0" + json.dumps(flags).encode())
        file.flush()
        os.fsync(file.fileno())
    scratch.rename(enabled_records.folder() / name_of(workspace))


def remove(workspace: str) -> None:
    (enabled_records.folder() / name_of(workspace)).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        enabled_records.folder().rmdir()  # The shell hook skips its search when this directory is absent.
