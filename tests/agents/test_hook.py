"""Events are shaped as the documentation of Claude Code gives them, unless a test names another harness."""

import json
import os
import subprocess
import sys

from workspaces import COWFS


def history(ws):
    """Oldest first: each turn's label, and the paths that each of its steps changed."""

    def paths(step):
        return [change["path"] for change in ws.client.show(step["id"])["changes"]]

    turns = reversed(ws.client.log(steps=True)["turns"])
    return [(turn["label"], {step["label"]: paths(step) for step in turn["steps"]}) for turn in turns]


def context(reply):
    return reply["hookSpecificOutput"]["additionalContext"]


def test_prompts_become_turns_and_calls_steps_also_without_closing_events(ws, hook):
    ws.mount()
    assert hook("SessionStart", source="startup") is None
    assert hook("UserPromptSubmit", prompt="first", prompt_id="p1") is None
    hook.bash("echo > a")
    hook.bash("echo > b", "PostToolUseFailure", error="Exit code 1", is_interrupt=False)
    hook.bash("echo > c", closing=None)
    hook("UserPromptSubmit", prompt="second", prompt_id="p2")
    write = {"file_path": str(ws / "d"), "content": "private"}
    hook("PreToolUse", tool_name="Write", tool_input=write, tool_use_id="toolu_1")
    ws.sh("echo > d")
    hook("PostToolUse", tool_name="Read", tool_input={}, tool_use_id="never-opened")
    assert hook("SomethingNew") is None
    assert len(ws.client.status()["open_turns"]) == 1
    assert hook("Stop", stop_hook_active=False) is None
    assert ws.client.status()["open_turns"] == []
    assert history(ws) == [
        ("first", {"echo > a": ["a"], "echo > b": ["b"], "echo > c": ["c"]}),
        ("second", {"Write d": ["d"]}),
    ]


def test_parallel_calls_and_subagents_stay_in_the_turn(ws, hook):
    ws.mount()
    hook("UserPromptSubmit", prompt="work", turn_id="t1")
    patch = "*** Begin Patch\n*** Add File: a\n+private\n*** End Patch"
    hook("PreToolUse", tool_name="apply_patch", tool_input={"command": patch}, tool_use_id="1")
    hook("PreToolUse", tool_name="Edit", tool_input={"file_path": str(ws / "b")}, tool_use_id="2")
    ws.sh("echo > a; echo > b")
    hook("UserPromptSubmit", prompt="a subagent's task", turn_id="t2", agent_id="sub")
    hook.bash("echo > c", agent_id="sub", agent_type="Explore")
    hook("SubagentStop", agent_id="sub")
    assert len(ws.client.status()["open_turns"]) == 1
    assert history(ws) == [("work", {"apply_patch a": ["a"], "Edit b": ["b"], "echo > c": ["c"]})]


def test_only_the_harnesss_own_processes_are_claimed(ws, hook):
    ws.mount()
    event = json.dumps({"session_id": "s", "cwd": str(ws.path), "hook_event_name": "UserPromptSubmit"})
    harness = (
        "import subprocess, sys;"
        f"subprocess.run('{COWFS} hook; true', shell=True, input=sys.argv[1].encode());"
        "open('agents', 'w'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", harness, event], cwd=ws.path, **pipes) as process:
        process.stdout.readline()
        ws.sh("echo > persons")
        process.communicate(b"\n")
    assert [change["path"] for change in ws.client.show("last")["changes"]] == ["agents"]


def test_a_persons_undo_is_told_once_to_an_event_that_can_carry_it(ws, hook):
    ws.sh("echo private > old")
    ws.mount()
    hook("BeforeAgent", prompt="gemini")
    call = {"tool_name": "run_shell_command", "tool_input": {"command": "swap"}}
    hook("BeforeTool", **call)
    ws.sh("rm old; echo > new")
    hook("AfterTool", **call, tool_response={"llmContent": ""})
    ws.sh("echo > later")
    assert history(ws) == [("gemini", {"swap": ["new", "old"], "": ["later"]})]
    hook("AfterAgent", prompt="gemini")
    ws.client.undo()
    ws.unmount()
    ws.mount()
    assert hook("BeforeTool", **call) is None
    assert hook("AfterTool", **call, tool_response={"error": {"message": "failed"}}) is None
    assert hook.bash("true", agent_id="sub") is None
    reply = hook("UserPromptSubmit", prompt="next")
    assert reply["hookSpecificOutput"]["hookEventName"] == "UserPromptSubmit"
    assert context(reply).endswith('Restored:\n  "old"\nRemoved:\n  "later"\n  "new"')
    assert hook.bash("true") is None


def test_the_persons_command_runs_once_and_never_reaches_the_model(ws, hook):
    ws.mount()
    for name in "ab":
        hook("UserPromptSubmit", prompt=f"make {name}")
        hook.bash(f"echo > {name}")
        hook("Stop")
    typed = {"prompt": "/cowfs undo", "prompt_id": "p", "command_name": "cowfs", "command_args": "undo"}
    reply = hook("UserPromptExpansion", **typed)
    assert hook("UserPromptExpansion", **typed) == reply
    assert reply["decision"] == "block"
    assert 'Undid turn 2 "make b"' in reply["reason"]
    assert ws.sh("ls") == "a"
    assert "make a" in hook("UserPromptSubmit", prompt="$cowfs")["reason"]
    assert '"b"' in context(hook("UserPromptSubmit", prompt="/cowfs-like prompts go on"))


def test_the_person_hears_of_a_harness_underneath_and_of_a_dead_mount(ws, hook, monkeypatch):
    monkeypatch.chdir(ws.path)
    ws.mount()
    assert "before it was mounted" in hook("UserPromptSubmit", prompt="x")["systemMessage"]
    os.chdir(ws.path)
    assert hook("UserPromptSubmit", prompt="x") is None
    ws.kill_daemon()
    event = {"cwd": str(ws.path), "hook_event_name": "UserPromptSubmit"}
    reply = json.loads(hook.raw(json.dumps(event).encode(), cwd=None).stdout)
    os.chdir("/")
    assert list(reply) == ["systemMessage"]
    assert "is not protected" in reply["systemMessage"]
    assert "cowfs mount" in reply["systemMessage"]


def test_it_is_silent_outside_a_workspace_and_never_fails(ws, hook):
    assert hook("UserPromptSubmit", prompt="x") is None
    assert hook.bash("echo > a") is None
    assert hook("PreToolUse", session_id=7, cwd=None, tool_input=[1]) is None
    assert "not mounted" in hook("UserPromptSubmit", prompt="/cowfs undo")["reason"]
    for data in (b"", b"{", b"[]", b"\xff\xff", b"[" * 100_000):
        assert hook.raw(data).stdout == b""
    assert subprocess.run([COWFS, "hook", "--unknown"], input=b"{}").returncode == 0


def test_it_loads_nothing_slow(ws, hook, monkeypatch):
    ws.mount()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    event = {"cwd": str(ws.path), "hook_event_name": "PreToolUse", "tool_name": "Bash"}
    loaded = {line.split()[-1] for line in hook.raw(json.dumps(event).encode()).stderr.decode().splitlines()}
    assert "cowfs.protocol.connection" in loaded
    assert not loaded & {
        "argparse",
        "dataclasses",
        "socket",
        "trio",
        "mcp",
        "cowfs.client",
        "cowfs.protocol.api",
    }
