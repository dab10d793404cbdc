"""A DuckDB database, with its write-ahead log."""

from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_MAGIC, _MAGIC_OFFSET = b"DUCK", 8  # It follows the header's checksum.
_HEADER_SIZE = 4096  # Headers and blocks are all multiples of this.
# The longer two are written while a checkpoint runs, and while one is recovered from.
_LOGS = (b".wal", b".wal.checkpoint", b".wal.recovery")


class DuckDB(Kind):
    name = "duckdb"
    title = "DuckDB database"

    def may_belong(self, name: bytes, size: int) -> bool:
        return (size > 0 and size % _HEADER_SIZE == 0) or name.endswith(_LOGS)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        main = self.lock_file(name) or name
        return main if directory.begins(main, _MAGIC, _MAGIC_OFFSET) else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, *(main + suffix for suffix in _LOGS)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name.startswith(main) and name[len(main) :] in (b"", *_LOGS)

    def lock_file(self, name: bytes) -> bytes | None:
        return name.rpartition(b".wal")[0] if name.endswith(_LOGS) else None

    def is_log(self, path: bytes) -> bool:
        return path.endswith(_LOGS)
