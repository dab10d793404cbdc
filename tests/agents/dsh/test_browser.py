"""The buttons of DSH's web GUI, in Chromium. Screenshots are left in the cache, under dsh-screenshots."""

import re

import pytest
from agents.dsh.harness import Gate, Session, bash, write
from agents.harnesses import CACHE
from playwright.sync_api import expect
from web.served import launch
from workspaces import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=alert(1)>.txt"


class Gui:
    def __init__(self, page, dsh):
        self.page, self.dsh = page, dsh
        self.box = page.locator("textarea")
        self.undo_buttons = page.get_by_role("button", name="Undo file changes")
        self.rewind_buttons = page.get_by_role("button", name="Rewind to before this message")
        self.dialog = page.locator(".cowfs-dialog")
        self.answers = page.locator(".cowfs-row")

    def type(self, line):
        self.box.fill(line)
        self.box.press("Enter")

    def prompt(self, prompt, *calls):
        answered = self.undo_buttons.count()
        self.dsh.model.on(prompt, *calls, f"Done: {prompt}.")
        self.type(prompt)
        expect(self.undo_buttons).to_have_count(answered + 1)
        return self.dsh.model.asked[prompt][0]

    def button(self, name):
        return self.dialog.get_by_role("button", name=name, exact=True)

    def section(self, name):
        return self.dialog.get_by_role("region", name=name, exact=True)

    def confirm(self, name):
        self.button(name).click()
        expect(self.dialog).to_be_hidden()

    def events(self):
        [listed] = self.dsh.call("session.list", {})["items"]
        return Session(self.dsh, listed["sessionId"]).events()

    def commands_run(self):
        runs = [event["data"] for event in self.events() if event["type"] == "command/run"]
        return [f"/{run['name']}{run['args']}".partition(" --expect ")[0] for run in runs]

    def photograph(self, name):
        self.page.screenshot(path=CACHE / "dsh-screenshots" / f"{name}.png")


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture
def gui(dsh, ws, browser):
    """A new conversation, mounted with the button. A script error or an alert fails the test."""
    dsh.env["COWFS_MAX_FILE_SIZE"] = "1M"
    dsh.start_web().call("workspace.create", {"path": str(ws.path)})
    faults = []
    with browser.new_context(viewport={"width": 1300, "height": 900}, locale="en-US") as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.goto(dsh.url)
        page.get_by_role("button", name="Continue").click()
        gui = Gui(page, dsh)
        banner = page.get_by_text("nothing is recorded")
        expect(banner).to_be_visible()
        gui.photograph("not-mounted")
        page.get_by_role("button", name="Mount").click()
        expect(banner).to_be_hidden()
        expect(gui.answers).to_contain_text("cowfs is recording changes")
        assert ws.client.status()["mounted"]
        yield gui
        gui.photograph("last")
    assert faults == []


@pytest.fixture
def upgrade(dsh):
    """Has the plugin see the API of DSH 0.1.5, and after a call that of 0.1.7. It must precede `gui`."""
    return dsh.imitate_newer_api().touch


def test_the_undo_button_shows_its_plan_and_the_quarantine_is_cleared(gui, ws):
    gui.prompt("tidy up", bash("echo uno > a.txt; rm b.txt"), write(MARKUP, "<b>new</b>\n"))
    expect(gui.page.get_by_text('deleted 1 file that is not in git: "b.txt"').last).to_be_visible()
    gui.page.get_by_role("button", name="Dismiss").click()
    gui.prompt("add notes", write("notes.txt", "notes\n"))
    gui.prompt("just talk")
    after = ws.tree()

    gui.undo_buttons.last.click()
    expect(gui.dialog).to_contain_text("There are no files to restore.")
    expect(gui.button("Undo")).to_be_disabled()
    gui.confirm("Cancel")

    gui.undo_buttons.first.click()
    expect(gui.dialog.locator("p").first).to_have_text(
        "1 to bring back, 1 to revert, 1 to remove, 2 to quarantine"
    )
    expect(gui.section("Files").locator("li")).to_have_text(
        [f"remove{MARKUP}", "reverta.txt", "bring backb.txt"]
    )
    expect(gui.section("Goes to quarantine").locator("li")).to_have_text([MARKUP, "a.txt"])
    expect(gui.section("Diff").locator(".cowfs-removed")).to_have_text(["-<b>new</b>", "-uno"])
    expect(gui.section("Diff").locator(".cowfs-added")).to_have_text(["+one", "+two"])
    gui.photograph("undo")
    assert ws.tree() == after
    gui.confirm("Undo")
    assert ws.sh("echo *; cat a.txt") == "a.txt b.txt notes.txt\none"
    expect(gui.answers.last).to_contain_text('Undid turn 1 "tidy up"')
    expect(gui.undo_buttons).to_have_text(["Undone", "", ""])

    with ws.client.turn("from a script"):
        ws.sh("echo x > script.txt")
    ws.cowfs("undo")
    gui.page.get_by_role("button", name="Settings").click()
    gui.page.get_by_role("button", name="Quarantine").click()
    mine = gui.page.get_by_role("group", name="A title")
    expect(mine).to_contain_text(MARKUP)
    expect(gui.page.get_by_role("group", name="default")).to_contain_text("script.txt")
    expect(mine.locator("li").first).to_contain_text(re.compile(r"\d:\d\d.* turn 1, "))
    gui.photograph("quarantine")
    mine.get_by_role("button", name="Clear").click()
    gui.page.keyboard.press("Escape")
    expect(gui.dialog).to_be_hidden()
    assert ws.client.quarantine()["total"] == 3
    mine.get_by_role("button", name="Clear").click()
    gui.photograph("clear")
    gui.confirm("Erase")
    expect(mine).to_be_hidden()
    assert [entry["path"] for entry in ws.client.quarantine()["entries"]] == ["script.txt"]
    mount, undo, purge = gui.commands_run()
    assert (mount, undo) == ("/undo mount", "/undo 1") and purge.startswith("/undo purge session-")


def test_rewind_puts_the_message_back_in_the_box_once(gui, ws):
    gui.prompt("first wish", bash("echo 1 >> a.txt"))
    before_second = ws.tree()
    gui.prompt("second wish\nin two lines", bash("rm b.txt"))
    gui.prompt("third wish", write("c.txt", "three\n"))

    gui.rewind_buttons.nth(1).click()
    expect(gui.section("Files").locator("li")).to_have_text(["bring backb.txt", "removec.txt"])
    gui.photograph("rewind")
    gui.confirm("Rewind")
    assert ws.tree() == before_second
    expect(gui.box).to_have_value("second wish\nin two lines")
    expect(gui.rewind_buttons).to_have_count(1)
    gui.photograph("rewound")

    gui.box.fill("")
    gui.page.reload()
    expect(gui.page.locator("[data-chat-flow-kind=user]").last).to_have_css("opacity", "0.35")
    expect(gui.box).to_have_value("")
    sent = gui.prompt("fourth wish", write("d.txt", "four\n")).text
    assert "first wish" in sent and "second wish" not in sent and "third wish" not in sent

    gui.box.fill("half a thought")
    gui.rewind_buttons.last.click()
    gui.dialog.get_by_label("Conversation only").check()
    gui.confirm("Rewind")
    expect(gui.box).to_have_value("fourth wish\n\nhalf a thought")
    assert (ws / "d.txt").exists()

    gui.type("/rewind 1")
    expect(gui.box).to_have_value("first wish")
    assert ws.sh("echo *; cat a.txt") == "a.txt b.txt\none"
    assert gui.commands_run()[1:] == ["/rewind 2", "/rewind conversation 2", "/rewind 1"]


def test_an_edit_made_while_the_confirmation_is_open_is_not_lost(gui, ws):
    gui.prompt("change both", bash("echo 1 >> a.txt; echo 2 >> b.txt"))
    gui.rewind_buttons.click()
    expect(gui.button("Rewind")).to_be_enabled()
    ws.sh("echo mine > a.txt")
    gui.button("Rewind").click()
    expect(gui.section("Conflicts")).to_contain_text("a.txt")
    expect(gui.button("Rewind")).to_be_disabled()
    gui.photograph("conflict")
    assert ws.sh("cat a.txt b.txt") == "mine\ntwo\n2"
    expect(gui.box).to_have_value("")

    gui.dialog.get_by_label("On a conflict").select_option("--skip-conflicts")
    gui.confirm("Rewind")
    assert ws.sh("cat a.txt b.txt") == "mine\ntwo"
    expect(gui.box).to_have_value("change both")


def test_long_lists_are_shown_whole_and_clear_erases_only_what_was_listed(gui, ws):
    gui.prompt("write many", bash("echo x > x.txt; touch $(seq -f %03g.txt 129)"))
    gui.prompt("write more", bash("echo z > z.txt"))
    gui.type("/undo preview --patch 1 file @x.txt ")
    expect(gui.answers.last).to_contain_text(re.compile(r"\n-x\b"))
    gui.undo_buttons.first.click()
    expect(gui.section("Files").locator("li")).to_have_count(130)
    expect(gui.section("Goes to quarantine").locator("li")).to_have_count(130)
    gui.confirm("Undo")
    gui.page.get_by_role("button", name="Settings").click()
    gui.page.get_by_role("button", name="Quarantine").click()
    entries = gui.page.locator(".cowfs-entry")
    for shown in (100, 130):
        gui.page.get_by_role("button", name="Show more").click()
        expect(entries).to_have_count(shown)
    last = entries.last.locator("code").inner_text()
    entries.last.get_by_role("button", name="Bring back").click()
    gui.confirm("Bring back")
    expect(gui.page.locator(".cowfs-result")).to_contain_text(f"Brought back {last}")
    expect(gui.page.locator(".cowfs-result")).to_be_in_viewport(ratio=1)
    expect(entries.last).to_be_in_viewport()
    gui.photograph("brought-back")
    assert ws.sh("echo *").split() == sorted(["a.txt", "b.txt", last, "z.txt"])

    gui.page.get_by_role("button", name="Clear").click()
    ws.cowfs("undo", "2")
    gui.confirm("Erase")
    expect(entries).to_contain_text(["z.txt"])
    assert [entry["path"] for entry in ws.client.quarantine()["entries"]] == ["z.txt"]

    gui.page.set_viewport_size({"width": 420, "height": 800})
    gui.page.reload()
    expect(gui.undo_buttons).to_have_count(2)
    gui.page.locator("button[aria-haspopup=dialog]").first.click()
    gui.page.get_by_role("button", name="Quarantine").click()
    for text in (entries.locator("code"), gui.page.locator(".cowfs-bar h3")):
        text.click()
        assert text.bounding_box()["height"] < 30
    gui.photograph("narrow")


def test_a_file_that_was_left_is_named_by_the_next_plan_and_to_the_model(gui, ws):
    gui.prompt("change all", bash("echo 1 >> a.txt; echo 2 >> b.txt; head -c 99 /dev/zero > c.bin"))
    ws.sh("echo mine > a.txt")
    gui.undo_buttons.click()
    on_conflict = gui.dialog.get_by_label("On a conflict")
    on_conflict.select_option("--merge")
    expect(gui.section("Conflicts")).to_contain_text(re.compile("a.txt.*it cannot be merged: .+"))
    expect(gui.button("Undo")).to_be_disabled()
    on_conflict.select_option("--force")
    expect(gui.section("Conflicts")).to_contain_text(re.compile("a.txt.*it will be overwritten"))
    on_conflict.select_option("--skip-conflicts")
    expect(gui.section("Files").locator("li")).to_have_text(["revertb.txt", "removec.bin"])
    expect(gui.section("Diff")).to_have_text(re.compile("c.binBinary contents$"))
    ws.sh("echo mine too > b.txt")
    gui.button("Undo").click()
    expect(gui.section("Conflicts").locator("code")).to_have_text(["a.txt", "b.txt"])
    expect(gui.button("Undo")).to_be_disabled()
    gui.photograph("new-plan")
    assert (ws / "c.bin").exists()
    on_conflict.select_option("--skip-conflicts")
    gui.confirm("Undo")
    expect(gui.undo_buttons).to_have_text("Undone in part")
    expect(gui.answers.last).to_contain_text(
        re.compile(r'Conflicts:.*"b.txt".*Paths:\s+remove "c.bin"', re.S)
    )

    gui.rewind_buttons.click()
    expect(gui.section("Conflicts").locator("code")).to_have_text(["a.txt", "b.txt"])
    on_conflict.select_option("--skip-conflicts")
    gui.confirm("Rewind")
    expect(gui.answers.last).to_contain_text('"a.txt"')
    assert (
        'only in part, so some differ from what is shown above. Not restored: "a.txt", "b.txt".'
        in gui.prompt("go on").text
    )


def test_a_turn_that_was_stopped_failed_or_not_wholly_saved_can_be_undone(gui, ws):
    ws.turn("touch by-a-script")
    gui.type("/undo 1")
    expect(gui.answers).to_contain_text("Undid turn 1")
    gui.photograph("no-message-yet")

    before = ws.tree()
    gate = Gate("Too late.")
    gui.dsh.model.on("stop me", bash("rm a.txt"), gate)
    gui.type("stop me")
    gate.wait()
    gui.page.get_by_role("button", name="Stop").click()
    expect(gui.undo_buttons).to_have_count(1)
    gate.opened.set()
    gui.dsh.model.on("fail", bash("rm b.txt"), 400)
    gui.type("fail")
    expect(gui.undo_buttons).to_have_text(["Undo file changes"] * 2)
    gui.photograph("unfinished")
    for button in gui.undo_buttons.all():
        button.click()
        gui.confirm("Undo")
    assert ws.tree() == before
    expect(gui.undo_buttons).to_have_text(["Undone"] * 2)

    ws.turn("head -c 2M /dev/urandom > unsaved")
    gui.prompt("spoil it", bash("echo x > unsaved; rm a.txt"))
    gui.undo_buttons.last.click()
    expect(gui.section("Cannot be brought back")).to_contain_text("unsaved")
    gui.confirm("Undo")
    expect(gui.answers.last).to_contain_text(re.compile('in part: 1 restored.*"unsaved"', re.S))
    expect(gui.answers.last.locator(".cowfs-bad")).to_have_count(0)
    assert (ws / "a.txt").exists()


def test_the_api_of_newer_releases_and_a_log_that_one_has_migrated(upgrade, gui, ws):
    gui.prompt("old wish." + " Take your time." * 1000)
    gui.type("/compact ")
    eventually(lambda: any(event["type"] == "compaction/end" for event in gui.events()), 60)
    gui.prompt("first wish", bash("rm a.txt"))
    gui.prompt("second wish", bash("rm b.txt"))
    before_upgrade = gui.events()[-1]["seq"]
    upgrade()

    gui.prompt("third wish", write("c.txt", "three\n"))
    gui.undo_buttons.last.click()
    gui.confirm("Undo")
    expect(gui.undo_buttons).to_have_text(["", "", "", "Undone"])
    assert 'Removed:\n  "c.txt"' in gui.prompt("fourth wish", write("d.txt", "four\n")).text
    gui.rewind_buttons.nth(2).click()
    gui.confirm("Rewind")
    assert ws.sh("echo *") == "b.txt"
    expect(gui.box).to_have_value("second wish")
    expect(gui.rewind_buttons).to_have_count(2)
    expect(gui.page.locator("[data-chat-flow-kind=user]").last).to_have_css("opacity", "0.35")
    gui.type("/rewind 1")
    expect(gui.answers.last).to_contain_text("message 1 is before it")

    gui.dsh.model.on("fail", 400)
    gui.type("fail")
    expect(gui.undo_buttons.last).to_have_text("Undo file changes")
    [request] = gui.dsh.model.asked["fail"]
    assert "first wish" in request.text and "second wish" not in request.text
    sources = [event["data"].get("source") for event in gui.events() if event["seq"] > before_upgrade]
    assert {source["kind"] for source in sources if "cowfs" in str(source)} == {"plugin:cowfs"}
    gui.page.get_by_role("button", name="Settings").click()
    gui.page.get_by_role("button", name="Quarantine").click()
    expect(gui.page.locator(".cowfs-entry")).to_contain_text(["d.txt", "c.txt"])
    assert (ws.out / "dsh.log").read_text().count("cowfs:") == 0
