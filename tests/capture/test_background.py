"""What a process writes after the turn that started it has ended is still that agent's work."""

import os
import signal
import subprocess
import sys
import uuid

import pytest
from agents.conftest import Hooks
from support.scenes import done, kinds, refused, texts
from workspaces import eventually

from cowfs import Client

# It listens at the address in argv[1], and runs each command that a client sends. The first client starts it.
HARNESS = """
import os, socket, subprocess, sys, time
family, path = getattr(socket, sys.argv[1]), os.environ["OUT"] + "/address"
if not os.path.exists(path):
    server = socket.socket(family)
    server.bind(path + ".sock" if family == socket.AF_UNIX else ("127.0.0.1", 0))
    server.listen()
    open(path, "w").write(repr(server.getsockname()))
    if not os.fork():
        os.setsid()
        os.closerange(0, 3)
        while command := (client := server.accept()[0]).recv(1000):
            subprocess.run(["sh", "-c", command], stderr=subprocess.DEVNULL)
            client.close()
        os._exit(0)
    server.close()
client = socket.socket(family)
client.connect(eval(open(path).read()))
client.sendall(sys.argv[2].encode())
sys.argv[2] and client.recv(1)
"""


@pytest.fixture
def hook(ws, monkeypatch):
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    monkeypatch.setenv("OUT", str(ws.out))
    return Hooks(ws)


def later(script):
    """A background job that runs `script` once `release` is called."""
    return f"(until [ -e $OUT/go ]; do sleep 0.05; done; {script}; touch $OUT/done) >/dev/null 2>&1 &"


def release(ws):
    (ws.out / "go").touch()
    eventually((ws.out / "done").exists, 60)


def prompt(hook, command, **fields):
    hook("UserPromptSubmit", prompt="a prompt", **fields)
    hook.bash(command, **fields)
    hook("Stop", **fields)


def test_a_late_deletion_is_undone_and_the_good_turns_stay(ws, hook):
    ws.sh("mkdir data; echo d >data/d")
    ws.mount()
    # The harness is a process of its own here, and the job is an orphan, linked only by its environment.
    session = {"session_id": str(uuid.uuid4())}
    job = f"export ANY_NAME={session['session_id']}; setsid sh -c '{later('rm -r data')}'"
    prompt(hook, job, **session)
    prompt(hook, "echo good >f", **session)
    release(ws)
    ws.sh("echo mine >mine")
    turns = {turn.get("started_by"): turn for turn in ws.client.log()["turns"]}
    assert (turns[1]["label"], turns[1]["session"], turns[1]["programs"]) == (
        job,
        session["session_id"],
        ["rm"],
    )
    assert "background work of turn 1, by rm" in ws.cowfs("log").stdout
    assert kinds(ws.client.show("last")) == {"data": "deleted", "data/d": "deleted"}
    done(ws.client.undo())
    assert texts(ws) == {"data/d": "d", "f": "good", "mine": "mine"}


def test_the_orphan_of_a_harness_inside_a_run_is_its_own_turns(ws, hook):
    ws.sh("echo d >data")
    script = f"""event() {{
            echo '{{"session_id": "s", "hook_event_name": "'$1'", "tool_use_id": "'$2'"}}' >$OUT/event
            cowfs hook <$OUT/event
        }}
        event UserPromptSubmit; event PreToolUse a; sh -c '{later("rm data")}'
        event PostToolUse a; event Stop
        event UserPromptSubmit; event PreToolUse b; echo good >f; event PostToolUse b; event Stop
        touch $OUT/go; until [ -e $OUT/done ]; do sleep 0.05; done"""
    (ws.out / "harness").write_text(script)
    ws.mount().cowfs("run", "--", "bash", "-e", ws.out / "harness")
    done(ws.client.undo())
    assert texts(ws) == {"data": "d", "f": "good"}


def test_a_servers_log_does_not_use_up_an_undo(ws, hook):
    ws.sh("echo started >server.log")
    ws.mount().cowfs("run", "--", "sh", "-c", later("echo request >>server.log"))
    ws.cowfs("run", "--", "sh", "-c", "echo bad >f")
    release(ws)
    report = done(ws.client.undo())
    assert texts(ws) == {"server.log": "started\nrequest"}
    assert [each["reason"] for each in report["passed_over"]] == [
        "it is an edit made outside any agent's turn (background work of turn 1, by sh)"
    ]


def test_a_job_that_keeps_rewriting_a_file_uses_up_one_undo_only(ws, hook):
    ws.sh("mkfifo $OUT/tick $OUT/tock")
    job = (
        "(while read -r n <$OUT/tick && [ $n ]; do echo $n >status; echo >$OUT/tock; done) >/dev/null 2>&1 &"
    )
    ws.mount().cowfs("run", "--", "sh", "-c", job)
    ws.cowfs("run", "--", "sh", "-c", "echo bad >f")
    for number in (1, 2):
        ws.sh(f"echo {number} >$OUT/tick; cat $OUT/tock")
        done(ws.client.undo())
    ws.sh("echo >$OUT/tick")
    assert texts(ws) == {"status": "2"}


def test_a_runs_protection_binds_what_it_left_running(ws, hook):
    ws.sh("echo keep >key")
    ws.mount().cowfs("run", "--protect", "key", "--", "sh", "-c", later("rm key; echo 1 >other"))
    release(ws)
    assert texts(ws) == {"key": "keep", "other": "1"}


def test_a_process_that_undone_work_left_running_is_named(ws, hook):
    ws.mount().client.checkpoint("base")
    ws.cowfs("run", "--", "sh", "-c", "echo 1 >f; sleep 300 >/dev/null 2>&1 & echo $! >$OUT/pid")
    pid = int((ws.out / "pid").read_text())
    try:
        ws.cowfs("run", "--", "touch", "g")
        assert done(ws.client.undo())["running"] == []
        assert ws.json("undo", "--dry-run")["running"] == [{"pid": pid, "command": "sleep 300", "turn": 1}]
        assert (
            f"process {pid} (sleep 300), which turn 1 started, is still" in ws.cowfs("restore", "base").stdout
        )
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("family", ["AF_UNIX", "AF_INET"])
def test_a_second_run_owns_what_the_first_runs_service_does_for_it(ws, hook, family):
    ws.sh("echo keep >key")
    harness = ["--", sys.executable, "-c", HARNESS, family]
    ws.mount().cowfs("run", *harness, "echo 1 >a")
    try:
        ws.cowfs("run", "--protect", "key", *harness, "echo 2 >b; rm key")
    finally:
        subprocess.run([*harness[1:], ""], check=True)
    second = ws.client.show(2)
    assert (kinds(second), [each["path"] for each in second["refused"]]) == ({"b": "added"}, ["key"])
    done(ws.client.undo())
    assert texts(ws) == {"a": "1", "key": "keep"}


def test_a_turn_that_the_service_marks_ends_with_the_run_that_asked_for_it(ws, hook):
    harness = ["--", sys.executable, "-c", HARNESS, "AF_UNIX"]
    ws.mount().cowfs("run", *harness, "true")
    try:
        ws.cowfs("run", *harness, "cowfs begin --session chat --pid $PPID; touch f")
        turns = ws.client.log(session="run-2")["turns"]
    finally:
        subprocess.run([*harness[1:], ""], check=True)
    assert [(turn["session"], bool(turn["ended"])) for turn in turns] == [("chat", True), ("run-2", True)]


def test_two_sessions_in_one_process_are_refused_unless_env_tells_them_apart(ws):
    ws.mount()
    with Client(ws.path, session="A") as one, Client(ws.path, session="B") as other:
        with one.turn(pid=os.getpid()):
            for claim in (other.begin, other.begin_step):
                with refused("busy"):
                    claim(pid=os.getpid())
        with one.turn(pid=os.getpid(), env="WHO=A") as a, other.turn(pid=os.getpid(), env="WHO=B") as b:
            ws.sh("WHO=A touch a; WHO=B touch b")
    assert [list(kinds(ws.client.show(turn["id"]))) for turn in (a, b)] == [["a"], ["b"]]
