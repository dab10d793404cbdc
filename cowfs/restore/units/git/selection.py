"""Which files and refs of a repository a request means."""

from collections.abc import Iterable

from cowfs.git.layout import log_path, split_worktree
from cowfs.git.refs import PACKED, STASH
from cowfs.history.git.views import Timeline
from cowfs.history.reader import is_under


class Selection:
    """`tops` are paths in the git directory; None means all of it."""

    def __init__(self, timeline: Timeline, tops: Iterable[bytes] | None) -> None:
        self._timeline = timeline
        self.is_all = tops is None
        self._tops = set(tops or ())

    def add(self, refs: Iterable[bytes]) -> None:
        self._tops.update(refs)

    def has_file(self, path: bytes) -> bool:
        return self.is_all or path in self._tops or is_under(path, self._tops)

    def has_ref(self, ref: bytes) -> bool:
        """By its own path, whether or not a file is there, or by that of a file that holds it."""
        if self.has_file(ref) or (ref == STASH and self.has_file(log_path(ref))):
            return True
        if any(top.startswith(split_worktree(ref)[0] + b"reftable") for top in self._tops):
            return True
        states = (refs for run in self._timeline.runs for refs in (run.before, run.after))
        return PACKED in self._tops and len({(refs.packed or {}).get(ref) for refs in states}) > 1
