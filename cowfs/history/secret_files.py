"""Decides whether a file's contents are hidden from diffs, the web page and commits.

A file is secret if it ever had a secret name, replaced a file that had one, or was copied from such a file.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from stat import S_IFDIR

from cowfs.history.chains import NOW
from cowfs.history.reader import Reader
from cowfs.history.replacements import Replacements
from cowfs.history.secret_copies import SecretCopies
from cowfs.history.snapshot import FoundVersion, Snapshot
from cowfs.history.versions import Version, after, before
from cowfs.store.records import ROOT, Change, Place


class SecretFiles:
    """Caches its answers, so it is valid for one query only."""

    def __init__(self, reader: Reader, is_secret: Callable[[bytes], bool]) -> None:
        self._reader, self._is_secret = reader, is_secret
        self._prefixes: dict[int, set[bytes]] = {ROOT: {b""}}
        self._replacements = Replacements(reader)
        self._copies = SecretCopies(reader, self._replacements, is_secret, self._is_secret_place)
        self._verdicts: dict[tuple[int, int], bool] = {}

    def covers(self, path: bytes, version: Version | None) -> bool:
        """Whether the file is secret. `version` is what was at `path`, if anything was."""
        if self._is_secret(path):
            return True
        if version is None or version.kind == S_IFDIR:
            return False
        if version.file:
            return version.file.is_secret or self._copies.has_a_secrets_contents(path, version)
        if version.oid:
            return self._was_secret(version.oid, NOW) or self._copies.includes(path, version, version.oid)
        return self._is_secret_now(path, version)

    def secret_because_of_changes_before(self, first_kept: int) -> Iterator[int]:
        """Yields the ids of the secret files that got a name before `first_kept` and outlast that point."""
        changes = self._reader.store.readable_changes(0, first_kept)
        for oid in {each.oid for each in changes if each.linked and each.kind != S_IFDIR}:
            known = self._reader.chains.object(oid)
            if (known.names or known.last >= first_kept) and (
                self._was_secret(oid, NOW) or self._is_copy(oid)
            ):
                yield oid

    def _is_copy(self, oid: int) -> bool:
        chains = self._reader.chains
        last, place = self._reader.store.change(chains.object(oid).last), chains.place_at(oid, NOW)
        version = last and (after(last) if last.after else before(last))
        return bool(place and version and self._copies.includes(chains.path(place, NOW), version, oid))

    @cached_property
    def _present(self) -> Snapshot:
        return Snapshot(self._reader.store, self._reader.live, self._reader.horizon)

    def _is_secret_now(self, path: bytes, version: Version) -> bool:
        """For a present file.

        It may have no record itself, yet lie in a secret directory that was renamed.
        """
        live = self._reader.live
        names = live.tree.split(live.path(version.node) if version.node else path)
        found: FoundVersion | None = self._present.root()
        for depth, name in enumerate(names):
            if found is None or found.version.kind != S_IFDIR:
                return False
            if found.oid and self._is_secret_place((found.oid, b"/".join(names[depth:]))):
                return True
            found = self._present.child(found, name)
        if not found or not found.oid:
            return False
        return self._was_secret(found.oid, NOW) or self._copies.includes(path, found.version, found.oid)

    def _was_secret(self, oid: int, until: int) -> bool:
        """Whether the object, or a file that it replaced, had a secret name up to change `until`."""
        walked, verdict = [], False
        key: tuple[int, int] | None = (oid, until)
        while key and not verdict:
            if key in self._verdicts:
                verdict = self._verdicts[key]
                break
            walked.append(key)
            changes = [change for change in self._changes_of(key[0]) if change.seq <= key[1]]
            # Ignore a name that a restore removed, such as after undoing `mv main.py main.key`.
            places = {change.unlinked for change in changes if change.unlinked and change.step[0] > 0}
            places.update(self._reader.chains.names_at(*key))
            verdict = self._reader.chains.object(key[0]).was_secret or any(map(self._is_secret_place, places))
            replaced = self._replacements.replaced_by(changes)
            key = (replaced.oid, replaced.seq) if replaced else None
        self._verdicts.update(dict.fromkeys(walked, verdict))
        return verdict

    def _changes_of(self, oid: int) -> Iterator[Change]:
        return self._replacements.changes_from(self._reader.chains.object(oid).last)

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
