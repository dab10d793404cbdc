"""The `status` method: gathers the state of the mount and the store, and the warnings about them."""

import dataclasses
import os

import cowfs
from cowfs.forks import catalog
from cowfs.forks.records import Forks
from cowfs.linux.open_files import underneath
from cowfs.protocol import api, params
from cowfs.restore import interrupted
from cowfs.review import describe
from cowfs.text.notices import interruption
from cowfs.upkeep import expiry_notices
from cowfs.workspace import further_roots
from cowfs.workspace.workspace import Peer, Workspace

_HOW_TO_RELEASE = "`cowfs erase PATH` releases what an agent destroyed"


def status(workspace: Workspace, peer: Peer, given: params.Params) -> api.Status:
    store, kernel = workspace.store, workspace.kernel
    with workspace.lock:
        open_turns = [
            describe.turn(t.record) for t in workspace.open_turns.marked.values() if peer.may_see(t.record)
        ]
    warnings = kernel.warnings()
    if is_full := bool(store.full or not store.refill_reserve() or not store.tables.free_disk()):
        cause = store.full and f" ({store.full})"
        effect = "go on unrecorded" if workspace.policy.writes_on_when_full else "are refused (ENOSPC)"
        warnings.append(
            f"the disk under the store is full{cause}; changes that cannot be saved {effect}. "
            f"Free some disk, or run `cowfs gc`. {_HOW_TO_RELEASE}"
        )
    elif workspace.retention.disk_shortage():
        warnings.append(f"the disk under the store is nearly full. {_HOW_TO_RELEASE}")
    quota = _quota_state(workspace)
    if quota == "exceeded":
        warnings.append(
            "the store is over its quota with what must be kept: originals that agents destroyed, named "
            f"checkpoints, and the newest turn and restore. {_HOW_TO_RELEASE}, and "
            "`cowfs checkpoint --delete NAME` a checkpoint"
        )
    if (notice := expiry_notices.current(workspace)) and not peer.is_guest:
        warnings.append(expiry_notices.text_of(notice))
    if store.losses():
        warnings.append("the store has been damaged: `cowfs check` names what is lost")
    if not peer.is_guest:
        warnings += map(interruption, interrupted.untold(workspace))
    warnings += further_roots.unprotected(workspace, workspace.settings.protect) if kernel.is_mounted else []
    looks_underneath = kernel.is_mounted and not peer.is_guest
    return {
        "mounted": kernel.is_mounted,
        "recording": kernel.is_mounted and not is_full,
        "state": "mounted" if kernel.is_mounted else "dead" if workspace.is_dead else "unmounted",
        "workspace": workspace.path,
        "pid": os.getpid() if kernel.is_mounted else None,
        "store": store.directory,
        "socket": kernel.socket,
        "version": cowfs.__version__,
        "accelerated": kernel.is_accelerated,
        "open_turns": open_turns,
        "turns": store.state.turns,
        "store_size": store.size_on_disk() + catalog.total_size(Forks(store.directory)),
        "max_store_size": workspace.settings.max_store_size,
        "quota": quota,
        "settings": {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in dataclasses.asdict(workspace.settings).items()
            if not (peer.is_guest and name == "on_restore")
        },
        "bypassers": underneath.bypassers(workspace.path, workspace.recorder.tree.root.fd)
        if looks_underneath
        else [],
        "obstacles": _obstacles(workspace) if looks_underneath else [],
        "roots": further_roots.root_statuses(workspace),
        "requests": kernel.requests(),
        "warnings": warnings,
    }


def _quota_state(workspace: Workspace) -> api.QuotaState:
    retention = workspace.retention
    if workspace.store.used() <= workspace.settings.max_store_size:
        return "met"
    is_pending = workspace.kernel.is_mounted and not retention.over_quota and retention.is_due(at_once=True)
    return "evicting" if is_pending else "exceeded"


def _obstacles(workspace: Workspace) -> list[api.Obstacle]:
    found = underneath.holders(workspace.path, workspace.recorder.tree.root.fd, workspace.kernel.device)
    return [
        {"kind": kind, "path": path, "pid": pid, "command": command} for kind, path, pid, command in found
    ]
