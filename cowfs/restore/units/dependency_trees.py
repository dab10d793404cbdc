"""A dependency tree, such as `node_modules` or a virtual environment, goes back whole or stays whole.

Half of an install is of no use: it leaves two versions of a package, or one without its metadata. A tool can
make the tree again, so one that must stay does not stop the rest of a restore.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from stat import S_IFDIR

from cowfs.history.net_changes import Delta
from cowfs.history.reader import is_under
from cowfs.history.rebuildable import Rebuildable
from cowfs.restore.plan import Action, Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext, Unit
from cowfs.store.records import Change

# Caches and locks that tools write into a tree when they only use its packages.
_BY_PRODUCTS = frozenset(b"__pycache__ .cache .vite .vite-temp .tmp .lock".split())


def plan_dependency_trees(
    context: PlanContext,
    rebuildable: Rebuildable,
    deltas: Sequence[Delta],
    kept: Callable[[], list[Change]],
    plan: Draft,
) -> tuple[list[Unit], list[Action], Sequence[Delta]]:
    """The trees that `deltas` touch, the actions for them, and the deltas that belong to none."""
    trees: dict[bytes, DependencyTree] = {}
    loose = []
    for delta in deltas:
        path = _tree_of(context, rebuildable, delta) if delta.kind else None
        # If the user named a path inside the tree, only that path is restored.
        if path is None or any(each.startswith(path + b"/") for each in context.around.paths):
            loose.append(delta)
        else:
            if path not in trees:
                trees[path] = DependencyTree(context, path)
            trees[path].deltas.append(delta)
    if trees:
        for path, changes in _by_tree(context, rebuildable, kept()).items():
            if path in trees:
                trees[path].kept = changes
    if any(tree.kept for tree in trees.values()):
        for path, changes in _by_tree(context, rebuildable, context.around.changes).items():
            if path in trees:
                trees[path].ours = changes
    actions = [action for tree in trees.values() for action in tree.plan(tree.deltas, plan)]
    return list(trees.values()), actions, loose


def _tree_of(context: PlanContext, rebuildable: Rebuildable, delta: Delta) -> bytes | None:
    """The dependency tree that the delta lies in.

    None if the file was moved into or out of a tree, or if the whole tree was moved.
    """
    found = {
        rebuildable.dependency_tree_of(context.survey.path(side.place), side.version.kind == S_IFDIR)
        for side in (delta.old, delta.new)
        if side
    }
    return found.pop() if len(found) == 1 else None


def _by_tree(
    context: PlanContext, rebuildable: Rebuildable, changes: Sequence[Change]
) -> dict[bytes, list[Change]]:
    """For each tree, all the changes of every file that was ever in it."""
    visited: defaultdict[int, set[bytes]] = defaultdict(set)
    for change in changes:
        for place in context.survey.places(change):
            if tree := rebuildable.dependency_tree_of(context.survey.path(place), change.kind == S_IFDIR):
                visited[change.oid].add(tree)
    found = defaultdict(list)
    for change in changes:
        for tree in visited.get(change.oid, ()):
            found[tree].append(change)
    return found


class DependencyTree(Unit):
    """One dependency tree in a plan. If it cannot be restored whole, it is left as it is and reported."""

    def __init__(self, context: PlanContext, path: bytes) -> None:
        super().__init__(context, path)
        self._obstacle: Problem | None = None
        self._touched: set[bytes] = set()  # the paths of the actions that were planned

    def _is_by_product(self, path: bytes) -> bool:
        return not _BY_PRODUCTS.isdisjoint(path[len(self.path) :].split(b"/"))

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        context, force = self.context, self.context.options.force
        deltas = self.deltas
        essential = [delta for delta in deltas if not self._is_by_product(delta.path)]
        if not essential:
            return self._actions_for(deltas, Draft(), force=False)
        # A hand edit can be undone despite a later install. An install cannot, because the later one may
        # depend on it.
        is_install = any(delta.kind in ("added", "deleted", "renamed") for delta in essential)
        if is_install and (later := self._later_install()):
            if not force:
                return self._stay(later)
            deltas = self._since_before_the_work
        findings = Draft()
        actions = self._actions_for(deltas, findings, force)
        if obstacle := next(iter(findings.conflicts), None) or next(self._added_since(actions), None):
            return self._stay(obstacle)
        if failures := findings.failures or context.lost_contents(actions):
            plan.failures += failures
            plan.left.append(
                Problem(
                    self.path,
                    Code.UNAVAILABLE,
                    "this dependency tree cannot come back whole; install it again",
                )
            )
            return []
        plan.notes += findings.notes
        self.atomic_actions = actions
        self._touched = {path for action in actions for path in (action.path, action.from_path)}
        return actions

    @cached_property
    def _since_before_the_work(self) -> list[Delta]:
        """The net effect on the tree of the work and of all that came later."""
        deltas = self.context.reader.net(sorted([*self.ours, *self.kept], key=attrgetter("seq")))
        return [delta for delta in deltas if delta.kind and self._paths(delta)]

    def _paths(self, delta: Delta) -> set[bytes]:
        paths = (self.context.survey.path(side.place) for side in (delta.old, delta.new) if side)
        return {path for path in paths if is_under(path, [self.path])}

    def _installed(self, deltas: Iterable[Delta]) -> Iterator[tuple[bytes, Delta]]:
        for delta in deltas:
            if delta.kind not in (None, "metadata") and not self.context.is_back_in_place(delta):
                yield from ((path, delta) for path in self._paths(delta) if not self._is_by_product(path))

    def _later_install(self) -> Problem | None:
        """The first later change to the packages. One that only reversed part of this work does not count."""
        later = list(self._installed(self.context.reader.net(self.kept)))
        changed = dict(self._installed(self._since_before_the_work if later else ()))
        for path, delta in later:
            side = delta.new or delta.old
            if path in changed and side and side.version.change:
                author = self.context.conflict_check(Draft()).author(side.version.change)
                return Problem(path, Code.CHANGED_SINCE, f"changed {author}")
        return None

    def _actions_for(self, deltas: Sequence[Delta], findings: Draft, force: bool) -> list[Action]:
        """The actions for these deltas. A by-product is never a conflict: if it changed since, it is left."""
        check, lenient = (
            self.context.conflict_check(findings, self.context.options.merge),
            self.context.conflict_check(Draft()),
        )
        actions = []
        for delta in deltas:
            if not self._is_by_product(delta.path):
                actions.append(check.action_for(delta, force))
            elif delta.new or not delta.old or not self._is_taken(delta):
                actions.append(lenient.action_for(delta, False))
        return [action for action in actions if action]

    def _is_taken(self, delta: Delta) -> bool:
        assert delta.old is not None
        return delta.old.version.kind != S_IFDIR and self.context.reader.live.at(delta.old.place) is not None

    def _added_since(self, actions: Sequence[Action]) -> Iterator[Problem]:
        """The files added since to directories that the restore removes.

        By-products do not count, and are removed too: Python would import a directory that holds only
        `__pycache__` as an empty package.
        """
        going = [(action, action.current) for action in actions if action.current and action.removes]
        leaving = {(each.parent, each.name) for action in actions if (each := action.current)}
        for action, directory in going:
            if directory.node.kind != S_IFDIR:
                continue
            action.empties = True
            for name in (
                () if self.context.options.force else self.context.reader.live.listing(directory.node)
            ):
                path = action.path + b"/" + name
                if (directory.node, name) not in leaving and not self._is_by_product(path):
                    yield Problem(path, Code.CHANGED_SINCE, "added since")

    def _stay(self, obstacle: Problem) -> list[Action]:
        self._obstacle = obstacle
        return []

    def report(self, plan: Draft) -> None:
        # The planner may have met a conflict of its own, such as a name that is taken or a locked file.
        inside = [conflict for conflict in plan.conflicts if conflict.path in self._touched]
        plan.conflicts = [conflict for conflict in plan.conflicts if conflict.path not in self._touched]
        if obstacle := self._obstacle or next(iter(inside), None):
            path, _, reason = obstacle
            name = path[len(self.path) + 1 :].decode(errors="surrogateescape") or "."
            advice = "install it again to match the restored files, or take it all back with `--force`"
            if self.context.around.fork:
                advice = "install it again to match the adopted files, or take the fork's with `--force`"
            plan.left.append(
                Problem(
                    self.path,
                    Code.UNIT_STAYS,
                    f"this dependency tree stays whole ({name}: {reason}); {advice}",
                )
            )
