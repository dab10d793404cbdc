"""What other processes change while an agent's command runs is named, and never silently kept."""

import sqlite3
from contextlib import closing

from agents.conftest import Hooks
from support.scenes import done, paths, running, texts


def named(result):
    return {entry["program"]: entry["paths"] for entry in result["meanwhile"]}


def test_an_undo_stops_at_a_turn_that_worked_only_through_another_process(ws):
    ws.sh("echo cells >book; echo 1 >server.log")
    ws.mount().cowfs("run", "--", "sh", "-c", "echo wanted >f")
    with running(ws, "pause"):
        ws.sh("sed -i s/cells/ruined/ book; echo 2 >>server.log; echo mine | tee 'my notes'")
    assert named(ws.client.show(2)) == {"sed": ["book"], "tee": ["my notes"]}
    for flags in ([], ["--force"], ["--count", "2"], ["--steps", "1"], ["2"]):
        assert paths(ws.json("undo", *flags, status=3)["conflicts"]) == ["book", "my notes"]
    assert "by sed: book" in ws.cowfs("undo", status=3).stdout
    for typed in ("preview", "undo"):
        assert 'by "sed": "book"' in ws.client.call("command", {"line": typed, "session": "run-2"})["text"]
    for entry in ws.client.show(2)["meanwhile"]:
        ws.sh(entry["command"])
    assert texts(ws) == {"book": "cells", "f": "wanted", "server.log": "1\n2"}
    done(ws.client.undo())
    assert "f" not in texts(ws)


def test_naming_an_earlier_turn_goes_past_such_a_turn_for_good(ws):
    ws.mount()
    for name in "ab":
        ws.cowfs("run", "--", "touch", name)
    with running(ws, "pause"):
        ws.sh("echo 1 >mine")
    done(ws.client.undo(2))
    done(ws.client.undo())
    assert texts(ws) == {"mine": "1"}


def test_a_save_stays_and_is_named_but_logs_and_caches_are_not(ws):
    with running(ws.mount(), "mkdir node_modules; echo 1 >node_modules/f; pause"):
        ws.sh("echo 1 | tee mine; echo 1 >>app.log; mkdir __pycache__; echo 1 >__pycache__/a.pyc")
    assert named(done(ws.client.undo())) == {"tee": ["mine"]}
    assert sorted(texts(ws)) == ["__pycache__/a.pyc", "app.log", "mine"]
    assert ws.client.log()["turns"][0]["programs"] == ["tee", "bash", "mkdir"]
    assert "(outside any agent's turn, by tee, bash, mkdir)" in ws.cowfs("log").stdout


def test_rows_that_a_server_deleted_make_the_undo_partial(ws):
    def execute(statement):
        with closing(sqlite3.connect(ws / "db", isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    execute("create table t as select 1 x")
    with running(ws.mount(), "echo 1 >schema; pause"):
        execute("delete from t")
    report = ws.json("undo", status=4)
    assert (paths(report["left"]), report["meanwhile"][0]["databases"]) == (["db"], ["db"])
    ws.sh(report["meanwhile"][0]["command"])
    assert execute("select x from t") == [(1,)]


def test_with_hooks_only_the_time_of_a_tool_call_counts(ws, monkeypatch):
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    hook, call = Hooks(ws.mount()), {"tool_name": "Bash", "tool_use_id": "1"}

    def change_from_outside(name):
        ws.sh(
            f"""setsid -f sh -c 'sleep 0.1; touch {name}; touch $OUT/{name}'
            until [ -e $OUT/{name} ]; do sleep 0.05; done"""
        )

    hook("UserPromptSubmit", prompt="look")
    change_from_outside("before")
    hook("PreToolUse", **call)
    change_from_outside("during")
    hook("PostToolUse", **call)
    change_from_outside("after")
    hook("Stop")
    (entry,) = ws.client.show(1)["meanwhile"]
    assert (entry["paths"], entry["command"]) == (["during"], "cowfs undo 2.2")
    assert ws.client.show("2.2")["programs"] == ["touch"]


def test_a_turn_that_left_only_a_cache_is_not_skipped_if_a_server_worked_for_it(ws):
    ws.sh("echo cells >book")
    ws.mount().cowfs("run", "--", "sh", "-c", "echo wanted >f")
    with running(ws, "mkdir __pycache__; echo 1 >__pycache__/a.pyc; pause"):
        ws.sh("sed -i s/cells/ruined/ book")
    assert named(ws.client.undo()) == {"sed": ["book"]}
    assert ws.client.undo()["outcome"] == "conflict"
    assert texts(ws) == {"book": "ruined", "f": "wanted"}
