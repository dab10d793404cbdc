"""A tree as inodes and names, and what taking one change back must make of it."""

import itertools
import os
import stat
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

ROOT = 0
_identities = itertools.count(1)


class Node(NamedTuple):
    mode: int
    owner: int
    xattrs: tuple
    contents: bytes

    def __repr__(self):
        summary = f"{len(self.contents)} bytes {self.contents[:8]} #{hash(self.contents) % 9999}"
        return f"<{stat.filemode(self.mode)} {self.owner} {self.xattrs} {summary}>"


@dataclass
class Snapshot:
    nodes: dict  # identity -> Node
    names: dict  # (directory's identity, name) -> identity

    def paths(self):
        return self._paths

    @cached_property
    def _paths(self):
        found, pending = {}, [(ROOT, "")]
        for directory, prefix in pending:
            for (parent, name), identity in self.names.items():
                if parent == directory:
                    found[prefix + name] = identity
                    pending.append((identity, f"{prefix}{name}/"))
        return dict(sorted(found.items()))

    def visible(self):
        """What a user can tell apart: each path's node, and which paths are one file."""
        return self._visible

    @cached_property
    def _visible(self):
        first = {}
        return {path: (self.nodes[node], first.setdefault(node, path)) for path, node in self.paths().items()}


class Scanner:
    """Takes snapshots in which an inode keeps its identity, though its number may be used again."""

    def __init__(self, directory):
        self.directory = directory
        self.known = {}

    def scan(self):
        snapshot, known = Snapshot({}, {}), {}
        pending = [(self.directory, ROOT)]
        while pending:
            directory, parent = pending.pop()
            for name in os.listdir(directory):
                info = os.lstat(path := f"{directory}/{name}")
                identity = known.setdefault(info.st_ino, self.known.get(info.st_ino) or next(_identities))
                snapshot.names[parent, name] = identity
                snapshot.nodes[identity] = _node(path, info)
                if stat.S_ISDIR(info.st_mode):
                    pending.append((path, identity))
        self.known = known
        return snapshot

    def adopt(self, snapshot):
        """Takes the files now at the snapshot's paths for the snapshot's own."""
        self.known = {(self.directory / path).lstat().st_ino: node for path, node in snapshot.paths().items()}

    def recognise_links(self, earlier, previous):
        """A name of a hard-linked file that has come back since `previous` is that file again."""
        for path, identity in earlier.paths().items():
            is_linked = list(earlier.names.values()).count(identity) > 1
            if is_linked and identity not in previous.nodes and os.path.lexists(self.directory / path):
                info = (self.directory / path).lstat()
                is_new = self.known.get(info.st_ino) not in previous.nodes
                is_same = _node(self.directory / path, info) == earlier.nodes[identity]
                if is_new and is_same and identity not in self.known.values():
                    self.known[info.st_ino] = identity


def _node(path, info):
    keys = sorted(os.listxattr(path, follow_symlinks=False))
    xattrs = tuple((key, os.getxattr(path, key, follow_symlinks=False)) for key in keys)
    contents = b""
    if stat.S_ISLNK(info.st_mode):
        contents = os.fsencode(os.readlink(path))
    elif stat.S_ISREG(info.st_mode):
        with open(path, "rb", buffering=0) as file:
            contents = file.read()
    return Node(info.st_mode, info.st_uid, xattrs, contents)


def taken_back(before, after, now):
    """`now` without the change from `before` to `after`, or None if later changes touch that one."""
    result = Snapshot(dict(now.nodes), dict(now.names))
    for was, left, current in (
        (before.nodes, after.nodes, result.nodes),
        (before.names, after.names, result.names),
    ):
        for key in was.keys() | left.keys():
            if was.get(key) != left.get(key):
                if current.get(key) != left.get(key):
                    return None
                current[key] = was.get(key)
                if key not in was:
                    del current[key]
    renamed = {node for _, node in before.names.items() ^ after.names.items()}
    if any(now.nodes.get(node) != after.nodes.get(node) for node in renamed):
        return None
    # An editor's save puts a new file under the name of an edited one, and that is a later change to it.
    for name, node in after.names.items():
        if before.nodes.get(node) != after.nodes[node] and now.names.get(name, node) != node:
            return None
    paths = result.paths()
    is_a_tree = len(paths) == len(result.names) and set(paths.values()) == result.nodes.keys()
    return result if is_a_tree else None
