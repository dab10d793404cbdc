"""Decides whether git has a copy of a file's earlier contents."""

import hashlib
import os
from collections.abc import Sequence
from stat import S_IFDIR

from cowfs.git import index
from cowfs.git.objects import Objects
from cowfs.history.git.ignore import Ignores, Repository
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader
from cowfs.store.chunks import Unavailable

# One query hashes no more than this. A file that would exceed it counts as one that git does not have.
_MOST_BYTES_HASHED = 64 << 20


class GitCopies:
    """Answers for the old sides of `deltas`, which must be all the net changes of some work."""

    def __init__(self, reader: Reader, workspace: str, ignores: Ignores, deltas: Sequence[Delta]) -> None:
        self._versions = reader.versions
        self._workspace = os.fsencode(workspace)
        self._ignores = ignores
        self._old_indexes = {
            self._absolute(delta.old.path): delta.old.version
            for delta in deltas
            if delta.old and delta.old.place[1] == b"index"
        }
        objects = [
            delta
            for delta in deltas
            if delta.kind
            and b".git/" in delta.path
            and b"/objects/" in delta.path
            and all(side.version.kind != S_IFDIR for side in (delta.old, delta.new) if side)
        ]
        self._added_objects = any(delta.new for delta in objects)
        self._destroyed_objects = any(delta.old and delta.kind != "metadata" for delta in objects)
        self._opened: dict[Repository, tuple[dict[bytes, index.Cached], Objects, str]] = {}
        self._bytes_left = _MOST_BYTES_HASHED

    def has(self, side: Side) -> bool:
        repository = self._ignores.repository_of(side.path)
        if repository is None:
            return False
        if repository not in self._opened:
            self._opened[repository] = self._open(repository)
        staged, objects, algorithm = self._opened[repository]
        entry, meta = staged.get(self._absolute(side.path)[len(repository.top) + 1 :]), side.version.meta
        # This is git's own test for an unchanged file. It also holds where a filter, such as LFS or the
        # conversion of line ends, makes the object differ from the file.
        if entry and (entry.size, entry.mtime) == (meta.size % 2**32, meta.mtime):
            return not self._destroyed_objects or bool(objects.files_holding(entry.id))
        # An untracked file can have reached git only through the work itself, as with `git stash -u`.
        if not (entry or self._added_objects) or meta.size > self._bytes_left:
            return False
        self._bytes_left -= meta.size
        try:
            blob = b"blob %d\0%b" % (meta.size, self._versions.read(side.version))
        except Unavailable:
            return False
        return bool(
            objects.files_holding(hashlib.new(algorithm, blob, usedforsecurity=False).hexdigest().encode())
        )

    def _open(self, repository: Repository) -> tuple[dict[bytes, index.Cached], Objects, str]:
        """Returns the index as the work found it, the objects as they are now, and their hash function."""
        old = self._old_indexes.get(os.path.normpath(repository.directory + b"/index"))
        try:
            data = self._versions.read(old) if old else repository.read(b"index")
        except Unavailable:
            data = repository.read(b"index")
        staged, algorithm = index.cached_entries(data or b"", repository.read)
        return staged, Objects(repository.shared_files()), algorithm

    def _absolute(self, path: bytes) -> bytes:
        return os.path.normpath(self._workspace + b"/" + path)
