"""Turns the service's hunks and blame into numbered, highlighted lines."""

import itertools
from collections.abc import Mapping
from typing import Any, TypedDict

from cowfs.web.highlight import Token, clip, emphasize, highlight


class DrawnLine(TypedDict):
    """One line of a diff, with its number in the old file and in the new one."""

    sign: str  # " ", "-", "+", or "\\" for a missing final newline
    old: int | None
    new: int | None
    tokens: list[Token]


class DrawnHunk(TypedDict):
    """A hunk of a diff, ready for the page to draw."""

    header: str
    undone: bool
    lines: list[DrawnLine]


def with_hunks(result: Mapping[str, Any]) -> dict[str, Any]:
    """A `Diff` or `Report` with its hunks ready to draw. The page always asks the service for `hunks`."""
    files = [
        {**file, "hunks": [_hunk(file["path"], hunk) for hunk in file.get("hunks", [])]}
        for file in result.get("files", [])
    ]
    return {**{name: value for name, value in result.items() if name != "patch"}, "files": files}


def with_tokens(blame: Mapping[str, Any]) -> dict[str, Any]:
    coloured = highlight(blame["path"], [line["text"].removesuffix("\n") for line in blame["lines"]])
    lines = [
        {**line, "text": None, "tokens": clip(tokens)}
        for line, tokens in zip(blame["lines"], coloured, strict=True)
    ]
    return {**blame, "lines": lines}


def _hunk(path: str, hunk: Mapping[str, Any]) -> DrawnHunk:
    def side(signs: str, start: int) -> "enumerate[list[Token]]":
        return enumerate(highlight(path, [line[1:] for line in hunk["lines"] if line[0] in signs]), start)

    old, new = side(" -", hunk["old_start"]), side(" +", hunk["new_start"])
    lines: list[DrawnLine] = []
    for text in hunk["lines"]:
        line: DrawnLine = {
            "sign": text[0],
            "old": None,
            "new": None,
            "tokens": [Token("No newline at end of file")],
        }
        if text[0] in " -":
            line["old"], line["tokens"] = next(old)
        if text[0] in " +":
            line["new"], line["tokens"] = next(new)
        lines.append(line)
    _emphasize_edits(lines)
    for line in lines:
        line["tokens"] = clip(line["tokens"])
    header = f"@@ -{hunk['old_start']},{hunk['old_lines']} +{hunk['new_start']},{hunk['new_lines']} @@"
    return {"header": header, "undone": hunk.get("undone", False), "lines": lines}


def _emphasize_edits(lines: list[DrawnLine]) -> None:
    contents = (line for line in lines if line["sign"] != "\\")
    runs = [list(run) for _, run in itertools.groupby(contents, key=lambda line: line["sign"])]
    for removed, added in itertools.pairwise(runs):
        if (removed[0]["sign"], added[0]["sign"]) == ("-", "+") and len(removed) == len(added):
            for old, new in zip(removed, added, strict=True):
                old["tokens"], new["tokens"] = emphasize(old["tokens"], new["tokens"])
