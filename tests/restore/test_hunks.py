"""Taking back single hunks of a file."""

import pytest

from cowfs.errors import CowfsError


@pytest.fixture
def edited(ws):
    ws.sh("seq 60 > f")
    ws.mount().turn("sed -i -e '2s/.*/one\\nmore/' -e 30s/.*/two/ -e 59s/.*/three/ f")
    return ws


def words(ws):
    return [line for line in (ws / "f").read_text().split() if not line.isdigit()]


def test_hunks_keep_their_numbers_and_the_rest_can_still_be_undone(edited):
    assert edited.client.undo(1, ["f"], hunk=[1])["outcome"] == "done"
    assert edited.client.undo(1, ["f"], hunk=[1])["outcome"] == "nothing"
    edited.client.undo(1, ["f"], hunk=[3])
    assert words(edited) == ["two"]
    assert edited.client.show(1)["partly_undone"]
    assert edited.client.undo()["outcome"] == "done"
    assert (edited / "f").read_text().split() == [str(number) for number in range(1, 61)]
    edited.client.redo(all=True)
    assert words(edited) == ["one", "more", "two", "three"]


def test_only_a_later_edit_of_the_same_lines_is_a_conflict(edited):
    edited.sh("sed -i s/three/mine/ f")
    assert edited.client.undo(1, ["f"], hunk=[3])["outcome"] == "conflict"
    edited.client.undo(1, ["f"], hunk=[2])
    assert words(edited) == ["one", "more", "mine"]
    assert edited.client.undo(1)["outcome"] == "conflict"


@pytest.mark.parametrize(("paths", "message"), [(["f"], "has no hunk 4: 1 made 3"), ([], "exactly one file")])
def test_a_hunk_that_does_not_exist_changes_nothing(edited, paths, message):
    with pytest.raises(CowfsError, match=message):
        edited.client.undo(1, paths, hunk=[1, 4])
    assert len(words(edited)) == 4


def test_what_an_undo_of_one_hunk_left_is_no_edit_by_hand_in_the_quarantine(ws):
    ws.sh("seq 30 >f")
    turn = ws.mount().turn("sed -i 's/^2$/two/; s/^28$/late/' f")
    for number in (1, 2):
        ws.cowfs("undo", turn, "f", "--hunk", number)
    assert [each["put_back"] for each in ws.client.quarantine()["entries"]] == [True, False]


def test_force_overwrites_only_the_lines_of_the_hunk(edited):
    edited.client.undo(1, ["f"], hunk=[1])
    edited.turn("sed -i -e s/two/changed/ -e 15s/.*/later/ f")
    assert edited.client.undo(1, ["f"], hunk=[2])["outcome"] == "conflict"
    edited.client.undo(1, ["f"], hunk=[2], force=True)
    assert words(edited) == ["later", "three"]


def test_the_rest_can_be_undone_after_a_hunk_was_redone(edited):
    edited.client.undo(1, ["f"], hunk=[1])
    edited.client.redo()
    edited.client.undo(1, ["f"], hunk=[2])
    assert edited.client.undo()["outcome"] == "done"
    assert words(edited) == []
