"""Records temporary chmods, so that they can be reverted if the daemon is killed during one.

A daemon that is not root sometimes gives itself access to a file for a moment. See `Descriptors.with_access`.
"""

import contextlib
import os
from collections.abc import Iterator
from stat import S_IMODE

import msgspec

from cowfs.capture.identity import Identities
from cowfs.errors import CowfsError
from cowfs.store.records import Decoder, Meta, encode, meta_of
from cowfs.store.store import Store
from cowfs.tree.nodes import Node, Tree

_KEYS = b"!lent"  # followed by the node id


class TemporaryChmod(msgspec.Struct, array_like=True):
    """The stored record of one temporary chmod that is in effect."""

    names: list[bytes]  # from the root down
    oid: int  # 0 if history has not met the file
    before: Meta
    temporary_mode: int


_decode = Decoder(TemporaryChmod)


class TemporaryChmods:
    """Writes and removes those records, and reverts the ones that a killed daemon left."""

    def __init__(self, store: Store, tree: Tree, identities: Identities) -> None:
        self._store = store
        self._tree = tree
        self._identities = identities

    @contextlib.contextmanager
    def on_record(self, node: Node, before: os.stat_result, temporary_mode: int) -> Iterator[None]:
        names = [each.name for each in self._tree.ancestry(node) if each.parent][::-1]
        key = _KEYS + node.id.to_bytes(8)
        self._commit(
            key,
            encode(
                TemporaryChmod(names, self._identities.if_met(node), meta_of(before, None), temporary_mode)
            ),
        )
        try:
            yield
        finally:
            self._commit(key, None)

    def _commit(self, key: bytes, value: bytes | None) -> None:
        """Ignores a failure to commit, because files must stay readable when the store's disk is full."""
        self._store.tables.stage(key, value)
        with contextlib.suppress(OSError):
            self._store.tables.commit({})

    def revert_leftovers(self) -> None:
        """Reverts the temporary chmods of a killed daemon. Call before anything else looks at the files."""
        temporary_chmods = []
        for key, value in list(self._store.tables.scan(_KEYS, _KEYS + b"\xff" * 9)):
            with contextlib.suppress(CowfsError):
                temporary_chmods.append((_decode(value), key))
        # Deepest first, because a directory's temporary mode may be what makes a file in it reachable.
        for chmod, key in sorted(temporary_chmods, key=lambda pair: -len(pair[0].names)):
            # The chmod may have been for a rename that then happened, so try the object's current name too.
            for names in (chmod.names, self._names_of(chmod.oid)):
                with contextlib.suppress(OSError):
                    self._revert(chmod, names)
            self._commit(key, None)

    def _names_of(self, oid: int) -> list[bytes]:
        names = []
        while (record := self._store.object(oid)) and record.names:
            oid, name = record.names[0]
            names.append(name)
        return names[::-1]

    def _revert(self, chmod: TemporaryChmod, names: list[bytes]) -> None:
        tree, before = self._tree, chmod.before
        node = tree.root
        for name in names:
            node = tree.lookup(node, name)[0]
        found = meta_of(tree.stat(node), None)
        if (found.ino, S_IMODE(found.mode)) == (before.ino, chmod.temporary_mode):
            os.chmod(tree.handle(node), S_IMODE(before.mode))
            record = self._store.object(chmod.oid)
            change = record and self._store.change(record.last)
            is_unwritten = (found.size, found.mtime) == (before.size, before.mtime)
            if change and change.after and change.after.ctime == before.ctime and is_unwritten:
                change.after.ctime = tree.stat(node).st_ctime_ns
                self._store.put_change(change)
        tree.prune(node)
