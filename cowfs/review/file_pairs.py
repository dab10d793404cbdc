"""Converts net changes to the form that a patch needs: an old and a new file for each path."""

from collections.abc import Callable, Sequence
from stat import S_IFDIR
from typing import NamedTuple

from cowfs.history.displayed_changes import with_rewritten_renames
from cowfs.history.interleaved_edits import own_result
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version
from cowfs.protocol import api


class FileSide(NamedTuple):
    """A version of a file, and the path that it had."""

    path: bytes
    version: Version


class FilePair(NamedTuple):
    """One file's entry in a patch. `old` is None for an addition, and `new` is None for a deletion."""

    old: FileSide | None
    new: FileSide | None
    same_contents: bool = False
    # The former path of `new`, and the later path of `old`. Either can make the pair secret.
    came_from: bytes = b""
    went_to: bytes = b""
    is_renamed_over: bool = False
    shared: str = ""  # If set, why `new` includes other writers' edits too.

    @property
    def path(self) -> bytes:
        side = self.new or self.old
        assert side is not None
        return side.path

    @property
    def kind(self) -> api.Kind:
        if self.old is None or self.new is None:
            return "added" if self.new else "deleted"
        return (
            "renamed" if self.old.path != self.new.path else "metadata" if self.same_contents else "modified"
        )


def file_side(path: bytes, version: Version | None) -> FileSide | None:
    """Returns None for a directory or a missing file, neither of which appears in a patch."""
    return FileSide(path, version) if version and version.kind != S_IFDIR else None


def one_per_path(pairs: list[FilePair]) -> list[FilePair]:
    """Splits a rename into two plain changes if the patch also changes its source or target path."""
    olds = {pair.old.path: pair for pair in pairs if pair.old}
    news = {pair.new.path: pair for pair in pairs if pair.new}
    found = []
    for path in olds.keys() | news.keys():
        gave, took = olds.get(path), news.get(path)
        if gave and gave is took:
            found.append(gave)
        elif took and not gave and took.old and took.old.path not in news:
            found.append(took)
        elif not (gave and not took and gave.new and gave.new.path not in olds):
            source, target = took and took.old, gave and gave.new
            found.append(
                FilePair(
                    gave.old if gave else None,
                    took.new if took else None,
                    came_from=source.path if source else b"",
                    went_to=target.path if target else b"",
                    is_renamed_over=bool(gave and source and source.path not in news),
                    shared=took.shared if took else "",
                )
            )
    return sorted(found, key=lambda pair: pair.path)


def of_deltas(
    reader: Reader,
    everything: Sequence[Delta],
    deltas: Sequence[Delta],
    start: int,
    is_wanted: Callable[[bytes], bool],
) -> list[FilePair]:
    """Returns a pair for each file in `deltas`, without other writers' edits where they can be separated.

    A renamed directory gives a pair for each file in it. `everything` is the unfiltered set of deltas, and
    `start` is the point before them.
    """
    pairs, moved = [], []
    for delta in with_rewritten_renames(deltas, reader.versions):
        old, new = (file_side(side.path, side.version) if side else None for side in (delta.old, delta.new))
        if (old or new) and (delta.kind or (old and new and old.path != new.path)):
            pair = FilePair(old, new, same_contents=bool(old and new and not delta.rewritten))
            if new and delta.other_edits:
                version, shared = own_result(delta, reader.versions)
                pair = pair._replace(new=file_side(new.path, version), shared=shared)
            pairs.append(pair)
        elif delta.kind == "renamed" and delta.old and delta.new:
            moved.append((delta.old, delta.new))
    if moved:
        olds = [delta.old for delta in everything if delta.old]
        snapshot = Snapshot(reader.store, reader.live, start)
        accounted = {side.path for side in olds if side.version.kind != S_IFDIR}
        for source, destination in moved:
            inner = [d.old.path for d in everything if d.old and d.kind == "renamed"]
            inner = [path for path in inner if path.startswith(source.path + b"/")]
            directory = snapshot.find(source.path)
            for path, found in snapshot.files_under(directory, source.path) if directory else ():
                if path not in accounted and not is_under(path, inner):
                    renamed = destination.path + path[len(source.path) :]
                    pairs.append(
                        FilePair(FileSide(path, found.version), FileSide(renamed, found.version), True)
                    )
    return one_per_path([kept for pair in pairs if (kept := _wanted_sides(pair, is_wanted))])


def _wanted_sides(pair: FilePair, is_wanted: Callable[[bytes], bool]) -> FilePair | None:
    old, new = (file if file and is_wanted(file.path) else None for file in (pair.old, pair.new))
    if old is pair.old and new is pair.new:
        return pair
    was, will_be = (file.path if file else b"" for file in (pair.old, pair.new))
    return FilePair(old, new, came_from=was, went_to=will_be, shared=pair.shared) if old or new else None
