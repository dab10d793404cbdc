"""The databases that cowfs recognises, so that a restore takes each back whole or not at all.

To add one, subclass `Kind` here and list it at the end of this file. A database that owns a directory
overrides `is_top`, as `MongoDB` does. One whose files lie among others overrides `may_belong`, `main_file`,
`members` and `includes`, as `DuckDB` does.
"""

import re
from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_SQLITE_MAGIC = b"SQLite format 3\0"
_SQLITE_SMALLEST_PAGE = 512
_SQLITE_LOGS = (b"-wal", b"-journal")
_SQLITE_SUFFIXES = (*_SQLITE_LOGS, b"-shm")
_SQLITE_LOG_MAGIC = {b"-wal": b"\x37\x7f\x06", b"-journal": b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7"}


def _ending_in(suffixes: Iterable[bytes]) -> bytes:
    return b".*(?:%b)" % b"|".join(map(re.escape, suffixes))


class SQLite(Kind):
    """An SQLite database, with its write-ahead log, shared memory and rollback journal."""

    name = "sqlite"
    title = "SQLite database"
    # SQLite notices that its file was replaced, and then neither checkpoints nor removes the log when it
    # closes.
    survives_replacement = True
    names_with_a_lock_file = _ending_in(_SQLITE_SUFFIXES)

    def may_belong(self, name: bytes, size: int) -> bool:
        return (size > 0 and size % _SQLITE_SMALLEST_PAGE == 0) or name.endswith(_SQLITE_SUFFIXES)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        candidates = [name.rpartition(b"-")[0], name] if name.endswith(_SQLITE_SUFFIXES) else [name]
        return next((main for main in candidates if main and _is_sqlite_database(directory, main)), None)

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, *(main + suffix for suffix in _SQLITE_SUFFIXES)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name.startswith(main) and name[len(main) :] in (b"", *_SQLITE_SUFFIXES)

    def lock_file(self, name: bytes) -> bytes | None:
        # A connection in WAL mode keeps its shared lock on the main file for as long as it is open.
        return name.rpartition(b"-")[0] if name.endswith(_SQLITE_SUFFIXES) else None

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.endswith(b"-shm") or (size == 0 and path.endswith(_SQLITE_LOGS))

    def is_log(self, path: bytes) -> bool:
        return path.endswith(_SQLITE_SUFFIXES)


def _is_sqlite_database(directory: Directory, main: bytes) -> bool:
    # An encrypted database has no header, nor has a new one before its first commit. Their logs do.
    return directory.begins(main, _SQLITE_MAGIC) or any(
        directory.begins(main + suffix, magic) for suffix, magic in _SQLITE_LOG_MAGIC.items()
    )


_LEVELDB_MEMBER = re.compile(
    rb"CURRENT|IDENTITY|LOCK|LOG(\.old(\.\d+)?)?|(MANIFEST|OPTIONS)-\d+|\d{6,}\.(log|ldb|sst|blob|dbtmp)"
)


class LevelDB(Kind):
    """A LevelDB or RocksDB database. Other files may share its directory."""

    name = "leveldb"
    title = "LevelDB or RocksDB database"
    names_with_a_lock_file = _LEVELDB_MEMBER.pattern

    def may_belong(self, name: bytes, size: int) -> bool:
        return bool(_LEVELDB_MEMBER.fullmatch(name))

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        return (
            b"CURRENT"
            if _LEVELDB_MEMBER.fullmatch(name) and directory.begins(b"CURRENT", b"MANIFEST-")
            else None
        )

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [name for name in directory.names() if _LEVELDB_MEMBER.fullmatch(name)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return bool(_LEVELDB_MEMBER.fullmatch(name))

    def lock_file(self, name: bytes) -> bytes | None:
        return b"LOCK"

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"LOCK", b"LOG"))  # `LOG` is for people; the data's log is `000003.log`.


_LMDB_DATA, _LMDB_LOCK, _LMDB_LOCK_SUFFIX = b"data.mdb", b"lock.mdb", b"-lock"
_LMDB_SMALLEST_PAGE = 4096


class LMDB(Kind):
    """An LMDB environment: `data.mdb` and `lock.mdb`, or with MDB_NOSUBDIR `NAME` and `NAME-lock`."""

    name = "lmdb"
    title = "LMDB database"
    names_with_a_lock_file = _ending_in((b".mdb", _LMDB_LOCK_SUFFIX))

    def may_belong(self, name: bytes, size: int) -> bool:
        return name.endswith((b".mdb", _LMDB_LOCK_SUFFIX)) or (size > 0 and size % _LMDB_SMALLEST_PAGE == 0)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        if name in (_LMDB_DATA, _LMDB_LOCK):
            return _LMDB_DATA if directory.has(_LMDB_DATA) else None
        main = name.removesuffix(_LMDB_LOCK_SUFFIX)
        is_environment = directory.has(main) and directory.begins(
            main + _LMDB_LOCK_SUFFIX, b"\xde\xc0\xef\xbe"
        )
        return main if is_environment else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, _LMDB_LOCK if main == _LMDB_DATA else main + _LMDB_LOCK_SUFFIX]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name in (main, self.lock_file(main))

    def lock_file(self, name: bytes) -> bytes | None:
        return _LMDB_LOCK if name == _LMDB_DATA else name + _LMDB_LOCK_SUFFIX

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path == _LMDB_LOCK or path.endswith(_LMDB_LOCK_SUFFIX)


_DUCKDB_MAGIC, _DUCKDB_MAGIC_OFFSET = b"DUCK", 8  # The magic number follows the header's checksum.
_DUCKDB_HEADER_SIZE = 4096  # Headers and blocks are all multiples of this.
# The last two exist during a checkpoint, and during recovery from an interrupted one.
_DUCKDB_LOGS = (b".wal", b".wal.checkpoint", b".wal.recovery")


class DuckDB(Kind):
    """A DuckDB database, with its write-ahead log."""

    name = "duckdb"
    title = "DuckDB database"
    names_with_a_lock_file = _ending_in(_DUCKDB_LOGS)

    def may_belong(self, name: bytes, size: int) -> bool:
        return (size > 0 and size % _DUCKDB_HEADER_SIZE == 0) or name.endswith(_DUCKDB_LOGS)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        main = self.lock_file(name) or name
        return main if directory.begins(main, _DUCKDB_MAGIC, _DUCKDB_MAGIC_OFFSET) else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, *(main + suffix for suffix in _DUCKDB_LOGS)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name.startswith(main) and name[len(main) :] in (b"", *_DUCKDB_LOGS)

    def lock_file(self, name: bytes) -> bytes | None:
        return name.rpartition(b".wal")[0] if name.endswith(_DUCKDB_LOGS) else None

    def is_log(self, path: bytes) -> bool:
        return path.endswith(_DUCKDB_LOGS)


_REDIS_SUFFIXES = (b".rdb", b".aof", b".manifest")
_REDIS_PART = re.compile(rb"(.+)\.\d+\.(?:base\.rdb|base\.aof|incr\.aof)", re.DOTALL)
# Before Redis 7 the append-only file is one file, which starts with a snapshot or with a command.
_REDIS_BEGINNINGS = (b"REDIS", b"VALKEY", b"*2\r\n$6\r\nSELECT\r\n")


def _redis_manifest_of(name: bytes) -> bytes | None:
    part = _REDIS_PART.fullmatch(name)
    return part[1] + b".manifest" if part else name if name.endswith(b".manifest") else None


class Redis(Kind):
    """The files of Redis or Valkey: a snapshot, or append-only files with their manifest.

    The server locks nothing and keeps no snapshot open. It works from memory, and writes that over the files
    when it next saves. Its working directory is the only sign that it uses them.
    """

    name = "redis"
    title = "Redis database"
    servers = ("redis-server", "valkey-server", "keydb-server")

    def may_belong(self, name: bytes, size: int) -> bool:
        return name.endswith(_REDIS_SUFFIXES)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        if manifest := _redis_manifest_of(name):
            first_words = b"file " + manifest.removesuffix(b"manifest")
            return manifest if directory.begins(manifest, first_words) else None
        return name if any(directory.begins(name, each) for each in _REDIS_BEGINNINGS) else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        names = directory.names() if _redis_manifest_of(main) else [main]
        return [name for name in names if self.includes(main, name)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return main in (name, _redis_manifest_of(name))

    def server_stands_above(self, main: bytes) -> bool:
        return main.endswith(b".manifest")  # The manifest lies in `appendonlydir`.


class PostgreSQL(Kind):
    """A PostgreSQL data directory."""

    name = "postgresql"
    title = "PostgreSQL data directory"
    servers = ("postgres", "postmaster")
    pid_file = b"postmaster.pid"

    def is_top(self, directory: Directory) -> bool:
        # Each database's own subdirectory has a PG_VERSION too.
        return directory.has(b"PG_VERSION") and directory.has(b"global")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"log/", b"pg_stat_tmp/"))


class MySQL(Kind):
    """A data directory of MySQL or MariaDB."""

    name = "mysql"
    title = "MySQL or MariaDB data directory"
    servers = ("mysqld", "mariadbd")

    def is_top(self, directory: Directory) -> bool:
        # `ibdata1` is InnoDB's system tablespace. A MariaDB without InnoDB has Aria's control file.
        return directory.has(b"mysql") and (directory.has(b"ibdata1") or directory.has(b"aria_log_control"))

    def is_scratch(self, path: bytes, size: int) -> bool:
        is_for_people = b"/" not in path and path.endswith((b".err", b".pid", b".sock.lock"))
        return is_for_people or path in (b"ib_buffer_pool", b"ibtmp1")


class MongoDB(Kind):
    """A data directory of MongoDB, or of another program that uses its storage engine, WiredTiger."""

    name = "mongodb"
    title = "MongoDB data directory"

    def is_top(self, directory: Directory) -> bool:
        return directory.has(b"WiredTiger.wt") and directory.has(b"WiredTiger")

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"diagnostic.data", b"mongod.log"))


# A file of any name may have a `lock_file` if its size is a multiple of this.
SIZE_WITH_A_LOCK_FILE = _LMDB_SMALLEST_PAGE

SQLITE = SQLite()
# The first kind that recognises a file or a directory gets it.
FILE_DATABASES = (SQLITE, LevelDB(), LMDB(), DuckDB(), Redis())
DIRECTORY_DATABASES = (PostgreSQL(), MySQL(), MongoDB())
