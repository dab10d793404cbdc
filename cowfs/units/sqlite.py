"""An SQLite database, with its write-ahead log, shared memory and rollback journal."""

from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_MAGIC = b"SQLite format 3\0"
_SMALLEST_PAGE = 512
_LOGS = (b"-wal", b"-journal")
_SUFFIXES = (*_LOGS, b"-shm")
_LOG_MAGIC = {b"-wal": b"\x37\x7f\x06", b"-journal": b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"}


class SQLite(Kind):
    name = "sqlite"
    title = "SQLite database"
    # It notices that its file was replaced, and then neither checkpoints nor removes the log on closing.
    survives_replacement = True

    def may_belong(self, name: bytes, size: int) -> bool:
        return (size > 0 and size % _SMALLEST_PAGE == 0) or name.endswith(_SUFFIXES)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        candidates = [name.rpartition(b"-")[0], name] if name.endswith(_SUFFIXES) else [name]
        return next((main for main in candidates if main and _is_database(directory, main)), None)

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, *(main + suffix for suffix in _SUFFIXES)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name.startswith(main) and name[len(main) :] in (b"", *_SUFFIXES)

    def lock_file(self, name: bytes) -> bytes | None:
        # A connection in WAL mode keeps its shared lock on the main file for as long as it is open.
        return name.rpartition(b"-")[0] if name.endswith(_SUFFIXES) else None

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.endswith(b"-shm") or (size == 0 and path.endswith(_LOGS))

    def is_log(self, path: bytes) -> bool:
        return path.endswith(_SUFFIXES)


def _is_database(directory: Directory, main: bytes) -> bool:
    # An encrypted database has no header, nor has a new one before its first commit. Their logs do.
    return directory.begins(main, _MAGIC) or any(
        directory.begins(main + suffix, magic) for suffix, magic in _LOG_MAGIC.items()
    )
