"""`cowfs hook`: marks turns and steps from one event of a harness on standard input.

It runs twice for every tool call, so it imports little. It always exits 0: status 2 would block the agent.
"""

from __future__ import annotations

import json
import os
import sys

from cowfs.agents import harnesses
from cowfs.errors import CowfsError
from cowfs.locate import Mount, find_mount, is_within
from cowfs.protocol.connection import Connection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cowfs.agents.unprotected import Cause

# Maps each harness's event names to the `event` parameter of the daemon's method `follow`.
_MEANINGS = {
    "SessionStart": "start",
    **dict.fromkeys(["UserPromptSubmit", "BeforeAgent", "BeforeSubmitPrompt"], "prompt"),
    **dict.fromkeys(["PreToolUse", "BeforeTool"], "call"),
    **dict.fromkeys(["PostToolUse", "PostToolUseFailure", "PermissionDenied", "AfterTool"], "result"),
    "PostToolBatch": "batch",
    **dict.fromkeys(["Stop", "StopFailure", "AfterAgent"], "pause"),
    **dict.fromkeys(["SubagentStop", "Interrupt", "SessionEnd"], "stop"),
}
_FINISHED = ("completed", "failed", "killed", "stopped")
_COMMAND_NAMES = ("/cowfs", "$cowfs")
_PATCH_HEADERS = ("*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: ")
_TIMEOUT = 10
_MAX_LABEL = 1000
_MAX_NAME = 200
_MAX_PATHS = 100


class HookEvent:
    """A hook event of any harness. `named` is the harness for which the hook was installed.

    A field that is missing or is not a string reads as empty.
    """

    def __init__(self, fields: dict[str, Any], named: str) -> None:
        self.harness = harnesses.sender(named, fields)
        self.is_borrowed = bool(named) and self.harness.name != named
        self.fields = fields
        # Cursor spells the same events with a small first letter.
        name = _text(fields, "hook_event_name")
        self.name = name[:1].upper() + name[1:]
        self.session = _text(fields, "conversation_id", "session_id")[:_MAX_NAME] or "default"
        roots = fields.get("workspace_roots")
        self.cwd = _text(fields, "cwd") or (str(roots[0]) if roots and isinstance(roots, list) else "")
        self.prompt = _text(fields, "prompt")
        self.turn_key = _text(fields, "prompt_id", "turn_id", "generation_id", "timestamp")[:_MAX_NAME]
        self.subagent = _text(fields, "agent_id")[:_MAX_NAME]
        self.in_subagent = bool(self.subagent)
        self.tool = _text(fields, "tool_name")
        self.input = fields.get("tool_input")
        self.meaning = self._meaning()

    def _meaning(self) -> str:
        """Returns the `event` parameter for `follow`, or "" if this event marks nothing."""
        meaning = _MEANINGS.get(self.name, "")
        if self.in_subagent and meaning in ("start", "prompt"):
            return ""  # A subagent's work belongs to the turn that started it.
        if self.name == "SubagentStop" and not self.in_subagent:
            return ""
        if meaning == "prompt" and self.harness.repeats_prompt_event and not self.prompt:
            return ""
        if meaning == "prompt" and self.prompt.lstrip().startswith("<task-notification>"):
            return "wake"  # Claude Code reports a background task's end to itself as a prompt.
        return "stop" if meaning == "result" and self.fields.get("is_interrupt") is True else meaning

    def running_tasks(self) -> list[str]:
        tasks = self.fields.get("background_tasks")
        listed = tasks[:_MAX_PATHS] if isinstance(tasks, list) else []
        return [_text(task, "id")[:_MAX_NAME] for task in listed if _text(task, "status") not in _FINISHED]

    def step_key(self) -> str:
        if call_id := _text(self.fields, "tool_use_id"):
            return call_id[-_MAX_NAME:]
        # Some harnesses have no call ids, but repeat the tool's input in the closing event.
        from zlib import crc32

        return f"{crc32(json.dumps([self.tool, self.input], sort_keys=True).encode()):08x}"

    def files(self) -> list[str]:
        if self.tool == "apply_patch":
            lines = _text(self.input, "command").split("\n")
            return [line.partition(": ")[2] for line in lines if line.startswith(_PATCH_HEADERS)]
        path = _text(self.input, "file_path", "notebook_path", *["path"] * (self.tool in ("Edit", "Write")))
        return [path] if path else []

    def step_label(self) -> str:
        if files := self.files():
            return " ".join([self.tool, *(path.removeprefix(f"{self.cwd}/") for path in files)])
        about = _text(self.input, "description", "pattern")
        return _text(self.input, "command") or f"{self.tool} {about}".strip()

    def carries_notices(self) -> bool:
        if self.harness.context_events:
            return self.name in self.harness.context_events
        return self.meaning in ("prompt", "wake", "call", "result") and self.name != "PermissionDenied"

    def can_carry_stale_notice(self) -> bool:
        """Whether this event may carry the notice of restored files.

        The daemon gives that notice only once, so it must not go to a subagent, or into a reply that Gemini
        drops.
        """
        response = self.fields.get("tool_response")
        failed = self.name == "AfterTool" and isinstance(response, dict) and response.get("error")
        return not (self.in_subagent or failed or self.name == "BeforeTool")

    def typed_command(self) -> tuple[str, str] | None:
        """The name and the rest of the line, where the person's prompt is the cowfs command."""
        if self.in_subagent or not (self.meaning == "prompt" or self.name == "UserPromptExpansion"):
            return None
        name, line, *_ = [*self.prompt.split(None, 1), "", ""]
        return (name.lower(), line) if name.lower() in _COMMAND_NAMES else None


def _text(fields: object, *names: str) -> str:
    values = [fields.get(name) for name in names] if isinstance(fields, dict) else []
    return next((value for value in values if value and isinstance(value, str)), "")


def main(directory: str, words: list[str]) -> int:
    """`words` are those after `hook` on the command line."""
    named = " ".join(words).replace("=", " ").partition("--harness ")[2].partition(" ")[0]
    try:
        fields = json.loads(sys.stdin.buffer.read())
        if isinstance(fields, dict) and (reply := _reply(HookEvent(fields, named), directory)):
            os.write(1, json.dumps(reply).encode() + b"\n")
    except Exception as error:
        print(f"cowfs hook: ignored an event: {type(error).__name__}: {error}", file=sys.stderr)
    return 0


def _reply(event: HookEvent, directory: str) -> dict[str, Any]:
    command = event.typed_command()
    if not command and not event.meaning:
        return {}
    if event.is_borrowed or event.meaning in ("start", "prompt"):
        from cowfs.agents import installed

        if event.is_borrowed and _has_its_own_hooks(event, installed.places(event.harness.name)):
            return {}
        if event.harness.name and installed.places(event.harness.name):
            installed.note(event.harness.name, "heard")
    if event.name == "SessionEnd":
        from cowfs.agents import unprotected

        unprotected.forget(event.session)
    try:
        mount = _mount(event, directory)
    except CowfsError as error:
        # The agent is in a fork, where there is nothing to mark and nothing to warn of.
        return event.harness.refusal(_one_line(f"{error.message}. {error.hint}")) if command else {}
    if command:
        return event.harness.refusal(_answer_person(event, mount, *command))
    if mount is None:
        if event.meaning not in ("start", "prompt"):
            return {}
        from cowfs.agents import unprotected

        place = _candidate_directories(event, directory)[0]
        return _stop(event, place, "unmounted") or _warning(
            unprotected.not_mounted(place, event.session, event.harness.program)
        )
    try:
        return _mark(event, mount)
    except CowfsError as error:
        if error.code == "dead_mount" and (refusal := _stop(event, mount.workspace, "dead")):
            return refusal
        state = "is not protected" if error.code == "dead_mount" else "may not be protected"
        return _warning(f"cowfs: this workspace {state}: {error.message}. {error.hint}")


def _has_its_own_hooks(event: HookEvent, places: list[str | None]) -> bool:
    """Whether a harness that runs another's hooks also sends this event to those installed for itself."""
    return any(place is None or is_within(event.cwd, place) for place in places)


def _stop(event: HookEvent, directory: str, cause: Cause) -> dict[str, Any]:
    """The reply that refuses a prompt which would not be recorded, if the workspace is enabled."""
    if event.meaning != "prompt":
        return {}
    from cowfs.agents import unprotected

    reason = unprotected.reason_to_stop(directory, cause, event.harness)
    return event.harness.refusal(_one_line(reason)) if reason else {}


def _warning(text: str | None) -> dict[str, Any]:
    return {"systemMessage": _one_line(text)} if text else {}


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text.strip())


def _candidate_directories(event: HookEvent, directory: str) -> list[str]:
    # Claude Code's `cwd` follows the agent's `cd`; the project directory stays.
    project = os.environ.get("CLAUDE_PROJECT_DIR") or os.environ.get("FACTORY_PROJECT_DIR")
    places = filter(None, [project, event.cwd or directory])
    return [os.path.abspath(place) for place in places]


def _mount(event: HookEvent, directory: str) -> Mount | None:
    for place in _candidate_directories(event, directory):
        # Try the unresolved path first: resolving it goes through the mount, and would block if the daemon
        # hangs.
        mount = find_mount(place)
        if mount is None and (real := os.path.realpath(place)) != place:
            mount = find_mount(real)
        if mount:
            return mount
    return None


def _answer_person(event: HookEvent, mount: Mount | None, name: str, line: str) -> str:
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


def _mark(event: HookEvent, mount: Mount) -> dict[str, Any]:
    call = Connection(mount, _TIMEOUT).call
    followed = call("follow", _follow_params(event, mount))
    reply: dict[str, Any] = {}
    if followed["bypasses"]:
        from cowfs.agents import unprotected

        if refusal := _stop(event, mount.workspace, "underneath"):
            call("follow", {"event": "stop", "session": event.session})
            return refusal
        reply = _warning(unprotected.underneath(mount.workspace, event.session, event.harness.program))
    if notice := followed.get("expiry_notice"):
        reply = _warning(f"{reply.get('systemMessage', '')} cowfs: {notice['text']}.")
    for_model = []
    # Nothing is displayed once a session has ended.
    has_ended_a_turn = "ended" in followed and event.name != "SessionEnd"
    if has_ended_a_turn and (
        line := call("at_stake", {"session": event.session, "turn": followed["ended"]})["text"]
    ):
        reply |= _warning(f"{reply.get('systemMessage', '')} {line}")
    if event.meaning == "start":
        from cowfs.agents import variables

        directory = event.cwd if is_within(event.cwd, mount.workspace) else mount.workspace
        for_model.append(variables.pass_to_harness(mount.workspace, directory, event.session))
    if event.carries_notices() and (event.can_carry_stale_notice() or followed["ref"]):
        asked = {"session": event.session, "step": followed["ref"], "stale": event.can_carry_stale_notice()}
        for_model.append(call("notices", asked)["text"])
    if text := "\n\n".join(filter(None, for_model)):
        reply |= event.harness.context(event.name, text)
    return reply


def _follow_params(event: HookEvent, mount: Mount) -> dict[str, Any]:
    params: dict[str, Any] = {"event": event.meaning, "session": event.session, "subagent": event.subagent}
    if event.meaning in ("prompt", "wake", "call"):
        params.update(label=event.prompt[:_MAX_LABEL], transcript=_text(event.fields, "transcript_path"))
        # A timestamp tells two prompts apart, but no later event repeats it.
        is_timestamp = event.meaning == "call" and event.turn_key == event.fields.get("timestamp")
        params["prompt_key"] = "" if is_timestamp else event.turn_key
        params["reports_interrupts"] = event.harness.reports_interrupts
        if event.harness.session_variable:
            params["env"] = f"{event.harness.session_variable}={event.session}"
    if event.meaning in ("call", "result"):
        params["key"] = event.step_key()
    if event.meaning == "call":
        files = [os.path.normpath(os.path.join(event.cwd, path)) for path in event.files()[:_MAX_PATHS]]
        params["paths"] = [path for path in files if is_within(path, mount.workspace)]
        params["label"] = event.step_label()[:_MAX_LABEL]
    if event.meaning == "pause":
        params["tasks"] = event.running_tasks()
    return params
