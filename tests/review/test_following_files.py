"""`versions` follows a file from a past name, and `show` lists the files that matter."""

import pytest


@pytest.mark.parametrize(
    ("later", "paths"),
    [
        ("mv d/a d/b; echo other > d/c; mv d e", ["e/b", "d/a", "d/a"]),
        ("mv d/a d/b; mv d/other d/a", ["d/b", "d/a", "d/a"]),
        ("sed -i.bak s/two/three/ d/a", ["d/a", "d/a", "d/a"]),
        ("sed -i s/two/three/ d/a; mv d/a b; rm b", ["b", "d/a", "d/a"]),
    ],
)
def test_versions_at_a_ref_are_those_of_the_file_that_had_the_name_then(ws, later, paths):
    ws.sh("mkdir d; echo one > d/a; echo unrelated > d/other")
    ws.mount().turn("echo two >> d/a")
    ws.turn(later)
    versions = ws.client.call("versions", {"path": "d/a", "ref": 1})["versions"]
    assert [version["path"] for version in versions] == paths
    oldest = versions[-1]
    assert ws.client.cat(oldest["ref"], oldest["path"], after=oldest["after"]) == b"one\n"


def test_show_keeps_the_files_that_hold_a_text_and_moves_into_collapsed_trees(ws):
    ws.sh("mkdir node_modules; echo kept > a")
    ws.mount().turn("mv a node_modules/a; echo needle > b; echo hay > c")
    found = ws.client.call("show", {"search": "needle"})
    assert ([change["path"] for change in found["changes"]], found["unsearched"]) == (["b"], [])
    listed = ws.client.show(fold=True)["changes"]
    assert [change["path"] for change in listed] == ["b", "c", "node_modules/a"]
