"""Undo, restore and redo: choose what to take back, plan it, apply it, and tell everyone."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from stat import S_IFDIR

from cowfs import api
from cowfs.capture.kernel import Touched
from cowfs.capture.ledger import OpenTurn, turn_ref
from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.history.deltas import Delta
from cowfs.history.mending import RECORDS_LOST
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.restore.plan import Options
from cowfs.restore.planner import make_plan
from cowfs.service import applying, on_restore, params, report, selecting
from cowfs.service.workspace import Peer, Workspace, forbidden
from cowfs.store.records import Change, Checkpoint, Step, StepId

_BUSY_SECONDS = 1.0
_DOUBTFUL = "the store was damaged, so it may have existed before; --force removes it"


@dataclass
class Request:
    """What to take back."""

    action: api.Action
    label: str
    works: list[Work]  # newest first
    paths: Sequence[bytes] = ()
    point: int | None = None  # for `restore`: everything from here on
    deltas: list[Delta] | None = None  # for the quarantine: these, in place of any work
    session: str = ""

    @property
    def steps(self) -> list[Step]:
        steps = [step for work in self.works for step in work.steps]
        return [step for step in steps if self.point is None or max(step.last, step.point) >= self.point]


def _request(action: api.Action, verb: str, works: list[Work], paths: Sequence[bytes] = ()) -> Request:
    label = f"{verb} {', '.join(work.ref for work in works[:20])}"
    return Request(action, label, works, paths, session=works[-1].turn.session if works else "")


def undo(workspace: Workspace, peer: Peer, given: params.Undo) -> api.Report:
    paths = workspace.paths(given.paths)
    session = given.session
    if session is None and given.steps:
        with workspace.lock:
            own = workspace.sessions.session_of(peer.pid)
            session = own if own in workspace.ledger.marked else None

    def choose(reader: Reader) -> Request:
        return _request("undo", "undo", selecting.for_undo(reader, peer, given, paths, session), paths)

    return perform(workspace, peer, given, choose)


def redo(workspace: Workspace, peer: Peer, given: params.Redo) -> api.Report:
    def choose(reader: Reader) -> Request:
        return _request("redo", "take back", selecting.for_redo(reader, peer, given.session))

    return perform(workspace, peer, given, choose)


def restore(workspace: Workspace, peer: Peer, given: params.Restore) -> api.Report:
    paths = workspace.paths(given.paths)

    def choose(reader: Reader) -> Request:
        found = selecting.resolve(reader, peer, given.ref)
        works = selecting.everything_since(reader, peer, found.point)
        if isinstance(found, Checkpoint):
            label, session = f"restore {found.name}", given.agent or (works[-1].turn.session if works else "")
        else:
            label, session = f"restore to before {found.ref}", found.turn.session
        return Request("restore", label, works, paths, found.point, session=session)

    return perform(workspace, peer, given, choose)


def perform(
    workspace: Workspace, peer: Peer, given: params.Restoring, choose: Callable[[Reader], Request]
) -> api.Report:
    if given.force and (given.agent or peer.is_guest):
        raise forbidden("an agent may not force a restore over others' changes")
    if given.force and given.skip_conflicts:
        raise CowfsError(
            "usage", "--force overwrites conflicts and --skip-conflicts leaves them", "give only one"
        )
    touched: list[Touched] = []
    with workspace.history_lock:
        workspace.kernel.barrier()
        try:
            with contextlib.nullcontext() if given.dry_run else workspace.paused():
                try:
                    with workspace.reading() as reader:
                        result = _perform(workspace, peer, given, reader, choose(reader), touched)
                except Exception:
                    if not given.dry_run:
                        applying.take_back_interrupted(workspace, touched)
                    raise
        finally:
            # Only now: a change that the pause held back may hold a kernel lock that this needs.
            workspace.kernel.refresh(touched)
    if result["ref"]:
        with workspace.lock:
            workspace.ledger.announce("restore", result["ref"], result["label"], result["session"])
        result["notes"] += on_restore.run(workspace.settings.on_restore, workspace.path, result)
    return result


def _perform(
    workspace: Workspace,
    peer: Peer,
    given: params.Restoring,
    reader: Reader,
    request: Request,
    touched: list[Touched],
) -> api.Report:
    idle = _idle_open_turns(workspace, peer, given, request)
    if request.point is not None:
        changes = list(reader.store.changes(request.point, reader.horizon))
    else:
        changes = reader.changes(request.steps)
    everything = request.deltas or reader.netted(request.steps if request.point is None else (), changes)
    deltas = reader.within(everything, request.paths)
    if request.paths and request.works and request.point is None:
        _require_paths(reader, request)
    doubtful = []
    if not given.force and any(RECORDS_LOST in step.gaps for step in request.steps):
        # The record of what a new file replaced may be among the lost.
        doubtful = [d for d in deltas if d.new and not d.old and d.new.version.kind != S_IFDIR]
        deltas = sorted(set(deltas).difference(doubtful), key=lambda delta: delta.path)
    guest = peer.uid if peer.is_guest else None
    options = Options(given.merge, given.skip_conflicts, given.force, given.keep_times, guest)
    kept = None if request.deltas else lambda: _kept_since(reader, changes)
    plan = make_plan(reader, workspace.policy, options, everything, deltas, kept)
    plan.failures += [(delta.path, _DOUBTFUL) for delta in doubtful]
    result = report.of_plan(
        workspace, reader, peer, given, request.action, request.works, request.steps, request.paths, plan
    )
    result["label"], result["session"] = request.label, request.session
    if given.expect is not None and given.expect != result["plan"]:
        raise CowfsError(
            "plan_changed",
            "the workspace has changed since that plan was made; nothing was changed",
            "preview it again",
        )
    if plan.conflicts and not (given.skip_conflicts or given.force):
        result["outcome"] = "conflict"
        return result
    is_complete = (
        all(delta.kind is None for delta in set(everything) - set(deltas)) if request.paths else True
    )
    flips = _flips(request) if is_complete else {}
    if not plan.actions and not plan.retimed and not flips:
        result["outcome"] = "partial" if plan.failures or plan.conflicts else "nothing"
    elif not given.dry_run:
        turn = _begin(workspace, peer, request, given.agent, idle)
        timed = [] if request.paths else changes
        applier = applying.apply(
            workspace, reader, turn, plan, timed, given.keep_times, peer.progress, touched
        )
        applying.finish(workspace, turn, () if applier.may_succeed_later else flips.items())
        report.amend(result, given, plan, applier, turn_ref(turn.record.id))
    return result


def _require_paths(reader: Reader, request: Request) -> None:
    works = [
        *request.works,
        *(refs.whole(reader.store, work.turn) for work in request.works if work.is_whole),
    ]
    for path in request.paths:
        if not any(selecting.touches(reader, work, [path]) for work in works):
            ref = request.works[0].ref
            raise CowfsError(
                "no_such_path",
                f"{ref} did not change {os.fsdecode(path)}",
                f"`cowfs show {ref}` lists what it changed",
            )


def _kept_since(reader: Reader, changes: list[Change]) -> list[Change]:
    ours = {change.step for change in changes}
    return [
        change for change in reader.store.changes(changes[0].seq, reader.horizon) if change.step not in ours
    ]


def _idle_open_turns(
    workspace: Workspace, peer: Peer, given: params.Restoring, request: Request
) -> list[OpenTurn]:
    """The open turns that must be closed first. Raises if one is still at work."""
    idle = []
    with workspace.lock:
        own = given.agent or workspace.sessions.session_of(peer.pid)
        # A harness itself also speaks for the person, for whom a whole turn may well be busy.
        is_inside = bool(given.agent) or peer.pid not in workspace.sessions.claims
        running = {began.turn for began in workspace.sessions.runs.values()}
        for work in request.works:
            turn = workspace.ledger.marked.get(work.turn.session)
            if turn is None or turn.record.id != work.turn.id:
                continue
            if turn.record.session == own and (is_inside or not work.is_whole):
                continue
            if turn.is_plain and own is None and not work.is_whole and turn not in running:
                continue  # The caller's writes are this turn's, so it is taking back a step of its own.
            wrote = time.monotonic() - turn.last_write() < _BUSY_SECONDS
            if (wrote or turn in running) and not given.force and not given.dry_run:
                why = "its command is still running" if turn in running else "it wrote within the last second"
                raise CowfsError(
                    "busy",
                    f"turn {work.turn.id} is busy: {why}; nothing was changed",
                    "stop the agent or wait for it, or pass `--force`",
                )
            if turn not in running and turn not in idle:
                idle.append(turn)
    return idle


def _flips(request: Request) -> dict[StepId, bool]:
    """What each step's `undone` will be. Taking back a restore also takes back the marks that it made."""
    flips: dict[StepId, bool] = {}
    steps = {
        step.id
        for step in request.steps
        if request.point is None or (step.first or step.point) >= request.point
    }
    for work in request.works:
        flips.update(
            (step.id, True)
            for step in work.steps
            if step.id in steps and (work.turn.id < 0 or step.first or step.gaps)
        )
    for work in request.works:
        flips.update((step, was) for step, was in work.turn.flipped if step not in steps)
    already = {step.id for step in request.steps if step.undone}
    return {} if flips.keys() <= already else flips


def _begin(workspace: Workspace, peer: Peer, request: Request, agent: str, idle: list[OpenTurn]) -> OpenTurn:
    ledger = workspace.ledger
    with workspace.lock:
        for turn in idle:
            if turn.record.ended is None:
                ledger.end(turn)
        # What an open turn writes next must not join a step that has been taken back.
        taken = {step.id for step in request.steps}
        for step in [step for turn in ledger.marked.values() for step in turn.steps if step.id in taken]:
            if step.record.first or step.record.gaps:
                ledger.end_step(step)
        within = request.works[-1].turn.within if request.works else ""
        turn = ledger.begin(request.action, request.label, request.session, peer.uid, within=within)
        turn.record.agent = agent
        return turn
