"""Selects the net changes that a request asks for by its paths and by `no_ignored`."""

from collections.abc import Sequence
from functools import cached_property
from stat import S_IFDIR

from cowfs.history.displayed_changes import as_displayed
from cowfs.history.git.ignore import Ignores
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader, is_under
from cowfs.history.snapshot import Snapshot
from cowfs.review.log_filters import PathPatterns


class PathFilter:
    """Filters net changes by path and, if `no_ignored` is set, by git's ignore rules."""

    def __init__(self, reader: Reader, workspace: str, no_ignored: bool = False) -> None:
        self._reader = reader
        self._workspace = workspace
        self.no_ignored = no_ignored

    @cached_property
    def ignores(self) -> Ignores:
        return Ignores(self._reader.live, self._workspace)

    def is_ignored(self, delta: Delta) -> bool:
        sides = (side for side in (delta.old, delta.new) if side)
        return all(self.ignores.matches(side.path, side.version.kind == S_IFDIR) for side in sides)

    def passes(self, path: bytes) -> bool:
        return not (self.no_ignored and self.ignores.matches(path))

    def displayed(self, deltas: Sequence[Delta], paths: Sequence[bytes], start: int) -> list[Delta]:
        """Returns the chosen deltas as they are listed for a person."""
        return [
            each
            for each in self.chosen(as_displayed(deltas, self._reader.versions), paths, start)
            if each.kind
        ]

    def chosen(self, deltas: Sequence[Delta], paths: Sequence[bytes], start: int) -> Sequence[Delta]:
        """Returns the deltas under `paths`. `start` is the point before the first of them."""
        found = self._reader.within(deltas, paths)
        if more := self._moved_with_a_directory(deltas, paths, start) + self._globbed(deltas, paths):
            found = sorted(dict.fromkeys([*found, *more]), key=lambda delta: delta.path)
        return [delta for delta in found if not self.is_ignored(delta)] if self.no_ignored else found

    def _globbed(self, deltas: Sequence[Delta], paths: Sequence[bytes]) -> list[Delta]:
        """Returns the deltas outside `.git` that match a glob among `paths`.

        Brackets alone make no glob here, so that naming a deleted `[id].tsx` selects no other file.
        """
        patterns = PathPatterns(self._reader, [path for path in paths if b"*" in path or b"?" in path], None)
        return [
            delta
            for delta in (deltas if patterns.is_in_use else ())
            if b".git" not in delta.path.split(b"/")
            and any(patterns.matches_a_glob(side.path) for side in (delta.old, delta.new) if side)
        ]

    def _moved_with_a_directory(
        self, deltas: Sequence[Delta], paths: Sequence[bytes], start: int
    ) -> list[Delta]:
        """Makes a rename for each of `paths` that moved because a directory above it was renamed."""
        found: dict[bytes, Delta] = {}
        snapshot = None
        for move in deltas if paths else ():
            old, new = move.old, move.new
            if not (old and new and move.kind == "renamed" and old.version.kind == S_IFDIR):
                continue
            tops = {old.path, new.path, self._reader.present_path(new)}
            inner = {path[len(top) :] for path in paths for top in tops if path.startswith(top + b"/")}
            for rest in () if any(is_under(top, paths) for top in tops) else inner:
                snapshot = snapshot or Snapshot(self._reader.store, self._reader.live, start)
                was = snapshot.find(old.path + rest)
                if was and not _has_its_own_change(old.path + rest, old.path, deltas):
                    sides = (Side(side.place, was.version, side.path + rest) for side in (old, new))
                    delta = found[new.path + rest] = Delta(next(sides), next(sides), "renamed")
                    delta.path = new.path + rest
        return list(found.values())


def _has_its_own_change(path: bytes, moved: bytes, deltas: Sequence[Delta]) -> bool:
    """Whether `path`, or a directory between it and `moved`, has a net change of its own."""
    return any(
        delta.old
        and len(delta.old.path) > len(moved)
        and is_under(path, [delta.old.path])
        and (delta.kind in ("renamed", "deleted") or (delta.kind and delta.old.version.kind != S_IFDIR))
        for delta in deltas
    )
