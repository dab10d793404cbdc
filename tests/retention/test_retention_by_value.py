"""Over its quota, the store gives up what is worth least, and never an original that an agent destroyed."""

import json
import time

import pytest
from support.scenes import done, entry, refused, texts
from workspaces import eventually

MIB = 1 << 20
TAG = "echo 'Signature: 8a477f597d28d172789f06886806bc55' >{}/CACHEDIR.TAG"


def noise(directory, files=6, size="512K"):
    return (
        f"mkdir -p {directory}; for i in $(seq {files}); do head -c {size} /dev/urandom >{directory}/$i; done"
    )


def turn_ids(ws):
    return [turn["id"] for turn in ws.client.log(n=0)["turns"]]


def is_within_quota(ws):
    return ws.client.status()["quota"] == "met"


@pytest.mark.parametrize(
    ("tree", "marker"),
    [("node_modules", ":"), ("out", TAG.format("out")), ("env", "touch env/pyvenv.cfg")],
)
def test_rebuildable_contents_go_first_and_their_turn_can_still_be_undone(ws, tree, marker):
    ws.sh(f"{noise(f'{tree}/lib')}; {marker}; touch {tree}/lib/empty{{1..600}}; echo idea >note; echo 0 >f")
    ws.mount("--max-store-size", "2M").turn("echo 1 >f")
    ws.turn("echo 2 >f")
    ws.turn(f"rm -r {tree} note")
    eventually(lambda: is_within_quota(ws), 30)
    assert turn_ids(ws) == [3, 2, 1]
    assert "rebuild or reinstall" in ws.cowfs("undo", "--dry-run").stdout
    assert ws.client.undo(3, [f"{tree}/lib"], dry_run=True)["failures"]
    assert done(ws.client.undo())["rebuild"] == [tree]
    done(ws.client.undo())
    assert texts(ws) == {"note": "idea", "f": "1"}
    assert not (ws / tree).exists()
    assert ws.client.check()["ok"]


@pytest.mark.parametrize(
    "script",
    [
        "rm -r data",
        "mkdir node_modules; mv data node_modules; rm -r node_modules",
        "mkdir node_modules; mv data/* node_modules; rm -r node_modules",
        f"{TAG.format('data')}; rm -r data",
        "for f in data/*; do echo more >>$f; done; cowfs step; rm -r data",
        "for f in data/*; do echo x | dd of=$f conv=notrunc status=none; done; cowfs step; rm -r data",
    ],
)
def test_originals_stay_whatever_the_quota_and_cost_no_other_turn(ws, script):
    ws.sh(f"{noise('data')}; echo data >.gitignore")
    ws.mount("--max-store-size", "1M").turn("echo 1 >f")
    before = ws.tree()
    ws.turn(script)
    ws.turn("echo 3 >f")
    ws.client.gc()
    assert (ws.client.status()["quota"], turn_ids(ws)) == ("exceeded", [3, 2, 1])
    done(ws.client.restore(2))
    assert ws.tree() == before


def test_a_persons_edit_stays_in_the_quarantine_while_an_agents_file_goes(ws):
    ws.mount("--max-store-size", "2M").turn(f"{noise('made')}; echo agent >f")
    ws.sh("echo mine >f")
    ws.client.undo(1, force=True)
    ws.turn("echo 1 >g")
    ws.client.undo()
    ws.client.gc()
    assert is_within_quota(ws)
    assert ws.client.quarantine_cat(entry(ws, "f")) == b"mine\n"
    assert not [each for each in ws.client.quarantine()["entries"] if each["path"].startswith("made/")]


def test_large_versions_go_before_turns_and_oldest_first(ws):
    ws.mount("--max-store-size", "5M")
    for number in range(1, 7):
        ws.turn(f"echo {number} >main.c; rm -f app; head -c 2M /dev/urandom >app")
    ws.client.gc()
    assert is_within_quota(ws)
    assert [ws.client.cat(turn, "main.c") for turn in range(2, 7)] == [b"%d\n" % n for n in range(1, 6)]
    assert len(ws.client.cat(5, "app")) == 2 * MIB
    with refused("unavailable"):
        ws.client.cat(2, "app")
    assert ws.client.show(2)["coverage"] == "partial"


def test_only_the_turns_that_help_expire_and_log_says_so(ws):
    ws.mount("--max-store-size", "2M")
    for number in range(1, 4):
        ws.turn(f"echo {number} >f")
    ws.turn(f"{noise('made')}; cowfs step; rm -r made")
    ws.turn("echo 5 >f")
    ws.client.gc()
    assert turn_ids(ws) == [5, 3, 2, 1]
    for path in ("made", "made/1"):
        listed = ws.cowfs("log", path).stdout
        assert "have expired" in listed and "turn 4" in listed and "No turn matches" not in listed
    assert "No turn matches" in ws.cowfs("log", "never").stdout
    done(ws.client.restore(2))
    assert texts(ws) == {"f": "1"}
    assert ws.client.check()["ok"]


def test_what_an_agent_wrote_does_not_become_an_original_when_its_turn_expires(ws):
    ws.mount("--keep-turns", "2").turn("echo agent >f")
    ws.turn("echo 2 >g")
    ws.turn("echo 3 >h")
    ws.client.gc()
    ws.turn("rm f")
    assert ws.client.usage()["expiring_next"] == ws.json("status", "--usage")["usage"]["expiring_next"] == []
    with refused("too_large"):
        ws.client.call("usage", {"max_records": 1})


def test_an_open_unmarked_turn_is_not_exempt(ws):
    ws.mount("--max-store-size", "3M")
    for _ in range(6):
        ws.sh("head -c 1M /dev/urandom >>log")
        ws.client.log()  # A query ends the edit run, as a pause does.
        ws.sh("mv log log.1")
    eventually(lambda: is_within_quota(ws), 30)


def test_resets_to_a_checkpoint_leave_neither_contents_nor_records(ws):
    ws.sh("echo base >f")
    ws.mount("--max-store-size", "256K").client.checkpoint("base")
    for _ in range(15):
        ws.turn(noise("out", 20, "2K"))
        done(ws.client.restore("base"))
    ws.client.gc()
    checked = ws.client.check()
    assert is_within_quota(ws) and checked["ok"] and checked["records"] < 15 * 21
    ws.turn("rm f")
    done(ws.client.restore("base"))
    assert texts(ws) == {"f": "base"}


def test_an_original_expires_only_after_the_person_has_been_told(ws):
    ws.sh(noise("data"))
    ws.mount("--max-store-size", "1M", "--keep-originals", "0.1s").turn("rm -r data")
    ws.turn("echo 1 >f")
    eventually(lambda: "next to expire" in "".join(ws.client.status()["warnings"]), 30)
    time.sleep(1.5)
    assert ws.cowfs("status", "--check", status=1)
    assert len(ws.client.cat(1, "data/1")) == MIB // 2
    assert "data/" in ws.cowfs("log").stderr
    eventually(lambda: is_within_quota(ws), 30)
    assert ws.cowfs("log").stderr == ""
    ws.cowfs("status", "--check")


def test_the_hook_and_the_next_command_each_tell_once_and_status_gives_the_way_out(ws):
    def prompt():
        event = {
            "hook_event_name": "UserPromptSubmit",
            "session_id": "s",
            "cwd": str(ws.path),
            "prompt": "go",
        }
        return json.loads(ws.cowfs("hook", input=json.dumps(event)).stdout or "{}").get("systemMessage", "")

    ws.sh(noise("data"))
    ws.mount("--max-store-size", "1M").turn("rm -r data")
    eventually(lambda: "begin to expire" in "".join(ws.client.status()["warnings"]), 30)
    assert ["6 originals" in ws.cowfs("log").stderr for _ in range(2)] == [True, False]
    assert ["6 originals" in prompt() for _ in range(2)] == [True, False]
    (kept,) = ws.json("status")["usage"]["expiring_next"]
    assert (kept["path"], kept["ref"], kept["files"], kept["size"]) == ("data", "1", 6, 3 * MIB)
    assert kept["kept_until"] == pytest.approx(time.time() + 30 * 86400, abs=600)
    shown = ws.cowfs("status").stdout
    assert "back to" in shown and "erase data 1`" in shown
    ws.cowfs("erase", "data", "1", "--yes")
    assert "expire" not in ws.cowfs("status", "--check").stdout
