"""Restores the large files that Git LFS or git-annex pruned, if a restored commit needs them."""

import re
from collections.abc import Callable, Iterable, Iterator

from cowfs.git.graph import Graph
from cowfs.git.refs import is_id
from cowfs.restore.units.git.objects import ObjectCheck

_POINTER = re.compile(rb"version https://\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n")
# git-annex commits a symlink to the object or, for an unlocked file, a line with a similar path.
_ANNEX_POINTER = re.compile(rb"(?:.*/)?annex/objects/(?:.*/)?([^/\n]+)$")
_DVC_OUTPUTS = re.compile(rb"^ *outs:", re.MULTILINE)
_LARGEST_POINTER = 1024  # by the specification
_MOST_COMMITS = 100_000


def bring_back(object_check: ObjectCheck, returning: Callable[[], list[bytes]]) -> None:
    """Restores the pruned files that the `returning` blobs point to."""
    pruned = object_check.pruned_large_files()
    for data in returning() if pruned else ():
        pointer = len(data) < _LARGEST_POINTER and (_POINTER.match(data) or _ANNEX_POINTER.match(data))
        if pointer and pointer[1] in pruned:
            object_check.revive([pruned[pointer[1]]])


def pointer_blobs(
    object_check: ObjectCheck, values: Iterable[bytes | None], staged: Iterable[bytes]
) -> list[bytes]:
    """The contents of the returning blobs that may point to a large file, for Git LFS, git-annex or DVC.

    `values` are the restored values of refs, and `staged` are the blobs that return to an index.
    """
    graph = object_check.graph
    blobs = set(staged)
    seen: set[bytes] = set()
    for value in values:
        if value and is_id(value):
            tip = graph.peel(value)[-1]
            # The tip counts even if a kept ref leads to it: a prune keeps only what the tips need.
            for commit in filter(
                None, map(graph.commit, {tip, *graph.beyond(tip, object_check.in_use, _MOST_COMMITS)})
            ):
                blobs.update(_blobs(graph, commit.tree, seen))
    contents = ((graph.read(blob) or (0, b""))[1] for blob in blobs)
    return [data for data in contents if len(data) < _LARGEST_POINTER or _DVC_OUTPUTS.search(data)]


def _blobs(graph: Graph, tree: bytes, seen: set[bytes]) -> Iterator[bytes]:
    waiting = [tree]
    while waiting:
        if (tree := waiting.pop()) not in seen:
            seen.add(tree)
            for object_id, is_tree in (graph.entries(tree) or {}).values():
                if is_tree:
                    waiting.append(object_id)
                else:
                    yield object_id
