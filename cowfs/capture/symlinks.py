"""Follows symlinks through the real directories, without going through the mount."""

import os
from stat import S_IFDIR, S_IFLNK
from typing import NamedTuple

from cowfs.capture.roots import Roots
from cowfs.tree.nodes import Tree

_MOST_SYMLINKS = 40  # as the kernel's MAXSYMLINKS


class Resolved(NamedTuple):
    path: bytes | None  # as history spells it; None where it lies in no root
    links: list[bytes]  # the symlinks that were followed on the way


def resolve(tree: Tree, roots: Roots, path: bytes) -> Resolved:
    """Where a path leads. It need not exist. Call with the lock held."""
    current, waiting = roots.workspace, os.fsdecode(path).split("/")[::-1]
    links: list[bytes] = []
    while waiting:
        current = os.path.normpath(os.path.join(current, waiting.pop()))
        inside = roots.relative(current)
        if inside and len(links) < _MOST_SYMLINKS and (target := _target_at(tree, inside)):
            links.append(inside)
            current = "/" if target.startswith("/") else os.path.dirname(current)
            waiting += target.split("/")[::-1]
    return Resolved(roots.relative(current), links)


def _target_at(tree: Tree, path: bytes) -> str:
    """Empty unless there is a symlink."""
    node = tree.root
    try:
        for name in tree.split(path):
            if node.kind != S_IFDIR:
                return ""
            node, _ = tree.lookup(node, name)
        return os.fsdecode(tree.readlink(node)) if node.kind == S_IFLNK else ""
    except OSError:
        return ""
    finally:
        tree.prune(node)
