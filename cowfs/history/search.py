"""Tests whether a change added or removed some text, in constant memory however large the file is."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from stat import S_IFLNK, S_IFREG

from cowfs.history.versions import Content, Version, Versions
from cowfs.store.records import BLOCK, block_count

_READ_WHOLE = 4 * BLOCK


def count_differs(versions: Versions, old: Version | None, new: Version | None, text: bytes) -> bool:
    """Whether `text` occurs a different number of times in the two versions, as `git log -S` asks.

    `text` must be shorter than a block. Raises Unavailable.
    """
    sides = [each if each and each.kind in (S_IFREG, S_IFLNK) else None for each in (old, new)]
    if all(each is None or each.meta.size <= _READ_WHOLE or each.kind == S_IFLNK for each in sides):
        was, now = (versions.read(each).count(text) if each else 0 for each in sides)
        return was != now
    one, other = (versions.content(each) if each else Content(0) for each in sides)
    if one.size < other.size:
        one, other = other, one
    # A match can span two blocks, so the neighbours of each differing block are searched too.
    blocks = {*versions.differing(one, other), other.size // BLOCK}
    near = sorted({number + by for number in blocks for by in (-1, 0, 1)} - {-1})
    return sum(_counts(versions, one, near, text)) != sum(_counts(versions, other, near, text))


def _counts(versions: Versions, content: Content, blocks: Iterable[int], text: bytes) -> Iterator[int]:
    present = (number for number in blocks if number < block_count(content.size))
    for _, run in groupby(enumerate(present), key=lambda each: each[1] - each[0]):
        carried = b""
        for _, number in run:
            *before, rest = (carried + versions.block(content, number)).split(text)
            carried = rest[max(0, len(rest) - len(text) + 1) :]
            yield len(before)
