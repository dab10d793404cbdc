"""Folds the pre-images whose inode a restore has moved back into the workspace.

Until then they are read as any block that nobody saved is: from later changes, or from the file itself.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager

from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.store.chunker import Blocks, Which
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change
from cowfs.store.store import Store

Reading = Callable[[], AbstractContextManager[Reader]]


def chunk_some_returned(reading: Reading, store: Store, lock: threading.Lock, which: Which) -> bool:
    """Returns whether it got anywhere."""
    folder = store.chunker
    with lock:
        seqs = folder.next_returned(which) if folder.returned else []
    if not seqs:
        return False
    unreadable: list[int] = []
    quiet_since = store.stamps.last_change
    with reading() as reader:

        def read(change: Change, first: int, most: int) -> Blocks:
            assert change.before is not None
            try:
                content = reader.versions.content(Version(change.before, change))
                numbers = reader.versions.data_blocks(content)
                start = bisect_left(numbers, first)
                return [
                    (each, reader.versions.block(content, each)) for each in numbers[start : start + most]
                ]
            except Unavailable:
                unreadable.append(change.seq)
                raise

        got_anywhere = folder.chunk_batch(seqs, read, lock)
    with lock:
        # A write through the mount makes a file unreadable only until its step is published again.
        if store.stamps.last_change != quiet_since:
            return got_anywhere and not unreadable
        for seq in unreadable:
            folder.give_up(seq)
    return got_anywhere


def chunk_everything(reading: Reading, store: Store, lock: threading.Lock, which: Which) -> None:
    """Afterwards the records of those files name their chunks. Raises OSError."""
    store.chunker.chunk_all(lock, which)
    while chunk_some_returned(reading, store, lock, which):
        pass
