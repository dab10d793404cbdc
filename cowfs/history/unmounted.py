"""Finds what changed while the workspace was not mounted.

There are no records of that, so ctimes are used.
"""

import os
import time
from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from stat import S_IFDIR, S_ISDIR

from cowfs.capture.policy import Policy
from cowfs.history.live import Live
from cowfs.history.reader import Reader, is_under
from cowfs.store.records import ROOT, Meta, Unmounted, meta_of
from cowfs.store.store import Store
from cowfs.store.unmounted_spans import FILE_CLOCK_LAG_NS, spans
from cowfs.tree.nodes import Node

FILE_CHANGED = "it changed while the workspace was not mounted, and what it was before is not known"
NAMES_CHANGED = "names in this directory came or went while the workspace was not mounted"
_NAMES_PER_LOCK = 256


class _Periods:
    """A set of times, given as periods that do not overlap."""

    def __init__(self, periods: list[tuple[int, int]]) -> None:
        """A time lies in a period if an odd number of edges come before it."""
        self._edges = sorted(edge for period in periods if period[0] < period[1] for edge in period)

    def __contains__(self, moment: int) -> bool:
        return bool(bisect_left(self._edges, moment) % 2)


class _Unrecorded:
    """The times, since a point, at which a change left no record."""

    def __init__(self, store: Store, found: list[Unmounted], point: int, when: int) -> None:
        periods = [(max(span.start, when), span.end or time.time_ns()) for span in found]
        self._any = _Periods(periods)
        self._in_place = _Periods(
            [each for each, span in zip(periods, found, strict=True) if not span.is_copy]
        )
        # A restore can run without a mount and is still recorded, so its time is excluded.
        restoring: list[tuple[int, int]] = []
        for restore in store.restores():
            if restore.point < point:
                break
            for step in store.steps(restore.id):
                start, end = (
                    int(step.started * 1e9) - FILE_CLOCK_LAG_NS,
                    int((step.ended or step.started) * 1e9) + 1000,
                )
                restoring.append((start, min(end, restoring[-1][0]) if restoring else end))
        self._restoring = _Periods(restoring)

    def __contains__(self, moment: int) -> bool:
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


def changed_since(
    reader: Reader,
    policy: Policy,
    point: int,
    when: float,
    paths: Sequence[bytes] = (),
    settled: Container[bytes] = (),
) -> list[tuple[bytes, str]]:
    """Returns the paths that a restore to `point` cannot revert, each with a reason. It may scan the tree.

    `when` is the time of `point`. `settled` are the paths that the caller replaces or reports in any case.
    """
    since = int(when * 1e9)
    found = []
    for span in spans(reader.store):
        if span.point < point:
            break
        found.append(span)
    if not found:
        return []
    unrecorded = _Unrecorded(reader.store, found, point, since)
    changed = dict(_found_by_later_changes(reader, unrecorded, point))
    changed = {path: reason for path, reason in changed.items() if not paths or is_under(path, paths)}
    for top in paths or [b""]:
        scan = _Scan(reader.live, policy, unrecorded).from_path(top)
        changed.update((path, reason) for path, reason in scan if path not in settled)
    return sorted((path or b".", reason) for path, reason in changed.items() if not _is_cache(path))


def _is_cache(path: bytes) -> bool:
    return b"__pycache__" in path.split(b"/")


def _found_by_later_changes(
    reader: Reader, unrecorded: _Unrecorded, point: int
) -> Iterator[tuple[bytes, str]]:
    """Finds unrecorded changes whose timestamps now survive only in the pre-images of later ones."""
    made: set[int] = set()
    suspects: dict[int, str] = {}
    for change in reader.store.changes(point, reader.horizon):
        if change.previous < point:
            if change.before is None:
                made.add(change.oid)
            elif unrecorded.saw_change(change.before, change.oid == ROOT):
                suspects[change.oid] = NAMES_CHANGED if change.kind == S_IFDIR else FILE_CHANGED
        for oid, mtime in (change.directory_mtimes or {}).items():
            if mtime in unrecorded and oid not in made:
                suspects[oid] = NAMES_CHANGED
    for oid, reason in suspects.items():
        place = reader.chains.place_at(oid, point)
        yield reader.chains.path(place, point) if place else b"", reason


class _Scan:
    """Walks the real tree, looking for timestamps that fall in an unmounted period."""

    def __init__(self, live: Live, policy: Policy, unrecorded: _Unrecorded) -> None:
        self._live = live
        self._policy = policy
        self._unrecorded = unrecorded

    def from_path(self, path: bytes) -> Iterator[tuple[bytes, str]]:
        node = self._live.tree.root
        for name in filter(None, path.split(b"/")):
            entry = self._live.child(node, name) if node.kind == S_IFDIR else None
            if entry is None:
                if self._unrecorded.saw_change(self._live.meta(node), node.parent is None):
                    yield path, "it is absent, and " + NAMES_CHANGED.replace("this", "its")
                return
            node = entry.node
        if node.kind == S_IFDIR:
            yield from self._directory(node, path)
        elif self._unrecorded.saw_change(self._live.meta(node)):
            yield path, FILE_CHANGED

    def _directory(self, directory: Node, path: bytes) -> Iterator[tuple[bytes, str]]:
        try:
            meta, names = self._live.meta(directory), self._live.listing(directory)
        except OSError as error:
            yield path, f"it cannot be searched for changes made while unmounted: {error.strerror}"
            return
        if path and b"CACHEDIR.TAG" in names:
            return
        if self._unrecorded.saw_change(meta, is_root=not path):
            yield path, NAMES_CHANGED
        prefix = path + b"/" if path else b""
        for start in range(0, len(names), _NAMES_PER_LOCK):
            for name, info in self._live.stat_names(directory, names[start : start + _NAMES_PER_LOCK]):
                yield from self._entry(directory, name, info, prefix + name)

    def _entry(
        self, parent: Node, name: bytes, info: os.stat_result, path: bytes
    ) -> Iterator[tuple[bytes, str]]:
        if not S_ISDIR(info.st_mode):
            if self._unrecorded.saw_change(meta_of(info, None)) and not self._policy.is_excluded(path, False):
                yield path, FILE_CHANGED
        elif not self._policy.is_excluded(path, True) and (entry := self._live.child(parent, name)):
            yield from self._directory(entry.node, path)
