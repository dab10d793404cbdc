"""What cowfs adds to one file of a harness, as a function of the file's text in each direction.

An empty text stands for no file. ValueError says why a text cannot be edited safely.
"""

import json
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import tomlkit

from cowfs.agents import jsonc

MARK = "Written by `cowfs install`"
_HOOK_COMMAND = re.compile(r"""(cowfs|'[^']*/cowfs'|"[^"]*/cowfs"|\S*/cowfs|.* -m cowfs) hook""")


class Edit(Protocol):
    def add(self, text: str) -> str: ...

    def remove(self, text: str) -> str: ...


@dataclass
class WholeFile:
    contents: str

    def add(self, text: str) -> str:
        if text and MARK not in text:
            raise ValueError("it exists and was not written by cowfs")
        return self.contents

    def remove(self, text: str) -> str:
        return "" if MARK in text else text


def _server(command: Sequence[str]) -> dict[str, Any]:
    return {"command": command[0], "args": [*command[1:], "mcp"]}


def _is_our_server(server: object) -> bool:
    arguments = server.get("args") if isinstance(server, Mapping) else None
    if not isinstance(server, Mapping) or not isinstance(arguments, list):
        return False
    words = [str(word) for word in (server.get("command"), *arguments)]
    return "mcp" in words and any(word.rpartition("/")[2] == "cowfs" for word in words)


def _server_changes(present: object, command: Sequence[str]) -> dict[str, Any]:
    """Other keys of the entry, and arguments after `mcp`, are the user's."""
    wanted = _server(command)
    if present is None:
        return wanted
    if not isinstance(present, Mapping) or not _is_our_server(present):
        raise ValueError("it has another MCP server named cowfs")
    arguments = list(present["args"])
    wanted["args"] += arguments[arguments.index("mcp") + 1 :]
    if "-C" in arguments[: arguments.index("mcp")]:
        wanted["args"][len(command) - 1 : len(command) - 1] = arguments[arguments.index("-C") :][:2]
    return {key: value for key, value in wanted.items() if present.get(key) != value}


@dataclass
class JsonSettings:
    """`hooks` maps each event to a timeout in the harness's own unit, or to None for its default."""

    command: Sequence[str]
    hooks: Mapping[str, int | None] = field(default_factory=dict)
    server: bool = False

    def add(self, text: str) -> str:
        document = jsonc.Document(text)
        line = shlex.join([*self.command, "hook"])
        for event, timeout in self.hooks.items():
            present = _our_hooks(document, event)
            for path in present:
                document.set([*path, "command"], line)
            if not present:
                hook = {"type": "command", "command": line, **({"timeout": timeout} if timeout else {})}
                document.set(["hooks", event, len(_list(document, ["hooks", event]))], {"hooks": [hook]})
        if self.server:
            for key, value in _server_changes(document.get(["mcpServers", "cowfs"]), self.command).items():
                document.set(["mcpServers", "cowfs", key], value)
        return document.text

    def remove(self, text: str) -> str:
        document = jsonc.Document(text)
        before = document.text
        for event in self.hooks:
            for path in reversed(_our_hooks(document, event)):
                document.remove(path)
                if document.is_empty(path[:-1]):
                    _remove_and_prune(document, path[:3])
        if self.server and _is_our_server(document.get(["mcpServers", "cowfs"])):
            _remove_and_prune(document, ["mcpServers", "cowfs"])
        if document.text == before:
            return text
        return "" if document.text.strip() == "{}" else document.text


def _list(document: jsonc.Document, path: jsonc.Path) -> list[Any]:
    value = document.get(path)
    return value if isinstance(value, list) else []


def _our_hooks(document: jsonc.Document, event: str) -> list[jsonc.Path]:
    return [
        ("hooks", event, group, "hooks", index)
        for group in range(len(_list(document, ["hooks", event])))
        for index, hook in enumerate(_list(document, ["hooks", event, group, "hooks"]))
        if isinstance(hook, dict) and _HOOK_COMMAND.fullmatch(str(hook.get("command")))
    ]


def _remove_and_prune(document: jsonc.Document, path: jsonc.Path) -> None:
    document.remove(path)
    if len(path) > 1 and document.is_empty(path[:-1]):
        _remove_and_prune(document, path[:-1])


@dataclass
class TomlServer:
    command: Sequence[str]

    def add(self, text: str) -> str:
        expected = tomllib.loads(text)
        servers = expected.setdefault("mcp_servers", {})
        if not isinstance(servers, dict):
            raise ValueError("mcp_servers is not a table")
        is_new = "cowfs" not in servers
        changes = _server_changes(servers.get("cowfs"), self.command)
        servers.setdefault("cowfs", {}).update(changes)
        if is_new:
            separator = "\n" if text.endswith("\n") else "\n\n" if text else ""
            return _verified(text + _like(text, separator + _toml_table(changes)), expected)
        document: Any = tomlkit.parse(text)
        document["mcp_servers"]["cowfs"].update(changes)
        return _verified(tomlkit.dumps(document), expected) if changes else text

    def remove(self, text: str) -> str:
        expected = tomllib.loads(text)
        servers = expected.get("mcp_servers")
        if not isinstance(servers, dict) or not _is_our_server(servers.get("cowfs")):
            return text
        del servers["cowfs"]
        # tomlkit counts the comments above the next table as part of this one, and would drop them.
        kept, is_ours = list[str](), False
        for line in text.splitlines(keepends=True):
            if line.lstrip().startswith("["):
                is_ours = bool(re.match(r"""\s*\[\s*mcp_servers\s*\.\s*["']?cowfs["']?\s*[.\]]""", line))
                if is_ours and kept and not kept[-1].strip():
                    kept.pop()
            if not is_ours or not line.strip() or line.lstrip().startswith("#"):
                kept.append(line)
        return _verified("".join(kept), expected)


def _toml_table(server: Mapping[str, Any]) -> str:
    return tomlkit.dumps({"mcp_servers": {"cowfs": dict(server)}})


def _like(text: str, addition: str) -> str:
    return addition.replace("\n", "\r\n") if "\r\n" in text else addition


def _verified(text: str, expected: dict[str, Any]) -> str:
    """`text`, if it says just what is expected."""
    try:
        found = {"mcp_servers": {}, **tomllib.loads(text)}
    except tomllib.TOMLDecodeError:
        found = {}
    if json.dumps(found, sort_keys=True, default=str) != json.dumps(expected, sort_keys=True, default=str):
        raise ValueError("its MCP servers are not each a [mcp_servers.NAME] table")
    return text
