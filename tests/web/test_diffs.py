import os

import pytest

from cowfs.text.hunks import each_hunk, first_line
from cowfs.web.diffs import with_hunks


def shaped(path, old, new):
    """The page's form of one changed file, given the hunks that the daemon would send for it."""
    hunks = [
        {
            "old_start": first_line(hunk.old),
            "old_lines": len(hunk.old),
            "new_start": first_line(hunk.new),
            "new_lines": len(hunk.new),
            "lines": os.fsdecode(hunk.text).split("\n")[:-1],
        }
        for hunk in each_hunk(old, new)
    ]
    return with_hunks({"files": [{"path": path, "hunks": hunks}]})["files"][0]


def lines(file):
    found = [line for hunk in file["hunks"] for line in hunk["lines"]]
    return [line["sign"] + "".join(token.text for token in line["tokens"]) for line in found]


@pytest.mark.parametrize("name", ["a.py", "a.md", "a.html", "a.json", "a.sh", "a.unknown"])
def test_highlighting_keeps_every_character(name):
    contents = (
        b"\xef\xbb\xbf\n\ndiff --git a/x b/x\n++ b/x\n@@ -1 +1 @@\r\n\ta\rb\x0c\xff\n'''open\n```py\nx\n```\n"
    )
    file = shaped(name, b"", contents)
    assert lines(file) == [f"+{line}" for line in os.fsdecode(contents).split("\n")[:-1]]


def test_keywords_are_coloured_and_the_edit_within_a_line_is_marked():
    file = shaped("a.py", b"x = 0\nreturn old_name(x)\n", b"x = 0\nreturn new_name(x)\n")
    same, removed, added = file["hunks"][0]["lines"]
    assert [(line["old"], line["new"]) for line in (same, removed, added)] == [(1, 1), (2, None), (None, 2)]
    assert added["tokens"][0] == ("return", "keyword", False)
    assert [token.text for line in (removed, added) for token in line["tokens"] if token.changed] == [
        "old",
        "new",
    ]


def test_a_very_long_line_is_clipped_around_its_change():
    start, end = "a" * 50_000, "z" * 50_000
    hunk = {"old_start": 7, "old_lines": 1, "new_start": 7, "new_lines": 1}
    hunk["lines"] = [f"-{start}old{end}", "\\", f"+{start}new{end}", "\\"]
    (file,) = with_hunks({"files": [{"path": "min.js", "hunks": [hunk]}]})["files"]
    added = file["hunks"][0]["lines"][2]
    gap = "49,800 characters"
    assert [token.text for token in added["tokens"]] == [
        *(start[:100], gap, start[:100]),
        "new",
        *(end[:100], gap, end[:100]),
    ]
    assert (added["new"], added["tokens"][3].changed) == (7, True)
