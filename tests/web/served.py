"""A running `cowfs ui`, and the system's own browsers to look at it."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
from urllib.parse import parse_qs, quote, urlsplit

from playwright.sync_api import sync_playwright
from workspaces import COWFS

BROWSERS = ("chromium", "firefox")


class Served:
    def __init__(self, directory, flags=("--no-open",), env=None):
        self.process = subprocess.Popen(
            [COWFS, "ui", "--json", *flags],
            cwd=directory,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.url = json.loads(self.process.stdout.readline())["url"]
        parts = urlsplit(self.url)
        self.port, self.origin = parts.port, f"http://{parts.netloc}"
        (self.token,) = parse_qs(parts.query)["token"]

    def request(self, path, body=None, **headers):
        """Gives the response, with its bytes in `body`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            headers = {"Content-Type": "application/json", **headers}
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            response.body = response.read()
            return response

    def call(self, route, **params):
        response = self.request(f"/{self.token}/api/{route}", json.dumps(params), Origin=self.origin)
        return json.loads(response.body)

    def file(self, route, **source):
        return self.request(f"/{self.token}/api/{route}?source={quote(json.dumps(source))}")

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def stop(self):
        if self.process.returncode is None:
            self.process.terminate()
            _, errors = self.process.communicate(timeout=20)
            assert (self.process.returncode, errors) == (0, "")


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{names[0]} is not on PATH; `apt-get install {names[0]}` adds it"
    return found


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_program("chromium"))


@contextlib.contextmanager
def firefox():
    """Over WebDriver BiDi, as Playwright's usual protocol needs a patched build."""
    with sync_playwright() as playwright:
        yield playwright.firefox.launch(
            channel="moz-firefox", executable_path=_program("firefox-esr", "firefox")
        )


def launch(name=None):
    return {"chromium": chromium, "firefox": firefox}[name or os.environ.get("TEST_BROWSER", "chromium")]()
