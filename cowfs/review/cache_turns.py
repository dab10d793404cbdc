"""Recognises a turn that changed only caches, which an undo without a REF passes over."""

from stat import S_IFDIR

from cowfs.history.concurrent_changes import others_during
from cowfs.history.reader import Reader
from cowfs.history.rebuildable import Rebuildable, changes_of_markers
from cowfs.history.refs import Work
from cowfs.history.routine_writes import has_significant
from cowfs.review import stakes


def changed_only_caches(reader: Reader, work: Work) -> bool:
    steps = [step for step in work.steps if step.first]
    if not steps or any(step.gaps or step.ended is None for step in work.steps):
        return False
    first, last = min(step.first for step in steps), max(step.last for step in steps)
    rebuildable = Rebuildable(reader, changes_of_markers(reader, first, last + 1))

    def is_cached(path: bytes, kind: int) -> bool:
        tree = rebuildable.tree_of(path, kind == S_IFDIR)
        return tree is not None and not tree.is_dependency_tree

    # One deleted file outside a cache settles it, without computing the net changes of a whole `rm -rf`.
    final = reader.store.change(last)
    deleted = final.unlinked if final and not final.linked and final.previous < work.point else None
    if final and deleted and not is_cached(reader.chains.path(deleted, last), final.kind):
        return False
    deltas = [delta for delta in reader.deltas(steps) if delta.kind]
    sides = (side for delta in deltas for side in (delta.old, delta.new) if side)
    if not deltas or not all(is_cached(side.path, side.version.kind) for side in sides):
        return False
    # A client that leaves only a .pyc file may have done its real work through a server.
    if any(has_significant(reader, other.steps) for other in others_during(reader, work)):
        return False
    # An agent cannot make a person's files into a cache by putting a marker beside them.
    return not stakes.destroyed_originals(reader, deltas, list(stakes.lost_sides(deltas)))
