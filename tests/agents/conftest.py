import json
import subprocess

import pytest
from workspaces import COWFS


class Hooks:
    """Sends events as a harness does: through `sh -c`, from this process, which acts as the harness."""

    def __init__(self, ws):
        self.ws = ws

    def raw(self, data, **options):
        options = {"cwd": "/", "capture_output": True, "timeout": 60, **options}
        done = subprocess.run(["sh", "-c", f"{COWFS} hook; exit $?"], input=data, **options)
        assert done.returncode == 0
        return done

    def __call__(self, name, **fields):
        common = {"session_id": "abc123", "transcript_path": "/t.jsonl", "cwd": str(self.ws.path)}
        done = self.raw(json.dumps({**common, "hook_event_name": name, **fields}).encode())
        assert not done.stderr
        return json.loads(done.stdout) if done.stdout else None

    def bash(self, command, closing="PostToolUse", **fields):
        """One call of Claude Code's shell tool. Returns the reply to its closing event."""
        call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": f"toolu {command}"}
        self("PreToolUse", **call, **fields)
        self.ws.sh(command)
        return closing and self(closing, **call, tool_response={"stdout": ""}, **fields)


@pytest.fixture
def hook(ws, monkeypatch):
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    return Hooks(ws)


@pytest.fixture
def steps(ws):
    """Runs each script as one step of a new turn of the session `agent`, which is left open."""

    def run(*scripts, label="work"):
        turn = ws.client.call("begin", {"session": "agent", "label": label})
        for script in scripts:
            ws.client.call("step", {"session": "agent", "label": script, "key": script})
            ws.sh(script)
            ws.client.call("end", {"session": "agent", "key": script})
        return turn["id"]

    return run
