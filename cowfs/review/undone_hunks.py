"""Takes the hunks that `undo --hunk` has reverted out of a diff, so that `commit` leaves them out."""

from collections.abc import Sequence

import msgspec

from cowfs.history.reader import Reader
from cowfs.history.versions import Version, same_attributes
from cowfs.review.file_pairs import FilePair, FileSide
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Place, Step
from cowfs.text.merge import MAX_MERGE_SIZE, merge

_INSEPARABLE = "a hunk of it was undone, and cannot be set apart from the rest"


def without_undone_hunks(reader: Reader, steps: Sequence[Step], pairs: list[FilePair]) -> list[FilePair]:
    """Merges each such undo's own edit into the file's new side.

    A hunk cannot be found by its number or text, since a step, its turn and a range each have other hunks.
    """
    for restore in reader.attempts.restores_of_hunks(steps):
        for delta in reader.deltas(reader.store.steps(restore.id)):
            if not (delta.old and delta.new and delta.rewritten):
                continue
            found, left = delta.old, delta.new
            sides = [(pair, pair.new) for pair in pairs if pair.new and not pair.same_contents]
            # The file may have been renamed since the steps, replaced by an editor's atomic save, or both.
            matches = [pair for pair, new in sides if new.version.oid == found.version.oid]
            matches += [pair for pair, new in sides if _last_place(reader, new.version) == found.place]
            matches += [pair for pair, new in sides if new.path == found.path]
            if matches:
                rest = _with_edit(reader, matches[0], found.version, left.version)
                pairs = [each for pair in pairs if (each := rest if pair is matches[0] else pair)]
    return pairs


def _last_place(reader: Reader, version: Version) -> Place | None:
    """Follows the file through its later renames, to where it is now or was replaced."""
    change = version.change
    place = change and reader.chains.place_at(change.oid, change.seq + 1)
    return reader.chains.follow(change.oid, place, change.seq + 1).place if change and place else None


def _with_edit(reader: Reader, pair: FilePair, found: Version, left: Version) -> FilePair | None:
    """Applies the edit from `found` to `left` to the pair. Returns None if no change remains."""
    assert pair.new is not None
    old, new = pair.old, pair.new.version
    if max(each.meta.size for each in (new, found, left)) > MAX_MERGE_SIZE:
        return pair._replace(shared=_INSEPARABLE)
    try:
        data = merge(*map(reader.versions.read, (found, new, left)))
    except Unavailable:
        data = None
    if data is None:
        return pair._replace(shared=_INSEPARABLE)
    rest = Version(msgspec.structs.replace(new.meta, size=len(data)), new.change, new.is_after, data=data)
    is_all_undone = old is not None and reader.versions.same_contents(old.version, rest)
    if old and is_all_undone and old.path == pair.new.path and same_attributes(old.version.meta, new.meta):
        return None
    return pair._replace(new=FileSide(pair.new.path, rest), same_contents=is_all_undone)
