"""The state directory of a Mercurial repository."""

from collections.abc import Callable

from cowfs.units import dirstate
from cowfs.units.kind import Directory, Kind


class Mercurial(Kind):
    name = "mercurial"
    title = "Mercurial repository"
    stat_cache = b"dirstate"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"requires") and any(
            directory.has(name) for name in (b"00changelog.i", b"store", b"sharedpath")
        )

    def is_scratch(self, path: bytes, size: int) -> bool:
        # `dirstate.ID` holds the entries of a version 2 dirstate, and is judged as a part of `dirstate`.
        return (path + b"/").startswith((b"cache/", b"wcache/", b"blackbox.log", b"dirstate.", b"fsmonitor."))

    def meaning_of_stat_cache(self, read: Callable[[bytes], bytes | None]) -> object | None:
        return dirstate.tracked(read)
