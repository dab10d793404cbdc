"""Looking after the store: status, check, gc, and the chores that a daemon repeats."""

import contextlib
import dataclasses
import os
import time

import cowfs
from cowfs import api
from cowfs.capture.ledger import step_ref
from cowfs.errors import CowfsError
from cowfs.history.reader import Reader
from cowfs.linux import processes
from cowfs.service import describe, params
from cowfs.service.workspace import Peer, Workspace
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change
from cowfs.store.store import OUT_OF_SPACE
from cowfs.store.tables import FOLD_AT

_UNMARKED_IDLE_SECONDS = 60
_QUIET_SECONDS = 2
_MOST_TENURES = 50_000
_WASTE_WORTH_COMPACTING = 16 << 20


def status(workspace: Workspace, peer: Peer, given: params.Params) -> api.Status:
    store, kernel = workspace.store, workspace.kernel
    with workspace.lock:
        open_turns = [
            describe.turn(t.record) for t in workspace.ledger.marked.values() if peer.may_see(t.record)
        ]
    warnings = kernel.warnings()
    if store.full or not store.refill_reserve():
        effect = "go on unrecorded" if workspace.policy.writes_on_when_full else "are refused (ENOSPC)"
        warnings.append(
            f"the disk under the store is full{store.full and ': ' + store.full}; changes that cannot be saved "
            f"{effect}. Free some disk, or run `cowfs gc` or `cowfs quarantine purge`"
        )
    if workspace.retention.over_quota:
        warnings.append(
            "the store is over its quota with what must be kept: named checkpoints, open turns, the newest turn "
            "and the newest restore. `cowfs checkpoint --delete NAME` releases a checkpoint"
        )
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
    store = workspace.store
    problems: list[api.Damage] = []
    verdicts: dict[bytes, str] = {}
    records = 0
    with workspace.reading() as reader:
        try:
            for seq, value in store.encoded_changes(0, reader.horizon):
                records += 1
                try:
                    change = store.decode_change(value)
                except CowfsError as error:
                    problems.append({"ref": _holder(reader, seq), "path": "", "reason": error.message})
                    continue
                if reason := _verify(reader, change, verdicts):
                    problems.append(
                        {"ref": step_ref(change.step), "path": _path(reader, change), "reason": reason}
                    )
            for key in store.damaged_records():
                problems.append(
                    {"ref": "", "path": "", "reason": f"the record {key.hex()} fails its checksum"}
                )
        except CowfsError as error:
            problems.append({"ref": "", "path": "", "reason": error.message})
    store.tables.release_pages()
    return {"ok": not problems, "records": records, "chunks": len(verdicts), "problems": problems}


def _verify(reader: Reader, change: Change, verdicts: dict[bytes, str]) -> str:
    reason = ""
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


def _holder(reader: Reader, seq: int) -> str:
    store = reader.store
    turns = (turn for turns in (store.turns(), store.restores()) for turn in turns if turn.point < seq)
    with contextlib.suppress(CowfsError):
        return next(
            (step_ref(s.id) for turn in turns for s in store.steps(turn.id) if s.first <= seq <= s.last), ""
        )
    return ""


def gc(workspace: Workspace, peer: Peer, given: params.Params) -> api.Collected:
    before = workspace.store.size_on_disk()
    with workspace.history_lock:
        _make_room(workspace)
        evicted = workspace.retention.apply()
        workspace.recent.clear()
        give_back_disk(workspace, must_erase=False)
    with workspace.lock:
        workspace.ledger.announce("gc", "")
    return {"evicted_turns": evicted, "size_before": before, "store_size": workspace.store.size_on_disk()}


def _make_room(workspace: Workspace) -> None:
    if not workspace.store.has_room(workspace.store.tables.unfolded):
        workspace.store.spend_reserve()


def give_back_disk(workspace: Workspace, must_erase: bool) -> None:
    """Leaves in the store's files only what some record needs. Call with the history lock held."""
    store = workspace.store
    _make_room(workspace)
    try:
        workspace.retention.sweep()
        store.tables.fold()
        if not store.has_room_for_a_copy():
            store.spend_reserve()
        store.tables.compact()
    except OSError as error:
        if error.errno not in OUT_OF_SPACE:
            raise
        if must_erase:
            raise CowfsError(
                "store_full",
                "the entries are gone, but there is no room to rewrite the store, so its file may still hold their bytes",
                "free some disk, then run `cowfs gc` to erase them",
            ) from None
    finally:
        store.refill_reserve()


def make_durable(workspace: Workspace) -> None:
    """Notes the time of the last change, which after a power cut tells ours from later ones, and syncs."""
    store = workspace.store
    with workspace.lock:
        if store.state.open and store.pulse[0] > store.state.heartbeat + 10**9:
            store.state.heartbeat = max(store.pulse[0], time.time_ns())
            store.put_state()
        workspace.flush()
    store.tables.sync()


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
    if (store.tables.unfolded > FOLD_AT or (is_quiet and store.tables.unfolded)) and store.has_room(
        store.tables.unfolded
    ):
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
    if (failed_save or is_bloated) and tables.reusable() > tables.used() // 4 and store.has_room_for_a_copy():
        tables.fold()
        tables.compact()
