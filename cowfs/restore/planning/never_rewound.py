"""Keeps an undo from rewinding harnesses' transcripts, logs and logins, and caches outside the workspace.

In those places it brings back only files that were deleted or corrupted. A harness's settings are restored
like any other file.
"""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from stat import S_IFREG

from cowfs import units
from cowfs.capture.policy import matcher
from cowfs.capture.roots import Roots
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader, is_under
from cowfs.history.versions import Version
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable

_LARGEST_JSON = 64 << 20
_HARNESS_HOMES = (
    *("~/.claude", "$CLAUDE_CONFIG_DIR", "~/.codex", "$CODEX_HOME"),
    *("~/.gemini", "$GEMINI_CLI_HOME/.gemini", "~/.dsh", "$DSH_HOME"),
    *("~/.copilot", "$COPILOT_HOME", "~/.qwen", "$QWEN_HOME", "~/.factory"),
)
# Patterns inside each of those directories, for what a harness writes by itself as it runs.
_HARNESS_STATE = (
    # Transcripts, and what a conversation keeps beside its transcript
    *("*session*", "*history*", "projects", "projects.json", "todos", "tasks", "plans", "shell?snapshots"),
    *("attachments", "storages", "*.jsonl", "*.sqlite*", "*.db", "*.db-*"),
    # Logs, caches and files of the running process
    *("log", "logs", "*.log", "debug", "statsig", "telemetry", "*cache*", "backups", "tmp", ".tmp", "ide"),
    *("*.lock", "*.pid", "version.json", "state.json", "installation_id"),
    # Logins
    *("auth.json", "*credentials*", "*oauth*", "google_accounts.json", ".claude.json*"),
)
_HARNESS_PATTERNS = (
    *(f"{home}/{state}" for home in _HARNESS_HOMES for state in _HARNESS_STATE),
    "~/.claude.json*",
    "~/.cursor/chats",
    "~/.cursor/projects",
    "~/.local/s*/opencode",
)


def harness_homes_inside(workspace: str) -> list[bytes]:
    """The harnesses' own directories that lie below the top of the workspace, relative to it."""
    homes = (os.path.expanduser(os.path.expandvars(home)) for home in _HARNESS_HOMES)
    paths = (os.path.normpath(os.path.join(workspace, home)) for home in homes if home and home[0] != "$")
    return [os.fsencode(path[len(workspace) + 1 :]) for path in paths if path.startswith(workspace + "/")]


class NeverRewound:
    """The places that an undo does not rewind: the patterns above, the `never_rewound` setting, and the
    `logs` that harnesses have given to `begin`.
    """

    def __init__(
        self, roots: Roots, patterns: Sequence[str], logs: Sequence[bytes], named: Sequence[bytes]
    ) -> None:
        """Paths that were `named` at or below such a place are taken back like any others."""
        expanded = map(os.path.expandvars, (*_HARNESS_PATTERNS, *patterns))
        lines = (roots.pattern(pattern) for pattern in expanded if not pattern.startswith("$"))
        self._matches = matcher([line for line in lines if line])
        self._homes_inside = harness_homes_inside(roots.workspace)
        self._logs = logs
        self._named: list[bytes] = []
        self._named = [path for path in named if self.covers(path)]
        self._staying: Counter[bytes] = Counter()

    def covers(self, path: bytes) -> bool:
        may_match = path.startswith(b"../") or is_under(path, self._homes_inside)
        matches = is_under(path, self._logs) or (may_match and self._matches(os.fsdecode(path)))
        return matches and not is_under(path, self._named)

    def sift(self, reader: Reader, deltas: Sequence[Delta]) -> list[Delta]:
        """Returns the deltas to take back: those outside these places, and deletions and corruptions inside
        them.
        """
        inside = {
            delta
            for delta in deltas
            if all(self.covers(side.path) for side in (delta.old, delta.new) if side)
            and not _was_corrupted(reader, delta)
        }
        deleted = {
            delta.old.place: delta for delta in inside if delta.old and _was_deleted(reader, delta.old)
        }
        for (directory, name), delta in deleted.items():
            # A database deletes its own log in normal use. An old log must not come back beside newer data.
            companions = (kind.lock_file(name) for kind in units.kinds_for_file(name, 0))
            places = [(directory, each) for each in companions if each and (directory, each) not in deleted]
            if not any(map(reader.live.at, places)):
                inside.remove(delta)
        self._staying.update(self._top(delta.path) for delta in inside if delta.kind)
        return [delta for delta in deltas if delta not in inside]

    def drop_conflicts(self, plan: Draft) -> None:
        """Drops the conflicts in these places, where newer state should stay, and notes how many changes
        stay.
        """
        self._staying.update(self._top(each.path) for each in plan.conflicts if self.covers(each.path))
        plan.conflicts = [each for each in plan.conflicts if not self.covers(each.path)]
        for top, count in sorted(self._staying.items()):
            changes = "1 change stays" if count == 1 else f"{count:,} changes stay"
            reason = "an undo brings back only what was deleted here, unless you name the path"
            plan.notes.append(Problem(top, Code.NEVER_REWOUND, f"{changes}: {reason}"))

    def _top(self, path: bytes) -> bytes:
        while self.covers(above := os.path.dirname(path)):
            path = above
        return path


def _json_keys(reader: Reader, file: Version) -> set[str]:
    if file.kind == S_IFREG and file.meta.size <= _LARGEST_JSON:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(reader.versions.read(file)), dict):
                return set(value)
    return set()


def _was_corrupted(reader: Reader, delta: Delta) -> bool:
    """Whether a JSON file no longer parses, or has lost most of its keys.

    Claude Code keeps its login and its MCP servers in one such file, and rewrites it all the time.
    """
    if not delta.old or not delta.new or not delta.rewritten or not delta.path.endswith(b".json"):
        return False
    try:
        before, after = (_json_keys(reader, side.version) for side in (delta.old, delta.new))
    except Unavailable:
        return False
    return bool(before) and 2 * len(before & after) < len(before) and len(after) < len(before)


def _was_deleted(reader: Reader, old: Side) -> bool:
    """False for a file that was moved, or replaced by a rename over it, which is how many programs save."""
    first = old.version.change
    assert first is not None
    for change in reader.chains.since(first.oid, first.seq):
        if change.unlinked == old.place:
            following = reader.store.change(change.seq + 1)
            return not change.linked and not (following and following.joined)
    return False
