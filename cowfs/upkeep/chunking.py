"""When held pre-images are folded into chunks: gently once the mount is quiet, and at once when asked."""

import resource
import time

from cowfs.store.chunker import Which
from cowfs.store.store import OUT_OF_SPACE
from cowfs.upkeep import idle, restored_inodes
from cowfs.workspace.workspace import Workspace

_LONGEST_WAIT_SECONDS = 30  # for a quiet moment
_BURST_GAP_SECONDS = 0.1  # Files that are deleted closer together than this are part of one `rm -rf`.
_SLICE_SECONDS = 0.8
_REST_PER_WORK = 2.5
_REST_PER_CONTENDED_WORK = 8  # A reader that shares our core loses its caches to us, as well as the time.


def chunk_everything(workspace: Workspace, which: Which | None = None) -> None:
    """Folds at once those files, by default the ones that are due, as far as the disk has room.

    What stays held can still be read, evicted and purged.
    """
    workspace.store.chunker.revert_writes()
    try:
        restored_inodes.chunk_everything(
            workspace.reading, workspace.store, workspace.lock, which or idle.which_to_chunk(workspace)
        )
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise


def chunk_if_due(workspace: Workspace) -> bool:
    """Works for a moment. Returns whether it stopped with more that it could do."""
    store = workspace.store
    held = store.held
    if not held.files and not store.chunker.returned:
        return False
    store.chunker.revert_writes()
    # Chunks are smaller than files, so turns must not be evicted for what is merely unfolded.
    is_urgent = store.used() > workspace.settings.max_store_size
    is_overdue = time.monotonic() > held.waiting_since + _LONGEST_WAIT_SECONDS
    deadline = time.monotonic() + _SLICE_SECONDS
    while time.monotonic() < deadline:
        # Folding beside a long deletion would share the GIL and the disk with it, and slow its undo too.
        is_in_a_burst = time.monotonic() < held.last_added + _BURST_GAP_SECONDS
        if not is_urgent and (is_in_a_burst or not (is_overdue or idle.is_quiet(store))):
            return False
        started, preempted = time.thread_time(), _preemptions()
        if not _fold_a_batch(workspace):
            return False
        if not is_urgent:
            rest = _REST_PER_WORK if _preemptions() == preempted else _REST_PER_CONTENDED_WORK
            time.sleep((time.thread_time() - started) * rest)
    return True


def _preemptions() -> int:
    """Warm reads send no request, so only the scheduler can tell that somebody wants the core."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def _fold_a_batch(workspace: Workspace) -> bool:
    store, which = workspace.store, idle.which_to_chunk(workspace)
    # Whoever has the history may be an undo, which is quickest while the files are still held.
    if not workspace.history_lock.acquire(blocking=False):
        return False
    try:
        if restored_inodes.chunk_some_returned(workspace.reading, store, workspace.lock, which):
            return True
    finally:
        workspace.history_lock.release()
    return store.chunker.chunk_some(workspace.lock, which)
