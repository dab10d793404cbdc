"""The options that several commands share."""

from argparse import ArgumentTypeError, BooleanOptionalAction
from typing import Any


class Option:
    """A flag for argparse. With no `metavar` it is a switch."""

    def __init__(self, flag: str, metavar: str, summary: str, **details: Any) -> None:
        self.flag = flag
        self.name = flag.lstrip("-").replace("-", "_")
        self.metavar = metavar
        self.summary = summary
        self.details = {"metavar": metavar, **details} if metavar else {"action": "store_true", **details}

    @property
    def spellings(self) -> list[str]:
        negatable = self.details.get("action") is BooleanOptionalAction
        return [self.flag, f"--no-{self.flag[2:]}"] if negatable else [self.flag]


def zero_or_more(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 18:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to 10^18")
    return int(text)


def one_or_more(text: str) -> int:
    if not (number := zero_or_more(text)):
        raise ArgumentTypeError("it must be 1 or more")
    return number


COMMON = (
    Option("-C", "DIR", "act as if started in DIR", action="append", default=[]),
    Option("--store", "PATH", "the directory that holds this workspace's history"),
    Option("--json", "", "print one JSON object"),
)

# Values stay as they were typed: cowfs.settings parses them, as it does variables and the config file.
SETTINGS = (
    Option("--exclude", "PATTERN", "do not save paths that match this gitignore pattern", action="append"),
    Option("--max-store-size", "SIZE", "evict the oldest turns to stay under this size"),
    Option("--keep-turns", "N", "keep at most this many turns"),
    Option("--keep-age", "AGE", "evict turns older than this, such as 30d"),
    Option("--max-file-size", "SIZE", "do not save files larger than this"),
    Option("--secret-patterns", "PATTERN", "names whose contents stay out of diffs", action="append"),
    Option("--secret-contents", "keep|skip", "whether the contents of such files are saved"),
    Option("--when-full", "refuse|unrecorded", "what becomes of a write when the store is full"),
    Option("--on-restore", "COMMAND", "run this after each restore, with its report", action="append"),
    Option("--notices", "", "tell agents what a restore changed", action=BooleanOptionalAction),
    Option("--allow-other", "", "let other users into the mount", action=BooleanOptionalAction),
    Option("--guest-uid", "UID", "a user who may mark, see and undo its own turns"),
    Option("--socket", "PATH", "where the control socket goes"),
    Option("--accelerator", "", "the fast path; without it, stock pyfuse3", action=BooleanOptionalAction),
    Option("--adopt", "", "take over a store made for another directory", action=BooleanOptionalAction),
)

ALL = Option("--all", "", "list every path, with nothing cut or folded")
SECRETS = Option("--secrets", "", "show the contents of files with secret-looking names")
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
    Option("--force", "", "overwrite paths that changed since, into quarantine; undo a busy turn"),
    Option("--keep-times", "", "give every file its old mtime"),
    ALL,
)
