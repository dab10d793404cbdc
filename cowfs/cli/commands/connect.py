"""`install`, `uninstall`, `hook`, `mcp` and `ui`: the commands that connect other programs to cowfs.

Each imports its implementation only when it runs, so that `cowfs --help` stays quick.
"""

import os

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option
from cowfs.errors import CowfsError

_LARGEST_PORT = 65535


def _profile_name(word: str) -> str:
    if word in ("", ".", "..", "node_modules") or "/" in word or "\\" in word:
        raise ValueError(f"{word!r} is not a profile's name, such as web")
    return word


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > _LARGEST_PORT:
        raise ValueError(f"{text!r} is not a number from 0 to {_LARGEST_PORT}")
    return int(text)


_INSTALL_OPTIONS = (
    Option("--user", "", "in your own settings (the default)"),
    Option("--project", "", "in the settings of this directory's project"),
    Option(
        "--profile", "NAME", "for dsh: only this profile; by default all", multiple=True, type=_profile_name
    ),
    Option("--dry-run", "", "show the changes without making them"),
)


@command("install", "HARNESS", "make an agent harness mark its turns", *_INSTALL_OPTIONS)
def install(call: Invocation, operands: list[str], profile: list[str] | None, **switches: bool) -> int:
    """HARNESS is claude, codex, gemini, opencode or dsh. It gets cowfs's hooks, tools and command, and
    everything else in its settings is kept.
    """
    return _edit_harness(call, operands[0], profile or [], **switches)


@command("uninstall", "HARNESS", "remove what `install` added", *_INSTALL_OPTIONS)
def uninstall(call: Invocation, operands: list[str], profile: list[str] | None, **switches: bool) -> int:
    """HARNESS is claude, codex, gemini, opencode or dsh. Everything else in its settings is kept."""
    return _edit_harness(call, operands[0], profile or [], **switches)


def _edit_harness(
    call: Invocation, name: str, profiles: list[str], user: bool, project: bool, dry_run: bool
) -> int:
    from cowfs.agents.dsh import install as dsh
    from cowfs.agents.install import command as others

    action, harness = call.command, others.harness_named(name)
    hint = f"`cowfs {action} --help` lists what it takes"
    if harness == "dsh":
        if user or project:
            raise CowfsError("usage", "dsh takes --profile, and neither --user nor --project", hint)
        return dsh.run(action, profiles, dry_run=dry_run, as_json=call.json)
    if profiles:
        raise CowfsError("usage", "only dsh takes --profile", hint)
    if user and project:
        raise CowfsError("usage", "give either --user or --project", hint)
    return others.run(
        action, harness, call.directory if project else None, dry_run=dry_run, as_json=call.json
    )


@command("hook", "", "handle one event of a harness")
def hook(call: Invocation) -> int:
    """It marks turns and steps from a hook event of Claude Code, Codex or Gemini CLI, which it reads from
    standard input. `cowfs install HARNESS` makes the harness call it.
    """
    from cowfs.agents.hook import main

    return main(call.directory)


@command(
    "mcp",
    "",
    "serve the MCP tools on standard input and output",
    Option("--session", "NAME", "whose work `undo` takes back (default: the calling agent's)"),
    Option(
        "--call", "TOOL", "for plugins: answer one call, read from standard input", name="tool", hidden=True
    ),
)
def mcp(call: Invocation, session: str | None, tool: str | None) -> int:
    """The tools are log, show, diff, blame, bisect, checkpoint, undo, restore, redo and status.
    `cowfs install HARNESS` makes the harness start the server.
    """
    from cowfs.agents.mcp_server import main

    _export_store(call)
    return main(call.directory, session, tool)


@command(
    "ui",
    "",
    "open the history in a browser",
    Option("--port", "PORT", "the port on 127.0.0.1 (default: a free one)", type=_port),
    Option("--no-open", "", "only print the address"),
)
def ui(call: Invocation, port: int | None, no_open: bool) -> int:
    """On the page you can review turns and undo them. With --json it prints {"url": ...}."""
    from cowfs.web.command import serve

    _export_store(call)
    return serve(call.directory, port or 0, open_browser=not no_open, as_json=call.json)


def _export_store(call: Invocation) -> None:
    """Makes --store hold for every `Client` that a long-running server creates."""
    if call.store:
        os.environ["COWFS_STORE"] = call.store
