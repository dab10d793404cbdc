import os

import anyio
import mcp
import pytest
from workspaces import COWFS

from cowfs.agents.wording import MAX_TEXT


@pytest.fixture
def tool(ws):
    def call(name, fails=False, /, **arguments):
        answer = ws.client.call("tool", {"name": name, "arguments": arguments, "session": "agent"})
        assert answer["is_error"] == fails, answer["text"]
        return answer["text"]

    return call


def test_undo_takes_back_steps_refs_and_paths(ws, steps, tool):
    ws.mount()
    turn = steps("touch a", "touch b c", "touch d", "touch e", "touch f", "true")
    assert "nothing was changed" in tool("undo", dry_run=True)
    assert ws.sh("echo *") == "a b c d e f"
    assert 'remove "f"' in tool("undo")
    tool("undo", steps=2)
    assert ws.sh("echo *") == "a b c"
    tool("redo")
    tool("undo", ref=f"{turn}.1")
    tool("undo", paths=["b"])
    assert ws.sh("echo *") == "c d e"


def test_restore_previews_unless_applied(ws, steps, tool):
    ws.mount()
    steps("touch a")
    tool("checkpoint", name="safe")
    steps("rm a", "touch b")
    assert "exists" in tool("checkpoint", True, name="safe")
    assert "apply true" in tool("restore", ref="safe")
    assert ws.sh("ls") == "b"
    tool("restore", ref="safe", apply=True)
    assert ws.sh("ls") == "a"


def test_a_model_cannot_overwrite_a_persons_edit(ws, steps, tool):
    ws.mount()
    turn = steps("echo agent > shared; echo agent > own")
    ws.client.call("end", {"session": "agent"})
    ws.sh("echo person > shared")
    persons = ws.client.log()["turns"][0]["id"]
    before = ws.tree()
    assert '"shared"' in tool("undo", True)
    assert "no argument 'force'" in tool("undo", True, force=True)
    assert "a person" in tool("undo", True, ref=persons)
    assert "a person" in tool("restore", True, ref=turn, apply=True)
    assert "no tool" in tool("quarantine.purge", True)
    for bad in (
        {"dryrun": True},
        {"dry_run": "false"},
        {"steps": 0},
        {"paths": "own"},
        {"ref": 1, "steps": 1},
    ):
        tool("undo", True, **bad)
    assert ws.tree() == before
    tool("restore", ref=turn, paths=["own"], apply=True)
    assert ws.sh("ls; cat shared") == "shared\nperson"

    steps("rm shared")
    ws.client.call("end", {"session": "agent"})
    ws.client.undo()
    assert "a person" in tool("redo", True)
    assert ws.sh("cat shared") == "person"


def test_output_is_bounded_and_holds_no_secrets(ws, steps, tool):
    ws.mount()
    turn = steps("echo API_KEY=hunter2 > .env; printf 'caf\\xe9\\n' > plain", label="use token: hunter2")
    texts = [tool("diff", ref=turn), tool("show", ref=turn), tool("log"), tool("undo", dry_run=True)]
    assert "+caf" in texts[0].encode().decode()
    assert '".env"' in texts[0]
    assert "hunter2" not in "".join(texts)
    turn = steps("for i in $(seq 120); do seq 500 > file$i; done; seq 100000 > big")
    assert "and 71 more; pass offset 50" in tool("show", ref=turn)
    page = tool("diff", ref=turn)
    assert len(page) <= MAX_TEXT
    assert "pass offset" in page


def test_the_mcp_server_serves_its_parents_session_and_lets_the_mount_go(ws):
    ws.sh("echo precious > a")
    ws.mount()
    ws.client.call("begin", {"session": "harness", "pid": os.getpid(), "label": "oops"})
    ws.sh("rm a")
    ws.client.call("step", {"session": "harness", "label": "the call of undo"})

    async def converse():
        server = mcp.StdioServerParameters(command=COWFS, args=["mcp"], cwd=ws.path, env=dict(os.environ))
        async with mcp.Client(server) as client:
            hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
            assert {name for name in hints if hints[name].read_only_hint} == {
                "log",
                "show",
                "diff",
                "blame",
                "status",
            }
            assert {name for name in hints if hints[name].destructive_hint} == {
                "undo",
                "restore",
                "redo",
                "bisect",
            }
            assert not (await client.call_tool("undo")).is_error
            assert ws.sh("cat a") == "precious"
            assert (await client.call_tool("show", {"ref": "99"})).is_error
            ws.unmount()
            assert "not recording" in (await client.call_tool("status")).content[0].text
            assert "oops" in (await client.call_tool("log")).content[0].text

    anyio.run(converse)


def test_blame_names_steps_and_keeps_secrets(ws, steps, tool):
    ws.sh("echo old > f")
    ws.mount()
    turn = steps("echo mine >> f; echo KEY=hunter2 > .env", "seq 200 >> f")
    text = tool("blame", path="f")
    assert "No step (older than the history):\n  1: old\n" in text
    assert f'step {turn}.1 "echo *** >> f; echo KEY=***' in text and "(yours):\n  2: mine" in text
    assert "pass line 101" in text
    assert tool("blame", path="f", line=202).endswith("202: 200")
    assert "hunter2" not in text + tool("blame", True, path=".env")


def test_bisect_runs_under_the_mcp_server_and_never_in_the_daemon(ws, steps, tool):
    ws.mount()
    turn = steps("echo fine > f", "echo BUG >> f", "echo more >> f")
    assert "never" in tool("bisect", True, command=f"touch {ws.out}/ran")
    assert not (ws.out / "ran").exists()
    command = f"grep PPid /proc/$PPID/status >> {ws.out}/above; ! grep -s BUG f"

    async def converse():
        server = mcp.StdioServerParameters(command=COWFS, args=["mcp"], cwd=ws.path, env=dict(os.environ))
        async with mcp.Client(server) as client:
            [hints] = [
                each.annotations for each in (await client.list_tools()).tools if each.name == "bisect"
            ]
            assert hints.open_world_hint
            assert (await client.call_tool("bisect", {"command": "true"})).is_error
            return (await client.call_tool("bisect", {"command": command})).content[0].text

    text = anyio.run(converse)
    assert f"first fails after step {turn}.2" in text and 'where it failed: "BUG"' in text
    assert set((ws.out / "above").read_text().split()) == {"PPid:", str(os.getpid())}
