"""Turns the service's patch into highlighted lines for each file."""

import codecs
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any, TypedDict

from unidiff import patch as unidiff

from cowfs import api
from cowfs.web.highlight import Token, emphasize, highlight

_SECTION_START = re.compile(r"^(?=diff --git )", re.MULTILINE)
_HUNK_START = re.compile(r"^(?=@@ )", re.MULTILINE)
_MODES = re.compile(r"^old mode \d*(\d{3})\nnew mode \d*(\d{3})$", re.MULTILINE)
_NEW_NAME = re.compile(
    r"^(?:rename to (?P<renamed>.*)"
    r"|diff --git (?P<quote>\"?)a/(?P<name>.*)(?P=quote) (?P=quote)b/(?P=name)(?P=quote))$",
    re.MULTILINE,
)


class Line(TypedDict):
    sign: str  # " ", "-", "+", or "\\" for a missing final newline
    old: int | None
    new: int | None
    tokens: list[Token]


class Hunk(TypedDict):
    header: str
    lines: list[Line]


def with_hunks(result: Mapping[str, Any]) -> dict[str, Any]:
    """A `Diff` or `Report` without its `patch`, and with `hunks` and `modes` in each of its `files`."""
    sections: dict[str, list[str]] = {}
    for section in _SECTION_START.split(result.get("patch", ""))[1:]:
        sections.setdefault(_path_of(section), []).append(section)
    files = [_file(file, sections.get(file["path"], [])) for file in result.get("files", [])]
    return {**{name: value for name, value in result.items() if name != "patch"}, "files": files}


def _path_of(section: str) -> str:
    """unidiff neither unquotes a name nor tells `a b/c` from two names, so it is given only the hunks."""
    *_, match = _NEW_NAME.finditer(_HUNK_START.split(section, maxsplit=1)[0])
    name: str = match["renamed"] or f"{match['quote']}{match['name']}{match['quote']}"
    if name.startswith('"'):
        return os.fsdecode(codecs.escape_decode(os.fsencode(name[1:-1]))[0])
    return name


def _file(file: api.FileDiff, sections: list[str]) -> dict[str, Any]:
    """A file that became a symbolic link has two sections."""
    hunks: list[Hunk] = []
    modes = None
    for section in sections:
        header, *body = _HUNK_START.split(section, maxsplit=1)
        if match := _MODES.search(header):
            modes = match.groups()
        if body:
            hunks += [_hunk(file["path"], hunk) for hunk in unidiff.PatchSet(f"--- a\n+++ b\n{body[0]}")[0]]
    return {**file, "hunks": hunks, "modes": modes}


def _hunk(path: str, hunk: unidiff.Hunk) -> Hunk:
    old = iter(highlight(path, [line.value.removesuffix("\n") for line in hunk.source_lines()]))
    new = iter(highlight(path, [line.value.removesuffix("\n") for line in hunk.target_lines()]))
    lines: list[Line] = []
    for line in hunk:
        tokens = [Token(line.value.strip())]
        if line.is_removed or line.is_context:
            tokens = next(old)
        if line.is_added or line.is_context:
            tokens = next(new)
        lines.append(
            {"sign": line.line_type, "old": line.source_line_no, "new": line.target_line_no, "tokens": tokens}
        )
    _emphasize_edits(lines)
    header = f"@@ -{hunk.source_start},{hunk.source_length} +{hunk.target_start},{hunk.target_length} @@"
    return {"header": header, "lines": lines}


def _emphasize_edits(lines: list[Line]) -> None:
    runs = [list(run) for _, run in itertools.groupby(lines, key=lambda line: line["sign"])]
    for removed, added in itertools.pairwise(runs):
        if (removed[0]["sign"], added[0]["sign"]) == ("-", "+") and len(removed) == len(added):
            for old, new in zip(removed, added, strict=True):
                old["tokens"], new["tokens"] = emphasize(old["tokens"], new["tokens"])
