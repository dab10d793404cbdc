"""Lists the enabled workspaces from the records that `daemon/enabled.py` writes. The hook needs them too."""

import contextlib
import os
from pathlib import Path

from cowfs.settings import state_home


def folder() -> Path:
    return Path(state_home(), "enabled")


def workspaces() -> list[str]:
    found = []
    for record in folder().glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.fsdecode(record.read_bytes().partition(b"\0")[0]))
    return sorted(filter(os.path.isabs, found))
