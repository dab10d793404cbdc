"""A git directory at one moment. Paths are relative to it."""

from typing import Protocol


class Unknown(Exception):
    """The file's contents at that moment cannot be had."""


class Files(Protocol):
    def size(self, path: bytes) -> int | None:
        """None where there is no regular file."""

    def read(self, path: bytes, offset: int = 0, length: int | None = None) -> bytes | None:
        """None where there is no regular file. Raises Unknown."""

    def listing(self, path: bytes) -> list[bytes]:
        """Empty where there is no directory."""
