"""Finds what was changed underneath the mount since a point, which a restore to that point cannot revert.

This does not scan the tree. The watcher reports some such changes, and the timestamps in later pre-images
reveal others.
"""

import os
from collections.abc import Container, Iterator, Sequence
from stat import S_IFDIR

from cowfs.capture import outside_changes
from cowfs.capture.outside_changes import OutsideChange
from cowfs.capture.policy import Policy
from cowfs.history.reader import Reader, is_under
from cowfs.history.rebuildable import Rebuildable
from cowfs.store.records import Change

CHANGED = "it changed underneath the mount, and what it was before is not known"
MADE = "it was made underneath the mount"
REMOVED = "it was removed underneath the mount, so it was not saved"


def changed_since(
    reader: Reader, policy: Policy, point: int, when: float, paths: Sequence[bytes], settled: Container[bytes]
) -> list[tuple[bytes, str]]:
    """Returns each such path with a reason. The arguments are those of `unmounted.changed_since`."""
    since = int(when * 1e9)
    seen = [each for each in outside_changes.since(reader.store, point) if each.ctime > since]
    found = dict.fromkeys(_edited_before_being_recorded(reader, point, since, seen), CHANGED)
    for each in seen:
        is_new = each.created > since
        if (is_new and each.is_gone) or _plan_accounts_for(reader, each, point, each.path in settled):
            continue
        found[each.path] = REMOVED if each.is_gone else MADE if is_new else CHANGED
    rebuildable = Rebuildable(reader)

    def counts(path: bytes) -> bool:
        if paths and not is_under(path, paths) and not any(is_under(top, [path]) for top in paths):
            return False
        entry = reader.live.at_path(path)
        is_directory = bool(entry and entry.node.kind == S_IFDIR)
        tree = rebuildable.tree_of(path, is_directory)
        is_cache = tree and not tree.is_dependency_tree
        is_reported = found.get(os.path.dirname(path)) == REMOVED
        return not (
            is_cache or is_reported or path.startswith(b"../") or policy.is_excluded(path, is_directory)
        )

    return sorted((path, reason) for path, reason in found.items() if counts(path))


def _plan_accounts_for(reader: Reader, seen: OutsideChange, point: int, is_settled: bool) -> bool:
    """Whether the restore's plan already reverts this outside change, or reports it as a conflict."""
    changes = reader.chains.since(seen.oid, point) if seen.oid else []
    if not changes or changes[0].seq >= seen.first_point:
        # The plan may remove a later file of that name, but it has no pre-image of the one that is gone.
        return is_settled and not seen.is_gone
    # An edit between two recorded changes is reported as a conflict. A file that was created after the point
    # and is gone again needs nothing.
    return is_settled or changes[-1].seq >= seen.point or (seen.is_gone and changes[0].before is None)


def _edited_before_being_recorded(
    reader: Reader, point: int, since: int, seen: Sequence[OutsideChange]
) -> Iterator[bytes]:
    """Yields the files edited underneath between the point and their first recorded change.

    A restore brings back that change's pre-image, which already includes the edit.
    """
    seen_ctimes = {each.ctime for each in seen}
    for change in reader.store.changes(point, reader.horizon):
        before = change.before
        if change.previous >= point or not before or before.ctime <= since or change.kind == S_IFDIR:
            continue
        # A ctime alone also moves when the workspace is copied, or when a link is made from outside.
        is_edited = since < before.mtime <= before.ctime or before.ctime in seen_ctimes
        if is_edited and not _is_as_last_recorded(reader, change):
            place = change.unlinked or reader.chains.place_at(change.oid, point)
            yield from [reader.chains.path(place, point)] if place else []


def _is_as_last_recorded(reader: Reader, change: Change) -> bool:
    previous = reader.store.change(change.previous) if change.previous else None
    left, found = previous and previous.after, change.before
    return bool(
        left and found and (left.mtime, left.size, left.mode) == (found.mtime, found.size, found.mode)
    )
