"""Finding a loss and taking it back, on the command line and through the hook."""

import json


def test_a_loss_is_named_found_and_undone_by_its_path(ws):
    ws.sh("echo idea > notes; seq 40 > f")
    ws.mount().turn("rm notes", "tidy")
    ws.turn("sed -i -e 2s/.*/good/ -e 39s/.*/bad/ f")
    assert ws.cowfs("show", 1).stdout.splitlines()[2] == "It deleted 1 file that is not in git: notes"
    assert [turn["id"] for turn in ws.json("log", "--deleted", "--since=1h", "--grep=TIDY")["turns"]] == [1]
    ws.cowfs("undo", "notes")
    assert ws.cowfs("undo", 2, "f", "--hunk", 2).stdout.startswith("Undid a part of turn 2")
    assert ws.sh("cat notes; sed -n '2p;39p' f").split() == ["idea", "good", "39"]


def test_an_undo_that_changed_no_path_does_not_offer_redo(ws):
    ws.sh("echo 0 > f")
    ws.mount().turn("echo 1 > f")
    ws.sh("echo 0 > f")
    assert "redo" not in ws.cowfs("undo").stdout


def test_a_verb_makes_no_checkpoint(ws):
    ws.mount().client.checkpoint("good")
    ws.cowfs("checkpoint", "delete", status=2)
    assert ws.cowfs("checkpoint", "list").stdout.startswith("good ")
    assert [each["name"] for each in ws.json("checkpoint", "--list")["checkpoints"]] == ["good"]


def test_the_hook_tells_the_person_when_the_turn_ends(ws):
    def hook(name):
        event = {"hook_event_name": name, "session_id": "s", "cwd": str(ws.path)}
        return ws.cowfs("hook", input=json.dumps(event)).stdout

    ws.sh("echo idea > notes")
    ws.mount()
    hook("UserPromptSubmit")
    ws.sh("rm notes")
    assert 'turn 1 deleted 1 file that is not in git: "notes"' in json.loads(hook("Stop"))["systemMessage"]
    assert hook("Stop") == ""
