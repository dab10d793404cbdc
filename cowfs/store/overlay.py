"""Writes that LMDB does not have yet, in a dict that can also be read in key order."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter

from cowfs.store.journal import Writes

Write = tuple[bytes, bytes | None]
_INSERTED_ONE_BY_ONE = 64


class Overlay(dict[bytes, bytes | None]):
    """Pending writes, in which None is a deletion.

    Keys are only ever added, and are sorted only when a scan needs it, so that writes stay cheap.
    """

    def __init__(self, writes: Writes | None = None) -> None:
        super().__init__(writes or {})
        self._sorted: list[bytes] = []

    def between(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[Write]:
        """The keys with start <= key < stop that are here now, each with its value when it is reached."""
        keys = self._sorted
        new = list(islice(reversed(self), len(self) - len(keys)))
        if len(new) > _INSERTED_ONE_BY_ONE:
            keys += new
            keys.sort()
        else:
            for key in new:
                insort(keys, key)
        found = keys[bisect_left(keys, start) : bisect_left(keys, stop)]
        return ((key, self[key]) for key in (reversed(found) if reverse else found))


def laid_over(
    layers: Sequence[Iterable[Write]], stored: Iterable[Write], reverse: bool
) -> Iterator[tuple[bytes, bytes]]:
    """Merges pending writes, newest layer first, over the stored entries.

    The merge is stable, so the newest value of a key wins.
    """
    previous = None
    for key, value in heapq.merge(*layers, stored, key=itemgetter(0), reverse=reverse):
        if key != previous and value is not None:
            yield key, value
        previous = key
