"""Builds a new LMDB data file beside the current one, for a compaction or a repair."""

import os
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Self

import lmdb

from cowfs.store.environment import Environment

COPIED_AT_ONCE = 128
_SCRATCH = "compacted"


class DataFileCopy:
    """A context manager that fills a scratch file with entries, and deletes what is left of it on exit."""

    def __init__(self, store_directory: str, entries: Iterator[tuple[bytes, bytes]]) -> None:
        """`entries` must be sorted by key."""
        self._store_directory = store_directory
        self._scratch = f"{store_directory}/{_SCRATCH}"
        self._entries = entries
        self._env: Environment | None = None

    @staticmethod
    def discard(store_directory: str) -> None:
        shutil.rmtree(f"{store_directory}/{_SCRATCH}", ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            os.mkdir(self._scratch, 0o700)
            self._env = Environment(self._scratch, lock=False, sync=False)
            while batch := list(islice(self._entries, COPIED_AT_ONCE)):
                self._env.write(partial(_append, batch))
            self._env.sync()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._env:
            self._env.close()
        self.discard(self._store_directory)

    def update(self, writes: Iterable[tuple[bytes, bytes | None]]) -> None:
        assert self._env is not None
        waiting = iter(writes)
        while batch := list(islice(waiting, COPIED_AT_ONCE)):
            self._env.write(partial(_apply, batch))

    def finish(self) -> str:
        """Returns the path of the file, which is now durable and closed."""
        assert self._env is not None
        self._env.sync()
        self._env.close()
        self._env = None
        return f"{self._scratch}/data.mdb"


def _append(entries: list[tuple[bytes, bytes]], transaction: lmdb.Transaction) -> None:
    transaction.cursor().putmulti(entries, append=True)


def _apply(writes: list[tuple[bytes, bytes | None]], transaction: lmdb.Transaction) -> None:
    for key, value in writes:
        if value is None:
            transaction.delete(key)
        else:
            transaction.put(key, value)
