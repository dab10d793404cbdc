"""Socket methods that the hooks, MCP and the plugins share. docs/agents.md describes them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from cowfs.agents import notices, slash_command, tools
from cowfs.agents.calls import Call, checked

_REPEAT_SECONDS = 3
_one_command_at_a_time = threading.Lock()
_last_command: dict[str, Any] = {}
_told: deque[tuple[str, str]] = deque(maxlen=100)  # the session and text of recent answers to `at_stake`


def _params(
    call: Call, method: str, given: dict[str, Any], needed: list[str], **types: str
) -> dict[str, Any]:
    properties = {name: {"type": kind} for name, kind in {**types, "session": "string"}.items()}
    params = checked(method, {"properties": properties, "required": needed}, given)
    params["session"] = params.get("session") or call("whoami", {})["session"] or "default"
    return params


def _tools(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    return tools.catalogue()


def _tool(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    params = _params(call, "tool", given, ["name"], name="string", arguments="object")
    return dict(tools.run(call, params["name"], params.get("arguments", {}), params["session"]))


def _notices(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    params = _params(call, "notices", given, [], step="string", stale="boolean")
    return {"text": notices.pending(call, params["session"], params.get("step"), params.get("stale", True))}


def _at_stake(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    """Gives each line once, although a turn may end again after a background task has reopened it."""
    params = _params(call, "at_stake", given, ["turn"], turn="integer")
    text = notices.for_the_person(call, params["turn"])
    if text is None or (params["session"], text) in _told:
        return {"text": None}
    _told.append((params["session"], text))
    return {"text": text}


def _command(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    types = dict.fromkeys(["line", "name", "default", "key"], "string")
    params = _params(call, "command", given, ["line"], **types)
    if not params.pop("key", None):
        return dict(slash_command.run(call, **params))
    # Hooks that are installed for both the user and the project each send the same command.
    with _one_command_at_a_time:
        if _last_command.get("request") != given or time.monotonic() > _last_command["until"]:
            reply = slash_command.run(call, **params)
            _last_command.update(request=given, reply=reply, until=time.monotonic() + _REPEAT_SECONDS)
        return dict(_last_command["reply"])


METHODS: dict[str, Callable[[Call, dict[str, Any]], dict[str, Any]]] = {
    "tools": _tools,
    "tool": _tool,
    "notices": _notices,
    "at_stake": _at_stake,
    "command": _command,
}
