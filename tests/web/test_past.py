"""Git, units and roots, several turns at once, a file's own history, commits and other workspaces."""

import re
import sqlite3
import subprocess
from contextlib import closing

import pytest
from playwright.sync_api import expect
from web.controls import apply, card, enter, heading, press, turn
from workspaces import COWFS

pytestmark = pytest.mark.slow

REPOSITORY = "git init -qb main; echo one > app.py; git add .; git commit -qm first"


def test_git_and_units_are_told_in_their_own_words(ws, serve, page):
    ws.sh(f"{REPOSITORY}; git branch feat; echo wip >> app.py; git stash -q")
    ws.mount()
    with ws.client.turn("clean up"):
        ws.sh("git branch -qD feat; git stash clear; git commit -q --allow-empty -m 'Tidy things'")
        with closing(sqlite3.connect(ws / "shop.db")) as database:
            database.execute("create table orders (id)")
    page.goto(serve().url)
    told = page.get_by_role("main").get_by_role("region", name="Git")
    for words in ("branch feat: deleted", "stash", "Tidy things"):
        expect(told).to_contain_text(words)
    press(page, "Undo this turn")
    dialog = page.get_by_role("dialog")
    for words in (f"back at {ws.sh('git rev-parse --short=7 HEAD^')}", "1 commit taken back", "1 entry back"):
        expect(dialog.get_by_role("region", name="Git")).to_contain_text(words)
    expect(dialog.get_by_role("region", name="Units")).to_contain_text(
        "SQLite databaseshop.dbgoes back whole"
    )


def test_further_roots_refusals_and_unmounted_spans(ws, serve, page):
    dotfiles = ws.root / "home/dotfiles"
    dotfiles.mkdir()
    (dotfiles / "bashrc").write_text("mine\n")
    (ws / "LICENSE").write_text("kept\n")
    flags = ("--also", dotfiles, "--protect", "LICENSE")
    ws.mount(*flags)
    ws.turn("touch first")
    ws.unmount()
    ws.sh("touch unrecorded")
    ws.mount(*flags)
    ws.turn("echo theirs > ~/dotfiles/bashrc; ! rm LICENSE", "reach out")
    page.goto(serve().url)
    expect(card(page, "~/dotfiles/bashrc").locator(".code")).to_have_text(["mine", "theirs"])
    expect(page.get_by_role("main").locator(".notice.info")).to_contain_text(re.compile("Refused.*LICENSE"))
    expect(page.locator(".entry.turn + .unmounted + .entry.turn")).to_have_count(1)
    enter(page, "Filter by path", "~/dotfiles")
    expect(page.locator(".entry.turn .label")).to_have_text(["reach out"])
    page.get_by_label("Filter by path").fill("")
    page.locator(".entry.turn").nth(1).click()
    press(page, "Restore to before it")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("will stay changed.*unrecorded"))
    ws.unmount()


def test_a_range_or_a_session_is_one_diff_and_text_is_searched(ws, serve, page):
    (ws / "app.py").write_text("zero\n")
    ws.mount()
    turn(ws, "echo one > app.py", "first")
    turn(ws, "echo needle > notes", "second", "other")
    turn(ws, "echo three > app.py", "third")
    turn(ws, "touch last", "fourth", "other")
    page.goto(serve().url)
    page.get_by_role("link", name="first").click()
    page.get_by_role("link", name="third").click(modifiers=["Shift"])
    expect(heading(page)).to_have_text("3 turns as one diff")
    expect(page.locator(".code")).to_have_text(["zero", "three", "needle"])

    enter(page, "Session", "agent")
    page.get_by_role("link", name="See this session as one diff").click()
    expect(heading(page)).to_have_text("2 turns as one diff")
    expect(page.locator(".code")).to_have_text(["zero", "three"])
    press(page, "Undo this session")
    apply(page)
    assert ws.sh("cat app.py notes") == "zero\nneedle"

    page.get_by_label("Session").fill("")
    enter(page, "Search changed text", "needle")
    expect(page.locator(".entry.turn .label")).to_have_text(["second"])
    expect(page.locator(".code.found")).to_have_text(["needle"])


def test_a_files_versions_and_who_wrote_each_line(ws, serve, page):
    (ws / "old.py").write_text("original\n")
    ws.mount()
    turn(ws, "echo second >> old.py", "add a line")
    turn(ws, "mv old.py app.py", "rename it")
    turn(ws, "echo third >> app.py", "add another")
    page.goto(serve().url)
    card(page, "app.py").get_by_role("link", name="History").click()
    lines = page.locator(".blame .code")
    expect(lines).to_have_text(["original", "second", "third"])
    expect(page.locator("td.origin")).to_contain_text(["history", "add a line", "add another"])
    page.get_by_role("slider").press("Home")
    expect(lines).to_have_text(["original"])
    page.keyboard.press("ArrowRight")
    expect(lines).to_have_text(["original", "second"])
    page.reload()
    expect(lines).to_have_text(["original", "second"])
    page.locator("td.origin").get_by_role("link").click()
    expect(page.get_by_role("main").locator(".facts")).to_contain_text("step 1.1")
    expect(card(page, "old.py").locator(".code.plus")).to_have_text(["second"])


def test_a_turn_is_committed_alone_or_not_at_all(ws, serve, page):
    ws.sh(REPOSITORY)
    ws.mount()
    turn(ws, "echo two > app.py; echo new > new.py", "Count to two")
    turn(ws, "echo three > app.py", "Count to three")
    page.goto(serve().url)
    dialog = page.get_by_role("dialog")
    for label, outcome in [("Count to three", "does not apply to HEAD"), ("Count to two", "Committed")]:
        page.get_by_role("link", name=label).click()
        expect(heading(page)).to_have_text(label)
        press(page, "Commit…")
        expect(dialog.get_by_label("Commit message")).to_have_value(label)
        press(dialog, "Commit")
        expect(dialog).to_contain_text(outcome)
        press(dialog, "Close")
    assert ws.sh("git log --format=%s; git show HEAD:app.py; cat app.py") == "Count to two\nfirst\ntwo\nthree"


def test_vendored_and_ignored_files_are_collapsed_unless_a_setting_says_not(ws, serve, page, monkeypatch):
    ws.sh(f"printf 'dist/\\n*.log\\n.env\\n' > .gitignore; {REPOSITORY}")
    ws.mount()
    ws.turn("mkdir vendor dist; touch vendor/lib.go dist/out.js debug.log .env main.go")
    page.goto(serve().url)
    names = page.locator(".file .path")
    expect(names).to_have_text([".env", "main.go"])
    expect(page.locator(".leaf.folded .name")).to_have_text(["debug.log", "dist/", "vendor/"])
    press(page, "dist/")
    expect(names).to_have_text(["dist/", "dist/out.js"])
    press(page, "Show all files")
    ws.unmount()
    monkeypatch.setenv("COWFS_FOLD_IGNORED", "false")
    monkeypatch.setenv("COWFS_FOLD_PATTERNS", "*.go")
    ws.mount()
    page.reload()
    expect(page.locator(".leaf.folded .name")).to_have_text(["main.go", "vendor/lib.go"])


def test_another_workspace_is_reviewed_and_undone(ws, serve, page):
    other = ws.root / "home/other project"
    other.mkdir()
    subprocess.run([COWFS, "-C", other, "run", "--label", "over there", "--", "touch", "file"], check=True)
    ws.mount()
    ws.turn("touch file", "over here")
    served = serve()
    page.goto(served.url)
    page.get_by_title("Switch workspace").click()
    page.get_by_role("link", name="~/other project").click()
    expect(heading(page)).to_have_text("over there")
    press(page, "Undo this turn")
    apply(page)
    assert ((other / "file").exists(), (ws / "file").exists()) == (False, True)
    assert served.call(f"log?workspace={ws.out}")["error"]["code"] == "no_workspace"
