"""A work tree's HEAD, the branch that it is on, and its index go back together or not at all."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from stat import S_IFDIR

from cowfs.git.files import Files, Unknown
from cowfs.git.index import Neighbours, objects_named, same_entries, staged_tree
from cowfs.git.layout import Role, is_shared, split_worktree
from cowfs.git.refs import is_id, target_of
from cowfs.history.git.views import GitDirectory, Timeline, View
from cowfs.history.versions import Version
from cowfs.restore.plan import Action
from cowfs.restore.units.git import outside
from cowfs.restore.units.git.files import Editing
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.refs import RefPlanner
from cowfs.restore.units.git.selection import Selection
from cowfs.restore.units.unit import PlanContext


class Checkout:
    """`prefix` is "" for the main work tree, and `worktrees/NAME/` for a linked one."""

    def __init__(
        self, bench: PlanContext, directory: GitDirectory, timeline: Timeline, editing: Editing, prefix: bytes
    ) -> None:
        self._bench = bench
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
        self.comes_or_goes = self.is_new or self._was_removed  # and so with every file of its own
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
        """Whether the file or ref is this work tree's alone."""
        return split_worktree(path)[0] == self.prefix and not is_shared(path)

    @cached_property
    def branch(self) -> bytes | None:
        return target_of(self._timeline.now.get(self.head))

    def branches(self, ref_planner: RefPlanner) -> list[bytes]:
        """The one that it is on, and the one that it would be on."""
        return list(filter(None, {self.branch, target_of(ref_planner.wanted.get(self.head))}))

    def at_stake(self, ref_planner: RefPlanner) -> list[bytes]:
        """Those of HEAD, the branch and the index that would change."""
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
        views: list[Files] = [View(self._directory, {}), View(self._directory, self._earlier)]

        def read(name: bytes) -> bytes | None:
            with contextlib.suppress(Unknown):
                return next(filter(None, (view.read(self.prefix + name) for view in views)), None)
            return None

        return read

    def _read(self, version: Version | None) -> bytes:
        return View(self._directory, {self._index: version}).read(self._index) or b""

    def _is_staged_alike(self, one: Version | None, other: Version | None) -> bool:
        if one is other or (one and other and self._bench.reader.versions.same_contents(one, other)):
            return True
        try:
            return same_entries(self._read(one), self._read(other), self._neighbours())
        except Unknown:
            return False

    def index_has_moved(self) -> bool:
        if self._index in self.paths:
            pairs = [*self._other_edits, (self._later[self._index], self._present_index)]
            return not all(self._is_staged_alike(*pair) for pair in pairs)
        # A refresh underneath the mount cannot be told from a change, but nothing here is overwritten.
        found = self._timeline.before.files
        assert isinstance(found, View)
        try:
            found.read(self._index, 0, 1)
        except Unknown:
            return False
        return not self._is_staged_alike(found.version(self._index), self._present_index)

    def is_free(self, ref_planner: RefPlanner, stock: ObjectCheck) -> bool:
        if not (self.paths or self.at_stake(ref_planner) or any(map(self.owns, self._timeline.moves))):
            return not self._timeline.was_moved_by_others(self.head)  # Spares reading a large index.
        if not all(map(ref_planner.is_free, (self.head, *self.branches(ref_planner)))):
            return False
        is_in_the_way = self._index not in self.paths or self._index_would_change
        if is_in_the_way and self.index_has_moved() and not self._was_only_refreshed(stock):
            return False
        self.index_is_lost = not all(map(stock.has, self.objects_to_stage()))
        return not self.index_is_lost

    def _was_only_refreshed(self, stock: ObjectCheck) -> bool:
        """Underneath the mount, where what the work left is not known. Then nothing may be staged now."""
        with contextlib.suppress(Unknown):
            self._read(self._later.get(self._index))
            return False
        tip = self._timeline.now.resolve(self.head)
        commit = stock.graph.commit(tip) if tip and is_id(tip) else None
        with contextlib.suppress(Unknown):
            return commit is not None and staged_tree(self._read(self._present_index)) == commit.tree
        return False

    def objects_to_stage(self) -> Iterator[bytes]:
        """Those that the earlier index names, and the present one does not."""
        with contextlib.suppress(Unknown):  # Taking the file back fails then, and says why.
            if self._index in self.paths:
                indexes = (self._earlier[self._index], self._present_index)
                wanted, present = (objects_named(self._read(each), self._neighbours()) for each in indexes)
                yield from wanted - present

    @cached_property
    def lies_outside(self) -> str | None:
        """Its files, if no restore reaches them."""
        path = self.prefix + b"gitdir"
        version = self._earlier.get(path) or self._directory.present(path)
        dot_git = outside.pointed_at(self._bench, version, self._directory.site.path_of(self.prefix))
        if not self.prefix or dot_git is None or self._bench.around.relative(dot_git) is not None:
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
            # What is left of a worktree's or a rebase's directory would still count as one.
            action.empties = action.removes and action.file_kind == S_IFDIR
        return actions

    def choose(self, selection: Selection, ref_planner: RefPlanner) -> None:
        """Asking for any one of the three asks for the others, and for the branch that HEAD returns to."""
        moving = [ref for ref in (self.branch,) if ref and ref in ref_planner.wanted]
        self.is_chosen = any(map(selection.has_ref, (*self.paths, self.head, *moving)))
        if self.is_chosen:
            branch = (
                target_of(ref_planner.wanted[self.head]) if self.head in ref_planner.wanted else self.branch
            )
            selection.add([self.head, *filter(None, [branch]), *filter(self.owns, self._timeline.moves)])


def judge_checkouts(
    checkouts: list[Checkout], selection: Selection, ref_planner: RefPlanner, stock: ObjectCheck
) -> Callable[[bytes], bool]:
    """Settles which go back. Returns the test for a ref that must stay with one that does not."""
    for each in checkouts:
        each.choose(selection, ref_planner)
        each.goes_back = each.is_chosen and not each.is_in_use_outside and each.is_free(ref_planner, stock)
    held = {each.branch for each in checkouts if not each.goes_back} & ref_planner.wanted.keys()
    for each in checkouts:
        each.goes_back &= held.isdisjoint(each.branches(ref_planner))
    staying = [each for each in checkouts if not each.goes_back]
    return lambda ref: any(ref == each.branch or each.owns(ref) for each in staying)
