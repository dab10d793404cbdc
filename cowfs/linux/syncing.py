"""Syncs many files to disk, without waiting for much unrelated data that other programs have written."""

import errno
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

_FEW = 64
_BYTES_PER_FSYNC = 64 << 10  # A disk writes at least this much in the time that one small fsync takes.
_THREADS = 16


def is_syncfs_cheaper(files: int) -> bool:
    """Whether writing out all the machine's dirty pages would take no longer than an fsync of each file."""
    if files <= _FEW:
        return False
    unwritten = re.findall(
        r"^(?:Dirty|Writeback): +(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE
    )
    return sum(map(int, unwritten)) * 1024 < files * _BYTES_PER_FSYNC


def fsync_each(descriptors: Iterator[int]) -> None:
    """Syncs and closes each descriptor. Concurrent fsyncs share one journal commit and one disk flush."""
    with ThreadPoolExecutor(_THREADS) as pool:
        while True:
            batch: list[int] = []
            try:
                batch.extend(islice(descriptors, 2 * _THREADS))
                if not batch:
                    return
                errors = list(pool.map(_fsync, batch) if len(batch) > 2 else map(_fsync, batch))
            finally:
                for fd in batch:
                    os.close(fd)
            for error in filter(None, errors):
                raise error


def _fsync(fd: int) -> OSError | None:
    try:
        os.fsync(fd)
    except OSError as error:
        return None if error.errno == errno.EINVAL else error  # Some filesystems cannot sync a directory.
    return None
