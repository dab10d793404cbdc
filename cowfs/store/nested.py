"""Chooses among the histories of a directory and of those above it, while none of them is mounted."""

import contextlib
import os
from typing import NamedTuple

from cowfs.store import pointers


class History(NamedTuple):
    workspace: str
    store: str


def newer_than_the_nearest(directory: str) -> History | None:
    """The history further up that recorded a change last, unless the nearest one did.

    A harness is recorded at the top of its repository, even if a directory in it has a history of its own. An
    undo in the nearest history would then take back older work, and leave what the harness did.
    """
    found = []
    while directory != "/":
        if store := pointers.follow(directory):
            found.append(History(directory, store))
        directory = os.path.dirname(directory)
    if len(found) < 2:
        return None
    newest = max(found, key=_last_change)
    return None if newest is found[0] else newest


def _last_change(history: History) -> int:
    from cowfs.store.directory import Stamps

    with contextlib.suppress(OSError, ValueError), open(f"{history.store}/lock", "rb") as lock:
        return Stamps.from_buffer_copy(lock.read()).last_change
    return 0
