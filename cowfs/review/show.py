"""The methods `show`, `diff` and `cat`."""

import base64
import os
from collections.abc import Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cowfs.errors import CowfsError
from cowfs.history import displayed_changes
from cowfs.history.git.copies import GitCopies
from cowfs.history.git.events import events_of
from cowfs.history.net_changes import Delta
from cowfs.history.partial_undos import hunk_id
from cowfs.history.reader import Reader, is_under, unrecorded
from cowfs.history.rebuildable import Rebuildable
from cowfs.history.refs import Work
from cowfs.history.secret_files import SecretFiles
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version
from cowfs.protocol import api, params
from cowfs.review import collapsed, concurrent_changes, describe, file_pairs, patches, stakes, targets
from cowfs.review.path_filter import PathFilter
from cowfs.review.summaries import summary_or_damaged
from cowfs.review.targets import Target
from cowfs.review.text_filter import TextFilter
from cowfs.review.undone_hunks import without_undone_hunks
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import UNCERTAIN
from cowfs.store.records import Gaps
from cowfs.workspace.workspace import Peer, Workspace, forbidden

_MOST_STEPS_COUNTED = 200
_FEWEST_ONLY_COPIES = 20


def steps_of(reader: Reader, work: Work, counted: bool = True) -> list[api.Step]:
    found = []
    for step in work.steps:
        found.append(entry := describe.step(step, work.turn.session))
        entry["partly_undone"] = reader.attempts.is_partly_undone(Work(work.turn, [step], False))
        if counted:
            is_all = work.is_whole and len(work.steps) == 1
            entry["counts"] = describe.summary_counts(
                summary_or_damaged(reader, work if is_all else Work(work.turn, [step], False))
            )
    return found


def change_entry(secrecy: SecretFiles, delta: Delta) -> api.Change:
    side = delta.new or delta.old
    assert side is not None and delta.kind is not None
    entry: api.Change = {
        "path": os.fsdecode(delta.path),
        "kind": delta.kind,
        "type": describe.file_type(side.version.kind),
    }
    if delta.old:
        entry["old_mode"] = describe.mode(delta.old.version.meta)
        if delta.old.version.kind != side.version.kind:
            entry["old_type"] = describe.file_type(delta.old.version.kind)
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
    if delta.kind == "renamed" and delta.rewritten:
        entry["edited"] = True
    if any(secrecy.covers(each.path, each.version) for each in (delta.old, delta.new) if each):
        entry["secret"] = True
    return entry


def show(workspace: Workspace, peer: Peer, given: params.Show) -> api.Show:
    paths = workspace.paths(given.paths)
    workspace.kernel.barrier()
    with workspace.reading() as reader:
        target = targets.resolve(reader, peer, given.ref, given.session)
        steps, deltas = target.steps, target.deltas(reader)
        summary, gaps, _ = reader.assess(steps, deltas)
        path_filter = PathFilter(reader, workspace.path, given.no_ignored)
        shown = unfolded = path_filter.displayed(deltas, paths, target.first_change)
        text_filter = TextFilter(peer, given.search or "", searches_git=bool(paths))
        if given.search:
            shown = [delta for delta in shown if text_filter.passes(reader.versions, delta)]
        counts = describe.counts(displayed_changes.kinds(shown))
        summarised: list[api.Folded] = []
        if given.fold:
            shown, summarised = describe.collapse(shown, collapsed.path_and_kind, lambda _: True, paths)
        if given.fold_more:
            shown, more = collapsed.collapse_by_settings(workspace, path_filter.ignores, shown, paths)
            summarised += more
        work = target.works[0] if target.is_single else None
        listed = describe.page(shown, given)
        secrecy = SecretFiles(reader, workspace.policy.is_secret)
        result: api.Show = {
            "id": target.id,
            "label": work.label if work else "",
            "session": work.turn.session if work else given.session or "",
            "marked": work is None or work.turn.kind != "unmarked",
            "started": target.started,
            "ended": target.ended,
            "undone": bool(work and work.is_undone),
            "coverage": summary.coverage,
            "gaps": describe.gaps(gaps),
            "counts": counts,
            "steps": steps_of(reader, work, len(steps) <= _MOST_STEPS_COUNTED)
            if work and work.turn.id > 0
            else [],
            "changes": [change_entry(secrecy, delta) for delta in listed],
            "folded": summarised,
            "total": len(shown),
            "refused": describe.refusals(steps),
            "git": events_of(reader, deltas, paths, taking_back=bool(work and work.turn.id < 0)),
        }
        if not given.offset:
            result["dropped_commits"] = stakes.dropped_commits(result["git"])
            result["git_settings"] = stakes.git_settings(deltas, unfolded)
        if given.only_copies and not given.offset:
            git = GitCopies(reader, workspace.path, path_filter.ignores, deltas)
            _add_only_copies(result, stakes.only_copies(reader, git, deltas, unfolded), given.limit)
        for entry, delta in zip(result["changes"], listed, strict=True) if given.mark_ignored else ():
            if path_filter.is_ignored(delta):
                entry["ignored"] = True
        if given.search:
            result["unsearched"] = describe.problems(text_filter.unsearched.items())
        if given.mark_rebuildable:
            rebuildable = Rebuildable(reader, reader.changes(steps))
            for entry, delta in zip(result["changes"], listed, strict=True):
                if rebuildable.tree_of(delta.path, entry["type"] == "directory"):
                    entry["rebuildable"] = True
        result["meanwhile"] = concurrent_changes.changes_during(workspace, reader, peer, target.works, paths)
        if work:
            describe.add_writers(result, work.turn, None if work.is_whole else work.steps[0])
            _mark_undone(reader, result, work, listed)
            if work.turn.id < 0:
                result["outcome"] = describe.outcome(work.turn, workspace.is_dead)
        else:
            result["turns"] = list(dict.fromkeys(each.turn.id for each in target.works if each.turn.id > 0))
        return result


def _add_only_copies(result: api.Show, found: list[api.OnlyCopy], limit: int | None) -> None:
    result["only_copies"] = found[: None if limit is None else max(limit, _FEWEST_ONLY_COPIES)]
    deleted = sum(each["kind"] == "deleted" for each in found)
    result["only_copies_counts"] = {"deleted": deleted, "overwritten": len(found) - deleted}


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
        target = targets.resolve(reader, peer, given.ref, given.session)
        return diff_of(workspace, reader, peer, target, paths, given)


def diff_of(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    target: Target,
    paths: Sequence[bytes],
    given: params.Diff,
) -> api.Diff:
    path_filter = PathFilter(reader, workspace.path, given.no_ignored)
    # Pairing every file again for each page would take quadratic time.
    steps = [(step.id, step.last) for step in target.steps]
    key = (steps, target.start, target.end, list(paths), given.fold, given.no_ignored, given.no_undone)
    kept = workspace.recent.listing
    if given.offset and kept and kept[0] == key:
        listed: patches.Listing = kept[1]
    else:
        deltas = target.deltas_not_undone(reader) if given.no_undone else target.deltas(reader)
        start = target.first_change
        found = file_pairs.of_deltas(
            reader, deltas, path_filter.chosen(deltas, paths, start), start, path_filter.passes
        )
        if given.no_undone:
            found = without_undone_hunks(reader, target.steps, found)
        listed = patches.listing(found, given, paths)
    result = patches.page(workspace, reader, peer, listed, given)
    if result["next"] is not None and not (kept and kept[1] is listed):
        # Nodes are freed when this query ends, so a listing that refers to any cannot be cached.
        is_of_records = not any(
            file and file.version.node for pair in listed[0] for file in (pair.old, pair.new)
        )
        workspace.recent.listing = (key, listed) if is_of_records else None
    result["id"] = target.id
    result["gaps"] = describe.gaps(_unrecorded_in(target, paths, path_filter))
    if result["gaps"] and not given.stat:
        result["outcome"] = "partial"
    for file in result["files"] if given.mark_ignored else ():
        if path_filter.ignores.matches(os.fsencode(file["path"])):
            file["ignored"] = True
    if given.hunks and (undone := reader.attempts.undone_hunks(target.steps)):
        _mark_hunks(result["files"], undone)
    return result


def _mark_hunks(files: Sequence[api.FileDiff], undone: set[bytes]) -> None:
    for file in files:
        for hunk in file.get("hunks", []):
            text = os.fsencode("".join(line + "\n" for line in hunk["lines"]))
            if hunk_id(os.fsencode(file["path"]), hunk["new_start"], text) in undone:
                hunk["undone"] = True


def _unrecorded_in(target: Target, paths: Sequence[bytes], path_filter: PathFilter) -> Gaps:
    """Returns the gaps that may hide a requested change.

    A gap names only its first few paths, so one with more paths than it names always counts.
    """
    return {
        reason: gap
        for reason, gap in unrecorded(target.steps).items()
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


def _version_at(reader: Reader, peer: Peer, target: Target, path: bytes, after: bool) -> Version | None:
    if not target.is_a_point:
        deltas = target.deltas(reader)
        for delta in deltas:
            if (side := delta.new if after else delta.old) and side.path == path:
                return side.version
        if any(side and side.path == path for delta in deltas for side in (delta.old, delta.new)):
            return None
    if peer.is_guest:
        raise forbidden("you may read only the files that your own turns changed")
    then = Snapshot(reader.store, reader.live, target.point(reader, after)).find(path)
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
