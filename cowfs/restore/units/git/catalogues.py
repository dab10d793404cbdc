"""Restores the files that list a repository's objects, such as the commit-graph and the multi-pack index."""

from cowfs.git.layout import Role
from cowfs.git.objects import is_intact
from cowfs.history.git.views import GitDirectory, GitSnapshot, Timeline
from cowfs.history.net_changes import Delta
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.selection import RefSelection

_IRREPLACEABLE = (b"shallow", b"info/grafts", b"/alternates")
_WITHOUT_CHECKSUM = (*_IRREPLACEABLE, b"/packs", b"-chain")


def going_back(
    directory: GitDirectory,
    timeline: Timeline,
    editing: GitFileActions,
    object_check: ObjectCheck,
    selection: RefSelection,
) -> list[Delta]:
    """The deltas to undo: all of them if no later work depends on these files, and otherwise only those that
    lost or damaged a file.
    """
    files = editing.by_role[Role.CATALOGUE]
    as_left = [
        (path, delta) for path, delta in files if selection.has_file(path) and editing.is_as_left(delta)
    ]
    if (
        files
        and as_left == files
        and selection.is_all
        and not object_check.was_pruned
        and timeline.is_undisturbed
    ):
        return [delta for _, delta in files]

    def is_needed(path: bytes, delta: Delta) -> bool:
        if path.endswith(_WITHOUT_CHECKSUM):
            return delta.kind == "deleted" and path.endswith(_IRREPLACEABLE)
        return (
            delta.kind == "modified"
            and not object_check.was_pruned
            and not is_intact(GitSnapshot(directory, {}), path)
        )

    return [delta for path, delta in as_left if is_needed(path, delta)]
