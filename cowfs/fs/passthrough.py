"""The filesystem's operations, shared by the accelerator and the pyfuse3 server.

Files are identified by node and not by handle, because the kernel sends the accelerator no `open`.
"""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG, S_ISGID, S_ISUID
from typing import Any

from cowfs.capture import privileges
from cowfs.capture.recorder import Recorder
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.fs import trash
from cowfs.fs.cache.watcher import Watcher
from cowfs.linux import libc
from cowfs.tree.hidden_names import is_hidden
from cowfs.tree.listings import Listings
from cowfs.tree.nodes import KIND_MASK, NO_FD, READ, WRITE, Node, stale
from cowfs.tree.spelling import Spellings

Caller = tuple[int, int, int]  # uid, gid, thread id
Found = tuple[Node, os.stat_result]
# The watcher invalidates a cached answer when it goes out of date, so those about watched files need not
# expire.
LONG_SECONDS = 86400
_DEFAULT_ACL = b"system.posix_acl_default"
_ACLS = (b"system.posix_acl_access", _DEFAULT_ACL)
_UNINDEXED_FIELDS = ("st_atime_ns", "st_mtime_ns", "st_ctime_ns", "st_blksize", "st_blocks", "st_rdev")

log = logging.getLogger(__name__)


def errno_of(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno:
        # ENOSYS would switch the operation off for the whole mount.
        return errno.EOPNOTSUPP if error.errno == errno.ENOSYS else error.errno
    log.error("a request failed", exc_info=error)
    return errno.EIO


class Passthrough:
    """Reads from the real tree, and sends changes to the editor. Callers hold the workspace's lock."""

    def __init__(self, recorder: Recorder, watcher: Watcher) -> None:
        self._recorder = recorder
        self._tree = recorder.tree
        self._editor = recorder.editor
        self._step_for = recorder.sessions.step_for
        self._lease = recorder.gate.lease
        self._held = recorder.store.held
        self.watcher = watcher
        self.listings = Listings()
        self._on_disk = Spellings(recorder.tree).on_disk
        self._is_root = os.geteuid() == 0
        self._own_ids = (os.geteuid(), os.getegid())
        self.nodes = recorder.tree.nodes
        self.on_readlink: Callable[[Node, bytes], None] = lambda node, text: None

    def start_watching(self, node: Node) -> int:
        """Watches the node if nothing does yet, and returns how many seconds the kernel may cache it."""
        if not node.watch:
            self.watcher.watch(node)
        return LONG_SECONDS if node.watch > 0 else self.lifetime(node)

    def node(self, node_id: int) -> Node:
        node = self.nodes.get(node_id)
        if node is None or node.is_reborn:
            raise stale()
        return node

    def hand_out(self, node: Node, info: os.stat_result) -> int:
        """Counts the kernel's new reference, and returns how many seconds it may cache the answer."""
        node.lookups += 1
        if node.is_reborn:
            node.is_reborn = False
            self._tree.on_name(node, node.parent or node, node.name)
        if node.fd == NO_FD and node.parent:
            self._tree.hold(node)
        if not node.watch and (node.kind == S_IFDIR or info.st_nlink > 1):
            self.watcher.watch(node)
        return self.lifetime(node) if self.watcher.has_gaps or not node.parent else LONG_SECONDS

    def lifetime(self, node: Node) -> int:
        """For how many seconds the kernel may cache the node. An unwatched one is also queued to expire."""
        if node.watch < 0 or (node.parent and node.parent.watch < 0):
            self.watcher.expiring.add(node)
            return 0
        return LONG_SECONDS

    def miss_lifetime(self, parent: Node) -> int:
        """For how many seconds the kernel may cache that a name in `parent` does not exist."""
        return LONG_SECONDS if parent.watch > 0 else 0

    def forget(self, node_id: int, count: int) -> None:
        if node := self.nodes.get(node_id):
            self._tree.forget(node, count)

    def lookup(self, caller: Caller, parent: Node, name: bytes) -> Found | None:
        spelled = self._on_disk(parent, name)
        try:
            found = self._tree.lookup(parent, spelled)
        except FileNotFoundError:
            return None
        if spelled != name and found[0].kind != S_IFDIR:
            # Left in the kernel's cache, this name would keep the file known, and open, after its deletion.
            self._tree.outdated_names.add((parent, name))
        return found

    def getattr(self, node: Node) -> os.stat_result:
        info = self._tree.stat(node)
        if node.stamp != info.st_ctime_ns + info.st_size and node.kind != S_IFDIR:
            self._tree.notice_change(node, info)
        return self._as_shown(node, info)

    def _as_shown(self, node: Node, info: os.stat_result) -> os.stat_result:
        """Reports a link count of 0 for a deleted file that the store still holds by a hard link."""
        if node.parent or not self._held.seq_of(info):
            return info
        named = {name: getattr(info, name) for name in _UNINDEXED_FIELDS}
        return os.stat_result((*info[:3], 0, *info[4:]), named)

    def listing(
        self, directory: Node, cookie: int, batch_bytes: int
    ) -> Iterator[tuple[bytes, int, Node, os.stat_result]]:
        """Yields each entry's name, the cookie of the next entry, its node and its attributes.

        Except for "." and "..", the caller must `hand_out` each node that it sends, and `prune` one that it
        does not.
        """
        tree = self._tree
        if directory.watch < 0:
            self.watcher.expiring.add(directory)
        # ext4 refuses a cookie once the directory is removed.
        if not os.fstat(tree.fd(directory, READ)).st_nlink:
            return
        fd = os.dup(directory.fd)
        try:
            for name, following in self.listings.entries(fd, cookie, batch_bytes):
                if name in (b".", b".."):
                    yield (
                        name,
                        following,
                        (directory.parent or directory) if name == b".." else directory,
                        os.fstat(fd),
                    )
                    continue
                try:
                    if is_hidden(name) and self._is_deleted(fd, name):
                        continue
                    node, info = tree.lookup(directory, name)
                except OSError as error:
                    if error.errno in (errno.ENOENT, errno.ELOOP):
                        continue
                    raise
                yield name, following, node, info
        finally:
            os.close(fd)

    def _is_deleted(self, directory: int, name: bytes) -> bool:
        """Whether the name exists only because this daemon has a deleted file open."""
        node = self.nodes.get(self._tree.id_of(os.stat(name, dir_fd=directory, follow_symlinks=False)))
        return node is not None and node.parent is None and node.fd >= 0

    def prune(self, node: Node) -> None:
        self._tree.prune(node)

    def readlink(self, node: Node) -> bytes:
        text = self._tree.readlink(node)
        self._recorder.guard.note_symlink(node)
        self.on_readlink(node, text)
        return text

    def read(self, node: Node, offset: int, size: int) -> bytes:
        if self.watcher.has_gaps:
            self.lifetime(node)
        return os.pread(self._tree.fd(node, READ), size, offset)

    def seek(self, node: Node, offset: int, whence: int) -> int:
        return os.lseek(self._tree.fd(node, READ), offset, whence)

    def birth_time(self, node: Node) -> int:
        return libc.birth_time(self._tree.fd(node))

    def statfs(self, node_id: int) -> os.statvfs_result:
        """Asks the node's own filesystem: an attached root or an earlier inner mount may be another disk."""
        with contextlib.suppress(OSError):
            return os.fstatvfs(self._tree.fd(self.node(node_id)))
        return os.fstatvfs(self._tree.root.fd)

    def getxattr(self, node: Node, key: bytes) -> bytes:
        try:
            return os.getxattr(self._tree.handle(node), key)
        except PermissionError:
            return self._tree.with_access(node, lambda: os.getxattr(self._tree.handle(node), key))
        except OSError as error:
            # The kernel reads the ACL to check access, and any error but ENODATA would fail that check.
            if error.errno == errno.EOPNOTSUPP and key in _ACLS:
                raise OSError(errno.ENODATA, "") from None
            raise

    def listxattr(self, node: Node) -> list[bytes]:
        return [os.fsencode(key) for key in os.listxattr(self._tree.handle(node))]

    def fsync(self, node: Node, data_only: bool) -> Callable[[], None]:
        """Returns a function to run without the lock. It syncs the pre-images first, and then the file."""
        fd = os.dup(self._tree.fd(node, READ))

        def sync() -> None:
            try:
                self._recorder.make_durable()
                (os.fdatasync if data_only else os.fsync)(fd)
            finally:
                os.close(fd)

        return sync

    def masked(self, parent: Node, mode: int, umask: int) -> int:
        """Applies the umask, unless the directory has a default ACL, which the real filesystem applies."""
        if mode & umask:
            try:
                os.getxattr(self._tree.handle(parent), _DEFAULT_ACL)
            except OSError:
                return mode & ~umask
        return mode

    def make(
        self, caller: Caller, parent: Node, name: bytes, mode: int, rdev: int = 0, target: bytes = b""
    ) -> Found:
        uid, _, thread = caller
        owner = self._owner(caller, parent)
        mode = self._mode_of_new(caller, parent, mode)
        step = self._step_for(thread, uid, parent, name)
        try:
            node, info = self._editor.make(step, parent, name, mode, rdev, target, owner)
        except FileExistsError:
            # The kernel had a miss cached, and the name has appeared underneath. Let it look again.
            raise stale() if mode & KIND_MASK == S_IFREG else FileExistsError(errno.EEXIST, "") from None
        if node.kind == S_IFDIR and trash.is_trash(self._tree, parent, name):
            trash.add_gitignore(self._editor, step, node, owner)
            info = self._tree.stat(node)
        self._lease(step, node, thread)
        self._lease_directories(step, caller)
        return node, info

    def enter_made(self, parent: Node, name: bytes, kind: int, fd: int) -> Node | None:
        """Enters and hands out what the C loop has just made, in the cases that it leaves to Python.

        The usual one is an inode number that the kernel still knows for an earlier file. Takes ownership of
        `fd` unless it is -1. Returns None if the name has been lost underneath the mount.
        """
        tree = self._tree
        try:
            info = os.fstat(fd) if fd >= 0 else tree.lookup(parent, name)[1]
            node = tree.enter(parent, name, info)
        except OSError:
            if fd >= 0:
                os.close(fd)
            return None
        if node.kind != kind:
            return None
        if fd >= 0:
            tree.keep(node, fd, WRITE if kind == S_IFREG else READ)
        self.hand_out(node, info)
        return node

    def _lease_directories(self, step: OpenStep, caller: Caller) -> None:
        """Lets the C loop make, remove and rename for a thread that has just done so."""
        if caller[2] and not self._recorder.sessions.goes_by_path():
            self._recorder.gate.lease_directories(step, *caller, chowns=self._needs_chown(caller))

    def _needs_chown(self, caller: Caller) -> bool:
        return self._is_root and caller[:2] != self._own_ids

    def _mode_of_new(self, caller: Caller, parent: Node, mode: int) -> int:
        """The mode for a new file, without any setuid or setgid bit that the caller may not grant.

        A daemon that is not root owns the files that other users create, so such a bit would give them its
        rights.
        """
        if not mode & (S_ISUID | S_ISGID):
            return mode
        uid, gid = caller[:2] if self._is_root else self._own_ids
        above = self._tree.stat(parent)
        return privileges.granted(mode, uid, above.st_gid if above.st_mode & S_ISGID else gid, caller[:2])

    def _owner(self, caller: Caller, parent: Node) -> tuple[int, int] | None:
        """The uid and gid to chown a new file to, or None if it needs no chown."""
        if not self._needs_chown(caller):
            return None
        return caller[0], -1 if self._tree.stat(parent).st_mode & S_ISGID else caller[1]

    def make_nameless(self, caller: Caller, parent: Node, mode: int) -> Found:
        mode = self._mode_of_new(caller, parent, mode)
        return self._editor.make_nameless(parent, mode, self._owner(caller, parent))

    def link(self, caller: Caller, node: Node, parent: Node, name: bytes) -> Found:
        return node, self._editor.link(self._step_for(caller[2], caller[0], parent, name), node, parent, name)

    def remove(self, caller: Caller, parent: Node, name: bytes, directory: bool) -> None:
        name = self._on_disk(parent, name)
        step = self._step_for(caller[2], caller[0], parent, name)
        self._editor.remove(step, parent, name, directory)
        self._lease_directories(step, caller)

    def rename(
        self, caller: Caller, parent: Node, name: bytes, new_parent: Node, new_name: bytes, flags: int
    ) -> None:
        name, new_name = self._on_disk(parent, name), self._on_disk(new_parent, new_name)
        step = self._step_for(caller[2], caller[0], new_parent, new_name)
        self._editor.rename(step, parent, name, new_parent, new_name, flags)
        self._lease_directories(step, caller)

    def write(
        self,
        caller: Caller,
        node: Node,
        offset: int,
        data: bytes | memoryview,
        append: bool,
        drop_privileges: bool,
    ) -> int:
        step = self._step_for(caller[2], caller[0], node)
        written = self._editor.write(step, node, offset, data, append, drop_privileges)
        self._lease(step, node, caller[2], offset)
        return written

    def setattr(self, caller: Caller, node: Node, **changes: Any) -> os.stat_result:
        """Takes the arguments of `Editor.set_attributes`."""
        if (changes.get("mode") or 0) & (S_ISUID | S_ISGID):
            # The kernel checked the caller against an owner that a restore may have changed since.
            real = self._tree.stat(node)
            changes["mode"] = privileges.granted(
                changes["mode"] | node.kind, real.st_uid, real.st_gid, caller[:2]
            )
        step = self._step_for(caller[2], caller[0], node)
        info = self._editor.set_attributes(step, node, **changes)
        self._lease(step, node, caller[2])
        return self._as_shown(node, info)

    def allocate(self, caller: Caller, node: Node, mode: int, offset: int, length: int) -> None:
        self._editor.allocate(
            self._step_for(caller[2], caller[0], node), node, mode, offset, length, caller[0] != 0
        )

    def set_xattr(self, caller: Caller, node: Node, key: bytes, value: bytes | None, flags: int = 0) -> None:
        step = self._step_for(caller[2], caller[0], node)
        self._editor.set_xattr(step, node, key, value, flags)
        self._lease(step, node, caller[2])
