"""The tools that a model calls, over MCP or through a plugin. tools.json describes them."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any, TypedDict

from cowfs.agents import wording
from cowfs.agents.calls import Call, checked
from cowfs.errors import CowfsError
from cowfs.protocol import api

_LISTING = {"fold": True, "limit": wording.PAGE}
RUN_A_COMMAND = ("bisect",)  # `cowfs mcp` serves these itself
_MAX_LINES = 100
_MAX_PATCH = 12_000


class Answer(TypedDict):
    """The result of a tool call, as the model reads it."""

    text: str
    is_error: bool


@functools.cache
def catalogue() -> dict[str, Any]:
    with open(os.path.join(os.path.dirname(__file__), "tools.json"), encoding="utf-8") as file:
        return dict(json.load(file))


def arguments_of(name: str, given: dict[str, Any]) -> dict[str, Any]:
    schemas = {tool["name"]: tool["inputSchema"] for tool in catalogue()["tools"]}
    if name not in schemas:
        raise CowfsError("usage", f"there is no tool {name[:80]!r}", f"use {', '.join(schemas)}")
    refs = {end: str(given[end]) for end in ("good", "bad") if type(given.get(end)) is int}
    return checked(name, schemas[name], given | refs)


def run(call: Call, name: str, arguments: dict[str, Any], session: str) -> Answer:
    """Runs one tool. An error is returned as an answer, because the model has to read it."""
    try:
        checked_arguments = arguments_of(name, arguments)
        if name in RUN_A_COMMAND:
            message = f"{name} runs a command, which the cowfs daemon never does"
            raise CowfsError("forbidden", message, f"run `cowfs {name} -- COMMAND` in a shell")
        text, is_error = _TOOLS[name](call, checked_arguments, session)
    except CowfsError as error:
        text, is_error = wording.error(error), True
    return {"text": wording.bounded(text), "is_error": is_error}


def _log(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    history = call("log", {**arguments, "n": min(arguments.get("n", 10), wording.PAGE), "steps": True})
    text = wording.log(history, session) or "No changes are recorded."
    if history["more"]:
        text += f"\nFor older turns pass before {history['turns'][-1]['id']}."
    return text, False


def _show(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    return wording.show(call("show", {**arguments, **_LISTING}), arguments.get("offset", 0)), False


def _diff(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    limits = {**_LISTING, "max_bytes": _MAX_PATCH, "binary": False, "secrets": False}
    return wording.diff(call("diff", {**arguments, **limits})), False


def _blame(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    page = {
        "offset": arguments.pop("line", 1) - 1,
        "limit": min(arguments.pop("lines", _MAX_LINES), _MAX_LINES),
    }
    return wording.blame(call("blame", {**arguments, **page}), session), False


def _checkpoint(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    if any(each["name"] == arguments.get("name") for each in call("log", {"n": 1})["checkpoints"]):
        raise CowfsError(
            "usage", "a checkpoint of that name exists, and would be lost", "choose another name"
        )
    name = wording.quoted(call("checkpoint", arguments)["name"])
    return f"Saved checkpoint {name}. restore with that ref returns to it.", False


def _undo(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    if "hunk" in arguments:
        if "ref" not in arguments:
            raise CowfsError("usage", "hunk needs a ref and one path", "diff with those shows the hunks")
        arguments["hunk"] = [arguments["hunk"]]
    if "ref" not in arguments:
        return _take_back(call, "undo", {"steps": 1, **arguments, "session": session}, session)
    if "steps" in arguments:
        raise CowfsError("usage", "undo takes ref or steps, not both", "log lists the refs")
    return _take_back(call, "undo", arguments, session)


def _restore(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    apply = arguments.pop("apply", False)
    text, is_error = _take_back(call, "restore", {**arguments, "dry_run": not apply}, session)
    return text if apply or is_error else f"{text}\nTo do this, call again with apply true.", is_error


def _redo(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    return _take_back(call, "redo", {**arguments, "session": session}, session)


def _take_back(call: Call, method: str, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    """Runs an undo, restore or redo for a model.

    It plans first, and refuses if a person's edit would be undone.
    """
    params = {**arguments, **_LISTING, "agent": session}
    result: api.Report = call(method, {**params, "dry_run": True})
    if theirs := _edits_by_a_person(call, result, arguments.get("paths", [])):
        raise CowfsError(
            "forbidden",
            f"this would take back what a person or another program did in {wording.targets(theirs)}; "
            "nothing was changed",
            "undo your own steps by ref, name only the paths that you changed, or ask the user",
        )
    if not arguments.get("dry_run") and result["outcome"] != "conflict":
        result = call(method, {**params, "expect": result["plan"]})
    text = wording.report(result, "hunk" in arguments)
    if result["outcome"] == "conflict" and result.get("meanwhile") and not result["total"]:
        text += (
            "\nTell the user, who alone can take those back. To go past this, undo an earlier step by ref."
        )
    elif result["outcome"] == "conflict":
        text += "\nUndo your own later steps first, name other paths, or ask the user, who alone can force."
    elif result["outcome"] == "nothing" and "session" in params:
        text += "\nThat is for your own work; log lists everyone's."
    elif result["ref"] and any(result["counts"].values()) and result["session"] != session:
        text += f'\nundo with ref "{result["ref"]}" reverses this.'
    return text, wording.is_incomplete(result)


def _edits_by_a_person(call: Call, plan: api.Report, paths: list[str]) -> list[api.Target]:
    """Returns the plan's targets that a person made and that changed one of `paths`: unmarked turns, and
    restores that no model asked for.
    """
    return [
        target
        for target in plan["targets"]
        if not target["agent" if target["ref"].startswith("r") else "session"]
        and call("show", {"ref": target["ref"], "paths": paths, "limit": 1, "only_copies": False})["total"]
    ]


def _status(call: Call, arguments: dict[str, Any], session: str) -> tuple[str, bool]:
    status: api.Status = call("status", {})
    workspace = wording.quoted(status["workspace"])
    if status["mounted"]:
        lines = [f"cowfs is recording changes in {workspace}."]
    else:
        lines = [f"cowfs is not recording in {workspace} ({status['state']}): new changes cannot be undone."]
    lines += [
        f"Your open turn is {turn['id']}." for turn in status["open_turns"] if turn["session"] == session
    ]
    used, quota = (size / 1e6 for size in (status["store_size"], status["max_store_size"]))
    lines.append(f"{wording.plural(status['turns'], 'turn')} kept, in {used:,.1f} of {quota:,.0f} MB.")
    if status["bypassers"]:
        pids = ", ".join(str(process["pid"]) for process in status["bypassers"][:10])
        lines.append(f"Processes underneath the mount, whose changes are not recorded: {pids}.")
    return "\n".join(lines + status["warnings"]), False


_TOOLS: dict[str, Callable[[Call, dict[str, Any], str], tuple[str, bool]]] = {
    "log": _log,
    "show": _show,
    "diff": _diff,
    "blame": _blame,
    "checkpoint": _checkpoint,
    "undo": _undo,
    "restore": _restore,
    "redo": _redo,
    "status": _status,
}
