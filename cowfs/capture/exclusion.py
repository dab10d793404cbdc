"""Decides which files the `exclude` setting leaves out of the history.

A recorded file stays recorded when a directory above it is moved to an excluded path. Otherwise a `mv`
followed by an `rm` could not be undone.
"""

import os
import time
from stat import S_IFDIR

import msgspec

from cowfs.capture.identity import Identities
from cowfs.capture.policy import Policy
from cowfs.store.keys import name_key
from cowfs.store.records import Decoder, encode
from cowfs.store.store import Store
from cowfs.tree.nodes import Node, Tree

_KEYS = b"x"


class MovedFrom(msgspec.Struct, array_like=True):
    """Where a directory was until it moved."""

    path: bytes
    moved_at: int


_decode = Decoder(MovedFrom)


class Exclusion:
    """Applies the `exclude` patterns, and remembers where directories moved from.

    Callers hold the gate's lock.
    """

    def __init__(self, store: Store, tree: Tree, policy: Policy, identities: Identities) -> None:
        self._store = store
        self._tree = tree
        self._policy = policy
        self._identities = identities
        self._has_origins = next(store.tables.scan(_KEYS, _KEYS + b"\xff"), None) is not None

    def applies(self, parent: Node, name: bytes, kind: int, info: os.stat_result | None) -> bool:
        """Whether this name is excluded.

        `info` describes the file that has the name, or is None if the name is about to be created.
        """
        if not self._policy.is_excluded(self._tree.path(parent, name), kind == S_IFDIR):
            return False
        origin = self._origin(parent, name) if info and self._has_origins else None
        if origin is None or info is None or self._policy.is_excluded(origin.path, kind == S_IFDIR):
            return True
        # A file that was made in the directory after the move was never recorded, so it is excluded.
        return info.st_ctime_ns > origin.moved_at and not self._object_at(parent, name)

    def note_move(self, directory: Node, destination: bytes) -> None:
        """Remembers a directory's old path.

        Call before the rename is recorded, so that both are committed together.
        """
        path = self._tree.path(directory)
        if directory.parent is None or not self._policy.may_exclude_more(path, destination):
            return
        earlier = self._origin(directory.parent, directory.name) if self._has_origins else None
        is_excluded = self._policy.is_excluded(path, True)
        if origin := earlier if is_excluded else MovedFrom(path, time.time_ns()):
            key = _KEYS + self._identities.of_directory(directory).to_bytes(8)
            self._store.tables.stage(key, encode(origin))
            self._has_origins = True

    def _object_at(self, parent: Node, name: bytes) -> int:
        directory = self._identities.if_met(parent)
        return directory and self._store.id_at(name_key((directory, name)))

    def _origin(self, parent: Node, name: bytes) -> MovedFrom | None:
        """Where this name was before the nearest directory at or above it moved."""
        below = b""
        for directory in self._tree.ancestry(parent):
            oid = self._object_at(directory, name)
            if value := oid and self._store.tables.get(_KEYS + oid.to_bytes(8)):
                origin = _decode(value)
                return MovedFrom(origin.path + below, origin.moved_at)
            below, name = b"/" + name + below, directory.name
        return None
