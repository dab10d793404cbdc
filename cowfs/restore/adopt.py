"""The `adopt` command, which applies a fork's changes to the workspace as one turn.

It plans the undo of the turn that history/fork_history.py imagines. Unlike a restore, it is recorded as a
marked turn, so that `undo` takes it back. Like a restore, it is rolled back if it is interrupted.
"""

import hashlib
import os
from collections.abc import Sequence
from stat import S_IFDIR

from msgspec.structs import replace

from cowfs.capture.kernel import Touched
from cowfs.capture.turns.open_turns import OpenTurn, turn_ref
from cowfs.errors import CowfsError
from cowfs.forks.records import Fork, Forks
from cowfs.history.fork_changes import ForkView
from cowfs.history.fork_history import ForkHistory, real_version
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.protocol import api, params
from cowfs.restore import on_restore, perform, report, transaction
from cowfs.restore.plan import Plan, RestoreOptions
from cowfs.restore.planning.planner import make_plan
from cowfs.restore.preview import pairs_of_plan
from cowfs.restore.scopes import Request, Scope
from cowfs.retention.expiry import mark_secret
from cowfs.review import patches, stakes
from cowfs.review.forks import view_of
from cowfs.workspace.workspace import Peer, Workspace


def adopt(workspace: Workspace, peer: Peer, given: params.Adopt) -> api.Report:
    perform.require_allowed(peer, given)
    forks = Forks(workspace.store.directory)
    fork = forks.get(given.name)
    if forks.is_in_use(fork) and not (given.even_if_busy or given.force or given.dry_run):
        raise CowfsError(
            "busy",
            f"the fork {fork.name} is busy: a command is still running in it; nothing was changed",
            "stop the command or wait for it, or pass `--even-if-busy`",
        )
    paths = workspace.paths(given.paths)
    label = f"adopt {perform.naming(paths)} of fork {fork.name}" if paths else f"adopt fork {fork.name}"
    request = Request("adopt", label, [], paths, session=f"fork:{fork.name}", fork=fork.name)
    with perform.restoring(workspace, given) as (reader, touched):
        result = _adopt(workspace, reader, peer, given, fork, request, touched)
    if result["ref"]:
        result["notes"] += on_restore.run(workspace.settings.on_restore, workspace.path, result)
    return result


def _adopt(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    given: params.Adopt,
    fork: Fork,
    request: Request,
    touched: list[Touched],
) -> api.Report:
    view = view_of(workspace, reader, fork)
    history = ForkHistory(reader, view)
    everything = history.net(history.imagined)
    chosen = _within(history, everything, request)
    scope = Scope(history.imagined, everything, everything, chosen, kept=history.since_the_base())
    options = RestoreOptions(given.merge, given.skip_conflicts, given.force, given.keep_times)
    plan = make_plan(workspace, history, options, request, scope)
    result = report.of_plan(workspace, history, peer, replace(given, patch=False), request, scope, plan)
    # What a turn overwrites is in the history, and not in the quarantine.
    result["quarantined"], result["quarantined_total"] = [], 0
    result["plan"] = result["plan"] and _fingerprint(result["plan"], chosen)
    perform.require_expected_plan(given, result)
    result["notes"] += [
        {"path": path, "reason": "the fork changed this hook or setting, which can make git run a program"}
        for path in stakes.git_settings(everything, chosen)
    ]
    if given.patch:
        _add_patch(workspace, reader, peer, given, plan, result)
    if plan.conflicts and not (given.skip_conflicts or given.force):
        result["outcome"] = "conflict"
    elif not plan.actions:
        result["outcome"] = "partial" if report.leaves_some(result) else "nothing"
    elif not given.dry_run:
        disguised = _disguised_secrets(workspace, view)
        turn = _begin(workspace, peer, given, request)
        applier = transaction.apply(
            workspace, history, turn, plan, [], given.keep_times, peer.progress, touched
        )
        perform.require_whole_units(plan, applier)
        _keep_secret(workspace, reader, disguised)
        report.amend(result, given, plan, applier, turn_ref(turn.record.id))
        result["quarantined_total"] = 0
        transaction.finish(workspace, turn)
    return result


def _disguised_secrets(workspace: Workspace, view: ForkView) -> list[bytes]:
    """The ordinary paths at which the fork has a secret file's contents."""
    written = (
        (each.location.path, each.version.file) for each in view.changes if each.location and each.version
    )
    return [
        path for path, file in written if file and file.is_secret and not workspace.policy.is_secret(path)
    ]


def _keep_secret(workspace: Workspace, reader: Reader, paths: Sequence[bytes]) -> None:
    """Marks those of the files that have just been written, since no record says where they came from."""
    oids = [entry.node.oid for entry in map(reader.live.at_path, paths) if entry and entry.node.oid]
    written = [oid for oid in oids if (known := workspace.store.object(oid)) and known.last >= reader.horizon]
    mark_secret(workspace.store, workspace.lock, written)


def _within(history: ForkHistory, deltas: Sequence[Delta], request: Request) -> Sequence[Delta]:
    """The deltas under the named paths, and those that make the directories above them."""
    if not request.paths:
        return deltas
    for path in request.paths:
        if not history.within(deltas, [path]):
            message = f"the fork {request.fork} did not change {os.fsdecode(path) or '.'}"
            raise CowfsError("no_such_path", message, f"`cowfs show --fork {request.fork}` lists its changes")
    chosen = set(history.within(deltas, request.paths))
    for delta in deltas:
        is_new_directory = delta.old and delta.old.version.kind == S_IFDIR and delta.kind != "metadata"
        if is_new_directory and any(path.startswith(delta.path + b"/") for path in request.paths):
            chosen.add(delta)
    return [delta for delta in deltas if delta in chosen]


def _fingerprint(of_plan: str, deltas: Sequence[Delta]) -> str:
    """Extends a plan's hash, so that it also differs once the fork's files have changed."""
    metas = (delta.old.version.meta for delta in deltas if delta.old)
    stamps = [(meta.ino, meta.ctime, meta.size) for meta in metas]
    return hashlib.sha256(repr((of_plan, stamps)).encode()).hexdigest()[: len(of_plan)]


def _add_patch(
    workspace: Workspace, reader: Reader, peer: Peer, given: params.Adopt, plan: Plan, result: api.Report
) -> None:
    pairs = [
        pair._replace(new=pair.new and pair.new._replace(version=real_version(pair.new.version)))
        for pair in pairs_of_plan(reader, plan.actions)
    ]
    diff = patches.render(workspace, reader, peer, pairs, given)
    result["patch"], result["files"], result["next"] = diff["patch"], diff["files"], diff["next"]


def _begin(workspace: Workspace, peer: Peer, given: params.Adopt, request: Request) -> OpenTurn:
    """Opens the turn. It has a session of its own, so that it does not end a turn that the caller is in."""
    with workspace.lock:
        sessions, open_turns = workspace.sessions, workspace.open_turns
        own = sessions.session_of(peer.pid)
        within = given.session or own or ""
        turn = open_turns.begin("marked", request.label, request.session, peer.uid, within=within)
        turn.record.adopts = request.fork
        workspace.store.put_turn(turn.record)
        # Protected paths bind an agent that adopts a fork, but not the user.
        turn.is_agents = bool(given.agent) or (peer.pid not in sessions.claims and own in open_turns.marked)
        return turn
