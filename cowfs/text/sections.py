"""Reads a patch of ours back into hunks, for callers that hold a result without `hunks`."""

import codecs
import os
import re
from typing import Any

_SECTION_START = re.compile(r"^(?=diff --git )", re.MULTILINE)
_HUNK_START = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@.*\n", re.MULTILINE)
_MODES = re.compile(r"^old mode \d*(\d{3})\nnew mode \d*(\d{3})$", re.MULTILINE)
_NEW_NAME = re.compile(
    r"^(?:rename to (?P<renamed>.*)"
    r"|diff --git (?P<quote>\"?)a/(?P<name>.*)(?P=quote) (?P=quote)b/(?P=name)(?P=quote))$",
    re.MULTILINE,
)
_NUMBERS = ("old_start", "old_lines", "new_start", "new_lines")


def by_path(patch: str) -> dict[str, dict[str, Any]]:
    """Each file's `hunks`, and the `modes` of its header. A change of type makes two sections."""
    files: dict[str, dict[str, Any]] = {}
    for section in _SECTION_START.split(patch)[1:]:
        header, *parts = _HUNK_START.split(section)
        file = files.setdefault(_path_of(header), {"hunks": [], "modes": None})
        if modes := _MODES.search(header):
            file["modes"] = modes.groups()
        for start in range(0, len(parts), len(_NUMBERS) + 1):
            *numbers, body = parts[start : start + len(_NUMBERS) + 1]
            place = {name: int(number or 1) for name, number in zip(_NUMBERS, numbers, strict=True)}
            lines = [line for line in body.split("\n") if line.startswith((" ", "-", "+", "\\"))]
            file["hunks"].append({**place, "lines": lines})
    return files


def _path_of(header: str) -> str:
    *_, match = _NEW_NAME.finditer(header)
    name: str = match["renamed"] or f"{match['quote']}{match['name']}{match['quote']}"
    if name.startswith('"'):
        return os.fsdecode(codecs.escape_decode(os.fsencode(name[1:-1]))[0])
    return name
