"""The version control systems whose state directories cowfs recognises."""

from collections.abc import Callable

from cowfs.units import dirstate
from cowfs.units.kind import Directory, Kind


class GitRepository(Kind):
    """A git directory, whatever it is called. A restore divides it further, ref by ref."""

    name = "git"
    title = "git repository"

    def is_top(self, directory: Directory) -> bool:
        # Git itself looks for these three. With reftable, HEAD and refs/ still exist as stubs.
        return directory.has(b"HEAD") and directory.has(b"objects") and directory.has(b"refs")


class Jujutsu(Kind):
    """The state directory of a Jujutsu workspace."""

    name = "jj"
    title = "jj repository"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"working_copy") and directory.has(b"repo")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return size == 0 and path.endswith((b".lock", b"/lock"))


class Mercurial(Kind):
    """The state directory of a Mercurial repository."""

    name = "mercurial"
    title = "Mercurial repository"
    stat_cache = b"dirstate"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"requires") and any(
            directory.has(name) for name in (b"00changelog.i", b"store", b"sharedpath")
        )

    def is_scratch(self, path: bytes, size: int) -> bool:
        # `dirstate.ID` holds the entries of a version 2 dirstate, and is compared as part of `dirstate`.
        return (path + b"/").startswith((b"cache/", b"wcache/", b"blackbox.log", b"dirstate.", b"fsmonitor."))

    def meaning_of_stat_cache(self, read: Callable[[bytes], bytes | None]) -> object | None:
        return dirstate.tracked(read)


GIT = GitRepository()
REPOSITORIES = (GIT, Jujutsu(), Mercurial())
