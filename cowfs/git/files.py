"""The interface through which this package reads a git directory, whether present or past."""

from typing import Protocol


class ContentsUnavailable(Exception):
    """The file existed at that moment, but its contents are not available."""


class GitFiles(Protocol):
    """The files of a git directory at one moment. Paths are relative to that directory."""

    def size(self, path: bytes) -> int | None:
        """The size in bytes, or None if the path is not a regular file."""

    def read(self, path: bytes, offset: int = 0, length: int | None = None) -> bytes | None:
        """The contents, or None if the path is not a regular file. Raises `ContentsUnavailable`."""

    def listing(self, path: bytes) -> list[bytes]:
        """The names in a directory. The list is empty if the path is not a directory."""
