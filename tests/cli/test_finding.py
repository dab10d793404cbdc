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


def test_a_dry_run_leaves_a_dead_mount_in_place(ws):
    ws.mount().turn("touch f")
    ws.kill_daemon()
    assert " mount` clears" in ws.cowfs("undo", "--dry-run", status=1).stderr
    assert ws.client.status()["state"] == "dead"
    ws.cowfs("undo")
    assert not (ws / "f").exists()


def test_a_changed_git_config_can_be_read_by_naming_it(ws):
    ws.sh("git init -q")
    ws.mount().turn("git config core.pager evil")
    assert "+\tpager = evil" in ws.cowfs("diff", 1, ".git/config").stdout
    assert ws.cowfs("diff", 1).stdout == ""


def test_a_glob_or_a_bare_name_leads_to_the_command_that_undoes_it(ws):
    ws.sh("mkdir data; touch data/users.db")
    ws.mount().turn("rm data/users.db")
    for operand in ("users.db", "data/*.db", "*.db"):
        assert " undo 1 data/users.db`" in ws.cowfs("undo", operand, status=1).stderr
    assert " log data/users.db`" in ws.cowfs("log", "users.db").stdout


def test_a_rename_says_whether_the_file_was_edited_too(ws):
    ws.sh("seq 9 | tee a.py c.py")
    ws.mount().turn("mv a.py b.py; sed -i s/7/seven/ b.py; mv c.py d.py")
    assert "a.py -> b.py (and edited)\n  renamed   c.py -> d.py\n" in ws.cowfs("show").stdout
