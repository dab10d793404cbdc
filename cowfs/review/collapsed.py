"""What a review folds beyond `.git` and dependency trees: the settings `fold_patterns` and `fold_ignored`."""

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
from cowfs.workspace.workspace import Workspace


def fold(
    workspace: Workspace, ignores: Ignores, deltas: Sequence[Delta], unfolded: Sequence[bytes]
) -> tuple[list[Delta], list[api.Folded]]:
    """A secret stays listed: a lost `.env` is the first thing that a person looks for."""
    settings = workspace.settings
    matches = matcher(settings.fold_patterns)

    @functools.cache
    def root_of(path: bytes, is_directory: bool) -> tuple[bytes, bool] | None:
        if (above := os.path.dirname(path)) and (root := root_of(above, True)):
            return root
        is_clutter = os.path.basename(path) != b".." and (
            matches(os.fsdecode(path) + "/" * is_directory)
            or (settings.fold_ignored and ignores.matches(path, is_directory))
        )
        return (path, is_directory) if is_clutter else None

    shown: list[Delta] = []
    hidden: dict[tuple[bytes, bool], list[str | None]] = {}
    for delta in deltas:
        side = delta.new or delta.old
        root = side and root_of(delta.path, side.version.kind == S_IFDIR)
        is_opened = root and any(is_under(top, [root[0]]) for top in unfolded)
        if root and not is_opened and not workspace.policy.is_secret(delta.path):
            hidden.setdefault(root, []).append(delta.kind)
        else:
            shown.append(delta)
    return shown, [
        {"path": os.fsdecode(root), "counts": describe.counts(kinds), "is_file": not is_directory}
        for (root, is_directory), kinds in hidden.items()
    ]
