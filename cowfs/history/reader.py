"""`Reader`, through which one query reads the history, and helpers for paths and gaps."""

from collections.abc import Iterable, Sequence
from stat import S_IFREG
from typing import Any

from cowfs.history.chains import NOW, Chains
from cowfs.history.displayed_changes import as_displayed, kinds, rewritten_renames
from cowfs.history.live import Live
from cowfs.history.net_changes import Delta, Side, net
from cowfs.history.partial_undos import Attempts
from cowfs.history.shared_values import with_shared_values
from cowfs.history.versions import Version, Versions
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import UNCERTAIN, Reason
from cowfs.store.records import Change, Gap, Gaps, Place, Step, StepId, Summary
from cowfs.store.store import Store

_GAP_PATHS_KEPT = 10
_CHEAPER_THAN_A_SCAN = 8  # Reading this many unwanted changes costs less than checking pages again.
_WORTH_KEEPING = 1000


class Recent(dict[tuple[tuple[StepId, int], ...], list[Delta]]):
    """Caches the last large set of net changes between queries, so that paging does not recompute it.

    `listing` holds a key and whatever a paging caller has derived from those changes.
    """

    listing: tuple[object, Any] | None = None

    def clear(self) -> None:
        super().clear()
        self.listing = None


def is_under(path: bytes, tops: Iterable[bytes]) -> bool:
    """Whether `path` is one of `tops` or lies below one. The top b"" is the workspace itself."""
    return any(_lies_in(path, top) for top in tops)


def _lies_in(path: bytes, top: bytes) -> bool:
    if top and top != b".." and not top.endswith(b"/.."):
        return path == top or path.startswith(top + b"/")
    # The workspace, or a root above it, contains every path that has no further "..".
    return not (path + b"/").startswith(top + b"/../" if top else b"../")


def add_gap(gaps: Gaps, reason: Reason | str, count: int, paths: Sequence[bytes]) -> None:
    gap = gaps.setdefault(reason, Gap(0, []))
    gap.count += count
    gap.paths += paths[: max(0, _GAP_PATHS_KEPT - len(gap.paths))]


def unrecorded(steps: Iterable[Step]) -> Gaps:
    """Merges the gaps of the steps by reason. A gap is a change that was not recorded."""
    gaps: Gaps = {}
    for step in steps:
        for reason, gap in step.gaps.items():
            add_gap(gaps, reason, gap.count, gap.paths)
    return gaps


class Reader:
    """One query's view of the history, up to `horizon`. `Workspace.reading` creates it."""

    def __init__(self, store: Store, live: Live, recent: Recent) -> None:
        self.store = store
        self.live = live
        self._start_afresh()
        self.horizon = store.state.clock  # changes from here on came after the query began
        self._recent = recent
        self.was_large = False

    def _start_afresh(self) -> None:
        self.chains = Chains(self.store)
        self.versions = Versions(self.store.chunks, self.chains, self.live)
        self.attempts = Attempts(self.store, self.chains)

    def forget(self) -> None:
        """Drops the caches, so that a walk through the whole history takes constant memory."""
        self._start_afresh()
        self.live.forget_directories()
        self.live.__exit__()
        self.store.tables.release_pages()

    def changes(self, steps: Iterable[Step]) -> list[Change]:
        """Returns the changes of these steps, in order."""
        spans, wanted = [], set()
        for step in steps:
            if step.first or step.ended is None:
                wanted.add(step.id)
                end = self.horizon if step.ended is None else min(step.last + 1, self.horizon)
                spans.append((step.first or step.point, end))
        scans: list[tuple[int, int]] = []
        for first, end in sorted(spans):
            if scans and first <= scans[-1][1] + _CHEAPER_THAN_A_SCAN:
                first, reached = scans.pop()
                end = max(end, reached)
            scans.append((first, end))
        found = (each for scan in scans for each in self.store.changes(*scan) if each.step in wanted)
        return list(with_shared_values(found))

    def net(self, changes: Sequence[Change]) -> list[Delta]:
        self.was_large |= len(changes) >= _WORTH_KEEPING
        return net(changes, self.chains, self.versions, self._read_present)

    def _read_present(self, place: Place) -> bytes | None:
        entry = self.live.at(place)
        return self.versions.read(Version(self.live.meta(entry.node), node=entry.node)) if entry else None

    def deltas(self, steps: Sequence[Step]) -> list[Delta]:
        """Returns the net changes of these steps. A large result is cached for the next page."""
        return self.netted(steps, None)

    def netted(self, steps: Sequence[Step], changes: Sequence[Change] | None) -> list[Delta]:
        """Like `deltas`, for a caller that may already have read the steps' changes."""
        key = tuple((step.id, step.last) for step in steps if step.first or step.ended is None)
        if key in self._recent:
            return self._recent[key]
        deltas = self.net(self.changes(steps) if changes is None else changes)
        if len(deltas) >= _WORTH_KEEPING and key and all(step.ended for step in steps):
            self._recent.clear()
            self._recent[key] = deltas
        return deltas

    def present_path(self, side: Side) -> bytes:
        """Returns the path that the side's file has now, after any later renames."""
        change = side.version.change
        assert change is not None
        return self.chains.path(self.chains.follow(change.oid, side.place, change.seq + 1).place, NOW)

    def within(self, deltas: Sequence[Delta], paths: Sequence[bytes]) -> Sequence[Delta]:
        """Returns the deltas under `paths`. A file may be given by its old, its new or its present path."""
        if not paths:
            return deltas
        sides = [(delta, side) for delta in deltas for side in (delta.old, delta.new) if side]
        chosen = {delta for delta, side in sides if is_under(side.path, paths)}
        if unmatched := [top for top in paths if not any(_lies_in(delta.path, top) for delta in chosen)]:
            chosen |= {d for d in deltas if d.new and is_under(self.present_path(d.new), unmatched)}
        for halves in rewritten_renames(deltas).items():
            chosen.update(() if chosen.isdisjoint(halves) else halves)
        return [delta for delta in deltas if delta in chosen]

    def assess(self, steps: Sequence[Step], deltas: Sequence[Delta]) -> tuple[Summary, Gaps, bool]:
        """Returns the counts and coverage, the gaps, and whether the answer is final.

        It is not final while an old version still depends on blocks in the real file, which could be changed
        underneath the mount.
        """
        gaps = unrecorded(steps)
        counts = {"added": 0, "deleted": 0, "modified": 0}
        total, lost, is_final = 0, 0, True
        for delta in deltas:
            if delta.kind is None:
                continue
            total += 1
            if delta.old and delta.old.version.kind == S_IFREG and (delta.rewritten or not delta.new):
                try:
                    is_final &= not self.versions.content(delta.old.version).in_file
                except Unavailable as reason:
                    lost += 1
                    add_gap(gaps, reason.reason, 1, [delta.path])
        for kind in kinds(as_displayed(deltas, self.versions)):
            counts[kind if kind in counts else "modified"] += 1
        # A harness writes its logs all the time, and an undo brings back only those that were deleted.
        logs = self.store.state.harness_logs
        changed = any(
            delta.kind and not (logs and delta.new and is_under(delta.path, logs)) for delta in deltas
        )
        summary = Summary(counts["added"], counts["modified"], counts["deleted"], "full", changed)
        if gaps:
            summary.changed = bool(changed or gaps.keys() - UNCERTAIN)
            summary.coverage = "none" if lost == total and summary.changed else "partial"
        return summary, gaps, is_final
