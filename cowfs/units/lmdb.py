"""An LMDB environment: `data.mdb` and `lock.mdb`, or with MDB_NOSUBDIR `NAME` and `NAME-lock`."""

from collections.abc import Iterable

from cowfs.units.kind import Directory, Kind

_DATA, _LOCK, _LOCK_SUFFIX = b"data.mdb", b"lock.mdb", b"-lock"
_SMALLEST_PAGE = 4096


class LMDB(Kind):
    name = "lmdb"
    title = "LMDB database"

    def may_belong(self, name: bytes, size: int) -> bool:
        return name.endswith((b".mdb", _LOCK_SUFFIX)) or (size > 0 and size % _SMALLEST_PAGE == 0)

    def main_file(self, directory: Directory, name: bytes) -> bytes | None:
        if name in (_DATA, _LOCK):
            return _DATA if directory.has(_DATA) else None
        main = name.removesuffix(_LOCK_SUFFIX)
        is_environment = directory.has(main) and directory.begins(main + _LOCK_SUFFIX, b"\xde\xc0\xef\xbe")
        return main if is_environment else None

    def members(self, directory: Directory, main: bytes) -> Iterable[bytes]:
        return [main, _LOCK if main == _DATA else main + _LOCK_SUFFIX]

    def includes(self, main: bytes, name: bytes) -> bool:
        return name in (main, self.lock_file(main))

    def lock_file(self, name: bytes) -> bytes | None:
        return _LOCK if name == _DATA else name + _LOCK_SUFFIX

    def is_scratch(self, path: bytes, size: int) -> bool:
        return path == _LOCK or path.endswith(_LOCK_SUFFIX)
