"""Which edition of a file wrote each of its lines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cowfs.history.lineage import Edition
from cowfs.history.versions import Versions
from cowfs.store.chunks import Unavailable
from cowfs.text.hunks import common_runs, count_lines

LARGEST = 64 << 20
_TRACED = -1


class Origin(NamedTuple):
    edition: Edition
    doubt: str = ""  # why an edition that may have written the line instead cannot be read


class _Lines:
    """A text, with the place in the final text of each of its lines that is still being traced."""

    def __init__(self, text: bytes, origin: Origin, final: list[int]) -> None:
        self.text, self.origin, self.final = text, origin, final

    def pass_to(self, older: "_Lines") -> dict[int, int]:
        """Returns the lines that the older text lacks, by their places here and in the final text."""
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
    newest: Edition,
    editions: Iterator[Edition],
    progress: Callable[[], None],
) -> list[Origin]:
    """`text` is that of the newest edition. A line that a restore brought back goes to whoever wrote it."""
    newer = _Lines(text, Origin(newest), list(range(count_lines(text))))
    found = [newer.origin] * len(newer.final)
    untraced = len(found)
    restored: list[tuple[bytes, dict[int, int]]] = []  # each restore's text, and the lines that it added
    for edition in editions:
        progress()
        try:
            older_text = _read(versions, edition)
        except Unavailable as reason:
            newer.origin = newer.origin._replace(doubt=str(reason))
            continue
        older = _Lines(older_text, Origin(edition), [_TRACED] * count_lines(older_text))
        added = newer.pass_to(older)
        for final in added.values():
            found[final] = newer.origin
        for later_text, lines in restored:
            _claim(older, later_text, lines)
        step = newer.origin.edition.step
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
    for there, here, size in common_runs(older.text, later_text):
        for at in range(size):
            if here + at in lines and older.final[there + at] == _TRACED:
                older.final[there + at] = lines.pop(here + at)


def _read(versions: Versions, edition: Edition) -> bytes:
    if edition.version and edition.version.meta.size > LARGEST:
        raise Unavailable(f"it was larger than {LARGEST >> 20} MiB")
    return versions.read(edition.version) if edition.version else b""
