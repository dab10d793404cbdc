"""`cowfs hook`: marks turns and steps from one Claude Code, Codex or Gemini CLI event on standard input.

It runs twice for every tool call, so it imports little. It always exits 0: status 2 would block the agent.
"""

from __future__ import annotations

import json
import os
import sys

from cowfs.connection import Connection
from cowfs.errors import CowfsError
from cowfs.locate import Mount, find_mount, is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_USAGE = """usage: cowfs hook < EVENT

Marks turns and steps from a hook event of Claude Code, Codex or Gemini CLI.
`cowfs install HARNESS` makes the harness call it."""
_PROMPT = ("UserPromptSubmit", "BeforeAgent")
_BEFORE_TOOL = ("PreToolUse", "BeforeTool")
_AFTER_TOOL = ("PostToolUse", "PostToolUseFailure", "AfterTool")
_TURN_END = ("Stop", "StopFailure", "Interrupt", "AfterAgent", "SessionEnd")
_KNOWN = ("SessionStart", *_PROMPT, *_BEFORE_TOOL, *_AFTER_TOOL, *_TURN_END)
_COMMAND_NAMES = ("/cowfs", "$cowfs")
_SHELLS = (b"sh", b"ash", b"bash", b"dash", b"fish", b"ksh", b"zsh")
_PATCH_HEADERS = ("*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: ")
_TIMEOUT = 10
_MAX_LABEL = 1000
_MAX_NAME = 200
_MAX_PATHS = 100


class Event:
    """What the three harnesses say, in one shape. A field that is missing or no string is empty."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.name = _text(fields, "hook_event_name")
        self.session = _text(fields, "session_id")[:_MAX_NAME] or "default"
        self.cwd = _text(fields, "cwd")
        self.prompt = _text(fields, "prompt")
        self.turn_key = _text(fields, "prompt_id", "turn_id", "timestamp")[:_MAX_NAME]
        self.in_subagent = bool(fields.get("agent_id"))
        self.tool = _text(fields, "tool_name")
        self.input = fields.get("tool_input")

    def step_key(self) -> str:
        if call_id := _text(self.fields, "tool_use_id"):
            return call_id[-_MAX_NAME:]
        # Gemini has no call ids, but repeats the tool's input in the closing event.
        from zlib import crc32

        return f"{crc32(json.dumps([self.tool, self.input], sort_keys=True).encode()):08x}"

    def files(self) -> list[str]:
        if self.tool == "apply_patch":
            lines = _text(self.input, "command").split("\n")
            return [line.partition(": ")[2] for line in lines if line.startswith(_PATCH_HEADERS)]
        path = _text(self.input, "file_path", "notebook_path")
        return [path] if path else []

    def step_label(self) -> str:
        if files := self.files():
            return " ".join([self.tool, *(path.removeprefix(f"{self.cwd}/") for path in files)])
        about = _text(self.input, "description", "pattern")
        return _text(self.input, "command") or f"{self.tool} {about}".strip()

    def hears_stale_notice(self) -> bool:
        """It is given once, so not to a subagent, nor where Gemini would drop it."""
        response = self.fields.get("tool_response")
        failed = self.name == "AfterTool" and isinstance(response, dict) and response.get("error")
        return not (self.in_subagent or failed or self.name == "BeforeTool")

    def typed_command(self) -> tuple[str, str] | None:
        """The name and the rest of the line, where the person's prompt is the cowfs command."""
        if self.name not in (*_PROMPT, "UserPromptExpansion") or self.in_subagent:
            return None
        name, line, *_ = [*self.prompt.split(None, 1), "", ""]
        return (name.lower(), line) if name.lower() in _COMMAND_NAMES else None


def _text(fields: object, *names: str) -> str:
    values = [fields.get(name) for name in names] if isinstance(fields, dict) else []
    return next((value for value in values if value and isinstance(value, str)), "")


def main(argv: list[str], directory: str) -> int:
    if "--help" in argv or "-h" in argv or os.isatty(0):
        print(_USAGE)
        return 0
    try:
        fields = json.loads(sys.stdin.buffer.read())
        if isinstance(fields, dict) and (reply := _reply(Event(fields), directory)):
            os.write(1, json.dumps(reply).encode() + b"\n")
    except Exception as error:
        print(f"cowfs hook: ignored an event: {type(error).__name__}: {error}", file=sys.stderr)
    return 0


def _reply(event: Event, directory: str) -> dict[str, Any]:
    command = event.typed_command()
    if not command and event.name not in _KNOWN:
        return {}
    mount = _mount(event, directory)
    if command:
        return {"decision": "block", "reason": _answer_person(event, mount, *command)}
    if mount is None:
        return {}
    try:
        return _mark(event, mount)
    except CowfsError as error:
        state = "is not protected" if error.code == "dead_mount" else "may not be protected"
        return {"systemMessage": _one_line(f"cowfs: this workspace {state}: {error.message}. {error.hint}")}


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text.strip())


def _mount(event: Event, directory: str) -> Mount | None:
    # Claude Code's `cwd` follows the agent's `cd`; the project directory stays.
    places = filter(None, [os.environ.get("CLAUDE_PROJECT_DIR"), event.cwd or directory])
    for place in map(os.path.abspath, places):
        # Resolving a path asks the daemon, and would hang with it.
        mount = find_mount(place)
        if mount is None and (real := os.path.realpath(place)) != place:
            mount = find_mount(real)
        if mount:
            return mount
    return None


def _harness_pid() -> int:
    """The nearest ancestor that is not the `sh -c` through which the harness started this hook."""
    pid = os.getppid()
    while True:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            program, *arguments = file.read().split(b"\0")
        options = [word for word in arguments if word[:1] == b"-" and word[1:].isalpha()]
        if os.path.basename(program) not in _SHELLS or not any(b"c" in option for option in options):
            return pid
        with open(f"/proc/{pid}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
        if parent == 0:
            return pid
        pid = parent


def _answer_person(event: Event, mount: Mount | None, name: str, line: str) -> str:
    if mount is None:
        return (
            "cowfs is not mounted here, so nothing is being recorded. Start the agent with "
            "`cowfs run -- COMMAND`. For earlier work, `cowfs log` and `cowfs undo` work in a terminal."
        )
    params = {"line": line, "name": name, "session": event.session, "key": event.turn_key}
    try:
        # A large undo may take longer than any timeout.
        return str(Connection(mount).call("command", params)["text"])
    except CowfsError as error:
        return _one_line(f"{error.message}. {error.hint}")


def _mark(event: Event, mount: Mount) -> dict[str, Any]:
    call = Connection(mount, _TIMEOUT).call
    session = {"session": event.session}
    reply: dict[str, Any] = {}
    ended_step = None
    if event.name in _BEFORE_TOOL:
        files = [os.path.normpath(os.path.join(event.cwd, path)) for path in event.files()[:_MAX_PATHS]]
        paths = [path for path in files if is_within(path, mount.workspace)]
        step = {"label": event.step_label()[:_MAX_LABEL], "key": event.step_key(), "paths": paths}
        call("step", {**session, **step, "pid": _harness_pid()})
    elif event.name in _AFTER_TOOL:
        ended_step = call("end", {**session, "key": event.step_key()})["ref"]
    elif event.in_subagent:
        return {}  # A subagent's work belongs to the turn that started it.
    elif event.name in _TURN_END:
        call("end", session)
        return {}
    else:
        pid = _harness_pid()
        if call("whoami", {"pid": pid})["bypasses"]:
            reply["systemMessage"] = _one_line(
                f"cowfs: this agent started in {mount.workspace} before it was mounted, so its changes may "
                "bypass cowfs and cannot then be undone. Quit, and start it with `cowfs run -- COMMAND`."
            )
        if event.name == "SessionStart":
            return reply
        turn = {"label": event.prompt[:_MAX_LABEL], "key": event.turn_key, "pid": pid}
        if "turn_id" in event.fields:
            # One Codex process can serve several conversations, and tells their commands apart by this.
            turn["env"] = f"CODEX_SESSION_ID={event.session}"
        call("begin", {**session, **turn})
    stale = event.hears_stale_notice()
    if (stale or ended_step) and (
        text := call("notices", {**session, "step": ended_step, "stale": stale})["text"]
    ):
        reply["hookSpecificOutput"] = {"hookEventName": event.name, "additionalContext": text}
    return reply
