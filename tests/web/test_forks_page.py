"""The page's view of the forks."""

import pytest
from playwright.sync_api import expect
from web.controls import apply, card, heading, press

pytestmark = pytest.mark.slow


def test_forks_are_listed_compared_adopted_and_discarded(ws, serve, page):
    ws.sh("echo start > app.py")
    ws.mount()
    for name in ("quick", "careful"):
        ws.client.run_in_fork(name, ["sh", "-c", f"echo {name} > app.py"])
    page.goto(serve().url)
    press(page, "Forks")
    listed = page.get_by_role("navigation", name="Forks").get_by_role("link")
    expect(listed).to_have_text(["quick1 change", "careful1 change"])
    listed.last.click()
    expect(heading(page)).to_have_text("careful")
    expect(card(page, "app.py").locator("td.code")).to_have_text(["start", "careful"])
    page.get_by_label("Compare with").select_option("quick")
    expect(heading(page)).to_have_text("From quick to careful")
    expect(card(page, "app.py").locator("td.code")).to_have_text(["quick", "careful"])

    press(page, "Adopt…")
    expect(page.get_by_role("dialog")).to_contain_text("The plan: 1 modified")
    assert ws.sh("cat app.py") == "start"
    apply(page)
    assert ws.sh("cat app.py") == "careful"

    listed.first.click()
    expect(heading(page)).to_have_text("quick")
    press(page, "Adopt…")
    expect(page.get_by_role("dialog")).to_contain_text("1 conflict")
    press(page.get_by_role("dialog"), "Cancel")
    press(page, "Discard…")
    press(page.get_by_role("dialog"), "Discard")
    expect(heading(page)).to_have_text("careful")
    assert [fork["name"] for fork in ws.client.forks()["forks"]] == ["careful"]
