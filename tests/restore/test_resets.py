"""Restoring to one checkpoint again and again, and `restore --exact`."""

import pytest

REPOSITORY = "echo a >f; mkdir d; echo x >d/x; git init -q -b main; git add .; git commit -qm base"
OBJECTS = "git fsck --full >&2; git cat-file --batch-all-objects --batch | tr -d '\\0'"


def at_base(ws, script=REPOSITORY):
    ws.sh(script)
    ws.mount()
    ws.client.checkpoint("base")


def test_a_reset_takes_back_only_the_work_since_the_last_one(ws):
    at_base(ws, "echo a >f; ln f link; mkdir d; echo x >d/x")
    base = ws.tree()
    for script in ("echo 1 >>f; mv d e", "rm -r d link; echo n >n", "touch t; rm t", "echo 2 >d/x; mv f g"):
        turn = ws.turn(script)
        attempt = ws.tree()
        report = ws.client.restore("base")
        assert (report["outcome"], [each["ref"] for each in report["targets"]]) == ("done", [str(turn)])
        assert ws.tree() == base
    assert all(turn["undone"] for turn in ws.client.log()["turns"])
    ws.client.redo()
    assert ws.tree() == attempt
    ws.client.restore("base")
    assert ws.tree() == base


def test_resets_to_two_checkpoints_do_not_mix(ws):
    at_base(ws, "echo a >f")
    trees = {"base": ws.tree()}
    ws.turn("echo b >f; echo b >g")
    ws.client.checkpoint("later")
    trees["later"] = ws.tree()
    for name in ("later", "base", "later", "base", "base", "later"):
        ws.turn("echo attempt >>f; echo attempt >h")
        assert ws.client.restore(name)["outcome"] == "done"
        assert ws.tree() == trees[name]


def test_a_restore_that_left_something_is_not_taken_for_a_reset(ws):
    at_base(ws, "echo a >f; echo a >g")
    ws.turn("echo 1 >f; echo 1 >g")
    ws.client.restore("base", ["f"])
    ws.client.restore("base")
    assert ws.sh("cat f g") == "a\na"
    ws.sh('echo new >"$UNDER/underneath"')
    for _ in range(2):
        ws.turn("echo 2 >f")
        report = ws.client.restore("base")
        assert (report["outcome"], [each["path"] for each in report["left"]]) == ("partial", ["underneath"])


@pytest.mark.parametrize(
    "afterwards",
    [
        "true",
        "git gc -q --prune=now",
        "git checkout -qb side; echo s >f; git stash -q; git worktree add -q w",
    ],
)
def test_an_exact_restore_returns_the_repository_byte_for_byte(ws, afterwards):
    at_base(ws)
    base = ws.tree(times=True)
    ws.turn("echo FIRST >f; git commit -qam first")
    ws.client.restore("base")
    assert "FIRST" in ws.sh(OBJECTS)
    for _ in range(2):
        ws.turn(f"echo SECOND >f; git commit -qam second; {afterwards}")
        ws.cowfs("restore", "base", "--exact")
        assert ws.tree(times=True) == base
    ws.client.redo()
    assert "SECOND" in ws.sh(OBJECTS)


@pytest.mark.parametrize(
    "keeper", ['git --git-dir "$UNDER/.git" branch kept', 'git worktree add -q "$OUT/kept"']
)
def test_an_exact_restore_keeps_the_objects_that_something_else_needs(ws, keeper):
    at_base(ws)
    ws.turn("echo NEEDED >f; git commit -qam needed")
    ws.sh(keeper)
    report = ws.client.restore("base", exact=True)
    assert report["outcome"] == "partial"
    assert ".git/objects" in [each["path"] for each in report["left"]]
    assert "NEEDED" in ws.sh(OBJECTS)
