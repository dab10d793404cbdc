"""The options that several commands share."""

import os
from collections.abc import Callable
from typing import Any

import click

from cowfs.cli.invocation import Invocation


class Option(click.Option):
    """A click option declared in one line. Without a `metavar` it is an on/off flag.

    An option with a value, or of the form `--x/--no-x`, is None unless it is given, so that a variable or the
    config file can supply it.
    """

    def __init__(self, flag: str, metavar: str, summary: str, **details: Any) -> None:
        if metavar in ("DIR", "PATH", "FILE"):
            details.setdefault("shell_complete", click.Path(file_okay=metavar != "DIR").shell_complete)
        if details.get("multiple"):
            details.setdefault("callback", lambda ctx, param, values: list(values) or None)
        if "/" in flag:
            details["default"] = None
        names = [flag, details.pop("name")] if "name" in details else [flag]
        names += [details.pop("short")] if "short" in details else []
        super().__init__(names, metavar=metavar or None, is_flag=not metavar or None, help=summary, **details)
        self.flag = self.opts[0]
        self.spellings = [*self.opts, *self.secondary_opts]


def zero_or_more(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 18:
        raise ValueError(f"{text!r} is not a whole number from 0 to 10^18")
    return int(text)


def one_or_more(text: str) -> int:
    if not (number := zero_or_more(text)):
        raise ValueError("it must be 1 or more")
    return number


def _common(flag: str, metavar: str, summary: str, take: Callable[[Invocation, str], None]) -> Option:
    def give_to_the_call(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> None:
        for value in () if ctx.resilient_parsing else values:
            take(ctx.obj, value)

    return Option(
        flag, metavar, summary, multiple=True, expose_value=False, is_eager=True, callback=give_to_the_call
    )


def _absolute_paths(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """Makes paths absolute while parsing, before the DIR of `mount DIR` changes the call's directory."""
    if ctx.resilient_parsing or not values:
        return None
    if not all(values):
        raise click.BadParameter("it is an empty string")
    return [os.path.join(ctx.obj.directory, os.path.expanduser(value)) for value in values]


COMMON = (
    _common("-C", "DIR", "act as if started in DIR", Invocation.enter),
    _common("--store", "PATH", "the directory that holds this workspace's history", Invocation.use_store),
    _common("--json", "", "print one JSON object", lambda call, _: setattr(call, "json", True)),
)

# Values stay as they were typed: cowfs.settings parses them, as it does variables and the config file.
SETTINGS = (
    Option("--exclude", "PATTERN", "do not save paths that match this gitignore pattern", multiple=True),
    Option(
        "--also",
        "DIR",
        "record this directory too, in the same history",
        multiple=True,
        callback=_absolute_paths,
    ),
    Option("--protect", "PATTERN", "refuse agents' changes to paths that match", multiple=True),
    Option("--never-rewound", "PATTERN", "where an undo brings back only deletions", multiple=True),
    Option("--max-store-size", "SIZE", "the quota of the history"),
    Option("--keep-turns", "N", "keep at most this many turns"),
    Option("--keep-age", "AGE", "evict turns older than this, such as 30d"),
    Option("--keep-originals", "AGE", "keep what agents destroyed this long, whatever the quota"),
    Option("--max-file-size", "SIZE", "do not save files larger than this"),
    Option("--secret-patterns", "PATTERN", "names whose contents stay out of diffs", multiple=True),
    Option("--fold-patterns", "PATTERN", "further paths that the web page collapses", multiple=True),
    Option("--fold-ignored/--no-fold-ignored", "", "whether the web page collapses what git ignores"),
    Option("--secret-contents", "keep|skip", "whether the contents of such files are saved"),
    Option("--when-full", "refuse|unrecorded", "what becomes of a write when the store is full"),
    Option("--on-restore", "COMMAND", "run this after each restore, with its report", multiple=True),
    Option("--notices/--no-notices", "", "tell agents what a restore changed"),
    Option("--allow-other/--no-allow-other", "", "let other users into the mount"),
    Option("--guest-uid", "UID", "a user who may mark, see and undo its own turns"),
    Option("--socket", "PATH", "where the control socket goes"),
    Option("--accelerator/--no-accelerator", "", "the fast path; without it, plain pyfuse3"),
    Option("--warm-cache/--no-warm-cache", "", "read the workspace ahead while an agent thinks"),
    Option("--adopt/--no-adopt", "", "take over a store made for another directory"),
)

ALL = Option("--all", "", "list every path, with nothing cut or collapsed", name="everything")
SECRETS = Option("--secrets", "", "show credentials in labels, and files with secret-looking names")
AFTER = Option("--after", "", "the state that REF left, instead")
NO_IGNORED = Option("--no-ignored", "", "leave out what git ignores")
LABEL = Option("--label", "TEXT", "what `log` calls it")
SESSION = Option("--session", "NAME", "the session that it belongs to")
OF_SESSION = Option("--session", "NAME", "only the work of this session")
MARKING = (LABEL, SESSION, Option("--pid", "PID", "claim only this process tree", type=one_or_more))
RESTORING = (
    Option("--dry-run", "", "print the plan and change nothing"),
    Option("--patch", "", "with --dry-run, print the plan's diff"),
    SECRETS,
    Option("--merge", "", "merge text that changed since, where that is clean"),
    Option("--skip-conflicts", "", "leave paths that changed since"),
    Option("--force", "", "overwrite paths that changed since, into quarantine; implies --even-if-busy"),
    Option("--even-if-busy", "", "go ahead although the turn is still running"),
    Option("--keep-times", "", "give every file its old mtime"),
    ALL,
)
