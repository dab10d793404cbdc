"""Carries out the actions of a plan. Every write goes through the editor, so its pre-image is saved."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence
from functools import partial
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE
from typing import Literal

import msgspec

from cowfs.capture import privileges
from cowfs.capture.deferred import run_with_lock
from cowfs.capture.editor import OMIT, Time
from cowfs.capture.file_writer import fill_new_file, write_at
from cowfs.capture.intents import Failure
from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.errors import CowfsError
from cowfs.history.live import LiveEntry
from cowfs.history.reader import Reader, add_gap
from cowfs.history.versions import Content, Version
from cowfs.linux import libc
from cowfs.restore.applying.batches import TreeRestorer
from cowfs.restore.applying.open_files import pin_open_files
from cowfs.restore.plan import Action, Folder, Plan
from cowfs.restore.planning.mtimes import fresh_times
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import BLOCK, SPARE_PREFIX, Gaps, Meta, meta_of
from cowfs.tree.nodes import Node, stamp_of

_SECOND = 10**9
_MOST_EDIT_RUNS = 1024


class Applier:
    """Applies one plan. An action that fails is noted in `failed` and `failures`, and the others go on."""

    def __init__(
        self,
        reader: Reader,
        recorder: Recorder,
        step: OpenStep,
        keep_times: bool,
        touched: list[Touched],
    ) -> None:
        self._reader = reader
        self._live = reader.live
        self._tree = reader.live.tree
        self._recorder = recorder
        self._editor = recorder.editor
        self._lock = recorder.lock
        self._step = step
        self._keep_times = keep_times
        self._times: dict[Action, int] = {}
        # The files that are yet to be moved or removed, by their present directory and name.
        self._leaving: dict[tuple[Node, bytes], LiveEntry] = {}
        self._temporary_names: dict[
            LiveEntry, bytes
        ] = {}  # the temporary name of each file that was moved aside
        self._new_directories: dict[Folder, Node] = {}
        self._made: dict[int, Node] = {}  # the created files by object id, for their other hard links
        self._named_before: dict[int, bool] = {}  # by object id
        self._rewritten: set[Node] = set()
        self.failed: set[Action] = set()
        self.failed_objects: set[int] = set()  # the files of deleted trees that could not be restored
        self.failures: list[Problem] = []
        self.gaps: Gaps = {}  # the failures that are due to contents missing from the store
        self.tree_roots: set[Node] = set()  # the directories that were filled in batches
        self._touched = touched

    def apply(
        self, plan: Plan, directory_mtimes: dict[int, int], progress: Callable[[int, int], None]
    ) -> None:
        """Removes files, creates and moves files, removes directories, and then sets directories' attributes.

        That order frees names and disk space first, and keeps a read-only directory writable until it is
        full.
        """
        actions = plan.actions
        pin_open_files(self._recorder)
        self._times = {} if self._keep_times else fresh_times(self._reader.versions, plan)
        removals = [action for action in actions if action.removes]
        for action in actions:
            for entry in (*action.displaced, action.current):
                if entry and (
                    entry is not action.current or action.removes or action.goal or action.recreates
                ):
                    self._leaving[entry.parent, entry.name] = entry
        # A file that another action links to is removed last, as it may be the only name left of that inode.
        links = {action.link_to for action in actions}
        early = [
            a
            for a in removals
            if a.current and a.current.node.kind != S_IFDIR and a.current.node not in links
        ]
        done, total = 0, len(actions) + len(plan.trees)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, total)

        for stage, chosen in (self._clear, early), (self._place, [a for a in actions if not a.removes]):
            for action in chosen:
                self._attempt(stage, action)
                self._limit_edit_runs()
                advance(1)
        for action, entry in self._still_to_remove(actions):
            if action not in self.failed:
                self._attempt(lambda _: self._remove(entry), action)  # noqa: B023
            if action.removes and entry is action.current:
                advance(1)
        self._restore_names()
        for oid, top in plan.tree_roots.items():
            self._restore_tree(plan, oid, top, advance)
        for action in reversed(actions):
            if action.target and action.target.kind == S_IFDIR and action not in self.failed:
                self._attempt(lambda action: self._finish_directory(action, directory_mtimes), action)
        for action in plan.retimed:
            self._attempt(self._place, action)
        if self._keep_times:
            self._live.forget_directories()
            refilled = plan.trees.contents.keys() - plan.trees.tops
            for oid in directory_mtimes.keys() - refilled:
                self._set_directory_time(oid, directory_mtimes[oid])

    def _limit_edit_runs(self) -> None:
        """Seals the edit runs of finished files, each of which takes over a kilobyte while it is open."""
        edit_runs = self._recorder.edit_runs
        if len(edit_runs.open) > _MOST_EDIT_RUNS:
            with self._lock:
                edit_runs.seal_all()

    def _attempt(self, stage: Callable[[Action], None], action: Action) -> None:
        try:
            stage(action)
        except (OSError, Unavailable, CowfsError) as error:
            self.failed.add(action)
            self._fail(action.path, error)

    def _fail(self, path: bytes, error: Failure) -> None:
        if not isinstance(error, OSError):
            add_gap(self.gaps, error.reason if isinstance(error, Unavailable) else str(error), 1, [path])
        self.failures.append(Problem.from_error(path, error))

    def _restore_tree(self, plan: Plan, oid: int, top: Action, advance: Callable[[int], None]) -> None:
        """Restores the contents of a deleted tree into its root directory, which `top` has just created."""
        node, trees = top.folder and self._node_of(top.folder), plan.trees
        try:
            if not node or not top.target:
                raise OSError(errno.ENOENT, "its directory could not be made")
            self.tree_roots.add(node)
            # The directory's attributes are set first. Otherwise its files would inherit a default ACL that
            # it has itself only just inherited from its parent.
            self._set_attributes(node, top.target.meta, top.target.meta.mtime)
            failures = TreeRestorer(self._recorder, self._live, self._step, trees, self._touched).fill(
                oid, node, advance
            )
        except OSError as error:
            failures = {gone.oid: error for _, gone in trees.beneath(oid, top.path)}
        self.failed_objects.update(failures)
        for path, gone in trees.beneath(oid, top.path) if failures else ():
            if gone.oid in failures:
                self._fail(path, failures[gone.oid])

    def _note(
        self, directory: Node, name: bytes, event: Literal["created", "deleted", "modified"], node: Node
    ) -> None:
        """Notes a changed name, so that the kernel's caches are refreshed after the restore."""
        self._touched.append(Touched(directory, name, event, node))

    # Names

    def _node_of(self, folder: Folder) -> Node | None:
        """None for a directory that the plan creates, until that has succeeded."""
        return folder.node or self._new_directories.get(folder)

    def _name_now(self, entry: LiveEntry) -> bytes:
        return self._temporary_names.get(entry, entry.name)

    def _verify(self, entry: LiveEntry) -> None:
        """Raises if the file was changed underneath the mount after planning. Call it with the lock held."""
        node, info = self._tree.lookup(entry.parent, self._name_now(entry))
        was = entry.info
        if node is not entry.node or (
            node.kind == S_IFREG
            and node not in self._rewritten
            and stamp_of(info) != stamp_of(was)
            and (info.st_mtime_ns, info.st_size) != (was.st_mtime_ns, was.st_size)
        ):
            raise OSError(errno.EBUSY, "it changed underneath the mount during the restore")

    def _remove(self, entry: LiveEntry) -> None:
        name = self._name_now(entry)

        def remove() -> None:
            self._verify(entry)
            self._editor.remove(self._step, entry.parent, name, entry.node.kind == S_IFDIR)
            self._note(entry.parent, entry.name, "deleted", entry.node)

        run_with_lock(self._lock, remove)
        self._temporary_names.pop(entry, None)
        del self._leaving[entry.parent, name]

    def _clear(self, action: Action) -> None:
        for entry in self._to_remove(action):
            self._remove(entry)

    def _to_remove(self, action: Action) -> list[LiveEntry]:
        """The files that the action must remove and that are still there."""
        entries = (*action.displaced, action.going)
        return [
            each
            for each in entries
            if each and self._leaving.get((each.parent, self._name_now(each))) is each
        ]

    def _still_to_remove(self, actions: Sequence[Action]) -> list[tuple[Action, LiveEntry]]:
        """Children come first, by present path: an action may empty a directory that another removes."""
        owners = {entry: action for action in actions for entry in self._to_remove(action)}
        entries = sorted(
            owners, key=lambda each: self._live.path(each.parent, self._name_now(each)), reverse=True
        )
        return [(owners[entry], entry) for entry in entries]

    def _rename(self, entry: LiveEntry, parent: Node, name: bytes, over: LiveEntry | None = None) -> None:
        old_name = self._name_now(entry)

        def rename() -> None:
            for each in (entry, over):
                if each:
                    self._verify(each)
            flags = 0 if over else libc.RENAME_NOREPLACE
            try:
                self._editor.rename(self._step, entry.parent, old_name, parent, name, flags)
            except OSError as error:
                # Network and shared filesystems may not know the flag.
                if error.errno != errno.EINVAL or not flags:
                    raise
                self._editor.rename(self._step, entry.parent, old_name, parent, name)
            if over:
                self._note(parent, name, "modified", over.node)

        run_with_lock(self._lock, rename)
        self._leaving.pop((entry.parent, old_name), None)
        self._temporary_names.pop(entry, None)
        if over:
            del self._leaving[parent, name]

    def _temporary_name(self) -> bytes:
        return SPARE_PREFIX + os.urandom(8).hex().encode()

    def _move_aside(self, entry: LiveEntry) -> None:
        """Gives a temporary name to a file that will move or go later, because another needs its name now."""
        spare = self._temporary_name()
        self._rename(entry, entry.parent, spare)
        self._temporary_names[entry] = spare
        self._leaving[entry.parent, spare] = entry

    def _restore_names(self) -> None:
        """Gives its name back to each file that was moved aside, and then could not be moved or removed."""
        for entry, spare in list(self._temporary_names.items()):
            name = entry.name
            try:
                self._rename(entry, entry.parent, name)
            except OSError:
                path = self._live.path(entry.parent, spare)
                self.failures.append(
                    Problem(
                        path,
                        Code.SYSTEM_ERROR,
                        f"this was {os.fsdecode(name)}, and could not be moved or removed",
                    )
                )
                name = spare
            self._note(entry.parent, name, "created", entry.node)

    def _place(self, action: Action) -> None:
        """Gives the action's file its name, contents and attributes, by rewriting, moving or creating it."""
        entry, target = action.current, action.target
        if entry and not action.recreates and not action.goal:
            if target and target.kind != S_IFDIR:
                self._bring_to_state(action, entry, target)
            return
        assert action.destination is not None
        parent, name = self._node_of(action.destination[0]), action.destination[1]
        if parent is None:
            raise OSError(errno.ENOENT, "its directory could not be made")
        occupant = self._leaving.get((parent, name))
        is_replaced = occupant is not None and (occupant is entry or occupant in action.displaced)
        if occupant and (not is_replaced or S_IFDIR in (occupant.node.kind, action.file_kind)):
            self._move_aside(occupant)
            occupant = None
        if entry and not action.recreates:
            if target and target.kind != S_IFDIR:
                self._bring_to_state(action, entry, target)
            if occupant and occupant.node is entry.node:
                # A rename between two names of one file does nothing.
                del self._leaving[parent, name]
                self._remove(entry)
                return
            self._rename(entry, parent, name, occupant)
            self._note(entry.parent, entry.name, "deleted", entry.node)
            self._note(parent, name, "created", entry.node)
        elif occupant is None:
            self._create(action, parent, name, announce=True)
        else:
            # The file in the way stays whole until its replacement is.
            made = self._create(action, parent, self._temporary_name(), announce=False)
            if made.node is occupant.node:
                del self._leaving[parent, name]
                self._discard(made)
                return
            try:
                self._rename(made, parent, name, occupant)
            except OSError:
                self._discard(made)
                raise
            self._note(parent, name, "created", made.node)

    def _discard(self, entry: LiveEntry) -> None:
        with contextlib.suppress(OSError):
            run_with_lock(
                self._lock, lambda: self._editor.remove(self._step, entry.parent, entry.name, False)
            )

    # Contents and attributes

    def _create(self, action: Action, parent: Node, name: bytes, announce: bool) -> LiveEntry:
        """Creates the file as a hard link, by moving it out of the store, or by writing it anew."""
        target, editor, step = action.target, self._editor, self._step
        assert target is not None
        meta, oid = target.meta, target.oid
        other_name = action.link_to or (self._made.get(oid) if oid and meta.nlink > 1 else None)
        is_alive = other_name is None and oid and self._had_names(oid) and self._live.locate(oid)
        held = action.content.held if action.content and not other_name and not is_alive else 0
        if other_name:
            run_with_lock(self._lock, lambda: editor.link(step, other_name, parent, name))
        with self._lock:
            returned = editor.bring_back(step, held, parent, name, oid) if held else None
            if other_name:
                node, info = other_name, self._tree.stat(other_name)
                if self._tree.id_of(info) != node.id:
                    # Overlayfs copies a file up to link it, and a file that had other names then gets a new
                    # inode number.
                    node, info = self._tree.lookup(parent, name)
                    self._live.hold(node)
            else:
                # Only the owner has access while it is being written. Its real mode is set last.
                mode = target.kind | (0o700 if target.kind == S_IFDIR else S_IMODE(meta.mode) & 0o700 | 0o600)
                node, info = returned or editor.make(
                    step, parent, name, mode, meta.rdev, meta.target, None, 0 if is_alive else oid
                )
                self._live.hold(node)
                self._rewritten.add(node)
                node.end_has_moved = True
            if announce:
                self._note(parent, name, "created", node)
        entry = LiveEntry(parent, name, node, info)
        if action.folder:
            self._new_directories[action.folder] = node
        elif other_name is None:
            try:
                if target.kind == S_IFREG and action.content and not returned:
                    self._fill(node, action.content, meta.sparse)
                self._set_attributes(node, meta, self._times.get(action, meta.mtime))
            except (OSError, Unavailable):
                self._discard(entry)
                raise
            self._made[oid] = node
        elif action.present:
            self._bring_to_state(action, entry, target)
        return entry

    def _had_names(self, oid: int) -> bool:
        """Whether the object had a name before this restore created any for it."""
        if oid not in self._named_before:
            self._named_before[oid] = bool(self._reader.chains.object(oid, keep=False).names)
        return self._named_before[oid]

    def _fill(self, node: Node, content: Content, sparse: bool) -> None:
        versions = self._reader.versions
        numbers = versions.data_blocks(content) if sparse else range(-(-content.size // BLOCK))
        blocks = ((number, versions.block(content, number)) for number in numbers)
        fill_new_file(partial(self._write, node), partial(self._truncate, node), blocks, content.size, sparse)

    def _write(self, node: Node, data: bytes, offset: int) -> int:
        return run_with_lock(self._lock, lambda: self._editor.write(self._step, node, offset, data))

    def _truncate(self, node: Node, size: int) -> None:
        run_with_lock(self._lock, lambda: self._editor.set_attributes(self._step, node, size=size))

    def _bring_to_state(self, action: Action, entry: LiveEntry, target: Version) -> None:
        """Gives an existing file the contents and attributes of `target`."""
        node = entry.node
        if node in self._rewritten:
            return  # It was already restored through another of its hard links.
        with self._lock:
            self._verify(entry)
            self._rewritten.add(node)
            node.end_has_moved = True
            self._note(entry.parent, entry.name, "modified", node)
        if action.content:
            self._rewrite(node, action.content, action.blocks, target.meta.sparse)
        self._set_attributes(node, target.meta, self._times.get(action, target.meta.mtime))

    def _rewrite(self, node: Node, content: Content, blocks: Sequence[int], sparse: bool) -> None:
        """Writes `blocks` in place, so that open descriptors, mappings and hard links see the restored
        contents.
        """
        versions = self._reader.versions
        for number in blocks:
            versions.block(content, number)  # A damaged chunk must show before the first byte is overwritten.
        with self._lock:
            size = self._tree.stat(node).st_size
        if content.size > size and not sparse:
            self._reserve(node, size, content.size - size)
        for number in blocks:
            data, offset = versions.block(content, number), number * BLOCK
            punched = sparse and self._allocate(
                node, libc.FALLOC_PUNCH_HOLE | libc.FALLOC_KEEP_SIZE, offset, BLOCK
            )
            write_at(partial(self._write, node), offset, data, punched)
        with self._lock:
            size = self._tree.stat(node).st_size
        if size != content.size:
            self._truncate(node, content.size)

    def _reserve(self, node: Node, offset: int, length: int) -> None:
        """Allocates the space that the file grows by, so that a full disk cannot leave it half rewritten."""
        try:
            self._allocate(node, libc.FALLOC_KEEP_SIZE, offset, length)
        except OSError:
            self._truncate(node, offset)
            raise

    def _allocate(self, node: Node, mode: int, offset: int, length: int) -> bool:
        """Calls fallocate. Returns False if the filesystem does not support that mode."""
        try:
            run_with_lock(self._lock, lambda: self._editor.allocate(self._step, node, mode, offset, length))
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return False
        return True

    def _set_attributes(self, node: Node, wanted: Meta, mtime: int) -> None:
        run_with_lock(self._lock, lambda: self._change_attributes(node, wanted, mtime))

    def _has_already(self, node: Node, wanted: Meta) -> bool:
        """Whether the file has that owner, mode and xattrs, as a deleted inode that was moved back does."""
        info = self._tree.stat(node)
        is_same = (info.st_mode, info.st_uid, info.st_gid) == (wanted.mode, wanted.uid, wanted.gid)
        return is_same and wanted.xattrs in (None, self._tree.xattrs(node))

    def _change_attributes(self, node: Node, wanted: Meta, mtime: int) -> None:
        editor, step = self._editor, self._step
        present = meta_of(self._tree.stat(node), None)
        if (allowed := privileges.restorable(wanted)) != wanted and not self._has_already(node, wanted):
            if (
                failure := Problem(self._tree.path(node), Code.OWNER_NOT_RESTORED, privileges.WITHHELD)
            ) not in self.failures:
                self.failures.append(failure)
            wanted = allowed
        if (present.uid, present.gid) != (wanted.uid, wanted.gid):
            # The owner is set first, because a chown clears capabilities and setuid bits.
            try:
                editor.set_attributes(step, node, uid=wanted.uid, gid=wanted.gid)
            except PermissionError:
                reason = f"restored, but only root can give it back to {wanted.uid}:{wanted.gid}"
                self.failures.append(Problem(self._tree.path(node), Code.OWNER_NOT_RESTORED, reason))
                wanted = msgspec.structs.replace(wanted, mode=wanted.mode & ~0o6000)
            present.mode = -1
        if wanted.xattrs is not None and (xattrs := self._tree.xattrs(node)) != wanted.xattrs:
            for key in xattrs.keys() | wanted.xattrs.keys():
                # A security module labels every new file, and will not have the label removed.
                if xattrs.get(key) != wanted.xattrs.get(key) and (
                    key in wanted.xattrs or key != b"security.selinux"
                ):
                    editor.set_xattr(step, node, key, wanted.xattrs.get(key))
            present.mode = -1
        mode = None if present.mode == wanted.mode or node.kind == S_IFLNK else wanted.mode
        when: Time = OMIT if present.mtime == mtime else divmod(mtime, _SECOND)
        if mode is not None or when != OMIT:
            editor.set_attributes(step, node, mode=mode, mtime=when)

    def _finish_directory(self, action: Action, directory_mtimes: dict[int, int]) -> None:
        target = action.target
        node = action.current.node if action.current else None
        if action.folder:
            node = self._node_of(action.folder)
        assert target is not None and node is not None
        mtime = directory_mtimes.get(target.oid, target.meta.mtime) if action.folder else target.meta.mtime
        self._set_attributes(node, target.meta, mtime)
        self._note(node.parent or node, node.name or b".", "modified", node)

    def _set_directory_time(self, oid: int, mtime: int) -> None:
        if node := self._live.directory_or_successor(oid):
            with self._lock, contextlib.suppress(OSError):
                if self._tree.stat(node).st_mtime_ns != mtime:
                    self._editor.set_attributes(self._step, node, mtime=divmod(mtime, _SECOND))
                    self._note(node.parent or node, node.name or b".", "modified", node)
