"""A data directory of MongoDB, or of another program that uses its storage engine, WiredTiger."""

from cowfs.units.kind import Directory, Kind


class MongoDB(Kind):
    name = "mongodb"
    title = "MongoDB data directory"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"WiredTiger.wt") and directory.has(b"WiredTiger")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"diagnostic.data", b"mongod.log"))
