"""Leaves out of a restore the caches and dependency trees whose saved contents have expired.

Half of such a tree is worse than none, because a package manager takes it for installed. So all of it stays
as it is, and the report says to rebuild it.
"""

from collections.abc import Sequence
from stat import S_IFDIR

from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under
from cowfs.history.rebuildable import Rebuildable
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import Change

_NOTE = "its saved contents have expired, so it stays as it is: rebuild or reinstall it"


def may_apply(changes: Sequence[Change]) -> bool:
    return any(change.why_unsaved == Reason.REBUILDABLE_EXPIRED for change in changes)


def set_aside(
    reader: Reader, changes: Sequence[Change], deltas: Sequence[Delta], named: Sequence[bytes]
) -> tuple[Sequence[Delta], list[bytes]]:
    """Returns the deltas outside such trees, and the trees.

    A tree in which the user `named` a path is not set aside.
    """
    if not may_apply(changes):
        return deltas, []
    rebuildable = Rebuildable(reader, changes)

    def tree_of(delta: Delta) -> bytes | None:
        """None for a file that was moved in or out, as that may be a file of the project's own."""
        sides = [side for side in (delta.old, delta.new) if side]
        trees = {rebuildable.tree_of(side.path, side.version.kind == S_IFDIR) for side in sides}
        return tree.path if len(trees) == 1 and (tree := trees.pop()) else None

    trees = {delta: tree_of(delta) for delta in deltas}
    expired: set[bytes] = set()
    for delta, tree in trees.items():
        if tree and tree not in expired and _has_expired(reader, delta):
            expired.add(tree)
    expired = {tree for tree in expired if not any(is_under(path, [tree]) for path in named)}
    return [delta for delta in deltas if trees[delta] not in expired], sorted(expired)


def _has_expired(reader: Reader, delta: Delta) -> bool:
    try:
        if delta.old and (delta.rewritten or not delta.new):
            reader.versions.content(delta.old.version)
    except Unavailable as reason:
        return reason.reason is Reason.REBUILDABLE_EXPIRED
    return False


def name_in(plan: Draft, trees: list[bytes]) -> None:
    plan.rebuild = trees
    plan.notes += [Problem(tree, Code.UNAVAILABLE, _NOTE) for tree in trees]
