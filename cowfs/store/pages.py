"""Checks and salvages LMDB's data file by reading its pages directly, without trusting their contents.

LMDB follows the offsets in its pages through a mapping, so a damaged page can kill the process or end a scan
early. The layouts are `MDB_page`, `MDB_node` and `MDB_meta` of LMDB 0.9's mdb.c. No write may be under way.
"""

import errno
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, Self

from cowfs.linux import libc
from cowfs.store import cancellation
from cowfs.store.records import Loss

AFTER_EVERY_KEY = b"\xff"

_PAGE = struct.Struct("NHHHH")  # number, unused, flags, start and end of the gap in its middle
_OVERFLOW_PAGE = struct.Struct("NHHI")  # number, unused, flags, length in pages
_META = struct.Struct("NHHI" + "IIPN" + "IHHNNNNN" * 2 + "NN")
_NODE = struct.Struct("IHH")  # size of the value (or a child's number), flags, size of the key
_NUMBER = struct.Struct("N")
_MAGIC, _VERSION = 0xBEEFC0DE, 1
_BRANCH, _LEAF, _OVERFLOW, _META_PAGE = 1, 2, 4, 8
_INTEGER_KEYS, _BIG_VALUE = 8, 1
_NO_PAGE = 2 ** (8 * _NUMBER.size) - 1
_PAGE_SIZES = (4096, 8192, 16384, 32768)
_DEEPEST = 32
_ZEROS = bytes(1 << 20)


class _Tree(NamedTuple):
    page_size: int  # set only in the tree of free pages
    flags: int
    depth: int
    branches: int
    leaves: int
    overflows: int
    entries: int
    root: int


class _Node(NamedTuple):
    key: bytes
    size: int  # in a branch, the child's number
    offset: int  # of the value, in its page
    overflow: int  # the first page of a value that has its own, or 0


class _Page(NamedTuple):
    number: int
    data: bytes
    nodes: list[_Node]  # none for a branch


_key_of = attrgetter("key")


@lru_cache(32)  # Queries read the same few pages again and again, so parsing is cached.
def _nodes(
    data: bytes, is_leaf: bool, last_page: int, file_length: int, keys: tuple[bytes, bytes] | None
) -> tuple[list[_Node], bool]:
    """Parses a page. Returns the nodes that lie inside it, and whether they fill it exactly, as they do in
    every page that LMDB writes. With `keys`, a node must also be in order and in that range.
    """
    size_of_page = len(data)
    _, _, flags, lower, upper = _PAGE.unpack_from(data)
    if flags not in (_BRANCH, _LEAF) or not _PAGE.size < lower <= upper <= size_of_page or lower % 2:
        return [], False
    nodes, filled = [], upper
    for offset in memoryview(data)[_PAGE.size : lower].cast("H"):
        if not upper <= offset <= size_of_page - _NODE.size:
            continue
        size, flags, key_size = _NODE.unpack_from(data, offset)
        value = offset + _NODE.size + key_size
        end = value + (0 if not is_leaf else _NUMBER.size if flags else size)
        if end > size_of_page or flags > is_leaf * _BIG_VALUE or key_size > 511:
            continue
        overflow = _NUMBER.unpack_from(data, value)[0] if flags else 0
        if flags and not 2 <= overflow <= last_page + 1 - _pages_for(size, size_of_page):
            continue
        if flags and overflow * size_of_page + _PAGE.size + size > file_length:
            continue
        nodes.append(_Node(data[value - key_size : value], size, value, overflow))
        filled += (end - offset + 1) & ~1
    if keys:
        nodes = _in_order(nodes, *keys, is_leaf)
    return nodes, filled == size_of_page and len(nodes) * 2 == lower - _PAGE.size


def _pages_for(size: int, size_of_page: int) -> int:
    return -(-(_PAGE.size + size) // size_of_page)


class PageFile:
    """An LMDB data file, opened without LMDB. Damage that its methods find is added to `faults`."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR)
        self._length = os.fstat(self._fd).st_size
        self.faults: list[Loss] = []
        self.is_readable = False
        self._read_headers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def _read(self, offset: int, length: int) -> bytes:
        try:
            return os.pread(self._fd, length, offset) if offset + length <= self._length else b""
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return b""

    def _read_headers(self) -> None:
        """Finds the newest intact header. LMDB writes even commits to page 0 and odd ones to page 1."""
        found = []
        for offset in (0, *_PAGE_SIZES):
            fields = _META.unpack(self._read(offset, _META.size) or bytes(_META.size))
            free, main, commit = _Tree(*fields[8:16]), _Tree(*fields[16:24]), fields[25]
            if (
                (fields[0], fields[2], *fields[4:7]) == (bool(offset), _META_PAGE, _MAGIC, _VERSION, 0)
                and free.page_size in ((offset,) if offset else _PAGE_SIZES)
                and (free.flags & 0x7E, main.flags) == (_INTEGER_KEYS, 0)
                and (commit % 2 == bool(offset) or not commit)
            ):
                found.append((commit, free, main, fields[24]))
            if len(found) == 2:
                break
        if len(found) < 2 or abs(found[0][0] - found[1][0]) > 1:
            self.faults.append(
                Loss("a header of data.mdb is damaged: the newest history may be lost", is_tail=True)
            )
        if found:
            _, self._free, self._main, self._last_page = max(found)
            self._size = self._free.page_size
            self.is_readable = True

    def _walk(self, tree: _Tree, start: bytes = b"", stop: bytes = AFTER_EVERY_KEY) -> Iterator[_Page]:
        """The pages that lead to keys of that range, leaves in the order of their keys."""
        is_ordered = tree is self._main  # The free list's keys are integers in the machine's byte order.
        pending = [] if tree.root == _NO_PAGE else [(tree.root, 1, b"", AFTER_EVERY_KEY)]
        seen = set()
        while pending:
            number, depth, low, high = pending.pop()
            data = b"" if number in seen or depth > _DEEPEST else self._page(number)
            seen.add(number)
            is_leaf = bool(data) and _PAGE.unpack_from(data)[2] == _LEAF
            keys = (low, high) if is_ordered else None
            nodes, is_sound = (
                _nodes(data, is_leaf, self._last_page, self._length, keys) if data else ([], False)
            )
            if not is_sound or is_leaf != (depth == tree.depth):
                self.faults.append(
                    Loss(f"page {number} of data.mdb is damaged", low, high if is_ordered else low)
                )
            if data:
                yield _Page(number, data, nodes if is_leaf else [])
            children = range(0 if is_leaf else len(nodes))
            if children and is_ordered:
                first = bisect_right(nodes, start, 1, key=_key_of) - 1
                children = range(first, bisect_left(nodes, stop, 1, key=_key_of))
            for index in reversed(children):
                above = nodes[index + 1].key if index + 1 < len(nodes) else high
                pending.append((nodes[index].size, depth + 1, nodes[index].key if index else low, above))

    def _page(self, number: int) -> bytes:
        data = self._read(number * self._size, self._size) if 2 <= number <= self._last_page else b""
        return data if data and _PAGE.unpack_from(data)[0] == number else b""

    def _overflow_length(self, node: _Node) -> int:
        """The length of a large value in pages, according to its own header. 0 if that header is damaged."""
        header = self._read(node.overflow * self._size, _OVERFLOW_PAGE.size)
        number, _, flags, count = _OVERFLOW_PAGE.unpack(header or bytes(_OVERFLOW_PAGE.size))
        fits = _pages_for(node.size, self._size) <= count <= self._last_page + 1 - node.overflow
        return int(count) if fits and (number, flags) == (node.overflow, _OVERFLOW) else 0

    def _value(self, page: _Page, node: _Node) -> bytes:
        if node.overflow:
            return self._read(node.overflow * self._size + _PAGE.size, node.size)
        return page.data[node.offset : node.offset + node.size]

    def verify_range(self, start: bytes, stop: bytes) -> list[Loss]:
        for _ in self._walk(self._main, start, stop) if self.is_readable else ():
            cancellation.check()
        return self.faults

    def verify(self, thoroughly: bool) -> list[Loss]:
        """Checks every branch and leaf page, and the free list.

        `thoroughly` also checks the first page of each large value, which costs a seek for every chunk.
        """
        if not self.is_readable:
            return self.faults
        taken = bytearray(self._length // self._size + 1)
        free: list[int] = []

        def take(first: int, count: int) -> None:
            if not count or any(taken[first : first + count]):
                self.faults.append(Loss(f"page {first} of data.mdb is damaged"))
            taken[first : first + count] = b"\1" * count

        for tree in (self._main, self._free):
            entries = 0
            for page in self._walk(tree):
                cancellation.check()
                take(page.number, 1)
                entries += len(page.nodes)
                for node in page.nodes:
                    if node.overflow:
                        length = (
                            self._overflow_length(node) if thoroughly else _pages_for(node.size, self._size)
                        )
                        take(node.overflow, length)
                    if tree is self._free:
                        free += _page_list(self._value(page, node))
            if entries != tree.entries and not self.faults:
                self.faults.append(Loss(f"data.mdb holds {entries} entries, not {tree.entries}"))
        # LMDB would write over a page that is in use, if its free list named one.
        is_sound = all(2 <= each <= self._last_page and not any(taken[each : each + 1]) for each in free)
        is_sound &= len(set(free)) == len(free) and self._last_page <= len(taken) + len(free)
        if not is_sound and not self.faults:
            self.faults.append(Loss("the list of free pages in data.mdb is damaged"))
        return self.faults

    def entries(self) -> Iterator[tuple[bytes, bytes]]:
        """Every entry that can still be read, in key order.

        Values are not checked here, as they have their own checksums.
        """
        for page in self._walk(self._main):
            for node in page.nodes:
                yield node.key, self._value(page, node)

    def erase_unused(self) -> None:
        """Zeroes every byte that no entry uses, and returns free pages to the filesystem. Call after
        `verify`.

        It needs no free space and changes no byte that LMDB reads, so it is safe to interrupt.
        """
        assert not self.faults
        owned = [(0, 2 * self._size)]
        for tree in (self._main, self._free):
            for page in self._walk(tree):
                start = page.number * self._size
                _, _, _, lower, upper = _PAGE.unpack_from(page.data)
                owned.append((start, start + self._size))
                self._zero(start + lower, start + upper)
                for node in page.nodes:
                    if node.overflow:
                        start = node.overflow * self._size
                        owned.append((start, start + _pages_for(node.size, self._size) * self._size))
                        self._zero(start + _PAGE.size + node.size, owned[-1][1])
        reached = 0
        for start, end in [*sorted(owned), (self._length, 0)]:
            if start > reached:
                self._punch(reached, start)
            reached = end
        os.fsync(self._fd)

    def _zero(self, start: int, end: int) -> None:
        for offset in range(start, end, len(_ZEROS)):
            data = self._read(offset, min(len(_ZEROS), end - offset))
            if not _ZEROS.startswith(data):
                os.pwrite(self._fd, bytes(len(data)), offset)

    def _punch(self, start: int, end: int) -> None:
        try:
            libc.fallocate(self._fd, libc.FALLOC_PUNCH_HOLE | libc.FALLOC_KEEP_SIZE, start, end - start)
        except OSError as error:
            # Splitting an extent can itself need a block.
            if error.errno not in (errno.EOPNOTSUPP, errno.ENOSPC):
                raise
            self._zero(start, end)


def _in_order(nodes: list[_Node], low: bytes, high: bytes, is_leaf: bool) -> list[_Node]:
    """Drops the nodes whose keys are out of order or out of range.

    LMDB ignores the first key of a branch, so that node is always kept.
    """
    kept = [] if is_leaf else nodes[:1]
    for node in nodes[len(kept) :]:
        if node.key and low <= node.key < high:
            kept.append(node)
            low = node.key + b"\0"
    return kept


def _page_list(value: bytes) -> list[int]:
    """Parses an entry of the free list: a count, then that many page numbers.

    A damaged entry gives [0], which fails the check because page 0 is never free.
    """
    numbers = [each for (each,) in _NUMBER.iter_unpack(value)] if not len(value) % _NUMBER.size else []
    return numbers[1 : 1 + numbers[0]] if numbers and numbers[0] < len(numbers) else [0]
