"""The undo, redo and restore commands: each chooses what to take back, plans it, applies it and reports."""

import contextlib
import gc
import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import msgspec

from cowfs.capture.kernel import Touched
from cowfs.capture.turns.open_turns import OpenTurn, turn_ref
from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.protocol import api, params
from cowfs.restore import (
    deleted_trees,
    on_restore,
    outcomes,
    report,
    resets,
    running_processes,
    transaction,
    worktree_filter,
)
from cowfs.restore.applying.applier import Applier
from cowfs.restore.plan import Plan, RestoreOptions
from cowfs.restore.planning.planner import make_plan
from cowfs.restore.retries import Retries
from cowfs.restore.scopes import Request as Request
from cowfs.restore.scopes import Scope
from cowfs.review import cache_turns, concurrent_changes, describe, selection, targets
from cowfs.store.records import TARGETS_RECORDED
from cowfs.text import writers
from cowfs.workspace.workspace import Peer, Workspace, forbidden

_BUSY_SECONDS = 1.0
_REFS_NAMED = 20
_PATHS_NAMED = 3
_UNMARKED_NAMED = 5
_EMPTY_LOOKED_AT = 20
_NOT_AN_AGENTS = "it is an edit made outside any agent's turn"
_REST_STAYS = "only its changes outside this worktree, which stay"
_ONLY_CACHES = "it changed only caches"
_OTHER_CHECKOUT = "it changed nothing in this worktree"


def naming(paths: Sequence[bytes]) -> str:
    """Names the first few paths for a restore's label. Labels are UTF-8, so other bytes are escaped."""
    names = ", ".join(path[-200:].decode(errors="backslashreplace") or "." for path in paths[:_PATHS_NAMED])
    return f"{names} and {len(paths) - _PATHS_NAMED} more" if len(paths) > _PATHS_NAMED else names


def _request(action: api.Action, verb: str, works: list[Work], paths: Sequence[bytes] = ()) -> Request:
    verb = f"{verb} {naming(paths)} of" if paths else verb
    label = f"{verb} {', '.join(work.ref for work in works[:_REFS_NAMED])}"
    return Request(action, label, works, paths, session=works[-1].turn.session if works else "")


class Planner:
    """Makes the plans of one command, each once: choosing what to undo may already need a turn's plan."""

    def __init__(self, workspace: Workspace, peer: Peer, given: params.Restoring, reader: Reader) -> None:
        self.reader = reader
        self._workspace = workspace
        self._peer = peer
        self._given = given
        guest = peer.uid if peer.is_guest else None
        exact = isinstance(given, params.Restore) and given.exact
        self._options = RestoreOptions(
            given.merge, given.skip_conflicts, given.force, given.keep_times, guest, exact
        )
        self._made: dict[Hashable, tuple[Scope, Plan]] = {}

    def scope_and_plan(self, request: Request) -> tuple[Scope, Plan]:
        key = request.key()
        if key not in self._made:
            workspace, reader = self._workspace, self.reader
            scope = deleted_trees.scope_with_trees(workspace, self._peer, self._given, reader, request)
            self._made[key] = scope, make_plan(workspace, reader, self._options, request, scope)
        return self._made[key]

    def plan_of(self, action: api.Action, work: Work) -> Plan:
        return self.scope_and_plan(Request(action, "", [work]))[1]


def undo(workspace: Workspace, peer: Peer, given: params.Undo) -> api.Report:
    paths = workspace.paths(given.paths)
    session = given.session
    if session is None and given.steps:
        with workspace.lock:
            own = workspace.sessions.session_of(peer.pid)
            session = own if own in workspace.open_turns.marked else None

    def choose(planner: Planner) -> Request:
        reader = planner.reader
        if given.hunk or given.newest:
            return _request_by_path(reader, peer, given, paths)
        caches: list[Work] = []
        plan_of = partial(planner.plan_of, "undo")
        retries = Retries(reader, given, plan_of)
        is_bare = given.ref is None and given.refs is None
        worktree = (
            worktree_filter.around(workspace, reader, given.directory) if is_bare and not paths else None
        )
        if given.ref is not None and targets.is_several(reader, given.ref):
            works = targets.undoable_turns(targets.resolve(reader, peer, given.ref))
        else:
            admits = worktree.admits if worktree else lambda _: True

            def sift(found: Iterable[Work]) -> Iterator[Work]:
                return retries.sift(found if given.steps else _without_caches(reader, found, caches))

            works = selection.for_undo(reader, peer, given, paths, session, iter if paths else sift, admits)
        request = _request("undo", "undo", works, worktree.limits(works) if worktree else paths)
        if is_bare and session is None:
            unmarked = islice(selection.unmarked_since(reader, peer, works, paths), _UNMARKED_NAMED)
            request.passed_over = [
                (work, f"{_NOT_AN_AGENTS} ({writers.phrase(describe.turn(work.turn))})") for work in unmarked
            ]
        request.passed_over += retries.passed_over
        request.passed_over += [(work, _ONLY_CACHES) for work in caches[:_UNMARKED_NAMED]]
        if worktree:
            request.passed_over += [(work, _REST_STAYS) for work in works if worktree.limits([work])]
            request.passed_over += [
                (work, _OTHER_CHECKOUT) for work in worktree.passed_over[:_UNMARKED_NAMED]
            ]
        if is_bare and not paths and not given.steps:
            for work in islice(selection.empty_since(reader, peer, works, session), _EMPTY_LOOKED_AT):
                request.passed_over += [(work, reason) for _, _, reason in plan_of(work).left[:1]]
        return request

    return perform(workspace, peer, given, choose)


def _without_caches(reader: Reader, works: Iterable[Work], passed_over: list[Work]) -> Iterator[Work]:
    """Moves the turns that changed only caches to `passed_over`, unless there is nothing else to undo."""
    has_found = False
    for work in works:
        if cache_turns.changed_only_caches(reader, work):
            passed_over.append(work)
        else:
            has_found = True
            yield work
    while passed_over and not has_found:
        yield passed_over.pop(0)


def _request_by_path(reader: Reader, peer: Peer, given: params.Undo, paths: Sequence[bytes]) -> Request:
    """The request for some hunks of a file, or for the newest change to each of `paths`."""
    if given.hunk and len(paths) != 1:
        raise CowfsError("usage", "--hunk needs exactly one file", "`cowfs undo REF PATH --hunk N`")
    if given.count or given.steps or given.refs is not None or not paths or (given.newest and given.ref):
        raise CowfsError(
            "usage", "name the paths, and at most one turn or step", "`cowfs undo --help` explains"
        )
    if given.ref is None:
        found = selection.newest_changes(reader, peer, paths, given.session)
    elif (target := targets.resolve(reader, peer, given.ref)).is_single:
        found = [(target.works[0], list(paths))]
    else:
        raise CowfsError("usage", "--hunk needs one turn or step", "`cowfs log PATH` lists those of the file")
    works = [work for work, _ in found]
    if given.hunk:
        # `diff` numbers the hunks of the whole turn, including any steps that are undone.
        works = [refs.whole(reader.store, work.turn) if work.is_whole else work for work in works]
    numbers = ", ".join(map(str, sorted(set(given.hunk))[:_REFS_NAMED]))
    verb = f"undo hunk {numbers} of" if numbers else "undo"
    request = _request("undo", verb, works, [path for _, ours in found for path in ours])
    request.hunks, request.paths_by_turn = given.hunk, {work.turn.id: ours for work, ours in found}
    return request


def redo(workspace: Workspace, peer: Peer, given: params.Redo) -> api.Report:
    def choose(planner: Planner) -> Request:
        reader = planner.reader
        if given.all:
            return _request("redo", "take back", selection.all_for_redo(reader, peer, given.session))
        retries = Retries(reader, given, partial(planner.plan_of, "redo"))
        worktree = worktree_filter.around(workspace, reader, given.directory)

        def sift(works: Iterable[Work]) -> Iterator[Work]:
            if given.keep_brought_back:
                # Only the return of a quarantine entry takes back no turn.
                works = (work for work in works if work.turn.targets)
            return retries.sift(filter(worktree.admits, works) if worktree else works)

        request = _request("redo", "take back", selection.for_redo(reader, peer, given.session, sift))
        request.passed_over = retries.passed_over
        return request

    return perform(workspace, peer, given, choose)


def restore(workspace: Workspace, peer: Peer, given: params.Restore) -> api.Report:
    paths = workspace.paths(given.paths)
    verb = f"restore {naming(paths)}" if paths else "restore"
    if given.exact:
        given = msgspec.structs.replace(given, keep_times=True)
    reached = ""

    def choose(planner: Planner) -> Request:
        nonlocal reached
        reader = planner.reader
        subject = targets.for_a_state(reader, peer, given.ref)
        if subject.is_a_point and not reader.store.checkpoint(str(subject.id)):
            reached = str(subject.id)
        point = subject.point(reader, given.after)
        label = f"{verb}{' to' * bool(paths or not subject.is_a_point)} {subject.title(given.after)}"
        goal = resets.goal_of(point, given, workspace.settings)
        request = Request("restore", label, [], paths, point, when=subject.time(given.after), goal=goal)
        shorter = resets.since_last_reset(reader, peer, request)
        if shorter and resets.is_untroubled(planner.scope_and_plan(shorter)[1]):
            request = shorter
        else:
            request.works = selection.everything_since(reader, peer, point)
        if subject.is_single and not given.after:
            request.session = subject.works[0].turn.session
        else:
            request.session = given.agent or (request.works[-1].turn.session if request.works else "")
        return request

    result = perform(workspace, peer, given, choose)
    if reached:
        result["reached"] = reached
    return result


def require_allowed(peer: Peer, given: params.Restoring) -> None:
    if given.force and (given.agent or peer.is_guest):
        raise forbidden("an agent may not force a restore over others' changes")
    if given.even_if_busy and (given.agent or peer.is_guest):
        raise forbidden("an agent may not take back a turn that is still running")
    if given.force and given.skip_conflicts:
        raise CowfsError(
            "usage", "--force overwrites conflicts and --skip-conflicts leaves them", "give only one"
        )


@contextlib.contextmanager
def restoring(workspace: Workspace, given: params.Restoring) -> Iterator[tuple[Reader, list[Touched]]]:
    """Pauses changes, and gives a reader and a list for the names that the restore touches.

    If the block raises, whatever it has applied is rolled back.
    """
    touched: list[Touched] = []
    with workspace.history_lock:
        workspace.kernel.barrier()
        try:
            with contextlib.nullcontext() if given.dry_run else workspace.paused():
                try:
                    with workspace.reading() as reader:
                        yield reader, touched
                except Exception:
                    if not given.dry_run:
                        transaction.take_back_interrupted(workspace, touched)
                    raise
        finally:
            # This must wait until the pause has ended: a paused change may hold a kernel lock that refreshing
            # the caches needs.
            workspace.kernel.refresh(touched)
            if touched:
                # An edit underneath that the watcher read together with this restore's own events for the
                # same file would be taken for one of them.
                workspace.kernel.catch_up()


def require_expected_plan(given: params.Restoring, result: api.Report) -> None:
    if given.expect is not None and given.expect != result["plan"]:
        raise CowfsError(
            "plan_changed",
            "the workspace has changed since that plan was made; nothing was changed",
            "preview it again",
        )


def perform(
    workspace: Workspace, peer: Peer, given: params.Restoring, choose: Callable[[Planner], Request]
) -> api.Report:
    """Runs one restore. `choose` says what to take back, and is called while changes are paused."""
    require_allowed(peer, given)
    with restoring(workspace, given) as (reader, touched):
        planner = Planner(workspace, peer, given, reader)
        request = choose(planner)
        result = _perform(workspace, peer, given, planner, request, touched)
    if result["outcome"] != "conflict":
        running_processes.add_to_report(workspace, peer, request.works, result)
    if result["ref"]:
        with workspace.lock:
            workspace.open_turns.announce("restore", result["ref"], result["label"], result["session"])
        result["notes"] += on_restore.run(workspace.settings.on_restore, workspace.path, result)
    return result


def _perform(
    workspace: Workspace,
    peer: Peer,
    given: params.Restoring,
    planner: Planner,
    request: Request,
    touched: list[Touched],
) -> api.Report:
    idle = _idle_open_turns(workspace, peer, given, request)
    reader = planner.reader
    scope, plan = planner.scope_and_plan(request)
    if reader.was_large:
        gc.collect(1)  # What planning has discarded is in reference cycles. Applying can reuse that memory.
    result = report.of_plan(workspace, reader, peer, given, request, scope, plan)
    require_expected_plan(given, result)
    must_stop = False
    if isinstance(given, params.Undo):
        is_bare, asked_for = given.ref is None and given.refs is None, workspace.paths(given.paths)
        must_stop = concurrent_changes.add_to_undo(
            workspace, reader, peer, request.works, asked_for, is_bare, result
        )
    if must_stop or (plan.conflicts and not (given.skip_conflicts or given.force)):
        result["outcome"] = "conflict"
        return result
    marks = outcomes.marks(request, scope, plan)
    is_first_attempt = marks.attempt and not any(map(reader.attempts.on_all_of, request.steps))
    if not plan.actions and not plan.retimed and not marks.undone and not is_first_attempt:
        result["outcome"] = "partial" if report.leaves_some(result) else "nothing"
    elif not given.dry_run:
        turn = _begin(workspace, peer, request, given.agent, idle)
        timed = [] if request.paths else scope.changes
        applier = transaction.apply(
            workspace, reader, turn, plan, timed, given.keep_times, peer.progress, touched
        )
        require_whole_units(plan, applier)
        if applier.failures:
            marks = outcomes.marks(
                request, scope, plan, applier.failed, applier.failures, applier.failed_objects
            )
        report.amend(result, given, plan, applier, turn_ref(turn.record.id))
        turn.record.outcome = "partial" if result["outcome"] == "partial" else "done"
        turn.record.attempt = marks.attempt
        if request.goal and resets.is_complete(plan, result):
            turn.record.reached, turn.record.end_point = request.goal, workspace.store.state.clock
        transaction.finish(workspace, turn, marks.undone.items())
    return result


def require_whole_units(plan: Plan, applier: Applier) -> None:
    """Raises if a repository or database was only partly written.

    Raising makes `perform` roll the whole restore back, which is the only way to leave that unit consistent.
    """
    for path, actions in plan.bundles if applier.failed else ():
        if failed := {action.path for action in actions if action in applier.failed}:
            file, _, reason = next(problem for problem in applier.failures if problem.path in failed)
            raise CowfsError(
                "unavailable",
                f"cannot restore {os.fsdecode(file)}: {reason}; as {os.fsdecode(path) or '.'} goes back "
                "only whole, the restore was taken back",
                "fix that and run it again, or name the other paths to restore",
            )


def _idle_open_turns(
    workspace: Workspace, peer: Peer, given: params.Restoring, request: Request
) -> list[OpenTurn]:
    """Returns the open turns that must be ended before they are undone. Raises if one is still writing."""
    idle = []
    with workspace.lock:
        own = given.agent or workspace.sessions.session_of(peer.pid)
        # A request from the harness's own process may come from its user, who must not undo a turn that the
        # agent is still working in. A process inside the turn may.
        is_inside = bool(given.agent) or peer.pid not in workspace.sessions.claims
        running = {began.turn for began in workspace.sessions.runs.values()}
        for work in request.works:
            turn = workspace.open_turns.marked.get(work.turn.session)
            if turn is None or turn.record.id != work.turn.id:
                continue
            if turn.record.session == own and (is_inside or not work.is_whole):
                continue
            if turn.is_plain and own is None and not work.is_whole and turn not in running:
                continue  # The caller's own writes go to this turn, so it is undoing one of its own steps.
            wrote = time.monotonic() - turn.last_write() < _BUSY_SECONDS
            if (wrote or turn in running) and not (given.even_if_busy or given.force or given.dry_run):
                why = "its command is still running" if turn in running else "it wrote within the last second"
                raise CowfsError(
                    "busy",
                    f"turn {work.turn.id} is busy: {why}; nothing was changed",
                    "stop the agent or wait for it, or pass `--even-if-busy`",
                )
            if turn not in running and turn not in idle:
                idle.append(turn)
    return idle


def _begin(workspace: Workspace, peer: Peer, request: Request, agent: str, idle: list[OpenTurn]) -> OpenTurn:
    """Opens the turn that records the restore's own changes."""
    assert request.action != "adopt"
    open_turns = workspace.open_turns
    with workspace.lock:
        for turn in idle:
            if turn.record.ended is None:
                open_turns.end(turn)
        # What an open turn writes next must not join a step that has been taken back.
        taken = {step.id for step in request.steps}
        for step in [step for turn in open_turns.marked.values() for step in turn.steps if step.id in taken]:
            if step.record.first or step.record.gaps:
                open_turns.end_step(step)
        within = request.works[-1].turn.within if request.works else ""
        turn = open_turns.begin(request.action, request.label, request.session, peer.uid, within=within)
        turn.record.agent = agent
        # A restore counts as the agent's if a process inside its turn asked for it. One that the harness's
        # own process asked for counts as the user's.
        sessions = workspace.sessions
        is_inside = peer.pid not in sessions.claims and sessions.session_of(peer.pid) in open_turns.marked
        turn.is_agents = bool(agent) or is_inside
        turn.record.targets = [work.ref for work in request.works[:TARGETS_RECORDED]]
        return turn
