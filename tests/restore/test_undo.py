"""Which turns, steps and paths an undo, restore or redo takes, and what it keeps."""

import os

from support.scenes import done, kinds, paths, refused, texts


def test_undo_goes_back_and_redo_forward_across_mounts_and_without_one(ws):
    ws.sh("echo 0 >f")
    ws.mount()
    for script in ("echo 1 >f", "echo 2 >f; echo n >n", "echo 3 >f", "cat f", "touch t; rm t"):
        ws.turn(script)
    assert ws.client.show("last")["id"] == 3
    done(ws.client.undo())
    ws.unmount()
    done(ws.client.undo(count=2))
    assert texts(ws) == {"f": "0"}
    assert ws.client.undo()["outcome"] == "nothing"
    done(ws.client.redo())
    assert texts(ws) == {"f": "2", "n": "n"}
    ws.mount()
    done(ws.client.redo())
    assert texts(ws) == {"f": "3", "n": "n"}
    assert ws.client.redo()["outcome"] == "nothing"
    assert ws.turn("echo 4 >f") == 6


def test_everything_works_with_no_mount(ws):
    ws.sh("echo a >f; mkdir d")
    ws.cowfs("run", "--label", "wreck", "--", "sh", "-c", "rm f; echo n >d/n; exit 7", status=7)
    assert not ws.client.status()["mounted"]
    assert [turn["label"] for turn in ws.client.log()["turns"]] == ["wreck"]
    assert kinds(ws.client.show()) == {"d/n": "added", "f": "deleted"}
    assert "+n\n" in ws.client.diff()["patch"]
    assert ws.client.cat("last", "f") == b"a\n"
    ws.client.checkpoint("wrecked")
    ws.sh("cowfs undo", cwd=ws / "d")
    assert texts(ws) == {"f": "a"}
    done(ws.client.restore("wrecked"))
    assert texts(ws) == {"d/n": "n"}
    assert ws.client.check()["ok"]
    with refused("not_mounted"):
        ws.client.begin()


def test_unmarked_turns_are_taken_only_where_none_was_ever_marked(ws):
    ws.mount().sh("echo 1 >mine")
    assert [turn["marked"] for turn in ws.client.log()["turns"]] == [False]
    done(ws.client.undo(force=True))
    ws.turn("echo a >agent")
    ws.sh("echo 2 >mine")
    done(ws.client.undo())
    assert ws.client.undo()["outcome"] == "nothing"
    assert texts(ws) == {"mine": "2"}


def test_a_dry_run_changes_nothing_and_tells_what_will_happen(ws):
    ws.sh("echo a >f; echo b >g")
    ws.mount().turn("echo x >f; rm g; echo n >n")
    before = ws.tree(times=True)
    plan = ws.client.undo(dry_run=True, patch=True)
    assert (plan["outcome"], kinds(plan)) == ("planned", {"f": "modified", "g": "added", "n": "deleted"})
    assert "-x\n+a\n" in plan["patch"]
    assert ws.tree(times=True) == before
    assert (ws.client.quarantine()["total"], ws.client.log()["restores"]) == (0, [])
    assert kinds(done(ws.client.undo(expect=plan["plan"]))) == kinds(plan)
    ws.turn("echo other >o")
    with refused("plan_changed"):
        ws.client.undo(expect=plan["plan"])


def test_steps_are_undone_newest_first_across_turns(ws):
    ws.sh("echo 0 >f")
    ws.mount().turn("echo 1 >f")
    with ws.client.turn():
        for script in ("echo 2 >f", "echo 3 >f", "cat f", "echo 4 >f"):
            ws.client.begin_step(script)
            ws.sh(script)
    newest = ws.client.log(steps=True)["turns"][0]
    assert {step["id"]: step["label"] for step in newest["steps"]}["2.2"] == "echo 3 >f"
    assert (ws.client.cat("2.2", "f"), ws.client.cat("2.2", "f", after=True)) == (b"2\n", b"3\n")
    done(ws.client.undo(steps=2))
    assert texts(ws) == {"f": "2"}
    done(ws.client.undo())
    assert texts(ws) == {"f": "1"}
    done(ws.client.redo())
    done(ws.client.undo(steps=2))
    assert texts(ws) == {"f": "0"}


def test_overlapping_steps_lose_nothing(ws):
    ws.sh("echo 0 | tee a b both")
    before = ws.mount().tree()
    with ws.client.turn():
        first = ws.client.call("step", {"key": "first", "paths": ["a"]})
        ws.sh("echo 1 >>both")
        ws.client.call("step", {"key": "second", "paths": ["b"]})
        ws.sh("echo 1 >a; echo 1 >b; echo 2 >>both")
        ws.client.call("end", {"key": "second"})
        ws.sh("echo 3 >>both")
        ws.client.call("end", {"key": "first"})
        ws.sh("echo between >n")
    assert kinds(ws.client.show(first["id"])) == {"a": "modified", "both": "modified"}
    assert paths(ws.client.undo(first["id"])["conflicts"]) == ["both"]
    done(ws.client.undo(first["id"], ["a"]))
    assert texts(ws) == {"a": "0", "b": "1", "both": "0\n1\n2\n3", "n": "between"}
    done(ws.client.undo())
    assert ws.tree() == before


def test_an_old_turn_or_some_of_its_paths(ws):
    ws.sh("mkdir d; echo 0 | tee a ab b d/x d/y")
    old = ws.mount().turn("echo 1 | tee a ab; rm -r d")
    ws.turn("echo 2 >b")
    done(ws.client.undo(old, [str(ws / "a")]))
    done(ws.client.undo(old, ["d/x"]))
    assert texts(ws) == {"a": "0", "ab": "1", "b": "2", "d/x": "0"}
    done(ws.client.undo(old))
    assert texts(ws) == {"a": "0", "ab": "0", "b": "2", "d/x": "0", "d/y": "0"}
    assert ws.client.undo(old)["outcome"] == "nothing"
    for _ in range(3):
        done(ws.client.redo())
    assert texts(ws) == {"a": "1", "ab": "1", "b": "2"}


def test_a_change_is_taken_back_where_the_file_now_is(ws):
    ws.sh("mkdir d; echo 0 | tee d/written d/saved d/gone d/mode")
    old = ws.mount().turn("cd d; echo 1 >written; sed -i s/0/1/ saved; rm gone; echo 1 >made; chmod +x mode")
    ws.turn("mv d e; mv e/written w; mv e/saved s; mv e/made m; mkdir d; echo mine >d/written")
    later = ws.tree()
    done(ws.client.undo(old))
    assert texts(ws) == {"w": "0", "s": "0", "e/gone": "0", "e/mode": "0", "d/written": "mine"}
    assert not os.access(ws / "e/mode", os.X_OK)
    done(ws.client.redo())
    assert ws.tree() == later


def test_undoing_a_directorys_rename_keeps_later_work_in_it(ws):
    ws.sh("mkdir d; echo 0 >d/f")
    old = ws.mount().turn("mv d e")
    ws.turn("sed -i s/0/1/ e/f; echo n >e/n")
    done(ws.client.undo(old))
    assert texts(ws) == {"d/f": "1", "d/n": "n"}
    done(ws.client.undo())
    assert texts(ws) == {"d/f": "0"}


def test_a_directory_cannot_go_back_into_itself(ws):
    ws.sh("mkdir -p a/b")
    old = ws.mount().turn("mv a/b b; echo n >n")
    ws.turn("mv a b/a")
    later = ws.tree()
    assert ws.client.undo(old)["outcome"] == "conflict"
    assert ws.tree() == later


def test_restore_goes_to_any_point_and_can_be_redone_and_undone(ws):
    ws.sh("echo 0 | tee f g")
    start = ws.mount().tree()
    first = ws.turn("echo 1 >f")
    with ws.client.turn():
        ws.sh("echo half >g")
        ws.client.checkpoint("good")
        good = ws.tree()
        ws.sh("echo whole >g; mkdir d; mv f d")
    ws.sh("echo unmarked >u")
    ws.turn("echo 2 >d/f")
    latest = ws.tree()
    done(ws.client.restore("good"))
    assert ws.tree() == good
    redo = done(ws.client.redo())
    assert ws.tree() == latest
    done(ws.client.undo(redo["ref"]))
    assert ws.tree() == good
    ws.client.checkpoint("again")
    done(ws.client.restore(first))
    assert ws.tree() == start
    done(ws.client.restore("again", ["g"]))
    assert texts(ws) == {"f": "0", "g": "half"}


def test_undo_on_failure(ws):
    ws.sh("echo a >f")
    ws.mount().cowfs("run", "--undo-on-failure", "--", "sh", "-c", "echo b >f")
    ws.cowfs("run", "--undo-on-failure", "--", "sh", "-c", "echo c >f; kill $$", status=143)
    ws.cowfs("run", "--undo-on-failure", "--", "false", status=1)
    assert texts(ws) == {"f": "b"}


def test_bad_refs_and_paths_change_nothing(ws):
    ws.sh("echo a >f")
    ws.mount().turn("echo b >f; echo n >n")
    for ref in (0, 99, "1.9", "r1", "nonsense", "9" * 40):
        with refused("unknown_ref"):
            ws.client.undo(ref)
    with refused("no_such_path"):
        ws.client.cat(1, "n")
    for name in ("last", "7", "7.2", "r1"):
        with refused("usage"):
            ws.client.checkpoint(name)
    assert ws.cowfs("undo", "1", "../out", status=None).returncode in (1, 2)
    assert texts(ws) == {"f": "b", "n": "n"}
