"""What a kind of unit must say about itself."""

from collections.abc import Callable, Iterable
from typing import Protocol


class Directory(Protocol):
    """As much of a directory as it takes to find marker files."""

    def has(self, name: bytes) -> bool: ...

    def begins(self, name: bytes, prefix: bytes, offset: int = 0) -> bool:
        """Whether there is a regular file of that name that has those bytes at `offset`."""

    def names(self) -> Iterable[bytes]: ...


class Kind:
    """A unit is either a directory with all beneath it, or some files that stand side by side."""

    name = ""  # in JSON
    title = ""  # in a sentence
    # A server may have no file open. It is then found by its working directory.
    servers: tuple[str, ...] = ()  # the names of its programs, as `ps` shows them
    pid_file = b""  # holds its pid, in its own pid namespace, for as long as it runs
    stat_cache = b""  # a file that reading rewrites, to note sizes and times. See `meaning_of_stat_cache`.
    survives_replacement = False  # a program that has it open does no harm to new files under its names

    def is_top(self, directory: Directory) -> bool:
        """Whether the whole directory is a unit."""
        return False

    def may_belong(self, name: bytes, size: int) -> bool:
        """A cheap test that spares nearly every file the look of `main_file`."""
        return False

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        """The file after which the unit that holds `name` is called."""
        return None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        """The names that belong with `main`. Some may be free."""
        return ()

    def includes(self, main: bytes, name: bytes) -> bool:
        """Whether `name` would be among the members of `main`."""
        return False

    def lock_file(self, name: bytes) -> bytes | None:
        """The other file on which the unit's users hold their record locks, were `name` a part of one."""
        return None

    def is_scratch(self, path: bytes, size: int) -> bool:
        """Whether the file holds no data, so that mere reading may change it."""
        return False

    def server_stands_above(self, main: bytes) -> bool:
        """Whether the server's working directory is the parent of the one that holds the unit."""
        return False

    def meaning_of_stat_cache(self, read: Callable[[bytes], bytes | None]) -> object | None:
        """What `stat_cache` says besides sizes and times, or None if it is damaged. `read` takes a name."""
        return None

    def is_log(self, path: bytes) -> bool:
        """Whether an earlier state of the unit is whole without this file of a later one."""
        return False
