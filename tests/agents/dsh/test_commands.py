"""/undo and /rewind, typed into the real DSH."""

import signal

import pytest
from agents.dsh.harness import Gate, Session, bash, write
from agents.mock_model import ToolCall
from workspaces import COWFS, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

RIVAL = """
export const inject = ["commands"];
export async function apply(ctx) {
  await new Promise((resolve) => setTimeout(resolve, 500));
  const handler = () => ({ kind: "success", text: "rival" });
  for (const name of ["undo", "rewind"]) ctx.commands.register({ name, description: "Another", handler });
}
"""


def three_turns(chat, ws):
    """Returns the tree before each."""
    trees = []
    for prompt, *calls in [
        ("first wish", bash("echo 1 >> a.txt")),
        ("second wish", bash("rm b.txt"), write("c.txt", "three\n")),
        ("third wish", bash("echo 3 >> a.txt; echo x > d.txt")),
    ]:
        trees.append(ws.tree())
        chat.prompt(prompt, *calls, f"Granted the {prompt}.")
    return trees


def test_undo_lists_previews_undoes_and_redoes(chat, ws):
    trees = three_turns(chat, ws)
    after = ws.tree()
    listing = chat.command("/undo list")
    assert 'turn 2 +1 ~0 -1 "second wish"' in listing and '"rm b.txt"' in listing
    assert 'remove "d.txt"' in chat.command("/undo preview")
    assert ws.tree() == after

    for line, files in [
        ("/undo", "a.txt c.txt"),
        ("/undo 2", "a.txt b.txt d.txt"),
        ("/undo steps 2", "a.txt"),
        ("/undo file d.txt", "a.txt c.txt"),
    ]:
        chat.command(line)
        assert ws.sh("echo *") == files, line
        chat.command("/undo redo")
        assert ws.tree() == after, line

    assert "nothing was changed" in chat.command("/undo 1", "error")
    assert "`/undo help`" in chat.command("/undo everything", "error")
    usage = chat.command("/undo help")
    assert "/undo purge" in usage and "/undo undo" not in usage
    chat.command("/undo turns 3")
    assert ws.tree() == trees[0]


def test_purge_asks_first_and_keeps_to_one_session(dsh, chat, ws):
    other = dsh.session()
    for session, name in [(chat, "mine"), (other, "theirs")]:
        session.prompt(f"make {name}", write(name, name))
        session.command("/undo")
    assert f"{chat.id} (this conversation): 1 path" in chat.command("/undo quarantine")
    assert "`/undo purge --yes` does it" in chat.command("/undo purge")
    assert "Nothing of nobody" in chat.command("/undo purge nobody --yes")
    assert ws.client.quarantine()["total"] == 2
    chat.prompt("make unseen", write("unseen", "unseen"))
    chat.command("/undo")
    assert "Kept 1 path that arrived after you looked" in chat.command("/undo purge --yes")
    assert [entry["path"] for entry in ws.client.quarantine()["entries"]] == ["unseen", "theirs"]
    chat.command("/undo purge --yes")
    assert [entry["path"] for entry in ws.client.quarantine()["entries"]] == ["theirs"]

    ws.sh("echo x > by-hand")
    ws.cowfs("undo", ws.client.log()["turns"][0]["id"])
    chat.command("/undo purge unmarked --yes")
    assert [entry["path"] for entry in ws.client.quarantine()["entries"]] == ["theirs"]


def test_taken_names_are_left_to_their_owner(dsh, ws):
    (ws.out / "rival.mjs").write_text(RIVAL)
    dsh.patch({"insert": [{"id": "rival", "name": str(ws.out / "rival.mjs")}]})
    ws.mount()
    chat = dsh.start_web().session()
    chat.prompt("remove it", bash("rm b.txt"))
    assert chat.command("/undo") == chat.command("/rewind") == "rival"
    assert "`/cowfs-rewind N`" in chat.command("/cowfs-rewind")
    assert "`/cowfs-undo redo`" in chat.command("/cowfs-undo")
    assert (ws / "b.txt").exists()


def test_rewind_cuts_what_the_model_is_sent_and_restores_the_files(dsh, chat, ws, model):
    trees = three_turns(chat, ws)
    after = ws.tree()
    assert chat.command("/rewind").startswith("  1  first wish\n  2  second wish\n  3  third wish\n")
    plan = chat.command("/rewind plan 2")
    assert 'bring back "b.txt"' in plan and "removing 2 of your messages" in plan
    assert "no such message" in chat.command("/rewind 4", "error")
    assert "is no option" in chat.command("/rewind 2 --dryrun", "error")
    assert ws.tree() == after

    log = chat.events()
    assert "Coverage: full." in chat.command("/rewind 2")
    assert ws.tree() == trees[1]
    assert chat.events()[: len(log)] == log
    [cut] = [event for event in chat.events() if event.get("surfaceOp", "append") != "append"]
    assert cut["surfaceOp"]["op"] == "replace"

    dsh.stop(signal.SIGKILL)
    dsh.start_web()
    sent = chat.prompt("another wish", bash("echo x > e.txt"))[0].body["messages"]
    _system, *kept, note, prompt = sent
    assert kept == model.asked["second wish"][0].body["messages"][1:-1]
    assert "rewound the conversation" in note["content"] and prompt["content"] == "another wish"

    assert chat.command("/rewind").startswith("  1  first wish\n  2  another wish\n`")
    chat.command("/rewind 1")
    assert ws.tree() == trees[0]
    [request] = chat.prompt("start over")
    assert "wish" not in request.text and "workspace-write" in request.text


def test_a_conflict_cuts_nothing_and_conversation_alone_leaves_the_files(chat, ws):
    three_turns(chat, ws)
    ws.sh("echo mine > c.txt")
    after = ws.tree()
    refusal = chat.command("/rewind 2", "error")
    assert "The conversation was not rewound" in refusal and '"c.txt"' in refusal
    assert ws.tree() == after
    assert "Granted the third wish." in chat.prompt("still there?")[0].text

    chat.command("/rewind conversation 3")
    assert ws.tree() == after
    [request] = chat.prompt("and now?")
    assert "third wish" not in request.text and "The files were left" in request.text

    chat.command("/rewind 2 --skip-conflicts")
    assert ws.sh("cat a.txt b.txt c.txt; ls d.txt 2>/dev/null || true") == "one\n1\ntwo\nmine"
    [request] = chat.prompt("at last")
    assert "second wish" not in request.text and "restored only in part" in request.text


def test_a_rewind_keeps_the_notice_of_an_earlier_undo(chat, ws):
    chat.prompt("remove b", bash("rm b.txt"))
    chat.prompt("talk")
    chat.command("/undo")
    chat.prompt("write c", write("c.txt", "x"))
    chat.command("/rewind 2")
    [request] = chat.prompt("again")
    assert 'Restored:\n  "b.txt"' in request.text and "c.txt" not in request.text


def test_rewind_is_refused_while_running_and_reaches_a_steering_message(chat, ws):
    gate = Gate(bash("echo x > second.txt"))
    chat.send("begin", bash("echo x > first.txt"), gate)
    gate.wait()
    assert "is running" in chat.command("/rewind 1", "error")
    assert "is running" in chat.command("/rewind conversation 1", "error")
    ws.cowfs("undo", "--force")
    chat.send("change course", bash("echo x > third.txt"), mode="steer")
    gate.opened.set()
    chat.finish("change course")

    chat.command("/rewind 2")
    assert ws.sh("echo *") == "a.txt b.txt second.txt"
    chat.command("/rewind 1")
    assert ws.sh("echo *") == "a.txt b.txt"


def test_rewind_takes_back_an_interrupted_command_and_a_background_job(dsh, chat, ws):
    before = ws.tree()
    late = f"until [ -e {ws.out}/go ]; do sleep 0.05; done; echo x > job.txt"
    job = ToolCall("bash", {**bash(late).arguments, "run_in_background": True})
    asked = chat.prompt("start a job", job)
    answered = len(asked)
    eventually(lambda: not ws.client.status()["open_turns"])
    (ws.out / "go").touch()
    eventually(lambda: (ws / "job.txt").exists() and len(asked) > answered and not chat.is_running(), 60)

    chat.send("run away", bash("rm a.txt; while :; do date > b.txt; sleep 0.05; done"))
    eventually(lambda: not (ws / "a.txt").exists(), 60)
    assert "is busy" in chat.command("/undo", "error")
    dsh.call("session.cancel", {"sessionId": chat.id})
    chat.finish("run away")
    assert "Coverage: full." in chat.command("/rewind 1")
    assert ws.tree() == before
    assert "run away" not in chat.prompt("calmly now")[0].text


def test_rewind_stops_at_the_last_compaction(chat, ws):
    chat.prompt("old wish", bash("rm b.txt"), "A long answer. " * 2000)
    chat.prompt("older still")
    chat.command("/compact")
    chat.prompt("new wish", bash("rm a.txt"))
    assert "stops at the last compaction" in chat.command("/rewind")
    assert "message 1 is before it" in chat.command("/rewind 1", "error")
    chat.command("/rewind 3")
    assert ws.sh("echo *") == "a.txt"
    [request] = chat.prompt("go on")
    assert "new wish" not in request.text and "A long answer." not in request.text


def test_rewind_reports_what_was_not_recorded(dsh, ws):
    chat = dsh.start_web().session()
    chat.prompt("unrecorded", bash("rm b.txt"))
    assert "`/rewind conversation 1` rewinds without the files" in chat.command("/rewind 1", "error")
    chat.command("/undo mount")
    chat.prompt("recorded", bash("rm a.txt"))

    fork = Session(dsh, dsh.call("session.fork", {"sessionId": chat.id})["sessionId"])
    assert "Coverage: none.\n1 tool call ran with no record" in fork.command("/rewind 2")
    assert ws.sh("ls") == ""
    assert "Coverage: partial.\n1 tool call ran with no record" in chat.command("/rewind 1")
    assert ws.sh("ls") == "a.txt"


def test_git_finds_the_repository_around_a_mount(dsh, ws):
    ws.sh("git init -q ..")
    ws.mount()
    dsh.headless("where am I", bash("git rev-parse --show-prefix > prefix"))
    assert (ws / "prefix").read_text() == "workspace/\n"


def test_a_rewind_takes_back_the_models_undo_and_never_dshs_own_logs(dsh, ws):
    dsh.env["DSH_HOME"] = str(ws / ".home")
    dsh.run(COWFS, "install", "dsh", "--profile", "web")
    ws.mount()
    chat = dsh.start_web().session()
    chat.prompt("first wish", bash("echo 1 > first"))
    chat.prompt("second wish", ToolCall("cowfs_undo", {}), write("second", "2"))
    assert not (ws / "first").exists()
    [log] = (ws / ".home/sessions").rglob("session.*")
    logged = log.read_bytes()
    assert "Coverage: full." in chat.command("/rewind 2")
    assert ws.sh("echo *") == "a.txt b.txt first"

    chat.prompt("just talk")
    chat.command("/undo")
    assert ws.sh("echo *") == "a.txt b.txt"
    assert log.read_bytes().startswith(logged)


def test_a_shell_that_is_older_than_the_mount_is_moved_in_and_a_job_makes_the_coverage_partial(dsh, ws):
    def run(prompt, command):
        return chat.prompt(prompt, ToolCall("bash", {"command": command}))[-1].text

    def banner():
        return dsh.call("state", {"sessionId": chat.id}, channel="cowfs").get("problem")

    ws.sh("mkdir docs; echo x > docs/x")
    before = ws.tree()
    chat = dsh.start_web().session(agentPreset="minimal")
    run("start the shell", f"cd /usr; cd -; kept=yes; (until [ -e {ws.out}/go ]; do sleep 0.1; done) &")
    chat.command("/undo mount")
    assert "kept=yes /usr" in run("remove them", 'rm -rf docs; echo "kept=$kept $OLDPWD"')
    assert "a shell underneath the mount" in chat.command("/rewind 2")
    assert ws.tree() == before and banner() == "underneath"

    (ws.out / "go").touch()
    run("wait for the job", "wait")
    assert banner() is None
    run("remove another", "rm a.txt")
    assert "Coverage: full." in chat.command("/rewind 3")
    assert ws.tree() == before
