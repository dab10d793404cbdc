"""Later work is never overwritten unasked, and what a restore displaces can be had back or erased."""

import os

from support.scenes import done, entry, paths, refused, running, stored_bytes, texts


def test_every_kind_of_later_change_is_a_conflict(ws):
    names = ["appended", "deleted", "made", "mode", "recreated", "saved", "underneath", "was-dir"]
    ws.sh("echo 0 | tee appended deleted mode recreated saved underneath clean; mkdir was-dir")
    before = ws.mount().tree()
    ws.turn(
        "echo 1 | tee appended deleted made saved underneath clean; rm -r recreated was-dir; chmod 700 mode"
    )
    ws.sh("""echo mine | tee -a appended made recreated was-dir; rm deleted; chmod 600 mode
        sed -i s/1/mine/ saved
        touch -r underneath $OUT/time; echo 2 >$UNDER/underneath; touch -r $OUT/time $UNDER/underneath""")
    report = ws.json("undo", status=3)
    assert (report["outcome"], paths(report["conflicts"])) == ("conflict", names)
    assert all(conflict["reason"] for conflict in report["conflicts"])
    assert texts(ws)["clean"] == "1"
    done_by_force = ws.client.undo(force=True)
    assert done_by_force["outcome"] == "done"
    assert ws.tree() == before
    kept = {
        path: ws.client.quarantine_cat(entry(ws, path))
        for path in ("appended", "saved", "underneath", "was-dir")
    }
    assert kept == {"appended": b"1\nmine\n", "saved": b"mine\n", "underneath": b"2\n", "was-dir": b"mine\n"}


def test_what_leaves_the_same_bytes_is_no_conflict(ws):
    ws.sh("echo 0 | tee touched saved reverted")
    ws.mount().turn("echo 1 | tee touched saved reverted")
    ws.sh("touch touched; cp saved new; mv new saved; echo 2 >reverted; echo 1 >reverted")
    done(ws.client.undo())
    assert texts(ws) == {"touched": "0", "saved": "0", "reverted": "0"}


def test_edits_made_while_unmounted_are_conflicts(ws):
    ws.sh("echo 0 | tee a b c")
    ws.mount().turn("echo 1 | tee a b; rm c")
    ws.unmount()
    ws.sh("echo 2 >a; sed -i s/1/2/ b; echo 2 >c")
    assert paths(ws.client.undo()["conflicts"]) == ["a", "b", "c"]
    assert paths(ws.mount().client.undo()["conflicts"]) == ["a", "b", "c"]
    assert texts(ws) == {"a": "2", "b": "2", "c": "2"}


def test_redo_respects_later_work_too(ws):
    ws.sh("echo 0 >f")
    ws.mount().turn("echo 1 >f")
    done(ws.client.undo())
    ws.sh("echo mine >f")
    assert paths(ws.client.redo()["conflicts"]) == ["f"]
    assert texts(ws) == {"f": "mine"}


def test_skipping_conflicts_leaves_them_for_later(ws):
    ws.sh("echo 0 | tee a b")
    turn = ws.mount().turn("echo 1 | tee a b")
    ws.sh("echo mine >b")
    assert paths(ws.client.undo(skip_conflicts=True)["conflicts"]) == ["b"]
    assert texts(ws) == {"a": "0", "b": "mine"}
    assert ws.client.undo(turn, force=True)["outcome"] == "done"
    assert texts(ws) == {"a": "0", "b": "0"}


def test_merge_keeps_later_edits_where_that_is_clean(ws):
    ws.sh(r"seq 20 | tee saved appended clash; (seq 20; printf '\0') >binary")
    ws.mount().turn("sed -i 2s/.*/agent/ saved clash binary; printf X 1<>appended")
    ws.sh("sed -i 19s/.*/mine/ saved binary; mv saved moved; echo mine >>appended; sed -i 2s/.*/mine/ clash")
    edited = ws.tree()
    assert paths(ws.client.undo(merge=True)["conflicts"]) == ["binary", "clash"]
    assert ws.tree() == edited
    ws.client.undo(merge=True, skip_conflicts=True)
    assert texts(ws)["moved"] == ws.sh("seq 20 | sed 19s/.*/mine/")
    assert texts(ws)["appended"] == ws.sh("seq 20; echo mine")
    done(ws.client.redo())
    assert ws.tree() == edited


def test_an_editors_backup_is_not_taken_for_the_file(ws):
    ws.sh("seq 5 | tee vim emacs sed")
    ws.mount().turn("sed -i s/1/agent/ vim emacs sed")
    ws.sh("for f in vim emacs; do mv $f $f~; sed s/5/mine/ $f~ >$f; done; rm vim~; sed -i.bak s/5/mine/ sed")
    assert paths(ws.client.undo()["conflicts"]) == ["emacs", "sed", "vim"]
    done(ws.client.undo(merge=True))
    assert {texts(ws)[name] for name in ("vim", "emacs", "sed")} == {"1\n2\n3\n4\nmine"}


def test_work_that_someone_else_interleaved_is_merged_around(ws):
    ws.sh("seq 9 >f")
    with running(ws.mount(), "sed -i s/1/agent/ f; pause; sed -i s/5/agent/ f"):
        ws.sh("sed -i s/9/mine/ f")
    assert paths(ws.client.undo()["conflicts"]) == ["f"]
    done(ws.client.undo(merge=True))
    assert texts(ws) == {"f": ws.sh("seq 8; echo mine")}


def test_someone_elses_file_keeps_the_turns_directory(ws):
    ws.mount().turn("mkdir -p out/deep other empty; echo a | tee out/a out/deep/a other/a")
    ws.sh("echo mine >out/deep/mine; echo mine >$UNDER/other/under; ls -R")
    report = done(ws.client.undo())
    assert {"other", "out/deep"} <= set(paths(report["notes"]))
    assert sorted(os.listdir(ws.under)) == ["other", "out"]
    assert ws.sh("cd $UNDER; find . -type f | sort").split() == ["./other/under", "./out/deep/mine"]


def test_a_restore_never_follows_a_symlink(ws):
    ws.sh("mkdir d e; echo 0 | tee d/f e/f f; echo outside >$OUT/f")
    before = ws.mount().tree()
    turn = ws.turn("rm -r d f; ln -s $OUT d; ln -s $OUT/f f; echo 1 >e/f")
    ws.unmount()
    ws.sh("rm -r e; ln -s $OUT e")
    assert ws.client.undo()["outcome"] == "conflict"
    ws.client.undo(turn, force=True)
    assert (os.listdir(ws.out), (ws.out / "f").read_text()) == (["f"], "outside\n")
    assert all(ws.tree()[name] == before[name] for name in (b"d", b"d/f", b"f"))


def test_a_file_that_cannot_be_restored_is_named_and_the_others_are(ws):
    ws.sh("echo 0 | tee a stuck z")
    turn = ws.mount().turn("echo 1 | tee a stuck z")
    ws.sh("chattr +i $UNDER/stuck")
    try:
        report = ws.json("undo", status=4)
    finally:
        ws.sh("chattr -i $UNDER/stuck")
    assert (report["outcome"], paths(report["failures"])) == ("partial", ["stuck"])
    assert texts(ws) == {"a": "0", "stuck": "1", "z": "0"}
    done(ws.client.undo(turn))
    assert texts(ws)["stuck"] == "0"


def test_quarantine_lists_by_session_and_brings_files_back(ws):
    ws.mount()
    for session in "AB":
        ws.client.session = session
        ws.turn(f"mkdir {session}; echo {session} >{session}/f; chmod 750 {session}/f")
        done(ws.client.undo())
    ws.client.session = None
    assert "A/f" in paths(ws.client.quarantine("A")["entries"])
    assert "B/f" not in paths(ws.client.quarantine("A")["entries"])
    first, second = entry(ws, "A/f"), entry(ws, "B/f")
    done(ws.client.quarantine_restore(first))
    assert (texts(ws), ws.sh("stat -c %a A/f")) == ({"A/f": "A"}, "750")
    ws.sh("mkdir B; echo mine >B/f")
    assert ws.client.quarantine_restore(second)["outcome"] == "conflict"
    assert ws.client.quarantine_restore(second, force=True)["outcome"] == "done"
    assert texts(ws) == {"A/f": "A", "B/f": "B"}
    held = [each for each in ws.client.quarantine()["entries"] if each["path"] == "B/f"]
    assert b"mine\n" in [ws.client.quarantine_cat(each["id"]) for each in held]


def test_a_purge_erases_the_bytes_from_the_store(ws):
    # Random bytes do not compress, so the store holds them as they are.
    leaked, other = os.urandom(3000), os.urandom(3000)
    (ws.out / "leaked").write_bytes(leaked)
    (ws.out / "other").write_bytes(other)
    ws.sh("echo 0 >f")
    ws.mount().turn("cp $OUT/leaked $OUT/other .; echo 1 >f")
    for action in ("undo", "redo", "undo"):
        done(ws.client.call(action))
    assert leaked[1000:1032] in stored_bytes(ws)
    ids = [each["id"] for each in ws.client.quarantine()["entries"] if each["path"] == "leaked"]
    assert ws.client.purge(ids)["still_held"] == []
    assert leaked[1000:1032] not in stored_bytes(ws)
    assert other[1000:1032] in stored_bytes(ws)
    with refused("unknown_ref"):
        ws.client.quarantine_cat(ids[0])
    assert ws.client.check()["ok"]
    report = ws.client.redo()
    assert (report["outcome"], paths(report["failures"])) == ("partial", ["leaked"])
    assert sorted(os.listdir(ws.path)) == ["f", "other"]
    assert (ws / "other").read_bytes() == other


def test_a_purge_spares_what_a_named_checkpoint_needs(ws):
    ws.mount().turn("echo one >f")
    ws.client.checkpoint("good")
    ws.turn("mv f g")
    done(ws.client.undo(1))
    purged = ws.client.purge(all=True)
    assert (purged["purged"], purged["still_held"]) == (0, ["g"])
    done(ws.client.restore("good"))
    assert texts(ws) == {"f": "one"}


def test_a_purge_of_some_blocks_leaves_older_versions_of_a_large_file_readable(ws):
    ws.sh("head -c 3M /dev/urandom >big")
    original = ws.mount().tree()
    ws.client.checkpoint("good")
    for _ in range(2):
        ws.turn("head -c 99 /dev/urandom | dd of=big conv=notrunc status=none")
        done(ws.client.restore("good"))
        assert ws.tree() == original
        assert ws.client.purge(all=True)["purged"] == 1
        assert "purged" in ws.client.redo()["failures"][0]["reason"]
        assert ws.tree() == original


def test_a_purge_says_when_history_still_needs_the_bytes(ws):
    ws.sh("head -c 3000 /dev/urandom | tee original >$OUT/copy")
    deletion = ws.mount().turn("rm original")
    ws.turn("cp $OUT/copy copy")
    done(ws.client.undo())
    assert ws.client.purge(all=True)["still_held"]
    assert ws.client.quarantine()["total"] == 0
    done(ws.client.undo(deletion))
    ws.sh("cmp original $OUT/copy")
