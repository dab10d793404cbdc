"""The methods that read history: show, diff, cat and stale."""

import base64
import os
from collections.abc import Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cowfs.capture.policy import UNCERTAIN
from cowfs.errors import CowfsError
from cowfs.history import displayed_changes, refs
from cowfs.history.git.events import events_of
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under, unrecorded
from cowfs.history.refs import Work
from cowfs.history.secret_files import SecretFiles
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version
from cowfs.protocol import api, params
from cowfs.review import collapsed, concurrent_changes, describe, file_pairs, patches, selection, targets
from cowfs.review.path_filter import PathFilter
from cowfs.review.targets import Subject
from cowfs.rpc.turns import session_name
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Gap, Summary
from cowfs.workspace.workspace import Peer, Workspace, forbidden

_DAMAGED = Summary(0, 0, 0, "none", True)
_MOST_STEPS_COUNTED = 200


def summary_of(reader: Reader, work: Work) -> Summary:
    """One damaged turn must not hide the rest of the log."""
    try:
        return reader.summary(work)
    except CowfsError:
        return _DAMAGED


def steps_of(reader: Reader, work: Work, counted: bool = True) -> list[api.Step]:
    found = []
    for step in work.steps:
        found.append(entry := describe.step(step, work.turn.session))
        entry["partly_undone"] = reader.attempts.is_partly_undone(Work(work.turn, [step], False))
        if counted:
            is_all = work.is_whole and len(work.steps) == 1
            entry["counts"] = describe.summary_counts(
                summary_of(reader, work if is_all else Work(work.turn, [step], False))
            )
    return found


def _change(secrecy: SecretFiles, delta: Delta) -> api.Change:
    side = delta.new or delta.old
    assert side is not None and delta.kind is not None
    entry: api.Change = {
        "path": os.fsdecode(delta.path),
        "kind": delta.kind,
        "type": describe.file_type(side.version.kind),
    }
    if delta.old:
        entry["old_mode"] = describe.mode(delta.old.version.meta)
        if delta.kind == "renamed" or delta.old.path != delta.path:
            entry["from"] = os.fsdecode(delta.old.path)
        if delta.old.version.kind != S_IFDIR:
            entry["old_size"] = delta.old.version.meta.size
    if delta.new:
        entry["new_mode"] = describe.mode(delta.new.version.meta)
        if delta.new.version.kind != S_IFDIR:
            entry["new_size"] = delta.new.version.meta.size
    if isinstance(delta, displayed_changes.Replacing):
        entry["replaced"] = True
    if any(secrecy.covers(each.path, each.version) for each in (delta.old, delta.new) if each):
        entry["secret"] = True
    return entry


def show(workspace: Workspace, peer: Peer, given: params.Show) -> api.Show:
    paths = workspace.paths(given.paths)
    workspace.kernel.barrier()
    with workspace.reading() as reader:
        subject = targets.resolve(reader, peer, given.ref, given.session)
        steps, deltas = subject.steps, subject.deltas(reader)
        summary, gaps, _ = reader.assess(steps, deltas)
        path_filter = PathFilter(reader, workspace.path, given.no_ignored)
        shown = path_filter.told(deltas, paths, subject.first_change)
        counts = describe.counts(displayed_changes.kinds(shown))
        folded: list[api.Folded] = []
        if given.fold:
            shown, folded = describe.fold(
                shown, lambda delta: (delta.path, delta.kind), lambda _: True, paths
            )
        if given.fold_more:
            shown, more = collapsed.fold(workspace, path_filter.ignores, shown, paths)
            folded += more
        work = subject.works[0] if subject.is_single else None
        listed = describe.page(shown, given)
        secrecy = SecretFiles(reader, workspace.policy.is_secret)
        result: api.Show = {
            "id": subject.id,
            "label": work.label if work else "",
            "session": work.turn.session if work else given.session or "",
            "marked": work is None or work.turn.kind != "unmarked",
            "started": subject.started,
            "ended": subject.ended,
            "undone": bool(work and work.is_undone),
            "coverage": summary.coverage,
            "gaps": describe.gaps(gaps),
            "counts": counts,
            "steps": steps_of(reader, work, len(steps) <= _MOST_STEPS_COUNTED)
            if work and work.turn.id > 0
            else [],
            "changes": [_change(secrecy, delta) for delta in listed],
            "folded": folded,
            "total": len(shown),
            "refused": describe.refusals(steps),
            "git": events_of(reader, deltas, paths, taking_back=bool(work and work.turn.id < 0)),
        }
        for entry, delta in zip(result["changes"], listed, strict=True) if given.mark_ignored else ():
            if path_filter.is_ignored(delta):
                entry["ignored"] = True
        result["meanwhile"] = concurrent_changes.changes_during(workspace, reader, peer, subject.works, paths)
        if work:
            describe.add_writers(result, work.turn, None if work.is_whole else work.steps[0])
            _mark_undone(reader, result, work, listed)
            if work.turn.id < 0:
                result["outcome"] = describe.outcome(work.turn, workspace.is_dead)
        else:
            result["turns"] = list(dict.fromkeys(each.turn.id for each in subject.works if each.turn.id > 0))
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
        subject = targets.resolve(reader, peer, given.ref, given.session)
        return diff_of(workspace, reader, peer, subject, paths, given)


def diff_of(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    subject: Subject,
    paths: Sequence[bytes],
    given: params.Diff,
) -> api.Diff:
    path_filter = PathFilter(reader, workspace.path, given.no_ignored)
    # Pairing every file again for each page would take quadratic time.
    steps = [(step.id, step.last) for step in subject.steps]
    key = (steps, subject.start, subject.end, list(paths), given.fold, given.no_ignored, given.no_undone)
    kept = workspace.recent.listing
    if given.offset and kept and kept[0] == key:
        listed: patches.Listing = kept[1]
    else:
        deltas = subject.standing_deltas(reader) if given.no_undone else subject.deltas(reader)
        start = subject.first_change
        found = file_pairs.of_deltas(
            reader, deltas, path_filter.chosen(deltas, paths, start), start, path_filter.passes
        )
        listed = patches.listing(found, given, paths)
    result = patches.page(workspace, reader, peer, listed, given)
    if result["next"] is not None and not (kept and kept[1] is listed):
        # A node is held only for as long as the query that met it.
        is_of_records = not any(
            file and file.version.node for pair in listed[0] for file in (pair.old, pair.new)
        )
        workspace.recent.listing = (key, listed) if is_of_records else None
    result["id"] = subject.id
    result["gaps"] = describe.gaps(_unrecorded_in(subject, paths, path_filter))
    if result["gaps"] and not given.stat:
        result["outcome"] = "partial"
    for file in result["files"] if given.mark_ignored else ():
        if path_filter.ignores.matches(os.fsencode(file["path"])):
            file["ignored"] = True
    return result


def _unrecorded_in(subject: Subject, paths: Sequence[bytes], path_filter: PathFilter) -> dict[str, Gap]:
    """The gaps that may hold a change which was asked for. A gap names only its first few paths."""
    return {
        reason: gap
        for reason, gap in unrecorded(subject.steps).items()
        if reason not in UNCERTAIN
        and (
            gap.count > len(gap.paths)
            or any((not paths or is_under(path, paths)) and path_filter.passes(path) for path in gap.paths)
        )
    }


def cat(workspace: Workspace, peer: Peer, given: params.Cat) -> api.Bytes:
    named = [given.path] if given.path else given.paths
    if len(named) != 1:
        raise CowfsError("usage", "cat needs one path", "`cowfs cat REF PATH`")
    [path] = workspace.paths(named)
    with workspace.reading() as reader:
        version = _version_at(reader, peer, targets.resolve(reader, peer, given.ref), path, given.after)
        if version is None:
            raise CowfsError(
                "no_such_path",
                f"{os.fsdecode(path)} did not exist just {'after' if given.after else 'before'} {given.ref}",
                f"`cowfs show {given.ref}` lists what it changed",
            )
        return read_page(reader, peer, version, path, given)


def _version_at(reader: Reader, peer: Peer, subject: Subject, path: bytes, after: bool) -> Version | None:
    if not subject.is_a_point:
        deltas = subject.deltas(reader)
        for delta in deltas:
            if (side := delta.new if after else delta.old) and side.path == path:
                return side.version
        if any(side and side.path == path for delta in deltas for side in (delta.old, delta.new)):
            return None
    if peer.is_guest:
        raise forbidden("you may read only the files that your own turns changed")
    then = Snapshot(reader.store, reader.live, subject.point(reader, after)).find(path)
    return then and then.version


def read_page(reader: Reader, peer: Peer, version: Version, path: bytes, given: params.Read) -> api.Bytes:
    name = os.fsdecode(path) or "."
    if peer.is_guest and version.meta.uid != peer.uid:
        raise forbidden(f"{name} belongs to another user")
    if version.kind == S_IFDIR:
        raise CowfsError(
            "no_such_path",
            f"{name} is a directory",
            "name a file in it; `cowfs checkout REF DIR` writes out the whole tree as it was",
        )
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
            work
            for work in works
            if peer.may_see(work.turn)
            or (selection.is_of_session(work.turn, session) and peer.is_in_scope(work.turn))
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
            steps = [step for work in works for step in work.steps]
            result["git"] = events_of(reader, reader.deltas(steps), taking_back=True)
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
