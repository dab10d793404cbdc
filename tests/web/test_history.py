"""A file's history follows the file, and keeps the reader's place and focus."""

import pytest
from playwright.sync_api import expect
from web.controls import enter, heading, history_of, press, turn
from workspaces import eventually

pytestmark = pytest.mark.slow


def test_history_from_an_old_card_is_that_of_the_same_file(ws, serve, page):
    ws.mount()
    turn(ws, "mkdir src; echo mine > src/a.py; echo lost > gone", "write")
    turn(ws, "mv src/a.py src/b.py; echo other > other; rm gone", "rename")
    turn(ws, "mv other src/a.py; echo more >> src/b.py; mv src pkg; echo new > gone", "move")
    page.goto(f"{serve().url}#ref=1")
    for path, name, lines in [("src/a.py", "pkg/b.py", ["mine", "more"]), ("gone", "gone", ["lost"])]:
        history_of(page, path)
        expect(heading(page)).to_have_text(name)
        expect(page.locator(".blame .code")).to_have_text(lines)
        expect(page.get_by_role("main")).to_be_focused()
        page.go_back()


def test_the_place_and_the_focus_survive_back_and_a_new_turn(ws, serve, page):
    ws.sh("seq 3000 > long")
    ws.mount()
    turn(ws, "sed -i 's/^700$/early/; s/^2765$/late/' long", "edit")
    page.goto(serve().url)
    history_of(page, "long")
    for line in ("early", "late"):
        press(page, "Next change")
        expect(page.locator(".current .code")).to_have_text(line)
    row = page.locator("[data-line='2765']")
    expect(row).to_be_in_viewport()
    top = row.bounding_box()["y"]
    row.get_by_role("link", name="edit").click()
    expect(page.get_by_role("article")).to_be_visible()
    page.go_back()
    eventually(lambda: abs(row.bounding_box()["y"] - top) < 2, 20)

    newer = page.get_by_role("button", name="Newer version")
    newer.focus()
    expect(row).to_be_in_viewport()
    turn(ws, "sed -i 's/^2766$/later/' long", "again")
    expect(page.locator("[data-line='2766'] .code")).to_have_text("later")
    expect(row).to_be_in_viewport()
    expect(newer).to_be_focused()
    enter(page, "Go to line", "12")
    expect(page.locator("[data-line='12']")).to_be_in_viewport()


def test_long_line_numbers_and_a_long_workspace_path_overlap_nothing(ws, serve, page):
    ws.sh("yes '' | head -1000010 > long")
    ws.mount().turn("echo end >> long")
    page.goto(serve().url)
    number = page.locator(".line-number.plus").last
    expect(number).to_have_text("1000011")
    page.locator("#workspace .path").evaluate("path => path.textContent = '/a-long-name'.repeat(30)")
    for width in (1400, 1000, 700):
        page.set_viewport_size({"width": width, "height": 900})
        for element in (number, page.locator("#workspace"), page.locator("#workspace .switch")):
            assert element.evaluate("element => element.scrollWidth <= element.clientWidth")
