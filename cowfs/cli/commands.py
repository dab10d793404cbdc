"""Every command with its operands and options: the source of the parsers, the help and the completions."""

from typing import NamedTuple

from cowfs.cli.options import (
    ALL,
    LABEL,
    MARKING,
    OF_SESSION,
    RESTORING,
    SECRETS,
    SESSION,
    SETTINGS,
    Option,
    one_or_more,
    zero_or_more,
)


class Command(NamedTuple):
    name: str
    operands: str  # as the usage line shows them; brackets and dots also decide how many are taken
    summary: str
    handler: str = ""  # "module.function" in this package; empty where the command parses for itself
    options: tuple[Option, ...] = ()


_RUN = (LABEL, SESSION, Option("--undo-on-failure", "", "undo the turn unless CMD exits with 0"), *SETTINGS)
_MOUNT = (Option("--foreground", "", "serve in this process, until unmounted or stopped"), *SETTINGS)
_UNMOUNT = (Option("--force", "", "unmount even while the workspace is in use"),)
_LOG = (
    Option("-n", "N", "how many turns (20; 0 for all)", type=zero_or_more),
    Option("--before", "TURN", "only turns older than this one", type=one_or_more),
    Option("--steps", "", "list each turn's steps"),
    OF_SESSION,
)
_DIFF = (Option("--stat", "", "count the changed lines of each file"), SECRETS, ALL)
_CAT = (Option("--after", "", "the bytes that REF left, instead"),)
_UNDO = (
    Option("--count", "N", "take back the newest N turns", type=one_or_more),
    Option("--steps", "N", "take back the newest N steps", type=one_or_more),
    OF_SESSION,
    *RESTORING,
)
_CHECKPOINT = (Option("--delete", "", "forget the checkpoint NAME"),)

GROUPS = {
    "Record": (
        Command("run", "CMD...", "run CMD as one turn, mounting if need be", "run.run", _RUN),
        Command("mount", "[DIR]", "mount over DIR and record every change", "mounting.mount", _MOUNT),
        Command("unmount", "[DIR]", "stop recording; the history stays", "mounting.unmount", _UNMOUNT),
        Command("begin", "", "open a turn", "parser.mark", MARKING),
        Command("step", "", "start the open turn's next step", "parser.mark", MARKING),
        Command("end", "", "close the open turn", "parser.mark", (SESSION,)),
        Command("checkpoint", "[NAME]", "name the present state", "history.checkpoint", _CHECKPOINT),
    ),
    "Look": (
        Command("log", "[PATH...]", "list turns, newest first", "history.log", _LOG),
        Command("show", "[REF] [PATH...]", "list what a turn or step changed", "history.show", (ALL,)),
        Command("diff", "[REF] [PATH...]", "print that as a patch for `git apply`", "patches.diff", _DIFF),
        Command("cat", "REF PATH", "print PATH as it was just before REF", "history.cat", _CAT),
        Command("status", "", "describe the mount, its open turns and its store", "mounting.status"),
        Command("events", "", "stream turns and restores as JSON lines", "history.events"),
    ),
    "Take back": (
        Command("undo", "[REF] [PATH...]", "take back the newest turn, or just REF", "restoring.undo", _UNDO),
        Command("restore", "REF [PATH...]", "return to just before REF", "restoring.restore", RESTORING),
        Command(
            "redo", "", "take back the newest undo or restore", "restoring.redo", (OF_SESSION, *RESTORING)
        ),
        Command(
            "quarantine list",
            "",
            "list what restores displaced",
            "quarantine.list_entries",
            (OF_SESSION, ALL),
        ),
        Command("quarantine cat", "ID", "print a displaced file", "quarantine.cat"),
        Command("quarantine restore", "ID", "bring a displaced file back", "quarantine.restore", RESTORING),
        Command(
            "quarantine purge",
            "[ID...]",
            "erase those files, or all, for good",
            "quarantine.purge",
            (OF_SESSION, ALL),
        ),
    ),
    "Connect": (
        Command("install", "HARNESS", "make an agent harness mark its turns"),
        Command("uninstall", "HARNESS", "remove what `install` added"),
        Command("hook", "", "handle one event of a harness"),
        Command("mcp", "", "serve the MCP tools on standard input and output"),
        Command("ui", "", "open the history in a browser"),
        Command("entrypoint", "CMD...", "mount, run CMD and unmount, as a container's first process"),
    ),
    "Maintain": (
        Command("check", "", "verify the store", "upkeep.check", (ALL,)),
        Command("gc", "", "apply retention and give disk back", "upkeep.gc"),
        Command("doctor", "", "say what this machine lacks to mount", "doctor.doctor"),
        Command("completion", "SHELL", "print completions for bash, zsh or fish", "completion.completion"),
    ),
}
COMMANDS = {command.name: command for group in GROUPS.values() for command in group}
