"""Maps nodes to the objects that history tracks.

Identity follows names, as changed through the gate, rather than inode numbers: filesystems reuse those,
and a copied workspace has others. Inode numbers only join the names of a hard-linked file.
"""

import os
from collections.abc import Iterable
from itertools import takewhile
from stat import S_IFDIR

from cowfs.store.journal import Writes
from cowfs.store.keys import change_key, id_value, inode_key, name_key, object_key
from cowfs.store.records import Change, Object, Place, Stat, encode
from cowfs.store.store import Store
from cowfs.tree.nodes import Node, Tree, stale


class Identities:
    """Finds a node's object id, and assigns one to a file that history has not seen.

    Callers hold the gate's lock.
    """

    def __init__(self, store: Store, tree: Tree) -> None:
        self._store = store
        self._tree = tree
        self.knows_inodes = next(store.tables.scan(b"i", b"j"), None) is not None

    def of_directory(self, directory: Node) -> int:
        """The directory's object id. It and its ancestors are given ids if they have none."""
        unknown = []
        for node in self._tree.ancestry(directory):
            if node.oid:
                break
            unknown.append(node)
        for node in reversed(unknown):
            if node.parent is None:
                raise stale()
            place = (node.parent.oid, node.name)
            node.oid = self._named(place) or self._adopt(place)
        return directory.oid

    def _named(self, place: Place) -> int:
        return int.from_bytes(self._store.tables.get_name(place) or b"")

    def _adopt(self, place: Place) -> int:
        """Makes a new object with this name. Call once `_named` has found that no object has it."""
        oid = self._store.tick()
        writes: Writes = {object_key(oid): encode(Object([place])), name_key(place): id_value(oid)}
        self._store.tables.stage_unrelated(writes)
        return oid

    def at(self, place: Place, node: Node, info: Stat) -> int:
        """The id of the object that is about to lose this name.

        A new id needs no object record, because one is derived from the change.
        """
        oid = self._named(place) or (node.kind != S_IFDIR and self._by_inode(node, info))
        return oid or self._store.tick()

    def if_met(self, node: Node) -> int:
        """The node's object id, or 0 if history has not seen it. It assigns no ids."""
        unknown = list(takewhile(lambda each: not each.oid, self._tree.ancestry(node)))
        if not unknown:
            return node.oid
        oid = unknown[-1].parent.oid if unknown[-1].parent else 0
        for each in reversed(unknown):
            oid = oid and self._store.id_at(name_key((oid, each.name)))
        return oid or self._store.id_at(inode_key(node.id))

    def _name(self, oid: int, record: Object, place: Place) -> None:
        record.names.append(place)
        self._store.put_object(oid, record)
        self._store.tables.stage(name_key(place), id_value(oid))

    def of(self, node: Node, info: os.stat_result) -> int:
        """The node's object id, assigned if need be.

        All the node's names are added to the object. 0 for an unknown file with no name.
        """
        if node.kind == S_IFDIR:
            return self.of_directory(node) if node.oid or node.parent else 0
        places = [(parent.oid or self.of_directory(parent), name) for parent, name in self._tree.names(node)]
        oid = node.oid
        for place in places:
            oid = oid or self._named(place)
        oid = oid or self._by_inode(node, info)
        if not oid and len(places) < 2:
            node.oid = self._adopt(places[0]) if places else 0
            return node.oid
        record = (self._store.object(oid) if oid else None) or Object([])
        node.oid = oid = oid or self._store.tick()
        for place in places:
            if place not in record.names:
                self._name(oid, record, place)
        return oid

    def _by_inode(self, node: Node, info: Stat) -> int:
        """Looks a file up by inode number, because history may know it under another hard link."""
        if not self.knows_inodes:
            return 0
        oid = self._store.id_at(inode_key(node.id))
        record = self._store.object(oid) if oid else None
        change = self._store.change(record.last) if record else None
        known = change and (change.after or change.before)
        if not change or not known:
            return 0
        was_deleted = change.unlinked and not change.linked and not change.after and known.nlink == 1
        is_same = (known.ino, known.size, known.mtime) == (info.st_ino, info.st_size, info.st_mtime_ns)
        return oid if is_same and not was_deleted else 0

    def retract(self, changes: Iterable[Change]) -> None:
        """Takes out the records of one operation that did not happen."""
        stage = self._store.tables.stage
        changes = list(changes)
        for change in changes:
            if change.linked:
                stage(name_key(change.linked), None)
        for change in changes:
            record = self._store.object(change.oid) or Object([])
            record.names = [place for place in record.names if place != change.linked]
            record.last = change.previous
            if change.unlinked:
                self._name(change.oid, record, change.unlinked)
            elif record.names or record.last:
                self._store.put_object(change.oid, record)
            else:
                stage(object_key(change.oid), None)
            stage(change_key(change.seq), None)
