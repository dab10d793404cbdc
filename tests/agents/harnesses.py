"""The real harnesses, at pinned versions, with a throwaway home and a scripted model on loopback."""

import fcntl
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

from agents.mock_model import ToolCall
from workspaces import COWFS, environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cowfs-tests"
# npm needs the real home for its own settings, and fixtures replace it.
NPM_ENVIRONMENT = dict(os.environ)
NODE_MAJOR = 24


def node_directory():
    """Where a Node is that is new enough for DSH and Qwen Code. It is installed on first use."""
    if node := shutil.which("node", path=NPM_ENVIRONMENT["PATH"]):
        version = subprocess.check_output([node, "--version"], text=True)
        if int(version[1:].split(".")[0]) >= NODE_MAJOR:
            return Path(node).parent
    prefix = CACHE / f"node-{NODE_MAJOR}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "node.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            assert shutil.which("micromamba"), f"this needs Node {NODE_MAJOR} on PATH, or micromamba"
            shutil.rmtree(prefix, ignore_errors=True)
            create = [
                "micromamba",
                "create",
                "-qy",
                "-p",
                prefix,
                "-c",
                "conda-forge",
                f"nodejs={NODE_MAJOR}",
            ]
            subprocess.run(create, env=NPM_ENVIRONMENT, check=True)
            (prefix / "installed").touch()
    return prefix / "bin"


def _machine():
    return {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]


def _installed(name, package, version):
    prefix = CACHE / f"{name}-{version}"
    prefix.mkdir(parents=True, exist_ok=True)
    with open(prefix / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            flags = ["--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(
                ["npm", "install", *flags, f"{package}@{version}"], env=NPM_ENVIRONMENT, check=True
            )
            (prefix / "installed").touch()
    return prefix / "node_modules"


class Harness:
    """Set up as a user would: its own settings first, then `cowfs install`."""

    def __init__(self, ws, model):
        self.ws, self.model = ws, model
        self.home = ws.root / "home"
        self.modules = _installed(type(self).__name__.lower(), *self.package)
        self.started = False
        # Whatever a harness would still fetch goes to the mock, which refuses it.
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], model.url)
        self.env = {**environment(ws.root), **proxies, "NO_PROXY": "127.0.0.1,localhost"}
        self.configure()
        self.cowfs("install", self.name)

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)

    def cowfs(self, *arguments, check=True):
        done = subprocess.run(
            [COWFS, *map(str, arguments)],
            cwd=self.ws.path,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        assert done.returncode == 0 or not check, done.stdout
        return done.stdout

    def prompt(self, text, *replies):
        """Runs the next turn of one conversation, and returns the requests that the model got."""
        seen = len(self.model.requests)
        self.model.script(*replies)
        self.output = self.cowfs("run", "--harness", "--", *self.arguments(text))
        self.started = True
        assert not self.model.replies, self.output
        return self.model.requests[seen:]

    def stop(self):
        """Ends whatever the harness has left running."""

    def command(self, line):
        """Types the person's command, and returns what the harness printed."""
        return self.cowfs("run", "--", *self.command_arguments(line), check=False)


class Codex(Harness):
    name, package = "codex", ("@openai/codex", "0.177.3")

    def configure(self):
        off = ["plugins", "remote_plugin", "apps", "daemon_auto_start", "daemon_updates"]
        features = "\n".join(f"{name} = false" for name in [*off, "unbounded_connection_retries"])
        self.write(
            ".codex/config.toml",
            f"""# my settings
model = "mock"
model_provider = "mock"
check_for_update_on_startup = false
web_search = "disabled"
chatgpt_base_url = "{self.model.url}"
analytics.enabled = false
feedback.enabled = false

[features]
{features}

[model_providers.mock]
name = "mock"
base_url = "{self.model.url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
""",
        )

    def arguments(self, text):
        flags = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust", "-s", "workspace-write"]
        flags += ["-c", 'mcp_servers.cowfs.default_tools_approval_mode="approve"']
        flags += ["-c", "mcp_servers.cowfs.required=true"]
        resume = ["resume", "--last"] if self.started else []
        return [self.modules / ".bin/codex", "exec", *flags, *resume, text]

    def command_arguments(self, line):
        return self.arguments(f"$cowfs {line}")

    def shell(self, command):
        return ToolCall("exec_command", {"cmd": command, "login": False})

    def tool(self, name, **arguments):
        return ToolCall(name, arguments, namespace="mcp__cowfs")


class Gemini(Harness):
    name, package = "gemini", ("@google/gemini-cli", "0.72.0")

    def configure(self):
        self.env |= {
            "GEMINI_API_KEY": "dummy",
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        self.write(".gemini/settings.json", f"// my settings\n{json.dumps(settings, indent=2)}\n")

    def arguments(self, text):
        flags = ["-m", "gemini-2.5-flash", "--approval-mode", "yolo"]
        resume = ["--resume", "latest"] if self.started else []
        return [self.modules / ".bin/gemini", *flags, *resume, "-p", text]

    def command_arguments(self, line):
        return self.arguments(f"/cowfs {line}")

    def shell(self, command):
        return ToolCall("run_shell_command", {"command": command})

    def tool(self, name, **arguments):
        return ToolCall(f"mcp_cowfs_{name}", arguments)


class Opencode(Harness):
    name, package = "opencode", ("opencode-ai", "1.19.5")

    def configure(self):
        off = [
            "AUTOUPDATE",
            "MODELS_FETCH",
            "DEFAULT_PLUGINS",
            "LSP_DOWNLOAD",
            "CLAUDE_CODE",
            "EXTERNAL_SKILLS",
        ]
        self.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in off}
        self.env |= {"npm_config_offline": "true", "npm_config_registry": self.model.url}
        options = {"baseURL": f"{self.model.url}/v1", "apiKey": "dummy"}
        settings = {
            "autoupdate": False,
            "share": "disabled",
            "model": "mock/m",
            "enabled_providers": ["mock"],
            "provider": {
                "mock": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
            },
        }
        self.write(".config/opencode/opencode.json", json.dumps(settings))

    def arguments(self, text):
        resume = ["--continue"] if self.started else []
        # Given as one argument, a prompt with spaces would reach the model in quotes.
        return [self.modules / f"opencode-linux-{_machine()}/bin/opencode", "run", *resume, *text.split()]

    def command_arguments(self, line):
        return self.arguments(f"--command cowfs {line}")

    def shell(self, command):
        return ToolCall("bash", {"command": command, "description": "Runs a command"})

    def tool(self, name, **arguments):
        return ToolCall(f"cowfs_{name}", arguments)


class Opencode2(Opencode):
    """Its first client starts a background service, which `stop` ends."""

    package = ("@opencode/cli", "2.2.5")

    @property
    def program(self):
        return self.modules / f"@opencode/cli-linux-{_machine()}/bin/opencode"

    def arguments(self, text):
        return [self.program, "run", *["--continue"] * self.started, *text.split()]

    def command_arguments(self, line):
        return self.arguments(f"/cowfs {line}")

    def shell(self, command):
        return ToolCall("shell", {"command": command})

    def stop(self):
        subprocess.run([self.program, "service", "stop"], cwd="/", env=self.env, timeout=60)


class Qwen(Harness):
    name, package = "qwen", ("@qwen-code/qwen-code", "0.24.4")

    def configure(self):
        self.env |= {
            "OPENAI_API_KEY": "dummy",
            "OPENAI_BASE_URL": f"{self.model.url}/v1",
            "OPENAI_MODEL": "m",
        }
        self.env["PATH"] = f"{node_directory()}:{self.env['PATH']}"
        settings = {
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False},
            "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
        }
        self.write(".qwen/settings.json", json.dumps(settings))

    def arguments(self, text):
        flags = ["--auth-type", "openai", "--yolo", *["--continue"] * self.started]
        return [self.modules / ".bin/qwen", *flags, "-p", text]

    def command_arguments(self, line):
        return self.arguments(f"$cowfs {line}")

    def shell(self, command):
        return ToolCall("run_shell_command", {"command": command})

    def tool(self, name, **arguments):
        return ToolCall(f"mcp__cowfs__{name}", arguments)


class Copilot(Harness):
    name, package = "copilot", ("@github/copilot", "1.0.102")

    def configure(self):
        self.env |= {
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_BASE_URL": f"{self.model.url}/v1",
            "COPILOT_MODEL": "mock",
            "COPILOT_ALLOW_ALL": "true",
            "COPILOT_AUTO_UPDATE": "false",
            # It takes many seconds to unpack itself into its cache.
            "XDG_CACHE_HOME": str(self.modules.parent / "cache"),
        }

    def arguments(self, text):
        program = self.modules / f"@github/copilot-linux-{_machine()}/copilot"
        return [program, "--allow-all", "-s", *["--continue"] * self.started, "-p", text]

    def command_arguments(self, line):
        return self.arguments(f"$cowfs {line}")

    def shell(self, command):
        return ToolCall("bash", {"command": command, "description": "Runs a command"})

    def tool(self, name, **arguments):
        return ToolCall(f"cowfs-{name}", arguments)
