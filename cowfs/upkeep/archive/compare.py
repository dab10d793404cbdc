"""Checks a copy of a workspace against the files that an archive describes, and maps old inodes to new.

The history recognises an unchanged file by its ctime, and hard links by their inode number. Both differ in a
copy. So imported records get the copy's values, but only for files whose contents match.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from stat import S_IFMT, S_IMODE, S_ISDIR, S_ISLNK

from cowfs.capture.policy import Policy
from cowfs.store.records import Meta
from cowfs.upkeep.archive.file_format import ArchivedFile, bad_archive
from cowfs.upkeep.archive.tree_scan import Names, TreeScan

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
    """Maps user or group ids that changed throughout the copy, as when another user unpacked it."""

    def __init__(self) -> None:
        self._became: dict[int, int] = {}

    def note(self, old: int, new: int) -> None:
        self._became[old] = new if self._became.get(old, new) == new else old

    def __call__(self, old: int) -> int:
        return self._became.get(old, old)


class Matching:
    """Matches the archive's files with the copy's. Call `take` for each, in order, and then `finish`.

    The matches are kept on disk in SQLite, so memory does not grow with the tree. Unsigned 64-bit numbers do
    not fit its integers, and are stored as text.
    """

    def __init__(self, scratch: str, scan: TreeScan, policy: Policy, roots: Mapping[bytes, TreeScan]) -> None:
        self._table = sqlite3.connect(f"{scratch}/matches")
        self._table.executescript(_SCHEMA)
        self._scan, self._roots = scan, roots
        self._ours = scan.everything(policy)
        self._next = next(self._ours, None)
        self._passed_over: Names | None = None
        self.user, self.group = _Owners(), _Owners()
        self._top: tuple[ArchivedFile, ArchivedFile] | None = None
        self.files = 0
        self.mismatches: list[tuple[str, str]] = []  # the first few
        self.mismatch_count = 0

    def close(self) -> None:
        self._table.close()

    def take(self, theirs: ArchivedFile) -> None:
        for name in theirs.names:
            require_plain(name)
        if not theirs.root:
            self._compare(theirs, self._advance_to(theirs.names))
        elif scan := self._roots.get(theirs.root):
            self._compare(theirs, scan.at(theirs.root, theirs.names))

    def finish(self) -> None:
        self._advance_to(None)
        # Use the top directory's owner only if the tree is empty, because a volume's owner often differs from
        # its files'.
        if self._top and self.files == 1:
            self._note_owner(*self._top)

    def _advance_to(self, names: Names | None) -> ArchivedFile | None:
        while self._next and (names is None or self._next[0] <= names):
            own, node = self._next
            found = self._scan.describe(b"", own, node) if own == names else None
            if not found and not self._scan.is_an_archive(node):
                self._differs(b"", own, "it was not there when the archive was made")
            self._next = next(self._ours, None)
            if found:
                return found
        return None

    def _compare(self, theirs: ArchivedFile, ours: ArchivedFile | None) -> None:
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
        """Notes a mismatch. The contents of a missing or new directory are not listed separately."""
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

    def _note(self, theirs: ArchivedFile, ours: ArchivedFile) -> bool:
        """Stores a match. Returns False if two names are hard links on one side but not on the other."""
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

    def _note_owner(self, theirs: ArchivedFile, ours: ArchivedFile) -> None:
        self.user.note(theirs.uid, ours.uid)
        self.group.note(theirs.gid, ours.gid)

    def node_id(self, old: int) -> int | None:
        """Returns the copy's node id for a file of the workspace. Files in further roots have none."""
        found = self._table.execute("SELECT id FROM files WHERE old_id = ?", (str(old),)).fetchone()
        return int(found[0][1:]) if found and found[0].startswith(":") else None

    def _rows(self, ino: int) -> Iterator[tuple[str, int, int, str]]:
        query = "SELECT ino, old_ctime, ctime, mtime FROM files WHERE old_ino = ?"
        return self._table.execute(query, (str(ino),))

    def restamp(self, meta: Meta) -> None:
        """Rewrites the owner, inode number and times in `meta` to those of the copy."""
        rows = list(self._rows(meta.ino))
        meta.uid, meta.gid = self.user(meta.uid), self.group(meta.gid)
        meta.ino = int(rows[0][0]) if rows else meta.ino | _FROM_ELSEWHERE
        for ino, old_ctime, ctime, mtime in rows:
            if old_ctime == meta.ctime and not S_ISDIR(meta.mode):
                meta.ino, meta.ctime, meta.mtime = int(ino), ctime, int(mtime)
                break
