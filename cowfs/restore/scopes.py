"""From a request to the net changes that it covers, and to the plan for taking them back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.history import refs, underneath, unmounted
from cowfs.history.chains import NOW
from cowfs.history.deleted_trees import DeletedTrees
from cowfs.history.net_changes import Delta
from cowfs.history.partial_undos import objects_of
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.protocol import api, params
from cowfs.restore.plan import Plan, RestoreOptions
from cowfs.restore.planning import expired_contents
from cowfs.restore.planning.mtimes import freshen_replacements
from cowfs.restore.planning.never_rewound import NeverRewound
from cowfs.restore.planning.outside_links import escaped_edits
from cowfs.restore.planning.planner import make_plan
from cowfs.restore.planning.returning_sources import ReturningSources
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import Surroundings
from cowfs.review import selection
from cowfs.store.reasons import Reason
from cowfs.store.records import ROOT, Change, Step
from cowfs.workspace.workspace import Peer, Workspace

_DOUBTFUL = "the store was damaged, so it may have existed before; --force removes it"
_ROOT_GONE = "this root is gone or was replaced; `cowfs run --also DIR -- true` accepts the one that is there"


@dataclass
class Request:
    """What to take back."""

    action: api.Action
    label: str
    works: list[Work]  # newest first
    paths: Sequence[bytes] = ()
    point: int | None = None  # for `restore`: everything from here on
    deltas: list[Delta] | None = None  # for the quarantine: these, in place of any work
    origin: Sequence[Step] = ()  # the restore that those are from
    session: str = ""
    when: float = 0  # the time of `point`
    passed_over: list[tuple[Work, str]] = field(default_factory=list)  # newer work that stays, and why

    @property
    def steps(self) -> list[Step]:
        steps = [step for work in self.works for step in work.steps]
        return [step for step in steps if self.point is None or max(step.last, step.point) >= self.point]


class Scope(NamedTuple):
    changes: list[Change]
    everything: Sequence[Delta]  # their net effect
    remaining: Sequence[Delta]  # without what earlier attempts took back
    deltas: Sequence[Delta]  # what to take back now
    trees: DeletedTrees | None = None  # deletions that are left out of all those, to come back in batches
    kept: list[Change] | None = None  # other steps' changes since, where they have been read already


def scope_of(reader: Reader, request: Request) -> Scope:
    if request.point is not None:
        changes = list(reader.store.changes(request.point, reader.horizon))
    else:
        changes = reader.changes(request.steps)
    everything = request.deltas or reader.netted(request.steps if request.point is None else (), changes)
    is_exact = request.point is not None or request.deltas
    remaining = everything if is_exact else reader.attempts.remaining(everything)
    if request.paths and request.works and request.point is None:
        _require_paths(reader, request)
    return Scope(
        changes,
        everything,
        remaining,
        reader.within(everything, request.paths) if request.paths else remaining,
    )


def _require_paths(reader: Reader, request: Request) -> None:
    works = [
        *request.works,
        *(refs.whole(reader.store, work.turn) for work in request.works if work.is_whole),
    ]
    for path in request.paths:
        if not any(selection.touches(reader, work, [path]) for work in works):
            ref = request.works[0].ref
            raise CowfsError(
                "no_such_path",
                f"{ref} did not change {os.fsdecode(path)}",
                f"`cowfs show {ref}` lists what it changed",
            )


def plan_of(
    workspace: Workspace, peer: Peer, given: params.Restoring, reader: Reader, request: Request, scope: Scope
) -> Plan:
    deltas, doubtful = scope.deltas, []
    if not given.force and any(Reason.RECORDS_LOST in step.gaps for step in request.steps):
        # The record of what a new file replaced may be among the lost.
        doubtful = [d for d in deltas if d.new and not d.old and d.new.version.kind != S_IFDIR]
        deltas = sorted(set(deltas).difference(doubtful), key=lambda delta: delta.path)
    roots = workspace.recorder.roots
    gone = []
    if missing := roots.missing():
        tops = {delta: roots.name_above(delta.path) for delta in deltas}
        gone = sorted(missing.keys() & tops.values())
        deltas = [delta for delta in deltas if tops[delta] not in missing]
    spared = _never_rewound(workspace, request)
    deltas = spared.sift(reader, deltas) if spared else deltas
    deltas, expired_trees = expired_contents.set_aside(reader, scope.changes, deltas, request.paths)
    guest = peer.uid if peer.is_guest else None
    options = RestoreOptions(given.merge, given.skip_conflicts, given.force, given.keep_times, guest)
    changes, everything, paths = scope.changes, scope.everything, request.paths
    if request.origin:
        # A file comes out of the quarantine with the rest of its unit.
        changes, paths = reader.changes(request.origin), [delta.path for delta in deltas]
        everything = reader.netted(request.origin, changes)
        deltas = [delta for delta in everything if delta.path in paths and delta.old]
    relative, device = roots.relative, workspace.kernel.device
    works = request.works if request.action == "undo" else []
    turns = [
        work.turn for work in works if work.is_whole and refs.is_marked(work.turn) and not work.is_undone
    ]
    around = Surroundings(changes, paths, workspace.path, relative, device, turns, workspace.kernel.serves)

    @cache
    def kept() -> list[Change]:
        return _kept_since(reader, changes) if scope.kept is None else scope.kept

    def staying() -> list[Change]:
        if not paths:
            return kept() if request.point is None else []
        asked = objects_of(deltas)
        return sorted([*kept(), *(each for each in changes if each.oid not in asked)], key=attrgetter("seq"))

    plan = make_plan(reader, workspace.policy, options, everything, deltas, kept, around)
    plan.failures += [Problem(delta.path, Code.NOT_RECORDED, _DOUBTFUL) for delta in doubtful]
    expired_contents.name_in(plan, expired_trees)
    if spared:
        spared.settle(plan)
    plan.conflicts += [Problem(name, Code.ROOT_GONE, _ROOT_GONE) for name in gone]
    plan.ruled_out += [(name, way) for name in gone for way in ("merge", "force")]
    if not given.keep_times:
        freshen_replacements(reader, plan, guest)
        ReturningSources(reader, workspace.path, everything, staying).freshen(plan, guest)
    if scope.trees:
        chains = reader.chains
        plan.add_trees(scope.trees, lambda oid: chains.path(chains.place_at(oid, NOW) or (ROOT, b"."), NOW))
    plan.left += escaped_edits(reader, deltas, plan.actions)
    return plan


def _never_rewound(workspace: Workspace, request: Request) -> NeverRewound | None:
    """A redo, like an entry from the quarantine, puts back exactly what a restore took."""
    roots = workspace.recorder.roots
    if not roots.paths() or request.action == "redo" or request.deltas:
        return None
    return NeverRewound(roots, workspace.settings.never_rewound, request.paths)


def changed_with_no_record(
    workspace: Workspace, reader: Reader, request: Request, scope: Scope, plan: Plan
) -> list[Problem]:
    """What a return to a point leaves, as it changed underneath the mount or while nothing was mounted."""
    if request.point is None:
        return []
    workspace.kernel.catch_up()
    settled = {each.path for each in plan.conflicts}
    settled.update(each.from_path for each in plan.actions if each.removes or each.file_kind != S_IFDIR)
    settled.update(d.path for d in scope.deltas if d.kind and d.new and d.new.version.kind != S_IFDIR)
    asked = (reader, workspace.policy, request.point, request.when, request.paths, settled)
    changed = sorted(
        {**dict(underneath.changed_since(*asked)), **dict(unmounted.changed_since(*asked))}.items()
    )
    spared = _never_rewound(workspace, request)
    return [
        Problem(path, Code.NOT_RECORDED, reason)
        for path, reason in changed
        if not (spared and spared.covers(path))
    ]


def _kept_since(reader: Reader, changes: list[Change]) -> list[Change]:
    if not changes:
        return []
    ours = {change.step for change in changes}
    return [
        change for change in reader.store.changes(changes[0].seq, reader.horizon) if change.step not in ours
    ]
