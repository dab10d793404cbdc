"""A streak is one step's unbroken run of changes to one object. Sealing it notes what the step left."""

import contextlib
import os
from stat import S_IFDIR, S_IFREG

from cowfs.capture.identity import Identities
from cowfs.capture.policy import Policy
from cowfs.capture.spans import Spans
from cowfs.store.journal import Writes
from cowfs.store.records import Change, Object, StepId, Xattrs, block_count, meta_of
from cowfs.store.store import Store
from cowfs.text.folding import folded_root
from cowfs.tree.nodes import READ, Node, Tree, stamp_of

# What a step left is normally the next pre-image, or the file itself. A copy only matters after an edit
# underneath the mount, for `diff` and `--merge`, so a boundary spends little on it.
_COPIED_FILES = 128
_COPIED_SIZE = 256 << 10
_COPIED_INDEX_SIZE = 4 << 20


class Streak:
    __slots__ = (
        "change",
        "info",
        "node",
        "object",
        "open_step",
        "size",
        "step",
        "target",
        "unsaved",
        "writer",
        "wrote",
        "xattrs",
    )

    def __init__(self, step: StepId, change: Change, record: Object, size: int) -> None:
        self.step = step
        self.change = change  # the newest
        self.object = record
        self.size = size  # when the streak began: bytes from here on need no saving
        self.unsaved: Spans = [(0, block_count(size))] if size else []
        self.node: Node | None = None
        self.info: os.stat_result | None = None  # just after the newest operation
        self.target = b""
        self.wrote = False
        self.writer = 0  # a thread whose changes are known to be this step's
        self.open_step: object = None
        self.xattrs: Xattrs | None = None  # as last read, in case the node is gone when it is sealed


class Streaks:
    def __init__(self, store: Store, tree: Tree, policy: Policy) -> None:
        self._store = store
        self._tree = tree
        self._policy = policy
        self._identities = Identities(store, tree)
        self.open: dict[int, Streak] = {}
        tree.on_restamp = self._restamp

    def seal_all(self) -> None:
        if not self.open:
            return
        streaks = list(self.open.values())
        # Files that were edited or replaced come before new ones.
        streaks.sort(key=lambda streak: streak.change.before is None)
        for index, streak in enumerate(streaks):
            self._seal(streak, with_copy=index < _COPIED_FILES)
        self.open.clear()
        self._store.state.sealed = self._store.state.clock
        self._store.put_state()

    def seal(self, oid: int) -> None:
        self._seal(self.open[oid], with_copy=True)
        del self.open[oid]

    def _seal(self, streak: Streak, with_copy: bool) -> None:
        change, info, node = streak.change, streak.info, streak.node
        if info is None or node is None:
            return
        if with_copy or streak.xattrs:
            with contextlib.suppress(OSError):
                if node.kind == S_IFDIR or stamp_of(self._tree.stat(node)) == stamp_of(info):
                    streak.xattrs = self._tree.xattrs(node)
                    if with_copy and self._is_worth_copying(node, info, streak):
                        self._copy(change, node, info)
        change.after = meta_of(streak.info or info, streak.xattrs, streak.target)
        change.wrote = streak.wrote
        self._store.put_change(change)

    def _is_worth_copying(self, node: Node, info: os.stat_result, streak: Streak) -> bool:
        if node.kind != S_IFREG or not streak.wrote or self._store.full or self._store.reserve_spent:
            return False
        # Opening an unreadable file would lend it permissions, and so change the ctime just noted.
        if not info.st_mode & 0o400 or info.st_size > (self._policy.max_file_size or info.st_size):
            return False
        path = self._tree.path(node)
        if self._policy.looks_at_paths and self._policy.withholds(path):
            return False
        if folded_root(path):
            return node.name == b"index" and info.st_size <= _COPIED_INDEX_SIZE
        return info.st_size <= _COPIED_SIZE

    def _copy(self, change: Change, node: Node, info: os.stat_result) -> None:
        writes: Writes = {}
        fd = self._tree.fd(node, READ)
        extent = self._store.chunks.save(fd, 0, block_count(info.st_size), writes)
        if stamp_of(os.fstat(fd)) == stamp_of(info):
            self._store.tables.commit(writes)
            change.left = extent

    def _restamp(self, node: Node, before: os.stat_result, after: os.stat_result) -> None:
        """Lending permissions moves a ctime, which must not be taken for an edit underneath."""
        oid = self._identities.if_met(node)
        if streak := self.open.get(oid):
            if streak.info and stamp_of(streak.info) == stamp_of(before):
                streak.info = after
        elif oid and (record := self._store.object(oid)):
            change = self._store.change(record.last)
            if change and change.after and change.after.ctime == before.st_ctime_ns:
                change.after.ctime = after.st_ctime_ns
                self._store.put_change(change)
