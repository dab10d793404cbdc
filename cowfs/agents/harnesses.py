"""The table of harnesses: where each keeps its settings, which events it sends, and how it differs.

The hook imports this module, so it imports nothing. docs/contributing.md says how to add an entry.
"""


class SettingsFile:
    """A file that `install` edits. `kind` names the edit in `install/harnesses.py`.

    The user's path may begin with `${VARIABLE:-DEFAULT}`. A project's path is relative to the project.
    """

    def __init__(self, kind: str, for_user: str, for_project: str = "") -> None:
        self.kind, self.for_user, self.for_project = kind, for_user, for_project


class Harness:
    """What cowfs knows of a harness. The defaults are those of the hook protocol that Claude Code began."""

    name = ""  # on the command lines of `install` and `hook`
    title = "the agent"
    program = "COMMAND"  # what a person types to start it
    aliases: tuple[str, ...] = ()
    tested_with = ""  # the versions that the tests run; empty if it is written from its documentation

    files: tuple[SettingsFile, ...] = ()
    events: tuple[str, ...] = ()
    timeout_unit = 1  # how many of its units of time make a second
    command = "/cowfs"  # what a person types in it to reach cowfs
    todo: tuple[str, ...] = ()
    project_todo: tuple[str, ...] = ()

    # A field that only its events have. It tells the harness apart where it runs another harness's hooks,
    # or hooks that name none.
    signature = ""
    runs_hooks_of = ""
    # A hook that fails, as one does where cowfs is missing, makes it refuse the tool call.
    denies_on_failure = False
    # It sends a prompt event with no text after each tool result.
    repeats_prompt_event = False
    # It sends an event when the person interrupts, so its transcript need not be read for that.
    reports_interrupts = False
    # The variable that tells apart the commands of several conversations in one process.
    session_variable = ""
    # The events whose replies reach the model, if not all do.
    context_events: tuple[str, ...] = ()

    # A background service that runs its tools: a path that shows that it has been used, the command that
    # stops it, the flag that does without it, and the words that make no sense with that flag.
    service_path = service_stop = service_bypass = ""
    service_words: tuple[str, ...] = ()

    def context(self, event: str, text: str) -> dict[str, object]:
        """The reply that adds `text` to what the model reads."""
        return {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}

    def refusal(self, text: str) -> dict[str, object]:
        """The reply that keeps a prompt from the model, and shows `text` to the person."""
        return {"decision": "block", "reason": text}


_COMMON_EVENTS = ("UserPromptSubmit", "SessionStart", "PreToolUse", "PostToolUse", "Stop", "SessionEnd")


class _Claude(Harness):
    name, title, program, aliases = "claude", "Claude Code", "claude", ("claude-code",)
    files = (
        SettingsFile("hooks", "${CLAUDE_CONFIG_DIR:-~/.claude}/settings.json", ".claude/settings.json"),
        SettingsFile("server", "${CLAUDE_CONFIG_DIR:-~}/.claude.json", ".mcp.json"),
        SettingsFile(
            "skill", "${CLAUDE_CONFIG_DIR:-~/.claude}/skills/cowfs/SKILL.md", ".claude/skills/cowfs/SKILL.md"
        ),
    )
    events = (
        *_COMMON_EVENTS,
        *("UserPromptExpansion", "PostToolUseFailure", "PostToolBatch", "PermissionDenied"),
        *("StopFailure", "SubagentStop"),
    )
    project_todo = ("When Claude Code asks, trust this folder and approve the MCP server cowfs.",)


class _Codex(Harness):
    name, title, program, aliases = "codex", "Codex", "codex", ("codex-cli",)
    tested_with = "0.177.3"
    files = (
        SettingsFile("hooks", "${CODEX_HOME:-~/.codex}/hooks.json", ".codex/hooks.json"),
        SettingsFile("toml server", "${CODEX_HOME:-~/.codex}/config.toml", ".codex/config.toml"),
    )
    events = (*_COMMON_EVENTS, "Interrupt")
    command = "$cowfs"
    todo = (
        "Trust the hooks when Codex asks, or in its `/hooks`. Until then it skips them, and marks no turns.",
        'To let the model undo without asking you, add default_tools_approval_mode = "approve" under '
        "[mcp_servers.cowfs] in config.toml. That also lets its bisect run commands unasked, "
        "outside the sandbox.",
    )
    project_todo = ("Trust this project when Codex asks; it ignores .codex/ otherwise.",)
    signature = "turn_id"
    reports_interrupts = True
    session_variable = "CODEX_SESSION_ID"
    service_path = "${CODEX_HOME:-~/.codex}/packages/app-server-daemon"
    service_stop, service_bypass = "codex app-server daemon stop", "--no-daemon"
    service_words = ("agents", "app-server", "queue", "remote-control", "--remote", "--cloud")


class _Copilot(Harness):
    name, title, program, aliases = "copilot", "Copilot CLI", "copilot", ("copilot-cli", "github-copilot")
    tested_with = "1.0.102"
    files = (
        SettingsFile(
            "bash hooks", "${COPILOT_HOME:-~/.copilot}/hooks/cowfs.json", ".github/hooks/cowfs.json"
        ),
        SettingsFile("server", "${COPILOT_HOME:-~/.copilot}/mcp-config.json"),
    )
    events = (*_COMMON_EVENTS, "PostToolUseFailure")
    command = "$cowfs"
    signature, runs_hooks_of = "timestamp", "claude"
    denies_on_failure = True
    context_events = ("SessionStart", "PostToolUse")

    def context(self, event: str, text: str) -> dict[str, object]:
        return {"additionalContext": text}


class _Cursor(Harness):
    name, title, program, aliases = "cursor", "Cursor", "cursor-agent", ("cursor-agent",)
    files = (
        SettingsFile("flat hooks", "~/.cursor/hooks.json", ".cursor/hooks.json"),
        SettingsFile("server", "~/.cursor/mcp.json", ".cursor/mcp.json"),
    )
    events = (
        *("beforeSubmitPrompt", "sessionStart", "preToolUse", "postToolUse", "postToolUseFailure"),
        *("stop", "sessionEnd"),
    )
    command = "$cowfs"
    todo = ("For the agent in Cursor's editor, run `cowfs enable` in the project before you open it.",)
    signature, runs_hooks_of = "conversation_id", "claude"
    context_events = ("SessionStart", "PostToolUse")

    def context(self, event: str, text: str) -> dict[str, object]:
        return {"additional_context": text}

    def refusal(self, text: str) -> dict[str, object]:
        return {"continue": False, "user_message": text}


class _Droid(Harness):
    name, title, program, aliases = "droid", "Factory Droid", "droid", ("factory", "factory-droid")
    files = (
        SettingsFile("hooks", "~/.factory/hooks.json", ".factory/hooks.json"),
        SettingsFile("server", "~/.factory/mcp.json", ".factory/mcp.json"),
    )
    events = _COMMON_EVENTS
    command = "$cowfs"


class _Dsh(Harness):
    """Its plugin has an installer of its own, in `dsh/`."""

    name, title, program, aliases = "dsh", "DeepSeek Harness", "dsh", ("deepseek",)
    tested_with = "0.1.0-rc.8"


class _Gemini(Harness):
    name, title, program, aliases = "gemini", "Gemini CLI", "gemini", ("gemini-cli",)
    tested_with = "0.72.0"
    files = (
        SettingsFile(
            "hooks and server", "${GEMINI_CLI_HOME:-~}/.gemini/settings.json", ".gemini/settings.json"
        ),
        SettingsFile(
            "toml command", "${GEMINI_CLI_HOME:-~}/.gemini/commands/cowfs.toml", ".gemini/commands/cowfs.toml"
        ),
    )
    events = ("BeforeAgent", "SessionStart", "BeforeTool", "AfterTool", "AfterAgent", "SessionEnd")
    timeout_unit = 1000
    todo = ("Trust the folder when Gemini CLI asks; it starts MCP servers only in trusted folders.",)
    signature = "timestamp"


class _Opencode(Harness):
    name, title, program = "opencode", "opencode", "opencode"
    tested_with = "1.19.5 and 2.2.5"
    files = (
        SettingsFile(
            "opencode plugin",
            "${XDG_CONFIG_HOME:-~/.config}/opencode/plugins/cowfs.js",
            ".opencode/plugins/cowfs.js",
        ),
    )


class _Qwen(Harness):
    name, title, program, aliases = "qwen", "Qwen Code", "qwen", ("qwen-code",)
    tested_with = "0.24.4"
    files = (SettingsFile("hooks and server", "${QWEN_HOME:-~/.qwen}/settings.json", ".qwen/settings.json"),)
    events = (*_COMMON_EVENTS, "PostToolUseFailure", "PermissionDenied", "SubagentStop")
    timeout_unit = 1000
    command = "$cowfs"
    repeats_prompt_event = True
    context_events = ("SessionStart", "UserPromptSubmit", "PostToolUse", "PostToolUseFailure")


HARNESSES: dict[str, Harness] = {
    kind.name: kind()
    for kind in (_Claude, _Codex, _Copilot, _Cursor, _Droid, _Dsh, _Gemini, _Opencode, _Qwen)
}


def sender(named: str, fields: dict[str, object]) -> Harness:
    """The harness that sent an event to a hook which was installed for the harness `named`, or for none."""
    known = HARNESSES.values()
    others = (each for each in known if each.runs_hooks_of == named and each.signature in fields)
    return next(others, HARNESSES.get(named) or Harness())
