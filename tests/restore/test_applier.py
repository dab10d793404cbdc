"""Applying a plan, with no mount and no daemon."""

import dataclasses
import errno
import os

import pytest
from restore.unmounted import Unmounted

from cowfs.restore.problems import Code
from cowfs.store.records import BLOCK

FILES = {"a": b"a" * (2 * BLOCK + 1), "b": b"b", "d/c": b"c", "d/e/f": b"f"}
TURNS = {
    "edits": {"a": b"short", "b": b"longer than before"},
    "a deleted tree": {"d/c": None, "d/e/f": None, "d/e": None, "d": None},
    "new directories": {"x/y/z": b"new"},
    "swapped names": {"a": "t", "b": "a", "t": "b"},
    "a move over another file": {"a": "b"},
    "a file in place of a directory": {"d/e/f": None, "d/e": None, "b": "d/e"},
    "a directory in place of a file": {"b": None, "b/inner": b"new"},
}


@pytest.fixture
def place(root):
    opened = Unmounted(root, FILES)
    yield opened
    opened.close()


def contents(place):
    """By path: a file's bytes, or None for a directory."""
    return {
        str(path.relative_to(place.path)): None if path.is_dir() else path.read_bytes()
        for path in place.path.rglob("*")
    }


def fields_of_actions(plan):
    return [
        (
            [getattr(action, name) for name in action.__slots__],
            action.current and action.current.name,
            action.folder and action.folder.node,
        )
        for action in plan.actions
    ]


def failures(applier):
    return [(each.path, each.code) for each in applier.failures]


@pytest.mark.parametrize("name", TURNS)
def test_it_restores_the_files_and_leaves_the_plan_unchanged(place, name):
    before, planned = contents(place), []
    plan, applier = place.apply(place.turn(TURNS[name]), lambda plan: planned.extend(fields_of_actions(plan)))
    assert (contents(place), applier.failures) == (before, [])
    assert planned
    assert fields_of_actions(plan) == planned
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.conflicts = ()


def test_an_edited_file_is_rewritten_in_place(place):
    turn = place.turn({"b": b"edited"})
    with open(place.path / "b", "rb") as file:
        place.apply(turn)
        assert file.read() == b"b"


@pytest.mark.parametrize("keep_times", [False, True])
def test_a_rewritten_file_gets_its_old_mtime_only_on_request(place, keep_times):
    place.apply(place.turn({"b": b"edited"}), keep_times=keep_times)
    assert ((place.path / "b").stat().st_mtime == 1) is keep_times


@pytest.mark.parametrize("path", ["b", "new"])
def test_a_file_that_changed_after_planning_is_neither_overwritten_nor_removed(place, path):
    turn = place.turn({path: b"agent", "d/c": b"agent"})
    _, applier = place.apply(turn, lambda _: (place.path / path).write_bytes(b"written meanwhile"))
    assert failures(applier) == [(path.encode(), Code.SYSTEM_ERROR)]
    assert (contents(place)[path], contents(place)["d/c"]) == (b"written meanwhile", b"c")


def test_a_replacement_that_cannot_be_written_leaves_the_present_file_whole(place, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    turn = place.turn({"b": b"edited"})
    place.turn({"b": None, "a": "b"})
    before = contents(place)
    _, applier = place.apply(turn, lambda _: monkeypatch.setattr(os, "pwrite", full_disk), force=True)
    assert failures(applier) == [(b"b", Code.SYSTEM_ERROR)]
    assert contents(place) == before


def test_a_file_that_was_moved_aside_gets_its_name_back_if_its_action_fails(place):
    turn = place.turn({"a": "t", "b": "a", "t": "b"})
    _, applier = place.apply(turn, lambda _: (place.path / "b").write_bytes(b"written meanwhile"))
    assert applier.failures
    assert contents(place) == {**FILES, "a": b"b", "b": b"written meanwhile", "d": None, "d/e": None}
