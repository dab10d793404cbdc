"""Takes docs/ui.png from a real history: `PYTHONPATH=tests python -m web.picture`."""

import contextlib
import os
import tempfile
from pathlib import Path

from playwright.sync_api import expect
from web.controls import turn
from web.served import Served, chromium
from workspaces import Workspace, environment

from cowfs import Client

CONFIG = '''"""The shop's settings."""

import json
from pathlib import Path


def load(path=Path("settings.json")):
    settings = json.loads(path.read_text())
    return {"currency": "EUR", **settings}
'''
PROJECT = """
mkdir -p src/shop data; echo TOKEN=example > .env; printf '.env\\ndata/\\n' > .gitignore
echo 'def total(items): return sum(items)' > src/shop/cart.py
printf 'id,total\\n1041,59.90\\n1042,12.50\\n' > data/orders.csv
echo '# Shop' > README.md
git init -qb main; git add .; git commit -qm 'Start the shop'; git branch experiment
"""
STEPS = {
    "Edit src/shop/config.py": "sed -i 's/settings.json/settings.toml/; s/json/tomllib/' src/shop/config.py",
    "Write settings.toml": "echo 'currency = \"USD\"' > settings.toml",
    "rm -rf data/": None,
    'git commit -qam "Read settings from TOML"': None,
    "git branch -D experiment": None,
}


def make_history(ws):
    (ws / "src/shop").mkdir(parents=True)
    (ws / "src/shop/config.py").write_text(CONFIG)
    ws.sh(PROJECT)
    ws.mount()
    turn(ws, "sed -i 's/sum(items)/sum(items) * 0.9/' src/shop/cart.py", "Add discounts to the cart", "codex")
    turn(ws, "sed -i s/json/orjson/ src/shop/config.py", "Try a faster JSON parser", "codex")
    ws.client.undo()
    ws.sh("echo 'A small shop.' >> README.md")
    ws.client.checkpoint("before-toml")
    with Client(ws.path, session="claude") as agent, agent.turn("Move the settings to TOML, and clean up"):
        for label, script in STEPS.items():
            with agent.step(label):
                ws.sh(script or label)


@contextlib.contextmanager
def shop():
    with tempfile.TemporaryDirectory(prefix="cowfs-") as root:
        os.environ.update(environment(Path(root)), HOME=root)
        ws = Workspace(Path(root))
        try:
            make_history(ws)
            served = Served(ws.path)
            yield ws, served
            served.stop()
        finally:
            ws.close()


def main():
    with shop() as (_, served), chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 1000}, locale="en-GB")
        page.goto(served.url)
        expect(page.locator(".code mark").first).to_be_visible(timeout=20_000)
        page.screenshot(path=Path(__file__).parents[2] / "docs/ui.png")


if __name__ == "__main__":
    main()
