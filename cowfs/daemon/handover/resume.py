"""Opens a workspace that stayed mounted while its daemon was replaced.

Nothing here may touch the workspace by its path: nobody serves the mount yet.
"""

import os
from collections.abc import Collection

from cowfs.capture.recorder import Recorder
from cowfs.daemon import opening
from cowfs.daemon.handover import claims
from cowfs.daemon.handover.state import CLAIMS_MEMFD, HandoverState
from cowfs.daemon.reconfigure import settings_of
from cowfs.daemon.saved_settings import migrated
from cowfs.linux.memfd import Memfd
from cowfs.locate import mounts
from cowfs.restore.transaction import take_back_interrupted
from cowfs.store import location
from cowfs.upkeep import recovery, repair
from cowfs.workspace.workspace import Workspace


def resume_workspace(handover: HandoverState, descriptors: Collection[int]) -> Workspace:
    """Recovers the interrupted operation, rolls back an unfinished restore, and keeps turns open."""
    path = next(
        (mount.workspace for mount in mounts() if mount.device == handover.device), handover.workspace
    )
    store = location.open_store(handover.store, path, None, False, lambda: None)
    store.state.workspace = os.fsencode(path)
    recorder = Recorder(path, handover.descriptors["root"], store, settings_of(migrated(handover.settings)))
    workspace = Workspace(recorder)
    recorder.roots.resume(descriptors)
    if handover.crashes_in_a_row > 1:
        # This reads the whole history, so it is done only when damage is a likely cause of the crashes.
        store.drop_damaged_records()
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
    claims.resume(
        store, recorder.open_turns, recorder.sessions, Memfd(handover.descriptors[CLAIMS_MEMFD]).get()
    )
    take_back_interrupted(workspace, [])
    opening.note_settings(workspace)
    workspace.flush()
    return workspace
