"""A PostgreSQL data directory."""

from cowfs.units.kind import Directory, Kind


class PostgreSQL(Kind):
    name = "postgresql"
    title = "PostgreSQL data directory"
    servers = ("postgres", "postmaster")
    pid_file = b"postmaster.pid"

    def is_top(self, directory: Directory) -> bool:
        # Each database's own subdirectory has a PG_VERSION too.
        return directory.has(b"PG_VERSION") and directory.has(b"global")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"log/", b"pg_stat_tmp/"))
