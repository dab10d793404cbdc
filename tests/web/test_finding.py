"""The filters and the search lead to the turn, and to the files in it."""

import pytest
from playwright.sync_api import expect
from web.controls import card, enter, turn

pytestmark = pytest.mark.slow


def test_a_loss_is_found_by_part_of_its_name_a_label_a_time_or_as_a_deletion(ws, serve, page):
    ws.sh("mkdir data; echo alice > data/Users.db")
    ws.mount()
    turn(ws, "rm data/Users.db; touch other", "Clean up")
    turn(ws, "touch notes.txt", "Take notes")
    page.goto(serve().url)
    turns = page.locator(".entry.turn .label")
    for field, text, found, files in [
        ("Filter by path", "users", ["Clean up"], ["data/Users.db"]),
        ("Filter by path", "*.txt", ["Take notes"], ["notes.txt"]),
        ("Prompt, command", "clean", ["Clean up"], ["data/Users.db", "other"]),
        ("Since", "0s", [], []),
    ]:
        enter(page, field, text)
        expect(turns).to_have_text(found)
        expect(page.locator(".file .path")).to_have_text(files)
        page.get_by_label(field).fill("")
        expect(turns).to_have_count(2)
    page.get_by_label("Only turns that deleted").check()
    expect(turns).to_have_text(["Clean up"])


def test_a_search_shows_the_files_with_the_text_and_names_those_it_could_not_read(ws, serve, page):
    ws.sh("seq 100000 > spoiled")
    ws.mount().turn("echo more >> spoiled")
    ws.turn("echo hay > a; mkdir vendor; (seq 400; echo 'x = needle(1)') > vendor/z.py")
    ws.unmount()
    ws.sh("echo unrecorded > spoiled")
    page.goto(serve().url)
    enter(page, "Search changed text", "needle(1")
    expect(page.locator(".file .path")).to_have_text(["vendor/z.py"])
    found = card(page, "vendor/z.py").locator(".code.found")
    expect(found).to_have_text("x = needle(1)")
    assert "".join(found.locator("mark.match").all_inner_texts()) == "needle(1"
    expect(page.get_by_label("Timeline")).to_contain_text("could not be searchedspoiled")
