"""`erase` takes a file's bytes out of the store, and nothing is erased without a clear request."""

import pytest
from cli.terminals import Terminal
from support.scenes import done, paths, refused, stored_bytes
from workspaces import COWFS

SECRET = "plumtree-9f3a17"


def test_a_secret_is_erased_under_every_name_and_from_the_quarantine(ws):
    ws.sh(f"echo {SECRET} >key; echo 0 >f")
    ws.mount().turn("echo more >>key; echo 1 >f")
    ws.turn("mv key old")
    ws.turn(f"echo {SECRET}2 >old")
    ws.client.undo()
    ws.turn("rm old")
    assert SECRET.encode() in stored_bytes(ws)
    assert "Erased" in ws.cowfs("erase", "key", "--yes").stdout
    assert SECRET.encode() not in stored_bytes(ws)
    assert ws.client.quarantine()["entries"] == []
    assert ws.client.check()["ok"]
    assert paths(ws.client.restore(1)["failures"]) == ["key"]
    assert ws.sh("ls; cat f") == "f\n0"


@pytest.mark.parametrize("is_mounted", [True, False])
def test_a_ref_limits_it_to_what_that_turn_destroyed(ws, is_mounted):
    ws.sh("echo first >f")
    ws.mount().turn(f"echo {SECRET} >f")
    ws.turn("echo third >f")
    ws.turn("echo fourth >f")
    if not is_mounted:
        ws.unmount()
    assert ws.client.erase("f", 2)["still_held"] == []
    assert SECRET.encode() not in stored_bytes(ws)
    with refused("unavailable"):
        ws.client.cat(2, "f")
    assert ws.client.cat(3, "f") == b"third\n"
    done(ws.client.restore(1))
    assert ws.sh("cat f") == "first"


def test_it_names_each_fork_that_has_its_own_copy(ws):
    ws.sh(f"mkdir d; echo {SECRET} >d/key")
    ws.mount()
    for fork, script in {"edited": "echo more >>d/key", "deleted": "rm d/key", "read": "cat d/key"}.items():
        ws.cowfs("run", "--fork", fork, "--", "sh", "-c", script)
    ws.cowfs("fork", "child", "--from", "edited")
    ws.turn("rm d/key")
    for path in ("d/key", "d"):
        held = ws.client.erase(path)["still_held"]
        assert [(each["path"], each["reason"].split()[2]) for each in held] == [
            (path, "edited"),
            (path, "child"),
        ]
    ws.cowfs("discard", "edited", "child")
    assert ws.client.erase("d")["still_held"] == []
    assert SECRET.encode() not in stored_bytes(ws)


def test_it_lists_and_asks_first_and_names_what_else_has_the_bytes(ws):
    ws.sh(f"echo {SECRET} | tee key copy")
    ws.mount().client.checkpoint("good")
    ws.turn("rm key copy")
    asked = ws.cowfs("erase", "key", input="", status=2)
    assert all(word in asked.stdout for word in ("turn 1", "copy", "checkpoint good"))
    assert "--yes" in asked.stderr
    ws.cowfs("erase", "key", input="n\n", status=1)
    ws.cowfs("erase", "key", "--dry-run", "--yes")
    ws.cowfs("erase", "key", "good", "--yes", status=2)
    assert SECRET.encode() in ws.client.cat(1, "key")
    ws.cowfs("erase", "key", input=" Yes\r\n")
    assert "holds no contents" in ws.cowfs("erase", "key", input="").stdout
    assert SECRET.encode() in ws.client.cat(1, "copy")


def test_a_file_that_an_undo_moved_back_is_not_saved_after_all(ws):
    ws.sh("head -c 3M /dev/urandom >big")
    middle = (ws / "big").read_bytes()[100_000:100_064]
    ws.mount().turn("rm big")
    done(ws.client.undo())
    assert ws.client.erase("big")["total"] == 1
    ws.client.gc()
    assert middle not in stored_bytes(ws)
    assert ws.client.check()["ok"]


def answer(ws, reply, *command):
    with Terminal(COWFS, "-C", str(ws.path), *command) as terminal:
        terminal.expect(r"\[y/N\]")
        terminal.type(f"{reply}\n")
        terminal.rest()
        return terminal.process.wait()


def test_purge_must_be_told_what_and_asks_on_a_terminal_as_forget_does(ws):
    ws.mount().turn("echo 1 >f")
    ws.client.undo()
    with refused("usage"):
        ws.client.call("quarantine.purge")
    assert "--all" in ws.cowfs("quarantine", "purge", status=2).stderr
    assert answer(ws, "", "quarantine", "purge", "--all") == 1
    assert ws.client.quarantine()["total"] == 1
    assert answer(ws, "y", "quarantine", "purge", "--all") == 0
    assert ws.client.quarantine()["total"] == 0
    ws.unmount()
    assert answer(ws, "no", "forget", ".") == 1
    assert len(ws.client.log()["turns"]) == 1
    assert answer(ws, "y", "forget", ".") == 0
    assert ws.json("workspaces")["workspaces"] == []
