"""The files of Redis or Valkey: a snapshot, or append-only files with their manifest.

The server locks nothing and keeps no snapshot open. It works from memory, and writes that over the files
when it next saves. Its working directory is the only sign that it uses them.
"""

import re
from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_SUFFIXES = (b".rdb", b".aof", b".manifest")
_PART = re.compile(rb"(.+)\.\d+\.(?:base\.rdb|base\.aof|incr\.aof)", re.DOTALL)
# Before Redis 7 the append-only file is one file, which starts with a snapshot or with a command.
_BEGINNINGS = (b"REDIS", b"VALKEY", b"*2\r\n$6\r\nSELECT\r\n")


def _manifest_of(name: bytes) -> bytes | None:
    part = _PART.fullmatch(name)
    return part[1] + b".manifest" if part else name if name.endswith(b".manifest") else None


class Redis(Kind):
    name = "redis"
    title = "Redis database"
    servers = ("redis-server", "valkey-server", "keydb-server")

    def may_belong(self, name: bytes, size: int) -> bool:
        return name.endswith(_SUFFIXES)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        if manifest := _manifest_of(name):
            first_words = b"file " + manifest.removesuffix(b"manifest")
            return manifest if directory.begins(manifest, first_words) else None
        return name if any(directory.begins(name, each) for each in _BEGINNINGS) else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        names = directory.names() if _manifest_of(main) else [main]
        return [name for name in names if self.includes(main, name)]

    def includes(self, main: bytes, name: bytes) -> bool:
        return main in (name, _manifest_of(name))

    def server_stands_above(self, main: bytes) -> bool:
        return main.endswith(b".manifest")  # It lies in `appendonlydir`.
