"""`install`, `uninstall`, `hook`, `mcp` and `ui`: the commands that connect other programs to cowfs.

Each imports its implementation only when it runs, so that `cowfs --help` stays quick.
"""

import os

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import Option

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


@command(
    "install",
    "[HARNESS...]",
    "protect an agent harness in every repository",
    *_INSTALL_OPTIONS,
    Option("--yes", "", "add cowfs's line to the shell's start-up file without asking"),
)
def install(call: Invocation, operands: list[str], profile: list[str] | None, **switches: bool) -> int:
    """HARNESS is claude, codex, copilot, cursor, droid, dsh, gemini, opencode or qwen; by default, each that
    is on PATH. It gets cowfs's hooks, tools and command, and everything else in its settings is kept.

    It also offers a line for your shell's start-up file, with which the harness is recorded wherever you
    start it.
    """
    from cowfs.cli import installing

    return installing.run(call, operands, profile or [], **switches)


@command("uninstall", "[HARNESS...]", "remove what `install` added", *_INSTALL_OPTIONS)
def uninstall(call: Invocation, operands: list[str], profile: list[str] | None, **switches: bool) -> int:
    """By default it acts on every harness that is installed. Everything else in their settings is kept. The
    line in your shell's start-up file goes with the last of them.
    """
    from cowfs.cli import installing

    return installing.run(call, operands, profile or [], **switches)


@command(
    "hook", "", "handle one event of a harness", Option("--harness", "NAME", "the harness that calls it")
)
def hook(call: Invocation, harness: str | None) -> int:
    """It marks turns and steps from a hook event, which it reads from standard input.
    `cowfs install HARNESS` makes the harness call it.
    """
    from cowfs.agents.hook import main

    return main(call.directory, [f"--harness={harness or ''}"])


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
