"""Every size or count at which cowfs takes another way to the same result, with a low and a high value.

The model tests run with all of them forced each way. Add any new one here. Limits that only shorten a
listing, or that refuse an input, do not belong.
"""

import contextlib
import importlib
from unittest import mock

HUGE = 2**31 - 1
THRESHOLDS = {
    "capture.gate._RETURNS_COPIED": (0, HUGE),
    "capture.gate._RETURN_COPIED_SIZE": (0, HUGE),
    "capture.preimages._SMALL_FILE_BLOCKS": (0, HUGE),
    "capture.preimages._INLINE_BLOCKS": (1, HUGE),
    "capture.preimages._MOST_BLOCKS_KEPT_APART": (0, HUGE),
    "capture.preimages._ROOM_FOR_PLAIN_COPIES": (0, 2**62),
    "capture.edit_runs._COPIED_FILES": (0, HUGE),
    "capture.edit_runs._COPIED_SIZE": (0, HUGE),
    "history.chains._SHORT": (0, HUGE),
    "history.deleted_trees._DEEPEST": (1, HUGE),
    "history.deleted_trees._LARGEST": (4096, HUGE),
    "history.reader._WORTH_KEEPING": (1, HUGE),
    "history.search._READ_WHOLE": (0, HUGE),
    "history.versions._GATHERED_KEPT": (1, HUGE),
    "history.versions._LONG_WALK": (0, HUGE),
    "linux.syncing._FEW": (0, HUGE),
    "restore.applying.batches._BATCH_BYTES": (0, HUGE),
    "restore.applying.batches._BATCH_FILES": (1, HUGE),
    "restore.deleted_trees.FEWEST_CHANGES": (1, HUGE),
    "daemon.chores.FLUSH_AT": (0, HUGE),
    "daemon.chores._MOST_EDIT_RUNS": (0, HUGE),
    "upkeep.gc._WASTE_WORTH_COMPACTING": (0, HUGE),
    "review.log._CHANGES_BETWEEN_RELEASES": (0, HUGE),
    "store.chunks._BATCH_BYTES": (1, HUGE),
    "store.copy.COPIED_AT_ONCE": (1, HUGE),
    "store.chunker.BATCH_FILES": (1, HUGE),
    "store.chunker._BATCH_BLOCKS": (1, HUGE),
    "store.chunker.LARGE_BYTES": (1, HUGE),
    "store.held.LARGE_BYTES": (1, HUGE),
    "store.held.MOST_FILES": (2, HUGE),
    "store.journal.FILE_BYTES": (4096, HUGE),
    "store.overlay._INSERTED_ONE_BY_ONE": (0, HUGE),
    "store.tables._FLUSH_LIMIT": (16384, HUGE),
    "tree.descriptors._MOST_DESCRIPTORS": (0, HUGE),
    "tree.listings._MOST_SORTED": (1, HUGE),
    "restore.applying.applier._MOST_EDIT_RUNS": (0, HUGE),
}
# Some ways are taken only with one threshold low and another high, which "odd" and "even" mix.
LEVELS = ("default", "low", "high", "odd", "even")


@contextlib.contextmanager
def forced(level):
    """A threshold that has been renamed or removed is an error."""
    with contextlib.ExitStack() as patches:
        for index, (name, (low, high)) in enumerate(THRESHOLDS.items() if level != "default" else ()):
            module, _, constant = name.rpartition(".")
            value = low if level in ("low", ("even", "odd")[index % 2]) else high
            patches.enter_context(
                mock.patch.object(importlib.import_module(f"cowfs.{module}"), constant, value)
            )
        yield
