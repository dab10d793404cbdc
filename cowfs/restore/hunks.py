"""Narrows the undo of one file to some of its hunks, numbered as `diff` prints them."""

import os
from collections.abc import Sequence
from stat import S_IFREG

from cowfs.errors import CowfsError
from cowfs.history.net_changes import Delta
from cowfs.history.partial_undos import hunk_id
from cowfs.history.reader import Reader
from cowfs.history.rebuildable import Rebuildable
from cowfs.history.unit_locations import UnitSurvey
from cowfs.review import file_pairs
from cowfs.store.chunks import Unavailable
from cowfs.text.merge import MAX_MERGE_SIZE


class SomeHunks(Delta):
    """A part of one file's change. `left` is the text with every hunk, and `wanted` lacks the chosen ones."""

    __slots__ = ("ids", "left", "wanted")

    def __init__(self, whole: Delta, left: bytes, wanted: bytes, ids: list[bytes]) -> None:
        super().__init__(whole.old, whole.new, "modified")
        self.path, self.rewritten = whole.path, True
        self.left, self.wanted, self.ids = left, wanted, ids


def narrowed(
    reader: Reader, ref: str, path: bytes, deltas: Sequence[Delta], numbers: Sequence[int]
) -> Sequence[Delta]:
    """Returns what to take back for the hunks `numbers`. `deltas` are what `ref` did to `path`."""
    from cowfs.text.hunks import each_hunk, first_line, lines_of

    def refusal(why: str) -> CowfsError:
        hint = f"`cowfs diff {ref} PATH` prints the hunks; without --hunk the whole file goes back"
        return CowfsError("usage", f"{os.fsdecode(path) or '.'} {why}; nothing was changed", hint)

    if any(delta.kind == "renamed" and delta.new and delta.new.version.kind != S_IFREG for delta in deltas):
        raise refusal("is not one text file")
    pairs = file_pairs.of_deltas(reader, deltas, deltas, 0, lambda _: True)
    pairs = [pair for pair in pairs if pair.path == path] or pairs
    if len(pairs) != 1:
        raise refusal("is not one text file")
    [pair] = pairs
    versions = [side and side.version for side in (pair.old, pair.new)]
    if any(each and (each.kind != S_IFREG or each.meta.size > MAX_MERGE_SIZE) for each in versions):
        raise refusal(f"is not a text file of at most {MAX_MERGE_SIZE >> 20} MiB")
    try:
        old, new = (reader.versions.read(each) if each else b"" for each in versions)
    except Unavailable as reason:
        message = f"cannot read {os.fsdecode(path)}: {reason}"
        raise CowfsError("unavailable", message, "`cowfs log PATH` lists its other versions") from None
    if b"\0" in old or b"\0" in new:
        raise refusal("is binary, so it has no hunks")
    hunks = list(each_hunk(old, new))
    if max(numbers) > len(hunks):
        raise refusal(f"has no hunk {max(numbers)}: {ref} made {len(hunks)} in it")
    if not (pair.old and pair.new):
        return deltas  # The only hunk of an added or a deleted file is the file itself.
    whole = next(delta for delta in deltas if delta.new and delta.new.path == pair.new.path)
    assert whole.new is not None
    is_in_a_unit = UnitSurvey(reader, deltas).top_of(whole.new.place)
    if is_in_a_unit or Rebuildable(reader).dependency_tree_of(whole.path):
        raise refusal("is in a repository, database or dependency tree, which goes back only whole")
    old_lines, lines = lines_of(old), lines_of(new)
    ids = []
    for number in sorted(set(numbers), reverse=True):
        hunk = hunks[number - 1]
        lines[hunk.new.start : hunk.new.stop] = old_lines[hunk.old.start : hunk.old.stop]
        ids.append(hunk_id(pair.path, first_line(hunk.new), hunk.text))
    return [SomeHunks(whole, new, b"".join(lines), ids)]
