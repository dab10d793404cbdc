"""The inodes of the real directory that are in use, and descriptors for them.

Every access is one name below a directory's descriptor and follows no symlink: a path that climbed
back to the workspace would land in our own mount and deadlock.
"""

import contextlib
import errno
import os
import resource
from collections import OrderedDict
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG, S_IMODE
from typing import TypeVar

from cowfs.store.records import ROOT, Xattrs

ROOT_ID = 1
KIND_MASK = 0o170000
PATH, READ, WRITE = range(3)
_OPEN_FLAGS = [
    flags | os.O_NOFOLLOW | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY
    for flags in (os.O_PATH, os.O_RDONLY, os.O_RDWR)
]
_KINDS = [bits << 12 for bits in range(16)]  # shared, so that a node holds no integer of its own for it
_MOST_DESCRIPTORS = 2048
_DEVICE_SHIFT = 52
_DEVICE_INDEXES = 1021
UNCOUNTED = 2**40  # the `lookups` of a node that an earlier daemon handed out

Result = TypeVar("Result")


def stale() -> OSError:
    """ESTALE makes the kernel look the path up afresh and try once more."""
    return OSError(errno.ESTALE, "it was moved or replaced underneath the mount")


def stamp_of(info: os.stat_result) -> int:
    """Differs after any change to the inode, as no process can set a ctime."""
    return info.st_ctime_ns + info.st_size


def is_further_root(name: bytes) -> bool:
    """Such a name must never reach a system call, where it would lead out of the workspace."""
    return name == b".." or name.startswith(b"../")


def _let_go(fd: int) -> None:
    """A network filesystem may fail a close. The descriptor is gone all the same."""
    try:  # noqa: SIM105
        os.close(fd)
    except OSError:
        pass


class Node:
    __slots__ = (
        "access",
        "children",
        "end_has_moved",
        "fd",
        "generation",
        "grafts",
        "held",
        "id",
        "is_reborn",
        "kind",
        "links",
        "lookups",
        "name",
        "oid",
        "parent",
        "stamp",
        "watch",
    )

    def __init__(self, node_id: int, mode: int, stamp: int = 0) -> None:
        self.id = node_id
        self.kind = _KINDS[mode >> 12]
        self.stamp = stamp  # of the state that the kernel may have cached
        self.parent: Node | None = None
        self.name = b""
        self.links: list[tuple[Node, bytes]] | None = None  # its other names
        self.children: dict[bytes, Node] | None = {} if self.kind == S_IFDIR else None
        self.grafts: dict[bytes, Node] | None = None  # names never looked up on the disk; it keeps the node
        self.lookups = 0  # the kernel's references
        self.held = False  # by a query or a restore
        self.generation = 0
        self.is_reborn = False  # the kernel still means the generation before
        self.end_has_moved = False  # behind the back of the kernel, which may append at the old one
        self.oid = 0  # 0 until history has been asked who this is
        self.fd = -1
        self.access = -1
        self.watch = 0


class Tree:
    """Not thread-safe: callers hold the gate's lock."""

    def __init__(self, root_fd: int) -> None:
        info = os.fstat(root_fd)
        self._device, self._root_ino = info.st_dev, info.st_ino
        self.other_devices: dict[int, int] = {}
        self.root = Node(ROOT_ID, info.st_mode, stamp_of(info))
        self.root.fd, self.root.access, self.root.oid, self.root.lookups = root_fd, READ, ROOT, 1
        self.nodes = {ROOT_ID: self.root}
        self._open: OrderedDict[Node, None] = OrderedDict()
        self._writable: set[Node] = set()
        self._pinned: set[Node] = set()
        self.grafted: set[Node] = set()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = max(16, min(limit // 4, _MOST_DESCRIPTORS))
        self._most_pinned = limit // 2
        self._uid = os.geteuid()
        self.outdated: set[Node] = set()  # changed underneath, and still in the kernel's cache
        self.outdated_names: set[tuple[Node, bytes]] = set()
        self.on_name: Callable[[Node, Node, bytes], None] = lambda node, directory, name: None
        self.on_drop: Callable[[Node], None] = lambda node: None
        self.on_restamp: Callable[[Node, os.stat_result, os.stat_result], None] = lambda *_: None
        self.while_lent: Callable[[Node, os.stat_result, int], contextlib.AbstractContextManager[None]] = (
            lambda *_: contextlib.nullcontext()
        )

    def close(self) -> None:
        for node in [*self._open, *self._pinned, self.root]:
            self._close(node)

    # Identity and names

    def id_of(self, info: os.stat_result) -> int:
        """The real inode number wherever it can be, so that it is the same on every mount and underneath."""
        ino = info.st_ino
        if info.st_dev != self._device:
            index = self.other_devices.get(info.st_dev) or self._index_device(info.st_dev)
            return ino ^ (index << _DEVICE_SHIFT)
        if ino == self._root_ino:
            return ROOT_ID
        return self._root_ino if ino == ROOT_ID else ino

    def _index_device(self, device: int) -> int:
        """Taken from its number, so that the next daemon gives the same ids whichever it meets first."""
        index = device % _DEVICE_INDEXES + 1
        while index in self.other_devices.values():
            index += 1
        self.other_devices[device] = index
        return index

    def lookup(self, parent: Node, name: bytes) -> tuple[Node, os.stat_result]:
        if parent.grafts and (node := parent.grafts.get(name)):
            return node, self.stat(node)
        if parent is self.root and is_further_root(name):
            raise FileNotFoundError(errno.ENOENT, "that root is not open")
        try:
            info = os.stat(name, dir_fd=self.fd(parent), follow_symlinks=False)
        except FileNotFoundError:
            if parent.children and name in parent.children:
                self.lost_underneath(parent, name)
            raise
        except PermissionError:
            info = self.with_access(
                parent, lambda: os.stat(name, dir_fd=self.fd(parent), follow_symlinks=False)
            )
        return self.enter(parent, name, info), info

    def opened(self, parent: Node, name: bytes) -> tuple[Node, os.stat_result]:
        """As `lookup`, and the node then has a descriptor."""
        node = parent.children.get(name) if parent.children else None
        if node and node.fd < 0 and node.kind == S_IFREG and not parent.grafts:
            try:
                fd = os.open(name, _OPEN_FLAGS[READ], dir_fd=self.fd(parent))
            except OSError:
                pass  # The longer way says why.
            else:
                info = os.fstat(fd)
                if (
                    info.st_ino == node.id
                    and info.st_dev == self._device
                    and info.st_mode & KIND_MASK == S_IFREG
                ):
                    self.keep(node, fd, READ)
                    if node.stamp != info.st_ctime_ns + info.st_size:
                        self.notice_change(node, info)
                    return node, info
                os.close(fd)
        node, info = self.lookup(parent, name)
        self.fd(node)
        return node, info

    def enter(self, parent: Node, name: bytes, info: os.stat_result) -> Node:
        """The node for what `name` was just seen to be."""
        children = parent.children
        assert children is not None
        node_id = self.id_of(info)
        node = children.get(name)
        if node is not None:
            if node.id == node_id and node.kind == info.st_mode & KIND_MASK:
                if node.stamp != info.st_ctime_ns + info.st_size:
                    self.notice_change(node, info)
                return node
            self.lost_underneath(parent, name, keep_parent=True)
        node = self.nodes.get(node_id)
        if node is None:
            return self.new_node(node_id, info.st_mode, info.st_ctime_ns + info.st_size, parent, name)
        self._found_elsewhere(node, parent, info)
        self.attach(node, parent, name)
        return node

    def new_node(self, node_id: int, mode: int, stamp: int, parent: Node, name: bytes) -> Node:
        assert parent.children is not None
        node = self.nodes[node_id] = parent.children[name] = Node(node_id, mode, stamp)
        node.parent, node.name = parent, name
        self.on_name(node, parent, name)
        return node

    def adopt(self, node_id: int, fd: int, parent: Node, name: bytes) -> Node:
        """Makes a node, for good, of a directory that cannot be reached from `parent`. Takes over `fd`."""
        info = os.fstat(fd)
        node = self.nodes[node_id] = Node(node_id, info.st_mode, stamp_of(info))
        node.parent, node.name, node.fd, node.access = parent, name, fd, READ
        self._pinned.add(node)
        self.grafted.add(node)
        self.graft(node, parent, name)
        return node

    def hold_fast(self, directory: Node) -> None:
        """For one that will be mounted over: from then on its name on the disk leads into our own mount."""
        if directory.parent and directory not in self.grafted:
            self.fd(directory, READ)
            self._open.pop(directory, None)
            self._pinned.add(directory)
            self.grafted.add(directory)
            self.graft(directory, directory.parent, directory.name)

    @staticmethod
    def graft(node: Node, parent: Node, name: bytes) -> None:
        """From now on that name leads to `node`, whatever the disk has there."""
        parent.grafts = {**(parent.grafts or {}), name: node}

    def split(self, path: bytes) -> list[bytes]:
        """The names that lead to `path` from the root. That of a further root, `../lib`, is one."""
        tops = [top for top in self.root.grafts or () if (path + b"/").startswith(top + b"/")]
        top = max(tops, key=len, default=b"")
        return [name for name in (top, *path[len(top) :].split(b"/")) if name]

    def notice_change(self, node: Node, info: os.stat_result) -> None:
        node.stamp = stamp_of(info)
        if node.lookups:
            node.end_has_moved = True
            self.outdated.add(node)

    def _found_elsewhere(self, node: Node, parent: Node, info: os.stat_result) -> None:
        """A known inode number under a new name: a hard link, a move, or a reuse of the number."""
        if node in self.ancestry(parent) or node in self.grafted:
            raise OSError(errno.ELOOP, "a directory is mounted or was moved inside itself")
        for directory, name in self.names(node):
            if node.kind == S_IFDIR or not self._still_named(node, directory, name):
                self.lost_underneath(directory, name, keep_parent=directory is parent, keep_node=True)
        if node.parent is None and node.fd < 0:
            # With no descriptor to keep the number taken, it may be another file's now. A new generation
            # makes the kernel fail what is still open on the old one, rather than write to this.
            node.generation += 1
            node.is_reborn = node.lookups > 0
            for name in list(node.children or ()):
                self.lost_underneath(node, name, keep_parent=True)
            self.on_drop(node)
            node.kind, node.oid, node.stamp = info.st_mode & KIND_MASK, 0, stamp_of(info)
            node.children = {} if node.kind == S_IFDIR else None
        elif node.stamp != stamp_of(info):
            self.notice_change(node, info)

    def _still_named(self, node: Node, directory: Node, name: bytes) -> bool:
        try:
            info = os.stat(name, dir_fd=self.fd(directory), follow_symlinks=False)
        except OSError:
            return False
        return self.id_of(info) == node.id and info.st_mode & KIND_MASK == node.kind

    @staticmethod
    def names(node: Node) -> list[tuple[Node, bytes]]:
        return [] if node.parent is None else [(node.parent, node.name), *(node.links or ())]

    @staticmethod
    def ancestry(node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = node.parent

    def path(self, node: Node, name: bytes = b"") -> bytes:
        parts = [part for part in (name, *(each.name for each in self.ancestry(node))) if part]
        return b"/".join(reversed(parts))

    def attach(self, node: Node, parent: Node, name: bytes) -> None:
        assert parent.children is not None
        parent.children[name] = node
        if node.parent is None:
            node.parent, node.name = parent, name
        else:
            node.links = [*(node.links or ()), (parent, name)]
        self.on_name(node, parent, name)

    @staticmethod
    def detach(parent: Node, name: bytes) -> Node:
        assert parent.children is not None
        node = parent.children.pop(name)
        if node.parent is parent and node.name == name:
            node.parent, node.name = node.links.pop() if node.links else (None, name)
        elif node.links:
            node.links.remove((parent, name))
        return node

    def lost_underneath(
        self, parent: Node, name: bytes, keep_parent: bool = False, keep_node: bool = False
    ) -> None:
        node = self.detach(parent, name)
        if parent.lookups:
            self.outdated_names.add((parent, name))
            self.outdated.add(parent)
        strangers = [] if node.parent else [node]
        while strangers:
            stranger = strangers.pop()
            stranger.oid = 0
            strangers += (stranger.children or {}).values()
        if not keep_node:
            self.prune(node)
        if not keep_parent:
            self.prune(parent)

    def pin(self, node: Node) -> None:
        """Keeps the descriptor of a node that has lost its name: it may be open, and cannot be reopened."""
        if node in self._open and len(self._pinned) < self._most_pinned:
            del self._open[node]
            self._pinned.add(node)

    def unpin(self, node: Node) -> None:
        self._pinned.discard(node)
        self._open[node] = None

    def forget(self, node: Node, count: int) -> None:
        """The kernel has let go of `count` references."""
        if node.lookups < UNCOUNTED:
            node.lookups = max(0, node.lookups - count)
        elif node.lookups == UNCOUNTED or node.parent is None:
            node.lookups = 0  # Otherwise it may have looked the node up again since it sent this.
        self.prune(node)

    def prune(self, node: Node) -> None:
        """Drops the node if nothing refers to it, and then such of its directories as it alone kept."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if node.lookups or node.held or node.children or self.nodes.get(node.id) is not node:
                continue
            if node.grafts is not None:
                continue
            del self.nodes[node.id]
            if node.watch:
                self.on_drop(node)
            if node.fd >= 0:
                self._close(node)
            while (parent := node.parent) is not None:
                self.detach(parent, node.name)
                waiting.append(parent)

    # Descriptors

    def fd(self, node: Node, access: int = PATH) -> int:
        """Borrowed: it stays open through the next few calls, and no longer."""
        if node.access >= access:
            if node in self._open:
                self._open.move_to_end(node)
            return node.fd
        if node.kind != S_IFREG and access > (READ if node.kind == S_IFDIR else PATH):
            raise OSError(errno.EISDIR if node.kind == S_IFDIR else errno.EINVAL, "not a regular file")
        # A directory is listed or changed soon after it is entered, so it is opened once for all of that.
        tried = READ if node.kind == S_IFDIR else access
        try:
            fd, access = self._open_node(node, tried), tried
        except PermissionError:
            fd = self._open_with_access(node, access)
        self.keep(node, fd, access)
        return fd

    def keep(self, node: Node, fd: int, access: int) -> None:
        if node.fd >= 0:
            _let_go(node.fd)
        node.fd, node.access = fd, access
        if access == WRITE:
            self._writable.add(node)
        if node not in self._pinned:
            self._open[node] = None
            self._open.move_to_end(node)
            if len(self._open) > self._most_open:
                self._close(next(iter(self._open)))

    def _open_node(self, node: Node, access: int) -> int:
        if node.fd >= 0:
            return os.open(b"/proc/self/fd/%d" % node.fd, _OPEN_FLAGS[access] & ~os.O_NOFOLLOW)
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
            fd = os.open(node.name, _OPEN_FLAGS[access], dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.ENXIO):
                return -1
            raise
        info = os.fstat(fd)
        if self.id_of(info) == node.id and info.st_mode & KIND_MASK == node.kind:
            return fd
        os.close(fd)
        return -1

    def _reopen_directory(self, directory: Node) -> None:
        """Walks down from the nearest open ancestor, keeping only the last, lest depth flush the cache."""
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
                self._close(node.parent)
            opened_here = True

    def _open_with_access(self, node: Node, access: int) -> int:
        """The kernel has checked the caller's rights; a file opened before a chmod must go on working."""
        if node.fd < 0:
            if node.parent is None:
                raise stale()
            self.keep(node, self.with_access(node.parent, lambda: self._open_node(node, PATH)), PATH)
        if access == PATH:
            return os.dup(node.fd)
        return self.with_access(node, lambda: self._open_node(node, access))

    def with_access(self, node: Node, action: Callable[[], Result]) -> Result:
        """Runs `action` with the owner's permission bits lent to `node`, which a user's daemon may need."""
        path = b"/proc/self/fd/%d" % self.fd(node)
        before = os.fstat(node.fd)
        needed = 0o700 if node.kind == S_IFDIR else 0o600
        if before.st_uid != self._uid or before.st_mode & needed == needed:
            return action()
        with self.while_lent(node, before, S_IMODE(before.st_mode) | needed):
            os.chmod(path, S_IMODE(before.st_mode) | needed)
            try:
                return action()
            finally:
                os.chmod(b"/proc/self/fd/%d" % self.fd(node), S_IMODE(before.st_mode))
                after = os.fstat(node.fd)
                if node.stamp == stamp_of(before):
                    node.stamp = stamp_of(after)
                self.on_restamp(node, before, after)

    def _close(self, node: Node) -> None:
        self._open.pop(node, None)
        self._pinned.discard(node)
        self._writable.discard(node)
        _let_go(node.fd)
        node.fd = node.access = -1

    def stop_writing(self) -> None:
        """A file that we hold open for writing cannot be executed underneath the mount (ETXTBSY)."""
        for node in list(self._writable):
            self._writable.discard(node)
            if node.access == WRITE:
                with contextlib.suppress(OSError):
                    self.keep(node, self._open_node(node, PATH), PATH)

    # Attributes

    def stat(self, node: Node) -> os.stat_result:
        if node.fd < 0 and (parent := node.parent) is not None:
            try:
                info = os.stat(node.name, dir_fd=self.fd(parent), follow_symlinks=False)
                if self.id_of(info) == node.id and info.st_mode & KIND_MASK == node.kind:
                    return info
            except (FileNotFoundError, PermissionError):
                pass
        return os.fstat(self.fd(node))

    def handle(self, node: Node) -> int | bytes:
        """What chmod, utime and the xattr calls accept. They take an O_PATH descriptor only by its link."""
        fd = self.fd(node)
        return fd if node.access >= READ else b"/proc/self/fd/%d" % fd

    def xattrs(self, node: Node) -> Xattrs:
        try:
            keys = os.listxattr(self.handle(node))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return {}
        if not keys:
            return {}
        return self.retrying(node, lambda: {os.fsencode(k): os.getxattr(self.handle(node), k) for k in keys})

    def retrying(self, node: Node, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except PermissionError:
            return self.with_access(node, action)

    def listing(self, directory: Node) -> list[bytes]:
        fd = self.fd(directory, READ)
        os.lseek(fd, 0, os.SEEK_SET)  # `listdir` reads on from wherever the descriptor stands.
        return [os.fsencode(name) for name in os.listdir(fd)]

    def readlink(self, node: Node) -> bytes:
        return os.readlink(b"", dir_fd=self.fd(node))
