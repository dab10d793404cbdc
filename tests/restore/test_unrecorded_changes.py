"""Changes that never pass through the mount are named, and the restore exits with 4."""

import os
import time

import pytest
from support.scenes import done, paths


def next_tick():
    """Files are stamped by a coarse clock, which can be several milliseconds behind."""
    now = time.time_ns()
    while time.clock_gettime_ns(5) <= now:
        time.sleep(0.001)


def marked(ws):
    ws.sh("mkdir d e; echo old | tee f g d/h e/i")
    ws.mount().tree()
    ws.client.checkpoint("good")
    next_tick()
    return ws


@pytest.mark.parametrize(
    ("underneath", "left"),
    [
        ("echo x >g; echo x >d/new", ["d/new", "g"]),
        ("rm g; rm -r d", ["d", "g"]),
        ("echo x >temporary; mv temporary g; chmod 600 d/h", ["d/h", "g"]),
        ("mkdir made; mv e moved", ["e", "made", "moved"]),
        ("echo x >.swap; rm .swap; mkdir __pycache__", []),
    ],
)
def test_a_restore_names_what_changed_underneath(ws, underneath, left):
    marked(ws).turn("echo new >f")
    ws.sh(underneath, cwd=ws.under)
    report = ws.client.restore("good")
    assert (report["outcome"], paths(report["left"])) == ("partial" if left else "done", left)
    assert (ws / "f").read_text() == "old\n"


def test_it_is_named_though_a_turn_changed_the_file_afterwards_and_after_an_unmount(both):
    marked(both).sh("echo editor >g; chmod 600 d/h; rm e/i", cwd=both.under)
    both.client.restore("good", dry_run=True)
    both.turn("echo agent | tee g d/h e/i")
    both.unmount()
    assert paths(both.json("restore", "good", status=4)["left"]) == ["d/h", "e/i", "g"]


def test_only_what_is_since_the_point_and_among_the_paths_counts(ws):
    marked(ws).sh("echo editor >g", cwd=ws.under)
    ws.client.checkpoint("later")
    ws.turn("echo new | tee f g")
    done(ws.client.restore("good", ["f"]))
    done(ws.client.restore("later"))
    assert (ws / "g").read_text() == "editor\n"


def test_an_edit_underneath_is_named_after_an_undo_of_the_same_file(ws):
    marked(ws).turn("echo new >f")
    done(ws.client.undo())
    next_tick()
    ws.sh("echo editor >f", cwd=ws.under)
    assert paths(ws.client.restore("good")["left"]) == ["f"]


def linked(ws):
    ws.sh(
        """mkdir $OUT/data; echo key | tee $OUT/{env,data/row} f
        ln -s $OUT/env .env; ln -s ../out/data data; ln -s /dev/null null; ln -s $PWD/f inside"""
    )
    next_tick()
    return ws.mount()


def test_a_write_through_a_symlink_that_leads_out_is_a_gap_in_that_turn_alone(both):
    linked(both).sh("cat .env data/row")
    for script, path in (
        ("echo x >.env", ".env"),
        ("echo x >data/row", "data/row"),
        ("echo y >.env", ".env"),
    ):
        turn = both.turn(f"{script}; echo x >f")
        assert [gap["paths"] for gap in both.client.show(turn)["gaps"]] == [[path]]
        assert path in both.cowfs("undo", turn, status=4).stdout
        assert (both / "f").read_text() == "key\n"
    both.turn("cat .env data/row; echo x | tee null inside")
    done(both.client.undo())


def test_a_target_that_the_turn_never_reached_is_no_gap(ws):
    linked(ws).sh("cat .env")
    ws.turn("echo x >f; echo elsewhere >$OUT/env")
    done(ws.client.undo())


def test_a_symlink_is_still_watched_after_a_restart(ws):
    linked(ws).sh("cat .env")
    ws.cowfs("restart")
    assert ws.client.show(ws.turn("echo x >.env"))["coverage"] == "none"


def test_a_target_in_a_further_root_comes_back(ws):
    linked(ws).cowfs("run", "--also", ws.out, "--", "sh", "-c", "echo x >.env")
    done(ws.client.undo())
    assert (ws.out / "env").read_text() == "key\n"
    assert os.path.islink(ws / ".env")


def test_cowfss_own_changes_are_never_taken_for_changes_underneath(ws):
    marked(ws)
    for _ in range(3):
        ws.turn(
            """ln g twin; exec 3>>g; echo x >&3; rm g; sleep 0.1; echo y >&3
            rm -r d; chmod 700 e; touch e/new; mkdir -p made/deep; seq -f made/deep/%g 100 | xargs touch"""
        )
        done(ws.client.restore("good"))
        done(ws.client.redo())
        done(ws.client.restore("good"))
