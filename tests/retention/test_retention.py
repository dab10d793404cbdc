"""Old history goes, oldest first, and what is promised stays."""

import time

from support.scenes import configure, done, entry, refused, stored_size, texts
from workspaces import eventually

from cowfs import Client

MIB = 1 << 20


def turn_ids(ws):
    return [turn["id"] for turn in ws.client.log(n=0)["turns"]]


def test_a_turn_count_holds_as_it_runs_and_ids_are_not_reused(ws):
    ws.mount("--keep-turns", "2")
    for number in range(1, 6):
        ws.turn(f"echo {number} >f")
    eventually(lambda: turn_ids(ws) == [5, 4])
    for call in (ws.client.show, ws.client.undo, ws.client.restore):
        with refused("expired_ref"):
            call(3)
    done(ws.client.undo(count=2))
    assert ws.client.undo()["outcome"] == "nothing"
    assert texts(ws) == {"f": "3"}
    assert ws.turn("echo 6 >f") == 6


def test_an_age_spares_the_newest_turn(ws):
    configure(ws, 'keep_age = "0.3s"')
    ws.mount().turn("echo 1 >f")
    ws.turn("echo 2 >f")
    time.sleep(0.4)
    ws.client.gc()
    assert turn_ids(ws) == [2]
    done(ws.client.undo())
    assert texts(ws) == {"f": "1"}


def test_the_quota_holds_unasked(ws):
    ws.sh("head -c 2M /dev/urandom >blob")
    ws.mount("--max-store-size", "12M")
    for _ in range(20):
        before = ws.tree()
        ws.turn("head -c 2M /dev/urandom >blob")
    eventually(lambda: (status := ws.client.status())["quota"] == "met" and status["store_size"] <= 24 * MIB)
    eventually(lambda: stored_size(ws) <= 24 * MIB)  # A compaction briefly needs room for its copy.
    done(ws.client.undo())
    assert ws.tree() == before
    assert ws.client.check()["ok"]


def test_a_named_checkpoint_outlasts_retention_until_it_is_deleted(ws):
    ws.sh("head -c 8M /dev/urandom >blob")
    ws.mount("--keep-turns", "1").turn("echo 1 >f")
    ws.client.checkpoint("good")
    good = ws.tree()
    for _ in range(4):
        ws.turn("head -c 10K /dev/urandom >blob; echo more >>f")
    ws.client.gc()
    done(ws.client.restore("good"))
    assert ws.tree() == good
    assert stored_size(ws) > 8 * MIB
    ws.client.call("checkpoint", {"name": "good", "delete": True})
    ws.turn("echo 2 >f")
    collected = ws.client.gc()
    assert stored_size(ws) < 2 * MIB
    assert collected["store_size"] <= collected["size_before"]
    assert ws.client.check()["ok"]


def test_an_open_turn_and_the_newest_restores_quarantine_stay(ws):
    ws.sh("echo 0 | tee f slow")
    ws.mount("--keep-turns", "1").turn("echo 1 >f")
    ws.sh("echo mine >f")
    ws.client.undo(1, force=True)
    with Client(ws.path, session="slow") as slow, slow.turn() as open_turn:
        ws.sh("echo 1 >slow")
        for number in range(3):
            ws.turn(f"echo {number} >other")
        ws.client.gc()
        assert ws.client.cat(open_turn["id"], "slow") == b"0\n"
    assert ws.client.quarantine_cat(entry(ws, "f")) == b"mine\n"


def test_contents_shared_with_an_evicted_turn_stay(ws):
    ws.sh("head -c 200K /dev/urandom | tee a b >$OUT/copy")
    ws.mount("--keep-turns", "1").turn("rm a")
    ws.turn("rm b")
    ws.unmount()
    ws.client.gc()
    done(ws.client.undo())
    ws.sh("cmp b $OUT/copy")
