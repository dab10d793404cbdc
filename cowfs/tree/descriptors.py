"""Descriptors for nodes.

The daemon is not told which files are open, so it keeps an O_PATH descriptor of every inode that the kernel
knows. The inode then outlives its names, and its number cannot pass to another file. Descriptors that can
read or write are a small cache on top of that.

The kernel hands out the lowest free descriptor, so one at or above `ceiling` means that the table is full.
A node then gets a hash of its file handle instead, and is opened again by name. If the name has passed to
another inode, the hash differs and the request fails with ESTALE.

Every access is one name below a directory's descriptor and follows no symlink: a path that climbed
back to the workspace would land in our own mount and deadlock.
"""

import contextlib
import errno
import os
import resource
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG, S_IMODE
from typing import TypedDict, TypeVar

from cowfs.linux import filesystems, libc
from cowfs.store.records import Stat
from cowfs.tree.inode import KIND_MASK, NO_FD, Node, handle_hash, stale, stamp_of

PATH, READ, WRITE = range(3)
OPEN_FLAGS = [
    flags | os.O_NOFOLLOW | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY
    for flags in (os.O_PATH, os.O_RDONLY, os.O_RDWR)
]
_MOST_DESCRIPTORS = 2048
_PINS_BETWEEN_SEARCHES = 1000

Result = TypeVar("Result")


class DescriptorTables(TypedDict):
    """What fs/shortcuts/nodes.c needs in order to cache, pin and close descriptors as `Descriptors` does."""

    ceiling: int
    cached: OrderedDict[Node, None]  # the nodes that are open for reading or writing, oldest first
    most_cached: int
    writable: set[Node]
    pinned: set[Node]
    most_pinned: int
    retire: Callable[[Node], None]


def _close_quietly(fd: int) -> None:
    """A network filesystem may fail a close. The descriptor is gone all the same."""
    try:  # noqa: SIM105
        os.close(fd)
    except OSError:
        pass


class Descriptors(ABC):
    """Opens, caches and closes the descriptors of nodes.

    It is a base class of `Tree` rather than a member, to save a call in `fd`, which every request uses.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[Node, None] = OrderedDict()
        self._writable: set[Node] = set()
        self._pinned: set[Node] = set()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = max(16, min(limit // 4, _MOST_DESCRIPTORS))
        # Descriptors above the ceiling are for the cache, the store and the socket.
        self.ceiling = limit - 2 * self._most_open
        self._most_pinned = self.ceiling * 7 // 8
        self._expendable: list[Node] = []
        self._pins_until_search = 0
        self._magics: dict[int, int] = {}  # by device
        self.nodes: dict[int, Node] = {}
        self.on_hash: Callable[[Node], None] = lambda node: None
        self._uid = os.geteuid()
        self.on_restamp: Callable[[Node, Stat, os.stat_result], None] = lambda *_: None
        self.during_temporary_chmod: Callable[
            [Node, os.stat_result, int], contextlib.AbstractContextManager[None]
        ] = lambda *_: contextlib.nullcontext()

    def shared_descriptor_tables(self) -> DescriptorTables:
        return DescriptorTables(
            ceiling=self.ceiling,
            cached=self._open,
            most_cached=self._most_open,
            writable=self._writable,
            pinned=self._pinned,
            most_pinned=self._most_pinned,
            retire=self._retire,
        )

    @abstractmethod
    def id_of(self, info: os.stat_result) -> int: ...

    @abstractmethod
    def lost_underneath(
        self, parent: Node, name: bytes, keep_parent: bool = False, keep_node: bool = False
    ) -> None:
        """Notes that a change underneath the mount has taken this name from its node."""

    @staticmethod
    def ancestry(node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = node.parent

    def magic(self, device: int, fd: int) -> int:
        """The type of the filesystem that `fd` is on."""
        if device not in self._magics:
            self._magics[device] = libc.filesystem_magic(fd)
        return self._magics[device]

    def is_local(self, node: Node) -> bool:
        """False on a network or FUSE filesystem."""
        if self._is_all_local():
            return True
        fd = self.fd(node)
        return self.magic(libc.device_of(fd), fd) in filesystems.LOCAL

    def _is_all_local(self) -> bool:
        return filesystems.LOCAL.issuperset(self._magics.values())

    def can_pin_everything(self) -> bool:
        """Whether there is room to pin every node, and all are on local filesystems, where an open deleted
        file gets no hidden name.
        """
        return len(self.nodes) < self._most_pinned and self._is_all_local()

    def is_same(self, node: Node, info: os.stat_result, fd: int, name: bytes = b"") -> bool:
        """Whether the node is the inode that `info` describes, which is `fd`, or `name` below it."""
        if info.st_mode & KIND_MASK != node.kind:
            return False
        if self.id_of(info) == node.id:
            return node.fd >= NO_FD or node.fd == handle_hash(fd, name)
        # overlayfs gives a hard-linked file a new inode number when it copies it up. The node's descriptor
        # shows the new number too.
        return node.fd >= 0 and self._has_overlay() and os.path.samestat(os.fstat(node.fd), info)

    def _has_overlay(self) -> bool:
        return filesystems.OVERLAY in self._magics.values()

    def hold(self, node: Node) -> None:
        """Gives a node a descriptor or a handle hash.

        Call when the kernel learns of a node that has neither.
        """
        with contextlib.suppress(OSError):
            self._replace(node, self._open_node(node, PATH), PATH)
            self._retire(node)

    def pin(self, node: Node) -> None:
        """Keeps the descriptor of a node that may be open and cannot be reopened, as it has lost its name.

        If the table is full, a node that can be reopened gives up its place.
        """
        if node.fd < 0 or node in self._pinned or len(self._pinned) >= self._most_pinned:
            return
        if node.fd >= self.ceiling:
            self._make_room()
            if (lower := os.dup(node.fd)) >= self.ceiling:
                _close_quietly(lower)
                return
            _close_quietly(node.fd)
            node.fd = lower
        self._open.pop(node, None)
        self._pinned.add(node)

    def unpin(self, node: Node) -> None:
        self._pinned.discard(node)
        self._open[node] = None

    def _is_expendable(self, node: Node) -> bool:
        is_named = node.parent is not None and node not in self._pinned
        return is_named and 0 <= node.fd < self.ceiling and node not in self._open

    def _make_room(self) -> None:
        self._pins_until_search -= 1
        if not self._expendable and self._pins_until_search < 0:
            # Close directories last, because a caller may be using one's descriptor.
            found = filter(self._is_expendable, self.nodes.values())
            self._expendable = sorted(found, key=lambda node: node.kind != S_IFDIR)
            self._pins_until_search = 0 if self._expendable else _PINS_BETWEEN_SEARCHES
        while self._expendable:
            if self._is_expendable(node := self._expendable.pop()):
                self._swap_for_hash(node)
                return

    def _retire(self, node: Node) -> None:
        """Takes a node out of the cache, keeping what is needed to find the same inode again."""
        self._open.pop(node, None)
        if node.lookups:
            with contextlib.suppress(OSError):
                # On a network or FUSE filesystem, an open descriptor does not stop the inode from being
                # deleted or its number from being reused.
                magic = self.magic(os.fstat(node.fd).st_dev, node.fd)
                if magic in filesystems.LOCAL and node.fd < self.ceiling:
                    if node.access > PATH and node.kind == S_IFREG:
                        self._replace(node, self._open_node(node, PATH), PATH)
                    return
                # Other filesystems' handles may change whenever the kernel forgets the inode.
                if magic in filesystems.LOCAL or magic == filesystems.NFS:
                    self._swap_for_hash(node)
                    return
        self._close(node)

    def _swap_for_hash(self, node: Node) -> None:
        hashed = handle_hash(node.fd)
        self._close(node)
        node.fd = hashed
        self.on_hash(node)

    def close_unless_pinned(self, node: Node) -> None:
        if node.fd >= 0 and node not in self._pinned:
            self._close(node)

    def fd(self, node: Node, access: int = PATH) -> int:
        """A descriptor for the node with at least this access.

        Do not close or keep it: the cache may close it a few calls later.
        """
        if node.access >= access:
            if node in self._open:
                self._open.move_to_end(node)
            return node.fd
        if node.kind != S_IFREG and access > (READ if node.kind == S_IFDIR else PATH):
            raise OSError(errno.EISDIR if node.kind == S_IFDIR else errno.EINVAL, "not a regular file")
        if access == WRITE and node.fd < 0 and self._has_overlay():
            self.fd(node)  # Check its identity first, as the copy-up may change its number.
        # A directory is listed or changed soon after it is entered, so it is opened once for all of that.
        tried = READ if node.kind == S_IFDIR else access
        try:
            fd, access = self._open_node(node, tried), tried
        except PermissionError:
            fd = self._open_with_access(node, access)
        self.keep(node, fd, access)
        return node.fd

    def keep(self, node: Node, fd: int, access: int) -> None:
        """Makes `fd` the node's descriptor and takes ownership of it.

        Use `node.fd` afterwards, because the number may differ.
        """
        self._replace(node, fd, access)
        if node not in self._pinned:
            self._open[node] = None
            self._open.move_to_end(node)
            if len(self._open) > self._most_open:
                self._retire(next(iter(self._open)))

    def _replace(self, node: Node, fd: int, access: int) -> None:
        if 0 <= node.fd < self.ceiling <= fd:
            os.dup2(fd, node.fd, inheritable=False)  # The node keeps its place below the ceiling.
            _close_quietly(fd)
        else:
            if node.fd >= 0:
                _close_quietly(node.fd)
            node.fd = fd
        node.access = access
        if access == WRITE:
            self._writable.add(node)
        else:
            self._writable.discard(node)

    def _open_node(self, node: Node, access: int) -> int:
        if node.fd >= 0:
            return os.open(b"/proc/self/fd/%d" % node.fd, OPEN_FLAGS[access] & ~os.O_NOFOLLOW)
        while (parent := node.parent) is not None:
            if parent.fd < 0:
                self._reopen_directory(parent)
            fd = self._open_checked(node, self.fd(parent), access)
            if fd >= 0:
                return fd
            self.lost_underneath(parent, node.name, keep_parent=True, keep_node=True)
        raise stale()

    def _open_checked(self, node: Node, directory: int, access: int) -> int:
        try:
            fd = os.open(node.name, OPEN_FLAGS[access], dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.ENXIO):
                return -1
            raise
        if self.is_same(node, os.fstat(fd), fd):
            return fd
        os.close(fd)
        return -1

    def _reopen_directory(self, directory: Node) -> None:
        """Reopens a directory by walking down from its nearest open ancestor.

        Those in between leave the cache at once, so that a deep path does not evict everything else.
        """
        closed = []
        for ancestor in self.ancestry(directory):
            if ancestor.fd >= 0:
                break
            closed.append(ancestor)
        else:
            raise stale()
        opened_here = False
        for node in reversed(closed):
            self.fd(node)
            if opened_here and node.parent:
                self._retire(node.parent)
            opened_here = True

    def _open_with_access(self, node: Node, access: int) -> int:
        """Opens a node whose mode denies the daemon access.

        The kernel has already checked the caller's rights, and a file that was opened before a chmod must go
        on working.
        """
        if node.fd < 0:
            if node.parent is None:
                raise stale()
            self.keep(node, self.with_access(node.parent, lambda: self._open_node(node, PATH)), PATH)
        if access == PATH:
            return os.dup(node.fd)
        return self.with_access(node, lambda: self._open_node(node, access))

    def with_access(self, node: Node, action: Callable[[], Result]) -> Result:
        """Runs `action` under a temporary chmod that gives the owner full access to `node`.

        A daemon that is not root may need that.
        """
        path = b"/proc/self/fd/%d" % self.fd(node)
        before = os.fstat(node.fd)
        needed = 0o700 if node.kind == S_IFDIR else 0o600
        if before.st_uid != self._uid or before.st_mode & needed == needed:
            return action()
        with self.during_temporary_chmod(node, before, S_IMODE(before.st_mode) | needed):
            os.chmod(path, S_IMODE(before.st_mode) | needed)
            try:
                return action()
            finally:
                os.chmod(b"/proc/self/fd/%d" % self.fd(node), S_IMODE(before.st_mode))
                after = os.fstat(node.fd)
                if node.stamp == stamp_of(before):
                    node.stamp = stamp_of(after)
                self.on_restamp(node, before, after)

    def retrying(self, node: Node, action: Callable[[], Result]) -> Result:
        """Runs `action`, and if permission is denied runs it again under a temporary chmod of `node`."""
        try:
            return action()
        except PermissionError:
            return self.with_access(node, action)

    def _close(self, node: Node) -> None:
        self._open.pop(node, None)
        self._pinned.discard(node)
        self._writable.discard(node)
        _close_quietly(node.fd)
        node.fd, node.access = NO_FD, -1

    def stop_writing(self) -> None:
        """Closes the descriptors that can write.

        While the daemon has one, running the file underneath the mount fails with ETXTBSY.
        """
        for node in list(self._writable):
            self._writable.discard(node)
            if node.access == WRITE:
                with contextlib.suppress(OSError):
                    self._replace(node, self._open_node(node, PATH), PATH)
