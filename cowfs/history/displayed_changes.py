"""Regroups net changes by path, for display.

`net_changes` follows each file through its renames, whereas people think of what happened to a path.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from stat import S_IFDIR, S_IFREG

from cowfs.history.net_changes import Delta, Kind, Side
from cowfs.history.versions import Versions, same_attributes


class Replacing(Delta):
    """A rename over another file."""

    __slots__ = ("replaced",)

    def __init__(self, renamed: Delta, replaced: Side) -> None:
        super().__init__(renamed.old, renamed.new, "renamed")
        self.path, self.rewritten, self.other_edits = renamed.path, renamed.rewritten, renamed.other_edits
        self.replaced = replaced


def rewritten_renames(deltas: Sequence[Delta]) -> dict[Delta, Delta]:
    """Maps each deletion that is really half of a rename to the addition that is the other half.

    `sed -i` and most editors save by replacing the file. So after `mv a b; sed -i b`, or the same in the
    other order, the file at `b` is not the one that was at `a`.
    """
    added = {d.new.place: d for d in deltas if d.new and not d.old and d.new.version.kind == S_IFREG}
    came_from = {d.new.other_end: d for d in added.values() if d.new and d.new.other_end}
    found: dict[Delta, Delta] = {}
    for delta in deltas if added else ():
        if (old := delta.old) and not delta.new and old.version.kind == S_IFREG and not delta.other_edits:
            half = added.get(old.other_end) if old.other_end else came_from.get(old.place)
            if half and half.new and not half.other_edits and added.pop(half.new.place, None):
                found[delta] = half
    return found


def with_rewritten_renames(deltas: Sequence[Delta], versions: Versions) -> Sequence[Delta]:
    """Replaces each pair from `rewritten_renames` with one rename."""
    pairs = rewritten_renames(deltas)
    if not pairs:
        return deltas
    halves = {*pairs, *pairs.values()}
    found = [delta for delta in deltas if delta not in halves]
    for gone, made in pairs.items():
        assert gone.old and made.new
        found.append(rename := Delta(gone.old, made.new, "renamed"))
        rename.path = made.path
        rename.rewritten = not versions.same_contents(gone.old.version, made.new.version)
    return sorted(found, key=attrgetter("path"))


def as_displayed(deltas: Sequence[Delta], versions: Versions) -> Sequence[Delta]:
    """Merges the net changes that a person sees as one.

    A rename over another file becomes one change. A file that was renamed away and replaced by a new one, as
    `sed -i.bak` does, becomes a modification of the original path.
    """
    deltas = with_rewritten_renames(deltas, versions)
    renames = [d for d in deltas if d.kind == "renamed" and d.old and d.old.version.kind != S_IFDIR]
    if not renames:
        return deltas
    added = {d.new.place: d for d in deltas if d.new and not d.old and d.new.version.kind != S_IFDIR}
    deleted = {d.old.place: d for d in deltas if d.old and not d.new and d.old.version.kind != S_IFDIR}
    merged: set[Delta | None] = set()
    found: list[Delta] = []
    for rename in renames:
        assert rename.old and rename.new
        successor, displaced = added.get(rename.old.place), deleted.get(rename.new.place)
        if successor and successor.new:
            found.append(_at_one_path(rename.old, successor.new, versions))
            found[-1].other_edits = [*rename.other_edits, *successor.other_edits]
            found.append(_at_one_path(displaced.old if displaced else None, rename.new, versions))
        elif displaced and displaced.old:
            found.append(Replacing(rename, displaced.old))
        else:
            continue
        merged.update((rename, successor, displaced))
    return sorted([*(delta for delta in deltas if delta not in merged), *found], key=attrgetter("path"))


def _at_one_path(old: Side | None, new: Side, versions: Versions) -> Delta:
    delta = Delta(old, new, None if old else "added")
    delta.path = new.path
    if old and not versions.same_contents(old.version, new.version):
        delta.kind, delta.rewritten = "modified", True
    elif old and not same_attributes(old.version.meta, new.version.meta):
        delta.kind = "metadata"
    return delta


def kinds(deltas: Iterable[Delta]) -> Iterator[Kind]:
    """Yields the kind of each change, for counting. A rename over a file also counts as a deletion."""
    for delta in deltas:
        if delta.kind:
            yield delta.kind
        if isinstance(delta, Replacing):
            yield "deleted"
