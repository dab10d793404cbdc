"""Brings back deleted trees in bulk, into the directories that the rest of a plan has made."""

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


class Refill:
    def __init__(
        self, recorder: Recorder, live: Live, step: OpenStep, trees: DeletedTrees, touched: list[Touched]
    ) -> None:
        self._recorder = recorder
        self._live = live
        self._step = step
        self._trees = trees
        self._touched = touched

    def fill(self, oid: int, directory: Node, advance: Callable[[int], None]) -> dict[int, Failure]:
        """Returns why each object failed that did."""
        recorder = self._recorder
        with recorder.lock:
            fd = os.dup(recorder.tree.fd(directory, READ))
            path = recorder.tree.path(directory)
            refiller = BatchRestorer(recorder.store, recorder.gate, self._step, oid, fd, self._mtime_of)
        try:
            for batch in self._batches(oid, path):
                with recorder.lock:
                    # Read under the lock, as a held file may be folded at any other moment.
                    refiller.put_back([Recreation(self._deletion(gone), inner) for inner, gone in batch])
                advance(len(batch))
        finally:
            with recorder.lock:
                refiller.close()
            self._tell_the_kernel(oid, directory)
        return refiller.failures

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

    def _tell_the_kernel(self, oid: int, directory: Node) -> None:
        """Reads go on during a restore, so it may have looked into a directory that was still filling."""
        for gone in self._trees.contents.get(oid, ()) if directory.lookups else ():
            if entry := self._live.child(directory, gone.name):
                entry.node.end_has_moved = True
                self._touched.append(Touched(directory, gone.name, "created", entry.node))
                if gone.kind == S_IFDIR:
                    self._tell_the_kernel(gone.oid, entry.node)
