"""Every change to the real directory, for a system call or a restore. Each passes the gate."""

import errno
import os
import time
from collections.abc import Callable
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE, S_ISGID, S_ISUID, S_IXGRP

from cowfs.capture.gate import EVERYTHING, Gate
from cowfs.capture.intents import Intent
from cowfs.capture.ledger import OpenStep
from cowfs.linux import libc
from cowfs.store.records import Xattrs
from cowfs.store.store import Store
from cowfs.tree.nodes import KIND_MASK, WRITE, Node, Tree, stale, stamp_of

Time = tuple[int, int]
OMIT: Time = (0, libc.UTIME_OMIT)
_CREATE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_NO_BYTES = (2**63, 2**63)
_NO_NAME = b"/"


def without_privileges(mode: int) -> int:
    """As the kernel's `setattr_should_drop_suidgid`: setgid without group execute is no privilege."""
    return mode & ~(S_ISUID | (S_ISGID if mode & S_IXGRP else 0))


class Editor:
    """Callers hold the lock. A method that raises `Deferred` has done nothing."""

    def __init__(self, store: Store, tree: Tree, gate: Gate) -> None:
        self._stamps = store.stamps
        self._tree = tree
        self._gate = gate
        self.changed: set[Node] = set()  # by us, since the watcher last looked

    def _in_directory(self, parent: Node, operation: Callable[[], object]) -> None:
        try:
            self._tree.retrying(parent, operation)
        except OSError:
            self._gate.retract()
            raise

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
        intent = Intent(None, None, None, None, (parent, name), kind, oid)
        directory = tree.fd(parent)
        if os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._gate.admit(step, intent)
        # Until it has its owner, a new file must not be setuid to the daemon's user.
        bits = mode & (0o1777 if owner else 0o7777)
        opened: list[int] = []

        def create() -> None:
            if kind == S_IFREG:
                opened.append(os.open(name, _CREATE_FLAGS, bits, dir_fd=tree.fd(parent)))
            elif kind == S_IFDIR:
                os.mkdir(name, bits, dir_fd=tree.fd(parent))
            elif kind == S_IFLNK:
                os.symlink(target, name, dir_fd=tree.fd(parent))
            else:
                os.mknod(name, kind | bits, rdev, dir_fd=tree.fd(parent))

        self._in_directory(parent, create)
        if opened:
            info = os.fstat(opened[0])
            node = tree.enter(parent, name, info)
            tree.keep(node, opened[0], WRITE)
        else:
            node, info = tree.lookup(parent, name)
        try:
            if owner:
                os.chown(tree.handle(node), *owner)
                if mode & (S_ISUID | S_ISGID) and kind != S_IFDIR:
                    os.chmod(tree.handle(node), S_IMODE(info.st_mode) | mode & 0o6000)
                info = tree.stat(node)
        finally:
            if streak := self._gate.done(intent, node, info):
                streak.target = target
            self.changed.add(node)
        return node, info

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
        # Entering it under a name, for a moment, sorts out a node that had this inode number before.
        node = tree.enter(parent, _NO_NAME, info)
        tree.keep(node, fd, WRITE)
        tree.detach(parent, _NO_NAME)
        tree.pin(node)
        return node, info

    def link(self, step: OpenStep, node: Node, parent: Node, name: bytes) -> os.stat_result:
        tree = self._tree
        source = b"/proc/self/fd/%d"
        info = self._current(node)
        # To history, a nameless file is made by its first link.
        intent = Intent(node if info.st_nlink else None, info, linked=(parent, name), kind=node.kind)
        if os.access(name, os.F_OK, dir_fd=tree.fd(parent), follow_symlinks=False):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._gate.admit(step, intent)
        self._in_directory(
            parent,
            lambda: os.link(source % tree.fd(node), name, dst_dir_fd=tree.fd(parent), follow_symlinks=True),
        )
        if parent.children and name in parent.children:
            tree.lost_underneath(parent, name, keep_parent=True)
        tree.attach(node, parent, name)
        return self._finish(intent, node, xattrs=None if info.st_nlink else tree.xattrs(node))

    def remove(self, step: OpenStep, parent: Node, name: bytes, directory: bool) -> Node:
        """Unlinks, or with `directory` removes a directory."""
        tree = self._tree
        node, info = tree.lookup(parent, name)
        if (node.kind == S_IFDIR) != directory:
            raise stale()
        intent = Intent(node, info, EVERYTHING, (parent, name))
        self._gate.admit(step, intent)
        self._in_directory(parent, lambda: self._unname(node, parent, name))
        tree.detach(parent, name)
        self._lost_a_name(step, intent, node, info)
        return node

    def _unname(self, node: Node, parent: Node, name: bytes) -> None:
        self._tree.fd(node)
        (os.rmdir if node.kind == S_IFDIR else os.unlink)(name, dir_fd=self._tree.fd(parent))

    def _lost_a_name(self, step: OpenStep, intent: Intent, node: Node, before: os.stat_result) -> None:
        if before.st_nlink > 1 and node.kind != S_IFDIR:
            self._finish(intent, node)
        else:
            self._gate.done(intent, node, None)
            node.stamp = stamp_of(os.fstat(node.fd))
        # A restore may remove more files than there are descriptors before the kernel can forget any.
        if node.parent is None and node.lookups and not step.is_restore:
            self._tree.pin(node)
        self._tree.prune(node)

    def rename(
        self, step: OpenStep, parent: Node, name: bytes, new_parent: Node, new_name: bytes, flags: int = 0
    ) -> None:
        tree = self._tree
        if flags & ~(libc.RENAME_NOREPLACE | libc.RENAME_EXCHANGE):
            raise OSError(errno.EINVAL, "unsupported rename flags")
        node, info = tree.lookup(parent, name)
        old, new = (parent, name), (new_parent, new_name)
        moved = Intent(node, info, None, old, new)
        exchange = bool(flags & libc.RENAME_EXCHANGE)
        try:
            other, other_info = tree.lookup(new_parent, new_name)
        except FileNotFoundError:
            other = None
            self._gate.admit(step, moved)
        else:
            if flags & libc.RENAME_NOREPLACE:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            if other is node:
                return
            displaced = Intent(
                other, other_info, None if exchange else EVERYTHING, new, old if exchange else None
            )
            self._gate.admit(step, displaced, moved)

        def move() -> None:
            if other:
                tree.fd(other)
            if flags:
                libc.renameat2(tree.fd(parent), name, tree.fd(new_parent), new_name, flags)
            else:
                os.rename(name, new_name, src_dir_fd=tree.fd(parent), dst_dir_fd=tree.fd(new_parent))

        def move_with_access() -> None:
            # A directory that changes parent must itself be writable, for its "..".
            if new_parent is not parent and node.kind == S_IFDIR:
                tree.retrying(new_parent, lambda: tree.retrying(node, move))
            else:
                tree.retrying(new_parent, move)

        self._in_directory(parent, move_with_access)
        tree.detach(parent, name)
        if other:
            tree.detach(new_parent, new_name)
        tree.attach(node, new_parent, new_name)
        if other and exchange:
            tree.attach(other, parent, name)
            self._finish(displaced, other)
        elif other:
            self._lost_a_name(step, displaced, other, other_info)
        self._finish(moved, node)

    def _current(self, node: Node) -> os.stat_result:
        info = os.fstat(self._tree.fd(node))
        if node.stamp != stamp_of(info):
            self._tree.notice_change(node, info)
        return info

    def _finish(
        self, intent: Intent, node: Node, wrote: bool = False, xattrs: Xattrs | None = None
    ) -> os.stat_result:
        info = self._tree.stat(node)
        if streak := self._gate.done(intent, node, info):
            streak.wrote |= wrote
            streak.xattrs = streak.xattrs if xattrs is None else xattrs
        self.changed.add(node)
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
        fd = self._tree.fd(node, WRITE)
        info = os.fstat(fd)
        if node.stamp != info.st_ctime_ns + info.st_size:
            self._tree.notice_change(node, info)
        if append and node.end_has_moved:
            # The kernel appends at the size that it last knew. Only a file changed behind its back is
            # corrected, since a write with RWF_NOAPPEND carries the O_APPEND flag too.
            node.end_has_moved = offset != info.st_size
            if node.end_has_moved:
                offset = info.st_size
                self._tree.outdated.add(node)
        end = offset + len(data)
        streak = self._gate.covers(step, node, info, offset, end)
        if streak is None:
            intent = Intent(node, info, (offset, end))
            self._gate.admit(step, intent)
            streak = self._gate.done(intent, node, intent.info)
            fd = self._tree.fd(node, WRITE)
            self._gate.expect_change()
        try:
            if drop_privileges and info.st_mode & 0o6000 and without_privileges(info.st_mode) != info.st_mode:
                self._drop_privileges(node, info)
            return os.pwrite(fd, data, offset)
        finally:
            info = os.fstat(fd)
            node.stamp = info.st_ctime_ns + info.st_size
            self._stamps.last_change = time.time_ns()
            self.changed.add(node)
            if streak:
                streak.info, streak.wrote = info, True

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
        if size is not None:
            tree.fd(node, WRITE)
        info = self._current(node)
        intent = Intent(node, info, None if size is None else (size, EVERYTHING[1]))
        intent.mode = mode
        if self._gate.covers(step, node, info, *(intent.destroys or _NO_BYTES)):
            intent.oid = node.oid
        else:
            self._gate.admit(step, intent)
        try:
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
        finally:
            info = self._finish(
                intent, node, wrote=size is not None or (node.kind == S_IFDIR and mtime != OMIT)
            )
        return info

    def allocate(
        self, step: OpenStep, node: Node, mode: int, offset: int, length: int, drop_privileges: bool = False
    ) -> None:
        if mode & ~(libc.FALLOC_KEEP_SIZE | libc.FALLOC_PUNCH_HOLE | libc.FALLOC_ZERO_RANGE):
            raise OSError(errno.EOPNOTSUPP, "unsupported fallocate mode")
        self._tree.fd(node, WRITE)
        info = self._current(node)
        intent = Intent(node, info, (offset, offset + length) if mode & ~libc.FALLOC_KEEP_SIZE else None)
        self._gate.admit(step, intent)
        try:
            if drop_privileges and without_privileges(info.st_mode) != info.st_mode:
                self._drop_privileges(node, info)
            libc.fallocate(self._tree.fd(node, WRITE), mode, offset, length)
        finally:
            self._finish(intent, node, wrote=True)

    def set_xattr(self, step: OpenStep, node: Node, key: bytes, value: bytes | None, flags: int = 0) -> None:
        """A value of None removes the attribute."""
        intent = Intent(node, self._current(node))
        self._gate.admit(step, intent)

        def change() -> None:
            if value is None:
                os.removexattr(self._tree.handle(node), key)
            else:
                os.setxattr(self._tree.handle(node), key, value, flags)

        xattrs = None
        try:
            self._tree.retrying(node, change)
            xattrs = self._tree.xattrs(node)
        finally:
            self._finish(intent, node, xattrs=xattrs)
