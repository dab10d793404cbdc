"""The methods that mark turns, steps and checkpoints. The rules are in workspace/marking.py."""

import contextlib

from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.protocol import api, params
from cowfs.review import describe
from cowfs.workspace import marking
from cowfs.workspace.workspace import Peer, Workspace


def begin(workspace: Workspace, peer: Peer, given: params.Begin) -> api.Turn:
    return describe.turn(marking.begin(workspace, peer, given))


def step(workspace: Workspace, peer: Peer, given: params.Step) -> api.Step:
    return describe.step(*marking.step(workspace, peer, given))


def end(workspace: Workspace, peer: Peer, given: params.End) -> api.Ended:
    ended = marking.end(workspace, peer, given)
    # The exit of its process may have ended a run already. Its caller still needs the refused changes.
    with contextlib.suppress(CowfsError):
        work = refs.resolve(workspace.store, str(given.ref)) if given.ref else None
        if isinstance(work, refs.Work) and (refused := describe.refusals(work.steps)):
            ended["refused"] = refused
    return ended


def checkpoint(workspace: Workspace, peer: Peer, given: params.Checkpoint) -> api.Checkpoint:
    return describe.checkpoint(marking.checkpoint(workspace, peer, given))
