"""Decides which of a repository's files and refs the paths in a request select."""

from collections.abc import Iterable

from cowfs.git.layout import log_path, split_worktree
from cowfs.git.refs import PACKED, STASH
from cowfs.history.git.views import Timeline
from cowfs.history.reader import is_under


class RefSelection:
    """The selected part of a repository. `tops` are paths in the git directory; None selects all of it."""

    def __init__(self, timeline: Timeline, tops: Iterable[bytes] | None) -> None:
        self._timeline = timeline
        self.is_all = tops is None
        self._tops = set(tops or ())

    def add(self, refs: Iterable[bytes]) -> None:
        self._tops.update(refs)

    def has_file(self, path: bytes) -> bool:
        return self.is_all or path in self._tops or is_under(path, self._tops)

    def has_ref(self, ref: bytes) -> bool:
        """Whether the ref is selected: by its loose path, even if packed, or by a file that holds it."""
        if self.has_file(ref) or (ref == STASH and self.has_file(log_path(ref))):
            return True
        if any(top.startswith(split_worktree(ref)[0] + b"reftable") for top in self._tops):
            return True
        states = (refs for run in self._timeline.runs for refs in (run.before, run.after))
        return PACKED in self._tops and len({(refs.packed or {}).get(ref) for refs in states}) > 1
