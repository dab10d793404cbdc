"""Turns a harness's hook events into one turn for each prompt and one step for each tool call.

This is the `follow` method. A harness may never send the event that ends a call or a prompt, and the work on
one prompt may stop and start several times, so some ends have to be inferred.
"""

import os
import time
from itertools import islice
from math import inf
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from cowfs.capture.turns.interrupts import Harness, Transcript
from cowfs.capture.turns.open_turns import OpenStep, OpenTurn, step_ref
from cowfs.linux import pids, processes
from cowfs.protocol import params
from cowfs.protocol.params import Name
from cowfs.store.records import Turn
from cowfs.workspace import marking
from cowfs.workspace.workspace import Peer, Workspace

_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"fish", b"ksh", b"zsh")
_TURNS_SEARCHED = 100
_HISTORY_TIMEOUT_SECONDS = 2
_SPAWN_SECONDS = 1  # A command that was announced this long ago has started, unless it awaits permission.


class Follow(params.Params, kw_only=True):
    event: Literal["start", "prompt", "wake", "call", "result", "batch", "pause", "stop"]
    session: Name
    subagent: Name = ""
    label: str = ""
    key: Name = ""  # of the call
    prompt_key: Name = ""
    paths: list[str] = msgspec.field(default_factory=list)
    tasks: list[Name] = msgspec.field(default_factory=list)
    transcript: Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]*$")] = ""
    env: Annotated[str, Meta(max_length=1000)] = ""
    reports_interrupts: bool = False


class Followed(TypedDict):
    ref: str | None  # the step that a `result` ended
    bypasses: bool
    ended: NotRequired[int]  # the turn that this event ended


def follow(workspace: Workspace, peer: Peer, given: Follow) -> Followed:
    followed: Followed = {"ref": None, "bypasses": False}
    pid = _harness_above(peer.pid)
    with workspace.lock:
        turn = marking.open_turn(workspace, peer, given.session)
        harness = workspace.sessions.harnesses.get(given.session)
    if harness is None or harness.pid != pid:
        harness = Harness(pid)
    if pid and (given.event in ("start", "prompt") or (given.event == "call" and not turn)):
        followed["bypasses"] = marking.whoami(workspace, peer, params.Whoami(pid=pid))["bypasses"]
    if given.event in ("prompt", "wake", "call"):
        _open(workspace, peer, given, harness, turn)
    elif turn and given.event != "start":
        followed["ref"] = _close(workspace, peer, given, harness, turn)
    if turn and turn.record.ended:
        followed["ended"] = turn.record.id
    harness.last_event = time.time()
    return followed


def _harness_above(hook: int) -> int:
    """The nearest ancestor that is not the `sh -c` through which the harness started its hook.

    Returns 0 if the hook is in a pid namespace that the daemon cannot see. Its writes then have pid 0 too.
    """
    pid = 0
    for process in islice(processes.lineage(hook), 1, None):
        pid = process.pid
        program, *arguments = pids.command_line(pid)
        options = [word for word in arguments if word[:1] == b"-" and word[1:].isalpha()]
        if os.path.basename(program) not in _SHELLS or not any(b"c" in option for option in options):
            break
    return pid


def _open(workspace: Workspace, peer: Peer, given: Follow, harness: Harness, turn: OpenTurn | None) -> None:
    pid, label = harness.pid or None, given.label
    is_new = given.event == "prompt"
    if (
        given.event == "call"
        and turn
        and given.prompt_key not in ("", turn.record.key)
        and not given.subagent
    ):
        # Claude Code sends no prompt event for a `!` command, so a call may be the first sign of a new turn.
        is_new = bool(harness.transcript and harness.transcript.interrupted_at() < inf)
    elif turn is None and not is_new:
        last = _last_turn(workspace, peer, given.session)
        continues = given.event == "wake" or given.subagent or (last and last.key == given.prompt_key != "")
        is_new = not (last and continues and _reopen(workspace, peer, last.id, pid))
        label = last.label if last and continues else label
    if is_new:
        opening = params.Begin(
            label=label, session=given.session, pid=pid, key=given.prompt_key, env=given.env
        )
        marking.begin(workspace, peer, opening, from_hook=True)
        harness.may_be_in_a_call, harness.subagents = False, {}
        harness.earlier_tasks = set(harness.tasks)
    if given.transcript and not (given.subagent or given.reports_interrupts):
        harness.transcript = Transcript(given.transcript, peer.uid, workspace.kernel.serves)
    if given.event == "call":
        call = params.Step(
            label=given.label, session=given.session, pid=pid, key=given.key, paths=given.paths
        )
        marking.step(workspace, peer, call, from_hook=True)
        harness.announces_commands = not given.reports_interrupts
    with workspace.lock:
        harness.forget_processes()
        workspace.sessions.background.note_id(given.session.encode(errors="replace"), given.session)
        if pid in workspace.sessions.claims:
            workspace.sessions.harnesses[given.session] = harness
        turn = workspace.open_turns.marked.get(given.session)
        if turn and given.event == "wake":
            turn.record.key = given.prompt_key
        elif turn and given.event == "call" and (step := _step_with_key(turn, given.key)):
            harness.subagents[step.id] = given.subagent
            # No harness runs a file tool beside a command, or beside another on the same file.
            for earlier in _steps_of(turn, harness, given.subagent):
                if (
                    earlier is not step
                    and earlier.names
                    and (not step.names or {*step.names} & {*earlier.names})
                ):
                    workspace.open_turns.end_step(earlier)
        workspace.flush()


def _last_turn(workspace: Workspace, peer: Peer, session: str) -> Turn | None:
    with workspace.lock:
        recent = islice(workspace.store.turns(), _TURNS_SEARCHED)
        mine = (turn for turn in recent if turn.session == session and turn.kind == "marked")
        return next(filter(peer.may_see, mine), None)


def _reopen(workspace: Workspace, peer: Peer, number: int, pid: int | None) -> bool:
    """Reopens an ended turn, and returns whether it did.

    It refuses if a restore has run since, because a turn that was undone must stay undone.
    """
    if not workspace.history_lock.acquire(timeout=_HISTORY_TIMEOUT_SECONDS):
        return False
    try:
        started = marking.start_time(peer, pid)
        workspace.kernel.barrier()
        with workspace.lock:
            record, restore = workspace.store.turn(number), next(workspace.store.restores(), None)
            if record is None or record.expired:
                return False
            if record.session in workspace.open_turns.marked:
                return True  # A parallel call was first.
            if record.ended is None or (restore and restore.started >= record.ended):
                return False
            turn = workspace.open_turns.reopen(record)
            turn.is_guests, turn.is_plain = peer.is_guest, not pid
            if pid:
                workspace.sessions.claim(pid, started, record.session)
            return True
    finally:
        workspace.history_lock.release()


def _step_with_key(turn: OpenTurn, key: str) -> OpenStep | None:
    return next((step for step in turn.steps if step.record.key == key), None)


def _steps_of(turn: OpenTurn, harness: Harness, subagent: str) -> list[OpenStep]:
    """The open tool calls of one subagent ("" for the main agent), oldest first."""
    calls = [step for step in turn.steps if step.record.key and not step.pid]
    return [step for step in calls if harness.subagents.get(step.id, "") == subagent]


def _close(workspace: Workspace, peer: Peer, given: Follow, harness: Harness, turn: OpenTurn) -> str | None:
    if given.event == "pause" and not given.subagent:
        harness.tasks = set(given.tasks)
    # A server that an earlier prompt started would otherwise keep every later turn open.
    is_waiting = given.event == "pause" and harness.tasks - harness.earlier_tasks
    if given.event in ("pause", "stop") and not (given.subagent or is_waiting):
        marking.end(workspace, peer, params.End(session=given.session))
        return None
    with workspace.lock:
        calls = _steps_of(turn, harness, given.subagent)
        finished = _step_with_key(turn, given.key) if given.event == "result" and given.key else None
    if given.event == "result":
        calls = [*_abandoned_calls(calls, finished, harness, peer), finished] if finished else []
    if calls:
        workspace.kernel.barrier()
        with workspace.lock:
            for step in calls:
                if step in turn.steps:
                    workspace.open_turns.end_step(step)
            workspace.flush()
    return step_ref(finished.id) if finished else None


def _abandoned_calls(
    calls: list[OpenStep], finished: OpenStep, harness: Harness, peer: Peer
) -> list[OpenStep]:
    """The earlier calls that must have been denied or have failed, as no running process can be theirs."""
    begun_by = finished.record.started if finished.last_write else time.time() - _SPAWN_SECONDS
    earlier = [step for step in calls if step.id < finished.id and step.record.started <= begun_by]
    if all(step.names for step in earlier):
        return earlier
    this_hook = {process.pid for process in processes.lineage(peer.pid)}
    starts = [pids.started_at(pid) for pid in pids.children(harness.pid) if pid not in this_hook]
    newest = max(starts, default=0) + pids.TICK_SECONDS if harness.pid else inf
    idle = [step for step in earlier if step.names or newest < step.record.started]
    harness.may_be_in_a_call |= not all(step.names for step in idle)
    return idle
