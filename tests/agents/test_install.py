import json
import sys
import tomllib

import pytest
from workspaces import COWFS

from cowfs.agents.install.jsonc import Document
from cowfs.cli import main

GEMINI = """// my settings
{
    "theme": "dark", // easy on the eyes
    "hooks": {
        "BeforeTool": [
            {"matcher": "write_file", "hooks": [{"type": "command", "command": "./lint.sh"}]}
        ]
    },
    "mcpServers": {
        "docs": {"url": "http://localhost:9/mcp", "headers": {"token": "hunter2"}}
        /* more later */
    }
}
"""
CODEX = """# my settings
model = "o9"  # the good one

[mcp_servers.docs]
command = "docs"
"""


@pytest.fixture
def home(root, monkeypatch):
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "COPILOT_HOME", "QWEN_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "argv", [COWFS])
    (root / "project").mkdir()
    return root / "home"


@pytest.fixture
def cowfs(home, capsys):
    def run(action, *arguments, status=0):
        assert main([action, *arguments, "-C", str(home.parent / "project")]) == status
        return capsys.readouterr().out

    return run


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def files(directory):
    found = (path for path in directory.rglob("*") if path.is_file())
    named = {str(path.relative_to(directory)): path.read_bytes() for path in found}
    return {name: data for name, data in named.items() if not name.startswith("state/")}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("claude", "home/.claude/settings.json home/.claude.json home/.claude/skills/cowfs/SKILL.md"),
        (
            "Claude-Code --project",
            "project/.claude/settings.json project/.mcp.json project/.claude/skills/cowfs/SKILL.md",
        ),
        ("codex", "home/.codex/hooks.json home/.codex/config.toml"),
        ("codex --project", "project/.codex/hooks.json project/.codex/config.toml"),
        ("gemini", "home/.gemini/settings.json home/.gemini/commands/cowfs.toml"),
        ("gemini --project", "project/.gemini/settings.json project/.gemini/commands/cowfs.toml"),
        ("qwen", "home/.qwen/settings.json"),
        ("copilot", "home/.copilot/hooks/cowfs.json home/.copilot/mcp-config.json"),
        ("copilot --project", "project/.github/hooks/cowfs.json"),
        ("cursor", "home/.cursor/hooks.json home/.cursor/mcp.json"),
        ("Factory --project", "project/.factory/hooks.json project/.factory/mcp.json"),
        ("opencode", "home/.config/opencode/plugins/cowfs.js"),
        ("opencode --project", "project/.opencode/plugins/cowfs.js"),
    ],
)
def test_install_is_idempotent_and_uninstall_leaves_no_file(cowfs, root, arguments, expected):
    assert "would create" in cowfs("install", *arguments.split(), "--dry-run")
    assert files(root) == {}
    assert "cowfs run --harness --" in cowfs("install", *arguments.split())
    installed = files(root)
    assert set(installed) == set(expected.split())
    assert (COWFS.encode() in b"".join(installed.values())) == ("--project" not in arguments)
    again = json.loads(cowfs("install", *arguments.split(), "--json"))
    assert {file["outcome"] for file in again["files"]} == {"unchanged"}
    cowfs("uninstall", *arguments.split(), "--dry-run")
    assert files(root) == installed
    cowfs("uninstall", *arguments.split())
    assert files(root) == {}


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_rest_of_a_file_is_kept_to_the_byte(cowfs, home, bom, newline):
    gemini = save(home / ".gemini/settings.json", bom + GEMINI.replace("\n", newline))
    codex = save(home / ".codex/config.toml", bom + CODEX.replace("\n", newline))
    gemini.chmod(0o600)
    before = files(home)
    assert "hunter2" not in cowfs("install", "gemini", "--dry-run")
    cowfs("install", "gemini")
    assert "/hooks" in cowfs("install", "codex")

    text = gemini.read_bytes().decode("utf-8-sig")
    assert text.count("\n") == text.count(newline)
    settings = Document(text).get([])
    commands = [group["hooks"][0]["command"] for group in settings["hooks"]["BeforeTool"]]
    assert commands == ["./lint.sh", f"{COWFS} hook --harness gemini"]
    servers = tomllib.loads(codex.read_text("utf-8-sig"))["mcp_servers"]
    for found in (settings["mcpServers"], servers):
        assert list(found) == ["docs", "cowfs"]
        assert found["cowfs"] == {"command": COWFS, "args": ["mcp"]}
    assert gemini.stat().st_mode & 0o777 == 0o600

    cowfs("uninstall", "gemini")
    cowfs("uninstall", "codex")
    assert files(home) == before


def test_a_moved_cowfs_replaces_the_old_path_and_keeps_the_users_additions(cowfs, home, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/old place/cowfs"])
    cowfs("install", "codex")
    config = home / ".codex/config.toml"
    rest = "\n# about the interface\n[tui]\ntheme = 'dark'\n"
    config.write_text(config.read_text() + "enabled = true\n[mcp_servers.cowfs.env]\nA = 'b'\n" + rest)
    monkeypatch.setattr(sys, "argv", [COWFS])
    cowfs("install", "codex")
    server = tomllib.loads(config.read_text())["mcp_servers"]["cowfs"]
    assert server == {"command": COWFS, "args": ["mcp"], "enabled": True, "env": {"A": "b"}}
    [group] = json.loads((home / ".codex/hooks.json").read_text())["hooks"]["Stop"]
    assert [hook["command"] for hook in group["hooks"]] == [f"{COWFS} hook --harness codex"]
    cowfs("uninstall", "codex")
    assert config.read_text() == rest


def test_uninstall_keeps_a_hook_that_shares_the_group(cowfs, home):
    mine = {"type": "command", "command": "notify && cowfs hook"}
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": "cowfs hook"}, mine]}]}
    settings = save(home / ".claude/settings.json", json.dumps({"hooks": hooks}))
    cowfs("uninstall", "claude")
    assert json.loads(settings.read_text()) == {"hooks": {"Stop": [{"hooks": [mine]}]}}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (".gemini/settings.json", '{\n"a": 1\n"b": 2}', "line 3"),
        (".gemini/settings.json", "[]", "no JSON object"),
        (".gemini/settings.json", '{"hooks": []}', "hooks is not an object"),
        (".gemini/settings.json", '{"hooks": {"AfterTool": {}}}', "hooks.AfterTool is not a list"),
        (".gemini/settings.json", '{"hooks": {}, "hooks": {}}', "twice"),
        (".gemini/settings.json", '{"mcpServers": {"cowfs": {"url": "x"}}}', "another MCP server"),
        (".gemini/settings.json", "{}".encode("utf-16"), "not UTF-8"),
        (".gemini/commands/cowfs.toml", 'prompt = "mine"', "not written by cowfs"),
        (".codex/config.toml", "model = \n", "line 1"),
        (".codex/config.toml", 'mcp_servers = {docs = {command = "docs"}}\n', "[mcp_servers.NAME]"),
    ],
)
def test_a_file_that_is_not_safe_to_edit_is_left_with_the_lines_to_paste(cowfs, home, name, data, cause):
    path = save(home / name, data)
    before = path.read_bytes()
    output = cowfs("install", name[1:].partition("/")[0], status=4)
    assert path.read_bytes() == before
    assert cause in output
    assert "cowfs" in output.partition("Add this to it yourself:")[2].partition("Still to do")[0]


def test_an_unknown_harness_is_a_usage_error_that_lists_the_known_ones(ws):
    error = ws.json("install", "nope", status=2)["error"]
    assert error["code"] == "usage"
    assert "opencode" in error["message"]


def test_a_link_stays_a_link_and_a_read_only_file_stays_as_it_is(cowfs, home):
    target = save(home / "dotfiles/hooks.json", "{}\n")
    save(home / ".codex/config.toml", CODEX).chmod(0o444)
    link = home / ".codex/hooks.json"
    link.symlink_to(target)
    assert "read-only" in cowfs("install", "codex", status=4)
    assert link.is_symlink()
    assert "cowfs hook" in target.read_text()
    cowfs("uninstall", "codex")
    assert link.read_text() == "{}\n"
    assert (home / ".codex/config.toml").read_text() == CODEX


@pytest.mark.parametrize(
    ("harness", "variable", "name"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", ".claude.json"),
        ("codex", "CODEX_HOME", "hooks.json"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
    ],
)
def test_a_relocated_settings_directory_is_used(cowfs, root, home, monkeypatch, harness, variable, name):
    monkeypatch.setenv(variable, str(root / "elsewhere"))
    cowfs("install", harness)
    assert name in files(root / "elsewhere")
    assert not home.exists()


@pytest.mark.parametrize(
    ("harness", "name", "text"),
    [
        ("codex", ".codex/config.toml", ""),
        ("codex", ".codex/hooks.json", "{}\n"),
        ("gemini", ".gemini/settings.json", ""),
    ],
)
def test_a_file_that_was_there_with_no_settings_outlives_uninstall(home, cowfs, harness, name, text):
    file = save(home / name, text)
    for action in ("install", "install", "uninstall"):
        cowfs(action, harness)
    assert file.read_text() == text
    file.unlink()
    for action in ("install", "uninstall"):
        cowfs(action, harness)
    assert not file.exists()
