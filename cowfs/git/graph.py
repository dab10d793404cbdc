"""Walks the commit graph.

Walks go newest first, so comparing two commits reads little more than the commits between them.
"""

import heapq
import re
from collections.abc import Callable, Collection, Container, Iterable
from stat import S_ISDIR
from typing import NamedTuple

from dulwich.errors import ObjectFormatException
from dulwich.objects import S_ISGITLINK, parse_tree

from cowfs.git.objects import COMMIT, TAG, TREE, Object

_LINK = re.compile(rb"^(tree|parent|object) ([0-9a-f]{40,64})$", re.MULTILINE)
_COMMITTED = re.compile(rb"^committer .*> (\d+)", re.MULTILINE)
_CLOCK_SKEW = 24 * 3600
_LONGEST_SUBJECT = 200


class Commit(NamedTuple):
    """The fields of a commit that cowfs uses."""

    tree: bytes
    parents: tuple[bytes, ...]
    time: int
    subject: bytes


class Graph:
    """Parses commits, tags and trees. `shallow` lists the commits whose parents were never fetched."""

    def __init__(self, read: Callable[[bytes], Object | None], shallow: Collection[bytes] = ()) -> None:
        self.read = read
        self._shallow = shallow
        self._commits: dict[bytes, Commit | None] = {}

    def commit(self, object_id: bytes) -> Commit | None:
        if object_id not in self._commits:
            found, self._commits[object_id] = self.read(object_id), None
            if found and found[0] == COMMIT:
                header, _, message = found[1].partition(b"\n\n")
                tree, *parents = [link for _, link in _LINK.findall(header)] or [b""]
                committed = _COMMITTED.search(header)
                self._commits[object_id] = Commit(
                    tree,
                    () if object_id in self._shallow else tuple(parents),
                    int(committed[1][:20]) if committed else 0,
                    message[:_LONGEST_SUBJECT].partition(b"\n")[0],
                )
        return self._commits[object_id]

    def peel(self, object_id: bytes) -> list[bytes]:
        """The object's id, followed by the target of each annotated tag until one is not a tag."""
        chain = [object_id]
        while not self.commit(chain[-1]) and (found := self.read(chain[-1])) and found[0] == TAG:
            link = _LINK.match(found[1])
            if link is None or link[2] in chain:
                break
            chain.append(link[2])
        return chain

    def entries(self, tree: bytes) -> dict[bytes, tuple[bytes, bool]] | None:
        """Maps each name in a tree to its id and whether it is a tree. None if the tree is unreadable.

        Submodules are left out, because their commits are in another repository.
        """
        found = self.read(tree)
        if found is None or found[0] != TREE:
            return None
        try:
            entries = parse_tree(found[1], sha_len=len(tree) // 2)
            return {name: (each, S_ISDIR(mode)) for name, mode, each in entries if not S_ISGITLINK(mode)}
        except (ObjectFormatException, ValueError):
            return None

    def beyond(self, tip: bytes, known: Container[bytes], limit: int) -> list[bytes]:
        """Up to `limit` commits that are reachable from `tip` and not in `known`, children first."""
        found: list[bytes] = []
        seen = {tip}
        waiting = [(0, 0, tip)]
        while waiting and len(found) < limit:
            object_id = heapq.heappop(waiting)[2]
            if object_id not in known:
                found.append(object_id)
                commit = self.commit(object_id)
                for parent in commit.parents if commit else ():
                    if parent not in seen:
                        seen.add(parent)
                        heapq.heappush(waiting, (-self.time(parent), len(seen), parent))
        return found

    def time(self, object_id: bytes) -> int:
        commit = self.commit(object_id)
        return commit.time if commit else 0


class Ancestry:
    """The set of commits reachable from `tips`.

    It is read lazily, only as far back as a query needs. After `limit` commits it stops reading and sets
    `gave_up`.
    """

    def __init__(self, graph: Graph, tips: Iterable[bytes], limit: int) -> None:
        self._graph = graph
        self._seen = {each for tip in tips for each in graph.peel(tip)}
        self._frontier = sorted((-graph.time(tip), tip) for tip in self._seen)
        self._allowance = limit

    @property
    def gave_up(self) -> bool:
        return self._allowance <= 0

    def __contains__(self, object_id: object) -> bool:
        assert isinstance(object_id, bytes)
        oldest = self._graph.time(object_id) - _CLOCK_SKEW
        while object_id not in self._seen and self._frontier and not self.gave_up:
            if -self._frontier[0][0] < oldest:
                break
            self._allowance -= 1
            commit = self._graph.commit(heapq.heappop(self._frontier)[1])
            for parent in commit.parents if commit else ():
                if parent not in self._seen:
                    self._seen.add(parent)
                    heapq.heappush(self._frontier, (-self._graph.time(parent), parent))
        return object_id in self._seen
