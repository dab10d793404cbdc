"""Turns an entry of the table of harnesses into the edits of its settings files."""

import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from cowfs.agents.harnesses import Harness
from cowfs.agents.install.edits import MARK, Edit, FlatHooks, JsonSettings, TomlServer, WholeFile

_DESCRIPTION = "List, preview, undo or redo the file changes that cowfs recorded"
_TOOL_SECONDS = 30
# The person's command runs inside the prompt's hook, and a large undo takes a while.
_PROMPT_SECONDS = 600
_PROMPT_EVENTS = ("UserPromptSubmit", "UserPromptExpansion", "BeforeAgent", "beforeSubmitPrompt")
# A harness allows these only a moment, so that the person is not kept waiting.
_EVENTS_WITH_THEIR_OWN_TIMEOUT = ("Interrupt", "SessionEnd", "sessionEnd")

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


def edits_for(harness: Harness, command: Sequence[str], project: str | None) -> dict[Path, Edit]:
    line = shlex.join([*command, "hook", "--harness", harness.name])
    # A project's hooks also run for colleagues who lack cowfs, and in harnesses that they were not meant for.
    line += " || true" if project or harness.denies_on_failure else ""
    timeouts = {event: _timeout(harness, event) for event in harness.events}

    def flat(key: str, timeout_key: str, **more: str) -> Edit:
        limits = {event: {timeout_key: timeout} if timeout else {} for event, timeout in timeouts.items()}
        return FlatHooks(key, {event: {**more, key: line, **limit} for event, limit in limits.items()})

    kinds: dict[str, Callable[[], Edit]] = {
        "hooks": lambda: JsonSettings(command, timeouts, line=line),
        "hooks and server": lambda: JsonSettings(command, timeouts, server=True, line=line),
        "flat hooks": lambda: flat("command", "timeout"),
        "bash hooks": lambda: flat("bash", "timeoutSec", type="command"),
        "server": lambda: JsonSettings(command, server=True),
        "toml server": lambda: TomlServer(command),
        "skill": lambda: WholeFile(_SKILL),
        "toml command": lambda: WholeFile(_GEMINI_COMMAND),
        "opencode plugin": lambda: WholeFile(_opencode_plugin(command)),
    }
    return {
        Path(project, file.for_project) if project else expanded(file.for_user): kinds[file.kind]()
        for file in harness.files
        if file.for_project or not project
    }


def _timeout(harness: Harness, event: str) -> int | None:
    if event in _EVENTS_WITH_THEIR_OWN_TIMEOUT:
        return None
    return (_PROMPT_SECONDS if event in _PROMPT_EVENTS else _TOOL_SECONDS) * harness.timeout_unit


def expanded(template: str) -> Path:
    path = re.sub(r"\$\{(\w+):-(.*?)\}", lambda found: os.environ.get(found[1]) or found[2], template)
    return Path(path).expanduser().absolute()


def _opencode_plugin(command: Sequence[str]) -> str:
    plugin = (Path(__file__).parents[1] / "opencode.js").read_text(encoding="utf-8")
    return plugin.replace('const COWFS = ["cowfs"];', f"const COWFS = {json.dumps(list(command))};")
