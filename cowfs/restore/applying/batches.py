"""Restores the contents of deleted trees in batches, into the root directories that the plan has created."""

import os
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG

from cowfs.capture.batch_restore import BatchRestorer
from cowfs.capture.intents import Failure, Recreation
from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.history.deleted_trees import DeletedFile, DeletedTrees
from cowfs.history.live import Live
from cowfs.store.records import Change, damaged
from cowfs.tree.nodes import READ, Node

_BATCH_FILES = 256
_BATCH_BYTES = 4 << 20


class TreeRestorer:
    """Divides a deleted tree into batches, and takes the lock once for each, so that reads can go on between
    them.
    """

    def __init__(
        self, recorder: Recorder, live: Live, step: OpenStep, trees: DeletedTrees, touched: list[Touched]
    ) -> None:
        self._recorder = recorder
        self._live = live
        self._step = step
        self._trees = trees
        self._touched = touched

    def fill(self, oid: int, directory: Node, advance: Callable[[int], None]) -> dict[int, Failure]:
        """Restores everything that was in directory `oid`.

        Returns the error for each object id that failed.
        """
        recorder = self._recorder
        with recorder.lock:
            fd = os.dup(recorder.tree.fd(directory, READ))
            path = recorder.tree.path(directory)
            restorer = BatchRestorer(recorder.store, recorder.gate, self._step, oid, fd, self._mtime_of)
        try:
            for batch in self._batches(oid, path):
                with recorder.lock:
                    # The records are read under the lock, because a held file may be chunked at any other
                    # moment, which changes its record.
                    restorer.put_back([Recreation(self._deletion(gone), inner) for inner, gone in batch])
                advance(len(batch))
        finally:
            with recorder.lock:
                restorer.close()
            self._note_cached_names(oid, directory)
        return restorer.failures

    def _deletion(self, gone: DeletedFile) -> Change:
        change = self._recorder.store.change(gone.seq)
        if change is None:
            raise damaged(f"change {gone.seq} is missing")
        return change

    def _mtime_of(self, deletion: Change) -> int:
        assert deletion.before is not None
        return self._trees.mtimes.get(deletion.oid, deletion.before.mtime)

    def _batches(self, oid: int, path: bytes) -> Iterator[list[tuple[bytes, DeletedFile]]]:
        batch: list[tuple[bytes, DeletedFile]] = []
        size = 0
        for inner, gone in self._trees.beneath(oid, path):
            batch.append((inner, gone))
            size += gone.size if gone.kind == S_IFREG else 0
            if len(batch) == _BATCH_FILES or size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _note_cached_names(self, oid: int, directory: Node) -> None:
        """Notes the names that the kernel may have cached as missing, while the directory was still being
        filled.
        """
        for gone in self._trees.contents.get(oid, ()) if directory.lookups else ():
            if entry := self._live.child(directory, gone.name):
                entry.node.end_has_moved = True
                self._touched.append(Touched(directory, gone.name, "created", entry.node))
                if gone.kind == S_IFDIR:
                    self._note_cached_names(gone.oid, entry.node)
