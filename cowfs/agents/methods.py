"""Socket methods that the hooks, MCP and the plugins share. docs/agents.md describes them."""

from collections.abc import Callable
from typing import Any

from cowfs.agents import command, notices, tools
from cowfs.agents.calls import Call, checked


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
    params = _params(call, "notices", given, [], step="string")
    return {"text": notices.pending(call, params["session"], params.get("step"))}


def _command(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    params = _params(call, "command", given, ["line"], line="string", name="string", default="string")
    return dict(command.run(call, **params))


METHODS: dict[str, Callable[[Call, dict[str, Any]], dict[str, Any]]] = {
    "tools": _tools,
    "tool": _tool,
    "notices": _notices,
    "command": _command,
}
