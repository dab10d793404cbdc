"""The real DeepSeek Harness, at the versions in package.json, against a scripted model on loopback."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import urllib.request
import uuid
from collections import deque
from pathlib import Path

from agents.harnesses import CACHE, NPM_ENVIRONMENT, node_directory
from agents.mock_model import MockModel, ToolCall
from workspaces import COWFS, environment, eventually

PINS = Path(__file__).with_name("package.json")
NEWER = Path(__file__).with_name("newer")


def programs():
    """Installs Node and DSH on first use, and returns their part of a PATH."""
    prefix = CACHE / f"dsh-{hashlib.sha256(PINS.read_bytes()).hexdigest()[:12]}"
    prefix.mkdir(parents=True, exist_ok=True)
    with open(prefix / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        node = node_directory()
        if not (prefix / "installed").exists():
            shutil.copy(PINS, prefix)
            flags = ["--legacy-peer-deps", "--ignore-scripts", "--no-audit", "--no-fund"]
            env = {**NPM_ENVIRONMENT, "PATH": f"{node}:{NPM_ENVIRONMENT['PATH']}"}
            subprocess.run(["npm", "install", *flags], cwd=prefix, env=env, check=True)
            (prefix / "installed").touch()
    return f"{prefix}/node_modules/.bin:{node}"


def bash(command):
    return ToolCall("bash", {"command": command, "description": "Runs a command"})


def write(path, content):
    return ToolCall("write", {"file_path": path, "content": content})


def subagent(prompt, background):
    return ToolCall("subagent", {"description": "Helps", "prompt": prompt, "run_in_background": background})


class Gate:
    """A reply that the model holds back until the test opens the gate."""

    def __init__(self, reply):
        self.reply = reply
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, request):
        self.reached.set()
        assert self.opened.wait(60)
        return self.reply

    def wait(self):
        assert self.reached.wait(60)


class Model(MockModel):
    """Keeps a script for each prompt, as sessions and subagents ask at the same time."""

    def __init__(self):
        super().__init__()
        self.scripts, self.asked = {}, {}

    def on(self, prompt, *replies):
        self.scripts[prompt], self.asked[prompt] = deque(replies), []

    def answer(self, request):
        self.script(self._next_reply)
        return super().answer(request)

    def _next_reply(self, request):
        said = [message["content"] for message in request.body["messages"] if message["role"] == "user"]
        prompt = next((each for text in said[::-1] for each in self.scripts if text.startswith(each)), None)
        self.asked.setdefault(prompt, []).append(request)
        reply = self.scripts[prompt].popleft() if self.scripts.get(prompt) else "Done."
        return reply(request) if callable(reply) else reply


class Dsh:
    """A throwaway DSH home, into which the plugin is installed as a user would."""

    def __init__(self, ws, model, path):
        self.ws, self.model = ws, model
        self.home = ws.root / "home/.dsh"
        self.env = {
            **environment(ws.root),
            "PATH": f"{path}:{os.environ['PATH']}",
            "DSH_TELEMETRY_DISABLED": "1",
            "DEEPSEEK_API_KEY": "dummy",
            "DEEPSEEK_BASE_URL": model.url,
            "DEEPSEEK_SEARCH_BASE_URL": model.url,
        }
        self.server = None
        self.run(COWFS, "install", "dsh")

    def run(self, *command):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
        done = subprocess.run(command, cwd=self.ws.path, env=self.env, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def patch(self, *rows):
        """The user's own layer over every profile."""
        for profile in ("headless", "web"):
            (self.home / "profiles" / profile / "cordis.patch.yml").write_text(json.dumps(rows))

    def imitate_newer_api(self):
        """Puts newer/ between DSH and the web profile's plugin. Returns the file that upgrades it further."""
        plugin = self.home / "profiles/web/dsh-cowfs"
        (plugin / "index.js").rename(plugin / "plugin.js")
        shutil.copy(NEWER / "host.js", plugin / "index.js")
        client = (plugin / "client.js").read_text()
        client = client.replace("window.__ModuleLoader__.load", "loadAsInNewerDsh")
        (plugin / "client.js").write_text((NEWER / "client.js").read_text() + client)
        return plugin / "upgraded"

    def headless(self, prompt, *replies, before=()):
        self.model.on(prompt, *replies)
        done = self.run(*before, "dsh", "--profile", "headless", prompt)
        assert not self.model.scripts[prompt], done.stdout + done.stderr
        return done

    def start_web(self):
        log = self.ws.out / "dsh.log"
        with log.open("w") as output:
            self.server = subprocess.Popen(
                ["dsh", "web", "--no-open", "--host", "127.0.0.1", "--port", "0"],
                cwd=self.ws.path,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def address():
            assert self.server.poll() is None, log.read_text()
            return re.search(r"http://127\.0\.0\.1:\d+", log.read_text())

        self.url = eventually(address, 90)[0]
        return self

    def stop(self, how=signal.SIGTERM):
        if self.server:
            self.server.send_signal(how)
            self.server.wait(30)
            self.server = None

    def call(self, method, payload, channel="api"):
        message = {"type": "client-request", "rpcId": str(uuid.uuid4()), "method": method, "payload": payload}
        headers = {"Content-Type": "application/json"}
        url = f"{self.url}/{channel}/{method}"
        request = urllib.request.Request(url, json.dumps(message).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            result = json.load(reply)["result"]
        assert result["ok"], result
        return result.get("value")

    def session(self, **options):
        return Session(self, self.call("session.create", {"cwd": str(self.ws.path), **options})["sessionId"])


class Session:
    def __init__(self, dsh, session_id):
        self.dsh, self.id = dsh, session_id

    def send(self, prompt, *replies, mode="queue"):
        self.dsh.model.on(prompt, *replies)
        content = [{"type": "text", "text": prompt}]
        self.dsh.call("session.prompt", {"sessionId": self.id, "mode": mode, "content": content})

    def is_running(self):
        sessions = self.dsh.call("session.list", {})["items"]
        return next(each["running"] for each in sessions if each["sessionId"] == self.id)

    def finish(self, prompt):
        """Waits for the answer to `prompt`, and returns the requests that the model got for it."""
        model = self.dsh.model
        eventually(lambda: model.asked[prompt] and not model.scripts[prompt] and not self.is_running(), 60)
        return model.asked[prompt]

    def prompt(self, prompt, *replies):
        self.send(prompt, *replies)
        return self.finish(prompt)

    def command(self, line, kind="success"):
        result = self.dsh.call("commands/execute", {"args": {"agentId": self.id, "line": line, "images": []}})
        assert result["result"]["kind"] == kind, result
        return result["result"]["text"]

    def events(self):
        history = self.dsh.call("session.history", {"sessionId": self.id})
        return [entry["event"] for entry in history["events"]]
