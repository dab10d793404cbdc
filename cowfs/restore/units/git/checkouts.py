"""Restores a worktree's HEAD, its current branch and its index together or not at all."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from stat import S_IFDIR

from cowfs.git.files import ContentsUnavailable, GitFiles
from cowfs.git.index import Neighbours, objects_named, same_entries, staged_tree
from cowfs.git.layout import Role, is_shared, split_worktree
from cowfs.git.refs import is_id, target_of
from cowfs.history.git.views import GitDirectory, GitSnapshot, Timeline
from cowfs.history.versions import Version
from cowfs.restore.plan import Action
from cowfs.restore.units.git import outside
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.refs import RefPlanner
from cowfs.restore.units.git.selection import RefSelection
from cowfs.restore.units.unit import PlanContext


class Worktree:
    """One worktree's HEAD, branch and index.

    `prefix` is empty for the main worktree, and `worktrees/NAME/` for a linked one.
    """

    def __init__(
        self,
        context: PlanContext,
        directory: GitDirectory,
        timeline: Timeline,
        editing: GitFileActions,
        prefix: bytes,
    ) -> None:
        self._context = context
        self._directory = directory
        self._timeline = timeline
        self._editing = editing
        self._earlier, self._later = editing.earlier, editing.later
        self.prefix = prefix
        self.head = prefix + b"HEAD"
        self._index = prefix + b"index"
        self.path = directory.site.path_of(prefix).rstrip(b"/")
        self.is_new = editing.made(prefix.rstrip(b"/"))
        self._was_removed = bool(prefix) and directory.entry(prefix.rstrip(b"/")) is None
        self.comes_or_goes = self.is_new or self._was_removed  # then all its files are restored with it
        roles = list(editing.by_role) if self.comes_or_goes else [Role.CHECKOUT]
        pairs = [pair for role in roles for pair in editing.by_role[role] if self.owns(pair[0])]
        self.paths = {path for path, _ in pairs}
        self.deltas = [delta for _, delta in pairs]
        self._other_edits = [
            each for path, delta in pairs if path == self._index for each in delta.other_edits
        ]
        self.is_chosen = self.goes_back = False
        self.index_is_lost = False

    def owns(self, path: bytes) -> bool:
        """Whether the file or ref belongs to this worktree alone."""
        return split_worktree(path)[0] == self.prefix and not is_shared(path)

    @cached_property
    def branch(self) -> bytes | None:
        return target_of(self._timeline.now.get(self.head))

    def branches(self, ref_planner: RefPlanner) -> list[bytes]:
        """The branch that HEAD is on now, and the one that it would be on after the restore."""
        return list(filter(None, {self.branch, target_of(ref_planner.wanted.get(self.head))}))

    def at_stake(self, ref_planner: RefPlanner) -> list[bytes]:
        """Which of HEAD, the branch and the index the restore would change."""
        refs = [ref for ref in (self.head, self.branch) if ref in ref_planner.wanted]
        return [*refs, self._index] if self._index_would_change else refs

    @cached_property
    def _index_would_change(self) -> bool:
        index = self._index
        return index in self.paths and not self._is_staged_alike(self._earlier[index], self._present_index)

    @property
    def _present_index(self) -> Version | None:
        return self._directory.present(self._index)

    def _neighbours(self) -> Neighbours:
        views: list[GitFiles] = [
            GitSnapshot(self._directory, {}),
            GitSnapshot(self._directory, self._earlier),
        ]

        def read(name: bytes) -> bytes | None:
            with contextlib.suppress(ContentsUnavailable):
                return next(filter(None, (view.read(self.prefix + name) for view in views)), None)
            return None

        return read

    def _read(self, version: Version | None) -> bytes:
        return GitSnapshot(self._directory, {self._index: version}).read(self._index) or b""

    def _is_staged_alike(self, one: Version | None, other: Version | None) -> bool:
        if one is other or (one and other and self._context.reader.versions.same_contents(one, other)):
            return True
        try:
            return same_entries(self._read(one), self._read(other), self._neighbours())
        except ContentsUnavailable:
            return False

    def index_has_moved(self) -> bool:
        """Whether someone else changed what is staged since the work."""
        if self._index in self.paths:
            pairs = [*self._other_edits, (self._later[self._index], self._present_index)]
            return not all(self._is_staged_alike(*pair) for pair in pairs)
        # A refresh underneath the mount cannot be told from a change. Ignoring it is safe, because the work
        # did not touch the index, so the restore does not overwrite it.
        found = self._timeline.before.files
        assert isinstance(found, GitSnapshot)
        try:
            found.read(self._index, 0, 1)
        except ContentsUnavailable:
            return False
        return not self._is_staged_alike(found.version(self._index), self._present_index)

    def is_free(self, ref_planner: RefPlanner, object_check: ObjectCheck) -> bool:
        """Whether HEAD, the branch and the index can all be restored without losing later work."""
        if not (self.paths or self.at_stake(ref_planner) or any(map(self.owns, self._timeline.moves))):
            return not self._timeline.was_moved_by_others(self.head)  # This avoids reading a large index.
        if not all(map(ref_planner.is_free, (self.head, *self.branches(ref_planner)))):
            return False
        is_in_the_way = self._index not in self.paths or self._index_would_change
        if is_in_the_way and self.index_has_moved() and not self._was_only_refreshed(object_check):
            return False
        self.index_is_lost = not all(map(object_check.has, self.objects_to_stage()))
        return not self.index_is_lost

    def _was_only_refreshed(self, object_check: ObjectCheck) -> bool:
        """Whether an index that was replaced underneath the mount is safe to overwrite.

        The version that the work left is not available for comparison, so it is safe only if nothing is
        staged now.
        """
        with contextlib.suppress(ContentsUnavailable):
            self._read(self._later.get(self._index))
            return False
        tip = self._timeline.now.resolve(self.head)
        commit = object_check.graph.commit(tip) if tip and is_id(tip) else None
        with contextlib.suppress(ContentsUnavailable):
            return commit is not None and staged_tree(self._read(self._present_index)) == commit.tree
        return False

    def objects_to_stage(self) -> Iterator[bytes]:
        """The objects that the earlier index refers to and the present one does not."""
        with contextlib.suppress(ContentsUnavailable):  # Restoring the index then fails, and reports why.
            if self._index in self.paths:
                indexes = (self._earlier[self._index], self._present_index)
                wanted, present = (objects_named(self._read(each), self._neighbours()) for each in indexes)
                yield from wanted - present

    @cached_property
    def lies_outside(self) -> str | None:
        """The path of a linked worktree that lies outside every root, or None."""
        path = self.prefix + b"gitdir"
        version = self._earlier.get(path) or self._directory.present(path)
        dot_git = outside.pointed_at(self._context, version, self._directory.site.path_of(self.prefix))
        if not self.prefix or dot_git is None or self._context.around.relative(dot_git) is not None:
            return None
        return dot_git.removesuffix("/.git")

    @property
    def is_in_use_outside(self) -> bool:
        is_sound = self.branch or is_id(self._timeline.now.get(self.head))
        return bool(self.lies_outside and is_sound and not outside.is_gone(self.lies_outside))

    def what_stays_outside(self, is_at_stake: bool) -> str:
        where = f"the worktree {self.lies_outside} lies outside the workspace"
        if is_at_stake and self.is_in_use_outside:
            return f"{where}, so its files, HEAD, branch and index stay as they are"
        returns = self.goes_back and self._was_removed
        is_gone = returns and self.lies_outside and outside.is_gone(self.lies_outside)
        return f"{where}, so its files stay deleted" if is_gone else ""

    def actions(self) -> list[Action]:
        actions = self._editing.force(self.deltas if self.goes_back else ())
        for action in actions:
            # Git would treat a leftover directory as a worktree or a rebase in progress, so remove it with
            # all that it holds.
            action.empties = action.removes and action.file_kind == S_IFDIR
        return actions

    def choose(self, selection: RefSelection, ref_planner: RefPlanner) -> None:
        """Selecting one of HEAD, the branch and the index selects all three, and HEAD's earlier branch."""
        moving = [ref for ref in (self.branch,) if ref and ref in ref_planner.wanted]
        self.is_chosen = any(map(selection.has_ref, (*self.paths, self.head, *moving)))
        if self.is_chosen:
            branch = (
                target_of(ref_planner.wanted[self.head]) if self.head in ref_planner.wanted else self.branch
            )
            selection.add([self.head, *filter(None, [branch]), *filter(self.owns, self._timeline.moves)])


def decide_checkouts(
    checkouts: list[Worktree], selection: RefSelection, ref_planner: RefPlanner, object_check: ObjectCheck
) -> Callable[[bytes], bool]:
    """Decides which worktrees are restored.

    Returns a function that says whether a ref must stay because its worktree does.
    """
    for each in checkouts:
        each.choose(selection, ref_planner)
        each.goes_back = (
            each.is_chosen and not each.is_in_use_outside and each.is_free(ref_planner, object_check)
        )
    held = {each.branch for each in checkouts if not each.goes_back} & ref_planner.wanted.keys()
    for each in checkouts:
        each.goes_back &= held.isdisjoint(each.branches(ref_planner))
    staying = [each for each in checkouts if not each.goes_back]
    return lambda ref: any(ref == each.branch or each.owns(ref) for each in staying)
