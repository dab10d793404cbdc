"""What cowfs adds to one file of a harness, as a function of the file's text in each direction.

An empty text stands for no file. ValueError says why a text cannot be edited safely.
"""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import tomlkit

from cowfs.agents.install import jsonc

MARK = "Written by `cowfs install`"
_HOOK_COMMAND = re.compile(
    r"""(cowfs|'[^']*/cowfs'|"[^"]*/cowfs"|\S*/cowfs|.* -m cowfs) hook( --harness \w+)?( \|\| true)?"""
)


class Edit(Protocol):
    """Adds cowfs's part to the text of one settings file, or removes it."""

    def add(self, text: str) -> str: ...

    def remove(self, text: str) -> str: ...


@dataclass
class WholeFile:
    """The edit of a file that belongs to cowfs alone."""

    contents: str

    def add(self, text: str) -> str:
        if text and MARK not in text:
            raise ValueError("it exists and was not written by cowfs")
        return self.contents

    def remove(self, text: str) -> str:
        return "" if MARK in text else text


def _our_arguments(server: object) -> list[str] | None:
    """What an MCP entry passes to cowfs, or None if it starts something else."""
    if not isinstance(server, dict) or not isinstance(server.get("args"), list):
        return None
    words = [str(word) for word in (server.get("command"), *server["args"])]
    programs = [word.rpartition("/")[2] for word in words]
    arguments = words[programs.index("cowfs") + 1 :] if "cowfs" in programs else []
    return arguments if "mcp" in arguments else None


def _server_changes(present: Any, command: Sequence[str]) -> dict[str, Any]:
    """Returns the keys to set in an MCP entry.

    Only the command that starts cowfs is replaced; the user's other keys and arguments stay.
    """
    arguments = ["mcp"] if present is None else _our_arguments(present)
    if arguments is None:
        raise ValueError("it has another MCP server named cowfs")
    wanted = {"command": command[0], "args": [*command[1:], *arguments]}
    return {key: value for key, value in wanted.items() if present is None or present.get(key) != value}


@dataclass
class JsonSettings:
    """`hooks` maps each event to a timeout in the harness's own unit, or to None for its default."""

    command: Sequence[str]
    hooks: Mapping[str, int | None] = field(default_factory=dict)
    server: bool = False
    line: str = ""  # the hooks' command line

    def add(self, text: str) -> str:
        document = jsonc.Document(text)
        for event, timeout in self.hooks.items():
            present = _our_hooks(document, event)
            for path in present:
                document.set([*path, "command"], self.line)
            if not present:
                hook = {"type": "command", "command": self.line, **({"timeout": timeout} if timeout else {})}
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
        if self.server and _our_arguments(document.get(["mcpServers", "cowfs"])):
            _remove_and_prune(document, ["mcpServers", "cowfs"])
        if document.text == before:
            return text
        return "" if document.text.strip() == "{}" else document.text


@dataclass
class FlatHooks:
    """The edit of a file with `version: 1`, in which each event has a plain list of hooks.

    `hooks` maps each event to cowfs's entry, whose command line is at `key`.
    """

    key: str
    hooks: Mapping[str, Mapping[str, object]]

    def add(self, text: str) -> str:
        document = jsonc.Document(text)
        if document.get(["version"]) is None:
            document.set(["version"], 1)
        for event, hook in self.hooks.items():
            present = self._ours(document, event)
            for path in present:
                document.set([*path, self.key], hook[self.key])
            if not present:
                document.set(["hooks", event, len(_list(document, ["hooks", event]))], dict(hook))
        return document.text

    def remove(self, text: str) -> str:
        document = jsonc.Document(text)
        before = document.text
        for event in self.hooks:
            for path in reversed(self._ours(document, event)):
                _remove_and_prune(document, path)
        if document.text == before:
            return text
        return "" if "".join(document.text.split()) == '{"version":1}' else document.text

    def _ours(self, document: jsonc.Document, event: str) -> list[jsonc.Path]:
        return [
            ("hooks", event, index)
            for index, hook in enumerate(_list(document, ["hooks", event]))
            if isinstance(hook, dict) and _HOOK_COMMAND.fullmatch(str(hook.get(self.key)))
        ]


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
    """The edit that adds cowfs's MCP server to a TOML settings file."""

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
        if not isinstance(servers, dict) or not _our_arguments(servers.get("cowfs")):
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
    """Returns `text` after checking that it parses to exactly `expected`."""
    try:
        found = {"mcp_servers": {}, **tomllib.loads(text)}
    except tomllib.TOMLDecodeError:
        found = {}
    if json.dumps(found, sort_keys=True, default=str) != json.dumps(expected, sort_keys=True, default=str):
        raise ValueError("its MCP servers are not each a [mcp_servers.NAME] table")
    return text
