"""Says in words what a turn destroyed that git cannot bring back, and what it changed in git's settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_MOST_NAMED = 5


def sentences(shown: Mapping[str, Any], quote: Callable[[str], str] = str) -> list[str]:
    """Returns one clause for each thing at stake in an `api.Show`. The subject of each is the turn.

    `quote` is applied to every name, because an agent may have chosen it.
    """
    if shown["undone"]:
        return []
    found = []
    for kind, words in (
        ("deleted", ("deleted 1 file that is not in git", "deleted {:,} files that are not in git")),
        (
            "overwritten",
            (
                "overwrote 1 file whose contents were not in git",
                "overwrote {:,} files whose contents were not in git",
            ),
        ),
    ):
        if count := shown.get("only_copies_counts", {}).get(kind):
            paths = [each["path"] for each in shown["only_copies"] if each["kind"] == kind]
            found.append(words[count > 1].format(count) + _naming(paths, count, quote))
    if events := [each["text"] for each in shown.get("dropped_commits", [])]:
        found.append("dropped work from git" + _naming(events, len(events), quote, "; "))
    if paths := shown.get("git_settings", []):
        found.append("changed git's hooks or settings" + _naming(paths, len(paths), quote))
    return found


def _naming(names: Sequence[str], total: int, quote: Callable[[str], str], separator: str = ", ") -> str:
    named = names[:_MOST_NAMED]
    more = f" and {total - len(named):,} more" if total > len(named) else ""
    return f": {separator.join(map(quote, named))}{more}" if named else ""
