"""The check of LMDB's pages, on files that LMDB wrote and the test then damaged."""

import os
import struct

import lmdb
import pytest

from cowfs.store.pages import PageFile

PAGE = os.sysconf("SC_PAGE_SIZE")
HEADER = 16  # of a page on a 64-bit machine
LARGE = b"large value " * 20_000
DELETED = b"deleted value"
ENTRIES = {b"key %04d" % n: b"value %04d " % n * 10 for n in range(3000)} | {b"large": LARGE}


@pytest.fixture
def data(tmp_path):
    """A file with branch, leaf, overflow and free pages."""
    with lmdb.open(str(tmp_path), map_size=64 << 20, lib_version=0) as env:
        with env.begin(write=True) as transaction:
            for key, value in {**ENTRIES, b"zz": DELETED * 20_000}.items():
                transaction.put(key, value)
        with env.begin(write=True) as transaction:
            transaction.delete(b"zz")
    return tmp_path / "data.mdb"


def page_with(data, text):
    return data.read_bytes().index(text) // PAGE * PAGE


def overwrite(data, offset, content):
    with open(data, "r+b") as file:
        file.seek(offset)
        file.write(content)


def verify(data, thoroughly=True):
    with PageFile(str(data)) as pages:
        return pages.verify(thoroughly)


def salvage(data):
    with PageFile(str(data)) as pages:
        return dict(pages.entries())


def test_a_sound_file_has_no_faults_and_gives_every_entry_in_order(data):
    assert verify(data) == []
    assert list(salvage(data).items()) == sorted(ENTRIES.items())


@pytest.mark.parametrize(
    ("offset", "content"),
    [
        pytest.param(0, bytes(PAGE), id="zeroed"),
        pytest.param(0, struct.pack("N", 1 << 40), id="wrong page number"),
        pytest.param(10, b"\xff\xff", id="unknown flags"),
        pytest.param(12, b"\xff\xff", id="free space outside the page"),
        pytest.param(HEADER, b"\xff\xff", id="entry outside the page"),
    ],
)
def test_a_damaged_leaf_is_reported_with_a_key_range_that_covers_the_loss(data, offset, content):
    overwrite(data, page_with(data, b"value 1500") + offset, content)
    (fault,) = verify(data)
    found = salvage(data)
    lost = ENTRIES.keys() - found.keys()
    assert found.items() <= ENTRIES.items()
    assert 0 < len(lost) <= PAGE // 100
    assert all(fault.start <= key < fault.stop for key in lost)


def test_a_key_out_of_order_is_a_fault(data):
    data.write_bytes(data.read_bytes().replace(b"key 1500value", b"key 0000value"))
    assert len(verify(data)) == 1
    assert salvage(data) == {key: value for key, value in ENTRIES.items() if key != b"key 1500"}


@pytest.mark.parametrize(("start", "stop", "faults"), [(b"key 1", b"key 2", 1), (b"key 25", b"key 26", 0)])
def test_a_range_is_checked_by_its_own_pages(data, start, stop, faults):
    overwrite(data, page_with(data, b"value 1500"), bytes(PAGE))
    with PageFile(str(data)) as pages:
        assert len(pages.verify_range(start, stop)) == faults


def test_only_the_thorough_check_reads_the_header_of_a_large_value(data):
    overwrite(data, page_with(data, LARGE), bytes(HEADER))
    assert (len(verify(data, thoroughly=False)), len(verify(data))) == (0, 1)


def test_a_truncated_file_is_a_fault(data):
    os.truncate(data, data.stat().st_size // 2)
    assert verify(data)


def test_with_the_newest_header_damaged_the_commit_before_is_read(data):
    overwrite(data, 0, bytes(PAGE))
    assert [fault.is_tail for fault in verify(data)] == [True]
    assert salvage(data).keys() == {*ENTRIES, b"zz"}


def test_with_both_headers_damaged_the_file_is_unreadable(data):
    overwrite(data, 0, bytes(2 * PAGE))
    with PageFile(str(data)) as pages:
        assert not pages.is_readable


def test_erasing_removes_deleted_values_and_leaves_what_lmdb_reads(data):
    assert DELETED in data.read_bytes()
    with PageFile(str(data)) as pages:
        assert pages.verify(thoroughly=True) == []
        pages.erase_unused()
    assert DELETED not in data.read_bytes()
    with lmdb.open(str(data.parent), lib_version=0) as env, env.begin() as transaction:
        assert dict(transaction.cursor()) == ENTRIES
