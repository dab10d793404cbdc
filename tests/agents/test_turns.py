"""One prompt is one turn, and holds only the agent's work, however a harness's events stray or go missing.

Events are shaped as the documentation of Claude Code and the source of Gemini CLI give them.
"""

import json
import shlex
import subprocess
import time
from datetime import UTC, datetime

import pytest
from support.rigs import needs_root
from workspaces import COWFS

from cowfs.capture.turns.interrupts import HOOKS_SECONDS

NOTIFICATION = "<task-notification>\n<task-id>a1</task-id>\n<status>completed</status>\n</task-notification>"
INTERRUPTS = {
    "claude": {
        "type": "user",
        "message": {"content": [{"text": "[Request interrupted by user for tool use]"}]},
    },
    "gemini": {"type": "info", "content": "Request cancelled."},
}


def changed(ws, ref):
    return [change["path"] for change in ws.client.show(ref)["changes"]]


def turns(ws):
    """Oldest first, with None for the label of an unmarked one."""
    found = reversed(ws.client.log()["turns"])
    return [(turn["label"] if turn["marked"] else None, changed(ws, turn["id"])) for turn in found]


def steps(ws):
    return {step["label"]: changed(ws, step["id"]) for step in ws.client.show("last")["steps"]}


def running(*names, kind="subagent"):
    return {"background_tasks": [{"id": name, "type": kind, "status": "running"} for name in names]}


def call(name, tool="Bash", **arguments):
    return {"tool_name": tool, "tool_input": arguments or {"command": name}, "tool_use_id": name}


def test_background_subagents_stay_in_the_prompts_turn(ws, hook):
    ws.mount()
    hook("UserPromptSubmit", prompt="refactor", prompt_id="p1")
    hook.bash("touch a", prompt_id="p1")
    hook("PreToolUse", **call("slow"), agent_id="a1")
    hook("Stop", **running("a1", "a2"))
    ws.sh("touch b")
    hook("SubagentStop", agent_id="a1", **running("a2"))
    hook("UserPromptSubmit", prompt=NOTIFICATION, prompt_id="p2")
    hook.bash("touch c", prompt_id="p2")
    hook.bash("touch d", agent_id="a2")
    hook("Stop", **running())  # The second has ended, and its notification is queued.
    assert (turns(ws), ws.client.status()["open_turns"]) == ([("refactor", list("abcd"))], [])
    hook("UserPromptSubmit", prompt=NOTIFICATION, prompt_id="p3")
    hook.bash("touch e", prompt_id="p3")
    hook("Stop", **running())
    hook.bash("touch f", prompt_id="p3")  # Another Stop hook had it go on.
    hook("Stop", stop_hook_active=True)
    assert turns(ws) == [("refactor", list("abcdef"))]
    assert ws.client.log()["turns"][0]["counts"]["added"] == 6
    assert steps(ws) == {"slow": ["b"], **{f"touch {name}": [name] for name in "acdef"}}
    ws.client.undo()
    assert ws.tree() == {}
    hook("UserPromptSubmit", prompt=NOTIFICATION, prompt_id="p4")
    hook.bash("touch g", prompt_id="p4")
    assert turns(ws)[1:] == [("refactor", ["g"])]
    assert ws.client.check()["problems"] == []


def test_a_server_keeps_only_the_turn_that_started_it_open(ws, hook):
    ws.mount()
    for prompt, still_open in [("start the server", 1), ("next", 0), ("and next", 0)]:
        hook("UserPromptSubmit", prompt=prompt)
        hook("Stop", **running("server", kind="shell"))
        assert len(ws.client.status()["open_turns"]) == still_open


@pytest.mark.parametrize("sign", ["PermissionDenied", "PostToolBatch"])
def test_a_denied_call_is_closed_by_its_event_and_a_subagents_call_is_not(ws, hook, sign):
    ws.mount()
    hook("UserPromptSubmit", prompt="work")
    hook("PreToolUse", **call("the subagent's"), agent_id="sub")
    hook("PreToolUse", **call("denied"))
    fields = call("denied") if sign == "PermissionDenied" else {"tool_calls": [call("denied")]}
    assert hook(sign, **fields) is None
    ws.sh("touch a")
    assert steps(ws) == {"the subagent's": ["a"], "denied": []}


def test_a_call_with_no_closing_event_is_closed_by_the_next_unless_it_still_runs(ws, hook):
    ws.mount()
    hook("UserPromptSubmit", prompt="work", turn_id="t")
    hook("PreToolUse", **call("1", "Write", file_path=str(ws / "a")), turn_id="t")
    hook("PreToolUse", **call("denied"), turn_id="t")
    hook.bash("touch a", turn_id="t")
    ws.sh("touch later")
    hook("PreToolUse", **call("slow"), turn_id="t")
    with subprocess.Popen(["sh", "-c", "read line; touch c"], cwd=ws.path, stdin=subprocess.PIPE) as slow:
        hook.bash("touch b", turn_id="t")
        slow.communicate(b"\n")
    expected = {"Write a": [], "denied": [], "touch a": ["a"], "": ["later"], "slow": ["c"], "touch b": ["b"]}
    assert steps(ws) == expected


@pytest.mark.parametrize("harness", INTERRUPTS)
def test_what_the_person_runs_after_interrupting_a_call_is_not_undone(ws, hook, harness):
    def note(entry):
        with open(transcript, "a") as file:
            print(json.dumps({**entry, "timestamp": datetime.now(UTC).isoformat()}), file=file)

    transcript = ws.out / "transcript.jsonl"
    note(INTERRUPTS[harness])  # of an earlier prompt
    ws.mount()
    hook("UserPromptSubmit", prompt="work", transcript_path=str(transcript))
    hook("PreToolUse", **call("build"), transcript_path=str(transcript))
    note({"type": "user", "output": json.dumps(INTERRUPTS[harness])})
    script = "touch built; echo; read line; touch cleaned-up"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], cwd=ws.path, **pipes) as build:
        build.stdout.readline()
        time.sleep(0.05)
        note(INTERRUPTS[harness])
        build.communicate(b"\n")
    ws.sh("echo mine > notes")
    assert turns(ws) == [("work", ["built", "cleaned-up"]), (None, ["notes"])]
    ws.client.undo()
    assert ws.sh("ls") == "notes"


def test_a_command_that_no_call_announced_is_the_persons(ws, hook):
    ws.mount()
    hook("UserPromptSubmit", prompt="work")
    hook("PreToolUse", **call("background"))
    with subprocess.Popen(["sh", "-c", "read line; touch late"], cwd=ws.path, stdin=subprocess.PIPE) as job:
        hook("PostToolUse", **call("background"))
        time.sleep(HOOKS_SECONDS + 0.1)
        ws.sh("echo mine > notes")
        job.communicate(b"\n")
    (ws / "by-the-harness").touch()
    assert turns(ws) == [("work", ["by-the-harness", "late"]), (None, ["notes"])]
    hook.bash("true", "PostToolUseFailure", is_interrupt=True)
    assert [turn for turn in ws.client.status()["open_turns"] if turn["marked"]] == []


@needs_root
@pytest.mark.parametrize("opening", ["hook", "begin", "run"])
def test_an_agent_in_a_pid_namespace_claims_its_own_writes_and_no_others(ws, opening):
    ws.mount()
    event = json.dumps({"cwd": str(ws.path), "hook_event_name": "UserPromptSubmit", "prompt": "work"})
    work = "touch agents; echo; read line"
    script = {
        "hook": f"echo {shlex.quote(event)} | {COWFS} hook; {work}",
        "begin": f"{COWFS} begin --label work --pid $$ >/dev/null; {work}",
        "run": f"{COWFS} run --label work -- sh -c '{work}'",
    }[opening]
    (ws.out / "agent").write_text(script)
    # Inside, the agent is process 1, which outside is above everything.
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", ws.out / "agent"]
    with subprocess.Popen(command, cwd=ws.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        ws.sh("touch persons")
        assert turns(ws) == [("work", ["agents"]), (None, ["persons"])]
        agent.communicate(b"\n")


def test_the_person_is_told_once_that_a_known_workspace_is_unprotected(ws, hook, monkeypatch):
    ws.sh("mkdir src")
    ws.mount().unmount()
    told = hook("SessionStart", cwd=str(ws / "src"), timestamp="now")["systemMessage"]
    assert f"{ws.path} is not mounted" in told
    assert "`cowfs run -- gemini`" in told
    assert hook("UserPromptSubmit", prompt="x") is None
    assert "`cowfs run -- codex`" in hook("UserPromptSubmit", session_id="2", turn_id="t")["systemMessage"]
    assert hook("SessionStart", cwd=str(ws.out), session_id="3") is None
    hook("SessionEnd")
    assert "is not mounted" in hook("SessionStart", source="resume")["systemMessage"]
    monkeypatch.chdir(ws.path)
    ws.mount()
    assert "before it was mounted" in hook("PreToolUse", **call("mounted in mid-turn"))["systemMessage"]
    assert hook("UserPromptSubmit", prompt="x") is None
