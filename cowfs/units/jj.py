"""The state directory of a Jujutsu workspace."""

from cowfs.units.kind import Directory, Kind


class Jujutsu(Kind):
    name = "jj"
    title = "jj repository"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"working_copy") and directory.has(b"repo")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return size == 0 and path.endswith((b".lock", b"/lock"))
