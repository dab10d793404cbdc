"""Finds the deleted directory trees in a large restore, so that they are not planned file by file.

Only the root directory of such a tree gets an action. applying/batches.py restores its contents, which saves
most of the time and memory that the undo of an `rm -rf` would take.
"""

from cowfs.history import deleted_trees
from cowfs.history.chains import NOW
from cowfs.history.reader import Reader
from cowfs.history.unit_locations import UnitSurvey
from cowfs.protocol import params
from cowfs.restore import scopes
from cowfs.restore.planning import expired_contents
from cowfs.restore.planning.returning_sources import ReturningSources
from cowfs.restore.scopes import Request, Scope
from cowfs.store.reasons import Reason
from cowfs.workspace.workspace import Peer, Workspace

FEWEST_CHANGES = 500


def scope_with_trees(
    workspace: Workspace, peer: Peer, given: params.Restoring, reader: Reader, request: Request
) -> Scope:
    """The scope of `request`, with its deleted trees set apart if they can be restored in batches."""
    if _may_use_batches(peer, given, reader, request) and (
        scope := _with_trees_apart(workspace, given, reader, request)
    ):
        return scope
    return scopes.scope_of(reader, request)


def _with_trees_apart(
    workspace: Workspace, given: params.Restoring, reader: Reader, request: Request
) -> Scope | None:
    """None if the files need actions of their own: a tree lay in a unit, or its files need new mtimes."""
    steps = {step.id for step in request.steps} if request.point is None else None
    start = request.point or min(step.first for step in request.steps if step.first)
    changes, kept, trees = deleted_trees.set_apart(reader, start, steps)
    if not trees.tops or expired_contents.may_apply(changes):
        return None
    deltas = reader.net(changes)
    survey, sources = (
        UnitSurvey(reader, deltas),
        ReturningSources(reader, workspace.path, deltas, lambda: kept),
    )
    for place in trees.places:
        if survey.top_of(place):
            return None
        # A directory above it may have moved, so git may know it by either path.
        paths = {reader.chains.path(place, point) for point in (start, NOW)}
        if not given.keep_times and any(sources.was_missed(path, start) for path in paths):
            return None
    return Scope(changes, deltas, deltas, deltas, trees, kept)


def _may_use_batches(peer: Peer, given: params.Restoring, reader: Reader, request: Request) -> bool:
    """False for a small restore, and wherever each file must be checked for its path, patch or owner."""
    if request.paths or request.deltas or given.patch or peer.is_guest:
        return False
    steps = request.steps
    return (
        sum(step.last + 1 - step.first for step in steps if step.first) >= FEWEST_CHANGES
        and not any(Reason.RECORDS_LOST in step.gaps for step in steps)
        and not any(map(reader.attempts.is_partly_undone, request.works))
    )
