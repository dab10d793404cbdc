"""Caches and harnesses' own state in further roots, where an undo brings back only what was deleted."""

import os
from collections import Counter
from collections.abc import Sequence

from cowfs import units
from cowfs.capture.policy import matcher
from cowfs.capture.roots import Roots
from cowfs.history.deltas import Delta, Side
from cowfs.history.reader import Reader, is_under
from cowfs.restore.plan import Plan


class NeverRewound:
    def __init__(self, roots: Roots, patterns: Sequence[str], named: Sequence[bytes]) -> None:
        """Paths that were `named` at or below such a place are taken back like any others."""
        lines = (roots.pattern(os.path.expandvars(pattern)) for pattern in patterns)
        self._matches = matcher([line for line in lines if line])
        self._named: list[bytes] = []
        self._named = [path for path in named if self.covers(path)]
        self._staying: Counter[bytes] = Counter()

    def covers(self, path: bytes) -> bool:
        return (
            path.startswith(b"../") and self._matches(os.fsdecode(path)) and not is_under(path, self._named)
        )

    def sift(self, reader: Reader, deltas: Sequence[Delta]) -> list[Delta]:
        """Those to take back."""
        inside = {
            delta
            for delta in deltas
            if all(self.covers(side.path) for side in (delta.old, delta.new) if side)
        }
        deleted = {
            delta.old.place: delta for delta in inside if delta.old and _was_deleted(reader, delta.old)
        }
        for (directory, name), delta in deleted.items():
            # A database drops its log as it goes. An old one must not come back beside the newer data.
            companions = (kind.lock_file(name) for kind in units.kinds_for_file(name, 0))
            places = [(directory, each) for each in companions if each and (directory, each) not in deleted]
            if not any(map(reader.live.at, places)):
                inside.remove(delta)
        self._staying.update(self._top(delta.path) for delta in inside if delta.kind)
        return [delta for delta in deltas if delta not in inside]

    def settle(self, plan: Plan) -> None:
        """What has been written there since is newer state, and no reason to stop."""
        self._staying.update(self._top(path) for path, _ in plan.conflicts if self.covers(path))
        plan.conflicts = [(path, reason) for path, reason in plan.conflicts if not self.covers(path)]
        for top, count in sorted(self._staying.items()):
            changes = "1 change stays" if count == 1 else f"{count:,} changes stay"
            reason = "an undo brings back only what was deleted here, unless you name the path"
            plan.notes.append((top, f"{changes}: {reason}"))

    def _top(self, path: bytes) -> bytes:
        while self.covers(above := os.path.dirname(path)):
            path = above
        return path


def _was_deleted(reader: Reader, old: Side) -> bool:
    """As against moved, or replaced by a rename over it, which is how programs save."""
    first = old.version.change
    assert first is not None
    for change in reader.chains.since(first.oid, first.seq):
        if change.unlinked == old.place:
            following = reader.store.change(change.seq + 1)
            return not change.linked and not (following and following.joined)
    return False
