"""Wraps an LMDB environment: grows its mapping with the file, and turns its errors into OSError or a report
of damage.
"""

import errno
import os
import threading
from collections.abc import Callable
from typing import Any

import lmdb

from cowfs.errors import CowfsError
from cowfs.store.records import damaged

# How far the mapping reaches past the end of the file. A huge fixed mapping would fail under `ulimit -v`, or
# on a kernel with 39-bit addresses.
_HEADROOM = 64 << 20
_PROBE_BYTES = 4 << 20


class Environment:
    """An open LMDB file. Callers run one write at a time, and hold `readers` while they use `snapshot`."""

    def __init__(self, directory: str, readers: "threading.RLock | None" = None, **options: Any) -> None:
        self._directory = directory
        self._data = f"{directory}/data.mdb"
        self._readers = readers or threading.RLock()
        self._options = options
        self._reader: lmdb.Transaction | None = None
        self._open(_HEADROOM)
        self.page_size: int = self._env.stat()["psize"]

    def _open(self, map_size: int) -> None:
        """LMDB raises `map_size` by itself if the pages in use need more."""
        try:
            self._env = lmdb.open(
                self._directory, map_size=map_size, mode=0o700, lib_version=0, **self._options
            )
        except lmdb.Error as error:
            raise self._cause(error, f"{self._data} cannot be opened ({error})") from None

    def snapshot(self) -> lmdb.Transaction:
        """The shared read transaction.

        It is reused until the next commit, because beginning one costs more than a read.
        """
        if self._reader is None:
            self._reader = self._env.begin()
        return self._reader

    def drop_snapshot(self) -> None:
        with self._readers:
            if self._reader is not None:
                self._reader.abort()
                self._reader = None

    def live_bytes(self) -> int:
        pages = self._env.stat()
        return int(self.page_size * (pages["branch_pages"] + pages["leaf_pages"] + pages["overflow_pages"]))

    def _end(self) -> int:
        return int((self._env.info()["last_pgno"] + 1) * self.page_size)

    def remap(self, headroom: int = _HEADROOM) -> None:
        """Maps the file again with `headroom` to spare.

        That also drops its pages from this process's resident set.
        """
        with self._readers:
            self.drop_snapshot()
            end = self._end()
            try:
                self._env.set_mapsize(end + headroom)
            except lmdb.Error as error:
                # LMDB unmaps the file before it maps it again, so after a failure the environment must be
                # reopened.
                self._env.close()
                self._open(end)
                raise self._cause(error, str(error)) from None

    def write(self, change: Callable[[lmdb.Transaction], object]) -> None:
        """Commits what `change` does. It is called again if the mapping proves too small."""
        headroom = _HEADROOM
        if self._env.info()["map_size"] < self._end() + headroom // 2:
            self.remap(headroom)
        while True:
            try:
                with self._env.begin(write=True) as transaction:
                    change(transaction)
                return
            except lmdb.MapFullError:
                headroom *= 2
                self.remap(headroom)
            except lmdb.Error as error:
                cause = self._cause(error, str(error))
                if isinstance(cause, OSError):
                    # A failed commit leaves its pages at the end of the file. Give that space back to the
                    # full disk.
                    os.truncate(self._data, min(self._end(), os.path.getsize(self._data)))
                raise cause from None
            finally:
                self.drop_snapshot()

    def _cause(self, error: lmdb.Error, as_damage: str) -> OSError | CowfsError:
        """Translates an LMDB error. Positive codes are errnos, and LMDB's own negative codes mean damage."""
        code = getattr(error, "code", 0)
        if code <= 0:
            return damaged(as_damage)
        if code == errno.EIO:
            code = self._why_no_room() or code  # LMDB reports a short write as EIO.
        return OSError(code, os.strerror(code))

    def _why_no_room(self) -> int | None:
        try:
            with open(self._data, "r+b") as file:
                size = os.fstat(file.fileno()).st_size
                try:
                    os.posix_fallocate(file.fileno(), size, _PROBE_BYTES)
                finally:
                    file.truncate(size)
        except OSError as error:
            return error.errno
        return None

    def sync(self) -> None:
        try:
            self._env.sync(True)
        except lmdb.Error as error:
            raise self._cause(error, str(error)) from None

    def close(self) -> None:
        self.drop_snapshot()
        self._env.close()
