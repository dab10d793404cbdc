"""The state directory of a Mercurial repository."""

from cowfs.units.kind import Directory, Kind


class Mercurial(Kind):
    name = "mercurial"
    title = "Mercurial repository"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"requires") and any(
            directory.has(name) for name in (b"00changelog.i", b"store", b"sharedpath")
        )

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"cache/", b"wcache/", b"blackbox.log"))
