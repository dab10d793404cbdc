"""Tracks where each directory was over time, and whether it was a cache or a dependency tree then.

`Chains` and `Rebuildable` answer these questions for a few points. This module answers them for every change
in one pass, and distinguishes a directory from a later one of the same name.
"""

from bisect import bisect_left
from collections import defaultdict
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.history.chains import NOW
from cowfs.history.reader import Reader
from cowfs.store.records import ROOT, Change, Place
from cowfs.text.rebuildable import MARKERS, rebuildable_tree


class MarkerLife(NamedTuple):
    """The period during which a directory held a marker file, such as CACHEDIR.TAG."""

    since: int  # the seq at which an agent made the marker file; 0 if it is older or a person's
    until: int  # the seq at which it was removed


_ALWAYS = MarkerLife(0, NOW)
_Ancestors = dict[bytes, int]  # a directory and those above it: the object id at each path, outermost first


class Directories:
    """Pass every change to `add`, in order, before calling the other methods."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._roots = reader.live.tree.root.attached_roots or {}
        # By oid: the seq of each rename, and the place that the directory left.
        self._moves: defaultdict[int, list[tuple[int, Place]]] = defaultdict(list)
        self._move_seqs: list[int] = []
        self._markers: dict[Place, MarkerLife | None] = {}
        self._ancestors: dict[tuple[int, int], _Ancestors] = {}
        self._trees: dict[tuple[int, int], tuple[bytes, MarkerLife] | None] = {}

    def add(self, change: Change, is_agents: bool) -> None:
        left, taken = change.unlinked, change.linked
        if change.kind == S_IFDIR and left and taken:
            self._moves[change.oid].append((change.seq, left))
            self._move_seqs.append(change.seq)
        if left and left[1] in MARKERS:
            self._markers[left] = MarkerLife((self._markers.get(left) or _ALWAYS).since, change.seq)
        if taken and taken[1] in MARKERS:
            known = self._markers.get(taken)
            self._markers[taken] = MarkerLife(known.since if known else change.seq if is_agents else 0, NOW)

    def path(self, place: Place, point: int) -> bytes:
        above = next(reversed(self._ancestors_at(place[0], point)), None)
        return place[1] if above is None else above + b"/" + place[1]

    def tree_around(self, directory: int, point: int) -> tuple[bytes, MarkerLife] | None:
        """Returns the rebuildable tree around the directory at `point`, and when it had its marker."""
        key = directory, bisect_left(self._move_seqs, point)
        if key not in self._trees:
            ancestors = self._ancestors_at(directory, point)
            lives = {}

            def has_marker(path: bytes, name: bytes) -> bool:
                life = (
                    None
                    if path in self._roots or path not in ancestors
                    else self._life(ancestors[path], name)
                )
                if life:
                    lives[path] = life
                return life is not None

            tree = rebuildable_tree(self.path((directory, b"any file"), point), has_marker)
            self._trees[key] = tree and (tree.path, lives.get(tree.path, _ALWAYS))
        return self._trees[key]

    def _life(self, directory: int, name: bytes) -> MarkerLife | None:
        if (directory, name) not in self._markers:
            live = self._reader.live
            node = live.directory(directory)
            self._markers[directory, name] = _ALWAYS if node and live.stat_names(node, [name]) else None
        return self._markers[directory, name]

    def _ancestors_at(self, directory: int, point: int) -> _Ancestors:
        if directory == ROOT:
            return {}
        # Paths stay the same from one move of a directory to the next, so all those points share an entry.
        key = directory, bisect_left(self._move_seqs, point)
        if key not in self._ancestors:
            # This placeholder remains if damaged records break the chain of parents or form a loop.
            self._ancestors[key] = {b"?": directory}
            if place := self._place_at(directory, point):
                above = self._ancestors_at(place[0], point)
                self._ancestors[key] = {**above, self.path(place, point): directory}
        return self._ancestors[key]

    def _place_at(self, directory: int, point: int) -> Place | None:
        if later := next((left for seq, left in self._moves.get(directory, ()) if seq >= point), None):
            return later
        record = self._reader.chains.object(directory)
        return record.names[0] if record.names else record.last_place
