"""Opens and closes marked turns and steps, and makes checkpoints.

A turn claims a process: the writes of that process and of its descendants belong to the turn's session.
"""

import contextlib
import os
import shlex
import time

from cowfs import settings
from cowfs.capture.turns import background
from cowfs.capture.turns.open_turns import Kind, OpenStep, OpenTurn, step_ref, turn_ref
from cowfs.capture.turns.sessions import GuestScope, Run
from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.linux import processes
from cowfs.linux.open_files import underneath
from cowfs.locate import is_within
from cowfs.protocol import api, params
from cowfs.store.records import Checkpoint, Step, Turn
from cowfs.workspace.workspace import Peer, Workspace, forbidden

DEFAULT_SESSION = "default"
_MOST_OPEN_TURNS = 1000
_MOST_OPEN_STEPS = 1000
_MOST_HARNESS_LOGS = 200


def start_time(peer: Peer, pid: int | None) -> int:
    """The start time of a process that `peer` may claim.

    It tells the process from a later one with that pid.
    """
    if pid is None:
        return 0
    started, process = processes.start_time(pid), processes.describe(pid)
    if started is None or process is None:
        raise CowfsError("usage", f"there is no process {pid}", "give the id of a running process, or none")
    if peer.is_guest and process.uid != peer.uid:
        raise forbidden(f"process {pid} belongs to another user")
    return started


def session_name(workspace: Workspace, peer: Peer, given: str) -> str:
    """Call with the lock held."""
    return given or workspace.sessions.session_of(peer.pid) or DEFAULT_SESSION


def open_turn(workspace: Workspace, peer: Peer, session: str) -> OpenTurn | None:
    turn = workspace.open_turns.marked.get(session)
    if turn:
        peer.require(turn.record)
    return turn


def _enclosing_run(workspace: Workspace, pid: int) -> Run | None:
    roots = workspace.sessions.owner(pid).roots
    runs = {run.pid: run for run in workspace.sessions.runs.values()}
    return next((runs[root] for root in roots if root in runs), None)


def _run_using_service(workspace: Workspace, pid: int | None) -> Run | None:
    """If `pid` is a server that an earlier `run` left running, the current `run` that is its client."""
    sessions = workspace.sessions
    if not pid or not sessions.runs:
        return None
    with workspace.lock:
        is_left = any(map(sessions.outlives_its_run, sessions.owner(pid).roots))
        runs = list(sessions.runs.values()) if is_left else []
    return next((run for run in reversed(runs) if background.is_client(run.pid, [pid])), None)


def _require_sole_claim(workspace: Workspace, session: str, given: params.Begin) -> None:
    """Call with the lock held. Only `env` tells apart the writes of two sessions in one process tree."""
    claim = workspace.sessions.claims.get(given.pid or 0)
    for other, marks in claim.sessions.items() if claim and not claim.run else ():
        turn = workspace.open_turns.marked.get(other)
        if turn and other != session and not (marks and given.env):
            raise CowfsError(
                "busy",
                f"process {given.pid} is claimed by session {other!r}, whose turn {turn.record.id} is open, "
                "and the writes of two sessions in it could not be told apart",
                "run each session's commands with `cowfs run --session NAME`, give each session an `env` "
                f"that its commands carry, or close that turn: `cowfs end --session {shlex.quote(other)}`",
            )


def _too_many(what: str, limit: int) -> CowfsError:
    return CowfsError("too_large", f"{limit} {what} are open already", "close some with `cowfs end`")


def _begin(
    workspace: Workspace,
    peer: Peer,
    kind: Kind,
    session: str,
    given: params.Begin,
    started: int,
    uid: int,
    client: Run | None = None,
) -> OpenTurn:
    sessions, open_turns = workspace.sessions, workspace.open_turns
    if len(open_turns.marked) >= _MOST_OPEN_TURNS and session not in open_turns.marked:
        raise _too_many("turns", _MOST_OPEN_TURNS)
    roots = sessions.owner(peer.pid).roots
    run = _enclosing_run(workspace, given.pid or peer.pid) or client if kind == "marked" else None
    within = run.turn.record.session if run else ""
    turn = open_turns.begin(kind, given.label, session, uid, given.key, within)
    turn.is_guests = peer.is_guest
    if workspace.recorder.roots.is_any_unserved():
        turn.record.misses_roots = True
        workspace.store.put_turn(turn.record)
    if given.pid:
        # A harness's orphans are adopted by the `run` around it, so the session claims that process too. It
        # does not if the `run` is of an interactive shell, whose other jobs are not the harness's.
        if run and run.pid in sessions.claims and _share_a_process_group(run.pid, given.pid):
            sessions.claim(run.pid, sessions.claims[run.pid].started, session, os.fsencode(given.env))
        sessions.claim(given.pid, started, session, os.fsencode(given.env))
    elif roots and (run or session in sessions.claims[roots[0]].sessions):
        sessions.claim(roots[0], sessions.claims[roots[0]].started, session)
    else:
        turn.is_plain = True
    if not peer.is_guest:
        _remember_logs(workspace, given.logs)
    if not workspace.store.told(session):
        workspace.store.put_told(session, workspace.store.state.next_restore)
    return turn


def _remember_logs(workspace: Workspace, given: list[str]) -> None:
    """Stores where a harness keeps its own state, so that no later undo rewinds it, whoever mounts then."""
    state, paths = workspace.store.state, []
    for path in given:
        with contextlib.suppress(CowfsError):  # It lies in no root.
            paths += workspace.paths([path])
    if new := [path for path in paths if path and path not in state.harness_logs]:
        state.harness_logs = [*state.harness_logs, *new][-_MOST_HARNESS_LOGS:]
        workspace.store.put_state()


def _share_a_process_group(one: int, other: int) -> bool:
    first, second = processes.describe(one), processes.describe(other)
    return first is not None and second is not None and first.group == second.group


def begin(workspace: Workspace, peer: Peer, given: params.Begin, from_hook: bool = False) -> Turn:
    """Opens a turn.

    A hook is not refused for a claimed process, because an interrupt may have left the turn of another
    conversation open in the same harness.
    """
    started = start_time(peer, given.pid)
    client = _run_using_service(workspace, given.pid)
    workspace.kernel.barrier()
    with workspace.lock:
        session = session_name(workspace, peer, given.session)
        turn = open_turn(workspace, peer, session)
        if not (turn and given.key and turn.record.key == given.key):
            if not from_hook:
                _require_sole_claim(workspace, session, given)
            turn = _begin(workspace, peer, "marked", session, given, started, peer.uid, client)
            # A plugin that gives a `key` and an `env` marks tool calls as the hooks do.
            turn.record.announces_tools = from_hook or bool(given.key and given.env)
            workspace.store.put_turn(turn.record)
            workspace.flush()
        return turn.record


def step(workspace: Workspace, peer: Peer, given: params.Step, from_hook: bool = False) -> tuple[Step, str]:
    """Opens a step, and a turn too if the session has none. Returns the step and its session."""
    started = start_time(peer, given.pid)
    inside = [
        path
        for path in given.paths
        if is_within(os.path.normpath(os.path.join(workspace.path, path)), workspace.path)
    ]
    names = workspace.paths(inside)
    workspace.kernel.barrier()
    with workspace.lock:
        sessions, open_turns = workspace.sessions, workspace.open_turns
        session = session_name(workspace, peer, given.session)
        turn = open_turn(workspace, peer, session)
        claim = sessions.claims.get(given.pid or 0)
        if not from_hook and not (turn and claim and session in claim.sessions):
            _require_sole_claim(workspace, session, given)
        if turn is None:
            opening = params.Begin(label=given.label, pid=given.pid, env=given.env, logs=given.logs)
            turn = _begin(workspace, peer, "marked", session, opening, started, peer.uid)
        opened = next((each for each in turn.steps if given.key and each.record.key == given.key), None)
        if opened is None:
            opened = _next_step(workspace, turn, given.label, given.key, beside_others=bool(given.key))
            claim = sessions.claims.get(given.pid or 0)
            if given.pid and not (claim and session in claim.sessions and not claim.is_for_a_step):
                opened.pid = given.pid
        if given.pid:
            sessions.claim(given.pid, started, session, os.fsencode(given.env)).is_for_a_step = bool(
                opened.pid
            )
        opened.names += names
        opened.recency = open_turns.point()
        workspace.flush()
        return opened.record, session


def _next_step(workspace: Workspace, turn: OpenTurn, label: str, key: str, beside_others: bool) -> OpenStep:
    for earlier in list(turn.steps):
        if not earlier.marked or not (beside_others or earlier.record.key or earlier.pid):
            workspace.open_turns.end_step(earlier)
    if len(turn.steps) >= _MOST_OPEN_STEPS:
        raise _too_many("steps", _MOST_OPEN_STEPS)
    return workspace.open_turns.begin_step(turn, label, key)


def run(workspace: Workspace, peer: Peer, given: params.Run) -> api.Run:
    started = start_time(peer, given.pid)
    if peer.is_guest and given.uid is not None:
        raise forbidden("only the daemon's user may open a turn for another")
    # Parsed first, so that a bad pattern leaves no turn open.
    protect = [*map(os.fsencode, settings.from_flags({"protect": given.protect or None}).get("protect", ()))]
    workspace.kernel.barrier()
    with workspace.lock:
        sessions = workspace.sessions
        inherited = sessions.session_of(peer.pid)
        turn = open_turn(workspace, peer, given.session or inherited or "")
        if turn is None and not given.session and not inherited:
            turn = sessions.plain_turn(peer.uid)
        if turn and peer.may_see(turn.record):
            opened = _next_step(workspace, turn, given.label, "", beside_others=True)
            opened.pid = given.pid
            sessions.claim(given.pid, started, turn.record.session).is_for_a_step = True
            ref, began = step_ref(opened.id), Run(given.pid, turn, opened)
        else:
            session = given.session or inherited or f"run-{workspace.store.state.next_turn}"
            uid = peer.uid if given.uid is None else given.uid
            turn = _begin(
                workspace, peer, "run", session, params.Begin(label=given.label, pid=given.pid), started, uid
            )
            if given.uid is not None:
                sessions.guest_roots.add(given.pid)
                sessions.guest_scopes[given.pid] = GuestScope(turn.record.id, session)
            ref, began = turn_ref(turn.record.id), Run(given.pid, turn, None)
        sessions.runs[ref] = began
        sessions.claims[given.pid].run = turn.record.id
        if protect:
            turn.record.protect = [*turn.record.protect, *protect]
            workspace.store.put_turn(turn.record)
        workspace.flush()
        return {"id": turn.record.id, "ref": ref, "session": turn.record.session}


def end(workspace: Workspace, peer: Peer, given: params.End) -> api.Ended:
    workspace.kernel.barrier()
    with workspace.lock:
        open_turns = workspace.open_turns
        turn: OpenTurn | None
        if given.ref is None:
            turn = open_turn(workspace, peer, given.session or _session_to_end(workspace, peer, given.pid))
            steps = (
                [each for each in turn.steps if each.record.key == given.key] if turn and given.key else None
            )
        elif began := workspace.sessions.runs.get(str(given.ref)):
            peer.require(began.turn.record)
            end_run(workspace, str(given.ref))
            workspace.flush()
            return {"id": began.turn.record.id, "ref": str(given.ref)}
        else:
            work = refs.resolve(workspace.store, str(given.ref))
            if not isinstance(work, refs.Work):
                raise refs.unknown(str(given.ref))
            peer.require(work.turn)
            turn = open_turns.find(work.turn.id)
            steps = None if work.is_whole or not turn else [s for s in turn.steps if s.id == work.steps[0].id]
        if turn is None or steps == []:
            return {"id": None, "ref": None}
        if steps:
            open_turns.end_step(steps[0])
        else:
            open_turns.end_unmarked()
            if turn.record.ended is None:
                open_turns.end(turn)
        workspace.flush()
        return {"id": turn.record.id, "ref": step_ref(steps[0].id) if steps else turn_ref(turn.record.id)}


def _session_to_end(workspace: Workspace, peer: Peer, pid: int | None) -> str:
    session = workspace.sessions.session_of(pid or peer.pid)
    if session in workspace.open_turns.marked:
        return session
    # `begin --session A` and a bare `end` pair up when there is no doubt which turn is meant.
    runs = {began.turn for began in workspace.sessions.runs.values()}
    others = [
        name for name, turn in workspace.open_turns.marked.items() if turn.is_plain and turn not in runs
    ]
    return others[0] if len(others) == 1 and session is None else session or DEFAULT_SESSION


def end_run(workspace: Workspace, ref: str) -> None:
    """Call with the lock held. Any turn that the command opened and did not close is ended too."""
    open_turns, began = workspace.open_turns, workspace.sessions.runs.pop(ref)
    if began.step:
        if began.step in began.turn.steps:
            open_turns.end_step(began.step)
        return
    open_turns.end_unmarked()
    session = began.turn.record.session
    for turn in list(open_turns.marked.values()):
        if turn is began.turn or turn.record.within == session:
            open_turns.end(turn)


def end_abandoned(workspace: Workspace) -> bool:
    """Ends the runs and turns of claimed processes that have exited. Returns whether there were any."""
    sessions, open_turns = workspace.sessions, workspace.open_turns
    with workspace.lock:
        claims = dict(sessions.claims)
    gone = {pid: claim for pid, claim in claims.items() if processes.start_time(pid) != claim.started}
    if gone:
        workspace.kernel.barrier()
    with workspace.lock:
        sessions.forget_processes()
        claimed = len(sessions.claims) + len(sessions.runs)
        for pid, claim in gone.items():
            if sessions.claims.get(pid) is not claim:
                continue
            for ref in [ref for ref, began in sessions.runs.items() if began.pid == pid]:
                end_run(workspace, ref)
            # Orphans are still known by their process group, for as long as it has members.
            if not _has_members(pid):
                del sessions.claims[pid]
                for session in claim.sessions:
                    turn = open_turns.marked.get(session)
                    if (
                        turn
                        and not turn.is_plain
                        and not any(session in c.sessions for c in sessions.claims.values())
                    ):
                        open_turns.end(turn)
        if ended_any := len(sessions.claims) + len(sessions.runs) < claimed:
            workspace.flush()
    return ended_any


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return processes.describe(group) is None


def checkpoint(workspace: Workspace, peer: Peer, given: params.Checkpoint) -> Checkpoint:
    store, name = workspace.store, given.name
    if name is not None and (refs.is_reserved(name) or not name.strip()):
        raise CowfsError(
            "usage",
            f"a checkpoint cannot be named {name!r}: that reads as a turn",
            "choose a name such as `good`",
        )
    workspace.kernel.barrier()
    with workspace.history_lock, workspace.lock:
        existing = store.checkpoint(name) if name else None
        if existing and not peer.may_see_checkpoint(existing, store.turn(existing.after_turn)):
            raise forbidden(f"the checkpoint {name} belongs to another user or session")
        if given.delete:
            if existing is None:
                raise refs.unknown(name or "")
            store.delete_checkpoint(existing.name)
            record = existing
        else:
            workspace.open_turns.end_unmarked()
            point = workspace.open_turns.point()
            record = Checkpoint(
                name or f"cp{point}", time.time(), point, store.state.next_turn - 1, bool(name), peer.uid
            )
            store.put_checkpoint(record)
            store.put_state()
        workspace.retention.reconsider()
        store.commit_staged()
        workspace.open_turns.announce("checkpoint", record.name)
        return record


def whoami(workspace: Workspace, peer: Peer, given: params.Whoami) -> api.Whoami:
    pid = given.pid or peer.pid
    bypasses = underneath.bypasser(pid, workspace.path, workspace.recorder.tree.root.fd) is not None
    with workspace.lock:
        session = workspace.sessions.session_of(pid)
        turn = workspace.open_turns.marked.get(session or "")
        return {"session": session, "turn": turn.record.id if turn else None, "bypasses": bypasses}
