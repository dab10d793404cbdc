"""The paths that agents may not change. Callers hold the lock."""

import os
import re
from collections.abc import Iterator, Sequence
from stat import S_IFDIR

from cowfs.capture.policy import matcher
from cowfs.tree.nodes import Node, Tree

_WILDCARD = re.compile(r"[*?\[\\]")


def _fixed_beginning(pattern: str) -> bytes:
    """What every path that the pattern matches begins with."""
    is_anchored = "/" in pattern.rstrip("/ ")
    return os.fsencode(_WILDCARD.split(pattern.lstrip("/").rstrip("/ "))[0]) if is_anchored else b""


class Protection:
    def __init__(self, tree: Tree, patterns: Sequence[str]) -> None:
        self._tree = tree
        self._matches = matcher(patterns)
        self._beginnings = [_fixed_beginning(each) for each in patterns if not each.startswith("!")]
        self._linked: dict[int, bytes] = {}
        self._linked_in_turn = 0

    def covers(self, path: bytes, is_directory: bool) -> bool:
        return self._matches(os.fsdecode(path + b"/" if is_directory else path))

    def _may_reach_into(self, directory: bytes) -> bool:
        inside = directory + b"/" if directory else b""
        return any(inside.startswith(each) or each.startswith(inside) for each in self._beginnings)

    def _beneath(self, top: Node, paths: Sequence[bytes]) -> Iterator[tuple[bytes, Node, os.stat_result]]:
        """What would be protected below `top`, were that at any of `paths`."""
        tree = self._tree
        waiting = [(top, paths)]
        held = []
        try:
            while waiting:
                directory, paths = waiting.pop()
                for name in tree.listing(directory) if any(map(self._may_reach_into, paths)) else ():
                    try:
                        node, info = tree.lookup(directory, name)
                    except FileNotFoundError:
                        continue
                    node.lookups += 1
                    held.append(node)
                    inner = [os.path.join(path, name) for path in paths]
                    yield from ((p, node, info) for p in inner if self.covers(p, node.kind == S_IFDIR))
                    if node.kind == S_IFDIR and node.parent is directory:
                        waiting.append((node, inner))
        finally:
            for node in reversed(held):
                node.lookups -= 1
                tree.prune(node)

    def moved_with(self, directory: Node, destination: bytes) -> bytes | None:
        """A protected path that the directory's move would take away, or make."""
        found = self._beneath(directory, [self._tree.path(directory), destination])
        return next((path for path, _, _ in found), None)

    def other_name(self, node: Node, turn: int) -> bytes | None:
        """A protected name of a hard-linked file. Only a search finds one, so it is made once a turn."""
        if self._linked_in_turn != turn:
            tree = self._tree
            tops = {tree.root, *(each for each in tree.ancestry(node) if each in tree.grafted)}
            self._linked = {
                each.id: path
                for directory in tops
                for path, each, info in self._beneath(directory, [tree.path(directory)])
                if info.st_nlink > 1
            }
            self._linked_in_turn = turn
        return self._linked.get(node.id)
