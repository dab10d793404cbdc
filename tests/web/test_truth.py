"""The page says what happened, and claims no more than it knows."""

import fcntl
import os
import re
import signal
import subprocess
import time

import pytest
from agents.conftest import Hooks
from playwright.sync_api import expect
from web.controls import apply, card, enter, heading, press, turn
from workspaces import COWFS, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def prompt(ws, monkeypatch):
    """Makes a turn through the real hook, from a harness's events."""
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    hook = Hooks(ws)

    def run(text, *commands):
        hook("UserPromptSubmit", prompt=text)
        for command in commands:
            hook.bash(command)
        hook("Stop")

    return run


def test_modes_and_renames_are_told_as_they_happened(ws, serve, page, prompt):
    ws.sh("""umask 022; echo x > run.sh; echo draft > new.txt; echo published > live.txt; echo old > conf
             mkdir src; echo inside > src/app.py; echo still > src/lib.py""")
    ws.mount()
    prompt(
        "rearrange",
        "chmod 777 run.sh; mv new.txt live.txt; sed -i.bak s/old/new/ conf",
        "mv src pkg; echo more >> pkg/app.py",
    )
    prompt("something else", "touch other")
    page.goto(f"{serve().url}#ref=1")
    expect(card(page, "run.sh")).to_contain_text("Mode 644 → 777")
    expect(card(page, "conf").locator(".code")).to_have_text(["old", "new"])
    expect(card(page, "live.txt")).to_contain_text(re.compile("new.txt → live.txt.*renamed.*replaced a file"))
    expect(card(page, "pkg/")).to_contain_text("src → pkg/")
    dialog = page.get_by_role("dialog")
    for path, before in [("live.txt", "published"), ("pkg/app.py", "inside"), ("conf", "old")]:
        press(card(page, path), "Before")
        expect(dialog.locator("pre")).to_have_text(before)
        press(dialog, "Close")
    for path in ("src/lib.py", "pkg/lib.py"):
        enter(page, "Filter by path", path)
        expect(page.get_by_role("main")).to_contain_text(f"Only{path}")
        expect(page.locator(".entry.turn .label")).to_have_text(["rearrange"])
        expect(page.get_by_role("article").first).to_contain_text("renamed")


def test_secrets_are_hidden_until_asked_for_and_can_be_hidden_again(ws, serve, page, prompt):
    ws.mount()
    prompt("deploy it", "API_KEY=hunter2 touch deployed", "echo open sesame > .env~")
    page.goto(serve().url)
    body = page.locator("body")
    expect(page.locator(".entry.step").first).to_contain_text("API_KEY=***")
    expect(card(page, ".env~")).to_contain_text("Hidden")
    assert "hunter2" not in page.content()
    press(page, "Show secrets")
    expect(page.locator(".entry.step").first).to_contain_text("API_KEY=hunter2")
    press(page, "Hide secrets")
    expect(body).not_to_contain_text("hunter2")

    press(page, "Undo this turn")
    for scope in (page.get_by_role("dialog"), page.get_by_role("main")):
        secret = card(scope, ".env~")
        press(secret, "Show contents")
        expect(secret).to_contain_text("open sesame")
        press(secret, "Hide contents")
        expect(secret).not_to_contain_text("open sesame")
        page.keyboard.press("Escape")


def test_a_renamed_secret_is_hidden_in_its_diff_and_its_history(ws, serve, page):
    ws.sh("echo open sesame >.env")
    ws.mount().turn("mv .env settings")
    ws.turn("echo more >>settings")
    page.goto(serve().url)
    expect(card(page, "settings")).to_contain_text("Hidden")
    card(page, "settings").get_by_role("link", name="History").click()
    main = page.get_by_role("main")
    expect(main).to_contain_text("3 versions")
    expect(main).to_contain_text("Hidden")
    assert "sesame" not in page.content()
    press(main, "Show contents")
    expect(main).to_contain_text("open sesame")


def test_an_open_turn_shows_its_current_diff(ws, serve, page):
    ws.mount()
    with ws.client.turn("at work"):
        ws.sh("echo one > file")
        page.goto(serve().url)
        expect(card(page, "file").locator(".code")).to_have_text(["one"])
        ws.sh("echo two > file")  # of the same size, so that no count or size gives it away
        expect(card(page, "file").locator(".code")).to_have_text(["two"])
        ws.sh("echo six > file; echo new > second")
    expect(card(page, "second").locator(".code")).to_have_text(["new"])
    expect(card(page, "file").locator(".code")).to_have_text(["six"])
    expect(page.get_by_role("main")).not_to_contain_text("updates live")


def test_a_lost_answer_is_not_taken_for_nothing_changed(ws, serve, page, monkeypatch):
    go_on = ws.out / "go-on"
    monkeypatch.setenv("COWFS_ON_RESTORE", f"until [ -e {go_on} ]; do sleep 0.1; done")
    ws.mount()
    ws.turn("touch made")
    served = serve()
    page.goto(served.url)
    dialog = page.get_by_role("dialog")
    press(page, "Undo this turn")
    press(dialog, "Apply")
    eventually(lambda: not (ws.under / "made").exists(), 30)
    served.kill()
    go_on.touch()
    expect(dialog).to_contain_text("The restore may have gone on")
    press(dialog, "Show the plan again")
    expect(dialog.get_by_role("button", name="Try again")).to_be_visible()
    expect(dialog).to_contain_text("The restore may have gone on")
    expect(dialog).not_to_contain_text("Nothing was changed")


def test_an_undo_that_the_daemon_did_not_finish_must_be_repeated(ws, serve, page):
    ws.mount()
    ws.turn("mkdir many; cd many; seq 4000 | xargs touch", "many files")
    daemon = ws.client.status()["pid"]
    untouched = (ws.under / "many").stat().st_mtime_ns
    page.goto(serve().url)
    press(page, "Undo this turn")
    expect(page.get_by_role("button", name="Apply")).to_be_enabled()
    page.get_by_role("button", name="Apply").evaluate("button => void setTimeout(() => button.click(), 500)")
    while (ws.under / "many").stat().st_mtime_ns == untouched:
        time.sleep(0.001)
    os.kill(daemon, signal.SIGKILL)
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("must be repeated")
    press(dialog, "Close")
    restore = page.locator(".entry.restore")
    expect(restore).to_contain_text("interrupted")
    ws.unmount()
    ws.mount()
    page.reload()
    restore.click()
    expect(page.get_by_role("alert")).to_contain_text("was taken back, so it must be repeated")
    expect(page.locator(".entry.turn.undone")).to_have_count(0)
    assert len(os.listdir(ws / "many")) == 4000


def test_restores_name_their_files_and_the_file_is_marked(ws, serve, page):
    ws.mount()
    turn(ws, "echo a > a.py; echo b > b.py", "two files")
    page.goto(serve().url)
    page.get_by_label("Tick a.py").check()
    press(page, "Undo 1 ticked")
    apply(page)
    expect(page.locator(".entry.restore .label")).to_have_text(["undo a.py of 1"])
    expect(card(page, "a.py").locator(".badge")).to_have_text(["added", "undone"])
    expect(card(page, "b.py").locator(".badge")).to_have_text(["added"])
    expect(page.locator(".entry.turn")).to_contain_text("partly undone")
    press(page, "Quarantine")
    press(page, "Bring back")
    apply(page)
    press(page, "History")
    expect(page.locator(".entry.restore .label").first).to_have_text("bring back a.py")
    expect(heading(page)).to_have_text("two files")


def test_a_restore_calls_out_edits_by_hand_first(ws, serve, page):
    ws.mount()
    ws.client.checkpoint("safe")
    ws.sh("echo mine > thesis.tex")
    for number in range(6):
        ws.turn(f"touch {number}")
        ws.client.undo()
    page.goto(f"{serve().url}#checkpoint=safe")
    press(page, "Restore to here")
    first = page.locator(".dialog-body > *").first
    expect(first).to_contain_text(re.compile("changes made outside any turn.*by .*thesis.tex"))


def test_a_purge_names_the_checkpoint_that_keeps_an_entry(ws, serve, page):
    ws.mount()
    ws.turn("echo work > file")
    ws.client.checkpoint("before lunch")
    ws.client.undo()
    page.goto(f"{serve().url}#view=quarantine")
    dialog = page.get_by_role("dialog")
    press(page, "Purge…")
    press(dialog, "Erase")
    expect(dialog).to_contain_text("Not erased: the checkpoint “before lunch” needs 1 entry")
    expect(dialog.locator(".notice.good")).to_have_count(0)
    ws.sh(dialog.locator("p code").inner_text())
    press(dialog, "Close")
    press(page, "Purge…")
    press(dialog, "Erase")
    expect(dialog).to_contain_text("Erased 1 entry")


def test_an_ordinary_run_raises_no_alarm_but_a_bypasser_is_named(ws, serve, page):
    ws.mount()
    ws.turn("touch earlier")
    ws.unmount()
    page.goto(serve().url)
    header = page.locator("#workspace")
    shell = ["bash", "-c", f"{COWFS} run --label ordinary -- sh -c 'touch file; cat'; exit"]
    editor = subprocess.Popen(["cat"], cwd=ws.path, stdin=subprocess.PIPE)
    with subprocess.Popen(shell, cwd=ws.path, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        with editor:
            press(header, "1 process outside")
            expect(page.get_by_role("dialog").locator("li")).to_have_text([f"cat process {editor.pid}"])
            page.keyboard.press("Escape")
        expect(page.locator(".entry.turn").first).to_contain_text("ordinary")
        expect(header).to_have_text(re.compile("recording$"))
        expect(page.locator("#alerts")).to_be_empty()


def test_a_lock_held_underneath_is_an_alert_until_it_is_let_go(ws, serve, page):
    with open(ws / "<b>app.db", "w") as database:
        fcntl.lockf(database, fcntl.LOCK_EX)
        ws.mount()
        page.goto(serve().url)
        alerts = page.locator("#alerts")
        expect(alerts).to_contain_text(f"process {os.getpid()} ")
        expect(alerts).to_contain_text("holds a lock on <b>app.db underneath the mount")
    ws.turn("touch later")
    expect(alerts).to_be_empty()
