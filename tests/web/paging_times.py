"""Measures how soon the page shows a large history: `PYTHONPATH=tests python -m web.paging_times`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from web.served import Served, chromium
from workspaces import Workspace, environment

RUNS = 5


def wait_for(page, selector):
    """Looks at every frame. Playwright's own waiting backs off to half a second between looks."""
    look = "while (!document.querySelector(selector)) await new Promise(requestAnimationFrame)"
    page.evaluate(f"async (selector) => {{ {look} }}", selector)


def open_turn(page):
    wait_for(page, ".entry.turn")
    wait_for(page, ".file .code")


def open_large_file(page):
    wait_for(page, ".file")
    page.get_by_role("button", name="After").click()
    wait_for(page, "dialog pre")


def record_turns(count):
    def record(ws):
        for number in range(count):
            with ws.client.turn(f"prompt {number}"):
                (ws / f"file{number % 100}.py").write_text(f"value = {number}\n")

    return record


def record_files(count):
    def record(ws):
        with ws.client.turn("many files"):
            for number in range(count):
                directory = ws / f"package{number // 100:03}"
                if number % 100 == 0:
                    directory.mkdir()
                (directory / f"module{number}.py").write_text(f"value = {number}\n")

    return record


def record_large_file(ws):
    ws.turn("seq 20000000 | head -c 100000000 > large.txt")


CASES = {
    "A turn of one file": (record_turns(1), open_turn),
    "A turn of 50,000 files": (record_files(50_000), open_turn),
    "A history of 10,000 turns": (record_turns(10_000), open_turn),
    "A 100 MB file": (record_large_file, open_large_file),
}


def seconds_to_open(browser, directory, wait):
    served = Served(directory)
    times = []
    for _ in range(RUNS):
        with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
            started = time.perf_counter()
            page.goto(served.url)
            wait(page)
            times.append(time.perf_counter() - started)
    served.stop()
    return f"{statistics.median(times):.2f} s (first {times[0]:.2f})"


def main():
    print("| | Mounted | Not mounted |\n|---|---|---|")
    with chromium() as browser:
        for name, (record, wait) in CASES.items():
            with tempfile.TemporaryDirectory(prefix="cowfs-") as root:
                os.environ.update(environment(Path(root)))
                ws = Workspace(Path(root))
                try:
                    record(ws.mount("--keep-turns", 20_000))
                    mounted = seconds_to_open(browser, ws.path, wait)
                    ws.unmount()
                    print(f"| {name} | {mounted} | {seconds_to_open(browser, ws.path, wait)} |", flush=True)
                finally:
                    ws.close()


if __name__ == "__main__":
    main()
