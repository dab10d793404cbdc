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

# What merely using the packages writes into a tree.
_BY_PRODUCTS = frozenset(b"__pycache__ .cache .vite .vite-temp .tmp .lock".split())


def plan_dependency_trees(
    bench: PlanContext,
    rebuildable: Rebuildable,
    deltas: Sequence[Delta],
    kept: Callable[[], list[Change]],
    plan: Draft,
) -> tuple[list[Unit], list[Action], Sequence[Delta]]:
    """The trees that `deltas` touch, the actions for them, and the deltas that belong to none."""
    trees: dict[bytes, DependencyTree] = {}
    loose = []
    for delta in deltas:
        path = _tree_of(bench, rebuildable, delta) if delta.kind else None
        # Whoever names a path inside a tree means just that path.
        if path is None or any(each.startswith(path + b"/") for each in bench.around.paths):
            loose.append(delta)
        else:
            if path not in trees:
                trees[path] = DependencyTree(bench, path)
            trees[path].deltas.append(delta)
    if trees:
        for path, changes in _by_tree(bench, rebuildable, kept()).items():
            if path in trees:
                trees[path].kept = changes
    if any(tree.kept for tree in trees.values()):
        for path, changes in _by_tree(bench, rebuildable, bench.around.changes).items():
            if path in trees:
                trees[path].ours = changes
    actions = [action for tree in trees.values() for action in tree.plan(tree.deltas, plan)]
    return list(trees.values()), actions, loose


def _tree_of(bench: PlanContext, rebuildable: Rebuildable, delta: Delta) -> bytes | None:
    """None also for a file that was moved into a tree or out of one, and for a tree that was moved whole."""
    found = {
        rebuildable.dependency_tree_of(bench.survey.path(side.place), side.version.kind == S_IFDIR)
        for side in (delta.old, delta.new)
        if side
    }
    return found.pop() if len(found) == 1 else None


def _by_tree(
    bench: PlanContext, rebuildable: Rebuildable, changes: Sequence[Change]
) -> dict[bytes, list[Change]]:
    """For each tree, all the changes of every file that was ever in it."""
    visited: defaultdict[int, set[bytes]] = defaultdict(set)
    for change in changes:
        for place in bench.survey.places(change):
            if tree := rebuildable.dependency_tree_of(bench.survey.path(place), change.kind == S_IFDIR):
                visited[change.oid].add(tree)
    found = defaultdict(list)
    for change in changes:
        for tree in visited.get(change.oid, ()):
            found[tree].append(change)
    return found


class DependencyTree(Unit):
    def __init__(self, bench: PlanContext, path: bytes) -> None:
        super().__init__(bench, path)
        self._obstacle: Problem | None = None
        self._touched: set[bytes] = set()  # the paths of the actions that were planned

    def _is_by_product(self, path: bytes) -> bool:
        return not _BY_PRODUCTS.isdisjoint(path[len(self.path) :].split(b"/"))

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        bench, force = self.bench, self.bench.options.force
        deltas = self.deltas
        essential = [delta for delta in deltas if not self._is_by_product(delta.path)]
        if not essential:
            return self._judged(deltas, Draft(), force=False)
        # An edit by hand can go back beside a later install. An install cannot: the later one relies on it.
        is_install = any(delta.kind in ("added", "deleted", "renamed") for delta in essential)
        if is_install and (later := self._later_install()):
            if not force:
                return self._stay(later)
            deltas = self._since_before_the_work
        findings = Draft()
        actions = self._judged(deltas, findings, force)
        if obstacle := next(iter(findings.conflicts), None) or next(self._strangers(actions), None):
            return self._stay(obstacle)
        if failures := findings.failures or bench.lost_contents(actions):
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
        self.bound = actions
        self._touched = {path for action in actions for path in (action.path, action.from_path)}
        return actions

    @cached_property
    def _since_before_the_work(self) -> list[Delta]:
        """The net effect on the tree of the work and of all that came later."""
        deltas = self.bench.reader.net(sorted([*self.ours, *self.kept], key=attrgetter("seq")))
        return [delta for delta in deltas if delta.kind and self._paths(delta)]

    def _paths(self, delta: Delta) -> set[bytes]:
        paths = (self.bench.survey.path(side.place) for side in (delta.old, delta.new) if side)
        return {path for path in paths if is_under(path, [self.path])}

    def _installed(self, deltas: Iterable[Delta]) -> Iterator[tuple[bytes, Delta]]:
        for delta in deltas:
            if delta.kind not in (None, "metadata") and not self.bench.is_back_in_place(delta):
                yield from ((path, delta) for path in self._paths(delta) if not self._is_by_product(path))

    def _later_install(self) -> Problem | None:
        """A later change that only took back a part of this work is none."""
        later = list(self._installed(self.bench.reader.net(self.kept)))
        changed = dict(self._installed(self._since_before_the_work if later else ()))
        for path, delta in later:
            side = delta.new or delta.old
            if path in changed and side and side.version.change:
                author = self.bench.judge(Draft()).author(side.version.change)
                return Problem(path, Code.CHANGED_SINCE, f"changed {author}")
        return None

    def _judged(self, deltas: Sequence[Delta], findings: Draft, force: bool) -> list[Action]:
        """A by-product never stands in the way. One that was written again since is left as it is."""
        judge, lenient = self.bench.judge(findings, self.bench.options.merge), self.bench.judge(Draft())
        actions = []
        for delta in deltas:
            if not self._is_by_product(delta.path):
                actions.append(judge.action_for(delta, force))
            elif delta.new or not delta.old or not self._is_taken(delta):
                actions.append(lenient.action_for(delta, False))
        return [action for action in actions if action]

    def _is_taken(self, delta: Delta) -> bool:
        assert delta.old is not None
        return delta.old.version.kind != S_IFDIR and self.bench.reader.live.at(delta.old.place) is not None

    def _strangers(self, actions: Sequence[Action]) -> Iterator[Problem]:
        """What else is in the directories that are to go. By-products go with them.

        Python would import a directory with only a `__pycache__` in it as an empty package.
        """
        going = [(action, action.current) for action in actions if action.current and action.removes]
        leaving = {(each.parent, each.name) for action in actions if (each := action.current)}
        for action, directory in going:
            if directory.node.kind != S_IFDIR:
                continue
            action.empties = True
            for name in () if self.bench.options.force else self.bench.reader.live.listing(directory.node):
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
            plan.left.append(
                Problem(
                    self.path,
                    Code.UNIT_STAYS,
                    f"this dependency tree stays whole ({name}: {reason}); {advice}",
                )
            )
