"""Restores that once exited with 0 and left the tree wrong."""

import os

import pytest
from behaviour.scenes import done


def test_a_file_is_found_by_its_new_name_in_a_large_turn(ws):
    ws.sh("echo old | tee a b")
    ws.mount().turn("echo agent | tee a b; mkdir many; cd many; seq 1100 | xargs touch")
    ws.sh("mv b renamed")
    done(ws.client.undo(1, ["a", "renamed"]))
    assert ws.sh("cat a renamed").split() == ["old", "old"]


@pytest.mark.parametrize("order", [(2, 3), (3, 2)])
def test_the_names_of_one_file_come_back_linked_in_either_order(ws, order):
    ws.sh("echo old >a; ln a b")
    ws.mount()
    for script in ("echo new >a", "rm a", "rm b"):
        ws.turn(script)
    for turn in (*order, 1):
        done(ws.client.undo(turn))
    assert os.path.samefile(ws / "a", ws / "b")
    assert (ws / "b").read_text() == "old\n"
