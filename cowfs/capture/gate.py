"""The one gate: no change reaches the real directory before `admit` has returned."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG

from cowfs.capture import locks, spans
from cowfs.capture import policy as gaps
from cowfs.capture.deferred import Deferred
from cowfs.capture.exclusion import Exclusion
from cowfs.capture.guard import Guard
from cowfs.capture.identity import Identities
from cowfs.capture.intents import Intent, Name
from cowfs.capture.ledger import OpenStep
from cowfs.capture.loans import Loans
from cowfs.capture.policy import Policy
from cowfs.capture.streaks import Streak, Streaks
from cowfs.store.chunks import Saving
from cowfs.store.journal import Writes
from cowfs.store.keys import change_key, id_value, inode_key, name_key, object_key
from cowfs.store.records import BLOCK, Change, Extent, Object, Place, block_count, encode, meta_of
from cowfs.store.store import OUT_OF_SPACE, Store
from cowfs.tree.nodes import READ, WRITE, Node, Tree, stamp_of

EVERYTHING = (0, 2**63)
UNREADABLE = "the daemon's user may not read it"
_INLINE_BLOCKS = 32
_SMALL_FILE_BLOCKS = 4
_OPERATION_NS = 10**9


class _Streamed:
    """A large pre-image, saved while the lock was free."""

    def __init__(self, saving: Saving, stamp: int) -> None:
        self.saving = saving
        self.stamp = stamp
        self.result: Extent | OSError | None = None
        self.finished = threading.Event()
        self.finished_at = 0.0


class Gate:
    def __init__(self, store: Store, tree: Tree, policy: Policy, streaks: Streaks, guard: Guard) -> None:
        self._guard = guard
        self._store = store
        self._tree = tree
        self._policy = policy
        self._streaks = streaks
        self.identities = Identities(store, tree)
        self._exclusion = Exclusion(store, tree, policy, self.identities)
        self.loans = Loans(store, tree, self.identities)
        tree.while_lent = self.loans.on_record
        self._streamed: dict[Node, _Streamed] = {}
        self._admitted: list[Change] = []

    def expect_change(self) -> None:
        """After a crash, a file that changed later than `last_change` was changed by someone else."""
        self._store.stamps.last_change = time.time_ns() + _OPERATION_NS

    def covers(self, step: OpenStep, node: Node, info: os.stat_result, first: int, end: int) -> Streak | None:
        """The streak under which those bytes may change with nothing more to record, if there is one."""
        streak = self._streaks.open.get(node.oid)
        if streak is None or streak.step is not step.id or (known := streak.info) is None:
            return None
        if known.st_ctime_ns != info.st_ctime_ns or known.st_size != info.st_size:
            return None
        unsaved = streak.unsaved
        if unsaved and first < streak.size and spans.overlap(unsaved, first // BLOCK, block_count(end)):
            return None
        if node.access == WRITE and locks.holder_of(node.fd) is not None:
            return None
        self.expect_change()
        return streak

    def admit(self, step: OpenStep, *intents: Intent) -> None:
        """Records what the operation will destroy, or raises and records nothing.

        Follow it with `done` for each object that lives on, or with `retract` if the operation fails.
        """
        self._admitted = []
        self._guard.check(step, intents)
        if self._policy.looks_at_paths and not step.is_restore:
            if self._all_excluded(intents):
                self._pass_unrecorded(step, intents, gaps.EXCLUDED)
                return
            for intent in intents:
                if intent.node and intent.linked and intent.kind == S_IFDIR:
                    self._exclusion.note_move(intent.node, self._tree.path(*intent.linked))
        store = self._store
        try:
            if store.reserve_spent and not step.is_restore and not store.refill_reserve():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._record(step, intents)
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
            path = os.fsdecode(self._path(intents[0]))
            store.full = f"there was no room to save {path}"
            if step.is_restore or not self._policy.writes_on_when_full:
                raise OSError(
                    errno.ENOSPC, "the store's disk has no room to keep its present contents"
                ) from None
            self._record_without_contents(step, intents)
        else:
            store.full = ""

    def _record_without_contents(self, step: OpenStep, intents: Sequence[Intent]) -> None:
        try:
            self._record(step, intents, lost=gaps.STORE_FULL)
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
            self._pass_unrecorded(step, intents, gaps.STORE_FULL)

    def _path(self, intent: Intent) -> bytes:
        if name := intent.unlinked or intent.linked:
            return self._tree.path(*name)
        return self._tree.path(intent.node) if intent.node else b""

    def _all_excluded(self, intents: Sequence[Intent]) -> bool:
        for intent in intents:
            node = intent.node
            if node and node.oid in self._streaks.open:
                return False
            names = [name for name in (intent.unlinked, intent.linked) if name]
            names = names or (self._tree.names(node) if node else [])
            if not names or not all(self._exclusion.applies(*n, intent.kind, intent.info) for n in names):
                return False
            # History must follow a directory that it knows: protected files may lie in it.
            if node and intent.linked and intent.kind == S_IFDIR and self.identities.if_met(node):
                return False
        return True

    def _pass_unrecorded(self, step: OpenStep, intents: Sequence[Intent], reason: str) -> None:
        for intent in intents:
            intent.oid = 0
            if intent.node and intent.node.oid in self._streaks.open:
                self._streaks.seal(intent.node.oid)
        if step.note_gap(reason, self._path(intents[0])):
            self._store.put_step(step.record)
            with contextlib.suppress(OSError):
                self._store.flush()

    def _record(self, step: OpenStep, intents: Sequence[Intent], lost: str = "") -> None:
        writes: Writes = {}
        prepared: list[tuple[Intent, Change, Object, Streak | None]] = []
        for intent in intents:
            if found := self._prepare(step, intent, writes, lost):
                found[1].joined = bool(prepared)
                prepared.append(found)
        if not prepared:
            return
        directories = self._directory_mtimes(step, intents)
        prepared[0][1].directory_mtimes = directories or None
        for _, change, _, _ in prepared:
            if change.unlinked:
                writes[name_key(change.unlinked)] = None
        for intent, change, record, _ in prepared:
            change.seq = record.last = self._store.tick()
            if change.unlinked:
                record.names = [place for place in record.names if place != change.unlinked]
                record.remember_place(change.unlinked)
            if change.linked:
                record.names = [*record.names, change.linked]
                writes[name_key(change.linked)] = id_value(change.oid)
            before = change.before
            if before and intent.node and change.kind != S_IFDIR and before.nlink > 1:
                writes[inode_key(intent.node.id)] = id_value(change.oid)
            writes[change_key(change.seq)] = encode(change)
            writes[object_key(change.oid)] = encode(record)
        self.expect_change()
        if step.is_restore or lost:
            self._store.commit_urgently(writes)
        else:
            self._store.tables.commit(writes)
        step.directories.update(directories)
        for intent, change, record, streak in prepared:
            self._begin_or_extend(step, intent, change, record, streak)

    def _begin_or_extend(
        self, step: OpenStep, intent: Intent, change: Change, record: Object, streak: Streak | None
    ) -> None:
        if streak is None:
            before = change.before
            size = before.size if before and change.kind == S_IFREG else 0
            streak = self._streaks.open[change.oid] = Streak(step.id, change, record, size)
            streak.node, streak.info, streak.wrote = intent.node, intent.info, before is None
            if before:
                streak.target, streak.xattrs = before.target, before.xattrs or None
        streak.change, streak.object = change, record
        if change.saved:
            spans.take(streak.unsaved, change.saved.first, change.saved.end)
        elif change.lost:
            streak.unsaved = []
        intent.oid = change.oid
        step.record.first = step.record.first or change.seq
        step.record.last = change.seq
        self._admitted.append(change)

    def _place(self, name: Name | None) -> Place | None:
        return name and (name[0].oid or self.identities.of_directory(name[0]), name[1])

    def _directory_mtimes(self, step: OpenStep, intents: Sequence[Intent]) -> dict[int, int]:
        found = {}
        for intent in intents:
            for name in (intent.unlinked, intent.linked):
                if name and name[0].oid not in step.directories:
                    found[name[0].oid] = meta_of(self._tree.stat(name[0]), None).mtime
        return found

    def _prepare(
        self, step: OpenStep, intent: Intent, writes: Writes, lost: str
    ) -> tuple[Intent, Change, Object, Streak | None] | None:
        node, info = intent.node, intent.info
        unlinked, linked = self._place(intent.unlinked), self._place(intent.linked)
        if node is None or info is None:
            if intent.oid in self._streaks.open:
                self._streaks.seal(intent.oid)
            record = (self._store.object(intent.oid) if intent.oid else None) or Object([])
            record.names = []
            oid = intent.oid or self._store.tick()
            return intent, Change(0, step.id, oid, record.last, intent.kind, None, None, linked), record, None
        intent.oid = 0
        if not info.st_nlink:
            return None  # Deleted while open: its contents were saved when it lost its last name.
        streak = self._streaks.open.get(node.oid)
        if streak and streak.node is node and not node.links:
            oid, record = node.oid, Object(streak.object.names, streak.object.last, streak.object.last_place)
        elif known := self.identities.of(node, info):
            oid, record = known
            streak = self._streaks.open.get(oid)
        else:
            self._pass_unrecorded(step, [intent], gaps.NAMELESS)
            return None
        if streak and not self._is_unbroken(streak, step, info):
            self._streaks.seal(oid)
            streak = None
        change = Change(0, step.id, oid, record.last, node.kind, None, unlinked, linked)
        change.continues = streak is not None
        if node.kind == S_IFREG and (first_and_end := self._blocks_to_save(intent, info, streak)):
            change.lost = lost or ("" if step.is_restore else self._chosen_gap(intent, info))
            if not change.lost:
                self._save(change, node, info, *first_and_end, writes)
        elif streak and not unlinked and not linked:
            intent.oid = oid
            self.expect_change()
            return None
        xattrs = None if streak else self._tree.xattrs(node)
        if node.kind == S_IFREG and (xattrs or not info.st_mode & 0o400):
            info = intent.info = self._tree.stat(node)  # Reading it may have taken a loan of permissions.
        change.before = meta_of(info, xattrs, self._tree.readlink(node) if node.kind == S_IFLNK else b"")
        change.wrote = bool(streak and streak.wrote)
        return intent, change, record, streak

    @staticmethod
    def _is_unbroken(streak: Streak, step: OpenStep, info: os.stat_result) -> bool:
        known = streak.info
        if streak.step is not step.id or known is None or known.st_ino != info.st_ino:
            return False
        return streak.change.kind == S_IFDIR or stamp_of(known) == stamp_of(info)

    def _blocks_to_save(
        self, intent: Intent, info: os.stat_result, streak: Streak | None
    ) -> tuple[int, int] | None:
        destroys = intent.destroys
        if self._policy.looks_at_paths and intent.unlinked and intent.linked:
            # Under its new name the file may change or go with no pre-image, so it is saved on the way in.
            withholds, path = self._policy.withholds, self._tree.path
            if withholds(path(*intent.linked)) and not withholds(path(*intent.unlinked)):
                was_made_here = streak and not streak.size
                destroys = None if was_made_here else EVERYTHING
        size = min(info.st_size, streak.size) if streak else info.st_size
        if destroys is None or destroys[0] >= size:
            return None
        blocks = block_count(size)
        first, end = destroys[0] // BLOCK, min(block_count(destroys[1]), blocks)
        if blocks <= _SMALL_FILE_BLOCKS:
            first, end = 0, blocks
        if streak is None:
            return first, end
        needed = spans.overlap(streak.unsaved, first, end)
        return (needed[0][0], needed[-1][1]) if needed else None

    def _chosen_gap(self, intent: Intent, info: os.stat_result) -> str:
        policy = self._policy
        if policy.max_file_size is not None and info.st_size > policy.max_file_size:
            return gaps.TOO_LARGE
        reason = policy.withholds(self._path(intent)) if policy.looks_at_paths else ""
        if reason == gaps.EXCLUDED and intent.node:
            names = [intent.unlinked] if intent.unlinked else self._tree.names(intent.node)
            return reason if all(self._exclusion.applies(*name, S_IFREG, info) for name in names) else ""
        return reason

    def _save(
        self, change: Change, node: Node, info: os.stat_result, first: int, end: int, writes: Writes
    ) -> None:
        try:
            fd = self._tree.fd(node, READ)
        except PermissionError:
            raise OSError(errno.EACCES, UNREADABLE) from None
        chunks = self._store.chunks
        if end - first <= _INLINE_BLOCKS:
            change.saved = chunks.save(fd, first, end, writes)
            return
        stamp = stamp_of(os.fstat(fd))
        streamed = self._streamed.get(node)
        if streamed is None:
            raise self._stream(node, os.dup(fd), stamp, first, end)
        if not streamed.finished.is_set():
            raise Deferred(streamed.finished.wait)
        result = streamed.result
        if isinstance(result, OSError):
            del self._streamed[node]
            raise result
        if result is None or streamed.stamp != stamp or (result.first, result.end) != (first, end):
            # It changed meanwhile. Saving under the lock cannot be overtaken again.
            streamed.saving, streamed.stamp = chunks.begin_saving(), stamp
            result = streamed.result = chunks.stream(streamed.saving, fd, first, end)
        change.saved = result

    def _stream(self, node: Node, fd: int, stamp: int, first: int, end: int) -> Deferred:
        streamed = self._streamed[node] = _Streamed(self._store.chunks.begin_saving(), stamp)

        def work() -> None:
            try:
                streamed.result = self._store.chunks.stream(streamed.saving, fd, first, end)
            except OSError as error:
                streamed.result = error.with_traceback(None)
            finally:
                os.close(fd)
                streamed.finished_at = time.monotonic()
                streamed.finished.set()

        return Deferred(work)

    def forget_unclaimed_streams(self, older_than: float) -> None:
        """Those whose operation failed for another reason on its second try."""
        for node, streamed in list(self._streamed.items()):
            if streamed.finished.is_set() and streamed.finished_at < older_than:
                del self._streamed[node]

    def done(self, intent: Intent, node: Node, info: os.stat_result | None) -> Streak | None:
        """The operation succeeded. `info` is the object as it is now, or None if it is gone."""
        if self._streamed and (streamed := self._streamed.get(node)) and streamed.finished.is_set():
            del self._streamed[node]
        self._store.stamps.last_change = time.time_ns()
        streak = self._streaks.open.get(intent.oid)
        if info is None:
            self._streaks.open.pop(intent.oid, None)
            return None
        node.stamp = info.st_ctime_ns + info.st_size
        if streak:
            node.oid, streak.node, streak.info = intent.oid, node, info
        return streak

    def retract(self) -> None:
        """The operation that was just admitted failed, and changed nothing."""
        self.identities.retract(self._admitted)
        for change in self._admitted:
            streak = self._streaks.open.pop(change.oid)
            if change.continues and (previous := self._store.change(change.previous)):
                streak.change = previous
                self._streaks.open[change.oid] = streak
                self._streaks.seal(change.oid)
        self._admitted = []
        with contextlib.suppress(OSError):
            self._store.flush()
