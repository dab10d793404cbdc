"""Computes the hunks of a unified diff, in bounded time and memory whatever the files hold."""

import difflib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

_CONTEXT = 3
# Indel finds the shortest diff, but keeps a bit for each pair of lines.
_MAX_PAIRS = 400_000_000
# Levenshtein works in a band, at a cost of lines times edits.
_MAX_BAND = 2_000_000_000

_Opcode = tuple[Any, int, int, int, int]


class _Aligned(difflib.SequenceMatcher[bytes]):
    """Uses difflib only to group edits into hunks. Its own matching takes cubic time on repetitive files."""

    def __init__(self, opcodes: list[_Opcode]) -> None:
        self._opcodes = opcodes

    def get_opcodes(self) -> list[_Opcode]:
        return self._opcodes


class Hunk(NamedTuple):
    """One hunk of a unified diff. `text` does not include the `@@` line."""

    old: range  # of lines, counted from 0
    new: range
    text: bytes
    added: int
    removed: int


def lines_of(text: bytes) -> list[bytes]:
    # bytes.splitlines would also split at a lone carriage return, which git does not.
    return io.BytesIO(text).readlines()


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text[-1:] not in (b"", b"\n"))


def common_ends(old: bytes, new: bytes, context: int = 0) -> tuple[int, int]:
    """The sizes in bytes of the whole lines that both texts start with, and that both end with.

    `context` lines are left out of each.
    """
    head = old.rfind(b"\n", 0, Prefix.similarity(old, new)) + 1
    end = len(old) - min(Postfix.similarity(old, new), len(old) - head, len(new) - head)
    for _ in range(context):
        head = old.rfind(b"\n", 0, max(0, head - 1)) + 1
    for _ in range(context + 1):
        end = old.find(b"\n", end) + 1 or len(old)
    return head, len(old) - end


def _middles(old: bytes, new: bytes, context: int) -> tuple[int, list[bytes], list[bytes], int]:
    """Returns the number of common leading lines, each text's differing lines, and the common tail's size."""
    head, tail = common_ends(old, new, context)
    one, other = (lines_of(text[head : len(text) - tail]) for text in (old, new))
    return old.count(b"\n", 0, head), one, other, tail


def common_runs(old_text: bytes, new_text: bytes) -> list[tuple[int, int, int]]:
    """The runs of lines that both have, in order: where in the old, where in the new, and how many."""
    lead, old, new, tail = _middles(old_text, new_text, 0)
    middle = [(lead + there, lead + here, size) for there, here, size in _matches(old, new)]
    return [
        (0, 0, lead),
        *middle,
        (lead + len(old), lead + len(new), count_lines(old_text[len(old_text) - tail :])),
    ]


def each_hunk(old_text: bytes, new_text: bytes) -> Iterator[Hunk]:
    lead, old, new, _ = _middles(old_text, new_text, _CONTEXT)
    for group in _Aligned(_opcodes(old, new)).get_grouped_opcodes(_CONTEXT):
        out: list[bytes] = []
        added = removed = 0
        for tag, old_start, old_end, new_start, new_end in group:
            if tag == "equal":
                out.append(_marked(b" ", old[old_start:old_end]))
            else:
                out += _marked(b"-", old[old_start:old_end]), _marked(b"+", new[new_start:new_end])
                removed += old_end - old_start
                added += new_end - new_start
        first, last = group[0], group[-1]
        there, here = range(lead + first[1], lead + last[2]), range(lead + first[3], lead + last[4])
        yield Hunk(there, here, b"".join(out), added, removed)


def hunks(old_text: bytes, new_text: bytes) -> tuple[bytes, int, int]:
    """The hunks, and the numbers of lines added and removed."""
    found = list(each_hunk(old_text, new_text))
    text = b"".join(b"@@ -%s +%s @@\n%s" % (_range(each.old), _range(each.new), each.text) for each in found)
    return text, sum(each.added for each in found), sum(each.removed for each in found)


def first_line(lines: range) -> int:
    """The line number for a hunk's header. It counts from 1; an empty range gives the line before it."""
    return lines.start + bool(lines)


def _range(lines: range) -> bytes:
    return b"%d" % first_line(lines) if len(lines) == 1 else b"%d,%d" % (first_line(lines), len(lines))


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
