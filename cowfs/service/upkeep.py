"""Looking after the store: status, check, gc, and the chores that a daemon repeats."""

import contextlib
import dataclasses
import gc as garbage
import os
import time
from collections.abc import Iterator

import cowfs
from cowfs import api
from cowfs.capture.ledger import step_ref
from cowfs.errors import CowfsError
from cowfs.history import mending
from cowfs.history.reader import Reader
from cowfs.linux import libc, processes
from cowfs.service import describe, params
from cowfs.service.workspace import Peer, Workspace
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change
from cowfs.store.reserve import RESERVE_BYTES
from cowfs.store.store import OUT_OF_SPACE
from cowfs.store.tables import FOLD_AT

_UNMARKED_IDLE_SECONDS = 60
_QUIET_SECONDS = 2
_CACHE_SECONDS = 10
_NAMES_SYNC_NS = 4 * 10**8
_MOST_TENURES = 50_000
_WASTE_WORTH_COMPACTING = 16 << 20
_LEAST_WASTE = 256 << 10


def status(workspace: Workspace, peer: Peer, given: params.Params) -> api.Status:
    store, kernel = workspace.store, workspace.kernel
    with workspace.lock:
        open_turns = [
            describe.turn(t.record) for t in workspace.ledger.marked.values() if peer.may_see(t.record)
        ]
    warnings = kernel.warnings()
    if store.full or not store.refill_reserve() or not store.tables.free_disk():
        cause = store.full and f" ({store.full})"
        effect = "go on unrecorded" if workspace.policy.writes_on_when_full else "are refused (ENOSPC)"
        warnings.append(
            f"the disk under the store is full{cause}; changes that cannot be saved {effect}. "
            "Free some disk, or run `cowfs gc` or `cowfs quarantine purge`"
        )
    if workspace.retention.over_quota:
        warnings.append(
            "the store is over its quota with what must be kept: named checkpoints, open turns, the newest "
            "turn and the newest restore. `cowfs checkpoint --delete NAME` releases a checkpoint"
        )
    if store.losses():
        warnings.append("the store has been damaged: `cowfs check` names what is lost")
    underneath = kernel.is_mounted and not peer.is_guest
    return {
        "mounted": kernel.is_mounted,
        "state": "mounted" if kernel.is_mounted else "dead" if workspace.is_dead else "unmounted",
        "workspace": workspace.path,
        "pid": os.getpid() if kernel.is_mounted else None,
        "store": store.directory,
        "socket": kernel.socket,
        "version": cowfs.__version__,
        "accelerated": kernel.is_accelerated,
        "open_turns": open_turns,
        "turns": store.state.turns,
        "store_size": store.size_on_disk(),
        "max_store_size": workspace.settings.max_store_size,
        "settings": {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(workspace.settings).items()
            if not (peer.is_guest and name == "on_restore")
        },
        "bypassers": processes.all_standing_underneath(workspace.path, workspace.tree.root.fd)
        if underneath
        else [],
        "requests": kernel.requests(),
        "warnings": warnings,
    }


def check(workspace: Workspace, peer: Peer, given: params.Params) -> api.Check:
    """Verifies every page, record and chunk. It cuts out what is damaged, so that the rest can be used."""
    store = workspace.store
    verdicts: dict[bytes, str] = {}
    records = 0
    with workspace.history_lock:
        _mend(workspace)
        problems: list[api.Damage] = [
            {"ref": "", "path": "", "reason": loss.what} for loss in store.losses().values()
        ]
        with workspace.reading() as reader:
            problems += [
                {"ref": step_ref(step.id), "path": "", "reason": mending.RECORDS_LOST}
                for step in store.all_steps()
                if mending.RECORDS_LOST in step.gaps
            ]
            for change in store.changes(0, reader.horizon):
                records += 1
                if reason := _verify(reader, change, verdicts):
                    problems.append(
                        {"ref": step_ref(change.step), "path": _path(reader, change), "reason": reason}
                    )
    store.tables.release_pages()
    return {"ok": not problems, "records": records, "chunks": len(verdicts), "problems": problems}


def _mend(workspace: Workspace) -> None:
    """Call with the history lock held."""
    store = workspace.store
    store.tables.repair(thoroughly=True)
    if mending.needs_mending(store) or next(store.damaged_records(), None):
        with workspace.paused(), workspace.reading() as reader:
            mending.mend(store, reader.live, workspace.lock)
        workspace.recent.clear()
        with workspace.lock:
            workspace.flush()


def _verify(reader: Reader, change: Change, verdicts: dict[bytes, str]) -> str:
    reason = change.lost if change.lost == mending.RECORD_LOST else ""
    for extent in (change.saved, change.left):
        for _, name in extent.blocks() if extent else ():
            if name not in verdicts:
                try:
                    reader.store.chunks.read(name)
                    verdicts[name] = ""
                except Unavailable as error:
                    verdicts[name] = str(error)
            reason = reason or verdicts[name]
    return reason


def _path(reader: Reader, change: Change) -> str:
    with contextlib.suppress(CowfsError):
        if place := change.unlinked or reader.chains.place_at(change.oid, change.seq + 1):
            return os.fsdecode(reader.chains.path(place, change.seq))
    return ""


def gc(workspace: Workspace, peer: Peer, given: params.Params) -> api.Collected:
    store = workspace.store
    before = store.size_on_disk()
    with workspace.history_lock:
        workspace.require_open()
        with _room_to_work(workspace):
            _mend(workspace)
            with workspace.lock:
                for key in store.losses():
                    store.note_loss(None, key)
            evicted = workspace.retention.apply()
            workspace.recent.clear()
            _shrink(workspace)
    with workspace.lock:
        workspace.ledger.announce("gc", "")
    return {"evicted_turns": evicted, "size_before": before, "store_size": store.size_on_disk()}


@contextlib.contextmanager
def _room_to_work(workspace: Workspace) -> Iterator[None]:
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
    if not store.has_room(2 * tables.unfolded):
        tables.erase_unused()
    tables.fold()
    _give_back_free_pages(workspace)


def _give_back_free_pages(workspace: Workspace) -> None:
    tables = workspace.store.tables
    if workspace.store.has_room_for_a_copy():
        try:
            return tables.compact()
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
    tables.erase_unused()


def give_back_disk(workspace: Workspace, must_erase: bool = True) -> None:
    """For purge: once this returns, no file of the store holds its bytes. Call with the history lock held."""
    try:
        with _room_to_work(workspace):
            _shrink(workspace)
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise
        raise CowfsError(
            "store_full",
            "the store's disk is too full even to erase from, so it may still hold the purged bytes",
            "free a few megabytes there, then run `cowfs quarantine purge` again",
        ) from None


def make_durable(workspace: Workspace) -> None:
    """Notes the time of the last change, which after a power cut tells ours from later ones, and syncs."""
    store = workspace.store
    with workspace.lock:
        if store.state.open and store.pulse[0] > store.state.heartbeat + 10**9:
            store.state.heartbeat = max(store.pulse[0], time.time_ns())
            store.put_state()
        workspace.flush()
    store.tables.sync()


def _sync_names(workspace: Workspace) -> None:
    """On ext4, a directory's fsync commits every name and ctime. On its own disk, the journal's does."""
    store, root, now = workspace.store, workspace.tree.root.fd, time.time_ns()
    if store.names_synced_at < min(store.pulse[0], now - _NAMES_SYNC_NS):
        store.names_synced_at = now
        if os.fstat(root).st_dev != os.stat(store.directory).st_dev:
            with contextlib.suppress(OSError):
                os.fsync(root)


def _give_back_memory(workspace: Workspace) -> None:
    """A plan has cycles, which the daemon seldom collects, and glibc keeps freed pages unless it is asked."""
    since = workspace.large_query_at
    if since and time.monotonic() > since + _CACHE_SECONDS and workspace.history_lock.acquire(blocking=False):
        workspace.recent.clear()
        workspace.large_query_at = None
        workspace.history_lock.release()
        garbage.collect()
        libc.trim_heap()


def tidy(workspace: Workspace) -> None:
    """Folds the journal and applies retention, when either is due."""
    store = workspace.store
    is_quiet = time.time_ns() - store.pulse[0] > _QUIET_SECONDS * 10**9
    with workspace.lock:
        workspace.ledger.end_unmarked(idle_since=time.monotonic() - _UNMARKED_IDLE_SECONDS)
        workspace.gate.forget_unclaimed_streams(older_than=time.monotonic() - _UNMARKED_IDLE_SECONDS)
        if len(workspace.tenures.open) > _MOST_TENURES:
            workspace.tenures.seal_all()
        if is_quiet:
            workspace.tree.stop_writing()
    _sync_names(workspace)
    if is_quiet:
        _give_back_memory(workspace)
    if store.tables.unfolded > (0 if is_quiet else FOLD_AT) and store.has_room_to_fold():
        store.tables.fold()
    if (store.chunks.abandoned or workspace.retention.is_due()) and workspace.history_lock.acquire(
        blocking=False
    ):
        try:
            apply_retention(workspace)
        finally:
            workspace.history_lock.release()


def apply_retention(workspace: Workspace) -> None:
    store, tables = workspace.store, workspace.store.tables
    failed_save = store.chunks.abandoned
    if failed_save:
        workspace.retention.sweep()
    if workspace.retention.is_due() and workspace.retention.apply():
        workspace.recent.clear()
    quota = workspace.settings.max_store_size
    is_bloated = (
        tables.reusable() > max(tables.used(), _WASTE_WORTH_COMPACTING) or store.size_on_disk() > quota * 1.5
    )
    if (failed_save or is_bloated) and tables.reusable() > max(tables.used() // 4, _LEAST_WASTE):
        tables.fold()
        _give_back_free_pages(workspace)
    elif failed_save:
        tables.erase_unused()
