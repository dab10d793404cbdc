"""The node table: the inodes of the real directory that are in use, and the names by which they are known."""

import errno
import mmap
import os
from collections.abc import Callable, Iterable
from stat import S_IFDIR, S_IFREG

from cowfs.linux import filesystems
from cowfs.store.records import ROOT, Xattrs
from cowfs.tree import overlay_links
from cowfs.tree.descriptors import OPEN_FLAGS, PATH, READ, WRITE, Descriptors
from cowfs.tree.inode import KIND_MASK, NO_FD, Node, stale, stamp_of

__all__ = [
    "KIND_MASK",
    "NO_FD",
    "PATH",
    "READ",
    "ROOT_ID",
    "UNCOUNTED",
    "WRITE",
    "Node",
    "Tree",
    "is_further_root",
    "stale",
    "stamp_of",
]

ROOT_ID = 1
_DEVICE_SHIFT = 52
_DEVICE_INDEXES = 1021
UNCOUNTED = 2**40  # the `lookups` of a node that an earlier daemon handed out


def is_further_root(name: bytes) -> bool:
    """Whether this names a root outside the workspace, such as `../lib`.

    Such a name must never be passed to a system call.
    """
    return name == b".." or name.startswith(b"../")


class Tree(Descriptors):
    """The nodes of one workspace, by id and by name. It is not thread-safe: callers hold the gate's lock."""

    def __init__(self, root_fd: int) -> None:
        super().__init__()
        info = os.fstat(root_fd)
        self._device, self._root_ino = info.st_dev, info.st_ino
        self.magic(info.st_dev, root_fd)
        self.other_devices: dict[int, int] = {}
        self.root = Node(ROOT_ID, info.st_mode, stamp_of(info))
        self.root.fd, self.root.access, self.root.oid, self.root.lookups = root_fd, READ, ROOT, 1
        self.nodes[ROOT_ID] = self.root
        self.attached: set[Node] = set()
        self.outdated: set[Node] = set()  # changed underneath, and still in the kernel's cache
        self.outdated_names: set[tuple[Node, bytes]] = set()
        self.on_name: Callable[[Node, Node, bytes], None] = lambda node, directory, name: None
        # The memory to which `on_name` appends, if any, so that the C loop can append to it directly.
        self.name_table: mmap.mmap | None = None
        self.on_drop: Callable[[Node], None] = lambda node: None

    def close(self) -> None:
        for node in self.nodes.values():
            if node.fd >= 0:
                self._close(node)

    # Identity and names

    def id_of(self, info: os.stat_result) -> int:
        """The node id for an inode.

        It is the real inode number wherever possible, so that programs see the same number on every mount and
        underneath.
        """
        ino = info.st_ino
        if info.st_dev != self._device:
            index = self.other_devices.get(info.st_dev) or self._index_device(info.st_dev)
            return ino ^ (index << _DEVICE_SHIFT)
        if ino == self._root_ino:
            return ROOT_ID
        return self._root_ino if ino == ROOT_ID else ino

    def _index_device(self, device: int) -> int:
        """Gives another device an index for use in node ids.

        It is derived from the device number, so that the next daemon gives the same ids whatever order it
        meets devices in.
        """
        index = device % _DEVICE_INDEXES + 1
        while index in self.other_devices.values():
            index += 1
        self.other_devices[device] = index
        return index

    def lookup(self, parent: Node, name: bytes) -> tuple[Node, os.stat_result]:
        if parent.attached_roots and (node := parent.attached_roots.get(name)):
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
        if (
            node
            and node.access < READ
            and node.fd >= NO_FD
            and node.kind == S_IFREG
            and not parent.attached_roots
        ):
            try:
                fd = os.open(name, OPEN_FLAGS[READ], dir_fd=self.fd(parent))
            except OSError:
                pass  # The general path below raises the proper error.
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
        """Finds or makes the node for `name`, whose status the caller has just read as `info`."""
        children = parent.children
        assert children is not None
        node_id = self.id_of(info)
        node = children.get(name)
        if node is not None:
            is_plain = node.id == node_id and node.kind == info.st_mode & KIND_MASK and node.fd >= NO_FD
            if is_plain or self.is_same(node, info, self.fd(parent), name):
                if node.stamp != info.st_ctime_ns + info.st_size:
                    self.notice_change(node, info)
                return node
            self.lost_underneath(parent, name, keep_parent=True)
        node = self.nodes.get(node_id)
        if node is None:
            return self.new_node(node_id, info.st_mode, info.st_ctime_ns + info.st_size, parent, name)
        if self._is_separate_on_overlay(node, parent, name, info):
            return self.new_alias(overlay_links.new_alias(), parent, name)
        self._found_elsewhere(node, parent, info)
        self.attach(node, parent, name)
        return node

    def may_be_lower_link(self, info: os.stat_result, fd: int) -> bool:
        """Whether this is a hard-linked file on overlayfs. `fd` is the file or its directory."""
        is_linked = info.st_nlink > 1 and info.st_mode & KIND_MASK == S_IFREG
        return is_linked and self.magic(os.fstat(fd).st_dev, fd) == filesystems.OVERLAY

    def _is_separate_on_overlay(self, node: Node, parent: Node, name: bytes, info: os.stat_result) -> bool:
        if node.kind != S_IFREG or not self.may_be_lower_link(info, self.fd(parent)):
            return False
        try:
            return overlay_links.are_separate(self.fd(node), self.fd(parent), name)
        except OSError:
            return False

    def new_alias(self, node_id: int, parent: Node, name: bytes) -> Node:
        """A node whose id is not its inode number, so that only its descriptor identifies it."""
        fd = os.open(name, OPEN_FLAGS[PATH], dir_fd=self.fd(parent))
        info = os.fstat(fd)
        self.magic(info.st_dev, fd)
        node = self.new_node(node_id, info.st_mode, stamp_of(info), parent, name)
        self.keep(node, fd, PATH)
        self.pin(node)
        return node

    def new_node(
        self, node_id: int, mode: int, stamp: int, parent: Node, name: bytes, fd: int = NO_FD
    ) -> Node:
        """`fd` may be an O_PATH descriptor below the ceiling, or a `handle_hash`."""
        assert parent.children is not None
        node = self.nodes[node_id] = parent.children[name] = Node(node_id, mode, stamp)
        node.parent, node.name, node.fd = parent, name, fd
        if fd >= 0:
            node.access = PATH
        self.on_name(node, parent, name)
        return node

    def adopt(self, node_id: int, fd: int, parent: Node, name: bytes) -> Node:
        """Makes a permanent node for a directory that cannot be looked up in `parent`, and attaches it there.

        Takes ownership of `fd`.
        """
        info = os.fstat(fd)
        node = self.nodes[node_id] = Node(node_id, info.st_mode, stamp_of(info))
        node.parent, node.name, node.fd, node.access = parent, name, fd, READ
        self._pinned.add(node)
        self.attached.add(node)
        self.attach_root(node, parent, name)
        return node

    def keep_open_for_mounting(self, directory: Node) -> None:
        """Keeps a directory open for good.

        Call before mounting over it, after which its name on the disk leads into cowfs's own mount.
        """
        if directory.parent and directory not in self.attached:
            self.fd(directory, READ)
            self._open.pop(directory, None)
            self._pinned.add(directory)
            self.attached.add(directory)
            self.attach_root(directory, directory.parent, directory.name)

    @staticmethod
    def attach_root(node: Node, parent: Node, name: bytes) -> None:
        """From now on that name leads to `node`, whatever the disk has there."""
        parent.attached_roots = {**(parent.attached_roots or {}), name: node}

    @staticmethod
    def detach_root(parent: Node, name: bytes) -> None:
        parent.attached_roots = {
            each: node for each, node in (parent.attached_roots or {}).items() if each != name
        } or None

    def known_at(self, names: Iterable[bytes], top: Node | None = None) -> Node | None:
        """The node that these names are known to lead to. It does not look at the disk."""
        node: Node | None = top or self.root
        for name in names:
            node = node and ((node.attached_roots or {}).get(name) or (node.children or {}).get(name))
        return node

    def split(self, path: bytes) -> list[bytes]:
        """The names that lead to `path` from the root.

        The name of a further root, such as `../lib`, counts as one.
        """
        tops = [top for top in self.root.attached_roots or () if (path + b"/").startswith(top + b"/")]
        top = max(tops, key=len, default=b"")
        return [name for name in (top, *path[len(top) :].split(b"/")) if name]

    def notice_change(self, node: Node, info: os.stat_result) -> None:
        node.stamp = stamp_of(info)
        if node.lookups:
            node.end_has_moved = True
            self.outdated.add(node)

    def _found_elsewhere(self, node: Node, parent: Node, info: os.stat_result) -> None:
        """Handles a known inode number that appears under a new name: a hard link, a move, or a reuse of the
        number.
        """
        if node in self.ancestry(parent) or node in self.attached:
            raise OSError(errno.ELOOP, "a directory is mounted or was moved inside itself")
        for directory, name in self.names(node):
            if node.kind == S_IFDIR or not self._still_named(node, directory, name):
                self.lost_underneath(directory, name, keep_parent=directory is parent, keep_node=True)
        if node.parent is None and node.fd < 0:
            # No descriptor kept the inode number in use, so it may belong to another file now. A new
            # generation makes the kernel fail requests on the old file, rather than send them to this one.
            node.generation += 1
            node.fd = NO_FD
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
        return self.is_same(node, info, self.fd(directory), name)

    @staticmethod
    def names(node: Node) -> list[tuple[Node, bytes]]:
        return [] if node.parent is None else [(node.parent, node.name), *(node.links or ())]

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
        nameless = [] if node.parent else [node]
        while nameless:
            each_node = nameless.pop()
            each_node.oid = 0
            nameless += (each_node.children or {}).values()
        if not keep_node:
            self.prune(node)
        if not keep_parent:
            self.prune(parent)

    def forget(self, node: Node, count: int) -> None:
        """Handles FUSE_FORGET: the kernel has dropped `count` references."""
        if node.lookups < UNCOUNTED:
            node.lookups = max(0, node.lookups - count)
        elif node.lookups == UNCOUNTED or node.parent is None:
            # The count of a node from an earlier daemon is unknown. One that was looked up again and still
            # has a name is kept.
            node.lookups = 0
        self.prune(node)

    def prune(self, node: Node) -> None:
        """Drops the node if nothing refers to it, and then any directories kept only for it."""
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if node.lookups or node.held or node.children or self.nodes.get(node.id) is not node:
                continue
            if node.attached_roots is not None:
                continue
            del self.nodes[node.id]
            if node.watch:
                self.on_drop(node)
            if node.fd >= 0:
                self._close(node)
            while (parent := node.parent) is not None:
                self.detach(parent, node.name)
                waiting.append(parent)

    # Attributes

    def stat(self, node: Node) -> os.stat_result:
        if node.fd < 0 and (parent := node.parent) is not None:
            try:
                info = os.stat(node.name, dir_fd=self.fd(parent), follow_symlinks=False)
                if self.is_same(node, info, self.fd(parent), node.name):
                    return info
            except (FileNotFoundError, PermissionError):
                pass
        return os.fstat(self.fd(node))

    def handle(self, node: Node) -> int | bytes:
        """A descriptor or path for chmod, utime and the xattr calls.

        They reject an O_PATH descriptor, but accept its link in /proc.
        """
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

    def listing(self, directory: Node) -> list[bytes]:
        fd = self.fd(directory, READ)
        os.lseek(fd, 0, os.SEEK_SET)  # `listdir` starts at the descriptor's current offset.
        return [os.fsencode(name) for name in os.listdir(fd)]

    def readlink(self, node: Node) -> bytes:
        return os.readlink(b"", dir_fd=self.fd(node))
