"""The hook's handling of harnesses by their entries in the table, and its refusal of unrecorded prompts."""

import json
import subprocess

from workspaces import COWFS

from cowfs.daemon import enabled


def send(harness, **event):
    line = [COWFS, "hook", "--harness", harness]
    done = subprocess.run(line, input=json.dumps(event), cwd="/", capture_output=True, text=True, check=True)
    assert not done.stderr
    return json.loads(done.stdout or "{}")


def test_cursors_events_and_replies_have_their_own_spelling(ws):
    def cursor(name, **fields):
        common = {"conversation_id": "c", "generation_id": "g", "workspace_roots": [str(ws.path)]}
        return send("cursor", hook_event_name=name, **common, **fields)

    ws.sh("echo mine >f")
    ws.mount()
    call = {"tool_name": "Shell", "tool_input": {"command": "rm f"}, "tool_use_id": "1"}
    cursor("beforeSubmitPrompt", prompt="tidy")
    cursor("preToolUse", **call)
    ws.sh("rm f")
    cursor("postToolUse", **call)
    cursor("stop")
    [turn] = ws.client.log(steps=True)["turns"]
    assert (turn["label"], turn["session"], turn["steps"][0]["label"]) == ("tidy", "c", "rm f")
    assert cursor("beforeSubmitPrompt", prompt="$cowfs undo")["continue"] is False
    assert ws.sh("cat f") == "mine"
    assert '"f"' in cursor("sessionStart")["additional_context"]


def test_copilot_hears_of_an_undo_through_claudes_project_hooks_unless_it_has_its_own(ws):
    event = {"session_id": "s", "cwd": str(ws.path), "timestamp": "now"}
    ws.mount()
    send("claude", hook_event_name="UserPromptSubmit", prompt="work", **event)
    ws.sh("touch f")
    send("claude", hook_event_name="Stop", **event)
    ws.client.undo()
    assert send("claude", hook_event_name="UserPromptSubmit", prompt="more", **event) == {}
    assert '"f"' in send("claude", hook_event_name="PostToolUse", **event)["additionalContext"]
    ws.cowfs("install", "copilot")
    assert send("claude", hook_event_name="UserPromptSubmit", prompt="$cowfs list", **event) == {}


def test_a_projects_hooks_succeed_for_a_colleague_who_lacks_cowfs(ws):
    ws.cowfs("install", "claude", "--project")
    [group] = json.loads((ws / ".claude/settings.json").read_text())["hooks"]["PreToolUse"]
    line = ["/bin/sh", "-c", group["hooks"][0]["command"]]
    assert subprocess.run(line, env={"PATH": "/nowhere"}, capture_output=True).returncode == 0


def test_an_unrecorded_prompt_is_refused_only_in_an_enabled_workspace(ws, monkeypatch):
    def prompt():
        return send("codex", hook_event_name="UserPromptSubmit", prompt="go", cwd=str(ws.path))

    monkeypatch.chdir(ws.path)
    assert "decision" not in prompt()
    enabled.add(str(ws.path), {})
    assert f'`cowfs mount {ws.path} && cd "$PWD" && codex`' in prompt()["reason"]
    ws.mount()
    assert prompt()["decision"] == "block"
    assert ws.client.status()["open_turns"] == []
    monkeypatch.chdir("/")
    assert prompt() == {}
    ws.kill_daemon()
    assert "daemon is gone" in prompt()["reason"]
