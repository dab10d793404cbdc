import os
import stat

import pytest

from cowfs.text.patch import Side, file_patch
from cowfs.web.diffs import with_hunks

AWKWARD_NAMES = [
    "plain.py",
    "a b/c b/d",
    'quote"and\\slash',
    "line\nbreak",
    "tab\tstop",
    " padded ",
    "naïve.txt",
    os.fsdecode(b"latin\xe9.txt"),
    "<script>alert(1)</script>",
    "diff --git a/x b/x",
]


def side(path, contents, mode=stat.S_IFREG | 0o644):
    return Side(os.fsencode(path), mode, len(contents), lambda: contents)


def shaped(*pairs):
    patch = b"".join(file_patch(old, new, binary=False, max_bytes=5000).text for old, new in pairs)
    files = [{"path": os.fsdecode((new or old).path)} for old, new in pairs]
    return with_hunks({"patch": os.fsdecode(patch), "files": files})["files"]


def lines(file):
    found = [line for hunk in file["hunks"] for line in hunk["lines"]]
    return [line["sign"] + "".join(token.text for token in line["tokens"]) for line in found]


@pytest.mark.parametrize("old_name", ["{}", "was {}", "elsewhere"])
def test_each_file_gets_its_own_lines_whatever_its_name(old_name):
    pairs = [
        (side(old_name.format(name), b"old %d\n" % index), side(name, b"new %d\n" % index))
        for index, name in enumerate(AWKWARD_NAMES)
    ]
    assert [lines(file) for file in shaped(*pairs)] == [[f"-old {n}", f"+new {n}"] for n in range(len(pairs))]


@pytest.mark.parametrize("name", ["a.py", "a.md", "a.html", "a.json", "a.sh", "a.unknown"])
def test_highlighting_keeps_every_character(name):
    contents = (
        b"\xef\xbb\xbf\n\ndiff --git a/x b/x\n++ b/x\n@@ -1 +1 @@\r\n\ta\rb\x0c\xff\n'''open\n```py\nx\n```\n"
    )
    (file,) = shaped((None, side(name, contents)))
    assert lines(file) == [f"+{line}" for line in os.fsdecode(contents).split("\n")[:-1]]


def test_keywords_are_coloured_and_the_edit_within_a_line_is_marked():
    (file,) = shaped(
        (side("a.py", b"x = 0\nreturn old_name(x)\n"), side("a.py", b"x = 0\nreturn new_name(x)\n"))
    )
    same, removed, added = file["hunks"][0]["lines"]
    assert [(line["old"], line["new"]) for line in (same, removed, added)] == [(1, 1), (2, None), (None, 2)]
    assert added["tokens"][0] == ("return", "keyword", False)
    assert [token.text for line in (removed, added) for token in line["tokens"] if token.changed] == [
        "old",
        "new",
    ]


def test_files_without_plain_hunks_do_not_disturb_their_neighbours():
    link, huge, binary, script, last = shaped(
        (side("link", b"text\n"), side("link", b"target", stat.S_IFLNK | 0o777)),
        (None, side("huge", b"x\n" * 5000)),
        (side("binary", b"\0a"), side("binary", b"\0b")),
        (side("script", b"x\n"), side("script", b"x\n", stat.S_IFREG | 0o755)),
        (side("last", b"gone\n"), None),
    )
    assert lines(link) == ["-text", "+target", "\\No newline at end of file"]
    assert (lines(huge), lines(binary), lines(script), lines(last)) == ([], [], [], ["-gone"])
    assert script["modes"] == ("644", "755")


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
