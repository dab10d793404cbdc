"""A patch holds every change, or the exit code and the result say that it does not."""

import pytest


def saved(ws, command):
    return int(ws.sh(f"cowfs {command} >$OUT/patch && echo 0 || echo $?"))


@pytest.mark.parametrize("script", ["echo A=1 >.env", "head -c 9M /dev/zero >large", "echo 1 >excluded"])
def test_a_patch_that_lacks_a_change_says_so(ws, script):
    ws.mount("--exclude", "excluded").turn(f"echo 1 >f; {script}")
    assert saved(ws, "diff") == 4
    assert ws.json("diff", status=4)["outcome"] == ws.client.diff()["outcome"] == "partial"
    assert ws.client.diff(1, ["f"])["outcome"] == "done"
    assert saved(ws, "diff 1 f") == saved(ws, "diff --stat") == 0


def test_a_secret_is_in_the_patch_on_request(ws):
    ws.mount().turn("echo A=1 | tee .env .env.example")
    assert "leaves out .env:" in ws.cowfs("diff").stderr
    assert saved(ws, "undo --dry-run --patch") == 4
    assert saved(ws, "diff --secrets") == 0
    assert ws.sh("cd $OUT; git apply patch; cat .env .env.example") == "A=1\nA=1"
