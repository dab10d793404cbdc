"""The filters of `log`, the undo of a path's newest change, and renames that were also edited."""

import pytest

from cowfs.errors import CowfsError


def test_the_filters_of_log_combine(ws):
    ws.sh("mkdir docs; echo n > docs/Notes.txt; echo 0 > f; echo 0 > '[id].js'; echo 0 > i.js")
    ws.mount().turn("rm docs/Notes.txt; echo 1 > i.js", "Tidy the docs")
    ws.turn("echo 1 > f; echo 1 > '[id].js'", "fix f")

    def found(*paths, **filters):
        return [turn["id"] for turn in ws.client.log(paths, **filters)["turns"]]

    assert found(deleted=True) == found("*.txt") == found(grep="tidy") == found(name="notes") == [1]
    assert found("[id].js") == found(since=ws.client.show(2)["started"]) == [2]
    assert found(since="1h") == found("**/*.js") == [2, 1]
    assert found("*.js", deleted=True) == found(grep="fix", name="notes") == []
    assert ws.client.log(["d*"])["turns"][0]["paths"] == ["docs/Notes.txt"]


def test_each_path_loses_only_its_newest_change(ws):
    ws.sh("echo 0 > a; echo 0 > b; echo 0 > c")
    ws.mount().turn("echo 1 > a; rm b; echo 1 > c")
    ws.turn("echo 2 > a")
    ws.sh("rm c")
    assert ws.client.undo(paths=["a", "b", "c"], newest=True)["outcome"] == "done"
    assert [(ws / name).read_text() for name in "abc"] == ["1\n", "0\n", "1\n"]
    ws.client.undo(paths=["a"], newest=True)
    assert (ws / "a").read_text() == "0\n"
    with pytest.raises(CowfsError, match="no recorded turn changed typo"):
        ws.client.undo(paths=["typo"], newest=True)


def test_a_bare_undo_takes_caches_only_when_nothing_else_is_left(ws):
    ws.sh("echo 0 > f")
    ws.mount().turn("echo 1 > f")
    ws.turn("mkdir __pycache__; echo x > __pycache__/f.pyc")
    assert [each["ref"] for each in ws.client.undo()["passed_over"]] == ["2"]
    assert (ws / "f").read_text() == "0\n"
    assert [each["ref"] for each in ws.client.undo()["targets"]] == ["2"]


@pytest.mark.parametrize("script", ["mv a b; sed -i 2s/.*/x/ b", "sed -i 2s/.*/x/ a; mv a b"])
def test_a_rename_with_an_atomic_save_is_one_change(ws, script):
    ws.sh("seq 20 > a")
    before = ws.tree()
    ws.mount().turn(script)
    [change], [file] = ws.client.show()["changes"], ws.client.diff()["files"]
    assert (change["kind"], change["from"], change["path"]) == ("renamed", "a", "b")
    assert (file["kind"], file["added"], file["removed"]) == ("renamed", 1, 1)
    ws.client.undo(1, ["b"])
    assert ws.tree() == before


@pytest.mark.parametrize("edit", ["sed -i '$a{}' f", "echo {} >>f"])
def test_undoing_a_path_again_and_again_walks_back_through_its_turns(ws, edit):
    ws.sh("echo start >f")
    ws.mount()
    for name in "abc":
        ws.turn(f"{edit.format(name)}; touch {name}")
    for left in ("start a b", "start a", "start"):
        ws.cowfs("undo", "f")
        assert ws.sh("cat f").split() == left.split()


def test_a_marker_from_an_earlier_turn_does_not_hide_a_deleted_original(ws):
    ws.sh("mkdir -p data/inner; echo mine >data/inner/notes")
    ws.mount().turn("echo Signature: 8a477f597d28d172789f06886806bc55 >data/CACHEDIR.TAG; touch f")
    ws.turn("rm data/inner/notes")
    assert "not in git: data/inner/notes" in ws.cowfs("show").stdout
    ws.cowfs("undo")
    assert ws.sh("cat data/inner/notes; ls") == "mine\ndata\nf"
