"""Tells the daemon how long it can sleep before its background jobs have work to do."""

import time

from cowfs.store.chunker import Which
from cowfs.store.store import Store
from cowfs.workspace.workspace import Workspace

CACHE_SECONDS = 10
_QUIET_SECONDS = 2
_RETRY_SECONDS = 30


def is_quiet(store: Store) -> bool:
    return time.time_ns() - store.stamps.last_change > _QUIET_SECONDS * 10**9


def which_to_chunk(workspace: Workspace) -> Which:
    """Large held files are chunked only over the quota, when compressing them may avoid an eviction."""
    return "large" if workspace.store.used() > workspace.settings.max_store_size else "small"


def seconds_until_due(workspace: Workspace) -> float:
    """Returns how long it is until a background job is due, unless a change or a call comes first.

    Call with the lock held, on a quiet store whose jobs have just run.
    """
    store, now = workspace.store, time.monotonic()
    waits = [workspace.unmarked_turns.seconds_until_due()]
    if since := workspace.large_query_at:
        waits.append(since + CACHE_SECONDS - now)
    if store.tables.unflushed or store.chunks.abandoned:
        waits.append(0 if store.has_room_to_flush() and store.tables.unflushed else _RETRY_SECONDS)
    if (store.held.files or store.chunker.returned) and store.chunker.has_work(which_to_chunk(workspace)):
        waits.append(0)
    elif store.held.has_small_files() or store.held.written_to() or store.chunker.returned:
        waits.append(_RETRY_SECONDS)  # Wait for room on the disk, or for a writer to close a deleted file.
    return min([*waits, workspace.retention.seconds_until_due()])
