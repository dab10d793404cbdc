"""The page names the programs that changed files beside an agent."""

import re

import pytest
from playwright.sync_api import expect
from support.scenes import running

pytestmark = pytest.mark.slow


def test_a_change_by_another_process_is_named_in_the_turn_and_in_its_plan(ws, serve, page):
    with running(ws.mount(), "pause"):
        ws.sh("touch book")
    page.goto(f"{serve().url}#ref=1")
    named = re.compile("by touch.*book.*cowfs undo 2")
    expect(page.locator(".review")).to_contain_text(named)
    expect(page.locator(".entry.unmarked")).to_contain_text("by touch")
    page.get_by_role("button", name="Undo this turn").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(named)
    expect(dialog.get_by_role("button", name="Apply")).to_be_disabled()
