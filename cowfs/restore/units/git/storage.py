"""Writes what was decided for the refs: by putting their old files back if that does it, else by editing."""

from cowfs.git.editing import Update, writes_for
from cowfs.git.files import ContentsUnavailable
from cowfs.git.layout import Role, is_shared, ref_of_log, split_worktree
from cowfs.git.refs import PACKED, STASH, Refs
from cowfs.git.reftable import ReflogEntry
from cowfs.history.git.views import GitDirectory, GitSnapshot, Timeline
from cowfs.history.net_changes import Delta
from cowfs.restore.plan import Action
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.git.checkouts import Worktree
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.git.selection import RefSelection


class RefWriter:
    """Writes the decided refs and reflogs, in whichever format the repository uses."""

    def __init__(
        self, directory: GitDirectory, timeline: Timeline, editing: GitFileActions, checkouts: list[Worktree]
    ) -> None:
        self._directory = directory
        self._timeline = timeline
        self._editing = editing
        self._checkouts = checkouts
        self._files = [*editing.by_role[Role.REF], *editing.by_role[Role.LOG]]

    def _is_ours_to_write(self, path: bytes) -> bool:
        return not any(each.comes_or_goes and each.owns(path) for each in self._checkouts)

    def can_be_put_back(self, update: Update) -> bool:
        """Whether restoring the old files gives exactly these refs and logs. The undo is then byte-exact."""
        own = [ref_of_log(path) for path, _ in self._files if path != PACKED and b"refs" not in path]
        if any(each.owns(path) for each in self._checkouts if not each.goes_back for path in own):
            return False
        deltas = [delta for _, delta in self._files]
        if not all(map(self._editing.is_as_left, deltas)):
            return False
        now = self._timeline.now
        then = Refs(GitSnapshot(self._directory, self._directory.sides(deltas, after=False)), now)
        refs = {*self._timeline.moves, *((then.packed or {}).keys() ^ (now.packed or {}).keys())}
        refs.update(filter(is_shared, (ref_of_log(path) for path, _ in self._files)))
        logged = {ref for run in self._timeline.runs for ref in run.logged}
        if now.has_lost_its_reftables:
            logged.clear()  # The logs were in the tables, so there are no present ones to preserve.
        return all(then.get(ref) == update.values.get(ref, now.get(ref)) for ref in refs) and all(
            _named_in(ref, then.log(ref)) == _named_in(ref, update.logs.get(ref, now.log(ref)))
            for ref in logged
        )

    def put_back(self) -> list[Action]:
        return self._editing.force(delta for path, delta in self._files if self._is_ours_to_write(path))

    def edit(self, update: Update, selection: RefSelection) -> list[Action]:
        editing = self._editing
        values = {ref: value for ref, value in update.values.items() if self._is_ours_to_write(ref)}
        logs = {ref: log for ref, log in update.logs.items() if self._is_ours_to_write(ref)}
        try:
            writes = writes_for(self._timeline.now, Update(values, logs, update.peeled), editing.can_write)
        except (ContentsUnavailable, ValueError, OverflowError):
            editing.findings.failures.append(
                Problem(self._directory.site.path, Code.UNAVAILABLE, "its refs cannot be edited")
            )
            return []
        others = [
            delta
            for path, delta in self._files
            if _holds_no_value(path, delta) and path not in writes
            if selection.has_file(path) and self._is_ours_to_write(path)
        ]
        written = [action for path, data in writes.items() for action in editing.write(path, data)]
        return written + editing.if_as_left(others)


def _named_in(ref: bytes, log: list[ReflogEntry] | None) -> set[tuple[bytes, bytes]]:
    return {(b"" if ref == STASH else entry.old, entry.new) for entry in log or ()}


def _holds_no_value(path: bytes, delta: Delta) -> bool:
    """Whether the delta changes no ref's value: it is a change of mode, or the removal of `refs/` itself.

    Without that directory git does not recognise the repository.
    """
    return delta.kind == "metadata" or (delta.kind == "deleted" and split_worktree(path)[1] == b"refs")
