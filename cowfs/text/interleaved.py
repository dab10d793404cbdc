"""Separates one writer's edits of a text from the edits that others made in between."""

from collections.abc import Sequence
from dataclasses import dataclass

from cowfs.text.hunks import common_runs, lines_of


@dataclass(slots=True)
class _Line:
    text: bytes
    is_theirs: bool = False
    is_present: bool = True  # False once others have removed it; our result still includes it


def own_edits(texts: Sequence[bytes]) -> bytes | None:
    """The first text with only our edits applied, or None if we changed or removed a line that others added.

    `texts` are successive versions. We made the second, others made the third, we made the fourth, and so on.
    """
    lines = [_Line(line) for line in lines_of(texts[0])]
    for index in range(1, len(texts)):
        is_theirs = index % 2 == 0
        new = lines_of(texts[index])
        runs = common_runs(texts[index - 1], texts[index])
        kept = {old + at: start + at for old, start, size in runs for at in range(size)}
        merged: list[_Line] = []
        position = taken = 0
        for line in lines:
            if line.is_present:
                if (now_at := kept.get(position)) is not None:
                    merged += (_Line(text, is_theirs) for text in new[taken:now_at])
                    taken = now_at + 1
                position += 1
                if now_at is None and not is_theirs:
                    if line.is_theirs:
                        return None
                    continue
                line.is_present = now_at is not None
            merged.append(line)
        lines = merged + [_Line(text, is_theirs) for text in new[taken:]]
    ours = [line.text for line in lines if not line.is_theirs]
    return b"".join(ours) if all(text.endswith(b"\n") for text in ours[:-1]) else None
