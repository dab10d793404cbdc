"""What a plugin's rewind and redo need of the daemon."""

import pytest


def command(ws, line):
    return ws.client.call("command", {"line": line, "session": "agent"})


@pytest.mark.parametrize("calls", [["undo"], ["undo", "undo"], ["undo", "undo", "redo"]])
def test_a_turn_goes_back_together_with_the_restores_that_its_model_made(ws, steps, calls):
    ws.mount()
    steps("echo 1 > first")
    before = ws.tree()
    turn = steps("echo 2 > second")
    for name in calls:
        assert not ws.client.call("tool", {"name": name, "session": "agent"})["is_error"]
    ws.sh("echo 3 > third")
    ws.client.call("end", {"session": "agent"})
    restores = [each["ref"] for each in ws.client.log()["restores"] if each["agent"] == "agent"]
    assert not command(ws, f"undo {' '.join(restores)} {turn}")["is_error"]
    assert ws.tree() == before
    assert [each["undone"] for each in ws.client.log()["turns"]] == [True, False]


def test_redo_keeps_a_file_that_was_brought_back(ws, steps):
    ws.mount()
    steps("echo x > x; echo y > y")
    ws.client.call("end", {"session": "agent"})
    assert "\n-x\n" in command(ws, "preview --patch file @x")["text"]
    command(ws, "undo")
    ws.client.quarantine_restore(ws.client.quarantine()["entries"][0]["id"])
    assert not command(ws, "redo")["is_error"]
    assert ws.sh("echo *") == "x y"


def test_the_logs_of_a_harness_inside_the_workspace_are_not_rewound(ws, monkeypatch):
    monkeypatch.setenv("DSH_HOME", str(ws / "home"))
    ws.sh("mkdir -p home/sessions sessions; echo 1 | tee home/sessions/log sessions/log")
    ws.mount().turn("echo 2 | tee -a home/sessions/log sessions/log")
    assert ws.client.undo()["outcome"] == "done"
    assert ws.sh("cat home/sessions/log; echo -; cat sessions/log").split() == ["1", "2", "-", "1"]


def test_the_logs_that_a_harness_has_named_are_not_rewound_after_a_remount(ws):
    ws.sh("mkdir -p home/sessions; echo 1 | tee home/sessions/log home/settings")
    ws.mount().client.call("begin", {"logs": [str(ws / "home/sessions"), str(ws.path), "/elsewhere"]})
    ws.sh("echo 2 | tee -a home/sessions/log home/settings")
    ws.cowfs("end")
    ws.unmount()
    ws.mount().cowfs("undo")
    assert ws.sh("cat home/sessions/log; echo -; cat home/settings").split() == ["1", "2", "-", "1"]
