"""Finds the revision of a file that wrote each of its lines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cowfs.history.lineage import Revision
from cowfs.history.versions import Versions
from cowfs.store.chunks import Unavailable
from cowfs.text.hunks import common_runs, count_lines

LARGEST = 64 << 20
_TRACED = -1


class LineOrigin(NamedTuple):
    """The revision that wrote a line."""

    revision: Revision
    doubt: str = ""  # If set, why an older revision that may be the real origin cannot be read.


class _Lines:
    """One revision's text. `final` maps each line to its index in the newest text, or to `_TRACED`."""

    def __init__(self, text: bytes, origin: LineOrigin, final: list[int]) -> None:
        self.text, self.origin, self.final = text, origin, final

    def pass_to(self, older: "_Lines") -> dict[int, int]:
        """Hands the lines that both texts share on to `older`, to be traced further.

        Returns the lines that this text added, as a map from their index here to their index in the newest
        text.
        """
        kept: list[int] = []
        reached = 0
        for there, here, size in common_runs(older.text, self.text):
            older.final[there : there + size] = self.final[here : here + size]
            kept += range(reached, here)
            reached = here + size
        kept += range(reached, len(self.final))
        return {at: self.final[at] for at in kept if self.final[at] != _TRACED}


def origins(
    versions: Versions,
    text: bytes,
    newest: Revision,
    revisions: Iterator[Revision],
    progress: Callable[[], None],
) -> list[LineOrigin]:
    """Returns the origin of each line of `text`, which is the contents of the revision `newest`.

    A line that a restore brought back is attributed to the turn that first wrote it.
    """
    newer = _Lines(text, LineOrigin(newest), list(range(count_lines(text))))
    found = [newer.origin] * len(newer.final)
    untraced = len(found)
    restored: list[tuple[bytes, dict[int, int]]] = []  # each restore's text, and the lines that it added
    for revision in revisions:
        progress()
        try:
            older_text = _read(versions, revision)
        except Unavailable as reason:
            newer.origin = newer.origin._replace(doubt=str(reason))
            continue
        older = _Lines(older_text, LineOrigin(revision), [_TRACED] * count_lines(older_text))
        added = newer.pass_to(older)
        for final in added.values():
            found[final] = newer.origin
        for later_text, lines in restored:
            _claim(older, later_text, lines)
        step = newer.origin.revision.step
        if added and step and step[0] < 0:
            restored.append((newer.text, added))
        else:
            untraced -= len(added)
        restored = [each for each in restored if each[1]]
        newer = older
        if not untraced:
            break
    for final in newer.final:
        if final != _TRACED:
            found[final] = newer.origin
    return found


def _claim(older: _Lines, later_text: bytes, lines: dict[int, int]) -> None:
    """Moves the restored `lines` that `older` also has into `older`, so that tracing them goes on."""
    for there, here, size in common_runs(older.text, later_text):
        for at in range(size):
            if here + at in lines and older.final[there + at] == _TRACED:
                older.final[there + at] = lines.pop(here + at)


def _read(versions: Versions, revision: Revision) -> bytes:
    if revision.version and revision.version.meta.size > LARGEST:
        raise Unavailable(f"it was larger than {LARGEST >> 20} MiB")
    return versions.read(revision.version) if revision.version else b""
