"""Makes the plan of a restore. `make_plan` calls every other module of this package, in order.

It first sets aside what must not be restored. Then repositories and databases plan their own files
(restore/units), conflicts.py decides on each other file, and layout.py fits the actions together. Last, it
chooses the files that need a new mtime.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from stat import S_IFDIR

from cowfs.capture.policy import Policy
from cowfs.history import refs, underneath, unmounted
from cowfs.history.chains import NOW
from cowfs.history.net_changes import Delta
from cowfs.history.partial_undos import objects_of
from cowfs.history.reader import Reader, is_under, unrecorded
from cowfs.history.rebuildable import Rebuildable
from cowfs.history.unit_locations import UnitSurvey
from cowfs.restore.plan import Action, Draft, Plan, RestoreOptions
from cowfs.restore.planning import expired_contents
from cowfs.restore.planning.caches import Caches
from cowfs.restore.planning.conflicts import ConflictCheck
from cowfs.restore.planning.hard_links import escaped_edits, link_to_other_names
from cowfs.restore.planning.ignored import leave_ignored_conflicts
from cowfs.restore.planning.in_use import name_lock_holders, replace_files_in_use, without_locked_files
from cowfs.restore.planning.layout import Layout, one_action_per_name
from cowfs.restore.planning.mount_points import MountPoints
from cowfs.restore.planning.mtimes import freshen_replacements
from cowfs.restore.planning.never_rewound import NeverRewound, harness_homes_inside
from cowfs.restore.planning.returning_sources import ReturningSources
from cowfs.restore.problems import Code, Problem
from cowfs.restore.scopes import Request, Scope
from cowfs.restore.units import dvc
from cowfs.restore.units.dependency_trees import plan_dependency_trees
from cowfs.restore.units.grouping import plan_units, without_split_units
from cowfs.restore.units.unit import PlanContext, Surroundings, Unit
from cowfs.store.reasons import UNCERTAIN, Reason
from cowfs.store.records import ROOT, Change
from cowfs.workspace.workspace import Workspace

_DOUBTFUL = "the store was damaged, so it may have existed before; --force removes it"
_ROOT_GONE = "this root is gone or was replaced; `cowfs run --also DIR -- true` accepts the one that is there"


def make_plan(
    workspace: Workspace, reader: Reader, options: RestoreOptions, request: Request, scope: Scope
) -> Plan:
    """Returns the finished plan for taking back `scope`. It changes no file and no record."""
    deltas, doubtful = scope.deltas, []
    if not options.force and any(Reason.RECORDS_LOST in step.gaps for step in request.steps):
        # A file may look new only because the record of the file that it replaced was lost.
        doubtful = [d for d in deltas if d.new and not d.old and d.new.version.kind != S_IFDIR]
        deltas = sorted(set(deltas).difference(doubtful), key=lambda delta: delta.path)
    roots = workspace.recorder.roots
    gone = []
    if missing := roots.missing():
        tops = {delta: roots.name_above(delta.path) for delta in deltas}
        gone = sorted(missing.keys() & tops.values())
        deltas = [delta for delta in deltas if tops[delta] not in missing]
    never_rewound = _never_rewound(workspace, request)
    deltas = never_rewound.sift(reader, deltas) if never_rewound else deltas
    deltas, expired_trees = expired_contents.set_aside(reader, scope.changes, deltas, request.paths)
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
    is_recorded = partial(_is_fully_recorded, workspace, reader, request)
    around = Surroundings(
        changes, paths, workspace.path, relative, device, turns, workspace.kernel.serves, is_recorded
    )
    around = replace(around, fork=request.fork)

    @cache
    def kept() -> list[Change]:
        return _kept_since(reader, changes) if scope.kept is None else scope.kept

    def staying() -> list[Change]:
        if not paths:
            return kept() if request.point is None else []
        asked = objects_of(deltas)
        return sorted([*kept(), *(each for each in changes if each.oid not in asked)], key=attrgetter("seq"))

    plan = Draft()
    _plan_files(plan, reader, workspace.policy, options, everything, deltas, kept, around)
    plan.failures += [Problem(delta.path, Code.NOT_RECORDED, _DOUBTFUL) for delta in doubtful]
    expired_contents.name_in(plan, expired_trees)
    if never_rewound:
        never_rewound.drop_conflicts(plan)
    plan.conflicts += [Problem(name, Code.ROOT_GONE, _ROOT_GONE) for name in gone]
    plan.ruled_out += [(name, way) for name in gone for way in ("merge", "force")]
    if not options.keep_times:
        freshen_replacements(reader, plan, options.guest)
        ReturningSources(reader, workspace.path, everything, staying).freshen(plan, options.guest)
    if scope.trees:
        chains = reader.chains
        plan.add_trees(scope.trees, lambda oid: chains.path(chains.place_at(oid, NOW) or (ROOT, b"."), NOW))
    plan.left += escaped_edits(reader, deltas, plan.actions)
    plan.left += _changed_with_no_record(workspace, reader, request, scope, plan)
    return plan.finish()


def plan_rollback(reader: Reader, policy: Policy, changes: Sequence[Change]) -> Plan:
    """Returns the plan for reversing exactly the `changes` that an interrupted restore had made."""
    plan, deltas = Draft(), reader.net(changes)
    options = RestoreOptions(skip_conflicts=True, keep_times=True)
    _plan_files(plan, reader, policy, options, deltas, deltas, None)
    return plan.finish()


def _plan_files(
    plan: Draft,
    reader: Reader,
    policy: Policy,
    options: RestoreOptions,
    everything: Sequence[Delta],
    deltas: Sequence[Delta],
    kept: Callable[[], list[Change]] | None,
    around: Surroundings | None = None,
) -> None:
    """Adds the actions that take back `deltas`, which are a part of `everything`, to the draft.

    `kept` returns the later changes, which stay. Without it, repositories, databases and caches get no
    special treatment.
    """
    check = ConflictCheck(reader, policy, options, plan)
    around = around or Surroundings()
    rebuildable = Rebuildable(reader, around.changes)
    caches = Caches(reader, rebuildable, around.paths)
    actions: list[Action] = []
    units: list[Unit] = []
    loose = deltas
    context = PlanContext(reader, policy, options, UnitSurvey(reader, everything), around) if kept else None
    if context and kept:
        units, actions, loose = plan_units(context, deltas, kept, plan)
        loose = dvc.keeping_objects(context, loose, kept, plan)
        trees, installs, loose = plan_dependency_trees(context, rebuildable, loose, kept, plan)
        units, actions = [*units, *trees], [*actions, *installs]
    unforced = ConflictCheck(reader, policy, replace(options, merge=False), plan)
    for delta in loose:
        if delta.kind:
            is_cached = kept and (options.force or options.merge) and caches.holding(delta.path)
            if is_cached and delta.old and not delta.new and caches.is_refilled(delta.old):
                continue
            if (
                action := unforced.action_for(delta, False)
                if is_cached
                else check.action_for(delta, options.force)
            ):
                actions.append(action)
    if options.keep_times:
        plan.retimed = [action for delta in deltas if not delta.kind and (action := check.retime(delta))]
    successors = {
        delta.old.version.oid: delta.new.version.oid
        for delta in everything
        if delta.old and delta.new and delta.old.version.kind == S_IFDIR == delta.new.version.kind
    }
    known = len(plan.conflicts)
    actions = one_action_per_name(actions, plan)
    if context and not options.force:
        actions = without_locked_files(context.users, actions, plan)
    actions = without_split_units(units, actions, plan.conflicts[known:], plan)
    # An action that cannot go ahead leaves a name taken that another was counting on.
    mount_points = MountPoints(reader.live.tree, around)
    while (layout := Layout(reader, check, options, actions, successors, mount_points)).blocked:
        plan.conflicts += layout.conflicts
        plan.failures += layout.failures
        plan.ruled_out += layout.ruled_out
        assert not layout.blocked.isdisjoint(actions)
        actions = [action for action in actions if action not in layout.blocked]
        actions = without_split_units(units, actions, [*layout.conflicts, *layout.failures], plan)
    plan.actions = sorted(layout.actions, key=attrgetter("path"))
    plan.notes += layout.notes
    locked = (
        name_lock_holders(reader, context.users, {unit.path for unit in units}, plan) if context else set()
    )
    for unit in units:
        unit.report(plan)
    plan.bundles = [(unit.path, unit.atomic_actions) for unit in units if unit.atomic_actions]
    if context and kept:
        caches.summarize(plan, kept)
        leave_ignored_conflicts(context, loose, locked, plan)
    plan.conflicts = sorted(set(plan.conflicts))
    link_to_other_names(reader, plan.actions)
    if context:
        replace_files_in_use(reader, context.users, plan, options.force)


def _never_rewound(workspace: Workspace, request: Request) -> NeverRewound | None:
    """None for a redo or a quarantine entry, which must put back exactly what a restore took away."""
    roots, logs = workspace.recorder.roots, workspace.store.state.harness_logs
    has_such_places = logs or roots.paths() or harness_homes_inside(workspace.path)
    if not has_such_places or request.action == "redo" or request.deltas:
        return None
    return NeverRewound(roots, workspace.settings.never_rewound, logs, request.paths)


def _changed_with_no_record(
    workspace: Workspace, reader: Reader, request: Request, scope: Scope, plan: Draft
) -> list[Problem]:
    """For a restore to a point: the paths that stay, as they changed underneath the mount or with none
    mounted.
    """
    if request.point is None:
        return []
    settled = {each.path for each in plan.conflicts}
    settled.update(each.from_path for each in plan.actions if each.removes or each.file_kind != S_IFDIR)
    settled.update(d.path for d in scope.deltas if d.kind and d.new and d.new.version.kind != S_IFDIR)
    changed = _unrecorded_changes(workspace, reader, request, request.paths, settled)
    never_rewound = _never_rewound(workspace, request)
    return [
        Problem(path, Code.NOT_RECORDED, reason)
        for path, reason in changed
        if not (never_rewound and never_rewound.covers(path))
    ]


def _unrecorded_changes(
    workspace: Workspace, reader: Reader, request: Request, paths: Sequence[bytes], settled: Container[bytes]
) -> list[tuple[bytes, str]]:
    """What changed under `paths`, underneath the mount or with none mounted, since the request's point."""
    assert request.point is not None
    workspace.kernel.catch_up()
    asked = (reader, workspace.policy, request.checked_until or request.point, request.when, paths, settled)
    return sorted({**dict(underneath.changed_since(*asked)), **dict(unmounted.changed_since(*asked))}.items())


def _is_fully_recorded(workspace: Workspace, reader: Reader, request: Request, directory: bytes) -> bool:
    """For a restore to a point: whether the history has every change made in the directory since then."""
    gaps = (gap for reason, gap in unrecorded(request.steps).items() if reason not in UNCERTAIN)
    if any(gap.count > len(gap.paths) or any(is_under(p, [directory]) for p in gap.paths) for gap in gaps):
        return False
    return not _unrecorded_changes(workspace, reader, request, [directory], ())


def _kept_since(reader: Reader, changes: list[Change]) -> list[Change]:
    """The changes of other steps, made since the first of `changes`. The restore does not take those back."""
    if not changes:
        return []
    ours = {change.step for change in changes}
    return [
        change for change in reader.store.changes(changes[0].seq, reader.horizon) if change.step not in ours
    ]
