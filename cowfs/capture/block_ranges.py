"""Sets of block numbers, as sorted lists of half-open spans. A sparse file may have trillions of blocks."""

from bisect import bisect_right
from operator import itemgetter

Spans = list[tuple[int, int]]
_NO_END = 2**46
_end = itemgetter(1)


def overlap(spans: Spans, first: int, end: int) -> Spans:
    found = []
    for index in range(bisect_right(spans, first, key=_end), len(spans)):
        start, stop = spans[index]
        if start >= end or first >= end:
            break
        found.append((max(start, first), min(stop, end)))
    return found


def gap_at(spans: Spans, block: int) -> tuple[int, int]:
    """The range between two spans that contains `block`. It is empty if a span contains the block."""
    index = bisect_right(spans, block, key=_end)
    start, stop = spans[index - 1][1] if index else 0, spans[index][0] if index < len(spans) else _NO_END
    return (start, stop) if start <= block < stop else (0, 0)


def take(spans: Spans, first: int, end: int) -> Spans:
    """Removes the blocks from `first` up to `end`, and returns those that were there."""
    taken = overlap(spans, first, end)
    if taken:
        low = bisect_right(spans, first, key=_end)
        high = low + len(taken)
        edges = [(spans[low][0], first), (end, spans[high - 1][1])]
        spans[low:high] = [(start, stop) for start, stop in edges if start < stop]
    return taken
