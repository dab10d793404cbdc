"""The `check` method: verifies the store, and removes damaged records."""

import contextlib
import os

from cowfs.capture.turns.open_turns import step_ref
from cowfs.errors import CowfsError
from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.protocol import api, params
from cowfs.store import cancellation
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import Change
from cowfs.upkeep import chunking, repair
from cowfs.workspace.workspace import Peer, Workspace


def check(workspace: Workspace, peer: Peer, given: params.Params) -> api.Check:
    """Verifies every page, record and chunk. Damaged records are removed, so that the rest stays usable."""
    store = workspace.store
    verdicts: dict[bytes, str] = {}
    records = 0
    with workspace.history_lock:
        repair_store(workspace)
        chunking.chunk_everything(workspace)
        problems: list[api.Damage] = [
            {"ref": "", "path": "", "reason": loss.what} for loss in store.losses().values()
        ]
        with workspace.reading() as reader:
            problems += [
                {"ref": step_ref(step.id), "path": "", "reason": str(Reason.RECORDS_LOST)}
                for step in store.all_steps()
                if Reason.RECORDS_LOST in step.gaps
            ]
            for change in store.changes(0, reader.horizon):
                records += 1
                if reason := _verify(reader, change, verdicts):
                    problems.append(
                        {"ref": step_ref(change.step), "path": _path(reader, change), "reason": reason}
                    )
    store.tables.release_pages()
    return {"ok": not problems, "records": records, "chunks": len(verdicts), "problems": problems}


def repair_store(workspace: Workspace) -> None:
    """Repairs LMDB's pages and then the records, if any are damaged. Call with the history lock held."""
    store = workspace.store
    store.tables.repair(thoroughly=True)
    if repair.needs_repair(store) or next(store.damaged_records(), None):
        with cancellation.shielded(), workspace.paused(), workspace.reading() as reader:
            repair.repair_records(store, reader.live, workspace.lock)
        workspace.recent.clear()
        with workspace.lock:
            workspace.flush()


def _verify(reader: Reader, change: Change, verdicts: dict[bytes, str]) -> str:
    """Returns why the change's saved contents are damaged, if they are. `verdicts` caches that by chunk."""
    reason = (
        str(change.why_unsaved)
        if change.why_unsaved in (Reason.RECORD_LOST, Reason.MISSING, Reason.ALTERED)
        else ""
    )
    if change.before_blocks and change.before_blocks.is_held:
        reason = _verify_held(reader, change)
    for extent in (change.before_blocks, change.after_blocks):
        for _, name in extent.blocks() if extent else ():
            if name not in verdicts:
                try:
                    reader.store.chunks.read(name)
                    verdicts[name] = ""
                except Unavailable as error:
                    verdicts[name] = str(error)
            reason = reason or verdicts[name]
    return reason


def _verify_held(reader: Reader, change: Change) -> str:
    """Verifies a held file. Once a restore has moved it back, the user's edits to it are not damage."""
    try:
        if change.seq in reader.store.held.files:
            reader.store.held.as_found(change)
        elif change.before:
            reader.versions.content(Version(change.before, change))
    except Unavailable as error:
        return str(error) if error.reason in (Reason.MISSING, Reason.ALTERED) else ""
    return ""


def _path(reader: Reader, change: Change) -> str:
    with contextlib.suppress(CowfsError):
        if place := change.unlinked or reader.chains.place_at(change.oid, change.seq + 1):
            return os.fsdecode(reader.chains.path(place, change.seq))
    return ""
