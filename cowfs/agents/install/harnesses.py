"""Where each harness keeps its settings, and what cowfs puts there."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cowfs.agents.install.edits import MARK, Edit, JsonSettings, TomlServer, WholeFile

_DESCRIPTION = "List, preview, undo or redo the file changes that cowfs recorded"
_TOOL_SECONDS = 30
# The person's command runs inside the prompt's hook, and a large undo takes a while.
_PROMPT_SECONDS = 600

_SKILL = f"""---
name: cowfs
description: {_DESCRIPTION}
argument-hint: "[list | preview | undo | redo | help]"
disable-model-invocation: true
---
<!-- {MARK}. Its hook answers /cowfs before this text is sent. -->
The user typed `/cowfs $ARGUMENTS`, but the cowfs hook did not answer. Change nothing. Tell the user that
/hooks should list `cowfs hook`, and that `cowfs log` and `cowfs undo` work in a terminal.
"""

_GEMINI_COMMAND = f"""# {MARK}. Its hook answers this prompt, so the model never sees it.
description = "{_DESCRIPTION}"
prompt = "/cowfs {{{{args}}}}"
"""


@dataclass
class HarnessSetup:
    """The files to edit for one harness, and what is left for the user to do."""

    files: dict[Path, Edit]
    todo: list[str]


def _directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).absolute()


def _claude(command: Sequence[str], project: Path | None) -> HarnessSetup:
    settings = project / ".claude" if project else _directory("CLAUDE_CONFIG_DIR", Path.home() / ".claude")
    servers = (
        project / ".mcp.json" if project else _directory("CLAUDE_CONFIG_DIR", Path.home()) / ".claude.json"
    )
    hooks = {
        **dict.fromkeys(["UserPromptSubmit", "UserPromptExpansion"], _PROMPT_SECONDS),
        **dict.fromkeys(["SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure"], _TOOL_SECONDS),
        **dict.fromkeys(["PostToolBatch", "PermissionDenied"], _TOOL_SECONDS),
        **dict.fromkeys(["Stop", "StopFailure", "SubagentStop"], _TOOL_SECONDS),
        "SessionEnd": None,
    }
    files: dict[Path, Edit] = {
        settings / "settings.json": JsonSettings(command, hooks),
        servers: JsonSettings(command, server=True),
        settings / "skills/cowfs/SKILL.md": WholeFile(_SKILL),
    }
    todo = ["Start it with `cowfs run -- claude`. In it, type `/cowfs help`."]
    if project:
        todo.append("When Claude Code asks, trust this folder and approve the MCP server cowfs.")
    return HarnessSetup(files, todo)


def _codex(command: Sequence[str], project: Path | None) -> HarnessSetup:
    settings = project / ".codex" if project else _directory("CODEX_HOME", Path.home() / ".codex")
    hooks = {
        "UserPromptSubmit": _PROMPT_SECONDS,
        **dict.fromkeys(["SessionStart", "PreToolUse", "PostToolUse", "Stop"], _TOOL_SECONDS),
        **dict.fromkeys(["Interrupt", "SessionEnd"]),
    }
    files: dict[Path, Edit] = {
        settings / "hooks.json": JsonSettings(command, hooks),
        settings / "config.toml": TomlServer(command),
    }
    todo = [
        "Start it with `cowfs run -- codex`. In it, type `$cowfs help`.",
        "Trust the hooks when Codex asks, or in its `/hooks`. Until then it skips them, and marks no turns.",
        'To let the model undo without asking you, add default_tools_approval_mode = "approve" under '
        "[mcp_servers.cowfs] in config.toml. That also lets its bisect run commands unasked, "
        "outside the sandbox.",
    ]
    if project:
        todo.append("Trust this project when Codex asks; it ignores .codex/ otherwise.")
    return HarnessSetup(files, todo)


def _gemini(command: Sequence[str], project: Path | None) -> HarnessSetup:
    settings = (project or _directory("GEMINI_CLI_HOME", Path.home())) / ".gemini"
    milliseconds = {
        "BeforeAgent": _PROMPT_SECONDS * 1000,
        **dict.fromkeys(["SessionStart", "BeforeTool", "AfterTool", "AfterAgent"], _TOOL_SECONDS * 1000),
        "SessionEnd": None,
    }
    files: dict[Path, Edit] = {
        settings / "settings.json": JsonSettings(command, milliseconds, server=True),
        settings / "commands/cowfs.toml": WholeFile(_GEMINI_COMMAND),
    }
    todo = [
        "Start it with `cowfs run -- gemini`. In it, type `/cowfs help`.",
        "Trust the folder when Gemini CLI asks; it starts MCP servers only in trusted folders.",
    ]
    return HarnessSetup(files, todo)


def _opencode(command: Sequence[str], project: Path | None) -> HarnessSetup:
    user = _directory("XDG_CONFIG_HOME", Path.home() / ".config") / "opencode"
    plugin = (Path(__file__).parents[1] / "opencode.js").read_text(encoding="utf-8")
    plugin = plugin.replace('const COWFS = ["cowfs"];', f"const COWFS = {json.dumps(list(command))};")
    path = (project / ".opencode" if project else user) / "plugins/cowfs.js"
    return HarnessSetup(
        {path: WholeFile(plugin)}, ["Start it with `cowfs run -- opencode`. In it, type `/cowfs help`."]
    )


HARNESSES: dict[str, Callable[[Sequence[str], Path | None], HarnessSetup]] = {
    "claude": _claude,
    "codex": _codex,
    "gemini": _gemini,
    "opencode": _opencode,
}
