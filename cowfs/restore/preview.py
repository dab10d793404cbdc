"""Turns a plan into old and new sides of files, so that `--dry-run --patch` can show it as a patch."""

from collections.abc import Sequence
from stat import S_IFDIR

from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.restore.plan import Action
from cowfs.review.file_pairs import FilePair, FileSide, file_side, one_per_path


def pairs_of_plan(reader: Reader, actions: Sequence[Action]) -> list[FilePair]:
    """Pairs each file as it is now with what the actions would make of it."""
    live, pairs = reader.live, []
    accounted = {action.current.node for action in actions if action.current}
    for action in actions:
        for entry in action.displaced:
            if gone := file_side(
                live.path(entry.parent, entry.name), Version(live.meta(entry.node), node=entry.node)
            ):
                pairs.append(FilePair(gone, None))
        node = action.current and action.current.node
        present = Version(live.meta(node), node=node) if node else None
        target = None if action.removes else action.target or present
        old, new = file_side(action.from_path, present), file_side(action.path, target)
        if old or new:
            pairs.append(
                FilePair(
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
                        FilePair(
                            FileSide(path, version),
                            FileSide(action.path + path[len(action.from_path) :], version),
                            True,
                        )
                    )
    return one_per_path(pairs)
