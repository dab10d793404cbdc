"""Finds what has changed since a point with no record, and so stays as it is in a restore to that point.

It searches every root once. unmounted.py judges the timestamps from when nothing was mounted, and
underneath.py all others.
"""

import os
from collections.abc import Callable, Container, Sequence
from stat import S_IFDIR

from cowfs.history import underneath
from cowfs.history.reader import Reader, is_under
from cowfs.history.rebuildable import Rebuildable
from cowfs.history.tree_search import TreeSearch
from cowfs.history.unmounted import UnmountedPeriods
from cowfs.store.records import Step


def since_point(
    reader: Reader,
    point: int,
    when: float,
    steps: Sequence[Step],
    paths: Sequence[bytes],
    roots: Sequence[bytes],
    settled: Container[bytes],
    is_skipped: Callable[[bytes, bool], bool],
) -> list[tuple[bytes, str]]:
    """Returns each such path with a reason.

    `when` is the time of `point`, and `steps` are the steps since. Without `paths` it searches the workspace
    and the further `roots`. `settled` are the paths that the caller replaces or reports in any case, and
    `is_skipped(path, is_directory)` says which are of no interest.
    """
    since = int(when * 1e9)
    unmounted = UnmountedPeriods(reader.store, point, since)
    mounted = underneath.Underneath(reader, point, since, steps, unmounted.covers)
    found = {**mounted.found_without_searching(settled), **dict(unmounted.found_by_later_changes(reader))}
    search = TreeSearch(reader.live, since, is_skipped)
    roots_inside = (root for root in (b"", *roots) if not paths or is_under(root, paths))
    for top in dict.fromkeys([*paths, *roots_inside]):
        for each in search.from_path(top):
            if each.path not in settled and (
                reason := unmounted.reason(each) or found.get(each.path) or mounted.reason(each)
            ):
                found[each.path] = reason
    for path, cause in search.unsearched:
        found[path] = f"it cannot be searched for changes that were not recorded: {cause}"
    rebuildable = Rebuildable(reader)

    def counts(path: bytes) -> bool:
        if paths and not is_under(path, paths):
            is_above = found[path] in (underneath.MADE, underneath.REMOVED, underneath.CHANGED)
            if not (is_above and any(is_under(top, [path]) for top in paths)):
                return False
        above = path
        while above := os.path.dirname(above):
            if found.get(above) in (underneath.MADE, underneath.REMOVED):
                return False
        entry = reader.live.at_path(path)
        is_directory = bool(entry and entry.node.kind == S_IFDIR)
        tree = rebuildable.tree_of(path, is_directory)
        return not ((tree and not tree.is_dependency_tree) or is_skipped(path, is_directory))

    return sorted((path or b".", reason) for path, reason in found.items() if counts(path))
