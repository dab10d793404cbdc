import pytest
from playwright.sync_api import expect
from web.served import Served, launch

expect.set_options(timeout=20_000)


@pytest.fixture
def serve(ws):
    """Starts `cowfs ui` from inside the workspace, as a person would."""
    started = []

    def start(directory=ws.path, **options):
        started.append(Served(directory, **options))
        return started[-1]

    yield start
    for served in started:
        served.stop()


# Playwright runs an asyncio loop in this thread until it is closed, which other tests must not inherit.
@pytest.fixture(scope="module")
def browser(request):
    """Chromium, unless the test or TEST_BROWSER names another."""
    with launch(getattr(request, "param", None)) as browser:
        yield browser


@pytest.fixture
def page(browser, serve):
    """A script error, an alert, a breach of the policy or a request elsewhere fails the test."""
    context = browser.new_context(viewport={"width": 1400, "height": 900})
    page = context.new_page()
    faults = []

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith("http://127.0.0.1:"):
            faults.append(request.url)

    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", on_console)
    page.on("request", on_request)
    yield page
    context.close()
    assert faults == []
