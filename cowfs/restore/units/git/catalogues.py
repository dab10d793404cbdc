"""The commit-graph, the list of shallow commits and their like: files that say which objects there are."""

from cowfs.git.layout import Role
from cowfs.git.objects import is_intact
from cowfs.history.git.views import GitDirectory, Timeline, View
from cowfs.history.net_changes import Delta
from cowfs.restore.units.git.files import Editing
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.selection import Selection

_IRREPLACEABLE = (b"shallow", b"info/grafts", b"/alternates")
_WITHOUT_CHECKSUM = (*_IRREPLACEABLE, b"/packs", b"-chain")


def going_back(
    directory: GitDirectory, timeline: Timeline, editing: Editing, stock: ObjectCheck, selection: Selection
) -> list[Delta]:
    """All of them, where no later work depends on them. Otherwise only those that were lost or damaged."""
    files = editing.by_role[Role.CATALOGUE]
    as_left = [
        (path, delta) for path, delta in files if selection.has_file(path) and editing.is_as_left(delta)
    ]
    if files and as_left == files and selection.is_all and not stock.was_pruned and timeline.is_undisturbed:
        return [delta for _, delta in files]

    def is_needed(path: bytes, delta: Delta) -> bool:
        if path.endswith(_WITHOUT_CHECKSUM):
            return delta.kind == "deleted" and path.endswith(_IRREPLACEABLE)
        return delta.kind == "modified" and not stock.was_pruned and not is_intact(View(directory, {}), path)

    return [delta for path, delta in as_left if is_needed(path, delta)]
