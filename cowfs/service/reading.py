"""The methods that read history: log, show, diff, cat and stale."""

import base64
import os
from collections.abc import Sequence
from itertools import islice, takewhile
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cowfs import api
from cowfs.errors import CowfsError
from cowfs.history import refs, unmounted
from cowfs.history.deltas import Delta
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version
from cowfs.service import describe, params, patches, selecting
from cowfs.service.marking import session_name
from cowfs.service.workspace import Peer, Workspace, forbidden
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Checkpoint, Step, Summary

_DAMAGED = Summary(0, 0, 0, "none", True)
_MOST_STEPS_COUNTED = 200


def _summary(reader: Reader, work: Work) -> Summary:
    """One damaged turn must not hide the rest of the log."""
    try:
        return reader.summary(work)
    except CowfsError:
        return _DAMAGED


def _steps(reader: Reader, work: Work, counted: bool = True) -> list[api.Step]:
    found = []
    for step in work.steps:
        found.append(entry := describe.step(step, work.turn.session))
        entry["partly_undone"] = reader.attempts.is_partly_undone(Work(work.turn, [step], False))
        if counted:
            is_all = work.is_whole and len(work.steps) == 1
            entry["counts"] = describe.summary_counts(
                _summary(reader, work if is_all else Work(work.turn, [step], False))
            )
    return found


def log(workspace: Workspace, peer: Peer, given: params.Log) -> api.Log:
    paths = workspace.paths(given.paths)
    with workspace.reading() as reader:
        store = reader.store
        works = (
            refs.whole(store, turn)
            for turn in selecting.visible_turns(reader, peer, given.session, given.before or 2**62)
        )
        works = (work for work in works if refs.is_marked(work.turn) or _summary(reader, work).changed)
        works = (work for work in works if not paths or selecting.touches(reader, work, paths))
        chosen = list(islice(works, given.n + 1 if given.n else None))
        more = bool(given.n) and len(chosen) > given.n
        turns = []
        for work in chosen[: given.n or None]:
            summary = _summary(reader, work)
            turns.append(entry := describe.turn(work.turn, work.is_undone))
            entry["counts"], entry["coverage"] = describe.summary_counts(summary), summary.coverage
            entry["partly_undone"] = reader.attempts.is_partly_undone(work)
            if given.steps:
                entry["steps"] = _steps(reader, work)
        restores = []
        for record in selecting.visible_restores(reader, peer, given.session, with_interrupted=True):
            if more and record.after_turn < turns[-1]["id"]:
                break
            work = refs.whole(store, record)
            if record.after_turn < (given.before or 2**62) and (
                not paths or selecting.touches(reader, work, paths)
            ):
                restores.append(describe.restore(work, workspace.is_dead))
                restores[-1]["partly_undone"] = reader.attempts.is_partly_undone(work)
        oldest = turns[-1]["id"] if more else 0
        spans = takewhile(lambda span: span.after_turn >= oldest, unmounted.spans(store))
        checkpoints = [
            describe.checkpoint(each)
            for each in store.checkpoints()
            if (each.pinned or each.point >= store.state.expired_before)
            and (not peer.is_guest or each.uid == peer.uid)
        ]
        return {
            "turns": turns,
            "more": more,
            "restores": restores,
            "checkpoints": checkpoints,
            "unmounted": [
                describe.unmounted(span) for span in spans if span.after_turn < (given.before or 2**62)
            ],
        }


def _subject(
    reader: Reader, peer: Peer, ref: params.Ref
) -> tuple[Work | Checkpoint, list[Step], list[Delta]]:
    """For a checkpoint, all that has changed since."""
    found = selecting.resolve(reader, peer, ref)
    if isinstance(found, Work):
        return found, found.steps, reader.deltas(found.steps)
    steps = [step for work in selecting.everything_since(reader, peer, found.point) for step in work.steps]
    return found, steps, reader.net(list(reader.store.changes(found.point, reader.horizon)))


def _id(found: Work | Checkpoint) -> int | str:
    if isinstance(found, Checkpoint):
        return found.name
    return found.turn.id if found.is_whole and found.turn.id > 0 else found.ref


def _change(workspace: Workspace, delta: Delta) -> api.Change:
    side = delta.new or delta.old
    assert side is not None and delta.kind is not None
    entry: api.Change = {
        "path": os.fsdecode(delta.path),
        "kind": delta.kind,
        "type": describe.file_type(side.version.kind),
    }
    if delta.old and delta.kind == "renamed":
        entry["from"] = os.fsdecode(delta.old.path)
    if delta.old and delta.old.version.kind != S_IFDIR:
        entry["old_size"] = delta.old.version.meta.size
    if delta.new and delta.new.version.kind != S_IFDIR:
        entry["new_size"] = delta.new.version.meta.size
    if any(
        workspace.policy.is_secret(path) for path in {each.path for each in (delta.old, delta.new) if each}
    ):
        entry["secret"] = True
    return entry


def show(workspace: Workspace, peer: Peer, given: params.Show) -> api.Show:
    paths = workspace.paths(given.paths)
    workspace.kernel.barrier()
    with workspace.reading() as reader:
        found, steps, deltas = _subject(reader, peer, given.ref)
        summary, gaps, _ = reader.assess(steps, deltas)
        shown = [delta for delta in reader.within(deltas, paths) if delta.kind]
        counts = describe.counts(delta.kind for delta in shown)
        folded: list[api.Folded] = []
        if given.fold:
            shown, folded = describe.fold(
                shown, lambda delta: (delta.path, delta.kind), lambda _: True, paths
            )
        work = found if isinstance(found, Work) else None
        timed = found if isinstance(found, Checkpoint) else found.turn if found.is_whole else found.steps[0]
        result: api.Show = {
            "id": _id(found),
            "label": work.label if work else "",
            "session": work.turn.session if work else "",
            "marked": work is None or work.turn.kind != "unmarked",
            "started": timed.time if isinstance(timed, Checkpoint) else timed.started,
            "ended": timed.time if isinstance(timed, Checkpoint) else timed.ended,
            "undone": bool(work and work.is_undone),
            "coverage": summary.coverage,
            "gaps": describe.gaps(gaps),
            "counts": counts,
            "steps": _steps(reader, work, len(steps) <= _MOST_STEPS_COUNTED)
            if work and work.turn.id > 0
            else [],
            "changes": [_change(workspace, delta) for delta in describe.page(shown, given)],
            "folded": folded,
            "total": len(shown),
        }
        if work:
            _mark_undone(reader, result, work, describe.page(shown, given))
            if work.turn.id < 0:
                result["outcome"] = describe.outcome(work.turn, workspace.is_dead)
        return result


def _mark_undone(reader: Reader, result: api.Show, work: Work, listed: Sequence[Delta]) -> None:
    result["partly_undone"] = reader.attempts.is_partly_undone(work)
    if result["partly_undone"]:
        undone = {step.id for step in work.steps if step.undone}
        for entry, delta in zip(result["changes"], listed, strict=True):
            if reader.attempts.is_taken_back(delta, undone):
                entry["undone"] = True


def diff(workspace: Workspace, peer: Peer, given: params.Diff) -> api.Diff:
    paths = workspace.paths(given.paths)
    workspace.kernel.barrier()
    with workspace.reading() as reader:
        found, steps, deltas = _subject(reader, peer, given.ref)
        start = max(found.point, min((step.first for step in steps if step.first), default=0))
        pairs = patches.pairs_of_deltas(reader, deltas, reader.within(deltas, paths), start)
        result = patches.render(workspace, reader, peer, pairs, given, paths)
        result["id"] = _id(found)
        return result


def cat(workspace: Workspace, peer: Peer, given: params.Cat) -> api.Bytes:
    named = [given.path] if given.path else given.paths
    if len(named) != 1:
        raise CowfsError("usage", "cat needs one path", "`cowfs cat REF PATH`")
    [path] = workspace.paths(named)
    with workspace.reading() as reader:
        version = _version_at(reader, peer, selecting.resolve(reader, peer, given.ref), path, given.after)
        if version is None:
            raise CowfsError(
                "no_such_path",
                f"{os.fsdecode(path)} did not exist just {'after' if given.after else 'before'} {given.ref}",
                f"`cowfs show {given.ref}` lists what it changed",
            )
        return read_page(reader, peer, version, path, given)


def _version_at(
    reader: Reader, peer: Peer, found: Work | Checkpoint, path: bytes, after: bool
) -> Version | None:
    point = found.point
    if isinstance(found, Work):
        deltas = reader.deltas(found.steps)
        for delta in deltas:
            if (side := delta.new if after else delta.old) and side.path == path:
                return side.version
        if any(side and side.path == path for delta in deltas for side in (delta.old, delta.new)):
            return None
        if after:
            point = max([point, *(step.last + 1 for step in found.steps)])
    if peer.is_guest:
        raise forbidden("you may read only the files that your own turns changed")
    then = Snapshot(reader.store, reader.live, point).find(path)
    return then and then.version


def read_page(reader: Reader, peer: Peer, version: Version, path: bytes, given: params.Read) -> api.Bytes:
    name = os.fsdecode(path) or "."
    if peer.is_guest and version.meta.uid != peer.uid:
        raise forbidden(f"{name} belongs to another user")
    if version.kind not in (S_IFREG, S_IFLNK):
        raise CowfsError(
            "no_such_path", f"{name} was not a regular file", "`cowfs show` lists the files that changed"
        )
    try:
        data = reader.versions.read(version, given.offset, given.length)
    except Unavailable as reason:
        raise CowfsError(
            "unavailable", f"cannot read {name}: {reason}", "`cowfs log PATH` lists its other versions"
        ) from None
    size = version.meta.size
    return {"data": base64.b64encode(data).decode(), "size": size, "eof": given.offset + given.length >= size}


def stale(workspace: Workspace, peer: Peer, given: params.Stale) -> api.Stale:
    store = workspace.store
    result: api.Stale = {"restores": [], "restored": [], "removed": [], "total": 0}
    with workspace.lock:
        session = session_name(workspace, peer, given.session)
        first = store.told(session)
        # A restore that is under way holds the history for long, and a hook must not wait for it.
        if first in (0, store.state.next_restore) or any(turn < 0 for turn in store.state.open):
            return result
    with workspace.reading() as reader:
        newest = (
            next((turn for turn in store.turns() if turn.session == session), None) if peer.is_guest else None
        )
        if peer.is_guest and not (newest and peer.may_see(newest)):
            return result
        first, following = store.told(session), store.state.next_restore
        records = (store.turn(-number) for number in range(first, following))
        works = [
            refs.whole(store, record)
            for record in records
            if record and not record.expired and record.kind != "rollback" and record.agent != session
        ]
        works = [
            work for work in works if peer.may_see(work.turn) or selecting.is_of_session(work.turn, session)
        ]
        exists = _paths_restored(reader, works) if workspace.settings.notices else {}
        with workspace.lock:
            store.put_told(session, following)
            workspace.flush()
        if exists:
            result["restores"] = [describe.restore(work) for work in works]
            for path in sorted(exists)[: given.limit]:
                result["restored" if exists[path] else "removed"].append(os.fsdecode(path))
            result["total"] = len(exists)
        return result


def _paths_restored(reader: Reader, works: Sequence[Work]) -> dict[bytes, bool]:
    """Each path that differs for all of them together, and whether it exists now."""
    exists: dict[bytes, bool] = {}
    for delta in reader.deltas([step for work in works for step in work.steps]):
        for side, is_there in ((delta.old, False), (delta.new, True)):
            if side and delta.kind and (side.version.kind != S_IFDIR or delta.kind == "renamed"):
                top, inside_git, _ = (b"/" + side.path).partition(b"/.git/")
                path = (top + b"/.git")[1:] if inside_git else side.path
                exists[path] = exists.get(path, False) or is_there or bool(inside_git)
    return exists
