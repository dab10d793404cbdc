"""The methods that make, list, open and discard forks. Commands run in them from the caller's process."""

import time
from contextlib import suppress

from cowfs.errors import CowfsError
from cowfs.forks import catalog, layers
from cowfs.forks.records import Base, Fork, Forks
from cowfs.protocol import params
from cowfs.protocol.fork_results import Discarded, ForkInfo, ForkList, OpenFork
from cowfs.review import states
from cowfs.review.forks import count_changes
from cowfs.text import times
from cowfs.workspace.workspace import Peer, Workspace


class NewFork(params.Params, kw_only=True):
    name: str
    ref: params.Ref | None = None
    after: bool = False
    parent: str | None = None


class Open(params.Params, kw_only=True):
    name: str


class Discard(params.Params, kw_only=True):
    names: list[str]


def fork(workspace: Workspace, peer: Peer, given: NewFork) -> ForkInfo:
    if given.parent is not None and given.ref is not None:
        raise CowfsError("usage", "a fork is made from a REF or from another fork", "give only one of them")
    if given.after and given.ref is None:
        raise CowfsError("usage", "--after needs a REF", "leave it out to fork the present")
    forks = Forks(workspace.store.directory)
    with forks.locked():
        catalog.require_free(forks, given.name)
        if given.parent is None:
            made = _from_the_history(workspace, peer, forks, given)
        else:
            made = catalog.from_fork(forks, given.name, forks.get(given.parent))
    return catalog.describe(forks, [made])[0]


def _from_the_history(workspace: Workspace, peer: Peer, forks: Forks, given: NewFork) -> Fork:
    workspace.kernel.barrier()
    # The lock keeps eviction away until the record pins the point.
    with workspace.history_lock:
        point, when, title = states.locate(workspace, peer, given.ref, given.after)
        title = times.spelled(int(time.time())) if given.ref is None else title
        # If a power cut lost the last records, later changes would be numbered below the point.
        workspace.recorder.make_durable()
        return catalog.from_base(forks, given.name, Base(point, when, title))


def open_fork(workspace: Workspace, peer: Peer, given: Open) -> OpenFork:
    """Opens the fork's base. If the name is new, it first forks the present."""
    forks = Forks(workspace.store.directory)
    with forks.locked():
        is_new = not forks.exists(given.name)
        new = NewFork(name=given.name)
        found = _from_the_history(workspace, peer, forks, new) if is_new else forks.get(given.name)
    state = states.open_at(workspace, found.base.point, found.base.when, found.base.title, assess=not is_new)
    state["gaps"] += [{"path": path, "reason": reason} for path, reason in layers.gaps(forks, found)]
    return {"store": workspace.store.directory, "is_new": is_new, "state": state}


def list_forks(workspace: Workspace, peer: Peer, given: params.Params) -> ForkList:
    forks = Forks(workspace.store.directory)
    every = forks.all()
    described = catalog.describe(forks, every)
    for each, entry in zip(every, described, strict=True):
        # A fork that cannot be read is still listed, so that it can be discarded.
        with suppress(CowfsError):
            entry["changes"] = count_changes(workspace, each)
    return {"forks": described}


def discard(workspace: Workspace, peer: Peer, given: Discard) -> Discarded:
    names = list(dict.fromkeys(given.names))
    catalog.discard(Forks(workspace.store.directory), names)
    workspace.retention.reconsider()
    return {"discarded": names}
