"""The `stale` method: tells an agent's session which files were restored since it last asked."""

import os
from collections.abc import Sequence
from stat import S_IFDIR

from cowfs.history import refs
from cowfs.history.git.events import events_of
from cowfs.history.partial_undos import is_of_hunks
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.protocol import api, params
from cowfs.review import describe, selection, show, targets
from cowfs.workspace.marking import session_name
from cowfs.workspace.workspace import Peer, Workspace

_LONGEST_REJECTION = 20_000


def stale(workspace: Workspace, peer: Peer, given: params.Stale) -> api.Stale:
    store = workspace.store
    result: api.Stale = {"restores": [], "restored": [], "removed": [], "total": 0}
    with workspace.lock:
        session = session_name(workspace, peer, given.session)
        first = store.told(session)
        # A running restore may hold the history lock for a long time, and a hook must not wait for it.
        if first in (0, store.state.next_restore) or any(turn < 0 for turn in store.state.open):
            return result
    with workspace.reading() as reader:
        newest = (
            next((turn for turn in store.turns() if turn.session == session), None) if peer.is_guest else None
        )
        if peer.is_guest and not (newest and peer.may_see(newest)):
            return result
        first, following = store.told(session), store.state.next_restore
        records = (store.turn(-number) for number in range(first, following))
        works = [
            refs.whole(store, record)
            for record in records
            if record and not record.expired and record.kind != "rollback" and record.agent != session
        ]
        works = [
            work
            for work in works
            if peer.may_see(work.turn)
            or (selection.is_of_session(work.turn, session) and peer.is_in_scope(work.turn))
        ]
        exists = _paths_restored(reader, works) if workspace.settings.notices else {}
        with workspace.lock:
            store.put_told(session, following)
            workspace.flush()
        if exists:
            result["restores"] = [describe.restore(work) for work in works]
            for path in sorted(exists)[: given.limit]:
                result["restored" if exists[path] else "removed"].append(os.fsdecode(path))
            result["total"] = len(exists)
            steps = [step for work in works for step in work.steps]
            result["git"] = events_of(reader, reader.deltas(steps), taking_back=True)
            as_hunks = params.Diff(hunks=True, max_bytes=_LONGEST_REJECTION)
            for work in works:
                if is_of_hunks(work.turn) and not work.is_undone:
                    found = show.diff_of(workspace, reader, peer, targets.of_work(work), [], as_hunks)
                    result.setdefault("rejected", []).extend(found["files"])
        return result


def _paths_restored(reader: Reader, works: Sequence[Work]) -> dict[bytes, bool]:
    """Maps each path that the restores changed, taken together, to whether it exists now."""
    exists: dict[bytes, bool] = {}
    for delta in reader.deltas([step for work in works for step in work.steps]):
        for side, is_there in ((delta.old, False), (delta.new, True)):
            if side and delta.kind and (side.version.kind != S_IFDIR or delta.kind == "renamed"):
                top, inside_git, _ = (b"/" + side.path).partition(b"/.git/")
                path = (top + b"/.git")[1:] if inside_git else side.path
                exists[path] = exists.get(path, False) or is_there or bool(inside_git)
    return exists
