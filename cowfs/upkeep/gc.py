"""Frees disk space: the `gc` method, automatic retention, and clearing erased bytes from the store."""

import contextlib
from collections.abc import Iterator

from cowfs.errors import CowfsError
from cowfs.linux import libc
from cowfs.protocol import api, params
from cowfs.store.reserve import RESERVE_BYTES
from cowfs.store.store import OUT_OF_SPACE
from cowfs.upkeep import chunking
from cowfs.upkeep.check import repair_store
from cowfs.workspace.workspace import Peer, Workspace

_WASTE_WORTH_COMPACTING = 16 << 20
_LEAST_WASTE = 256 << 10


def gc(workspace: Workspace, peer: Peer, given: params.Params) -> api.Collected:
    store = workspace.store
    before = store.size_on_disk()
    with workspace.history_lock:
        workspace.require_open()
        with _room_to_work(workspace):
            repair_store(workspace)
            with workspace.lock:
                for key in store.losses():
                    store.note_loss(None, key)
            chunking.chunk_everything(workspace, "large")
            evicted = workspace.retention.apply(is_asked_for=True)
            workspace.recent.clear()
            _shrink(workspace)
    with workspace.lock:
        workspace.open_turns.announce("gc", "")
    return {
        "evicted_turns": evicted.turns,
        "expired_versions": evicted.versions,
        "size_before": before,
        "store_size": store.size_on_disk(),
    }


@contextlib.contextmanager
def _room_to_work(workspace: Workspace) -> Iterator[None]:
    """Releases the store's reserved space on a full disk, since freeing space needs some, and refills it."""
    store = workspace.store
    if store.tables.free_disk() < RESERVE_BYTES:
        store.spend_reserve()
    try:
        yield
    finally:
        if store.refill_reserve(even_in_part=True) and store.has_room(0):
            store.full = ""


def _shrink(workspace: Workspace) -> None:
    """Leaves in the store's files only what some record needs."""
    store, tables = workspace.store, workspace.store.tables
    tables.discard_damaged_file()
    workspace.retention.sweep()
    if not store.has_room(2 * tables.unflushed):
        tables.erase_unused()
    tables.flush_journal()
    _give_back_free_pages(workspace)


def _give_back_free_pages(workspace: Workspace) -> None:
    """Compacts the LMDB file if there is room for a copy. Otherwise erases its unused pages in place."""
    tables = workspace.store.tables
    if workspace.store.has_room_for_a_copy():
        try:
            tables.compact()
            return libc.trim_heap()  # Compacting copied the records through the heap, so release that memory.
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
    tables.erase_unused()


def give_back_disk(workspace: Workspace) -> None:
    """Once this returns, no file of the store holds what was erased. Call with the history lock held."""
    try:
        with _room_to_work(workspace):
            _shrink(workspace)
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise
        raise CowfsError(
            "store_full",
            "the store's disk is too full even to erase from, so it may still hold the erased bytes",
            "free a few megabytes there, then run `cowfs gc`",
        ) from None


def apply_retention(workspace: Workspace) -> None:
    """Evicts if that is due, and compacts the LMDB file if much of it is unused."""
    store, tables, retention = workspace.store, workspace.store.tables, workspace.retention
    failed_save = store.chunks.abandoned
    if failed_save:
        retention.sweep()
    if retention.is_due(at_once=True):
        with _room_to_work(workspace) if retention.disk_shortage() else contextlib.nullcontext():
            retention.apply()
            workspace.recent.clear()
            if retention.is_making_room() and tables.reusable() > _LEAST_WASTE:
                tables.erase_unused()  # Compacting would need room for a copy.
    quota = workspace.settings.max_store_size
    is_bloated = (
        tables.reusable() > max(tables.used(), _WASTE_WORTH_COMPACTING) or store.size_on_disk() > quota * 1.5
    )
    if (failed_save or is_bloated) and tables.reusable() > max(tables.used() // 4, _LEAST_WASTE):
        tables.flush_journal()
        _give_back_free_pages(workspace)
    elif failed_save:
        tables.erase_unused()
