"""What the page says about a plan, and after an answer was lost."""

import pytest
from playwright.sync_api import expect
from web.controls import apply, press, turn

pytestmark = pytest.mark.slow


def lose_the_answer(page, pattern, is_meant=lambda request: True):
    """The server carries out the matching requests, and the page never hears of it."""

    def handle(route):
        if not is_meant(route.request):
            return route.continue_()
        route.fetch(headers={**route.request.headers, "Origin": page.url.partition("/?")[0]})
        return route.abort()

    page.route(pattern, handle)


def test_a_lost_answer_leads_to_no_second_undo_and_no_false_comfort(ws, serve, page):
    ws.sh("touch README; git init -qb main; git add .; git commit -qm first")
    ws.mount()
    turn(ws, "echo 1 > one", "one")
    turn(ws, "echo 2 > two", "two")
    lose_the_answer(page, "**/api/apply/**")
    lose_the_answer(page, "**/api/purge")
    lose_the_answer(page, "**/api/commit", lambda request: not request.post_data_json.get("dry_run"))
    page.goto(f"{serve().url}#ref=1")
    dialog = page.get_by_role("dialog")
    press(page, "Undo last turn")
    press(dialog, "Apply")
    press(dialog, "Show the plan again")
    expect(dialog).to_contain_text("It is done")
    press(dialog, "Close")
    assert ws.sh("ls") == "README\none"

    press(page, "Commit…")
    press(dialog, "Commit")
    expect(dialog).to_contain_text("The commit may have been made")
    press(dialog, "Cancel")
    press(page, "Quarantine")
    press(page, "Purge…")
    press(dialog, "Erase")
    expect(dialog).to_contain_text("may have been erased")
    expect(dialog).not_to_contain_text("history is kept")


def test_a_plan_names_my_files_and_says_that_edits_overlap(ws, serve, page):
    ws.sh("seq 9 > f; git init -qb main; git add .; git commit -qm first")
    ws.mount()
    turn(ws, "sed -i s/5/agent/ f", "edit")
    ws.sh("git commit -qam second; sed -i s/agent/mine/ f; touch m1 m2 m3 m4 m5 m6 m7")
    page.goto(f"{serve().url}#ref=1")
    dialog = page.get_by_role("dialog")
    press(page, "Restore to before it")
    expect(dialog.locator(".notice .targets code")).to_have_text(["f", *(f"m{n}" for n in range(1, 8))])
    press(dialog, "Cancel")
    press(page, "Undo this turn")
    dialog.get_by_label("Merge").check()
    expect(dialog).to_contain_text("the edits overlap")


def test_a_preview_leaves_a_dead_mount_and_its_alert(ws, serve, page):
    ws.mount().turn("touch made")
    page.goto(serve().url)
    ws.kill_daemon()
    expect(page.locator("#alerts")).to_contain_text("daemon has died")
    press(page, "Undo last turn")
    expect(page.get_by_role("dialog")).to_contain_text("run cowfs mount")
    assert ws.client.status()["state"] == "dead"
    expect(page.locator("#alerts")).to_contain_text("daemon has died")


def test_redo_is_promised_only_where_it_works_and_displaces_no_edit_by_hand(ws, serve, page):
    ws.sh("echo original > f")
    ws.mount()
    turn(ws, "touch other", "elsewhere", "one")
    turn(ws, "echo changed > f", "edit", "two")
    page.goto(f"{serve().url}#ref=2")
    dialog = page.get_by_role("dialog")
    press(page, "Undo this turn")
    apply(page)
    press(page, "Redo")
    apply(page)
    press(page, "Quarantine")
    expect(page.locator("tbody td:nth-child(3)")).to_have_text(["Put back by an undo", "two"])
    page.goto(f"{page.url}&session=one")
    press(page.get_by_role("row").filter(has_text="Put back"), "Bring back")
    press(dialog, "Apply")
    expect(dialog).to_contain_text("clear the session filter")
