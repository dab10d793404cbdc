"""Takes the hunks that `undo --hunk` has reverted out of a diff, so that `commit` leaves them out."""

from collections.abc import Sequence

import msgspec

from cowfs.history.reader import Reader
from cowfs.history.versions import Version, same_attributes
from cowfs.review.file_pairs import FilePair, FileSide
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Step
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
            sides = [(pair, pair.new) for pair in pairs if pair.old and pair.new and not pair.same_contents]
            # The file may have been renamed since the steps, or replaced by an editor's atomic save.
            matches = [pair for pair, new in sides if new.version.oid == found.version.oid]
            matches += [pair for pair, new in sides if new.path == found.path]
            if matches:
                rest = _with_edit(reader, matches[0], found.version, left.version)
                pairs = [each for pair in pairs if (each := rest if pair is matches[0] else pair)]
    return pairs


def _with_edit(reader: Reader, pair: FilePair, found: Version, left: Version) -> FilePair | None:
    """Applies the edit from `found` to `left` to the pair. Returns None if no change remains."""
    assert pair.old and pair.new
    old, new = pair.old.version, pair.new.version
    if max(each.meta.size for each in (old, new, found, left)) > MAX_MERGE_SIZE:
        return pair._replace(shared=_INSEPARABLE)
    try:
        data = merge(*map(reader.versions.read, (found, new, left)))
        is_all_undone = data == reader.versions.read(old)
    except Unavailable:
        data = None
    if data is None:
        return pair._replace(shared=_INSEPARABLE)
    if is_all_undone and pair.old.path == pair.new.path and same_attributes(old.meta, new.meta):
        return None
    rest = Version(msgspec.structs.replace(new.meta, size=len(data)), new.change, new.is_after, data=data)
    return pair._replace(new=FileSide(pair.new.path, rest), same_contents=is_all_undone)
