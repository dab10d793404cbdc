"""Opens a workspace that stayed mounted while its daemon was replaced.

Nothing here may touch the workspace by its path: nobody serves the mount yet.
"""

import os
from collections.abc import Collection

from cowfs.capture.recorder import Recorder
from cowfs.daemon import opening
from cowfs.daemon.handover import claims
from cowfs.daemon.handover.state import HandoverState
from cowfs.daemon.reconfigure import settings_of
from cowfs.linux.memfd import Memfd
from cowfs.locate import mounts
from cowfs.restore.transaction import take_back_interrupted
from cowfs.store import location
from cowfs.upkeep import recovery, repair
from cowfs.workspace.workspace import Workspace


def resume_workspace(will: HandoverState, descriptors: Collection[int]) -> Workspace:
    """Open turns stay open. The operation that was cut off is settled, and a restore is taken back."""
    path = next((mount.workspace for mount in mounts() if mount.device == will.device), will.workspace)
    store = location.open_store(will.store, path, None, False, lambda: None)
    store.state.workspace = os.fsencode(path)
    recorder = Recorder(path, will.descriptors["root"], store, settings_of(will.settings))
    workspace = Workspace(recorder)
    recorder.roots.resume(descriptors)
    if will.strikes > 1:
        store.drop_damaged_records()  # It reads all of history, so it waits until damage is a likely cause.
    recorder.gate.temporary_chmods.revert_leftovers()
    with workspace.reading() as reader:
        recovery.account_for_lost_writes(store, reader.live, recorder.machine)
        if repair.needs_repair(store):
            repair.repair_records(store, reader.live, workspace.lock)
    with workspace.reading() as reader:
        recovery.recover(
            store,
            reader.live,
            recorder.gate.identities,
            recorder.machine,
            keep_open=True,
            open_files=descriptors,
        )
    claims.resume(store, recorder.open_turns, recorder.sessions, Memfd(will.descriptors["standing"]).get())
    take_back_interrupted(workspace, [])
    opening.note_settings(workspace)
    workspace.flush()
    return workspace
