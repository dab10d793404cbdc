"""Finds what is at stake in some work: originals that only cowfs still has, and git's commits and hooks."""

import os
import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cowfs.history.chains import NOW
from cowfs.history.displayed_changes import Replacing
from cowfs.history.git.copies import GitCopies
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader
from cowfs.protocol import api
from cowfs.retention.inventory import Inventory
from cowfs.store.keys import name_key
from cowfs.store.records import ROOT, Change, Place
from cowfs.text.rebuildable import MARKERS

_GIT_SETTING = re.compile(
    rb"(?:^|/)\.git/(?:modules/.+/|worktrees/[^/]+/)?(?:config(?:\.worktree)?|hooks/.+(?<!\.sample))$",
    re.DOTALL,
)


def destroyed_originals(reader: Reader, everything: Sequence[Delta], sides: Sequence[Side]) -> list[Side]:
    """Returns those of `sides` that were originals, by retention's rule, and were not merely appended to.

    `sides` are old sides from `everything`, which is all the net changes of the work.
    """
    firsts = {change.oid: change.seq for side in sides if (change := side.version.change)}
    if not firsts:
        return []
    changes = {each.seq: each for oid in firsts for each in reader.chains.since(oid, 0)}
    changes.update((each.seq, each) for each in _changes_to_trees(reader, everything, sides))
    inventory = Inventory(reader, sorted(changes.values(), key=attrgetter("seq")), is_partial=True)
    last = max(
        side.version.change.seq for d in everything for side in (d.old, d.new) if side and side.version.change
    )

    def is_destroyed_original(side: Side, delta_ends: int) -> bool:
        versions, first = inventory.files[side.version.oid].versions, firsts[side.version.oid]
        found = next((each for each in reversed(versions) if each.seq <= first), versions[0])
        since = (each for each in versions if found.seq <= each.seq <= delta_ends)
        return found.is_original and any(e.is_destroyed or e.is_lost or e.is_deleted for e in since)

    edited = {d.old for d in everything if d.old and d.new and d.old.version.oid == d.new.version.oid}
    return [side for side in sides if is_destroyed_original(side, last if side in edited else NOW)]


def _changes_to_trees(reader: Reader, everything: Sequence[Delta], sides: Sequence[Side]) -> Iterator[Change]:
    """Yields the changes that decide whether `sides` lay in a cache: those of directories and markers."""
    removed = set()
    for delta in everything:
        for side in filter(None, (delta.old, delta.new)):
            if side.place[1] in MARKERS or (side.version.kind == S_IFDIR and delta.kind == "renamed"):
                yield from reader.chains.since(side.version.oid, 0)
        if delta.old and delta.old.version.kind == S_IFDIR:
            removed.add(delta.old.version.oid)
    yield from _changes_to_present_markers(reader, sides)
    # If later work deleted a directory, its marker can be found only among the later changes.
    if not all(reader.live.directory(oid) for oid in {side.place[0] for side in sides} - removed):
        start = min(side.version.change.seq for side in sides if side.version.change)
        later = reader.store.changes(start, reader.horizon)
        yield from (change for change in later if change.unlinked and change.unlinked[1] in MARKERS)


def _changes_to_present_markers(reader: Reader, sides: Sequence[Side]) -> Iterator[Change]:
    """Yields the history of each marker above `sides`, which says whether an agent put it there."""
    seen: set[int] = set()
    for side in sides:
        above: Place | None = side.place
        while above and (directory := above[0]) != ROOT and directory not in seen:
            seen.add(directory)
            for name in MARKERS:
                if marker := reader.store.id_at(name_key((directory, name))):
                    yield from reader.chains.since(marker, 0)
            above = reader.chains.place_at(directory, NOW)


def lost_sides(deltas: Sequence[Delta]) -> dict[Side, bool]:
    """Maps each file whose contents the deltas did not keep to whether it was deleted."""
    found = {}
    for delta in deltas:
        if isinstance(delta, Replacing):
            found[delta.replaced] = False
        if delta.old and (delta.rewritten or not delta.new):
            found[delta.old] = not delta.new or delta.new.version.kind == S_IFDIR
    return {
        side: is_deleted
        for side, is_deleted in found.items()
        if side.version.kind in (S_IFREG, S_IFLNK) and b".git" not in side.path.split(b"/")
    }


def only_copies(
    reader: Reader, git: GitCopies, everything: Sequence[Delta], shown: Sequence[Delta]
) -> list[api.OnlyCopy]:
    """Lists the originals that `shown` destroyed and git does not have, with the deleted ones first."""
    is_deleted = lost_sides(shown)
    originals = destroyed_originals(reader, everything, list(is_deleted))
    return [
        {
            "path": os.fsdecode(side.path),
            "kind": "deleted" if is_deleted[side] else "overwritten",
            "size": side.version.meta.size,
        }
        for side in sorted(originals, key=lambda side: (not is_deleted[side], side.path))
        if not git.has(side)
    ]


def dropped_commits(events: Sequence[api.GitEvent]) -> list[api.GitEvent]:
    """Returns the events in which a branch or the stash lost commits, or a repository was deleted."""
    return [
        event
        for event in events
        if (event["ref"].startswith("refs/heads/") or event["ref"] == "refs/stash" or event["old"] is None)
        and (event["dropped"] or event["kind"] == "deleted")
    ]


def git_settings(everything: Sequence[Delta], shown: Sequence[Delta]) -> list[str]:
    """Lists the hooks and config files that changed. Both can make git run a program."""
    changed = [delta for delta in shown if b".git/" in delta.path and _GIT_SETTING.search(delta.path)]
    # A repository that was made or deleted as a whole takes its config file with it.
    whole = {
        delta.path.removesuffix(b"HEAD") + b"config"
        for delta in (everything if changed else ())
        if delta.path.endswith(b"/HEAD") and not (delta.old and delta.new)
    }
    return [
        os.fsdecode(delta.path)
        for delta in changed
        if delta.path not in whole and b"/refs/" not in delta.path
    ]
