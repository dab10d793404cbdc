"""Finds the processes that undone work started and left running. They may write into the restored tree."""

from collections.abc import Sequence

from cowfs.capture.turns.background import Ancestor, ancestors, command_times, started_during
from cowfs.history import refs
from cowfs.history.refs import Work
from cowfs.linux import pids, processes
from cowfs.linux.open_files.holders import other_processes
from cowfs.protocol import api
from cowfs.review.masking import masked_at_once
from cowfs.store.records import Step, Turn
from cowfs.text.notices import shortened
from cowfs.workspace.workspace import Peer, Workspace

_MOST_NAMED = 20


def add_to_report(workspace: Workspace, peer: Peer, works: Sequence[Work], result: api.Report) -> None:
    """Call while changes are not paused: reading /proc can wait for a process that the pause holds."""
    result["running"] = running = _left_running(workspace, peer, works)[:_MOST_NAMED]
    result["notes"] += [
        {
            "path": "",
            "reason": f"process {each['pid']} ({shortened(each['command'])}), which turn {each['turn']} "
            f"started, is still running and may change files again; `kill {each['pid']}` stops it",
        }
        for each in running
    ]


def _left_running(workspace: Workspace, peer: Peer, works: Sequence[Work]) -> list[api.Running]:
    sessions = workspace.sessions
    with workspace.lock:
        traceable = {name for claim in sessions.claims.values() for name in claim.sessions}
        traceable.update(sessions.background.session_ids.values())
        spans = [pair for work in works if work.turn.session in traceable for pair in _spans(workspace, work)]
        roots = set(sessions.claims)
        keepers = {pid: sessions.claims[pid].run for pid in roots if sessions.outlives_its_run(pid)}
    if not spans:
        return []
    whole = {turn.id: turn for turn, span in spans if span is turn and turn.kind == "run"}
    callers = {process.pid for process in processes.lineage(peer.pid)}
    found: dict[int, Turn] = {}
    for pid in set(other_processes()) - roots - callers:
        process = Ancestor(pid, pids.started_at(pid), "")
        turns = [turn for turn, span in spans if started_during(process, span)]
        owners = _sessions_of(workspace, pid) if turns else ()
        if turn := next((each for each in turns if each.session in owners), None):
            found[pid] = turn
    for keeper, number in keepers.items():
        if number in whole:
            found.update((pid, whole[number]) for pid in pids.children(keeper) if pid not in callers)
    running: list[api.Running] = []
    for pid, turn in sorted(found.items()):
        lineage = ancestors(pid, roots)
        # Only the topmost process is named, not its children. One that has exited has no start time.
        if lineage and lineage[-1].started and not any(each.pid in found for each in lineage[:-1]):
            command = masked_at_once(workspace, lineage[-1].command)
            running.append({"pid": pid, "command": command, "turn": turn.id})
    return running


def _spans(workspace: Workspace, work: Work) -> list[tuple[Turn, Turn | Step]]:
    """The turn or steps during which the work's commands ran. Those that have not ended are left out."""
    turn = workspace.store.turn(work.turn.started_by or work.turn.id)
    if turn is None or not refs.is_marked(turn):
        return []
    is_whole = work.is_whole or work.turn.started_by
    spans = command_times(turn, workspace.store.steps(turn.id)) if is_whole else work.steps
    return [(turn, span) for span in spans if span.ended]


def _sessions_of(workspace: Workspace, pid: int) -> tuple[str, ...]:
    environment = processes.environment(pid)
    with workspace.lock:
        return workspace.sessions.owner(pid).sessions or workspace.sessions.background.sessions_in(
            environment
        )
