"""A restore says what it did not do, and the history remembers it."""

import os
import subprocess
import sys

import pytest
from support.rigs import Namespace, needs_root
from support.scenes import done, entry, kinds, paths, texts
from workspaces import COWFS


def state(ws, turn):
    shown = ws.client.show(turn)
    return "undone" if shown["undone"] else "partly" if shown["partly_undone"] else "stands"


@pytest.fixture
def skipped(ws):
    """Turn 2 changed `f` and `g`, a person then changed `f`, and an undo has left it."""
    ws.sh("echo 0 | tee e f g")
    ws.mount().turn("echo 1 >e")
    ws.turn("echo 1 | tee f g")
    ws.sh("echo mine >f")
    assert ws.client.undo(skip_conflicts=True)["outcome"] == "partial"
    return ws


def test_a_turn_that_came_back_in_part_is_not_marked_undone(skipped):
    assert state(skipped, 2) == "partly"
    assert [each["path"] for each in skipped.client.show(2)["changes"] if each.get("undone")] == ["g"]
    assert skipped.client.log()["restores"][0]["outcome"] == "partial"
    assert "[partly undone]" in skipped.cowfs("log").stdout
    assert paths(skipped.client.call("undo", {"refs": [2]})["conflicts"]) == ["f"]
    done(skipped.client.redo())
    assert state(skipped, 2) == "stands"


def test_a_second_attempt_takes_only_what_is_left(skipped):
    skipped.sh("echo later >g")
    assert kinds(done(skipped.client.undo(force=True))) == {"f": "modified"}
    assert (texts(skipped), state(skipped, 2)) == ({"e": "1", "f": "0", "g": "later"}, "undone")


def test_a_change_that_was_brought_back_is_taken_back_again(skipped):
    report = skipped.client.call("quarantine.restore", {"id": entry(skipped, "g")})
    assert done(report)["label"] == "bring back g"
    done(skipped.client.undo(2, force=True))
    assert texts(skipped) == {"e": "1", "f": "0", "g": "0"}


def test_an_undo_with_no_argument_goes_further_back_and_says_what_it_passed(skipped):
    report = done(skipped.client.undo())
    assert [each["ref"] for each in report["targets"] + report["passed_over"]] == ["1", "3", "2"]
    assert paths(skipped.client.undo()["conflicts"]) == ["f"]
    skipped.sh("echo 1 >f")
    done(skipped.client.undo())
    assert texts(skipped) == {"e": "0", "f": "0", "g": "0"}


def test_of_several_turns_only_the_finished_are_marked_undone(ws):
    ws.sh("echo 0 | tee f g")
    ws.mount()
    for script in ("sed -i s/0/1/ f; echo t >t", "sed -i s/1/2/ f; rm t", "sed -i s/2/3/ f", "echo 1 >g"):
        ws.turn(script)
    ws.sh("echo mine >f")
    ws.client.undo(count=4, skip_conflicts=True)
    assert [state(ws, turn) for turn in (1, 2, 3, 4)] == ["partly", "partly", "partly", "undone"]
    done(ws.client.undo(2, force=True))
    assert texts(ws) == {"f": "1", "g": "0"}


def test_undoing_some_paths_names_and_marks_them(ws):
    ws.mount().turn("echo 1 | tee a b")
    assert done(ws.client.undo(1, ["a"]))["label"] == "undo a of 1"
    assert state(ws, 1) == "partly"
    done(ws.client.undo(1, ["b"]))
    assert state(ws, 1) == "undone"


@needs_root
def test_a_failure_is_no_gap_is_tried_again_and_is_then_passed_over(ws):
    ws.mount().turn("echo 1 >older")
    ws.turn("echo 1 >f")
    ws.sh("chattr +i $UNDER/f")
    try:
        for _ in range(2):
            report = ws.client.undo()
            assert (report["outcome"], report["coverage"], paths(report["failures"])) == (
                "partial",
                "full",
                ["f"],
            )
        assert state(ws, 2) == "stands"
        assert kinds(done(ws.client.undo())) == {"older": "deleted"}
    finally:
        ws.sh("chattr -i $UNDER/f")
    assert kinds(done(ws.client.undo(2))) == {"f": "deleted"}


def test_a_redo_that_restored_nothing_is_not_done(ws):
    ws.mount().turn("echo 1 >f")
    done(ws.client.undo())
    ws.client.purge(all=True)
    for _ in range(2):
        assert ws.cowfs("redo", status=4).stdout.startswith("Cannot take back restore r1")
    log = ws.client.log()
    assert [(each["outcome"], each["undone"]) for each in log["restores"]] == [
        ("partial", False),
        ("done", False),
    ]
    assert state(ws, 1) == "undone"


DIE_HALF_WAY = """
import os, sys
from cowfs import Client
Client(sys.argv[1]).call("undo", on_progress=lambda done, total: done == 2 and os._exit(9))
"""


def test_an_interrupted_restore_stays_in_the_log_and_the_next_command_says_so(ws):
    ws.sh("echo 0 | tee a b c d; cowfs run -- rm a b c d")
    assert subprocess.run([sys.executable, "-c", DIE_HALF_WAY, ws.path]).returncode == 9
    assert len(os.listdir(ws.path)) == 2
    first = ws.cowfs("log")
    assert "r1 (undo 1) was interrupted and was taken back" in first.stderr
    assert "[interrupted, and taken back]" in first.stdout
    assert (os.listdir(ws.path), ws.cowfs("log").stderr) == ([], "")
    assert [(each["action"], each["outcome"]) for each in ws.client.log()["restores"]] == [
        ("undo", "interrupted")
    ]
    assert ws.client.redo()["outcome"] == "nothing"
    assert "not mounted" in ws.cowfs("undo").stdout
    assert len(os.listdir(ws.path)) == 4


def test_what_could_not_be_taken_back_of_an_interrupted_restore_is_named(ws):
    ws.sh("echo 0 | tee a b c d; cowfs run -- rm a b c d")
    assert subprocess.run([sys.executable, "-c", DIE_HALF_WAY, ws.path]).returncode == 9
    ws.sh("sleep 0.02; echo mine >a")
    assert [each["stranded"] for each in ws.client.log()["interrupted"]] == [["a"]]
    assert texts(ws) == {"a": "mine"}


@pytest.fixture
def across(ws):
    """An unmounted workspace whose history has the checkpoint `good` and turn 2."""
    ws.sh("mkdir d e; echo 0 | tee f g d/h e/i; cowfs run -- true; cowfs checkpoint good")
    ws.sh("cowfs run -- sh -c 'echo 1 >f; echo n >n'")
    return ws


@pytest.mark.parametrize(
    ("unrecorded", "recorded", "left"),
    [
        ("echo x >g; chmod +x d/h", "true", ["d/h", "g"]),
        ("echo x >g", "rm g", ["g"]),
        ("rm d/h", "touch d/new", ["d"]),
        ("touch e/new", "rm -r e", ["e", "e/new"]),
    ],
)
def test_a_restore_names_what_changed_while_unmounted(across, unrecorded, recorded, left):
    across.sh(unrecorded)
    across.mount().turn(recorded)
    report = across.json("restore", "good", status=4)
    assert (paths(report["left"]), report["coverage"]) == (left, "full")
    assert ((across / "f").read_text(), state(across, 2)) == ("0\n", "undone")


def test_a_restore_across_idle_spans_and_offline_restores_is_exact(across):
    across.sh("cat g; cowfs undo; cowfs redo; ln g $OUT/link")
    assert done(across.client.restore("good"))["left"] == []


def test_log_lists_the_time_after_an_unmount_but_not_that_between_runs(across):
    assert across.client.log()["unmounted"] == []
    across.sh("cd /; for each in 1 2; do cowfs mount $OLDPWD; cowfs unmount $OLDPWD; done")
    spans = across.client.log()["unmounted"]
    assert [(span["after_turn"], span["to"] is None) for span in spans] == [(2, True), (2, False)]
    assert "not mounted until" in across.cowfs("log").stdout


def test_only_the_paths_asked_for_and_the_time_since_count(across):
    across.sh("echo x >g; rm d/h; cowfs checkpoint later")
    assert across.client.restore("later")["left"] == []
    assert done(across.client.restore("good", ["f"]))["left"] == []
    assert paths(across.client.restore("good", ["g", "d/h", "e"])["left"]) == ["d/h", "g"]


@pytest.mark.parametrize(
    "turns", [["echo x >f; rm f"], ["echo x >f; sed -i s/x/y/ f"], ["echo x >>f", "rm f"]]
)
def test_an_edit_that_a_hard_link_carried_outside_is_named(ws, turns):
    ws.sh("echo cached >$OUT/cached; ln $OUT/cached f")
    ws.mount()
    reports = [ws.client.undo() for _ in [ws.turn(script) for script in turns]]
    assert (reports[-1]["outcome"], paths(reports[-1]["left"])) == ("partial", ["f"])
    assert texts(ws) == {"f": "cached"}
    assert paths(ws.client.undo(1)["left"]) == ["f"]


def test_an_outside_link_is_not_named_where_it_has_no_edit_left(ws):
    ws.sh("echo cached | tee $OUT/one $OUT/two; ln $OUT/one $OUT/two .")
    ws.mount().turn("echo x >one; rm two")
    assert done(ws.client.undo())["left"] == []
    assert (ws.out / "one").read_text() == "cached\n"


@needs_root
def test_writes_under_another_mount_are_a_gap(ws):
    ws.sh("mkdir before after")
    with Namespace(ws, f"mount -t tmpfs none {ws.path}/before") as inside:
        inside.mount()
        inside.sh(f"mount -t tmpfs none after; {COWFS} run -- touch f before/f")
        assert inside.json("undo")["outcome"] == "done"
        assert inside.sh("ls before") == ""
        inside.sh(f"{COWFS} run -- touch f after/f")
        assert "after" in inside.json("status")["warnings"][0]
        report = inside.json("undo")
        assert (report["outcome"], report["gaps"][0]["paths"]) == ("partial", ["after", "after/f"])


@pytest.mark.parametrize(
    "script",
    [
        "sed -i.bak s/old/new/ src/in",
        "mv src/in aside; echo new >made; mv made src/in",
        "rm src/in; mv other src/in; touch src/in",
        "mv src src.old; cp -a src.old src; echo new >src/in",
    ],
)
def test_a_file_that_comes_back_over_other_contents_is_newer_than_what_was_built(ws, script):
    ws.sh("mkdir src; echo old | tee src/in src/same; echo new >other; touch -d yesterday src/*")
    untouched = (ws / "src/same").stat().st_mtime_ns
    ws.mount().turn(script)
    ws.sh("cp src/in $OUT/built")
    done(ws.client.undo())
    assert (ws / "src/in").read_text() == "old\n"
    assert (ws / "src/in").stat().st_mtime_ns > (ws.out / "built").stat().st_mtime_ns
    assert (ws / "src/same").stat().st_mtime_ns == untouched
