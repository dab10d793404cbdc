"""Caches are rebuilt by whatever runs next, so a later change in one stands in no restore's way."""

from cowfs.history.reader import Reader
from cowfs.restore.plan import Plan, Problem
from cowfs.tree.nodes import Node

_TAG = b"CACHEDIR.TAG"


class Caches:
    def __init__(self, reader: Reader, tagged: set[bytes]) -> None:
        """`tagged` are paths that the work made or removed."""
        self._live = reader.live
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
        return self._look_up(path.rpartition(b"/")[0])[0]

    def excuse(self, conflicts: list[Problem]) -> list[Problem]:
        """Returns those that are conflicts still."""
        self._left.update((path, cache) for path, _ in conflicts if (cache := self.holding(path)))
        return [problem for problem in conflicts if problem[0] not in self._left]

    def sum_up(self, plan: Plan) -> None:
        plan.conflicts = self.excuse(plan.conflicts)
        stay = [path for path, reason in plan.notes if reason.startswith("the directory stays")]
        within = {path: cache for path in stay if (cache := self._look_up(path)[0])}
        plan.notes = [note for note in plan.notes if note[0] not in within]
        if caches := sorted({*self._left.values(), *within.values()}):
            others = f" and in {len(caches) - 1:,} more" if len(caches) > 1 else ""
            plan.notes.append((caches[0], f"what changed later in this cache{others} is left as it is"))
