"""Permission bits that the daemon lends itself are on record meanwhile, so that a kill cannot leave them."""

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

_KEYS = b"!lent"


class TemporaryChmod(msgspec.Struct, array_like=True):
    names: list[bytes]  # from the root down
    oid: int  # 0 if history has not met the file
    before: Meta
    lent_mode: int


_decode = Decoder(TemporaryChmod)


class TemporaryChmods:
    def __init__(self, store: Store, tree: Tree, identities: Identities) -> None:
        self._store = store
        self._tree = tree
        self._identities = identities

    @contextlib.contextmanager
    def on_record(self, node: Node, before: os.stat_result, lent_mode: int) -> Iterator[None]:
        names = [each.name for each in self._tree.ancestry(node) if each.parent][::-1]
        key = _KEYS + node.id.to_bytes(8)
        self._commit(
            key,
            encode(TemporaryChmod(names, self._identities.if_met(node), meta_of(before, None), lent_mode)),
        )
        try:
            yield
        finally:
            self._commit(key, None)

    def _commit(self, key: bytes, value: bytes | None) -> None:
        """Reads go on when the store's disk is full."""
        self._store.tables.stage(key, value)
        with contextlib.suppress(OSError):
            self._store.tables.commit({})

    def revert_leftovers(self) -> None:
        """Takes back what a killed daemon had lent. Call before anything else looks at the files."""
        temporary_chmods = []
        for key, value in list(self._store.tables.scan(_KEYS, _KEYS + b"\xff" * 9)):
            with contextlib.suppress(CowfsError):
                temporary_chmods.append((_decode(value), key))
        # A directory's loan may be what lets us reach a file in it.
        for loan, key in sorted(temporary_chmods, key=lambda pair: -len(pair[0].names)):
            # The loan may have been for a rename, which may have happened.
            for names in (loan.names, self._names_of(loan.oid)):
                with contextlib.suppress(OSError):
                    self._repay(loan, names)
            self._commit(key, None)

    def _names_of(self, oid: int) -> list[bytes]:
        names = []
        while (record := self._store.object(oid)) and record.names:
            oid, name = record.names[0]
            names.append(name)
        return names[::-1]

    def _repay(self, loan: TemporaryChmod, names: list[bytes]) -> None:
        tree, before = self._tree, loan.before
        node = tree.root
        for name in names:
            node = tree.lookup(node, name)[0]
        found = meta_of(tree.stat(node), None)
        if (found.ino, S_IMODE(found.mode)) == (before.ino, loan.lent_mode):
            os.chmod(tree.handle(node), S_IMODE(before.mode))
            record = self._store.object(loan.oid)
            change = record and self._store.change(record.last)
            is_unwritten = (found.size, found.mtime) == (before.size, before.mtime)
            if change and change.after and change.after.ctime == before.ctime and is_unwritten:
                change.after.ctime = tree.stat(node).st_ctime_ns
                self._store.put_change(change)
        tree.prune(node)
