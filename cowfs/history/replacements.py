"""Follows a file back through the files that it replaced, as an editor's atomic save replaces one."""

from collections import defaultdict
from collections.abc import Iterator

from cowfs.history.reader import Reader
from cowfs.store.records import Change, Place

# An editor that saves by removing a file and creating another does both within this many changes.
_NEARBY_CHANGES = 64


class Replacements:
    """Caches what it reads, so it is valid for one query only."""

    def __init__(self, reader: Reader) -> None:
        self._store = reader.store
        self._removals: dict[int, dict[Place, list[Change]]] = {}

    def changes_from(self, seq: int) -> Iterator[Change]:
        """Yields change `seq` and the earlier changes of its object that are still kept, newest first."""
        change = self._store.change(seq)
        while change:
            yield change
            change = self._store.change(change.previous) if 0 < change.previous < change.seq else None

    def replaced_by(self, changes: list[Change]) -> Change | None:
        """Finds the change by which another file lost a name that this one took in the step that made it.

        `changes` are those of one file, newest first.
        """
        if not changes or changes[-1].before is not None:
            return None
        arrivals = [each for each in changes if each.linked and each.step == changes[-1].step]
        for arrival in arrivals:
            displaced = self._store.change(arrival.seq - 1) if arrival.joined else None
            if displaced and displaced.unlinked == arrival.linked:
                return displaced
        for arrival in arrivals:
            block = arrival.seq // _NEARBY_CHANGES
            for nearby in (block, block - 1):
                for left in self._removals_in(nearby).get(arrival.linked or (0, b""), ()):
                    if left.seq < arrival.seq and left.step == arrival.step and left.oid != arrival.oid:
                        return left
        return None

    def writes_up_to(self, seq: int) -> Iterator[Change]:
        """Yields the changes that left new contents in the file of change `seq`, or in one it replaced."""
        while seq:
            changes = []
            for change in self.changes_from(seq):
                changes.append(change)
                if change.after and (change.wrote or change.before is None):
                    yield change
            replaced = self.replaced_by(changes)
            seq = replaced.seq if replaced else 0

    def _removals_in(self, block: int) -> dict[Place, list[Change]]:
        """The changes in one block of sequence numbers that removed a name, newest first."""
        if block not in self._removals:
            found = self._removals[block] = defaultdict(list)
            first = block * _NEARBY_CHANGES
            for change in self._store.readable_changes(max(0, first), first + _NEARBY_CHANGES):
                if change.unlinked:
                    found[change.unlinked].insert(0, change)
        return self._removals[block]
