"""The node table: the names that the kernel may have cached, in a memfd that the next daemon reads.

The kernel goes on using the node ids that a dead daemon gave it. They are inode numbers, so the next daemon
only needs each node's name in order to look it up again. Entries are only appended, and a name that has gone
is simply not found. When the table is full it is rewritten from the tree. Daemons of other versions read it,
so its layout must not change.
"""

import contextlib
import fcntl
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from stat import S_IFDIR, S_IFREG
from struct import Struct
from typing import NamedTuple

from cowfs.errors import CowfsError
from cowfs.linux import libc
from cowfs.tree import overlay_links
from cowfs.tree.inode import handle_hash
from cowfs.tree.nodes import NO_FD, PATH, READ, UNCOUNTED, WRITE, Node, Tree, stamp_of

_ENTRY = Struct("=QQqI?H")  # node, directory, stamp, generation, is reborn, length of the name that follows
_HEAD_BYTES = 8  # the offset at which whole entries end
_INCOMPLETE = -1
_LEAST_BYTES = 1 << 20
_ROOM_TO_GROW = 4

NodeVersion = tuple[int, int, bool]  # stamp, generation, is reborn
Names = dict[int, dict[bytes, int]]  # by directory, the node id of each name
# `Shortcuts.rebuild_unchanged`
Shortcut = Callable[[Node, Names, dict[int, NodeVersion], dict[int, int], dict[int, int]], list[Node]]


class RebuiltNodes(NamedTuple):
    """What `NodeTable.rebuild` could not settle before the mount is served again."""

    nameless: list[Node]  # the files that only a descriptor holds, and those that are gone
    doubtful: dict[tuple[Node, bytes], Node | None]  # names that the kernel may have wrong, and what each is


def _entry(node: Node, directory: Node, name: bytes) -> bytes:
    entry = _ENTRY.pack(node.id, directory.id, node.stamp, node.generation, node.is_reborn, len(name)) + name
    if node.fd >= NO_FD:
        return entry
    # A node without a descriptor keeps a hash of its file handle in `fd`, as a negative number. A second
    # entry, with no name, carries that hash in its directory field.
    return entry + _ENTRY.pack(node.id, -node.fd, node.stamp, node.generation, node.is_reborn, 0)


class NodeTable:
    """Writes the table, or reads an inherited one. Callers hold the workspace's lock."""

    def __init__(self, tree: Tree, inherited: int | None = None) -> None:
        self._tree = tree
        self._hashes: dict[int, int] = {}  # file handle hashes by node id, during `rebuild`
        self._inherited: dict[int, int] = {}  # the previous daemon's descriptors by node id, during `rebuild`
        self.fd = libc.memfd_create(b"cowfs-node-table") if inherited is None else inherited
        if inherited is None:
            self._rewrite()
        else:
            self._map()

    def _map(self) -> None:
        self._memory = mmap.mmap(self.fd, 0)
        self._end = memoryview(self._memory)[:_HEAD_BYTES].cast("q")
        if self._end[0] == _INCOMPLETE:
            raise CowfsError("mount_failed", "the previous daemon had no memory for its table of open files")
        if self._tree.name_table is not None:
            self._tree.name_table = self._memory

    def follow_tree(self) -> None:
        """From now on, appends each name that the tree learns. So does fs/shortcuts/nodes.c."""
        self._tree.on_name, self._tree.name_table = self._note, self._memory
        self._tree.on_hash = lambda node: self._tree.on_name(node, node, b"")

    def _note(self, node: Node, directory: Node, name: bytes) -> None:
        memory = self._memory
        try:
            memory.seek(self._end[0])
            memory.write(_entry(node, directory, name))
        except ValueError:
            self.renew()
        else:
            self._end[0] = memory.tell()

    def renew(self) -> None:
        """Rewrites the table from the tree. If memory runs out, marks it as unusable for a takeover."""
        try:
            self._rewrite()
        except OSError:
            self._end[0] = _INCOMPLETE
            self._tree.on_name, self._tree.name_table = lambda node, directory, name: None, None

    def _rewrite(self) -> None:
        tree = self._tree
        entries = b"".join(
            _entry(node, *name) for node in tree.nodes.values() for name in tree.names(node) or [(node, b"")]
        )
        end = _HEAD_BYTES + len(entries)
        with open(libc.memfd_create(b"cowfs-node-table"), "wb") as file:
            file.write(Struct("=q").pack(end) + entries)
            file.truncate(max(_LEAST_BYTES, end * _ROOM_TO_GROW))
            os.dup2(file.fileno(), self.fd, inheritable=False)
        self._map()

    def _read(self) -> tuple[dict[int, NodeVersion], Names]:
        """The latest entry for each node, and the latest node id for each name, by directory."""
        nodes: dict[int, NodeVersion] = {}
        names: Names = defaultdict(dict)
        data, position = self._memory[: self._end[0]], _HEAD_BYTES
        unpack, size, end = _ENTRY.unpack_from, _ENTRY.size, len(data)
        while position < end:
            node_id, directory, stamp, generation, is_reborn, length = unpack(data, position)
            position += size + length
            nodes[node_id] = stamp, generation, is_reborn
            if length:
                names[directory][data[position - length : position]] = node_id
            elif directory != node_id:
                self._hashes[node_id] = -directory
        return nodes, names

    def rebuild(
        self,
        in_flight: Collection[tuple[int, bytes]],
        descriptors: Iterable[int],
        watch: Callable[[Node], None],
        shortcut: Shortcut,
    ) -> RebuiltNodes:
        """Rebuilds the previous daemon's nodes, and marks as outdated those that have changed since.

        `in_flight` are the names in its unanswered requests. It may have changed them without updating the
        table, and our answers will update the kernel. `descriptors` are all that it had open. Each is closed
        unless it refers to a node's inode. `shortcut` rebuilds the names that have not changed.
        """
        tree = self._tree
        known, names = self._read()
        self._sort_descriptors(descriptors, known)
        for directory_id, name in in_flight:
            names[directory_id].setdefault(name, 0)
        doubtful: dict[tuple[Node, bytes], Node | None] = {}
        waiting = [node for node in tree.nodes.values() if node.lookups and node.kind == S_IFDIR]
        while waiting:
            directory = waiting.pop()
            if not directory.watch:
                watch(directory)  # First, so that nothing can change unseen after its names were checked.
            waiting += shortcut(directory, names, known, self._inherited, self._hashes)
            for name, noted in names.pop(directory.id, {}).items():
                node = self._rebuild_name(directory, name, noted, known, watch)
                if node is None or node.id != noted or node.is_reborn:
                    doubtful[directory, name] = node
                if node and node.kind == S_IFDIR:
                    waiting.append(node)
            doubtful.update({(directory, name): None for name in self._new_names(directory, known)})
        self.follow_tree()
        for directory_id, name in in_flight:
            if (parent := tree.nodes.get(directory_id)) and (node := doubtful.pop((parent, name), None)):
                self._note(node, parent, name)
        nameless = [
            node for each in list(self._inherited) if (node := self._rebuild_nameless(each, known[each]))
        ]
        self._hashes.clear()
        nameless += [self._rebuild_lost(each, known[each]) for each in known.keys() - tree.nodes.keys()]
        return RebuiltNodes(nameless, doubtful)

    def _sort_descriptors(self, descriptors: Iterable[int], known: Collection[int]) -> None:
        tree = self._tree
        for fd in descriptors:
            try:
                info = os.fstat(fd)
                node_id = tree.id_of(info)
                # A hard link in a lower layer shares its number with another node.
                is_usable = node_id in known and not tree.may_be_lower_link(info, fd)
                if is_usable and self._inherited.setdefault(node_id, fd) == fd:
                    continue
            except OSError:
                pass  # A network filesystem may have lost the file.
            os.close(fd)

    def _give_descriptor(self, node: Node) -> None:
        fd = self._inherited.pop(node.id)
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        self._tree.keep(node, fd, PATH if flags & os.O_PATH else WRITE if flags & os.O_RDWR else READ)

    def _rebuild_lost(self, node_id: int, was: NodeVersion) -> Node:
        """Keeps a node for a file that has gone.

        The kernel may still have its pages, so a file that reuses its inode number must get a new generation.
        """
        node = self._tree.nodes[node_id] = Node(node_id, S_IFREG)
        node.lookups, node.generation = UNCOUNTED, was[1]
        return node

    def _rebuild_name(
        self,
        directory: Node,
        name: bytes,
        noted: int,
        known: dict[int, NodeVersion],
        watch: Callable[[Node], None],
    ) -> Node | None:
        tree = self._tree
        try:
            if overlay_links.is_alias(noted) and noted not in tree.nodes:
                tree.new_alias(noted, directory, name)
            node, info = tree.lookup(directory, name)
        except OSError:
            return None
        if (was := known.get(node.id)) is None:
            tree.prune(node)
            return None
        if not node.lookups:
            _, node.generation, node.is_reborn = was
        node.lookups, stamp = UNCOUNTED, was[0]
        hashed = self._hashes.pop(node.id, None)
        if node.fd < 0 and node.id in self._inherited:
            self._give_descriptor(node)
        elif node.fd < 0 and hashed is not None:
            node.fd = hashed if stamp == node.stamp else handle_hash(tree.fd(directory), name)
            if node.fd != hashed:  # The number has passed to another file.
                node.generation, node.is_reborn = node.generation + 1, True
        if stamp != node.stamp:
            tree.notice_change(node, info)
        if info.st_nlink > 1 and node.kind != S_IFDIR and not node.watch:
            watch(node)
        return node

    def _new_names(self, directory: Node, known: dict[int, NodeVersion]) -> list[bytes]:
        """The names that have appeared in the directory, which the kernel may have cached as missing."""
        tree, was = self._tree, known.get(directory.id)
        with contextlib.suppress(OSError):
            if was is None or was[0] != stamp_of(tree.stat(directory)):
                tree.outdated.add(directory)
                taken = {**(directory.children or {}), **(directory.attached_roots or {})}
                return [name for name in tree.listing(directory) if name not in taken]
        return []

    def _rebuild_nameless(self, node_id: int, was: NodeVersion) -> Node | None:
        tree = self._tree
        if node_id in tree.nodes:
            os.close(self._inherited.pop(node_id))
            return None
        info = os.fstat(self._inherited[node_id])
        node = tree.nodes[node_id] = Node(node_id, info.st_mode, stamp_of(info))
        node.lookups, node.generation = UNCOUNTED, was[1]
        self._give_descriptor(node)
        tree.pin(node)
        return node
