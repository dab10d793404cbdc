"""A commit that comes back gets the Git LFS objects that `git lfs prune` removed while nothing named it."""

import re
from collections.abc import Iterable, Iterator

from cowfs.git.graph import Graph
from cowfs.git.refs import is_id
from cowfs.restore.git.objects import Stock

_POINTER = re.compile(rb"version https://\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n")
_LARGEST_POINTER = 1024  # by the specification
_MOST_COMMITS = 100_000


def bring_back(stock: Stock, values: Iterable[bytes | None], staged: Iterable[bytes]) -> None:
    """`values` are those that refs return to, and `staged` the blobs that return to an index."""
    if not stock.has_pruned_lfs_objects:
        return
    graph = stock.graph
    blobs = set(staged)
    seen: set[bytes] = set()
    for value in values:
        if value and is_id(value):
            tip = graph.peel(value)[-1]
            # The tip counts even if a kept ref leads to it: a prune keeps only what the tips need.
            for commit in filter(
                None, map(graph.commit, {tip, *graph.beyond(tip, stock.in_use, _MOST_COMMITS)})
            ):
                blobs.update(_blobs(graph, commit.tree, seen))
    for blob in blobs:
        _, data = graph.read(blob) or (0, b"")
        if len(data) < _LARGEST_POINTER and (pointer := _POINTER.match(data)):
            oid = pointer[1]
            stock.revive([b"lfs/objects/%b/%b/%b" % (oid[:2], oid[2:4], oid)])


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
