"""Saves pre-images: the contents that an operation is about to destroy.

A deleted or replaced file is moved into the store whole where possible. Otherwise the blocks at risk are
copied.
"""

import errno
import os
import threading
import time
from collections.abc import Callable
from stat import S_IFREG

from cowfs.capture import block_ranges
from cowfs.capture.deferred import Deferred
from cowfs.capture.edit_runs import EditRun
from cowfs.capture.exclusion import Exclusion
from cowfs.capture.intents import EVERYTHING, Intent
from cowfs.capture.policy import Policy
from cowfs.store.chunks import PendingChunks, Unavailable
from cowfs.store.held import has_writers
from cowfs.store.journal import Writes
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, Change, Extent, block_count
from cowfs.store.store import Store
from cowfs.tree.nodes import READ, WRITE, Node, Tree, stamp_of

UNREADABLE = "the daemon's user may not read it"
_SMALL_FILE_BLOCKS = 4
_INLINE_BLOCKS = 32  # More than these are saved while the lock is free.
_ROOM_FOR_PLAIN_COPIES = 256 << 20
_MOST_DIRECTORIES = 4096
_MOST_BLOCKS_KEPT_APART = 256  # Each costs a sync.


class _StreamedPreImage:
    """A large pre-image, saved while the lock was free."""

    def __init__(self, saving: PendingChunks, stamp: int) -> None:
        self.saving = saving
        self.stamp = stamp
        self.result: Extent | OSError | None = None
        self.finished = threading.Event()
        self.finished_at = 0.0


class PreImages:
    """Chooses which blocks to save, and saves them. Callers hold the gate's lock."""

    def __init__(self, store: Store, tree: Tree, policy: Policy, exclusion: Exclusion) -> None:
        self._store = store
        self._held = store.held
        self._tree = tree
        self._held.is_in_use = lambda info: tree.id_of(info) in tree.nodes
        self._policy = policy
        self._exclusion = exclusion
        self.streamed: dict[Node, _StreamedPreImage] = {}
        self.unholdable: set[int] = set()  # the ids of directories from which no inode could be moved
        # rename(2) cannot cross mounts. If the store is on another mount, as with a container's volume, no
        # inode of the workspace's device is tried.
        shares_mount = store.held.shares_a_mount_with(tree.root.fd)
        self._device_on_other_mount = -1 if shares_mount else os.fstat(tree.root.fd).st_dev

    def blocks_to_save(
        self, intent: Intent, info: os.stat_result, edit_run: EditRun | None
    ) -> tuple[int, int] | None:
        destroys = intent.destroys
        if self._policy.looks_at_paths and intent.unlinked and intent.linked:
            # The file is moving to a path whose contents are never saved, so this is the last chance to save
            # them.
            withholds, path = self._policy.withholds, self._tree.path
            if withholds(path(*intent.linked)) and not withholds(path(*intent.unlinked)):
                was_made_here = edit_run and not edit_run.size
                destroys = None if was_made_here else EVERYTHING
        size = min(info.st_size, edit_run.size) if edit_run else info.st_size
        if destroys is None or destroys[0] >= size:
            return None
        blocks = block_count(size)
        if blocks <= _SMALL_FILE_BLOCKS or destroys is EVERYTHING:
            first, end = 0, blocks
        else:
            first, end = destroys[0] // BLOCK, min(block_count(destroys[1]), blocks)
        if edit_run is None:
            return first, end
        needed = block_ranges.overlap(edit_run.unsaved, first, end)
        if not needed:
            return None
        first, end = needed[0][0], needed[-1][1]
        # For a sequential overwrite, save ahead by a quarter of what has been saved so far, so that fewer
        # writes need a record.
        saved_from, saved_to = block_ranges.gap_at(edit_run.unsaved, first - 1)
        if saved_to == first and (ahead := min((first - saved_from) // 4, _INLINE_BLOCKS)):
            end = max(end, block_ranges.overlap(edit_run.unsaved, first, first + ahead)[0][1])
        return first, end

    def chosen_gap(self, intent: Intent, info: os.stat_result) -> Reason:
        """Why the user wants these contents left out, if they do."""
        policy = self._policy
        if policy.max_file_size is not None and info.st_size > policy.max_file_size:
            return Reason.TOO_LARGE
        if not policy.looks_at_paths or intent.node is None:
            return Reason.NONE
        reason = policy.withholds(path_of(self._tree, intent))
        if reason == Reason.EXCLUDED:
            names = [intent.unlinked] if intent.unlinked else self._tree.names(intent.node)
            return (
                reason
                if all(self._exclusion.applies(*name, S_IFREG, info) for name in names)
                else Reason.NONE
            )
        return reason

    def save(
        self, intent: Intent, node: Node, info: os.stat_result, seq: int, first: int, end: int, writes: Writes
    ) -> Extent:
        """Chunks go into `writes`. Sets `intent.held_as` where the inode itself is to be held."""
        try:
            fd = node.fd if node.access >= READ else self._tree.fd(node, READ)
        except PermissionError:
            raise OSError(errno.EACCES, UNREADABLE) from None
        if intent.may_hold and self._can_hold(intent, node, info):
            intent.held_as = seq
            return Extent(first, end, [], True)
        if end - first > _INLINE_BLOCKS:
            return self._save_streamed(node, node.fd, first, end)
        if (
            end - first > _SMALL_FILE_BLOCKS
            and not intent.unlinked
            and self._store.has_room(_ROOM_FOR_PLAIN_COPIES)
            and self._held.copy_in(seq, fd, first, end, info)
        ):
            return Extent(first, end, [], True)
        return self._store.chunks.save(node.fd, first, end, writes)

    def _can_hold(self, intent: Intent, node: Node, info: os.stat_result) -> bool:
        """Whether the inode can be moved into the store.

        It cannot if a process has it open for writing underneath the mount, and so could change the
        pre-image.
        """
        if not self._held.would_take(info) or info.st_dev == self._device_on_other_mount:
            return False
        if self.unholdable and intent.unlinked and intent.unlinked[0].id in self.unholdable:
            return False
        if node.access == WRITE:
            self._tree.keep(node, os.open(b"/proc/self/fd/%d" % node.fd, os.O_RDONLY | os.O_NONBLOCK), READ)
        return not has_writers(node.fd)

    def holds_on_device(self) -> int:
        """The device whose inodes can be moved into the store, or -1."""
        device = self._held.device_of_inodes()
        return -1 if device == self._device_on_other_mount else device

    def could_not_hold(self, directory: Node) -> None:
        if len(self.unholdable) > _MOST_DIRECTORIES:
            self.unholdable.clear()
        self.unholdable.add(directory.id)

    def before_changing_a_held_inode(self, seq: int, intent: Intent, lock: threading.Lock) -> None:
        """Protects the pre-image in a held file that a program still has open and is about to change.

        For a write, only the blocks that it destroys are copied. For any other change, or after many
        overwrites, the whole file is chunked first, and is then no longer needed.
        """
        change = self._store.change(seq) if seq in self._held.files else None
        if change is None or change.before is None:
            return
        start, stop = intent.destroys or (0, 0)
        stop = min(stop, change.before.size)
        destroyed = range(start // BLOCK, block_count(stop)) if start < stop else range(0)
        kept = self._held.overwritten_blocks(seq)
        if not intent.writes or len(destroyed) + len(kept or ()) > _MOST_BLOCKS_KEPT_APART:
            raise Deferred(lambda: self._store.chunker.chunk_one(seq, lock))
        needed = [number for number in destroyed if number not in (kept or ())]

        def save_overwritten() -> None:
            try:
                self._held.save_overwritten(change, needed)
            except Unavailable:
                self._store.chunker.chunk_one(seq, lock)  # That records the loss and releases the file.

        if kept is None or needed:
            raise Deferred(save_overwritten)

    def copy_of_held(self, change: Change, writes: Writes) -> Extent:
        assert change.before_blocks is not None
        with self._held.opened(change) as fd:
            return self._store.chunks.save(fd, change.before_blocks.first, change.before_blocks.end, writes)

    def _save_streamed(self, node: Node, fd: int, first: int, end: int) -> Extent:
        chunks = self._store.chunks
        stamp = stamp_of(os.fstat(fd))
        streamed = self.streamed.get(node)
        if streamed is None:
            raise Deferred(self._streaming(node, os.dup(fd), stamp, first, end))
        if not streamed.finished.is_set():
            raise Deferred(streamed.finished.wait)
        result = streamed.result
        if isinstance(result, OSError):
            del self.streamed[node]
            raise result
        if result is None or streamed.stamp != stamp or (result.first, result.end) != (first, end):
            # The file changed while it was being saved. Save it again under the lock, where that cannot
            # recur.
            streamed.saving, streamed.stamp = chunks.begin_saving(), stamp
            result = streamed.result = chunks.stream(streamed.saving, fd, first, end)
        return result

    def _streaming(self, node: Node, fd: int, stamp: int, first: int, end: int) -> Callable[[], None]:
        streamed = self.streamed[node] = _StreamedPreImage(self._store.chunks.begin_saving(), stamp)

        def work() -> None:
            try:
                streamed.result = self._store.chunks.stream(streamed.saving, fd, first, end)
            except OSError as error:
                streamed.result = error.with_traceback(None)
            finally:
                os.close(fd)
                streamed.finished_at = time.monotonic()
                streamed.finished.set()

        return work

    def forget_stream(self, node: Node) -> None:
        if (streamed := self.streamed.get(node)) and streamed.finished.is_set():
            del self.streamed[node]

    def forget_unclaimed_streams(self, older_than: float) -> None:
        """Drops saved pre-images that were never used, because their operation failed when it was retried."""
        for node, streamed in list(self.streamed.items()):
            if streamed.finished_at < older_than:
                self.forget_stream(node)


def path_of(tree: Tree, intent: Intent) -> bytes:
    if name := intent.unlinked or intent.linked:
        return tree.path(*name)
    return tree.path(intent.node) if intent.node else b""
