"""Finds what changed while the workspace was not mounted.

There are no records of that, so ctimes are used.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import takewhile
from stat import S_IFDIR, S_ISDIR

from cowfs.history.reader import Reader
from cowfs.history.tree_search import Found
from cowfs.store.records import ROOT, Meta
from cowfs.store.store import Store
from cowfs.store.unmounted_spans import FILE_CLOCK_LAG_NS, spans

FILE_CHANGED = "it changed while the workspace was not mounted, and what it was before is not known"
NAMES_CHANGED = "names in this directory came or went while the workspace was not mounted"


class _Periods:
    """A set of times, given as periods that do not overlap."""

    def __init__(self, periods: list[tuple[int, int]]) -> None:
        """A time lies in a period if an odd number of edges come before it."""
        self._edges = sorted(edge for period in periods if period[0] < period[1] for edge in period)

    def __contains__(self, moment: int) -> bool:
        return bool(bisect_left(self._edges, moment) % 2)


class UnmountedPeriods:
    """The times, since a point, at which nothing was mounted. `when` is the time of that point."""

    def __init__(self, store: Store, point: int, when: int) -> None:
        self._point = point
        found = list(takewhile(lambda span: span.point >= point, spans(store)))
        self._is_empty = not found
        periods = [(max(span.start, when), span.end or time.time_ns()) for span in found]
        self._any = _Periods(periods)
        self._in_place = _Periods(
            [each for each, span in zip(periods, found, strict=True) if not span.is_copy]
        )
        # A restore can run without a mount and is still recorded, so its time is excluded.
        restoring: list[tuple[int, int]] = []
        for restore in store.restores() if found else ():
            if restore.point < point:
                break
            for step in store.steps(restore.id):
                start, end = (
                    int(step.started * 1e9) - FILE_CLOCK_LAG_NS,
                    int((step.ended or step.started) * 1e9) + 1000,
                )
                restoring.append((start, min(end, restoring[-1][0]) if restoring else end))
        self._restoring = _Periods(restoring)

    def covers(self, moment: int) -> bool:
        return moment in self._any

    def __contains__(self, moment: int) -> bool:
        """Whether a change at that time left no record."""
        return moment in self._any and moment not in self._restoring

    def saw_change(self, meta: Meta, is_root: bool = False) -> bool:
        """Whether the file's timestamps show a change at an unrecorded time.

        A ctime also changes when the workspace is copied or renamed, or a hard link is made from outside. In
        those cases the mtime decides.
        """
        is_linked = meta.nlink > 1 and not S_ISDIR(meta.mode)
        if meta.ctime in self._in_place and not is_linked and not is_root:
            return meta.ctime in self
        return meta.mtime in self and (is_linked or is_root or meta.ctime in self._any)

    def reason(self, found: Found) -> str | None:
        """Why a restore cannot revert what a search found, if it changed while nothing was mounted."""
        if not self.saw_change(found.meta, found.is_root):
            return None
        if found.is_absent:
            return "it is absent, and " + NAMES_CHANGED.replace("this", "its")
        return NAMES_CHANGED if S_ISDIR(found.meta.mode) else FILE_CHANGED

    def found_by_later_changes(self, reader: Reader) -> Iterator[tuple[bytes, str]]:
        """Finds unrecorded changes whose timestamps now survive only in the pre-images of later ones."""
        point = self._point
        made: set[int] = set()
        suspects: dict[int, str] = {}
        for change in () if self._is_empty else reader.store.changes(point, reader.horizon):
            if change.previous < point:
                if change.before is None:
                    made.add(change.oid)
                elif self.saw_change(change.before, change.oid == ROOT):
                    suspects[change.oid] = NAMES_CHANGED if change.kind == S_IFDIR else FILE_CHANGED
            for oid, mtime in (change.directory_mtimes or {}).items():
                if mtime in self and oid not in made:
                    suspects[oid] = NAMES_CHANGED
        for oid, reason in suspects.items():
            place = reader.chains.place_at(oid, point)
            yield reader.chains.path(place, point) if place else b"", reason
