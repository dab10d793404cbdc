"""Recognises the files of a fork that hold a secret file's contents under an ordinary name.

A fork has no history to say where its bytes came from, so the contents decide.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from stat import S_IFREG

from cowfs.history.fork_changes import ForkChange
from cowfs.history.reader import Reader
from cowfs.history.secret_files import SecretFiles
from cowfs.history.versions import Version
from cowfs.store.chunks import Unavailable
from cowfs.text.rebuildable import rebuildable_tree

_BYTES_READ = 1 << 20
_SHORTEST_LINE = 5


class ForkSecrets:
    """Caches what it reads, so it is valid for one query only."""

    def __init__(
        self, reader: Reader, changes: Sequence[ForkChange], is_secret: Callable[[bytes], bool]
    ) -> None:
        self._reader, self._changes, self._is_secret = reader, changes, is_secret
        self._of_the_workspace = SecretFiles(reader, is_secret)

    def covers(self, change: ForkChange) -> bool:
        """Whether the file that the fork wrote was renamed, copied or edited from a secret file."""
        version = change.version
        assert version is not None
        if self._was_secret(change, asks_the_history=True):
            return True
        if any(self._reader.versions.same_contents(version, secret) for secret in self._written):
            return True
        if not self._lines_of_the_replaced:
            return False
        contents, before = self._read(version), self._read(change.base and change.base.version)
        for lines in self._lines_of_the_replaced:
            # Lines that the file had already are public, like those of a template.
            gained = sum(len(line) for line in lines if line in contents and line not in before)
            if gained and 2 * gained >= min(sum(map(len, lines)), len(contents)):
                return True
        return False

    @cached_property
    def _written(self) -> list[Version]:
        """The secret files that only the fork has."""
        files = ((each.location.path, each.version) for each in self._changes if each.location)
        return [new for path, new in files if new and new.file and new.meta.size and self._is_secret(path)]

    @cached_property
    def _lines_of_the_replaced(self) -> list[set[bytes]]:
        """The lines of each secret file of the base that the fork has removed, renamed or changed."""
        # Asking the history about every change is slow, so it is asked only about lost names.
        secrets = (
            each.base.version
            for each in self._changes
            if each.base and self._was_secret(each, asks_the_history=each.origin is not each.location)
        )
        stripped = (map(bytes.strip, self._read(secret).splitlines()) for secret in secrets)
        return [{line for line in lines if len(line) >= _SHORTEST_LINE} for lines in stripped]

    def _was_secret(self, change: ForkChange, asks_the_history: bool) -> bool:
        if not (change.origin and change.base and change.base.version.kind == S_IFREG):
            return False
        if not asks_the_history or rebuildable_tree(change.origin.path, lambda *_: False):
            return self._is_secret(change.origin.path)
        return self._of_the_workspace.covers(change.origin.path, change.base.version)

    def _read(self, version: Version | None) -> bytes:
        with suppress(Unavailable):
            if version and version.kind == S_IFREG:
                return self._reader.versions.read(version, 0, _BYTES_READ)
        return b""
