"""The page keeps the reader's place. Layout differs most between browsers, so these run in each."""

import re

import pytest
from playwright.sync_api import expect
from web.controls import card, enter, heading, press, turn
from web.served import BROWSERS
from workspaces import eventually

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("browser", BROWSERS, indirect=True, scope="module")]


def top_of(element):
    return element.evaluate("element => element.getBoundingClientRect().top")


def rests_at(element, top):
    expect(element).to_be_attached()
    eventually(lambda: abs(top_of(element) - top) < 2, 20)


def scroll_to(page, element):
    """Returns where it rests once the diffs around it have loaded."""
    element.evaluate("element => element.scrollIntoView()")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(element.locator(".loading")).to_have_count(0)
    return top_of(element)


def long_history(ws):
    with ws.client.turn("wide"):
        for number in range(130):
            (ws / "src").mkdir(exist_ok=True)
            (ws / f"src/f{number:03}").write_text("line\n" * 20)
    for number in range(2, 70):
        with ws.client.turn(f"prompt {number}"):
            (ws / "src/counter").write_text(f"{number}\n")


def test_reload_and_back_keep_the_filter_the_pages_the_ticks_and_the_place(ws, serve, page):
    long_history(ws.mount())
    page.goto(serve().url)
    enter(page, "Filter by path", "src")
    expect(page.get_by_role("main")).to_contain_text("Onlysrc")
    press(page, "Older")
    entry = page.get_by_role("link", name="wide")
    entry.click()
    page.get_by_role("button", name="Next page").first.click()
    page.get_by_label("Tick src/f101").check()
    reading = page.get_by_role("article", name="src/f115")
    top, entry_top = scroll_to(page, reading), top_of(entry)

    def is_as_it_was():
        expect(page.get_by_label("Filter by path")).to_have_value("src")
        expect(page.locator(".entry[aria-current]")).to_contain_text("wide")
        expect(page.get_by_label("Tick src/f101")).to_be_checked()
        expect(reading.locator(".code")).to_have_count(20)
        rests_at(reading, top)
        rests_at(entry, entry_top)

    page.reload()
    is_as_it_was()
    for leave, arrived in [("k", "prompt 2"), ("q", "Quarantine")]:
        page.keyboard.press(leave)
        expect(heading(page)).to_have_text(arrived)
        page.evaluate("history.back()")
        is_as_it_was()

    page.keyboard.press("/")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Filter by path")).not_to_be_focused()
    is_as_it_was()


def test_back_before_the_timeline_is_redrawn_marks_the_right_turn(ws, serve, page):
    for name in ("first", "second"):
        ws.mount().turn(f"touch {name}", name)
    page.goto(f"{serve().url}#ref=1")
    chosen = page.locator(".entry[aria-current]")
    expect(chosen).to_contain_text("first")
    page.evaluate("() => { window.answering = fetch; window.fetch = () => new Promise(() => {}); }")
    page.keyboard.press("k")
    expect(chosen).to_contain_text("second")
    page.wait_for_timeout(500)
    page.evaluate("() => { window.fetch = answering; history.back(); }")
    expect(chosen).to_contain_text("first")


def test_a_turn_that_arrives_moves_nothing(ws, serve, page):
    long_history(ws.mount())
    page.goto(f"{serve().url}#ref=1")
    reading, entry = page.get_by_role("article", name="src/f050"), page.get_by_role("link", name="prompt 55")
    top, entry_top = scroll_to(page, reading), scroll_to(page, entry)
    ws.turn("touch late", "a late arrival")
    expect(page.locator(".entry.turn").first).to_contain_text("a late arrival")
    rests_at(entry, entry_top)
    rests_at(reading, top)
    expect(heading(page)).to_have_text("wide")


def test_a_filter_suggests_paths_and_leaves_no_excluded_turn_displayed(ws, serve, page):
    ws.mount()
    turn(ws, "mkdir docs; touch docs/guide.md", "write the guide", "writer")
    turn(ws, "touch app.py", "write the app", "coder")
    page.goto(serve().url)
    expect(heading(page)).to_have_text("write the app")
    page.keyboard.press("/")
    suggestions = page.locator("#paths option")
    expect(suggestions).to_have_count(3)
    assert suggestions.evaluate_all("all => all.map(o => o.value)") == ["app.py", "docs", "docs/guide.md"]
    enter(page, "Filter by path", "docs")
    expect(heading(page)).to_have_text("write the guide")
    enter(page, "Session", "coder")
    expect(page.get_by_role("main")).to_contain_text("No turn matches")
    expect(page.get_by_role("button", name="Undo this turn")).to_have_count(0)


@pytest.mark.parametrize("width", [380, 900])
def test_in_a_narrow_window_names_and_buttons_stay_in_sight(ws, serve, page, width):
    ws.mount()
    turn(ws, "for n in 1 2 3 4; do seq 60 > a-file-with-a-rather-long-name-$n.txt; done", "four files")
    ws.client.undo()
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(serve().url)
    expect(page.locator(".code").first).to_be_attached()
    page.keyboard.type("nn")
    is_on_top = """element => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
        return corners.every((point) => element.contains(document.elementFromPoint(...point)));
    }"""
    assert page.locator(".file:focus .path").evaluate(is_on_top)
    press(page, "Quarantine")
    controls = page.locator(".row-actions").first.locator("> *")
    expect(controls).to_have_count(4)
    assert [control.evaluate(is_on_top) for control in controls.all()] == [True] * 4


def test_a_change_in_a_large_file_or_a_long_line_is_in_sight(ws, serve, page):
    (ws / "large.log").write_text("".join(f"entry {number:045}\n" for number in range(200_000)))
    (ws / "bundle.min.js").write_text("a();" * 100_000 + "before();" + "z();" * 100_000)
    ws.mount()
    ws.turn("sed -i '150000s/entry/edited/' large.log; sed -i s/before/after/ bundle.min.js")
    page.goto(serve().url)
    marks = card(page, "bundle.min.js").locator("mark")
    expect(marks).to_have_text(["before", "after"])
    expect(marks.last).to_be_in_viewport()
    edited = page.get_by_role("article", name="large.log").locator("tr:has(.plus)")
    expect(edited).to_have_text(re.compile("^150000edited"))
    expect(edited).to_be_in_viewport()
