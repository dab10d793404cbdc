"""Decides when held files are split into chunks: slowly once the mount is quiet, or at once on request.

A held file is a deleted inode that was moved into the store whole, which keeps deleting fast. If a restore
moves it back into the workspace before it is chunked, its pre-image is read from later changes or from the
file itself, and is chunked from there.
"""

import resource
import time
from bisect import bisect_left

from cowfs.history.versions import Version
from cowfs.store.chunker import Blocks, Which
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change
from cowfs.store.store import OUT_OF_SPACE
from cowfs.upkeep import idle
from cowfs.workspace.workspace import Workspace

_LONGEST_WAIT_SECONDS = 30  # Chunking waits at most this long for the mount to become quiet.
_BURST_GAP_SECONDS = 0.1  # Files that are deleted closer together than this are part of one `rm -rf`.
_SLICE_SECONDS = 0.8
_REST_PER_WORK = 2.5
# A process that shares our core loses its CPU caches as well as the time, so rest longer then.
_REST_PER_CONTENDED_WORK = 8


def chunk_everything(workspace: Workspace, which: Which | None = None) -> None:
    """Chunks the held files selected by `which`, by default those that are due, while the disk has room.

    A file that stays held can still be read, evicted and purged.
    """
    workspace.store.chunker.revert_writes()
    try:
        which = which or idle.which_to_chunk(workspace)
        workspace.store.chunker.chunk_all(workspace.lock, which)
        while _chunk_some_returned(workspace, which):
            pass
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise


def chunk_if_due(workspace: Workspace) -> bool:
    """Chunks held files for under a second. Returns whether more of them are ready."""
    store = workspace.store
    held = store.held
    if not held.files and not store.chunker.returned:
        return False
    store.chunker.revert_writes()
    # Chunks are compressed, so chunk at once rather than evict turns for space that this would free.
    is_urgent = store.used() > workspace.settings.max_store_size
    is_overdue = time.monotonic() > held.waiting_since + _LONGEST_WAIT_SECONDS
    deadline = time.monotonic() + _SLICE_SECONDS
    while time.monotonic() < deadline:
        # Chunking during a long deletion would compete with it for the GIL and the disk, and slow its undo.
        is_in_a_burst = time.monotonic() < held.last_added + _BURST_GAP_SECONDS
        if not is_urgent and (is_in_a_burst or not (is_overdue or idle.is_quiet(store))):
            return False
        started, preempted = time.thread_time(), _preemptions()
        if not _chunk_a_batch(workspace):
            return False
        if not is_urgent:
            rest = _REST_PER_WORK if _preemptions() == preempted else _REST_PER_CONTENDED_WORK
            time.sleep((time.thread_time() - started) * rest)
    return True


def _preemptions() -> int:
    """Counts how often this thread was preempted.

    Cached reads send no request to cowfs, so only the scheduler shows that another process wants the core.
    """
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def _chunk_a_batch(workspace: Workspace) -> bool:
    store, which = workspace.store, idle.which_to_chunk(workspace)
    # The lock's holder may be an undo, which is fastest while the files are still held.
    if not workspace.history_lock.acquire(blocking=False):
        return False
    try:
        if _chunk_some_returned(workspace, which):
            return True
    finally:
        workspace.history_lock.release()
    return store.chunker.chunk_some(workspace.lock, which)


def _chunk_some_returned(workspace: Workspace, which: Which) -> bool:
    """Chunks a batch of pre-images whose inode a restore moved back. Returns whether it made progress."""
    store, lock = workspace.store, workspace.lock
    chunker = store.chunker
    with lock:
        seqs = chunker.next_returned(which) if chunker.returned else []
    if not seqs:
        return False
    unreadable: list[int] = []
    quiet_since = store.stamps.last_change
    with workspace.reading() as reader:

        def read(change: Change, first: int, most: int) -> Blocks:
            assert change.before is not None
            try:
                content = reader.versions.content(Version(change.before, change))
                numbers = reader.versions.data_blocks(content)
                start = bisect_left(numbers, first)
                return [
                    (each, reader.versions.block(content, each)) for each in numbers[start : start + most]
                ]
            except Unavailable:
                unreadable.append(change.seq)
                raise

        made_progress = chunker.chunk_batch(seqs, read, lock)
    with lock:
        # A write through the mount makes a file unreadable only until its step is next published, so try
        # again later.
        if store.stamps.last_change != quiet_since:
            return made_progress and not unreadable
        for seq in unreadable:
            chunker.give_up(seq)
    return made_progress
