"""What a daemon does between calls to keep the store small and its own memory low."""

import contextlib
import gc as garbage
import os
import time

from cowfs.linux import libc
from cowfs.store.tables import FLUSH_AT
from cowfs.upkeep import chunking, idle
from cowfs.upkeep.gc import apply_retention
from cowfs.workspace.workspace import Workspace

_NAMES_SYNC_NS = 4 * 10**8
_UNCLAIMED_STREAM_SECONDS = 60
_MOST_EDIT_RUNS = 50_000


def tidy(workspace: Workspace) -> None:
    """Ends unmarked steps, chunks held files, flushes the journal and applies retention, each if it is due.

    `idle.seconds_until_due` says when this must next be called.
    """
    store = workspace.store
    is_quiet = idle.is_quiet(store)
    long_ago = time.monotonic() - _UNCLAIMED_STREAM_SECONDS
    if workspace.history_lock.acquire(blocking=False):
        try:
            workspace.unmarked_turns.end_what_is_due()
        finally:
            workspace.history_lock.release()
    with workspace.lock:
        workspace.recorder.gate.preimages.forget_unclaimed_streams(older_than=long_ago)
        if len(workspace.recorder.edit_runs.open) > _MOST_EDIT_RUNS:
            workspace.recorder.edit_runs.seal_all()
    _sync_names(workspace)
    if is_quiet:
        _free_recent_cycles()
        _give_back_memory(workspace)
    is_chunking = chunking.chunk_if_due(workspace)
    if store.tables.unflushed > (0 if is_quiet else FLUSH_AT) and store.has_room_to_flush():
        store.tables.flush_journal()
    may_fit = store.tables.used() <= workspace.settings.max_store_size < store.used()
    if is_chunking and may_fit and not workspace.retention.disk_shortage():
        return  # Chunking the held files may yet bring the store under the quota.
    if (store.chunks.abandoned or workspace.retention.is_due()) and workspace.history_lock.acquire(
        blocking=False
    ):
        try:
            apply_retention(workspace)
        finally:
            workspace.history_lock.release()
        _free_recent_cycles()


def _sync_names(workspace: Workspace) -> None:
    """Makes the workspace's recent renames and ctimes durable.

    On ext4, one fsync commits them for the whole filesystem, so the journal's fsync suffices if the store is
    on the same one.
    """
    store, root, now = workspace.store, workspace.recorder.tree.root.fd, time.time_ns()
    if store.names_synced_at < min(store.stamps.last_change, now - _NAMES_SYNC_NS):
        store.names_synced_at = now
        if os.fstat(root).st_dev != os.stat(store.directory).st_dev:
            with contextlib.suppress(OSError):
                os.fsync(root)


def _free_recent_cycles() -> None:
    """Frees the reference cycles that queries and evictions leave, each of which holds a reader's caches.

    The daemon's collector runs so seldom that they would add up to megabytes. Only the young generations are
    walked, so the cost does not grow with the number of nodes.
    """
    garbage.collect(1)


def _give_back_memory(workspace: Workspace) -> None:
    """Frees the memory of a large query or restore.

    A plan has reference cycles, which the daemon seldom collects, and glibc keeps freed pages until it is
    told to trim the heap.
    """
    since = workspace.large_query_at
    if (
        since
        and time.monotonic() > since + idle.CACHE_SECONDS
        and workspace.history_lock.acquire(blocking=False)
    ):
        workspace.recent.clear()
        workspace.large_query_at = None
        workspace.history_lock.release()
        garbage.collect()
        libc.trim_heap()
