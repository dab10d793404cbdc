"""Patches of a turn or of a plan. Git knows only files, by path, so both are first put in those terms."""

import os
from collections.abc import Sequence
from functools import partial
from stat import S_IFDIR
from typing import NamedTuple

from cowfs import api
from cowfs.history.deltas import Delta
from cowfs.history.reader import Reader, is_under
from cowfs.history.snapshot import Found, Snapshot
from cowfs.history.versions import Version
from cowfs.restore.judge import OTHER_USER
from cowfs.restore.plan import Action
from cowfs.service import describe, params
from cowfs.service.workspace import Peer, Workspace
from cowfs.store.chunks import Unavailable

SECRET = "its name looks secret; --secrets shows it"
_LARGEST_PAGE = 64 << 20


class File(NamedTuple):
    path: bytes
    version: Version


class Pair(NamedTuple):
    old: File | None
    new: File | None
    same_contents: bool = False
    other_name: bytes = b""  # what it was or will be called, which decides on secrecy too

    @property
    def path(self) -> bytes:
        side = self.new or self.old
        assert side is not None
        return side.path

    @property
    def kind(self) -> api.Kind:
        if self.old is None or self.new is None:
            return "added" if self.new else "deleted"
        return (
            "renamed" if self.old.path != self.new.path else "metadata" if self.same_contents else "modified"
        )


def _file(path: bytes, version: Version | None) -> File | None:
    return File(path, version) if version and version.kind != S_IFDIR else None


def _by_path(pairs: list[Pair]) -> list[Pair]:
    """A rename onto or away from a path that the patch also changes is given as two plain changes."""
    olds = {pair.old.path: pair for pair in pairs if pair.old}
    news = {pair.new.path: pair for pair in pairs if pair.new}
    found = []
    for path in olds.keys() | news.keys():
        gave, took = olds.get(path), news.get(path)
        if gave and gave is took:
            found.append(gave)
        elif took and not gave and took.old and took.old.path not in news:
            found.append(took)
        elif not (gave and not took and gave.new and gave.new.path not in olds):
            other = (took and took.old and took.old.path) or (gave and gave.new and gave.new.path) or b""
            found.append(Pair(gave.old if gave else None, took.new if took else None, other_name=other))
    return sorted(found, key=lambda pair: pair.path)


def pairs_of_deltas(
    reader: Reader, everything: Sequence[Delta], deltas: Sequence[Delta], start: int
) -> list[Pair]:
    pairs, moved = [], []
    for delta in deltas:
        old, new = (_file(side.path, side.version) if side else None for side in (delta.old, delta.new))
        if (old or new) and (delta.kind or (old and new and old.path != new.path)):
            pairs.append(Pair(old, new, same_contents=bool(old and new and not delta.rewritten)))
        elif delta.kind == "renamed" and delta.old and delta.new:
            moved.append((delta.old, delta.new))
    if moved:
        olds = [delta.old for delta in everything if delta.old]
        snapshot = Snapshot(reader.store, reader.live, start)
        accounted = {side.path for side in olds if side.version.kind != S_IFDIR}
        for source, destination in moved:
            inner = [d.old.path for d in everything if d.old and d.kind == "renamed" and d.old is not source]
            inner = [path for path in inner if is_under(path, [source.path])]
            for path, found in snapshot.files_under(Found(source.version.oid, source.version), source.path):
                if path not in accounted and not is_under(path, inner):
                    renamed = destination.path + path[len(source.path) :]
                    pairs.append(Pair(File(path, found.version), File(renamed, found.version), True))
    return _by_path(pairs)


def pairs_of_plan(reader: Reader, actions: Sequence[Action]) -> list[Pair]:
    live, pairs = reader.live, []
    accounted = {action.current.node for action in actions if action.current}
    for action in actions:
        for entry in action.displaced:
            if gone := _file(
                live.path(entry.parent, entry.name), Version(live.meta(entry.node), node=entry.node)
            ):
                pairs.append(Pair(gone, None))
        node = action.current and action.current.node
        present = Version(live.meta(node), node=node) if node else None
        target = None if action.removes else action.target or present
        old, new = _file(action.from_path, present), _file(action.path, target)
        if old or new:
            pairs.append(
                Pair(
                    old, new, same_contents=bool(old and new and not action.content and not action.recreates)
                )
            )
        elif action.moves and node:
            for entry in live.walk(node):
                holders = [each for each in live.tree.ancestry(entry.node) if each in accounted]
                if entry.node.kind != S_IFDIR and holders[0] is node:
                    path, version = (
                        live.path(entry.parent, entry.name),
                        Version(live.meta(entry.node), node=entry.node),
                    )
                    pairs.append(
                        Pair(
                            File(path, version),
                            File(action.path + path[len(action.from_path) :], version),
                            True,
                        )
                    )
    return _by_path(pairs)


def render(
    workspace: Workspace,
    reader: Reader,
    peer: Peer,
    pairs: list[Pair],
    given: params.Patch,
    named: Sequence[bytes] = (),
) -> api.Diff:
    def is_git(path: bytes) -> bool:
        return b".git" in path.split(b"/")

    shown, folded = describe.fold(
        pairs, lambda pair: (pair.path, pair.kind), lambda root: given.fold or is_git(root), named
    )
    shown = [pair for pair in shown if not is_git(pair.path)]
    budget = min(given.max_bytes or _LARGEST_PAGE, _LARGEST_PAGE)
    texts: list[bytes] = []
    files: list[api.FileDiff] = []
    size = 0
    for pair in describe.page(shown, given):
        text, file = _one_file(workspace, reader, peer, pair, given)
        if not given.stat:
            size += len(text)
            if size > budget and files:
                break
            texts.append(text)
        files.append(file)
    following = given.offset + len(files)
    return {
        "id": 0,
        "patch": os.fsdecode(b"".join(texts)),
        "files": files,
        "folded": folded,
        "total": len(shown),
        "next": following if following < len(shown) else None,
    }


def _one_file(
    workspace: Workspace, reader: Reader, peer: Peer, pair: Pair, given: params.Patch
) -> tuple[bytes, api.FileDiff]:
    from cowfs.text.patch import Side, file_patch

    files = [file for file in (pair.old, pair.new) if file]
    withhold = None
    if not pair.same_contents:
        names = [*(file.path for file in files), *filter(None, [pair.other_name])]
        if peer.is_guest and any(file.version.meta.uid != peer.uid for file in files):
            withhold = OTHER_USER
        elif not given.secrets and any(map(workspace.policy.is_secret, names)):
            withhold = SECRET
    shared = partial(reader.versions.read, files[0].version) if pair.same_contents else None
    old, new = (
        file
        and Side(
            file.path,
            file.version.meta.mode,
            file.version.meta.size,
            shared or partial(reader.versions.read, file.version),
        )
        for file in (pair.old, pair.new)
    )
    binary = given.binary and not given.stat
    max_bytes = None if given.stat else given.max_bytes
    try:
        patch = file_patch(old, new, binary=binary, max_bytes=max_bytes, withhold=withhold)
    except Unavailable as reason:
        patch = file_patch(old, new, withhold=str(reason))
    entry: api.FileDiff = {
        "path": os.fsdecode(pair.path),
        "kind": pair.kind,
        "added": patch.added,
        "removed": patch.removed,
        "binary": patch.binary,
    }
    if pair.old:
        entry["old_size"] = pair.old.version.meta.size
        if pair.kind == "renamed":
            entry["from"] = os.fsdecode(pair.old.path)
    if pair.new:
        entry["new_size"] = pair.new.version.meta.size
    if withhold is SECRET:
        entry["secret"] = True
    if patch.omitted:
        entry["omitted"] = patch.omitted
    return patch.text, entry
