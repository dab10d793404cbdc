"""The hunks of a unified diff, in bounded time and memory whatever the files hold."""

import difflib
import io
from typing import Any

from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

_CONTEXT = 3
# Indel finds the shortest diff, but keeps a bit for each pair of lines.
_MAX_PAIRS = 400_000_000
# Levenshtein works in a band, at a cost of lines times edits.
_MAX_BAND = 2_000_000_000

_Opcode = tuple[Any, int, int, int, int]


class _Aligned(difflib.SequenceMatcher[bytes]):
    """difflib's grouping into hunks, without its matching, which is cubic on repetitive files."""

    def __init__(self, opcodes: list[_Opcode]) -> None:
        self._opcodes = opcodes

    def get_opcodes(self) -> list[_Opcode]:
        return self._opcodes


def hunks(old_text: bytes, new_text: bytes) -> tuple[bytes, int, int]:
    """The hunks, and the numbers of lines added and removed."""
    # bytes.splitlines would also split at a lone carriage return, which git does not.
    old, new = io.BytesIO(old_text).readlines(), io.BytesIO(new_text).readlines()
    out: list[bytes] = []
    added = removed = 0
    for group in _Aligned(_opcodes(old, new)).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        out.append(b"@@ -%s +%s @@\n" % (_range(first[1], last[2]), _range(first[3], last[4])))
        for tag, old_start, old_end, new_start, new_end in group:
            if tag == "equal":
                out.append(_marked(b" ", old[old_start:old_end]))
            else:
                out += _marked(b"-", old[old_start:old_end]), _marked(b"+", new[new_start:new_end])
                removed += old_end - old_start
                added += new_end - new_start
    return b"".join(out), added, removed


def _range(start: int, end: int) -> bytes:
    count = end - start
    return b"%d" % (start + 1) if count == 1 else b"%d,%d" % (start + 1 if count else start, count)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    if not lines:
        return b""
    ending = b"" if lines[-1].endswith(b"\n") else b"\n\\ No newline at end of file\n"
    return mark + mark.join(lines) + ending


def _opcodes(old: list[bytes], new: list[bytes]) -> list[_Opcode]:
    opcodes: list[_Opcode] = []
    old_at = new_at = 0
    for old_start, new_start, size in [*_matches(old, new), (len(old), len(new), 0)]:
        if (old_at, new_at) != (old_start, new_start):
            opcodes.append(("replace", old_at, old_start, new_at, new_start))
        old_at, new_at = old_start + size, new_start + size
        if size:
            opcodes.append(("equal", old_start, old_at, new_start, new_at))
    return opcodes


def _matches(old: list[bytes], new: list[bytes]) -> list[tuple[int, int, int]]:
    """Runs of equal lines. Where aligning them would take too long, only the common ends match."""
    # rapidfuzz compares hashes, so each distinct line gets a number of its own.
    numbers: dict[bytes, int] = {}
    a, b = ([numbers.setdefault(line, len(numbers)) for line in lines] for lines in (old, new))
    head = Prefix.similarity(a, b)
    a, b = a[head:], b[head:]
    tail = Postfix.similarity(a, b)
    a, b = a[: len(a) - tail], b[: len(b) - tail]
    blocks = []
    if len(a) * len(b) <= _MAX_PAIRS:
        blocks = Indel.editops(a, b).as_matching_blocks()
    else:
        most = _MAX_BAND // max(len(a), len(b))
        edits = Levenshtein.distance(a, b, score_cutoff=most, score_hint=64)
        if edits <= most:
            blocks = Levenshtein.editops(a, b, score_hint=edits).as_matching_blocks()
    middle = [(head + block.a, head + block.b, block.size) for block in blocks if block.size]
    return [(0, 0, head), *middle, (head + len(a), head + len(b), tail)]
