"""Keeps the cost of restoring to one point again and again from growing with the history since that point.

A reset is a restore of the whole workspace that left nothing undone. The workspace is then as it was at that
point, so the next restore to it need only take back what has happened since the reset.
"""

from dataclasses import replace

from cowfs.history.reader import Reader
from cowfs.protocol import api, params
from cowfs.restore.plan import Plan
from cowfs.restore.problems import Code
from cowfs.restore.scopes import Request
from cowfs.review import selection
from cowfs.settings import Settings
from cowfs.store.records import Goal
from cowfs.workspace.workspace import Peer


def goal_of(point: int, given: params.Restore, settings: Settings) -> Goal | None:
    """None for a restore that may keep later work: one of some paths, or one that merges."""
    if given.paths or given.merge:
        return None
    return Goal(point, given.keep_times, given.exact, given.force, list(settings.never_rewound))


def since_last_reset(reader: Reader, peer: Peer, request: Request) -> Request | None:
    """The request, cut down to the work since the newest reset with the same goal, if there is one."""
    if request.goal is None:
        return None
    oldest = max(request.goal.point, reader.store.state.expired_before + 1)
    for restore in reader.store.restores():
        if restore.point < oldest:
            break
        if restore.reached == request.goal and not restore.expired:
            return replace(
                request,
                works=selection.everything_since(reader, peer, restore.end_point),
                point=restore.end_point,
                when=restore.started,
                checked_until=restore.point,
            )
    return None


def is_untroubled(plan: Plan) -> bool:
    """Whether a plan from the last reset may be used.

    Retention keeps a checkpoint's own contents longer than those saved after a reset, so a plan from the
    checkpoint itself may succeed where this one does not.
    """
    return not (plan.conflicts or plan.failures or plan.left or plan.rebuild)


def is_complete(plan: Plan, result: api.Report) -> bool:
    """Whether a restore counts as a reset. Most notes are about something that stayed as it was."""
    has_notes = any(note.code is not Code.NEVER_REWOUND for note in plan.notes)
    return result["outcome"] == "done" and result["coverage"] == "full" and not has_notes
