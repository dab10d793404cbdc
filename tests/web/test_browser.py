"""A browser against a real mount."""

import os
import re
import struct
import subprocess
import zlib

import pytest
from playwright.sync_api import expect
from web.controls import apply, card, press
from workspaces import COWFS

from cowfs import Client

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script>"
IMAGE_TAG = '<img src=x onerror="alert(2)">'
TWENTY_LINES = "".join(f"line {number}\n" for number in range(1, 21))


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(width + 1) * height))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def test_review_shows_every_kind_of_file_and_keeps_markup_as_text(ws, serve, page):
    (ws / "app.py").write_text("def load():\n    return 'old'\n")
    (ws / "logo.png").write_bytes(png(30, 10))
    ws.mount()
    with ws.client.turn(SCRIPT + IMAGE_TAG):
        ws.sh("""sed -i s/old/new/ app.py; echo TOKEN=hunter2 > .env; head -c 2048 /dev/zero > data.bin
                 mkdir '<script>alert(1)<' node_modules; echo inside > node_modules/index.js; git init -q""")
        for name in (SCRIPT, IMAGE_TAG, "page.html", "drawing.svg", os.fsdecode(b"caf\xe9\n\xe2\x80\xae")):
            (ws / name).write_text(f"<svg onload='alert(3)'>{SCRIPT}</svg>\n")
        (ws / "logo.png").write_bytes(png(50, 10))
    page.goto(serve().url)

    expect(page.get_by_role("heading", level=1)).to_have_text(SCRIPT + IMAGE_TAG)
    for name in (SCRIPT, IMAGE_TAG, "page.html", "drawing.svg", r"caf\xe9\n\u202e"):
        expect(card(page, name).locator(".code")).to_have_text(f"<svg onload='alert(3)'>{SCRIPT}</svg>")
    assert page.locator("body :is(script, svg, [onerror])").count() == 0
    expect(card(page, "data.bin")).to_contain_text("Binary file, 2 KiB")
    images = card(page, "logo.png").locator("img")
    expect(images.first).to_have_js_property("naturalWidth", 30)
    expect(images.last).to_have_js_property("naturalWidth", 50)

    source = card(page, "app.py")
    expect(source.locator(".keyword").first).to_have_text("def")
    expect(source.locator("tr").last.locator(".code")).to_have_text(["return 'new'"])
    press(page, "Side by side")
    expect(source.locator("tr").last.locator(".code")).to_have_text(["return 'old'", "return 'new'"])

    assert "hunter2" not in page.content()
    press(card(page, ".env"), "Show contents")
    expect(card(page, ".env")).to_contain_text("TOKEN=hunter2")

    expect(page.get_by_role("article", name=re.compile(r"node_modules|\.git"))).to_have_count(0)
    expect(page.get_by_role("button", name=".git/")).to_be_visible()
    press(page, "node_modules/")
    expect(card(page, "node_modules/index.js")).to_contain_text("inside")


def test_undo_redo_and_the_quarantine(ws, serve, page):
    (ws / "notes.txt").write_text("mine\n")
    ws.mount()
    before = ws.tree()
    with Client(ws.path, session="agent") as agent, agent.turn("tidy up"):
        ws.sh("rm notes.txt; echo KEY=hunter2 > .env; mkdir '<script>alert(1)<'")
        (ws / SCRIPT).write_text(IMAGE_TAG)
    after = ws.tree()
    page.goto(serve().url)
    dialog = page.get_by_role("dialog")

    press(page, "Undo this turn")
    expect(card(dialog, "notes.txt").locator(".code.plus")).to_have_text("mine")
    expect(dialog.locator(".kept")).to_contain_text(SCRIPT)
    assert "hunter2" not in page.content()
    press(card(dialog, ".env"), "Show contents")
    expect(dialog).to_contain_text("KEY=hunter2")
    assert ws.tree() == after
    apply(page)
    assert ws.tree() == before
    expect(page.locator(".entry.turn.undone")).to_contain_text("tidy up")

    press(page, "Redo")
    apply(page)
    assert ws.tree() == after
    expect(page.locator(".entry.turn.undone")).to_have_count(0)
    press(page, "Undo last turn")
    apply(page)

    press(page, "Quarantine")
    page.get_by_role("link", name="agent").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Quarantine: agent")
    row = page.get_by_role("row").filter(has_text=SCRIPT).first
    press(row, "View")
    expect(dialog.locator("pre")).to_have_text(IMAGE_TAG)
    press(dialog, "Close")
    with page.expect_download() as download:
        row.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == IMAGE_TAG
    press(row, "Bring back")
    apply(page)
    assert (ws / SCRIPT).read_text() == IMAGE_TAG

    press(page.get_by_role("row").filter(has_text=".env").first, "View")
    expect(dialog).to_contain_text("Hidden")
    assert "hunter2" not in page.content()
    press(dialog, "Close")

    held = ws.client.quarantine("agent")["total"]
    press(page, "Purge this session")
    expect(dialog).to_contain_text("for good")
    press(dialog, "Cancel")
    assert ws.client.quarantine("agent")["total"] == held > 0
    press(page, "Purge this session")
    expect(dialog).to_contain_text("for good")
    with Client(ws.path, session="agent") as agent:
        with agent.turn():
            ws.sh("echo unseen > late.txt")
        agent.undo()
    press(dialog, "Erase")
    expect(dialog).to_contain_text("Erased")
    assert [entry["path"] for entry in ws.client.quarantine("agent")["entries"]] == ["late.txt"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("Merge", TWENTY_LINES + "mine\n"),
        ("Skip", "agent\n" + TWENTY_LINES + "mine\n"),
        ("Overwrite", TWENTY_LINES),
    ],
    ids=["merge", "skip", "overwrite"],
)
def test_a_conflict_waits_for_a_choice(ws, serve, page, choice, expected):
    (ws / "shared.txt").write_text(TWENTY_LINES)
    ws.mount()
    ws.turn("sed -i 1iagent shared.txt; echo new > other.txt")
    ws.sh("echo mine >> shared.txt")
    page.goto(serve().url)
    press(page, "Undo this turn")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".notice.warn")).to_contain_text(re.compile("1 conflict.*shared.txt"))
    expect(dialog.get_by_role("button", name="Apply")).to_be_disabled()
    dialog.get_by_label(choice).check()
    apply(page, "Done in part" if choice == "Skip" else "Done")
    assert (ws / "shared.txt").read_text() == expected
    assert not (ws / "other.txt").exists()


def test_a_stale_plan_is_replaced_and_not_applied(ws, serve, page):
    (ws / "file").write_text("original\n")
    ws.mount()
    ws.turn("echo agent > file")
    page.goto(serve().url)
    press(page, "Restore to before it")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".code.minus")).to_have_text("agent")
    ws.sh("echo typed meanwhile > file")
    press(dialog, "Apply")
    expect(dialog).to_contain_text("The workspace changed since the preview")
    expect(dialog.locator(".code.minus")).to_have_text("typed meanwhile")
    assert (ws / "file").read_text() == "typed meanwhile\n"
    apply(page)
    assert (ws / "file").read_text() == "original\n"


def test_the_timeline_is_live_and_filters(ws, serve, page):
    ws.mount()
    page.goto(serve().url)
    expect(page.get_by_role("main")).to_contain_text("No turns yet")
    expect(page.locator("#store")).to_have_text(re.compile(r"Store \d.* of \d"))
    with Client(ws.path, session="one") as agent, agent.turn("first prompt"):
        expect(page.locator(".entry.turn")).to_contain_text("open")
        with agent.step("touch a"):
            ws.sh("touch a")
        with agent.step("touch b"):
            ws.sh("touch b")
    ws.client.checkpoint("safe")
    ws.sh("touch by-hand")
    with Client(ws.path, session="two") as agent, agent.turn("second prompt"):
        ws.sh("touch c")
    labels = page.locator(".entry .label")
    newest_first = ["second prompt", "Edits outside any turn", "safe", "first prompt", "touch a", "touch b"]
    expect(labels).to_have_text(newest_first)
    expect(page.locator(".entry.turn").last).to_contain_text("+2")

    turns = page.locator(".entry:is(.turn, .unmarked) .label")
    for field, value, found in [
        ("Session", "two", ["second prompt"]),
        ("Filter by path", "b", ["Edits outside any turn", "first prompt"]),
    ]:
        page.get_by_label(field).fill(value)
        page.keyboard.press("Enter")
        expect(turns).to_have_text(found)
        page.get_by_label(field).fill("")
        expect(turns).to_have_count(3)

    page.get_by_role("link", name="touch a").click()
    press(page, "Undo this step")
    apply(page)
    assert sorted(os.listdir(ws.path)) == ["b", "by-hand", "c"]
    page.locator(".entry.checkpoint").click()
    press(page, "Restore to here")
    apply(page)
    assert sorted(os.listdir(ws.path)) == ["a", "b"]


def test_ticked_files_are_undone_by_keyboard_alone_with_nothing_mounted(ws, serve, page):
    ws.mount()
    ws.turn("touch a b c", "older")
    ws.turn("touch d", "newer")
    ws.unmount()
    page.goto(serve().url)
    expect(page.locator("#workspace")).to_contain_text("not mounted")
    expect(page.locator(".entry[aria-current]")).to_contain_text("newer")
    page.keyboard.press("j")
    expect(page.get_by_role("article")).to_have_count(3)
    page.keyboard.type("nnxf")
    expect(page.get_by_role("button", name="Apply")).to_be_enabled()
    page.keyboard.press("A")
    expect(page.get_by_role("dialog")).to_contain_text("Done: 1 removed")
    page.keyboard.press("Escape")
    assert sorted(os.listdir(ws.path)) == ["a", "c", "d"]

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.press("t")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    ws.mount()
    expect(page.locator("#workspace")).to_contain_text("recording")


def test_long_histories_large_turns_and_large_files_come_in_pages(ws, serve, page, monkeypatch):
    progress_seen = ws.out / "progress-seen"
    monkeypatch.setenv("COWFS_ON_RESTORE", f"until [ -e {progress_seen} ]; do sleep 0.1; done")
    ws.mount()
    for number in range(1, 50):
        ws.turn(f"echo {number} > counter", f"prompt {number}")
    ws.turn("seq 1000000 > big.txt; mkdir many; cd many; seq -w 3000 | xargs touch", "large")
    page.goto(serve().url)
    expect(page.get_by_role("article")).to_have_count(100)
    expect(card(page, "big.txt")).to_contain_text("not compared")
    press(card(page, "big.txt"), "After")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("pre")).to_have_text(re.compile(r"^1\n2\n3\n"))
    # Over WebDriver BiDi, `fill` adds to what a number field holds.
    dialog.get_by_label("Page", exact=True).press("Control+a")
    page.keyboard.type("106")
    page.keyboard.press("Enter")
    expect(dialog.locator("pre")).to_have_text(re.compile(r"\n1000000\n$"))
    press(dialog, "Close")
    page.keyboard.press("]")
    expect(page.get_by_role("article").first).to_have_accessible_name("many/0099")

    expect(page.locator(".entry.turn")).to_have_count(40)
    press(page, "Older")
    expect(page.locator(".entry.turn .label")).to_have_text([f"prompt {n}" for n in range(10, 0, -1)])

    press(page, "Undo this turn")
    expect(dialog.get_by_role("article")).to_have_count(25)
    press(dialog, "Show more diffs")
    expect(dialog.get_by_role("article").last).to_have_accessible_name("many/0049")
    press(dialog, "Apply")
    expect(dialog.get_by_role("status")).to_have_text(re.compile(r"Restoring… [\d,]+ of [\d,]+"))
    progress_seen.touch()
    expect(dialog).to_contain_text("Done: 3,002 removed")
    assert os.listdir(ws.path) == ["counter"]


def test_a_turn_that_is_still_running_is_undone_only_when_asked_twice(ws, serve, page):
    ws.mount()
    command = [COWFS, "run", "--", "sh", "-c", "touch file; echo; cat"]
    with subprocess.Popen(command, cwd=ws.path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        page.goto(serve().url)
        press(page, "Undo this turn")
        press(page, "Apply")
        expect(page.get_by_role("alert")).to_contain_text("still running")
        assert (ws / "file").exists()
        press(page, "Go ahead anyway")
        apply(page)
        assert not (ws / "file").exists()


def test_gaps_and_errors_are_named(ws, serve, page):
    (ws / "cache.tmp").write_text("old")
    ws.mount("--exclude", "*.tmp")
    ws.turn("echo new > cache.tmp; touch kept")
    served = serve()
    page.goto(served.url)
    expect(page.get_by_role("main").locator(".notice.warn")).to_contain_text("cache.tmp")
    expect(page.locator(".entry.turn")).to_contain_text("partly covered")
    page.goto(f"{served.url}#ref=99")
    expect(page.get_by_role("alert")).to_contain_text("99")
    ws.kill_daemon()
    expect(page.locator("#alerts")).to_contain_text("cowfs mount")
    served.stop()
    expect(page.locator("#alerts")).to_contain_text("no longer answers")
