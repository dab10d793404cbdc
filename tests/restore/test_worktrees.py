"""An undo with no argument in a linked worktree inside the workspace keeps to that worktree."""

import pytest
from support.scenes import REPOSITORY, done, texts

from cowfs import Client


@pytest.fixture
def inner(ws):
    ws.sh(f"echo a >f; mkdir sub; echo s >sub/s; echo trees >.gitignore; {REPOSITORY}")
    ws.sh("git worktree add -q trees/x")
    with Client(ws.mount() / "trees/x/sub") as client:
        yield client


def test_each_undo_and_redo_passes_over_the_other_checkout(ws, inner):
    start = ws.sh("git rev-parse x")
    ws.turn("cd trees/x; echo inner >f; git commit -qam inner")
    ws.turn("echo main >f")
    assert [each["ref"] for each in done(inner.undo())["passed_over"]] == ["2"]
    assert (ws.sh("cat f trees/x/f"), ws.sh("git rev-parse x")) == ("main\na", start)
    assert inner.undo()["outcome"] == "nothing"
    done(ws.client.undo())
    done(inner.redo())
    assert ws.sh("cat f trees/x/f") == "a\ninner"


def test_of_a_turn_in_both_checkouts_only_this_ones_part_goes_back(ws, inner):
    start = ws.sh("git rev-parse x")
    ws.turn("echo main >f; cd trees/x; echo inner >f; git commit -qam inner")
    assert [each["ref"] for each in done(inner.undo())["passed_over"]] == ["1"]
    assert (ws.sh("cat f trees/x/f"), ws.sh("git rev-parse x")) == ("main\na", start)
    assert inner.undo()["outcome"] == "nothing"


def test_a_worktree_is_known_after_its_link_was_deleted(ws, inner):
    ws.turn("rm trees/x/.git trees/x/f")
    ws.turn("echo main >f")
    done(inner.undo())
    assert (texts(ws)["f"], texts(ws)["trees/x/f"]) == ("main", "a")
