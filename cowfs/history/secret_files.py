"""Whether a file is secret. It is if it ever had a secret name, or took the place of a file that had one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from stat import S_IFDIR

from cowfs.history.chains import NOW
from cowfs.history.reader import Reader
from cowfs.history.snapshot import Found, Snapshot
from cowfs.history.versions import Version
from cowfs.store.records import ROOT, Change, Place

# An editor that saves by removing a file and creating another does both within a few changes.
_NEARBY_CHANGES = 64


class SecretFiles:
    """A cache for the length of one query."""

    def __init__(self, reader: Reader, is_secret: Callable[[bytes], bool]) -> None:
        self._reader, self._is_secret = reader, is_secret
        self._prefixes: dict[int, set[bytes]] = {ROOT: {b""}}
        self._departures: dict[int, dict[Place, list[Change]]] = {}
        self._verdicts: dict[tuple[int, int], bool] = {}

    def covers(self, path: bytes, version: Version | None) -> bool:
        """`version` is what was at `path`. One with no change in the history is the file as it is now."""
        if self._is_secret(path):
            return True
        if version is None or version.kind == S_IFDIR:
            return False
        return self._was_secret(version.oid, NOW) if version.oid else self._is_secret_now(path, version)

    def secret_because_of_changes_before(self, first_kept: int) -> Iterator[int]:
        """Yields the ids of the secret files that got a name before `first_kept` and outlast that point."""
        changes = self._reader.store.readable_changes(0, first_kept)
        for oid in {each.oid for each in changes if each.linked and each.kind != S_IFDIR}:
            known = self._reader.chains.object(oid)
            if (known.names or known.last >= first_kept) and self._was_secret(oid, NOW):
                yield oid

    @cached_property
    def _present(self) -> Snapshot:
        return Snapshot(self._reader.store, self._reader.live, self._reader.horizon)

    def _is_secret_now(self, path: bytes, version: Version) -> bool:
        """The history may never have met the file, but only a directory above it, when that was renamed."""
        live = self._reader.live
        names = live.tree.split(live.path(version.node) if version.node else path)
        found: Found | None = self._present.root()
        for depth, name in enumerate(names):
            if found is None or found.version.kind != S_IFDIR:
                return False
            if found.oid and self._is_secret_place((found.oid, b"/".join(names[depth:]))):
                return True
            found = self._present.child(found, name)
        return bool(found and found.oid and self._was_secret(found.oid, NOW))

    def _was_secret(self, oid: int, until: int) -> bool:
        """Walks back through the files that replaced each other, one for each atomic save."""
        walked, verdict = [], False
        key: tuple[int, int] | None = (oid, until)
        while key and not verdict:
            if key in self._verdicts:
                verdict = self._verdicts[key]
                break
            walked.append(key)
            changes = [change for change in self._changes_of(key[0]) if change.seq <= key[1]]
            # A name that a restore took away was a mistake, such as an undone `mv main.py main.key`.
            places = {change.unlinked for change in changes if change.unlinked and change.step[0] > 0}
            places.update(self._reader.chains.names_at(*key))
            verdict = self._reader.chains.object(key[0]).was_secret or any(map(self._is_secret_place, places))
            replaced = self._replaced_by(changes)
            key = (replaced.oid, replaced.seq) if replaced else None
        self._verdicts.update(dict.fromkeys(walked, verdict))
        return verdict

    def _changes_of(self, oid: int) -> Iterator[Change]:
        """Newest first, as far back as they are kept."""
        change = self._reader.store.change(self._reader.chains.object(oid).last)
        while change:
            yield change
            change = self._reader.store.change(change.previous) if 0 < change.previous < change.seq else None

    def _replaced_by(self, changes: list[Change]) -> Change | None:
        """The change by which another file gave up the name that this one took in the step that made it."""
        if not changes or changes[-1].before is not None:
            return None
        arrivals = [each for each in changes if each.linked and each.step == changes[-1].step]
        for arrival in arrivals:
            displaced = self._reader.store.change(arrival.seq - 1) if arrival.joined else None
            if displaced and displaced.unlinked == arrival.linked:
                return displaced
        for arrival in arrivals:
            block = arrival.seq // _NEARBY_CHANGES
            for nearby in (block, block - 1):
                for left in self._departures_in(nearby).get(arrival.linked or (0, b""), ()):
                    if left.seq < arrival.seq and left.step == arrival.step and left.oid != arrival.oid:
                        return left
        return None

    def _departures_in(self, block: int) -> dict[Place, list[Change]]:
        """The changes in one run of sequence numbers that removed a name, newest first."""
        if block not in self._departures:
            found = self._departures[block] = defaultdict(list)
            first = block * _NEARBY_CHANGES
            for change in self._reader.store.readable_changes(max(0, first), first + _NEARBY_CHANGES):
                if change.unlinked:
                    found[change.unlinked].insert(0, change)
        return self._departures[block]

    def _is_secret_place(self, place: Place) -> bool:
        return any(self._is_secret(prefix + place[1]) for prefix in self._prefixes_of(place[0]))

    def _prefixes_of(self, directory: int) -> set[bytes]:
        """Every path that the directory has had, each with a slash at its end."""
        if directory not in self._prefixes:
            chains = self._reader.chains
            found = self._prefixes[directory] = set()
            if place := chains.place_at(directory, NOW):
                found |= {above + place[1] + b"/" for above in self._prefixes_of(place[0])}
            for change in self._changes_of(directory):
                if change.unlinked and change.linked and change.step[0] > 0:
                    found.add(chains.path(change.unlinked, change.seq) + b"/")
        return self._prefixes[directory]
