"""The gate records each change, and saves what it will destroy, before the change reaches the real directory.

The real directory changes inside `admit` or `admit_batch`, or under a lease (see leases.py). The exception is
a temporary chmod, which temporary_chmod.py records.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Sequence
from stat import S_IFDIR, S_IFLNK, S_IFREG
from time import monotonic_ns, time_ns
from typing import Self

from cowfs.capture import block_ranges, full_disk
from cowfs.capture.deferred import Deferred
from cowfs.capture.edit_runs import EditRun, EditRuns
from cowfs.capture.exclusion import Exclusion
from cowfs.capture.identity import Identities
from cowfs.capture.intents import Intent, Name, Recreation
from cowfs.capture.leases import LIFETIME_NS, DirectoryLease
from cowfs.capture.policy import Policy
from cowfs.capture.preimages import PreImages, path_of
from cowfs.capture.refusals import ChangeGuard
from cowfs.capture.temporary_chmod import TemporaryChmods
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.linux.open_files.probes import holder_of
from cowfs.store.journal import Writes
from cowfs.store.keys import change_key, id_value, inode_key, returned_key
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, Change, Place, Stat, block_count, encode, meta_of, mtime_of
from cowfs.store.store import OUT_OF_SPACE, Store
from cowfs.tree.nodes import WRITE, Node, Tree

VersionKey = tuple[int, int]
Changed = set[Node | Name | VersionKey]

_OPERATION_NS = 10**9
_ANY_SIZE = 2**63 - 1
_MOST_DIRECTORY_LEASES = 256
_NO_BYTES = (2**62, 2**62)
# A file that a restore moves back out of the store could be edited underneath the mount before it is chunked,
# which would lose the pre-image. So the first few small ones are chunked before they move.
_RETURNS_COPIED = 128
_RETURN_COPIED_SIZE = 256 << 10


def version_key(node: Node) -> VersionKey:
    """A key that identifies this version of the inode even after its Node is freed.

    Directories use 0, because adding an entry changes their ctime.
    """
    return node.id, 0 if node.kind == S_IFDIR else node.stamp


def _may_raise_an_event(intent: Intent, node: Node) -> bool:
    """False if neither the node nor any directory that names it, or did, has an inotify watch."""
    directories = [name[0] for name in (intent.unlinked, intent.linked) if name]
    is_plain = node.parent and not node.parent.watch and not node.watch and not node.links
    return not is_plain or any(directory.watch for directory in directories)


class Gate:
    """Admits or refuses operations. Callers hold the lock, so there is one operation at a time."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        policy: Policy,
        edit_runs: EditRuns,
        guard: ChangeGuard,
        lock: threading.Lock,
    ) -> None:
        self._store = store
        self._stamps = store.stamps
        self._store_device = os.stat(store.directory).st_dev
        self._tree = tree
        self._policy = policy
        self._edit_runs = edit_runs
        self._open = edit_runs.open
        self._guard = guard
        self._lock = lock
        self.identities = Identities(store, tree)
        self._exclusion = Exclusion(store, tree, policy, self.identities)
        self.preimages = PreImages(store, tree, policy, self._exclusion)
        self.temporary_chmods = TemporaryChmods(store, tree, self.identities)
        tree.during_temporary_chmod = self.temporary_chmods.on_record
        self.changed: Changed = set()  # what cowfs has changed since the watcher last looked
        self._sealed: list[Change] = []
        self._step: OpenStep
        self._intents: Sequence[Intent] = ()

    def admit(self, step: OpenStep, *intents: Intent) -> Self:
        """Records the operation and saves what it will destroy, or raises and records nothing.

        Run the operation inside `with`. If it changes names and raises OSError, its record is removed, unless
        it has set the intent's `after`. Any other failed operation may have been done in part, so its record
        stays.
        """
        first = intents[0]
        if first.unlinked or first.linked or not self._is_covered(step, first):
            self._guard.check(step, intents)
            if not (self._policy.looks_at_paths and self._passes_as_excluded(step, intents)):
                self._record_if_there_is_room(step, intents)
        self._step, self._intents = step, intents
        # After a crash, recovery attributes any change later than this time to another program.
        self._stamps.last_change = time_ns() + _OPERATION_NS
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        intents, self._intents = self._intents, ()
        first = intents[0]
        try:
            if isinstance(error, OSError) and (first.unlinked or first.linked) and first.after is None:
                self._retract(intents)
            else:
                for intent in intents:
                    self._done(self._step, intent)
        finally:
            self._stamps.last_change = time_ns()

    @contextlib.contextmanager
    def admit_batch(self, step: OpenStep, batch: Sequence[Recreation]) -> Iterator[None]:
        """As `admit`, with one journal record for a whole batch of creations.

        Inside `with`, create each object that has no `failure`, and call `seal_made` once it is complete.
        Creations destroy nothing, so they need no node or edit run. The records of objects that were not made
        are removed here, or by recovery after a kill.
        """
        admitted = self._record_batch(step, batch)
        self._stamps.last_change = time_ns() + _OPERATION_NS
        try:
            yield
        finally:
            self.store_sealed()
            record = step.record
            for each, change in admitted:
                if each.is_made:
                    record.first, record.last = record.first or change.seq, change.seq
                else:
                    self.identities.retract([change])
                if each.is_made and each.moves_back:
                    self._store.chunker.returned.add(each.deletion.seq)
                elif each.deletion.seq in self._store.held.files:
                    self._store.chunker.give_up(each.deletion.seq)
            self._stamps.last_change = time_ns()

    def _record_batch(self, step: OpenStep, batch: Sequence[Recreation]) -> list[tuple[Recreation, Change]]:
        store = self._store
        writes: Writes = {}
        admitted = []
        self._guard.check_recreations(step, batch)
        for each in batch:
            if each.failure:
                continue
            gone = each.deletion
            change = each.change = Change(
                store.tick(), step.id, gone.oid, 0, gone.kind, None, None, gone.unlinked
            )
            if each.moves_back:
                change.is_return, writes[returned_key(gone.seq)] = True, b"1"
            admitted.append((each, change))
        try:
            if admitted:
                store.commit_urgently(writes, [change for _, change in admitted])
        except OSError as error:
            for each, _ in admitted:
                each.failure = error
            return []
        store.tables.derive()
        return admitted

    def seal_made(self, made: Recreation, info: os.stat_result, target: bytes = b"") -> None:
        """Notes the state in which a batch left one of its objects. `store_sealed` stores that."""
        change = made.change
        assert change is not None
        change.after, change.wrote, change.is_return = meta_of(info, None, target), True, made.moves_back
        self._sealed.append(change)

    def store_sealed(self) -> None:
        """The end of a batch calls this. After sealing outside a batch, call it before releasing the lock."""
        sealed, self._sealed = self._sealed, []
        self._store.put_sealed(sealed)

    def lease(self, step: OpenStep, node: Node, thread: int, offset: int = 0) -> None:
        """Lets `thread`, which has just changed the node, bypass the gate for changes that need nothing more
        saved.

        A thread's step changes only at a turn or step boundary, which seals every edit run and revokes its
        lease.
        """
        edit_run = self._open.get(node.oid)
        if not thread or not edit_run or edit_run.step is not step.id or edit_run.node is not node:
            return
        # An existing directory gets no lease, because the guard must check each chmod of it.
        if node.kind == S_IFREG or (node.kind == S_IFDIR and edit_run.is_new):
            self._edit_runs.lease(edit_run, node, thread, offset)

    def lease_directories(self, step: OpenStep, uid: int, gid: int, thread: int, chowns: bool) -> None:
        """Lets `thread`, which has just changed a name, make the plain changes of names without the gate.

        There is no lease while `exclude` or `secret_contents` could apply, since those look at each name.
        """
        if self._policy.looks_at_paths:
            return
        leases, now, largest = self._edit_runs.directory_leases, monotonic_ns(), self._policy.max_file_size
        if (lease := leases.get(thread)) and lease.step is step and lease.expires > now:
            return
        if len(leases) > _MOST_DIRECTORY_LEASES:
            leases.clear()
        leases[thread] = DirectoryLease(
            step,
            uid,
            gid,
            expires=now + LIFETIME_NS,
            directories=None if self._guard.refuses_no_path(step) else set(),
            chowns=chowns,
            holds_on_device=self.preimages.holds_on_device(),
            largest_held=_ANY_SIZE if largest is None else min(largest, _ANY_SIZE),
        )

    def extend_lease(self, lease: DirectoryLease, directory: Node) -> bool:
        """Adds the directory to the lease, unless something below it may be refused. Returns which."""
        if lease.directories is None or not self._guard.refuses_no_path_below(lease.step, directory):
            return False
        lease.directories.add(directory)
        return True

    def retract_leased(self, changes: list[Change], node: Node | None, before: Stat) -> None:
        """Removes the records of an operation that failed under a lease. `node` is that of the first."""
        self._retract_changes(changes)
        if node and changes[0].seq in self._store.held.files:
            self._unhold(changes[0].seq, node, before)

    # Before the operation

    def _is_covered(self, step: OpenStep, intent: Intent) -> bool:
        """Whether the step has an edit run on this file that has already saved all that the operation
        destroys.
        """
        node, info = intent.node, intent.info
        edit_run = self._open.get(node.oid) if node and node.kind == S_IFREG else None
        if not node or not info or not edit_run or not self._edit_runs.continues(edit_run, step.id, info):
            return False
        first, end = intent.destroys or _NO_BYTES
        if first < edit_run.size and block_ranges.overlap(edit_run.unsaved, first // BLOCK, block_count(end)):
            return False
        if node.access == WRITE and holder_of(node.fd) is not None:
            return False
        intent.oid, intent.edit_run = node.oid, edit_run
        return True

    def _passes_as_excluded(self, step: OpenStep, intents: Sequence[Intent]) -> bool:
        if step.is_restore:
            return False
        if all(map(self._is_excluded, intents)):
            self._pass_unrecorded(step, intents, Reason.EXCLUDED)
            return True
        for intent in intents:
            if intent.node and intent.linked and intent.kind == S_IFDIR:
                self._exclusion.note_move(intent.node, self._tree.path(*intent.linked))
        return False

    def _is_excluded(self, intent: Intent) -> bool:
        node = intent.node
        if node and node.oid in self._open:
            return False
        names = [name for name in (intent.unlinked, intent.linked) if name]
        names = names or (self._tree.names(node) if node else [])
        if not names or not all(self._exclusion.applies(*name, intent.kind, intent.info) for name in names):
            return False
        # The move of a directory that history knows is always recorded, because recorded files may lie in it.
        return not (node and intent.linked and intent.kind == S_IFDIR and self.identities.if_met(node))

    def _pass_unrecorded(self, step: OpenStep, intents: Sequence[Intent], reason: Reason) -> None:
        for intent in intents:
            intent.oid = intent.held_as = 0
            intent.change = intent.edit_run = None
            if intent.node and intent.node.oid in self._open:
                self._edit_runs.seal(intent.node.oid)
        if step.note_gap(reason, path_of(self._tree, intents[0])):
            self._store.put_step(step.record)
            with contextlib.suppress(OSError):
                self._store.commit_staged()

    def _record_if_there_is_room(self, step: OpenStep, intents: Sequence[Intent]) -> None:
        store = self._store
        if store.tables.unflushed > store.tables.flush_limit and not step.is_restore:
            raise Deferred(
                store.tables.flush_journal_if_there_is_room
            )  # Flush outside the lock, so that reads go on.
        try:
            if (
                store.reserve_spent
                and not self._may_use_reserve(step, intents)
                and not store.refill_reserve()
            ):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._record(step, intents, Reason.NONE)
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
            store.full = f"there was no room to save {os.fsdecode(path_of(self._tree, intents[0]))}"
            makes_room = full_disk.is_own_deletion(
                step, intents, self._store_device
            ) and not full_disk.may_hold_an_original(store, intents[0].oid)
            if step.is_restore or not (self._policy.writes_on_when_full or makes_room):
                raise OSError(
                    errno.ENOSPC, "the store's disk has no room to keep its present contents"
                ) from None
            self._record_without_contents(step, intents)
        else:
            store.full = ""

    def _may_use_reserve(self, step: OpenStep, intents: Sequence[Intent]) -> bool:
        return step.is_restore or full_disk.is_own_deletion(step, intents, self._store_device)

    def _record_without_contents(self, step: OpenStep, intents: Sequence[Intent]) -> None:
        try:
            self._record(step, intents, Reason.STORE_FULL)
        except OSError as error:
            if error.errno not in OUT_OF_SPACE:
                raise
            self._pass_unrecorded(step, intents, Reason.STORE_FULL)

    def _record(self, step: OpenStep, intents: Sequence[Intent], why_unsaved: Reason) -> None:
        # Objects get their ids first, since the changes of one operation must have consecutive seqs.
        for intent in intents:
            intent.change = self._identify(step, intent)
        writes: Writes = {}
        changes: list[Change] = []
        for intent in intents:
            if change := intent.change:
                change.seq, change.joined = self._store.tick(), bool(changes)
                if self._describe(step, intent, change, writes, why_unsaved):
                    changes.append(change)
                else:
                    intent.change = None
        if not changes:
            return
        changes[0].directory_mtimes = self._directory_mtimes(step, intents)
        if why_unsaved or self._may_use_reserve(step, intents):
            self._store.commit_urgently(writes, changes)
        else:
            self._store.tables.commit(writes, changes)

    def _identify(self, step: OpenStep, intent: Intent) -> Change | None:
        """A change that says which object and names the operation is about; None if it needs no record."""
        node, info = intent.node, intent.info
        unlinked = intent.unlinked and self._place(*intent.unlinked)
        linked = intent.linked and self._place(*intent.linked)
        intent.edit_run, intent.held_as = None, 0
        if node is None or info is None:
            if intent.oid in self._open:
                self._edit_runs.seal(intent.oid)
            intent.oid = intent.oid or self._store.tick()
            return Change(0, step.id, intent.oid, 0, intent.kind, None, None, linked)
        intent.oid = 0
        if node.parent is None and (seq := self._store.held.seq_of(info)):
            self.preimages.before_changing_a_held_inode(seq, intent, self._lock)
            return None
        if not info.st_nlink:
            return None  # Deleted while open: its contents were saved when it lost its last name.
        edit_run = self._open.get(node.oid)
        if edit_run and edit_run.node is node and not node.links:
            oid = node.oid
        elif unlinked and not node.links:
            oid = node.oid or self.identities.at(unlinked, node, info)
        elif not (oid := self.identities.of(node, info)):
            self._pass_unrecorded(step, [intent], Reason.NAMELESS)
            return None
        if (edit_run := self._open.get(oid)) and not self._edit_runs.continues(edit_run, step.id, info):
            self._edit_runs.seal(oid)
            edit_run = None
        intent.oid, intent.edit_run = oid, edit_run
        return Change(0, step.id, oid, 0, node.kind, None, unlinked, linked)

    def _place(self, directory: Node, name: bytes) -> Place:
        return directory.oid or self.identities.of_directory(directory), name

    def _describe(
        self, step: OpenStep, intent: Intent, change: Change, writes: Writes, why_unsaved: Reason
    ) -> bool:
        """Fills in what the object is, and saves what it will lose. False if there is nothing to say."""
        node, info, edit_run, tree = intent.node, intent.info, intent.edit_run, self._tree
        if node is None or info is None:
            if intent.returns:
                self._note_return(step, intent.returns, change, writes)
            return True
        kind, preimages = node.kind, self.preimages
        if kind == S_IFREG and (blocks := preimages.blocks_to_save(intent, info, edit_run)):
            change.why_unsaved = why_unsaved or (
                Reason.NONE if step.is_restore else preimages.chosen_gap(intent, info)
            )
            if not change.why_unsaved:
                change.before_blocks = preimages.save(
                    intent, node, info, change.seq, blocks[0], blocks[1], writes
                )
        elif edit_run and not change.unlinked and not change.linked:
            return False
        xattrs = None
        if edit_run:
            change.continues, change.wrote = True, edit_run.wrote
        else:
            xattrs = tree.xattrs(node)
        if kind == S_IFREG and (xattrs or not info.st_mode & 0o400):
            info = intent.info = tree.stat(node)  # A temporary chmod may have changed its ctime.
        change.before = meta_of(info, xattrs, tree.readlink(node) if kind == S_IFLNK else b"")
        if info.st_nlink > 1 and kind != S_IFDIR:
            writes[inode_key(node.id)] = id_value(change.oid)
            self.identities.knows_inodes = True
        return True

    def _note_return(self, step: OpenStep, deletion: Change, change: Change, writes: Writes) -> None:
        assert deletion.before is not None
        step.returns += 1
        if step.returns <= _RETURNS_COPIED and deletion.before.size <= _RETURN_COPIED_SIZE:
            deletion.before_blocks = self.preimages.copy_of_held(deletion, writes)
            writes[change_key(deletion.seq)] = encode(deletion)
        else:
            change.is_return = True
            writes[returned_key(deletion.seq)] = b"1"
            self._store.chunker.returned.add(deletion.seq)

    def _directory_mtimes(self, step: OpenStep, intents: Sequence[Intent]) -> dict[int, int] | None:
        found = None
        for intent in intents:
            for name in (intent.unlinked, intent.linked):
                if name and name[0].oid not in step.directories:
                    found = found or {}
                    found[name[0].oid] = mtime_of(self._tree.stat(name[0]))
        return found

    # After it

    def _done(self, step: OpenStep, intent: Intent) -> None:
        node, change, edit_run, before = intent.node, intent.change, intent.edit_run, intent.info
        assert node is not None
        if self.preimages.streamed:
            self.preimages.forget_stream(node)
        # With no event to wake the watcher, what a large restore adds to `changed` would pile up.
        is_watched = not step.is_restore or _may_raise_an_event(intent, node)
        if intent.unlinked and is_watched:
            self.changed.add(intent.unlinked)
        if intent.linked and is_watched:
            self.changed.add(intent.linked)
        if intent.linked and intent.unlinked and node.kind == S_IFDIR:
            self._edit_runs.directory_leases.clear()  # They were granted for the paths as they were.
        if change:
            record = step.record
            record.first, record.last = record.first or change.seq, change.seq
            if change.directory_mtimes:
                step.directories.update(change.directory_mtimes)
        if intent.unlinked and not intent.linked and before and (before.st_nlink < 2 or node.kind == S_IFDIR):
            self._open.pop(intent.oid, None)
            node.oid = intent.oid or node.oid
            return
        if change:
            edit_run = self._extend(step, intent, change, node)
        after = intent.after = intent.after or self._tree.stat(node)
        node.stamp = after.st_ctime_ns + after.st_size
        if is_watched:
            self.changed.add(node)
        if is_watched and step.is_restore:
            self.changed.add(version_key(node))
        if edit_run:
            node.oid, edit_run.node, edit_run.info = intent.oid, node, after
            edit_run.wrote |= intent.writes
            if intent.xattrs is not None:
                edit_run.xattrs = intent.xattrs

    def _extend(self, step: OpenStep, intent: Intent, change: Change, node: Node) -> EditRun:
        edit_run, before = intent.edit_run, change.before
        if edit_run is None:
            edit_run = self._open[change.oid] = EditRun(step.id, change, node, intent.info, before is None)
            # An inode that was moved back out of the store still holds the pre-image of its deletion, so its
            # blocks must be saved before they change.
            found = before or (intent.returns.before if intent.returns and change.is_return else None)
            if found and change.kind == S_IFREG and found.size:
                edit_run.size, edit_run.unsaved = found.size, [(0, block_count(found.size))]
            if before:
                edit_run.target, edit_run.xattrs = before.target, before.xattrs or None
            else:
                edit_run.target, edit_run.wrote = intent.target, True
                if change.kind == S_IFDIR:
                    step.directories.add(change.oid)  # A new directory has no earlier mtime to restore.
        edit_run.change = change
        if change.before_blocks:
            block_ranges.take(edit_run.unsaved, change.before_blocks.first, change.before_blocks.end)
        elif change.why_unsaved:
            edit_run.unsaved = []
        return edit_run

    def _retract(self, intents: Sequence[Intent]) -> None:
        self._retract_changes([intent.change for intent in intents if intent.change])
        for intent in intents:
            if intent.held_as in self._store.held.files and intent.node and intent.info:
                self._unhold(intent.held_as, intent.node, intent.info)

    def _retract_changes(self, changes: list[Change]) -> None:
        self.identities.retract(changes)
        with contextlib.suppress(OSError):
            self._store.commit_staged()

    def _unhold(self, seq: int, node: Node, before: Stat) -> None:
        """Removes the store's hard link to a file that a failed rename was to replace.

        Linking changed its ctime, which must not look like an edit underneath the mount.
        """
        self._store.held.let_go(seq)
        self._store.held.unlink(seq)
        after = self._tree.stat(node)
        node.stamp = after.st_ctime_ns + after.st_size
        self._tree.on_restamp(node, before, after)
