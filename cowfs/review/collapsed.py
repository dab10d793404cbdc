"""Collapses files to one line of a listing, as the settings `fold_patterns` and `fold_ignored` ask."""

import functools
import os
from collections.abc import Sequence
from stat import S_IFDIR

from cowfs.capture.policy import matcher
from cowfs.history.git.ignore import Ignores
from cowfs.history.net_changes import Delta
from cowfs.history.reader import is_under
from cowfs.protocol import api
from cowfs.review import describe
from cowfs.text.collapsed import collapsed_root
from cowfs.workspace.workspace import Workspace


def path_and_kind(delta: Delta) -> tuple[bytes, str | None]:
    """Gives `describe.collapse` the old path of a file that was moved into a collapsed tree.

    The move then stays listed, because the file is missing from where the person expects it.
    """
    left_the_project = delta.kind == "renamed" and delta.old and not collapsed_root(delta.old.path)
    return delta.old.path if delta.old and left_the_project else delta.path, delta.kind


def collapse_by_settings(
    workspace: Workspace, ignores: Ignores, deltas: Sequence[Delta], expanded: Sequence[bytes]
) -> tuple[list[Delta], list[api.Folded]]:
    """Returns the deltas that stay listed, and a summary of each collapsed path.

    Secret files always stay listed, because a lost `.env` is the first thing that a person looks for. So does
    a file that was moved in from a path which is not collapsed.
    """
    settings = workspace.settings
    matches = matcher(settings.fold_patterns)

    @functools.cache
    def root_of(path: bytes, is_directory: bool) -> tuple[bytes, bool] | None:
        if (above := os.path.dirname(path)) and (root := root_of(above, True)):
            return root
        is_collapsed = os.path.basename(path) != b".." and (
            matches(os.fsdecode(path) + "/" * is_directory)
            or (settings.fold_ignored and ignores.matches(path, is_directory))
        )
        return (path, is_directory) if is_collapsed else None

    shown: list[Delta] = []
    hidden: dict[tuple[bytes, bool], list[str | None]] = {}
    for delta in deltas:
        side = delta.new or delta.old
        root = side and root_of(delta.path, side.version.kind == S_IFDIR)
        if delta.kind == "renamed" and delta.old:
            root = root_of(delta.old.path, delta.old.version.kind == S_IFDIR) and root
        is_opened = root and any(is_under(top, [root[0]]) for top in expanded)
        if root and not is_opened and not workspace.policy.is_secret(delta.path):
            hidden.setdefault(root, []).append(delta.kind)
        else:
            shown.append(delta)
    return shown, [
        {"path": os.fsdecode(root), "counts": describe.counts(kinds), "is_file": not is_directory}
        for (root, is_directory), kinds in hidden.items()
    ]
