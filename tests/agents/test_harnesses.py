"""The harnesses themselves, on a real mount."""

import shutil
import subprocess
from pathlib import Path

import pytest
from agents.harnesses import Codex, Copilot, Gemini, Opencode, Opencode2, Qwen
from agents.mock_model import MockModel, ToolCall
from workspaces import eventually

import cowfs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
STALE = "changed on disk through an undo or restore"


@pytest.fixture
def model():
    with MockModel() as model:
        yield model


@pytest.fixture(autouse=True)
def project(ws):
    ws.sh("mkdir src; for i in $(seq 12); do echo contents-$i > src/$i.py; done; echo mine > notes.txt")


def turns_labelled(ws, label):
    return [turn for turn in ws.client.log(steps=True)["turns"] if turn["label"] == label]


def changing_steps(turn):
    return [(step["label"], step["counts"]) for step in turn["steps"] if any(step["counts"].values())]


def counts(added=0, modified=0, deleted=0):
    return {"added": added, "modified": modified, "deleted": deleted}


@pytest.mark.parametrize("kind", [Codex, Gemini, Opencode, Opencode2, Qwen, Copilot])
def test_delete_undo_notice_and_the_models_own_undo(kind, ws, model, request):
    before = ws.tree()
    agent = kind(ws, model)
    request.addfinalizer(agent.stop)

    requests = agent.prompt(
        "tidy up", agent.shell("rm -r src; false"), agent.shell("echo new > new.txt"), "Tidied."
    )
    assert not (ws / "src").exists()
    [turn] = turns_labelled(ws, "tidy up")
    assert changing_steps(turn) == [
        ("rm -r src; false", counts(deleted=13)),
        ("echo new > new.txt", counts(added=1)),
    ]
    step = next(step["id"] for step in turn["steps"] if step["label"] == "rm -r src; false")
    assert f"step {step} deleted 12 files" in requests[1].text

    ws.cowfs("undo")
    assert ws.tree() == before

    calls = [agent.shell("echo kept > kept.txt"), agent.shell("rm notes.txt"), agent.tool("undo")]
    requests = agent.prompt("try again", *calls, "Fixed.")
    assert STALE in requests[0].text
    assert '"src/1.py"' in requests[0].text.partition(STALE)[2]
    assert "contents-1" not in requests[0].text
    assert 'bring back "notes.txt"' in requests[-1].text
    assert requests[-1].text.count(STALE) == 1
    assert ws.sh("cat notes.txt kept.txt") == "mine\nkept"

    asked = len(model.requests)
    agent.command("undo")
    assert ws.tree() == before
    assert len(model.requests) == asked


def test_opencodes_subagents_and_failed_tools_stay_in_the_turn(ws, model):
    agent = Opencode(ws, model)
    task = ToolCall(
        "task", {"description": "help", "prompt": "a subagent's task", "subagent_type": "general"}
    )
    failing = ToolCall("edit", {"filePath": str(ws / "missing"), "oldString": "a", "newString": "b"})
    writes = [ToolCall("write", {"filePath": str(ws / name), "content": name}) for name in "ab"]
    seen = {}

    def look(request):
        seen["failed"] = eventually(lambda: ws.client.log(steps=True)["turns"][0]["steps"][0]["ended"])
        return task

    agent.prompt("delegate", failing, look, agent.shell("rm notes.txt"), "Helped.", writes, "Done.")
    assert seen["failed"]
    assert turns_labelled(ws, "a subagent's task") == []
    [turn] = turns_labelled(ws, "delegate")
    assert sorted(changing_steps(turn)) == [
        ("rm notes.txt", counts(deleted=1)),
        ("write a", counts(added=1)),
        ("write b", counts(added=1)),
    ]


def test_a_patch_through_codexs_shell_is_labelled_with_its_files(ws, model):
    agent = Codex(ws, model)
    patch = "apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: a\n+private\n*** End Patch\nEOF"
    agent.prompt("patch", agent.shell(patch), "Done.")
    [turn] = turns_labelled(ws, "patch")
    assert changing_steps(turn) == [("apply_patch a", counts(added=1))]


def test_opencodes_plugin_warns_of_an_unprotected_workspace_and_never_throws(ws):
    script = """
        const { default: plugin } = await import(process.argv[1]);
        const showToast = async ({ body }) => console.log(body.message);
        const client = { session: { get: async () => ({ data: {} }) }, tui: { showToast } };
        const hooks = await plugin.server({ client, directory: process.argv[2] });
        const parts = [{ id: "prt_1", type: "text", text: "hello" }];
        await hooks["chat.message"]({ sessionID: "s" }, { message: { id: "m" }, parts });
    """
    plugin = shutil.copy(Path(cowfs.__file__).parent / "agents/opencode.js", ws.out / "plugin.mjs")

    def warnings(cwd):
        command = ["node", "--input-type=module", "-e", script, plugin, ws.path]
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout

    assert warnings(ws.path) == ""
    ws.mount()
    assert warnings(ws.path) == ""
    assert "before it was mounted" in warnings(ws.under)
    ws.kill_daemon()
    assert "`cowfs mount` clears a dead mount" in warnings("/")
