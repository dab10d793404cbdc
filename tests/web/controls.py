"""What a person does on the page."""

from playwright.sync_api import expect

from cowfs import Client


def press(scope, name):
    scope.get_by_role("button", name=name).click()


def card(scope, path):
    found = scope.get_by_role("article", name=path, exact=True)
    expect(found).to_be_attached()
    found.evaluate("card => card.scrollIntoView({block: 'nearest'})")
    return found


def apply(page, outcome="Done"):
    dialog = page.get_by_role("dialog")
    press(dialog, "Apply")
    expect(dialog).to_contain_text(f"{outcome}: ")
    press(dialog, "Close")


def enter(page, field, text):
    page.get_by_label(field).fill(text)
    page.keyboard.press("Enter")


def heading(page):
    return page.get_by_role("heading", level=1)


def turn(ws, script, label, session="agent"):
    with Client(ws.path, session=session) as agent, agent.turn(label):
        ws.sh(script)


def history_of(page, path):
    card(page, path).get_by_role("link", name="History").click()
