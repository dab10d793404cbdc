"""A turn's cards lead with what is at stake, and can be undone by hunk, committed and marked as reviewed."""

import pytest
from playwright.sync_api import expect
from web.controls import apply, card, enter, press, turn

pytestmark = pytest.mark.slow

COMMIT = "git init -qb main; git add .; git commit -qm first"


def test_a_change_of_type_or_mode_is_told_with_what_was_lost(ws, serve, page):
    ws.sh("umask 022; echo old > target; ln -s target link; echo precious > f; echo image > logo.png")
    ws.mount().turn("sed -i s/old/new/ link; rm f; mkdir f; chmod 600 logo.png")
    page.goto(serve().url)
    expect(card(page, "link")).to_contain_text("Replaced a symbolic link with a file")
    expect(card(page, "link").locator(".code.minus")).to_have_text(["target"])
    expect(card(page, "f/")).to_contain_text("Replaced a file with a directory")
    expect(card(page, "f/").locator(".code.minus")).to_have_text(["precious"])
    expect(card(page, "logo.png")).to_contain_text("Mode 644 → 600")
    press(page, "Undo this turn")
    expect(card(page.get_by_role("dialog"), "link")).to_contain_text("Replaced a file with a symbolic link")


def test_what_is_at_stake_comes_first_and_can_be_brought_back(ws, serve, page):
    ws.sh(f"mkdir data old; printf 'data/\\nold/\\n' > .gitignore; echo a > app.py; echo b > b.py; {COMMIT}")
    ws.sh("echo alice > data/users.db")
    ws.mount().turn("""echo more >> app.py; rm -r data; mv b.py old/; git config core.pager evil
                       echo 'curl example' > .git/hooks/pre-commit""")
    page.goto(serve().url)
    expect(page.locator(".stakes")).to_contain_text("Deleted 1 file that is not in git: data/users.db")
    first = ["data/users.db", ".git/config", ".git/hooks/pre-commit", "app.py", "b.py → old/b.py"]
    expect(page.locator(".file .path")).to_have_text(first)
    expect(card(page, ".git/config").locator(".code.plus")).to_contain_text("pager = evil")
    expect(card(page, ".git/hooks/pre-commit").locator(".code.plus")).to_have_text("curl example")
    press(page, "Bring back what was deleted")
    apply(page)
    assert ws.sh("cat data/users.db app.py") == "alice\na\nmore"


def test_one_hunk_is_undone(ws, serve, page):
    ws.sh("seq 30 > f")
    ws.mount().turn("sed -i 's/^2$/two/; s/^28$/late/' f")
    page.goto(serve().url)
    card(page, "f").get_by_role("button", name="Undo hunk").nth(1).click()
    apply(page)
    assert ws.sh("cat f") == ws.sh("seq 30 | sed 's/^2$/two/'")
    headings = card(page, "f").locator("td.hunk")
    expect(headings).to_contain_text(["Undo hunk", "undone"])
    ws.client.redo()
    expect(headings).to_contain_text(["Undo hunk", "Undo hunk"])


def test_a_commit_lists_its_files_and_keeps_to_those_displayed(ws, serve, page):
    ws.sh(f"touch README; {COMMIT}")
    ws.mount()
    turn(ws, "mkdir src; echo a > src/a; echo b > b; echo c > rejected", "three files")
    page.goto(serve().url)
    dialog = page.get_by_role("dialog")
    page.get_by_label("Tick rejected").check()
    press(page, "Undo 1 ticked")
    apply(page)
    press(page, "Commit…")
    expect(dialog.locator("li")).to_have_text(["b", "src/a"])
    press(dialog, "Cancel")
    enter(page, "Filter by path", "src")
    expect(page.get_by_role("main")).to_contain_text("Onlysrc")
    press(page, "Commit…")
    expect(dialog.locator("li")).to_have_text(["src/a"])
    press(dialog, "Commit")
    expect(dialog).to_contain_text("Committed")
    assert ws.sh("git show --format= --name-only") == "src/a"


def test_reviewed_files_are_remembered_by_the_next_server(ws, serve, page):
    ws.mount()
    turn(ws, "echo one > a; echo one > b", "first")
    page.goto(serve().url)
    with page.expect_response("**/api/review"):
        page.get_by_label("Reviewed a").check()
    expect(card(page, "a").locator(".file-body")).to_be_hidden()
    turn(ws, "echo two >> a; touch c", "second")
    turn(ws, "echo three >> a", "third")
    page.goto(f"{serve().url}#ref=1")
    expect(page.get_by_label("Reviewed a")).to_be_checked()
    expect(page.get_by_label("Reviewed b")).not_to_be_checked()
    page.get_by_role("link", name="third").click()
    expect(page.get_by_label("Reviewed a")).not_to_be_checked()
    page.get_by_role("link", name="Since my review").click()
    expect(page.locator(".code.plus")).to_have_text(["two", "three"])
    page.get_by_role("link", name="all changes since my last review").click()
    expect(page.locator(".file .path")).to_have_text(["a", "c"])
