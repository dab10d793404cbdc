"""The interface that each kind of database or repository implements."""

from collections.abc import Callable, Iterable
from typing import Protocol


class Directory(Protocol):
    """The part of a directory's interface that is needed to look for marker files."""

    def has(self, name: bytes) -> bool: ...

    def begins(self, name: bytes, prefix: bytes, offset: int = 0) -> bool:
        """Whether `name` is a regular file that has the bytes `prefix` at `offset`."""

    def names(self) -> Iterable[bytes]: ...


class Kind:
    """One kind of unit, such as an SQLite database.

    A unit is either a directory with everything beneath it, or several files in one directory. The first sort
    overrides `is_top`. The second overrides `may_belong`, `main_file`, `members` and `includes`.
    """

    name = ""  # the identifier used in JSON
    title = ""  # the name used in messages
    # A running server may have none of its files open. It is then found by its working directory.
    servers: tuple[str, ...] = ()  # the names of the server's programs, as `ps` shows them
    pid_file = b""  # the file in which a running server keeps its pid, as its own pid namespace sees it
    # A file that read-only commands rewrite to cache sizes and times. See `meaning_of_stat_cache`.
    stat_cache = b""
    # True if a program that still has the old files open cannot damage new files with the same names.
    survives_replacement = False
    # A regular expression for the names that `may_belong` accepts at any size and that have a `lock_file`.
    names_with_a_lock_file = b""

    def is_top(self, directory: Directory) -> bool:
        """Whether the whole directory is a unit."""
        return False

    def may_belong(self, name: bytes, size: int) -> bool:
        """A cheap first test, so that `main_file` need not read from most files."""
        return False

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        """The main file of the unit that `name` belongs to, or None if it belongs to none."""
        return None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        """The names of the files that belong with `main`. Some of them may not exist."""
        return ()

    def includes(self, main: bytes, name: bytes) -> bool:
        """Whether `name` would be among the members of `main`."""
        return False

    def lock_file(self, name: bytes) -> bytes | None:
        """If `name` belongs to a unit, the other file on which that unit's users take record locks."""
        return None

    def is_scratch(self, path: bytes, size: int) -> bool:
        """Whether the file holds none of the unit's data, so that a change to it is no conflict."""
        return False

    def server_stands_above(self, main: bytes) -> bool:
        """Whether the server's working directory is the parent of the one that holds the unit."""
        return False

    def meaning_of_stat_cache(self, read: Callable[[bytes], bytes | None]) -> object | None:
        """The contents of `stat_cache` without sizes and times, or None if it is damaged.

        `read` returns the contents of a file in the unit's directory.
        """
        return None

    def is_log(self, path: bytes) -> bool:
        """Whether the file is a log that can be deleted when the unit returns to an earlier state."""
        return False
