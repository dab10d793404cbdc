"""Makes every change to the real directory, for a system call or for a restore.

Each one passes the gate first.
"""

import errno
import os
import time
from functools import partial
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE, S_ISGID, S_ISUID, S_IXGRP

from cowfs.capture.deferred import Deferred
from cowfs.capture.gate import Gate
from cowfs.capture.intents import EVERYTHING, Intent, Name
from cowfs.capture.privileges import RestoreLimits
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.linux import libc, served_user
from cowfs.store.chunks import Unavailable
from cowfs.store.held import CannotHold
from cowfs.store.records import FIRST_IMAGINED_ID
from cowfs.store.store import Store
from cowfs.tree.hidden_names import HiddenNames
from cowfs.tree.nodes import KIND_MASK, PATH, WRITE, Node, Tree, stale

Time = tuple[int, int]
OMIT: Time = (0, libc.UTIME_OMIT)
_CREATE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_NO_NAME = b"/"
_RMDIR_RETRY_SECONDS = 0.002


def without_privileges(mode: int) -> int:
    """As the kernel's `setattr_should_drop_suidgid`: setgid without group execute is no privilege."""
    return mode & ~(S_ISUID | (S_ISGID if mode & S_IXGRP else 0))


def create_entry(directory: int, name: bytes, kind: int, bits: int, rdev: int, target: bytes) -> int:
    """Returns a descriptor for a regular file, and otherwise -1."""
    if kind == S_IFREG:
        return os.open(name, _CREATE_FLAGS, bits, dir_fd=directory)
    if kind == S_IFDIR:
        os.mkdir(name, bits, dir_fd=directory)
    elif kind == S_IFLNK:
        os.symlink(target, name, dir_fd=directory)
    else:
        os.mknod(name, kind | bits, rdev, dir_fd=directory)
    return -1


class Editor:
    """The filesystem operations that change something.

    Callers hold the gate's lock. A method that raises `Deferred` has done nothing.
    """

    def __init__(self, store: Store, tree: Tree, gate: Gate) -> None:
        self._store = store
        self._held = store.held
        self._tree = tree
        self._gate = gate
        self._hidden_names = HiddenNames(tree)
        self.changed = gate.changed
        self._limits = RestoreLimits(user) if (user := served_user.user()) else None

    def _require_free(self, parent: Node, name: bytes) -> None:
        """Raises if the name exists.

        This must precede the record: after a kill, recovery would take an existing file for the one that the
        operation made.
        """
        if os.access(name, os.F_OK, dir_fd=self._tree.fd(parent), follow_symlinks=False):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))

    def make(
        self,
        step: OpenStep,
        parent: Node,
        name: bytes,
        mode: int,
        rdev: int = 0,
        target: bytes = b"",
        owner: tuple[int, int] | None = None,
        oid: int = 0,
    ) -> tuple[Node, os.stat_result]:
        """Makes a file, directory, symlink or special file. A gid of -1 in `owner` is left as it comes."""
        tree = self._tree
        kind = mode & KIND_MASK
        oid = oid if oid < FIRST_IMAGINED_ID else 0  # A file that comes from a fork is a new object.
        intent = Intent(kind, None, None, None, None, (parent, name), False, oid, target=target)
        self._require_free(parent, name)
        if self._limits and step.is_restore:
            self._limits.check_new(mode)
        # Until it has its owner, a new file must not be setuid to the daemon's user.
        bits = mode & (0o1777 if owner else 0o7777)
        with self._gate.admit(step, intent):
            try:
                fd = create_entry(tree.fd(parent), name, kind, bits, rdev, target)
            except PermissionError:
                fd = tree.with_access(
                    parent, lambda: create_entry(tree.fd(parent), name, kind, bits, rdev, target)
                )
            if fd < 0:
                node, info = tree.lookup(parent, name)
                if node.kind != kind:
                    # Another file has taken the name underneath the mount, and must not be chowned.
                    raise stale()
            else:
                info = os.fstat(fd)
                node = tree.enter(parent, name, info)
                tree.keep(node, fd, WRITE)
            intent.node, intent.after = node, info
            if owner:
                try:
                    os.chown(tree.handle(node), *owner)
                    if mode & (S_ISUID | S_ISGID) and kind != S_IFDIR:
                        os.chmod(tree.handle(node), S_IMODE(info.st_mode) | mode & 0o6000)
                finally:
                    info = intent.after = tree.stat(node)
        return node, info

    def bring_back(
        self, step: OpenStep, seq: int, parent: Node, name: bytes, oid: int
    ) -> tuple[Node, os.stat_result] | None:
        """Moves back the inode that change `seq` holds. None, with nothing done, if it must be copied."""
        held, tree = self._held, self._tree
        deletion = self._store.change(seq) if seq in held.files else None
        record = self._store.object(oid) if deletion and deletion.oid == oid and deletion.unlinked else None
        if (
            not deletion
            or not record
            or record.last != seq
            or record.names
            or not held.revert_writes(deletion)
        ):
            return None
        intent = Intent(S_IFREG, None, None, linked=(parent, name), oid=oid, returns=deletion)
        self._require_free(parent, name)
        try:
            info = held.as_found(deletion)
            with self._gate.admit(step, intent):
                held.move_out(seq, tree.fd(parent), name, info)
                intent.node, intent.after = tree.lookup(parent, name)
                if deletion.before and deletion.before.xattrs != {}:
                    intent.xattrs = tree.xattrs(intent.node)
        except (CannotHold, Unavailable):
            return None
        return intent.node, intent.after

    def make_nameless(
        self, parent: Node, mode: int, owner: tuple[int, int] | None
    ) -> tuple[Node, os.stat_result]:
        """For O_TMPFILE. Until it is linked, the file is no part of any state, so nothing is recorded."""
        tree = self._tree
        flags = os.O_TMPFILE | os.O_RDWR
        fd = tree.retrying(parent, lambda: os.open(".", flags, mode & 0o777, dir_fd=tree.fd(parent)))
        try:
            if owner:
                os.chown(fd, *owner)
            if mode & 0o7000:
                os.chmod(fd, S_IMODE(os.fstat(fd).st_mode) | mode & 0o7000)
            info = os.fstat(fd)
        except OSError:
            os.close(fd)
            raise
        # Enter it under a dummy name for a moment, which retires any node that had this inode number before.
        node = tree.enter(parent, _NO_NAME, info)
        tree.keep(node, fd, WRITE)
        tree.detach(parent, _NO_NAME)
        tree.pin(node)
        return node, info

    def link(self, step: OpenStep, node: Node, parent: Node, name: bytes) -> os.stat_result:
        tree = self._tree
        source = b"/proc/self/fd/%d"
        info = self._current(node)
        # History records an O_TMPFILE file as created by its first link.
        intent = Intent(node.kind, node if info.st_nlink else None, info, linked=(parent, name))
        self._require_free(parent, name)
        with self._gate.admit(step, intent):
            tree.retrying(
                parent,
                lambda: os.link(
                    source % tree.fd(node), name, dst_dir_fd=tree.fd(parent), follow_symlinks=True
                ),
            )
            if parent.children and name in parent.children:
                tree.lost_underneath(parent, name, keep_parent=True)
            tree.attach(node, parent, name)
            intent.node, intent.after = node, tree.stat(node)
            if not info.st_nlink:
                intent.xattrs = tree.xattrs(node)
                tree.unpin(node)
        return intent.after

    def remove(self, step: OpenStep, parent: Node, name: bytes, directory: bool) -> Node:
        """Unlinks, or with `directory` removes a directory."""
        tree = self._tree
        # The file may be open through the mount, and cannot be reached again once it has no name.
        node, info = tree.opened(parent, name)
        if (node.kind == S_IFDIR) != directory:
            raise stale()
        if directory and self._hidden_names.are_about_to_go(node):
            raise Deferred(partial(time.sleep, _RMDIR_RETRY_SECONDS))
        intent = Intent(node.kind, node, info, EVERYTHING, (parent, name), None, True)
        try:
            with self._gate.admit(step, intent):
                if intent.held_as:
                    self._held.move_in(intent.held_as, tree.fd(parent), name, info)
                else:
                    unname = os.rmdir if directory else os.unlink
                    tree.retrying(parent, lambda: unname(name, dir_fd=tree.fd(parent)))
                tree.detach(parent, name)
        except CannotHold:
            self._gate.preimages.could_not_hold(parent)
            return self.remove(step, parent, name, directory)
        self._lost_a_name(step, node)
        return node

    def _lost_a_name(self, step: OpenStep, node: Node) -> None:
        if not node.lookups:
            self._tree.prune(node)
        elif (step.is_restore or node.parent) and node.fd >= 0 and not self._tree.is_local(node):
            # On a network filesystem, an open descriptor leaves a hidden name that would fail an rmdir. The
            # kernel will not forget this node soon if it has another name or a restore is running, so close
            # it now. A restore has pinned the files that programs have open.
            self._tree.close_unless_pinned(node)
        elif node.parent is None:
            self._tree.pin(node)

    def rename(
        self, step: OpenStep, parent: Node, name: bytes, new_parent: Node, new_name: bytes, flags: int = 0
    ) -> None:
        tree = self._tree
        if flags & ~(libc.RENAME_NOREPLACE | libc.RENAME_EXCHANGE):
            raise OSError(errno.EINVAL, "unsupported rename flags")
        node, info = tree.lookup(parent, name)
        old, new = (parent, name), (new_parent, new_name)
        intents = [Intent(node.kind, node, info, None, old, new)]
        exchange = bool(flags & libc.RENAME_EXCHANGE)
        try:
            other, other_info = tree.opened(new_parent, new_name)
        except FileNotFoundError:
            other = None
        else:
            if flags & libc.RENAME_NOREPLACE:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            if other is node:
                return
            if exchange:
                intents.insert(0, Intent(other_info.st_mode & KIND_MASK, other, other_info, None, new, old))
            else:
                intents.insert(
                    0, Intent(other_info.st_mode & KIND_MASK, other, other_info, EVERYTHING, new, None, True)
                )
        try:
            with self._gate.admit(step, *intents):
                if intents[0].held_as:
                    self._held.link_in(intents[0].held_as, tree.fd(new_parent), new_name, other_info)
                try:
                    self._move(old, new, flags)
                except PermissionError:
                    self._move_with_access(node, old, new, flags)
                tree.detach(parent, name)
                if other:
                    tree.detach(new_parent, new_name)
                tree.attach(node, new_parent, new_name)
                if other and exchange:
                    tree.attach(other, parent, name)
        except CannotHold:
            self._gate.preimages.could_not_hold(new_parent)
            return self.rename(step, parent, name, new_parent, new_name, flags)
        if other and not exchange:
            self._lost_a_name(step, other)

    def _move(self, old: Name, new: Name, flags: int) -> None:
        fd = self._tree.fd
        if flags:
            libc.renameat2(fd(old[0]), old[1], fd(new[0]), new[1], flags)
        else:
            os.rename(old[1], new[1], src_dir_fd=fd(old[0]), dst_dir_fd=fd(new[0]))

    def _move_with_access(self, node: Node, old: Name, new: Name, flags: int) -> None:
        # A directory that changes parent must itself be writable, for its "..".
        moves_out = node.kind == S_IFDIR and old[0] is not new[0]
        move = partial(self._move, old, new, flags)
        for each in [node] * moves_out + [new[0], old[0]]:
            move = partial(self._tree.retrying, each, move)
        move()

    def _current(self, node: Node, access: int = PATH) -> os.stat_result:
        info = os.fstat(self._tree.fd(node, access))
        if node.stamp != info.st_ctime_ns + info.st_size:
            self._tree.notice_change(node, info)
        return info

    def write(
        self,
        step: OpenStep,
        node: Node,
        offset: int,
        data: bytes | memoryview,
        append: bool = False,
        drop_privileges: bool = False,
    ) -> int:
        info = self._current(node, WRITE)
        if self._limits and step.is_restore:
            self._limits.check_contents(info, self._tree.handle(node))
        if append and node.end_has_moved:
            # The kernel appends at the size that it last knew, which is wrong if the file changed underneath
            # the mount. The offset is corrected only then, because a write with RWF_NOAPPEND also carries
            # O_APPEND.
            node.end_has_moved = offset != info.st_size
            if node.end_has_moved:
                offset = info.st_size
                self._tree.outdated.add(node)
        with self._gate.admit(step, Intent(S_IFREG, node, info, (offset, offset + len(data)), writes=True)):
            if drop_privileges and info.st_mode & 0o6000 and without_privileges(info.st_mode) != info.st_mode:
                self._drop_privileges(node, info)
            return os.pwrite(self._tree.fd(node, WRITE), data, offset)

    def _drop_privileges(self, node: Node, info: os.stat_result) -> None:
        # Only the owner or root may chmod; for any other daemon the real filesystem drops the bits itself.
        if os.geteuid() in (0, info.st_uid):
            os.chmod(self._tree.handle(node), S_IMODE(without_privileges(info.st_mode)))
            self._tree.outdated.add(node)

    def set_attributes(
        self,
        step: OpenStep,
        node: Node,
        mode: int | None = None,
        uid: int = -1,
        gid: int = -1,
        size: int | None = None,
        atime: Time = OMIT,
        mtime: Time = OMIT,
        drop_privileges: bool = False,
    ) -> os.stat_result:
        tree = self._tree
        info = self._current(node, PATH if size is None else WRITE)
        if self._limits and step.is_restore:
            if size is not None:
                self._limits.check_contents(info, tree.handle(node))
            if mode is not None or (uid, gid) != (-1, -1):
                self._limits.check_owner_and_mode(info, tree.handle(node), mode, (uid, gid) != (-1, -1))
        intent = Intent(node.kind, node, info, None if size is None else (size, EVERYTHING[1]), mode=mode)
        intent.writes = size is not None or (node.kind == S_IFDIR and mtime != OMIT)
        with self._gate.admit(step, intent):
            if drop_privileges and node.kind != S_IFDIR and without_privileges(info.st_mode) != info.st_mode:
                self._drop_privileges(node, info)
            if uid != -1 or gid != -1:
                os.chown(tree.handle(node), uid, gid)
            if mode is not None:
                os.chmod(tree.handle(node), S_IMODE(mode))
            if size is not None:
                os.ftruncate(tree.fd(node, WRITE), size)
            if atime != OMIT or mtime != OMIT:
                libc.set_times(tree.handle(node), atime, mtime)
        assert intent.after is not None
        return intent.after

    def allocate(
        self, step: OpenStep, node: Node, mode: int, offset: int, length: int, drop_privileges: bool = False
    ) -> None:
        if mode & ~(libc.FALLOC_KEEP_SIZE | libc.FALLOC_PUNCH_HOLE | libc.FALLOC_ZERO_RANGE):
            raise OSError(errno.EOPNOTSUPP, "unsupported fallocate mode")
        info = self._current(node, WRITE)
        if self._limits and step.is_restore:
            self._limits.check_contents(info, self._tree.handle(node))
        destroys = (offset, offset + length) if mode & ~libc.FALLOC_KEEP_SIZE else None
        with self._gate.admit(step, Intent(S_IFREG, node, info, destroys, writes=True)):
            if drop_privileges and without_privileges(info.st_mode) != info.st_mode:
                self._drop_privileges(node, info)
            libc.fallocate(self._tree.fd(node, WRITE), mode, offset, length)

    def set_xattr(self, step: OpenStep, node: Node, key: bytes, value: bytes | None, flags: int = 0) -> None:
        """A value of None removes the attribute."""
        info = self._current(node)
        if self._limits and step.is_restore:
            self._limits.check_xattr(info, self._tree.handle(node), key, value)
        intent = Intent(node.kind, node, info)

        def change() -> None:
            if value is None:
                os.removexattr(self._tree.handle(node), key)
            else:
                os.setxattr(self._tree.handle(node), key, value, flags)

        with self._gate.admit(step, intent):
            self._tree.retrying(node, change)
            intent.xattrs = self._tree.xattrs(node)
