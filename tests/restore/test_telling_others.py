"""Events, on_restore commands, and settings that reach the daemon."""

import json

import pytest
from support.scenes import configure, done, texts
from workspaces import eventually


def test_events_stream_in_order_until_the_unmount(ws):
    events = ws.mount().client.events()
    with ws.client.turn("fix"), ws.client.step("bash"):
        ws.sh("echo 1 >f")
    ws.client.checkpoint("good")
    done(ws.client.undo())
    ws.unmount()
    heard = iter([(event["event"], event["ref"]) for event in events])
    for expected in [
        ("begin", "1"),
        ("step", "1.1"),
        ("end", "1"),
        ("checkpoint", "good"),
        ("restore", "r1"),
    ]:
        assert expected in heard


def test_on_restore_commands_run_in_order_and_a_failure_is_reported(ws):
    commands = [
        f"cat >{ws.out}/report",
        "exit 9",
        f"cat {ws.path}/f {ws.out}/report >{ws.out}/seen",
        "cowfs log",
    ]
    configure(ws, f"on_restore = {json.dumps(commands)}")
    ws.sh("echo 0 >f")
    ws.mount().turn("echo 1 >f")
    ws.client.undo(dry_run=True)
    assert not (ws.out / "report").exists()
    (note,) = done(ws.client.undo())["notes"]
    assert "exit 9" in str(note)
    contents, report = (ws.out / "seen").read_text().split("\n", 1)
    assert (contents, json.loads(report)["ref"]) == ("0", "r1")
    ws.unmount()
    done(ws.client.redo())
    assert (ws.out / "seen").read_text().startswith("1\n")


@pytest.mark.slow
def test_an_on_restore_command_that_hangs_is_skipped(ws):
    configure(ws, f'on_restore = ["sleep 100", "touch {ws.out}/ran"]')
    ws.mount().turn("echo 1 >f")
    (note,) = done(ws.client.undo())["notes"]
    assert "sleep 100" in str(note)
    eventually((ws.out / "ran").exists)


def test_settings_reach_the_mount_and_a_mistake_stops_it(ws, monkeypatch):
    configure(ws, "\nkeep_turn = 3\n")
    error = ws.json("mount", status=1)["error"]
    assert (error["code"], "line 2" in error["message"]) == ("bad_setting", True)
    configure(ws, f'keep_turns = 3\n[workspace."{ws.path}"]\nexclude = ["x"]\nmax_store_size = "1G"\n')
    monkeypatch.setenv("COWFS_KEEP_TURNS", "4")
    settings = ws.mount("--max-store-size", "2 GB").client.status()["settings"]
    assert (settings["keep_turns"], settings["exclude"], settings["max_store_size"]) == (4, ["x"], 2 << 30)
    assert texts(ws) == {}
