"""Tells the user of restores that were interrupted and rolled back, and so changed nothing."""

from cowfs.history import refs
from cowfs.protocol import api
from cowfs.review import describe
from cowfs.workspace.workspace import Workspace


def untold(workspace: Workspace) -> list[api.Restore]:
    """The interrupted restores that no reply has mentioned yet."""
    store = workspace.store
    cut_off = [number for number in store.state.open if number < 0] if workspace.is_dead else []
    records = filter(None, map(store.turn, [*store.state.interrupted, *cut_off]))
    return [describe.restore(refs.whole(store, record), workspace.is_dead) for record in records]


def tell_once(workspace: Workspace, result: dict[str, object]) -> None:
    """Adds them to a reply, and records that they have been mentioned."""
    if found := untold(workspace):
        result["interrupted"] = found
        with workspace.lock:
            workspace.store.state.interrupted = []
            workspace.store.put_state()
            workspace.flush()
