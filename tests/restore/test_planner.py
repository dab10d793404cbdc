"""The planner on its own. The files of a unit are fakes, with just enough to be recognised."""

import os
import subprocess

import pytest
from restore.unmounted import Unmounted, effects

from cowfs.restore.problems import Code

SQLITE = b"SQLite format 3\0".ljust(512, b"\0")
# For each kind: its path, a file that the turn changes, another that later work does, and its other markers.
UNITS = {
    "sqlite": ("d/db", "d/db", "d/db-wal", {"d/db": SQLITE}),
    "lmdb": ("d/data.mdb", "d/data.mdb", "d/data.mdb", {"d/lock.mdb": b""}),
    "leveldb": ("d/CURRENT", "d/000003.log", "d/000005.ldb", {"d/CURRENT": b"MANIFEST-000002\n"}),
    "postgresql": ("d", "d/base/1/1259", "d/pg_wal/01", {"d/PG_VERSION": b"15", "d/global/pg_control": b""}),
    "jj": ("d", "d/repo/op_heads/heads/a", "d/repo/store/b", {"d/working_copy/type": b"local"}),
    "mercurial": ("d", "d/store/00changelog.i", "d/dirstate", {"d/requires": b"store"}),
}


@pytest.fixture
def holding(root):
    opened = []

    def open_with(files):
        opened.append(Unmounted(root, files))
        return opened[0]

    yield open_with
    opened[0].close()


def paths(problems):
    return [os.fsdecode(each.path) for each in problems]


def test_each_kind_of_change_is_reversed(holding):
    place = holding({"edited": b"0", "deleted": b"0", "moved": b"0", "same": b"0"})
    turn = place.turn({"edited": b"1", "deleted": None, "moved": "d/there", "made": b"1", "same": b"0"})
    plan = place.plan(turn)
    expected = {
        "edited": "modified",
        "deleted": "added",
        "moved": "renamed",
        "made": "deleted",
        "d": "deleted",
    }
    assert (effects(plan), plan.conflicts, plan.failures) == (expected, (), ())
    assert effects(place.plan(turn, "edited")) == {"edited": "modified"}
    assert (place.path / "edited").read_bytes() == b"1"


def test_a_later_change_is_a_conflict_until_it_is_forced_merged_or_reversed(holding):
    place = holding({"f": b"a\nb\nc\nd\n", "g": b"0"})
    turn = place.turn({"f": b"A\nb\nc\nd\n", "g": b"1"})
    place.turn({"f": b"A\nb\nc\nD\n"})
    plan = place.plan(turn)
    assert (effects(plan), plan.conflicts) == (
        {"g": "modified"},
        ((b"f", Code.CHANGED_SINCE, "changed again in turn 2"),),
    )
    assert plan.ways_out == ("merge", "skip_conflicts", "force")
    assert effects(place.plan(turn, force=True)) == {"f": "modified", "g": "modified"}
    assert place.plan(turn, merge=True).actions[0].target.data == b"a\nb\nc\nD\n"
    place.turn({"f": b"A\nb\nc\nd\n"})
    assert place.plan(turn).conflicts == ()


def test_a_conflict_says_that_an_edit_was_made_outside_any_agents_turn(holding):
    place = holding({"f": b"0"})
    turn = place.turn({"f": b"1"})
    place.turn({"f": b"2"}, kind="unmarked")
    assert [each.message for each in place.plan(turn).conflicts] == [
        "changed again by an unknown program, outside any agent's turn (recorded as turn 2)"
    ]


def test_a_file_is_followed_and_others_files_keep_their_directory(holding):
    place = holding({"f": b"0", "gone": b"0"})
    turn = place.turn({"f": b"1", "d/new": b"1", "gone": None})
    place.turn({"f": "g", "d/mine": b"2", "gone": b"2"})
    plan = place.plan(turn)
    assert effects(plan) == {"g": "modified", "d/new": "deleted"}
    assert (paths(plan.notes), plan.conflicts) == (
        ["d"],
        ((b"gone", Code.NAME_TAKEN, "another file has taken its name since"),),
    )


@pytest.mark.parametrize("kind", UNITS)
def test_no_flag_or_conflict_splits_a_unit(holding, kind):
    path, ours, theirs, markers = UNITS[kind]
    place = holding({ours: SQLITE[::-1], theirs: b"0", **markers, "f": b"0"})
    turn = place.turn({ours: (place.path / ours).read_bytes() * 2, "f": b"1"})
    assert effects(place.plan(turn)) == {ours: "modified", "f": "modified"}
    place.turn({theirs: b"later"})
    for flags in ({}, {"skip_conflicts": True}, {"merge": True}):
        plan = place.plan(turn, **flags)
        assert (effects(plan), paths(plan.conflicts)) == ({"f": "modified"}, [path])
        assert [(unit["kind"], unit["goes_back"]) for unit in plan.units] == [(kind, False)]
        assert plan.ways_out == ("skip_conflicts", "force")
    plan = place.plan(turn, force=True)
    assert effects(plan) == {ours: "modified", theirs: "modified", "f": "modified"}
    assert plan.units[0]["goes_back"]


@pytest.mark.parametrize("kind", sorted(UNITS.keys() - {"lmdb"}))
def test_one_path_of_a_unit_brings_the_others(holding, kind):
    _, one, other, markers = UNITS[kind]
    place = holding({one: b"0", other: b"0", **markers, "f": b"0"})
    turn = place.turn({one: SQLITE * 2, other: None, "f": b"1"})
    assert effects(place.plan(turn, other)) == {one: "modified", other: "added"}


def test_a_unit_is_known_when_the_turn_removed_its_markers(holding):
    place = holding({"db": SQLITE, "db-wal": b"log"})
    turn = place.turn({"db": None, "db-wal": None})
    place.turn({"db": b"another file"})
    plan = place.plan(turn, skip_conflicts=True)
    assert (effects(plan), paths(plan.conflicts)) == ({}, ["db"])


def test_names_alone_make_no_unit(holding):
    place = holding({"notes": b"0" * 512, "notes-wal": b"0", "CURRENT": b"plans", "000003.log": b"0"})
    turn = place.turn({"notes": b"1" * 512, "000003.log": b"1"})
    place.turn({"notes-wal": b"2", "CURRENT": b"2"})
    plan = place.plan(turn)
    assert (effects(plan), plan.units) == ({"notes": "modified", "000003.log": "modified"}, ())


def test_a_reader_is_no_conflict(holding):
    place = holding({"db": SQLITE, "db-shm": b"0"})
    turn = place.turn({"db": SQLITE * 2, "db-shm": b"1"})
    place.turn({"db-shm": b"2", "db-wal": b""})
    plan = place.plan(turn)
    assert (effects(plan)["db"], plan.conflicts) == ("modified", ())


def test_a_database_is_followed_to_its_new_name_and_checked_with_its_log_there(holding):
    place = holding({"db": SQLITE})
    turn = place.turn({"db": SQLITE * 2})
    place.turn({"db": "other"})
    assert effects(place.plan(turn)) == {"other": "modified"}
    place.turn({"other-wal": b"log"})
    assert effects(place.plan(turn)) == {}


def test_a_change_underneath_the_mount_holds_a_unit_back(holding):
    place = holding({"db": SQLITE, "d/CURRENT": b"MANIFEST-1", "d/000003.log": b"0", "d/000004.ldb": b"0"})
    turn = place.turn({"db": SQLITE * 2, "d/000003.log": b"1"})
    for name in ("db-wal", "d/000004.ldb"):
        (place.path / name).write_bytes(b"unrecorded")
    assert paths(place.plan(turn).conflicts) == ["d/CURRENT", "db"]
    plan = place.plan(turn, force=True)
    assert (effects(plan), paths(plan.failures)) == (
        {"db": "modified", "db-wal": "deleted"},
        ["d/000004.ldb"],
    )


@pytest.mark.parametrize("kind", ["sqlite", "leveldb"])
def test_an_open_unit_names_its_process_and_is_never_rewritten_under_it(holding, kind):
    path, ours, _, markers = UNITS[kind]
    place = holding({ours: b"0", **markers})
    turn = place.turn({ours: SQLITE * 2})
    with (
        open(place.path / path) as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as user,
    ):
        plan, forced = place.plan(turn), place.plan(turn, force=True)
    assert plan.units[0]["holders"] == [{"pid": user.pid, "command": "cat"}]
    assert f"cat (pid {user.pid})" in plan.conflicts[0].message
    assert (effects(plan), plan.ways_out) == ({}, ("skip_conflicts",))
    if kind == "sqlite":
        assert [action.recreates for action in forced.actions] == [True]
    else:
        assert (effects(forced), paths(forced.failures)) == ({}, [path])
    assert effects(place.plan(turn)) == {ours: "modified"}


def test_a_running_postgresql_server_is_found_by_its_pid_file(holding):
    _, ours, _, markers = UNITS["postgresql"]
    place = holding({ours: b"0", **markers})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=place.path / "d") as server:
        turn = place.turn({ours: b"1", "d/postmaster.pid": b"%d\n" % server.pid})
        assert place.plan(turn).units[0]["holders"][0]["pid"] == server.pid
    assert place.plan(turn).conflicts == ()


@pytest.mark.parametrize("cache", ["pkg/__pycache__", "target"])
@pytest.mark.parametrize("flags", [{}, {"force": True}])
def test_a_later_change_in_a_cache_is_left_with_one_line(holding, cache, flags):
    files = [f"{cache}/{name}" for name in ("edited", "deep/deleted", "made", "untouched")]
    place = holding({"f": b"0", "target/CACHEDIR.TAG": b"", **dict.fromkeys([*files[:2], files[3]], b"0")})
    turn = place.turn({"f": b"1", **dict(zip(files, (b"1", None, b"1", b"1"), strict=True))})
    place.turn(dict.fromkeys(files[:3], b"2"))
    plan = place.plan(turn, **flags)
    assert effects(plan) == {"f": "modified", files[3]: "modified"}
    assert (plan.conflicts, paths(plan.notes)) == ((), [cache])
    assert paths(place.plan(turn, files[0]).conflicts) == [files[0]]
    assert effects(place.plan(turn, files[0], force=True)) == {files[0]: "modified"}


def test_a_cache_that_was_cleaned_since_is_still_one(holding):
    place = holding({"f": b"0", "target/CACHEDIR.TAG": b"", "target/built": b"0"})
    turn = place.turn({"f": b"1", "target/built": b"1"})
    place.turn({"target/built": None, "target/CACHEDIR.TAG": None, "target": None})
    plan = place.plan(turn)
    assert (effects(plan), plan.conflicts) == ({"f": "modified"}, ())


def test_a_tag_does_not_make_the_whole_workspace_a_cache(holding):
    place = holding({"f": b"0", "CACHEDIR.TAG": b""})
    turn = place.turn({"f": b"1"})
    place.turn({"f": b"2"})
    assert paths(place.plan(turn).conflicts) == ["f"]
