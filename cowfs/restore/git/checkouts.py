"""A work tree's HEAD, the branch that it is on, and its index go back together or not at all."""

import contextlib
from collections.abc import Iterator
from functools import cached_property

from cowfs.git.files import Files, Unknown
from cowfs.git.layout import Role, is_shared, split_worktree
from cowfs.git.refs import is_id, target_of
from cowfs.history.gitviews import GitDirectory, Timeline, View
from cowfs.history.versions import Version
from cowfs.restore.git import outside
from cowfs.restore.git.files import Editing
from cowfs.restore.git.objects import Stock
from cowfs.restore.git.refs import Tribunal
from cowfs.restore.unit import Bench
from cowfs.text.gitindex import Neighbours, objects_named, same_entries


class Checkout:
    """`prefix` is "" for the main work tree, and `worktrees/NAME/` for a linked one."""

    def __init__(
        self, bench: Bench, directory: GitDirectory, timeline: Timeline, editing: Editing, prefix: bytes
    ) -> None:
        self._bench = bench
        self._directory = directory
        self._timeline = timeline
        self._earlier, self._later = editing.earlier, editing.later
        self.prefix = prefix
        self.head = prefix + b"HEAD"
        self._index = prefix + b"index"
        own = self._earlier.get(prefix.rstrip(b"/"), True) if prefix else True
        self.is_new = own is None
        self.was_removed = bool(prefix) and directory.entry(prefix.rstrip(b"/")) is None
        # A linked worktree that comes or goes does so with every file of its own.
        roles = list(editing.by_role) if self.is_new or self.was_removed else [Role.CHECKOUT]
        pairs = [pair for role in roles for pair in editing.by_role[role] if self.owns(pair[0])]
        self.paths = {path for path, _ in pairs}
        self.deltas = [delta for _, delta in pairs]
        self._interludes = [each for path, delta in pairs if path == self._index for each in delta.interludes]
        self.goes_back = False
        self.index_is_lost = False

    def owns(self, path: bytes) -> bool:
        """Whether the file or ref is this work tree's alone."""
        return split_worktree(path)[0] == self.prefix and not is_shared(path)

    @cached_property
    def branch(self) -> bytes | None:
        return target_of(self._timeline.now.get(self.head))

    def branches(self, tribunal: Tribunal) -> list[bytes]:
        """The one that it is on, and the one that it would be on."""
        return list(filter(None, {self.branch, target_of(tribunal.wanted.get(self.head))}))

    def at_stake(self, tribunal: Tribunal) -> list[bytes]:
        """Those of HEAD, the branch and the index that would change."""
        refs = [ref for ref in (self.head, self.branch) if ref in tribunal.wanted]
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
            pairs = [*self._interludes, (self._later[self._index], self._present_index)]
            return not all(self._is_staged_alike(*pair) for pair in pairs)
        # A refresh underneath the mount cannot be told from a change, but nothing here is overwritten.
        found = self._timeline.before.files
        assert isinstance(found, View)
        try:
            found.read(self._index, 0, 1)
        except Unknown:
            return False
        return not self._is_staged_alike(found.version(self._index), self._present_index)

    def is_free(self, tribunal: Tribunal, stock: Stock) -> bool:
        if not (self.paths or self.at_stake(tribunal) or any(map(self.owns, self._timeline.moves))):
            return not self._timeline.was_moved_by_others(self.head)  # Spares reading a large index.
        if not all(map(tribunal.is_free, (self.head, *self.branches(tribunal)))):
            return False
        if self.index_has_moved() and (self._index not in self.paths or self._index_would_change):
            return False
        self.index_is_lost = not all(map(stock.has, self._needed()))
        return not self.index_is_lost

    def _needed(self) -> Iterator[bytes]:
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
