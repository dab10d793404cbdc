"""Keeps later changes in a cache, such as `__pycache__`, from being conflicts.

Whatever runs next rebuilds a cache.
"""

import re
from collections.abc import Callable, Sequence
from stat import S_IFDIR

from cowfs.history.net_changes import Side
from cowfs.history.reader import Reader, is_under
from cowfs.history.rebuildable import Rebuildable
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.store.records import Change

# What these tools rewrite even in a command that only reads: DVC's locks, and git-annex's index of its keys.
# The subdirectories of `.dvc/tmp` can hold experiments, which are real work.
_BOOKKEEPING = re.compile(
    rb"((?:.*/)?\.dvc/tmp)(?:/(?:lock|rwlock|btime|[^/]+\.lock))?|((?:.*/)?\.git/annex/keysdb)(?:/[^/]+)?",
    re.DOTALL,
)


class Caches:
    """Recognises the paths of a plan that lie in caches."""

    def __init__(self, reader: Reader, rebuildable: Rebuildable, named: Sequence[bytes]) -> None:
        """A cache in which the user `named` a path is treated like any other directory."""
        self._named = named
        self._live = reader.live
        self._rebuildable = rebuildable
        self._left: dict[bytes, bytes] = {}

    def _outermost(self, path: bytes, is_directory: bool = False) -> bytes | None:
        if match := _BOOKKEEPING.fullmatch(path):
            return match[1] or match[2]
        tree = self._rebuildable.tree_of(path, is_directory)
        return tree.path if tree and not tree.is_dependency_tree else None

    def holding(self, path: bytes) -> bytes | None:
        """The cache that contains `path`, if there is one."""
        cache = self._outermost(path)
        return None if cache and any(is_under(each, [cache]) for each in self._named) else cache

    def is_refilled(self, side: Side) -> bool:
        """Whether a later file has the name of a deleted one.

        In a cache the later file stays, even with `--force`.
        """
        entry = self._live.at(side.place) if side.version.kind != S_IFDIR else None
        if entry and (cache := self.holding(side.path)):
            self._left[side.path] = cache
        return entry is not None

    def summarize(self, plan: Draft, kept: Callable[[], list[Change]]) -> None:
        """Replaces the conflicts and notes inside caches with a single note."""
        if not all(self.holding(each.path) for each in plan.conflicts):
            self._rebuildable.note(kept())  # Cleaning a cache removes its tag too.
        self._left.update((path, cache) for path, _, _ in plan.conflicts if (cache := self.holding(path)))
        plan.conflicts = [problem for problem in plan.conflicts if problem.path not in self._left]
        stay = [note.path for note in plan.notes if note.code is Code.DIRECTORY_NOT_EMPTY]
        within = {path: cache for path in stay if (cache := self._outermost(path, True))}
        plan.notes = [note for note in plan.notes if note.path not in within]
        if caches := sorted({*self._left.values(), *within.values()}):
            others = f" and in {len(caches) - 1:,} more" if len(caches) > 1 else ""
            plan.notes.append(
                Problem(
                    caches[0], Code.CACHE_STAYS, f"what changed later in this cache{others} is left as it is"
                )
            )
