"""Caches are rebuilt by whatever runs next, so a later change in one stands in no restore's way."""

from collections.abc import Callable, Iterable, Sequence
from stat import S_IFDIR

from cowfs.history.chains import NOW
from cowfs.history.deltas import Side
from cowfs.history.reader import Reader, is_under
from cowfs.restore.plan import Plan
from cowfs.store.records import Change
from cowfs.tree.nodes import Node

_TAG = b"CACHEDIR.TAG"


class Caches:
    def __init__(self, reader: Reader, tagged: set[bytes], named: Sequence[bytes]) -> None:
        """`tagged` are tags that the work made or removed. A path that the user `named` is meant."""
        self._named = named
        self._live, self._chains = reader.live, reader.chains
        self._tagged = tagged
        self._directories: dict[bytes, tuple[bytes | None, Node | None]] = {
            b"": (None, reader.live.tree.root)
        }
        self._left: dict[bytes, bytes] = {}

    @staticmethod
    def is_tag(path: bytes) -> bool:
        return path.endswith(_TAG)

    def _look_up(self, directory: bytes) -> tuple[bytes | None, Node | None]:
        """The outermost cache that holds the directory, and its node. A whole root is never a cache."""
        if directory not in self._directories:
            grafts = self._live.tree.root.grafts or {}
            if directory in grafts:
                return None, grafts[directory]
            above, _, name = directory.rpartition(b"/")
            cache, parent = self._look_up(above)
            entry = self._live.child(parent, name) if parent and not cache and name != b".." else None
            node = entry.node if entry and entry.node.children is not None else None
            is_tagged = directory + b"/" + _TAG in self._tagged or (node and self._live.child(node, _TAG))
            self._directories[directory] = (
                cache or (directory if name == b"__pycache__" or is_tagged else None),
                node,
            )
        return self._directories[directory]

    def holding(self, path: bytes) -> bytes | None:
        cache = self._look_up(path.rpartition(b"/")[0])[0]
        return None if cache and any(is_under(each, [cache]) for each in self._named) else cache

    def is_refilled(self, side: Side) -> bool:
        """Whether a later file has the name of a deleted one. It is left, even by force."""
        entry = self._live.at(side.place) if side.version.kind != S_IFDIR else None
        if entry and (cache := self.holding(side.path)):
            self._left[side.path] = cache
        return entry is not None

    def _recall_tags(self, later: Iterable[Change]) -> None:
        """Cleaning a cache removes its tag too."""
        places = (change.unlinked for change in later if change.unlinked and change.unlinked[1] == _TAG)
        self._tagged.update(self._chains.path(place, NOW) for place in places)
        self._directories = {b"": self._directories[b""]}

    def sum_up(self, plan: Plan, kept: Callable[[], list[Change]]) -> None:
        if not all(self.holding(path) for path, _ in plan.conflicts):
            self._recall_tags(kept())
        self._left.update((path, cache) for path, _ in plan.conflicts if (cache := self.holding(path)))
        plan.conflicts = [problem for problem in plan.conflicts if problem[0] not in self._left]
        stay = [path for path, reason in plan.notes if reason.startswith("the directory stays")]
        within = {path: cache for path in stay if (cache := self._look_up(path)[0])}
        plan.notes = [note for note in plan.notes if note[0] not in within]
        if caches := sorted({*self._left.values(), *within.values()}):
            others = f" and in {len(caches) - 1:,} more" if len(caches) > 1 else ""
            plan.notes.append((caches[0], f"what changed later in this cache{others} is left as it is"))
