"""Syntax colours as lists of tokens. The page puts each into a text node, so no markup is ever made."""

import functools
import operator
import os
from itertools import takewhile
from typing import NamedTuple

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename

# Lexers are regular expressions, some of which take quadratic time on minified files.
_LONGEST_LINE = 500
_MOST_CHARACTERS = 40_000
_LONGEST_UNCLIPPED = 2000
_KEPT_AROUND_A_CHANGE = 100
_KEPT_OF_A_CHANGE = 400
_STYLES = {
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Operator.Word: "keyword",
    token.Name.Tag: "keyword",
    token.String: "string",
    token.Number: "number",
    token.Name.Builtin: "number",
    token.Name.Attribute: "number",
    token.Name.Function: "name",
    token.Name.Class: "name",
    token.Name.Decorator: "name",
    token.Generic.Heading: "name",
    token.Generic.Subheading: "name",
}


class Token(NamedTuple):
    """A piece of a line with one style. `changed` marks the part in which two similar lines differ."""

    text: str
    style: str = ""
    changed: bool = False


@functools.lru_cache(maxsize=1024)
def _lexer(name: str) -> Lexer | None:
    lexer_class = find_lexer_class_for_filename(name)
    return lexer_class() if lexer_class else None


@functools.cache
def _style(kind: tuple[str, ...]) -> str:
    return next((style for family, style in _STYLES.items() if kind[: len(family)] == family), "")


def highlight(path: str, lines: list[str]) -> list[list[Token]]:
    plain = [[Token(line)] for line in lines]
    text = "\n".join(lines) + "\n"
    if not lines or len(text) > _MOST_CHARACTERS or max(map(len, lines)) > _LONGEST_LINE:
        return plain
    lexer = _lexer(os.path.basename(path))
    found = list(lexer.get_tokens_unprocessed(text)) if lexer else []
    # Some lexers drop or add characters, and a diff must show exactly what changed.
    if "".join(value for _, _, value in found) != text:
        return plain
    coloured: list[list[Token]] = [[]]
    for _, kind, value in found:
        style = _style(kind)
        for index, part in enumerate(value.split("\n")):
            if index:
                coloured.append([])
            line = coloured[-1]
            if line and line[-1].style == style:
                line[-1] = Token(line[-1].text + part, style)
            elif part:
                line.append(Token(part, style))
    return coloured[:-1]


def emphasize(old: list[Token], new: list[Token]) -> tuple[list[Token], list[Token]]:
    """Marks what lies between the common start and the common end of two similar lines."""
    texts = ["".join(part.text for part in line) for line in (old, new)]
    head = _shared_start(*texts)
    tail = _shared_start(*(text[head:][::-1] for text in texts))
    shorter = min(map(len, texts))
    if 3 * (head + tail) < shorter <= _LONGEST_UNCLIPPED:
        return old, new
    return _mark(old, head, len(texts[0]) - tail), _mark(new, head, len(texts[1]) - tail)


def clip(line: list[Token]) -> list[Token]:
    """Shortens a very long line to the two ends of each token, so that the changed part stays in view."""
    if sum(len(part.text) for part in line) <= _LONGEST_UNCLIPPED:
        return line
    clipped = []
    for part in line:
        kept = _KEPT_OF_A_CHANGE if part.changed or len(line) == 1 else _KEPT_AROUND_A_CHANGE
        if len(part.text) <= 3 * kept:
            clipped.append(part)
            continue
        gap = Token(f"{len(part.text) - 2 * kept:,} characters", "elided")
        clipped += [part._replace(text=part.text[:kept]), gap, part._replace(text=part.text[-kept:])]
    return clipped


def _shared_start(old: str, new: str) -> int:
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _mark(line: list[Token], start: int, end: int) -> list[Token]:
    marked = []
    for text, style, _ in line:
        left, right = max(start, 0), max(end, 0)
        parts = (Token(text[:left], style), Token(text[left:right], style, True), Token(text[right:], style))
        marked += [part for part in parts if part.text]
        start, end = start - len(text), end - len(text)
    return marked
