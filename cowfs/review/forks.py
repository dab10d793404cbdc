"""`show`, `diff` and `cat` for forks.

The REF `fork:A` selects what fork A has changed, and `fork:A..fork:B` how fork B differs from fork A. Each
method here passes any other REF on to the method of the same name in show.py.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.forks.records import Fork, Forks
from cowfs.history.fork_changes import ForkView
from cowfs.history.fork_history import ForkHistory
from cowfs.history.fork_layers import LayerFile, LostFile
from cowfs.history.fork_secrets import ForkSecrets
from cowfs.history.git.events import events_of
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader, add_gap, is_under
from cowfs.history.secret_files import SecretFiles
from cowfs.history.versions import Version
from cowfs.protocol import api, params
from cowfs.review import collapsed, describe, file_pairs, patches, stakes
from cowfs.review import show as of_history
from cowfs.review.path_filter import PathFilter
from cowfs.store.records import ROOT, Gaps
from cowfs.workspace.workspace import Peer, Workspace, forbidden

_REF = re.compile(r"fork:([^:]*?)(?:\.\.fork:([^:]*))?")


class _Differences(NamedTuple):
    """What a REF selects. The sides of `deltas` have paths, but no places."""

    id: str
    views: list[ForkView]
    deltas: list[Delta]


def view_of(workspace: Workspace, reader: Reader, fork: Fork) -> ForkView:
    """Reads the fork, and lets each file that it wrote tell whether it is secret."""
    workspace.require_alive()
    view = ForkView(reader, fork)
    secrets = ForkSecrets(reader, view.changes, workspace.policy.is_secret)
    for change in view.changes:
        if change.version and isinstance(change.version.file, LayerFile):
            change.version.file.find_out_if_secret = partial(secrets.covers, change)
    return view


def count_changes(workspace: Workspace, fork: Fork) -> int:
    workspace.require_alive()
    with workspace.reading() as reader:
        return len(ForkView(reader, fork).changes)


def _named(workspace: Workspace, peer: Peer, ref: params.Ref | None, fork: str | None = None) -> list[Fork]:
    """The forks that a request names, which are none if it is about the history."""
    match = _REF.fullmatch(str(ref))
    if fork is not None and ref not in (None, f"fork:{fork}"):
        raise CowfsError("usage", "a REF and a fork each say what to show", "give only one of them")
    if fork is None and (not match or workspace.store.checkpoint(str(ref))):
        return []
    if peer.is_guest:
        raise forbidden("only the user who mounted the workspace may read its forks")
    names = match.groups() if match else [fork]
    return [Forks(workspace.store.directory).get(name) for name in names if name is not None]


def _delta(reader: Reader, old: tuple[bytes, Version | None], new: tuple[bytes, Version | None]) -> Delta:
    was, now = (Side((ROOT, path), each, path or b".") if each else None for path, each in (old, new))
    delta = Delta(was, now, "added" if now else "deleted")
    delta.path = (new if now else old)[0] or b"."
    if was and now:
        is_moved = was.path != now.path
        delta.rewritten = not is_moved and not reader.versions.same_contents(was.version, now.version)
        delta.kind = "renamed" if is_moved else "modified" if delta.rewritten else "metadata"
    return delta


def _since_the_base(reader: Reader, view: ForkView) -> list[Delta]:
    deltas = []
    for change in view.changes:
        was, now = (each.path if each else b"" for each in (change.origin, change.location))
        deltas.append(_delta(reader, (was, change.base and change.base.version), (now, change.version)))
        deltas[-1].rewritten |= change.is_edited_rename
    return sorted(deltas, key=lambda delta: delta.path)


def _between(reader: Reader, one: ForkView, other: ForkView) -> list[Delta]:
    """Compares two forks wherever either has changed something, or their bases differ."""
    changes = (*one.changes, *other.changes)
    paths = {each.path for change in changes for each in (change.origin, change.location) if each}
    start, end = sorted(view.fork.base.point for view in (one, other))
    drift = reader.net(list(reader.store.changes(start, end)))
    pairs = file_pairs.of_deltas(reader, drift, drift, start, lambda path: True)
    paths.update(side.path for pair in pairs for side in (pair.old, pair.new) if side)
    paths.update(side.path for delta in drift for side in (delta.old, delta.new) if side)
    found = ((path, one.version_at(path), other.version_at(path)) for path in sorted(paths - {b"", b"."}))
    return [
        _delta(reader, (path, old), (path, new))
        for path, old, new in found
        if not reader.versions.same(old, new)
    ]


def _differences(workspace: Workspace, reader: Reader, forks: list[Fork]) -> _Differences:
    views = [view_of(workspace, reader, fork) for fork in forks]
    deltas = _between(reader, *views) if len(views) == 2 else _since_the_base(reader, views[0])
    return _Differences("..".join(f"fork:{fork.name}" for fork in forks), views, deltas)


def _chosen(deltas: list[Delta], paths: Sequence[bytes], is_ignored: Callable[[Delta], bool]) -> list[Delta]:
    return [
        delta
        for delta in deltas
        if not paths or any(side and is_under(side.path, paths) for side in (delta.old, delta.new))
        if not is_ignored(delta)
    ]


def _gaps(deltas: list[Delta]) -> list[api.Gap]:
    gaps: Gaps = {}
    for delta in deltas:
        files = (side.version.file for side in (delta.old, delta.new) if side)
        if lost := next((file for file in files if isinstance(file, LostFile)), None):
            add_gap(gaps, f"the base is not known: {lost.reason}", 1, [delta.path])
    return describe.gaps(gaps)


def _git_events(reader: Reader, view: ForkView, paths: Sequence[bytes]) -> list[api.GitEvent]:
    history = ForkHistory(reader, view)
    deltas = history.net(history.imagined)
    for delta in deltas:
        delta.old, delta.new = delta.new, delta.old
    return events_of(history, deltas, paths)


def show(workspace: Workspace, peer: Peer, given: params.Show) -> api.Show:
    forks = _named(workspace, peer, given.ref, given.fork)
    if not forks:
        return of_history.show(workspace, peer, given)
    paths = workspace.paths(given.paths)
    with workspace.reading() as reader:
        found = _differences(workspace, reader, forks)
        path_filter = PathFilter(reader, workspace.path)
        shown = _chosen(found.deltas, paths, lambda each: given.no_ignored and path_filter.is_ignored(each))
        settings = stakes.git_settings(found.deltas, shown)
        events = _git_events(reader, found.views[0], paths) if len(forks) == 1 else []
        tally, gaps = describe.counts(delta.kind for delta in shown), _gaps(shown)
        summarised: list[api.Folded] = []
        if given.fold:
            shown, summarised = describe.collapse(
                shown, lambda delta: (delta.path, delta.kind), lambda _: True, paths
            )
        if given.fold_more:
            shown, more = collapsed.collapse_by_settings(workspace, path_filter.ignores, shown, paths)
            summarised += more
        secrecy, listed = SecretFiles(reader, workspace.policy.is_secret), describe.page(shown, given)
        changes = [of_history.change_entry(secrecy, delta) for delta in listed]
        for entry, delta in zip(changes, listed, strict=True) if given.mark_ignored else ():
            if path_filter.is_ignored(delta):
                entry["ignored"] = True
        return {
            "id": found.id,
            "label": "",
            "session": "",
            "marked": True,
            "started": forks[-1].created,
            "ended": None,
            "undone": False,
            "coverage": "partial" if gaps else "full",
            "gaps": gaps,
            "counts": tally,
            "steps": [],
            "changes": changes,
            "folded": summarised,
            "total": len(shown),
            "git": events,
            "dropped_commits": stakes.dropped_commits(events),
            "git_settings": settings,
        }


def diff(workspace: Workspace, peer: Peer, given: params.Diff) -> api.Diff:
    forks = _named(workspace, peer, given.ref, given.fork)
    if not forks:
        return of_history.diff(workspace, peer, given)
    paths = workspace.paths(given.paths)
    with workspace.reading() as reader:
        found = _differences(workspace, reader, forks)
        path_filter = PathFilter(reader, workspace.path)
        pairs = []
        for delta in _chosen(found.deltas, paths, lambda d: given.no_ignored and path_filter.is_ignored(d)):
            old, new = (
                file_pairs.file_side(s.path, s.version) if s else None for s in (delta.old, delta.new)
            )
            if old or new:
                pairs.append(file_pairs.FilePair(old, new, bool(old and new and not delta.rewritten)))
        result = patches.render(workspace, reader, peer, pairs, given, paths)
        result["id"] = found.id
        for file in result["files"] if given.mark_ignored else ():
            if path_filter.ignores.matches(os.fsencode(file["path"])):
                file["ignored"] = True
        return result


def cat(workspace: Workspace, peer: Peer, given: params.Cat) -> api.Bytes:
    forks = _named(workspace, peer, given.ref)
    named = [given.path] if given.path else given.paths
    if not forks or len(named) != 1:
        return of_history.cat(workspace, peer, given)
    [path] = workspace.paths(named)
    with workspace.reading() as reader:
        view = view_of(workspace, reader, forks[-1 if given.after else 0])
        version = view.version_at(path, in_base=len(forks) == 1 and not given.after)
        if version is None or version.kind == S_IFDIR:
            message = f"{os.fsdecode(path)} is no file {'after' if given.after else 'before'} {given.ref}"
            raise CowfsError("no_such_path", message, f"`cowfs show {given.ref}` lists what it changed")
        return of_history.read_page(reader, peer, version, path, given)
