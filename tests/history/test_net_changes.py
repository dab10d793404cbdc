"""Net changes, computed from records that the tests write by hand, with no mount and no store."""

from stat import S_IFDIR, S_IFREG

import msgspec
import pytest

from cowfs.history.chains import Chains
from cowfs.history.displayed_changes import as_displayed, kinds
from cowfs.history.net_changes import net
from cowfs.store.records import ROOT, Change, Meta, Object


class Records:
    """Stands in for the store and for `Versions`. Two files have equal contents if their sizes are equal."""

    def __init__(self, **sizes):
        self.changes, self._objects, self._metas = [], {ROOT: Object([])}, {}
        for name, size in sizes.items():
            self._new_object(S_IFREG, size).names.append(self._place(name))

    def object(self, oid):
        return self._objects.get(oid)

    def change(self, seq):
        return self.changes[seq - 1] if 0 < seq <= len(self.changes) else None

    def same_contents(self, one, other):
        return (one.kind, one.meta.size) == (other.kind, other.meta.size)

    def create(self, path, size=0, kind=S_IFREG):
        self._new_object(kind, size)
        self._record(max(self._objects), linked=self._place(path), is_new=True)

    def write(self, path, size):
        self._record(self._oid(path), size=size, mtime=len(self.changes) + 1).wrote = True

    def chmod(self, path, mode):
        self._record(self._oid(path), mode=S_IFREG | mode)

    def remove(self, path):
        self._record(self._oid(path), unlinked=self._place(path)).after = None

    def rename(self, source, target):
        if replaces := self._oid(target) is not None:
            self.remove(target)
        self._record(self._oid(source), self._place(source), self._place(target)).joined = replaces

    def net(self, *seqs):
        return net([self.change(seq) for seq in seqs] or self.changes, Chains(self), self)

    def _new_object(self, kind, size):
        oid = max(self._objects) + 1
        self._metas[oid] = Meta(kind | 0o644, 0, 0, size, 0, 0, oid, 1, 0, False, {}, b"")
        return self._objects.setdefault(oid, Object([]))

    def _place(self, path):
        directory, _, name = path.rpartition("/")
        return self._oid(directory) if directory else ROOT, name.encode()

    def _oid(self, path):
        place = self._place(path)
        return next((oid for oid, record in self._objects.items() if place in record.names), None)

    def _record(self, oid, unlinked=None, linked=None, is_new=False, **altered):
        seq, record, found = len(self.changes) + 1, self._objects[oid], self._metas[oid]
        left = self._metas[oid] = msgspec.structs.replace(found, ctime=seq, **altered)
        kind, before = found.mode & ~0o7777, None if is_new else found
        self.changes.append(Change(seq, (1, 1), oid, record.last, kind, before, unlinked, linked, after=left))
        record.names = [place for place in (*record.names, linked) if place and place != unlinked]
        record.last, record.last_place = seq, unlinked or record.last_place
        return self.changes[-1]


def listed(deltas):
    return [
        (delta.kind, *(side and side.path.decode() for side in (delta.old, delta.new)))
        for delta in deltas
        if delta.kind
    ]


CASES = {
    "a creation": ([("create", "c")], [("added", None, "c")]),
    "a deletion after a write": ([("write", "a", 5), ("remove", "a")], [("deleted", "a", None)]),
    "several writes": ([("write", "a", 5), ("write", "a", 6)], [("modified", "a", "a")]),
    "a write and its reverse": ([("write", "a", 5), ("write", "a", 1)], []),
    "a temporary file": ([("create", "t"), ("rename", "t", "u"), ("remove", "u")], []),
    "a chmod": ([("chmod", "a", 0o755)], [("metadata", "a", "a")]),
    "two renames": ([("rename", "a", "t"), ("rename", "t", "c")], [("renamed", "a", "c")]),
    "a rename and its reverse": ([("rename", "a", "t"), ("rename", "t", "a")], []),
    "an atomic save": ([("create", "t", 5), ("rename", "t", "a")], [("modified", "a", "a")]),
    "an atomic save of the same bytes": ([("create", "t", 1), ("rename", "t", "a")], []),
    "a swap": (
        [("rename", "a", "t"), ("rename", "b", "a"), ("rename", "t", "b")],
        [("renamed", "b", "a"), ("renamed", "a", "b")],
    ),
}


@pytest.mark.parametrize(("operations", "expected"), CASES.values(), ids=CASES)
def test_only_the_net_effect_remains(operations, expected):
    records = Records(a=1, b=2)
    for name, *arguments in operations:
        getattr(records, name)(*arguments)
    assert listed(records.net()) == expected


def test_paths_are_those_before_and_after_the_changes():
    records = Records()
    records.create("d", kind=S_IFDIR)
    records.create("d/f", 1)
    records.write("d/f", 2)
    records.rename("d", "e")
    records.rename("e", "later")
    assert listed(records.net(3, 4)) == [("renamed", "d", "e"), ("modified", "d/f", "e/f")]


def test_a_file_in_a_directory_that_was_made_again_is_modified():
    records = Records()
    for size in (1, 2):
        records.create("d", kind=S_IFDIR)
        records.create("d/f", size)
        records.remove("d/f")
        records.remove("d")
    assert listed(records.net(3, 4, 5, 6)) == [("modified", "d/f", "d/f")]


def test_another_writers_edit_in_between_is_noted():
    records = Records(a=1)
    for size in (2, 3, 4):
        records.write("a", size)
    [ours], [everything] = records.net(1, 3), records.net()
    assert (ours.old.version.meta.size, ours.new.version.meta.size) == (1, 4)
    assert [(left.meta.size, found.meta.size) for left, found in ours.other_edits] == [(2, 3)]
    assert not everything.other_edits


def test_a_rename_over_a_file_is_displayed_as_one_change_and_counted_as_two():
    records = Records(a=1, b=2)
    records.rename("a", "b")
    assert sorted(listed(records.net())) == [("deleted", "b", None), ("renamed", "a", "b")]
    displayed = as_displayed(records.net(), records)
    assert listed(displayed) == [("renamed", "a", "b")]
    assert list(kinds(displayed)) == ["renamed", "deleted"]


def test_a_save_that_keeps_a_backup_is_displayed_as_a_modification():
    records = Records(a=1)
    records.rename("a", "a.bak")
    records.create("a", 2)
    assert listed(as_displayed(records.net(), records)) == [("modified", "a", "a"), ("added", None, "a.bak")]
