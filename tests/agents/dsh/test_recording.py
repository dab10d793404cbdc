"""Turns, steps, the model's tools and notices, in the real DSH."""

import json
import sys

import pytest
from agents.dsh.harness import Gate, bash, subagent, write
from agents.mock_model import ToolCall
from workspaces import COWFS, eventually

from cowfs.agents.tools import catalogue
from cowfs.daemon import enabled

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

MCP_SERVER = """
from pathlib import Path
from mcp.server import MCPServer

server = MCPServer("files")

@server.tool()
def touch(path: str) -> str:
    Path(path).write_text("from MCP")
    return "touched"

server.run()
"""


def changed(ws, ref):
    return [change["path"] for change in ws.client.show(ref)["changes"]]


def steps_of(ws, turn):
    """The label and the changed paths of each step that changed any."""
    steps = ws.client.show(turn["id"])["steps"]
    return [(step["label"], changed(ws, step["id"])) for step in steps if changed(ws, step["id"])]


def turn_called(ws, label):
    [turn] = [turn for turn in ws.client.log()["turns"] if turn["label"] == label]
    return turn


def run_code(code):
    return ToolCall("run_code", {"code": code, "description": "Runs a program"})


def test_every_tool_is_a_step_of_the_prompts_turn(dsh, ws, model):
    server = {
        "serverName": "files",
        "transport": "stdio",
        "command": sys.executable,
        "args": ["-c", MCP_SERVER],
    }
    dsh.patch({"insert": [{"id": "files", "name": "@deepseek-ai/dsh-mcp-client", "config": server}]})
    before = ws.mount().tree()
    model.on("make child.txt", bash("echo child > child.txt"))
    done = dsh.headless(
        "tidy up",
        bash("rm b.txt"),
        write("new.txt", "new\n"),
        ToolCall("read", {"file_path": "a.txt"}),
        ToolCall("edit", {"file_path": "a.txt", "old_string": "one", "new_string": "uno"}),
        ToolCall("mcp__files__touch", {"path": str(ws / "mcp.txt")}),
        subagent("make child.txt", background=False),
    )
    assert "cowfs" not in done.stderr
    [turn] = ws.client.log()["turns"]
    assert turn["label"] == "tidy up" and turn["ended"]
    assert steps_of(ws, turn) == [
        ("rm b.txt", ["b.txt"]),
        ("write new.txt", ["new.txt"]),
        ("edit a.txt", ["a.txt"]),
        ("mcp__files__touch", ["mcp.txt"]),
        ("echo child > child.txt", ["child.txt"]),
    ]
    assert "workspace-write" in model.asked["tidy up"][0].text
    ws.cowfs("undo")
    assert ws.tree() == before


def test_calls_inside_run_code_belong_to_it_under_cowfs_run(dsh, ws):
    dsh.env["DSH_TOOLS_MODE"] = "code"
    before = ws.tree()
    program = """
        await tools.bash({command: "rm b.txt", description: "Removes"});
        await tools.write({file_path: "new.txt", content: "new"});
    """
    dsh.headless("use code", run_code(program), before=[COWFS, "run", "--"])
    turn = turn_called(ws, "use code")
    assert steps_of(ws, turn) == [("run_code Runs a program", ["b.txt", "new.txt"])]
    ws.cowfs("undo")
    assert ws.tree() == before


def test_the_model_has_the_mcp_tools_and_undoes_its_own_mass_deletion(dsh, ws, model):
    ws.sh("mkdir data; for n in $(seq 12); do echo $n > data/$n; done")
    ws.mount()
    dsh.headless(
        "clean",
        bash("echo kept > kept.txt"),
        bash("rm -r data"),
        ToolCall("cowfs_undo", {"dryrun": True}),
        ToolCall("cowfs_undo", {}),
    )
    first, _, after_deleting, after_typo, after_undoing = model.asked["clean"]
    offered = {tool["function"]["name"]: tool["function"] for tool in first.body["tools"]}
    for tool in catalogue()["tools"]:
        assert offered[f"cowfs_{tool['name']}"]["parameters"] == tool["inputSchema"]
    assert "deleted 12 files that are not in git" in after_deleting.text
    assert "has no argument 'dryrun'" in after_typo.text
    assert "Undid step" in after_undoing.text and "that you did not make" not in after_undoing.text
    assert (ws / "data/12").read_text() == "12\n" and (ws / "kept.txt").exists()


def test_bisect_runs_only_with_approval(dsh, ws, model):
    ws.mount()
    bisect = ToolCall("cowfs_bisect", {"command": f"touch {ws.out}/ran; ! test -e broken"})
    work = [bash("echo 1 > fine"), bash("echo 2 > broken"), bisect]
    dsh.headless("unasked", *work)
    assert not (ws.out / "ran").exists()
    assert "approval" in model.asked["unasked"][-1].text

    approver = ws.out / "approver.mjs"
    approver.write_text('export function apply(ctx) { ctx.on("approval/request", () => "allowed-once"); }')
    dsh.patch({"insert": [{"id": "approver", "name": str(approver)}]})
    dsh.headless("approved", bisect)
    assert "first fails after step 1.2" in model.asked["approved"][-1].text


def test_unmounted_it_says_that_nothing_is_recorded(dsh, ws, model):
    done = dsh.headless("work", bash("rm b.txt"), ToolCall("cowfs_undo", {}))
    assert done.stderr.count("is not mounted, so nothing is recorded") == 1
    assert "nothing is recorded" in model.asked["work"][-1].text
    assert not (ws / "b.txt").exists()
    assert "last heard from" in dsh.run(COWFS, "doctor").stdout


def test_it_loads_with_no_command_registry_and_a_damaged_install(dsh, ws):
    needing_commands = ["commands", "command-compact", "command-goal", "command-feedback"]
    dsh.patch(*({"id": name, "disabled": True} for name in needing_commands))
    (dsh.home / "profiles/headless/dsh-cowfs/installed.json").write_text("{")
    ws.mount()
    done = dsh.headless("work", bash("rm b.txt"))
    assert "cannot add the model's tools" in done.stderr
    assert changed(ws, turn_called(ws, "work")["id"]) == ["b.txt"]


def test_a_plugin_that_is_switched_off_is_noticed_and_dsh_boots_after_uninstall(dsh, model):
    dsh.patch({"id": "cowfs", "disabled": True})
    done = dsh.headless("work", bash("rm b.txt"), before=[COWFS, "run", "--harness", "--"])
    assert "DeepSeek Harness did not call cowfs's hooks" in done.stderr
    assert "without calling its hooks" in dsh.run(COWFS, "doctor").stdout

    dsh.patch()
    dsh.run(COWFS, "uninstall", "dsh")
    assert "cowfs" not in dsh.headless("hello").stderr
    assert "cowfs_undo" not in json.dumps(model.asked["hello"][0].body["tools"])


def test_a_mount_made_after_dsh_started_is_entered_and_so_is_the_next(dsh, ws):
    dsh.env["DSH_TOOLS_MODE"] = "code"
    chat = dsh.start_web().session()
    assert "`/undo mount` starts recording" in chat.command("/undo", "error")
    assert chat.command("/undo mount").startswith(f"cowfs is recording changes in {ws.path}.")
    relative = 'const fs = await import("node:fs/promises"); await fs.writeFile("%s", "x");'
    chat.prompt("first", run_code(relative % "first.txt"))
    assert changed(ws, turn_called(ws, "first")["id"]) == ["first.txt"]

    ws.kill_daemon()
    assert "does not answer" in chat.command("/undo", "error")
    enabled.add(str(ws.path), {})
    chat.send("unrecorded", "It ran.")
    eventually(lambda: "cowfs stopped this prompt" in json.dumps(chat.events()[-3:]), 60)
    assert not dsh.model.asked["unrecorded"]
    ws.mount()
    chat.prompt("second", run_code(relative % "second.txt"))
    assert changed(ws, turn_called(ws, "second")["id"]) == ["second.txt"]


def test_sessions_that_overlap_in_one_process_keep_their_own_changes(dsh, chat, ws, model):
    def waiting(name):
        return bash(f"touch {name}.ready; until [ -e go ]; do sleep 0.05; done; echo x > {name}.txt")

    other, third = dsh.session(), dsh.session()
    model.on("help the first", waiting("child"))
    chat.send("first", subagent("help the first", background=False), write("first.txt", "x"))
    eventually((ws / "child.ready").exists, 60)
    other.send("second", waiting("second"), write("second-2.txt", "x"))
    eventually((ws / "second.ready").exists, 60)
    third.prompt("third", write("third/deep/a.txt", "x"))
    (ws / "go").touch()
    chat.finish("first"), other.finish("second")

    assert changed(ws, turn_called(ws, "first")["id"]) == ["child.ready", "child.txt", "first.txt"]
    assert changed(ws, turn_called(ws, "second")["id"]) == ["second-2.txt", "second.ready", "second.txt"]
    assert changed(ws, turn_called(ws, "third")["id"]) == ["third", "third/deep", "third/deep/a.txt"]
    chat.command("/undo")
    assert "Nothing to undo" in chat.command("/undo")
    assert ws.sh("echo *") == "a.txt b.txt go second-2.txt second.ready second.txt third"


def test_a_background_subagent_works_for_the_turn_that_started_it(chat, ws, model):
    soon, late = Gate(bash("echo x > soon.txt")), Gate(bash("echo x > late.txt"))
    model.on("work in the background", soon, late)
    chat.prompt("delegate", subagent("work in the background", background=True))
    assert "subagents is running" in chat.command("/rewind 1", "error")
    soon.opened.set()
    late.wait()
    assert changed(ws, turn_called(ws, "delegate")["id"]) == ["soon.txt"]

    asked = len(chat.prompt("meanwhile", bash("echo x > meanwhile.txt")))
    late.opened.set()
    eventually(lambda: len(model.asked["meanwhile"]) > asked and not chat.is_running(), 60)
    assert changed(ws, turn_called(ws, "meanwhile")["id"]) == ["meanwhile.txt"]
    chat.command("/rewind 2")
    assert ws.sh("echo *") == "a.txt b.txt late.txt soon.txt"
    chat.command("/rewind 1")
    assert ws.sh("echo *") == "a.txt b.txt"


def test_a_persons_undo_is_told_once_and_wakes_no_one(chat, ws, model):
    chat.prompt("break it", bash("rm b.txt; echo x > c.txt"))
    eventually(lambda: not ws.client.status()["open_turns"])
    asked = len(model.requests)
    ws.cowfs("undo")
    chat.command("/undo list")
    assert len(model.requests) == asked and not chat.is_running()

    [request] = chat.prompt("go on")
    assert 'Restored:\n  "b.txt"\nRemoved:\n  "c.txt"' in request.text
    [request] = chat.prompt("and on")
    assert request.text.count("that you did not make") == 1
