"""Tracks edit runs. An edit run is one step's uninterrupted series of changes to one object.

Within a run, each block of the original is saved at most once. Sealing a run ends it, and records the state
in which it left the object.
"""

import contextlib
import os
from stat import S_IFDIR, S_IFREG

import msgspec

from cowfs.capture import block_ranges
from cowfs.capture.block_ranges import Spans
from cowfs.capture.identity import Identities
from cowfs.capture.leases import DirectoryLeases, Lease, Leases
from cowfs.capture.policy import Policy
from cowfs.store.journal import Writes
from cowfs.store.records import BLOCK, Change, Stat, StepId, Xattrs, block_count, meta_of
from cowfs.store.store import Store
from cowfs.text.collapsed import collapsed_root
from cowfs.tree.nodes import READ, Node, Tree, stamp_of

# Limits on copying a file's contents when its run is sealed. Those contents are normally available anyway, as
# the next pre-image or in the file itself. The copy is needed only by `diff` and `--merge` after an edit
# underneath the mount, so little time is spent on it.
_COPIED_FILES = 128
_COPIED_SIZE = 256 << 10
_COPIED_INDEX_SIZE = 4 << 20


class EditRun(msgspec.Struct, eq=False, gc=False):
    """What the gate remembers about an object while one step is changing it."""

    step: StepId
    change: Change  # the run's newest change
    node: Node
    info: Stat | None  # as of the newest operation, not counting those under the current lease
    is_new: bool  # the run created the object
    size: int = 0  # the size when the run began; bytes beyond it need no saving
    unsaved: Spans = []
    wrote: bool = False
    target: bytes = b""
    xattrs: Xattrs | None = None  # as last read, in case the node is gone when it is sealed
    lease: Lease | None = None


class EditRuns:
    """The open edit runs, by object id, and their leases. Callers hold the gate's lock."""

    def __init__(self, store: Store, tree: Tree, policy: Policy, directory_leases: DirectoryLeases) -> None:
        self._store = store
        self._tree = tree
        self._policy = policy
        self._identities = Identities(store, tree)
        self.open: dict[int, EditRun] = {}
        self.leases = Leases()
        self.directory_leases = directory_leases
        tree.on_restamp = self._restamp

    def lease(self, edit_run: EditRun, node: Node, thread: int, offset: int) -> None:
        """Grants a lease to write the already saved range around `offset`, and anything past the original
        size.
        """
        if edit_run.lease is not None:
            self._revoke(edit_run, edit_run.lease)
        if edit_run.info is not None:
            first, end = (
                block_ranges.gap_at(edit_run.unsaved, offset // BLOCK) if edit_run.unsaved else (0, 0)
            )
            free_from = edit_run.size if edit_run.unsaved else 0
            edit_run.lease = self.leases.grant(
                node, thread, edit_run.info, (first * BLOCK, end * BLOCK), free_from
            )

    def _revoke(self, edit_run: EditRun, lease: Lease) -> None:
        self.leases.pop(edit_run.node.id, None)
        edit_run.lease = None
        if use := lease.use():
            edit_run.info = use[0]
            edit_run.wrote |= use[1]

    def continues(self, edit_run: EditRun, step: StepId, info: os.stat_result) -> bool:
        """Whether nobody but `step` has changed the object, which is now as `info` says. Ends its lease."""
        if edit_run.lease is not None:
            self._revoke(edit_run, edit_run.lease)
        known = edit_run.info
        if edit_run.step is not step or known is None or known.st_ino != info.st_ino:
            return False
        return edit_run.change.kind == S_IFDIR or (
            known.st_ctime_ns == info.st_ctime_ns and known.st_size == info.st_size
        )

    def seal_all(self) -> None:
        """Also revokes every lease. That happens whenever a turn or step begins or ends."""
        self.directory_leases.clear()
        if not self.open:
            return
        edit_runs = list(self.open.values())
        # Files that were edited or replaced come before new ones.
        edit_runs.sort(key=lambda edit_run: edit_run.change.before is None)
        for index, edit_run in enumerate(edit_runs):
            self._seal(edit_run, index < _COPIED_FILES)
        self._store.put_sealed([edit_run.change for edit_run in edit_runs])
        self.open.clear()
        self._store.state.sealed = self._store.state.clock
        self._store.put_state()

    def seal(self, oid: int) -> None:
        self._seal(self.open[oid], with_copy=True)
        self._store.put_sealed([self.open.pop(oid).change])

    def _seal(self, edit_run: EditRun, with_copy: bool) -> None:
        if edit_run.lease is not None:
            self._revoke(edit_run, edit_run.lease)
        change, info, node = edit_run.change, edit_run.info, edit_run.node
        if info is None:
            return
        if with_copy or edit_run.xattrs:
            with contextlib.suppress(OSError):
                if node.kind == S_IFDIR or stamp_of(self._tree.stat(node)) == stamp_of(info):
                    edit_run.xattrs = self._tree.xattrs(node)
                    if with_copy and self._is_worth_copying(node, info, edit_run):
                        self._copy(change, node, info)
        change.after = meta_of(edit_run.info or info, edit_run.xattrs, edit_run.target)
        change.wrote = edit_run.wrote

    def _is_worth_copying(self, node: Node, info: Stat, edit_run: EditRun) -> bool:
        if node.kind != S_IFREG or not edit_run.wrote or self._store.full or self._store.reserve_spent:
            return False
        # Opening an unreadable file needs a temporary chmod, which would change the ctime just recorded.
        if not info.st_mode & 0o400 or info.st_size > (self._policy.max_file_size or info.st_size):
            return False
        path = self._tree.path(node)
        if self._policy.looks_at_paths and self._policy.withholds(path):
            return False
        if collapsed_root(path):
            return node.name == b"index" and info.st_size <= _COPIED_INDEX_SIZE
        return info.st_size <= _COPIED_SIZE

    def _copy(self, change: Change, node: Node, info: Stat) -> None:
        writes: Writes = {}
        fd = self._tree.fd(node, READ)
        extent = self._store.chunks.save(fd, 0, block_count(info.st_size), writes)
        if stamp_of(os.fstat(fd)) == stamp_of(info):
            self._store.tables.commit(writes)
            change.after_blocks = extent

    def _restamp(self, node: Node, before: Stat, after: os.stat_result) -> None:
        """Updates the recorded ctime after a temporary chmod, which would otherwise look like an edit
        underneath the mount.
        """
        oid = self._identities.if_met(node)
        if edit_run := self.open.get(oid):
            if edit_run.lease is not None:
                self._revoke(edit_run, edit_run.lease)
            if edit_run.info and stamp_of(edit_run.info) == stamp_of(before):
                edit_run.info = after
        elif oid and (record := self._store.object(oid)):
            change = self._store.change(record.last)
            if change and change.after and change.after.ctime == before.st_ctime_ns:
                change.after.ctime = after.st_ctime_ns
                self._store.put_change(change)
