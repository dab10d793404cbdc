"""Plans a large restore with its deleted trees set apart, which takes a fraction of the time and memory."""

from cowfs.history import deleted_trees
from cowfs.history.mending import RECORDS_LOST
from cowfs.history.reader import Reader
from cowfs.history.sites import Survey
from cowfs.restore.plan import Plan
from cowfs.service import params, scopes
from cowfs.service.scopes import Request, Scope
from cowfs.service.workspace import Peer, Workspace

FEWEST_CHANGES = 500


def scope_and_plan(
    workspace: Workspace, peer: Peer, given: params.Restoring, reader: Reader, request: Request
) -> tuple[Scope, Plan]:
    if _suits(peer, given, reader, request):
        steps = {step.id for step in request.steps} if request.point is None else None
        start = request.point or min(step.first for step in request.steps if step.first)
        changes, trees = deleted_trees.set_apart(reader, start, steps)
        if trees.tops:
            deltas = reader.net(changes)
            scope = Scope(changes, deltas, deltas, deltas)
            plan = scopes.plan_of(workspace, peer, given, reader, request, scope)
            plan.trees = trees
            # The other changes may yet show that a tree lay in a unit, or that its directory will not be new.
            survey = Survey(reader, deltas)
            if len(plan.tops()) == len(trees.tops) and not any(map(survey.top_of, trees.places)):
                return scope, plan
    scope = scopes.scope_of(reader, request)
    return scope, scopes.plan_of(workspace, peer, given, reader, request, scope)


def _suits(peer: Peer, given: params.Restoring, reader: Reader, request: Request) -> bool:
    """Only where no file needs a look of its own: for a path, a patch, an owner, or a protected pattern."""
    if request.paths or request.deltas or given.patch or peer.is_guest or given.agent:
        return False
    steps = request.steps
    if any(RECORDS_LOST in step.gaps for step in steps) or any(
        map(reader.attempts.is_partly_undone, request.works)
    ):
        return False
    return sum(step.last + 1 - step.first for step in steps if step.first) >= FEWEST_CHANGES
