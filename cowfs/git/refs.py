"""The values and logs of refs, whether they are loose, packed or in reftables.

A ref is named by its loose path, so a linked worktree's HEAD is `worktrees/NAME/HEAD`. Its value is an id in
hexadecimal, `ref: ` and another name, whatever else a damaged file holds, or None. Damaged files raise no
error, because the damage may be what the user wants to undo.
"""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property

from cowfs.git.files import ContentsUnavailable, GitFiles
from cowfs.git.layout import Role, log_path, role_of, split_worktree
from cowfs.git.reftable import MALFORMED, SYMBOLIC, ReflogEntry, RefRecord, Table

UNKNOWN = b"\0unknown"  # the value of a ref whose file is not available for that moment
STASH = b"refs/stash"
TABLES = b"reftable/tables.list"
PACKED = b"packed-refs"
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_IS_ID = re.compile(_ID)
PACKED_RECORD = re.compile(rb"^(%b) (refs/.*)\n(?:\^%b\n)?" % (_ID, _ID), re.MULTILINE)
_LOG_LINE = re.compile(rb"^(%b) (%b) (.*)\n" % (_ID, _ID), re.MULTILINE)
_TABLE_NAME = re.compile(rb"0x[0-9a-f]+-0x([0-9a-f]+)-")
_LONGEST_REF = 8192
# With reftable this is a regular file, which keeps older versions of git out. It is not a ref.
_REFTABLE_STUB = b"refs/heads"


def is_id(value: bytes | None) -> bool:
    return bool(value and _IS_ID.fullmatch(value) and value.strip(b"0"))


def target_of(value: bytes | None) -> bytes | None:
    """The ref that a symbolic ref points to, or None for any other value."""
    return value.removeprefix(SYMBOLIC) if value and value.startswith(SYMBOLIC) else None


def _last_update_in(table_name: bytes) -> int:
    match = _TABLE_NAME.match(table_name)
    return int(match[1], 16) if match else 0


class Stack:
    """The reftables that one `tables.list` names, oldest first. Later tables override earlier ones."""

    def __init__(self, files: GitFiles, prefix: bytes, parsed: dict[bytes, Table]) -> None:
        self.names: list[bytes] = []
        self.tables: list[Table] = []
        # If a table is missing, this is False and `tables` holds only the tables that are newer than it.
        self.is_whole = True
        self.missing_until = 0  # the last update index in the newest missing table
        try:
            self.names = (files.read(prefix + TABLES) or b"").split()
        except ContentsUnavailable:
            self.is_whole = False
        for name in self.names:
            data = None
            with contextlib.suppress(ContentsUnavailable):
                data = None if b"/" in name else files.read(prefix + b"reftable/" + name)
            if data is None:
                self.tables, self.is_whole, self.missing_until = [], False, _last_update_in(name)
                continue
            with contextlib.suppress(*MALFORMED):
                self.tables.append(parsed.get(data) or parsed.setdefault(data, Table(data)))
        self.was_whole = self.is_whole
        self.records: dict[bytes, RefRecord] = {}
        for table in self.tables:
            self.records |= table.refs

    def log(self, name: bytes) -> dict[int, ReflogEntry]:
        """The ref's log entries by update index, oldest first."""
        entries: dict[int, ReflogEntry | None] = {}
        for table in self.tables:
            with contextlib.suppress(*MALFORMED):
                entries |= table.logs.get(name, {})
        return {update: entry for update, entry in sorted(entries.items()) if entry}

    def logged(self, besides: "Stack | None") -> set[bytes]:
        """The refs with log records in tables that the other stack lacks."""
        names: set[bytes] = set()
        for table in self.tables:
            with contextlib.suppress(*MALFORMED):
                names.update(() if besides and table in besides.tables else table.logs)
        return names

    def may_hide_a_deletion(self, before: "Stack", after: "Stack") -> bool:
        """Whether a ref may have been deleted between two earlier stacks whose tables are now missing.

        Compaction removes every record of a deleted ref. The only trace is an update index that no record
        uses.
        """
        if before.is_whole or after.is_whole or not before.names or not self.names:
            return False
        first, last = (
            _last_update_in(before.names[-1]),
            after.missing_until or _last_update_in(self.names[-1]),
        )
        known = {record.update for record in self.records.values()}
        known.update(update for name in self.logged(besides=None) for update in self.log(name))
        return sum(first < update <= last for update in known) < last - first

    def value_as_of(self, name: bytes, update: int) -> bytes | None:
        """The ref's value at an earlier update index.

        Compaction keeps update indexes, so the present stack can often answer for tables that no longer
        exist.
        """
        record = self.records.get(name)
        if record and record.update <= update:
            return record.value
        following = next((entry for index, entry in self.log(name).items() if index > update), None)
        if following is None or name == b"HEAD":
            return UNKNOWN
        return following.old if is_id(following.old) else None


class Refs:
    """The refs of a repository at one moment.

    For a past moment, `present` gives the refs as they are now, from which the contents of compacted
    reftables can be inferred.
    """

    def __init__(self, files: GitFiles, present: "Refs | None" = None) -> None:
        self.files = files
        self._present = present
        self._parsed: dict[bytes, Table] = present._parsed if present else {}
        self._stacks: dict[bytes, Stack | None] = {}
        self._values: dict[bytes, bytes | None] = {}

    def stack(self, worktree: bytes = b"") -> Stack | None:
        if worktree not in self._stacks:
            exists = self.files.size(worktree + TABLES) is not None
            stack = self._stacks[worktree] = Stack(self.files, worktree, self._parsed) if exists else None
            # A table that is missing only from the past state was compacted, so its refs are unknown. If
            # tables are missing now too, the repository is damaged, and the remaining tables are all there
            # is.
            present = self._present.stack(worktree) if self._present else None
            if stack and stack.names and not (present and present.was_whole):
                stack.is_whole = True
        return self._stacks[worktree]

    @property
    def has_lost_its_reftables(self) -> bool:
        """Whether HEAD is the stub that git writes for reftable, though there is no list of tables."""
        return not self.stack() and target_of(self.get(b"HEAD")) == b"refs/heads/.invalid"

    @cached_property
    def packed(self) -> dict[bytes, bytes] | None:
        """The refs in `packed-refs`, or None if that file's contents are not available."""
        try:
            return {name: value for value, name in PACKED_RECORD.findall(self.files.read(PACKED) or b"")}
        except ContentsUnavailable:
            return None

    def get(self, ref: bytes) -> bytes | None:
        if ref not in self._values:
            self._values[ref] = self._read(ref)
        return self._values[ref]

    def _read(self, ref: bytes) -> bytes | None:
        worktree, name = split_worktree(ref)
        if stack := self.stack(worktree):
            if record := stack.records.get(name):
                return record.value
            if stack.is_whole:
                return None
            present = self._present and stack.missing_until and self._present.stack(worktree)
            return present.value_as_of(name, stack.missing_until) if present else UNKNOWN
        try:
            loose = self.files.read(ref, 0, _LONGEST_REF)
        except ContentsUnavailable:
            return UNKNOWN
        if loose is not None:
            return loose.strip()
        if not ref.startswith(b"refs/"):
            return None
        return UNKNOWN if self.packed is None else self.packed.get(ref)

    def resolve(self, ref: bytes) -> bytes | None:
        value = self.get(ref)
        return self.get(target) if (target := target_of(value)) else value

    def log(self, ref: bytes) -> list[ReflogEntry] | None:
        """The ref's log, oldest entry first, or None if it is not available."""
        worktree, name = split_worktree(ref)
        if stack := self.stack(worktree):
            entries = stack.log(name)
            if not stack.is_whole:
                present = self._present and stack.missing_until and self._present.stack(worktree)
                if not present:
                    return None
                older = {at: entry for at, entry in present.log(name).items() if at <= stack.missing_until}
                entries = older | entries
            # An entry from nothing to nothing only marks that the log exists.
            return [entry for entry in entries.values() if is_id(entry.old) or is_id(entry.new)]
        try:
            return [ReflogEntry(*line) for line in _LOG_LINE.findall(self.files.read(log_path(ref)) or b"")]
        except ContentsUnavailable:
            return None

    def worktrees(self) -> list[bytes]:
        """The path prefix of each worktree, starting with the main one's, which is empty."""
        return [b"", *(b"worktrees/%b/" % name for name in self.files.listing(b"worktrees"))]

    @cached_property
    def names(self) -> set[bytes]:
        """Every ref under `refs/`, and each HEAD."""
        stack = self.stack()
        found = set(stack.records) if stack else {*(self.packed or ()), *self._loose(b"refs")}
        found = {name for name in found if name.startswith(b"refs/")}
        return {ref for ref in (*found, *(each + b"HEAD" for each in self.worktrees())) if self.get(ref)}

    def _loose(self, directory: bytes) -> Iterator[bytes]:
        for name in self.files.listing(directory):
            path = directory + b"/" + name
            if self.files.size(path) is None:
                yield from self._loose(path)
            elif role_of(path) is Role.REF and path != _REFTABLE_STUB:
                yield path
