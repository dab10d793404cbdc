"""A snapshot that also reports where it is wrong: lost contents, and changes that were not recorded."""

import time
from collections.abc import Iterator
from stat import S_IFDIR, S_IFREG, S_IRUSR, S_ISDIR

from cowfs.history.reader import Reader
from cowfs.history.snapshot import ChangesSince, FoundVersion, Snapshot
from cowfs.history.versions import before
from cowfs.store import unmounted_spans
from cowfs.store.chunks import Unavailable
from cowfs.store.records import ROOT, Change, Meta, StepId

CHANGED = (
    "it was changed or made later with no record (unmounted, underneath or excluded), so this is a newer one"
)
NAMES_CHANGED = (
    "names in this directory came or went later with no record (unmounted, underneath or excluded)"
)
TICK_NS = 2 * 10**7  # The kernel stamps files from a clock that may be this far behind ours.


class TimedChangesSince(ChangesSince):
    """Also tracks the timestamps that reveal unrecorded changes. `when` is the point's time in ns."""

    def __init__(self, point: int, when: int) -> None:
        super().__init__(point)
        self.when = when
        # Every file that has changed since the point has a later ctime than this.
        self.settled = when - TICK_NS
        # By directory: each step that added or removed names in it, and the mtime that the step found.
        self.visits: dict[int, list[tuple[StepId, int | None]]] = {}
        self.steps: set[StepId] = set()

    def _add(self, change: Change) -> None:
        super()._add(change)
        self.steps.add(change.step)
        # A ctime may be earlier than `when`: a network filesystem has its own clock, and ours may have been
        # set back.
        if change.after and change.after.ctime != (change.before and change.before.ctime):
            self.settled = min(self.settled, change.after.ctime)
        mtimes = change.directory_mtimes or {}
        for directory in {*mtimes, *(place[0] for place in (change.unlinked, change.linked) if place)}:
            visits = self.visits.setdefault(directory, [])
            if not visits or visits[-1][0] != change.step:
                visits.append((change.step, mtimes.get(directory)))


class PastState(Snapshot):
    """The workspace at a point, as `checkout`, `exec` and `bisect` read it."""

    def __init__(self, reader: Reader, changes: TimedChangesSince) -> None:
        super().__init__(reader.store, reader.live, changes.point, changes)
        changes.catch_up(reader.store, reader.horizon)
        self._reader = reader
        self.changes = changes
        self.spans = [span for span in unmounted_spans.spans(reader.store) if span.point >= changes.point]
        self._is_copy = any(span.is_copy for span in self.spans)

    def calibrate(self) -> None:
        """Lowers `settled` to the ctime of each changed directory, since a removal's record has no time."""
        for oid in self.changes.visits:
            if node := self._live.directory(oid):
                self.changes.settled = min(self.changes.settled, self._live.meta(node).ctime)

    def mtime_of(self, found: FoundVersion) -> int:
        """Returns the mtime at the point. A directory's is the one found before its entries changed."""
        visits = self.changes.visits.get(found.oid)
        noted = visits[0][1] if visits else None
        own = found.version.meta.mtime
        return own if noted is None or (found.version.change and own <= self.changes.when) else noted

    def doubt(self, found: FoundVersion) -> str:
        """Returns why the file may differ from what it was at the point, or an empty string."""
        meta = found.version.meta
        if found.oid in self.changes.visits:
            return NAMES_CHANGED if self._names_changed(found) else ""
        if not self._is_newer(meta, found.oid == ROOT):
            return ""
        first = found.version.change
        seq = first.previous if first else self._reader.chains.object(found.oid).last if found.oid else 0
        last = self._store.change(seq) if seq else None
        if last and last.after and last.after.ctime == meta.ctime:
            return ""
        return NAMES_CHANGED if found.version.kind == S_IFDIR else CHANGED

    def _is_newer(self, meta: Meta, is_root: bool) -> bool:
        # A ctime also changes when the workspace is copied or renamed, and through another hard link or a
        # temporary chmod. In those cases, require a newer mtime as well.
        is_linked = meta.nlink > 1 and not S_ISDIR(meta.mode)
        moves_by_itself = self._is_copy or is_root or is_linked or not meta.mode & S_IRUSR
        return meta.ctime > self.changes.when and (meta.mtime > self.changes.when or not moves_by_itself)

    def _names_changed(self, directory: FoundVersion) -> bool:
        """Whether the directory's mtime changed at a time when no recorded step was changing it."""
        node, now = self.node_of(directory), time.time_ns()
        explained = self.changes.when
        for step_id, mtime in self.changes.visits[directory.oid]:
            if mtime is not None and explained < mtime <= now and not self._was_touched(directory):
                return True
            step = self._store.step(step_id)
            explained = max(explained, int(step.ended * 1e9) + 1000 if step and step.ended else now)
        is_later = node is not None and explained < self._live.meta(node).mtime <= now
        return is_later and not self._was_touched(directory)

    def _was_touched(self, directory: FoundVersion) -> bool:
        return any(change.wrote for change in self._reader.chains.since(directory.oid, self.changes.point))

    def known_gaps(self) -> Iterator[tuple[bytes, str]]:
        """Yields the lost or doubtful paths among those changed since the point. It scans no tree."""
        chains, point = self._reader.chains, self.changes.point
        for oid in self.since.first:
            if version := before(self.first_change(oid)):
                found = FoundVersion(oid, version)
                if reason := self.loss(found) or self.doubt(found):
                    yield from ((chains.path(place, point), reason) for place in chains.names_at(oid, point))

    def loss(self, found: FoundVersion) -> str:
        """Returns why the file's contents cannot be read, or an empty string."""
        try:
            if found.version.kind == S_IFREG:
                self._reader.versions.content(found.version)
        except Unavailable as reason:
            return str(reason)
        return ""
