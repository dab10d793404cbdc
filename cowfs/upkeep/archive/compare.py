"""Checks a copy against the files that an archive describes, and learns what the copy calls each of them.

History knows a file to be unchanged by its ctime, and its other names by its inode number. A copy has
others, so each record is given the copy's, but only for a file whose contents were found to be the same.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from stat import S_IFMT, S_IMODE, S_ISDIR, S_ISLNK

from cowfs.capture.policy import Policy
from cowfs.store.records import Meta
from cowfs.upkeep.archive.file_format import File, bad_archive
from cowfs.upkeep.archive.tree_scan import Names, Survey

MOST_NAMED = 20
_FROM_ELSEWHERE = 1 << 63  # marks the number of an inode that is gone, so that none of the copy's equals it
_SCHEMA = """
PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE files (old_id TEXT PRIMARY KEY, id TEXT UNIQUE, old_ino TEXT, ino TEXT,
                    old_ctime INTEGER, ctime INTEGER, mtime TEXT) WITHOUT ROWID;
CREATE INDEX by_inode ON files (old_ino);
"""


def require_plain(name: bytes) -> None:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise bad_archive(
            f"holds the name {os.fsdecode(name[:100])!r}, which could lead out of the workspace"
        )


class _Owners:
    """Ids that the copy has changed throughout, as when another user unpacked it."""

    def __init__(self) -> None:
        self._became: dict[int, int] = {}

    def note(self, old: int, new: int) -> None:
        self._became[old] = new if self._became.get(old, new) == new else old

    def __call__(self, old: int) -> int:
        return self._became.get(old, old)


class Matching:
    """Its table is on disk, so memory does not grow with the tree. Numbers of 64 bits are kept as text."""

    def __init__(self, scratch: str, survey: Survey, policy: Policy, roots: Mapping[bytes, Survey]) -> None:
        self._table = sqlite3.connect(f"{scratch}/matches")
        self._table.executescript(_SCHEMA)
        self._survey, self._roots = survey, roots
        self._ours = survey.everything(policy)
        self._next = next(self._ours, None)
        self._passed_over: Names | None = None
        self.user, self.group = _Owners(), _Owners()
        self._top: tuple[File, File] | None = None
        self.files = 0
        self.mismatches: list[tuple[str, str]] = []  # the first few
        self.mismatch_count = 0

    def close(self) -> None:
        self._table.close()

    def take(self, theirs: File) -> None:
        for name in theirs.names:
            require_plain(name)
        if not theirs.root:
            self._compare(theirs, self._advance_to(theirs.names))
        elif survey := self._roots.get(theirs.root):
            self._compare(theirs, survey.at(theirs.root, theirs.names))

    def finish(self) -> None:
        self._advance_to(None)
        # The top directory's owner counts only in an empty tree: a volume's is often not its files'.
        if self._top and self.files == 1:
            self._note_owner(*self._top)

    def _advance_to(self, names: Names | None) -> File | None:
        while self._next and (names is None or self._next[0] <= names):
            own, node = self._next
            found = self._survey.describe(b"", own, node) if own == names else None
            if not found and not self._survey.is_an_archive(node):
                self._differs(b"", own, "it was not there when the archive was made")
            self._next = next(self._ours, None)
            if found:
                return found
        return None

    def _compare(self, theirs: File, ours: File | None) -> None:
        if ours is None:
            reason = "it is missing"
        elif S_IFMT(ours.mode) != S_IFMT(theirs.mode):
            reason = "it is another kind of file"
        elif (ours.size, ours.digest) != (theirs.size, theirs.digest):
            reason = "its contents differ"
        elif not self._note(theirs, ours):
            reason = "its hard links differ"
        elif ours.mode != theirs.mode and theirs.names and not S_ISLNK(ours.mode):
            reason = f"its mode is {S_IMODE(ours.mode):o}, and was {S_IMODE(theirs.mode):o}"
        else:
            return
        self._differs(theirs.root, theirs.names, reason)

    def _differs(self, root: bytes, names: Names, reason: str) -> None:
        """Of a directory that is missing or new, what is in it is not named too."""
        # Merely looking at a copy, with git or Python, rewrites these.
        if b"__pycache__" in names or names[-2:] == [b".git", b"index"]:
            return
        path = [root, *names]
        if self._passed_over and path[: len(self._passed_over)] == self._passed_over:
            return
        self._passed_over = None if reason.startswith("its ") else path
        self.mismatch_count += 1
        if len(self.mismatches) < MOST_NAMED:
            self.mismatches.append((os.fsdecode(os.path.join(*path)), reason))

    def _note(self, theirs: File, ours: File) -> bool:
        """False where two names are one file on one side only."""
        ids = str(theirs.node_id), theirs.root.hex() + ":" + str(ours.node_id)
        query = "SELECT old_id, id FROM files WHERE old_id = ? OR id = ?"
        if any(row != ids for row in self._table.execute(query, ids)):
            return False
        row = (*ids, str(theirs.ino), str(ours.ino), theirs.ctime, ours.ctime, str(ours.mtime))
        self._table.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self.files += 1
        if theirs.names:
            self._note_owner(theirs, ours)
        elif not theirs.root:
            self._top = theirs, ours
        return True

    def _note_owner(self, theirs: File, ours: File) -> None:
        self.user.note(theirs.uid, ours.uid)
        self.group.note(theirs.gid, ours.gid)

    def node_id(self, old: int) -> int | None:
        """For a file of the workspace."""
        found = self._table.execute("SELECT id FROM files WHERE old_id = ?", (str(old),)).fetchone()
        return int(found[0][1:]) if found and found[0].startswith(":") else None

    def _rows(self, ino: int) -> Iterator[tuple[str, int, int, str]]:
        query = "SELECT ino, old_ctime, ctime, mtime FROM files WHERE old_ino = ?"
        return self._table.execute(query, (str(ino),))

    def restamp(self, meta: Meta) -> None:
        rows = list(self._rows(meta.ino))
        meta.uid, meta.gid = self.user(meta.uid), self.group(meta.gid)
        meta.ino = int(rows[0][0]) if rows else meta.ino | _FROM_ELSEWHERE
        for ino, old_ctime, ctime, mtime in rows:
            if old_ctime == meta.ctime and not S_ISDIR(meta.mode):
                meta.ino, meta.ctime, meta.mtime = int(ino), ctime, int(mtime)
                break
