"""A LevelDB or RocksDB database. Other files may share its directory."""

import re
from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_MEMBER = re.compile(
    rb"CURRENT|IDENTITY|LOCK|LOG(\.old(\.\d+)?)?|(MANIFEST|OPTIONS)-\d+|\d{6,}\.(log|ldb|sst|blob|dbtmp)"
)


class LevelDB(Kind):
    name = "leveldb"
    title = "LevelDB or RocksDB database"

    def may_belong(self, name: bytes, size: int) -> bool:
        return bool(_MEMBER.fullmatch(name))

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        return b"CURRENT" if _MEMBER.fullmatch(name) and directory.begins(b"CURRENT", b"MANIFEST-") else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [name for name in directory.names() if _MEMBER.fullmatch(name)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return bool(_MEMBER.fullmatch(name))

    def lock_file(self, name: bytes) -> bytes | None:
        return b"LOCK"

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path.startswith((b"LOCK", b"LOG"))  # `LOG` is for people; the data's log is `000003.log`.
