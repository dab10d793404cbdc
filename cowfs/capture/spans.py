"""Sets of block numbers, as sorted lists of half-open spans. A sparse file may have trillions of blocks."""

from bisect import bisect_right
from operator import itemgetter

Spans = list[tuple[int, int]]
_end = itemgetter(1)


def overlap(spans: Spans, first: int, end: int) -> Spans:
    found = []
    for index in range(bisect_right(spans, first, key=_end), len(spans)):
        start, stop = spans[index]
        if start >= end or first >= end:
            break
        found.append((max(start, first), min(stop, end)))
    return found


def take(spans: Spans, first: int, end: int) -> Spans:
    """Removes the blocks from `first` up to `end`, and returns those that were there."""
    taken = overlap(spans, first, end)
    if taken:
        low = bisect_right(spans, first, key=_end)
        high = low + len(taken)
        edges = [(spans[low][0], first), (end, spans[high - 1][1])]
        spans[low:high] = [(start, stop) for start, stop in edges if start < stop]
    return taken
