"""Each change belongs to the session whose process tree made it."""

import os
import subprocess
import time

from support.scenes import done, kinds, refused, running, texts
from workspaces import eventually

from cowfs import Client


def work(ws):
    """The paths that each session changed."""
    found = {}
    for turn in ws.client.log(n=0)["turns"]:
        found.setdefault(turn["session"], set()).update(kinds(ws.client.show(turn["id"])))
    return {session: names for session, names in found.items() if names}


def test_two_agents_and_a_person_at_once(both):
    both.sh("echo 0 | tee a-old b-old mine-old")
    both.mount()
    with (
        running(both, "echo 1 >a; pause; echo 2 >>a; sh -c 'echo 1 >>a-old'", "--session", "A"),
        running(both, "mkdir b; pause; echo 1 >b/f; echo 1 1<>b-old", "--session", "B"),
    ):
        both.sh("echo mine | tee -a mine mine-old")
    assert work(both) == {"A": {"a", "a-old"}, "B": {"b", "b/f", "b-old"}, "": {"mine", "mine-old"}}
    done(both.client.undo(session="B"))
    assert texts(both) == {"a": "1\n2", "a-old": "0\n1", "b-old": "0", "mine": "mine", "mine-old": "0\nmine"}
    done(both.client.undo(session="A"))
    done(Client(both.path, session="B").redo())
    assert sorted(texts(both)) == ["a-old", "b-old", "b/f", "mine", "mine-old"]


def test_orphans_and_threads_belong_to_their_run(both):
    both.mount()
    script = f"""mkfifo {both.out}/finished
        (setsid env -i sh -c 'sleep 0.2; echo 1 >orphan; echo >{both.out}/finished' &)
        python3 -c 'import threading; threading.Thread(target=lambda: open("thread", "w").write("1")).start()'
        cat {both.out}/finished"""
    with both.client.turn():
        both.cowfs("run", "--session", "A", "--", "bash", "-ec", script)
        both.sh("echo 1 >plain")
    assert work(both) == {"A": {"orphan", "thread"}, "default": {"plain"}}


def test_an_orphan_that_outlives_its_run_is_not_taken_for_another_agent(ws):
    ws.mount().sh("mkfifo $OUT/go")
    ws.cowfs("run", "--session", "A", "--", "sh", "-c", f"(cat {ws.out}/go; echo 1 >late) >/dev/null 2>&1 &")
    with running(ws, "echo 1 >b; pause", "--session", "B"):
        ws.sh("echo >$OUT/go")
        eventually(lambda: texts(ws).get("late"))
    done(ws.client.undo(session="B"))
    assert texts(ws) == {"late": "1"}


def test_begin_with_a_pid_claims_that_tree_alone(ws):
    ws.mount()
    command = ["sh", "-c", "read _; sh -c 'echo 1 >claimed'"]
    with (
        subprocess.Popen(command, cwd=ws.path, stdin=subprocess.PIPE) as agent,
        Client(ws.path, session="A") as client,
        client.turn(pid=agent.pid),
    ):
        ws.sh("echo 1 >mine")
        agent.communicate(b"\n")
    assert work(ws) == {"A": {"claimed"}, "": {"mine"}}


def test_a_long_run_is_one_session_with_many_turns(ws):
    script = """cowfs begin --label one >&2; echo 1 >f
        cowfs begin --label two >&2; echo 2 >f; cowfs run --label tool -- sh -c 'echo 3 >f'; cowfs end >&2
        pause"""
    with running(ws.mount(), script, "--session", "A"):
        turns = {turn["label"]: turn for turn in ws.client.log(steps=True, session="A")["turns"]}
        assert "tool" in [step["label"] for step in turns["two"]["steps"]]
        assert turns["one"]["ended"]
        done(ws.client.undo())
        assert texts(ws) == {"f": "1"}


def test_an_open_turn_is_busy_while_it_writes_and_closed_once_idle(ws):
    ws.mount().client.begin()
    with open(ws / "f", "wb", 0) as file:
        file.write(b"1")
        with refused("busy"):
            ws.client.undo()
    time.sleep(1.1)
    assert ws.client.undo(dry_run=True)["outcome"] == "planned"
    assert ws.client.status()["open_turns"]
    done(ws.client.undo())
    assert (texts(ws), ws.client.status()["open_turns"]) == ({}, [])


def test_a_live_run_is_busy_unless_forced(ws):
    with running(ws.mount(), "echo 1 >f; pause; echo 2 >g"):
        time.sleep(1.1)
        assert ws.json("undo", status=3)["error"]["code"] == "busy"
        assert texts(ws) == {"f": "1"}
        done(ws.client.undo(force=True))
    assert texts(ws) == {"g": "2"}


def test_an_agent_undoes_its_own_step_from_inside_its_turn(ws):
    script = "echo 1 >f; cowfs step; echo 2 >f; cowfs undo --steps 1; test $(cat f) = 1; echo 3 >g"
    ws.mount().cowfs("run", "--", "bash", "-ec", script)
    assert texts(ws) == {"f": "1", "g": "3"}
    done(ws.client.undo())
    assert texts(ws) == {}


def test_a_shell_left_underneath_is_named_and_run_is_not_caught(ws):
    script = "read _; cowfs run -- sh -c 'echo 1 >f'"
    with subprocess.Popen(["bash", "-c", script], cwd=ws.path, stdin=subprocess.PIPE) as shell:
        bypassers = ws.mount().client.status()["bypassers"]
        shell.communicate(b"\n")
    assert shell.pid in [each["pid"] for each in bypassers]
    assert os.getpid() not in [each["pid"] for each in bypassers]
    assert kinds(ws.client.show("last")) == {"f": "added"}


def test_even_if_busy_undoes_a_live_run_but_overwrites_no_later_edit(ws):
    with running(ws.mount(), "echo 1 >f; echo 1 >g; pause"):
        assert "--even-if-busy" in ws.json("undo", status=3)["error"]["hint"]
        (ws / "g").write_text("mine")
        assert [each["path"] for each in ws.json("undo", "--even-if-busy", status=3)["conflicts"]] == ["g"]
        with refused("forbidden"):
            ws.client.undo(even_if_busy=True, skip_conflicts=True, agent="another")
        ws.client.undo(even_if_busy=True, skip_conflicts=True)
        assert texts(ws) == {"g": "mine"}
