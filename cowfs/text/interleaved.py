"""Sets one writer's edits of a text apart from those that others made in between."""

from collections.abc import Sequence
from dataclasses import dataclass

from cowfs.text.hunks import common_runs, lines_of


@dataclass(slots=True)
class _Line:
    text: bytes
    is_theirs: bool = False
    is_present: bool = True  # False once they have removed it, which is no edit of ours


def own_edits(texts: Sequence[bytes]) -> bytes | None:
    """The first text with our edits alone. We made the second, they the third, we the fourth, and so on.

    None where we changed or removed a line of theirs.
    """
    weave = [_Line(line) for line in lines_of(texts[0])]
    for index in range(1, len(texts)):
        is_theirs = index % 2 == 0
        new = lines_of(texts[index])
        runs = common_runs(texts[index - 1], texts[index])
        kept = {old + at: start + at for old, start, size in runs for at in range(size)}
        woven: list[_Line] = []
        position = taken = 0
        for line in weave:
            if line.is_present:
                if (now_at := kept.get(position)) is not None:
                    woven += (_Line(text, is_theirs) for text in new[taken:now_at])
                    taken = now_at + 1
                position += 1
                if now_at is None and not is_theirs:
                    if line.is_theirs:
                        return None
                    continue
                line.is_present = now_at is not None
            woven.append(line)
        weave = woven + [_Line(text, is_theirs) for text in new[taken:]]
    ours = [line.text for line in weave if not line.is_theirs]
    return b"".join(ours) if all(text.endswith(b"\n") for text in ours[:-1]) else None
