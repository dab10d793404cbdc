"""Reads the real directory as it is now. Each call holds the gate's lock only briefly."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IRUSR
from typing import Self

from cowfs.linux.leases import can_lease
from cowfs.store.chunks import Unavailable, data_blocks
from cowfs.store.keys import inode_key, name_key
from cowfs.store.records import BLOCK, ROOT, Meta, Place, meta_of
from cowfs.store.store import Store
from cowfs.tree.nodes import READ, Node, Tree

CHANGED_UNDERNEATH = "it was changed underneath the mount, so what was saved no longer adds up to it"


class LiveEntry:
    """A name in a real directory, with its node and its current `stat`."""

    __slots__ = ("info", "name", "node", "parent")

    def __init__(self, parent: Node, name: bytes, node: Node, info: os.stat_result) -> None:
        self.parent = parent
        self.name = name
        self.node = node
        self.info = info


class Live:
    """Keeps the nodes that it returns from being freed until it is closed.

    A node has a single `held` flag, so only one `Live` may exist at a time.
    """

    def __init__(self, store: Store, tree: Tree, lock: threading.Lock) -> None:
        self.store = store
        self.tree = tree
        self._lock = lock
        self._held: list[Node] = []
        self._directories: dict[int, Node | None] = {ROOT: tree.root}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._held:
            with self._lock:
                for node in self._held[-256:]:
                    node.held = False
                    self.tree.prune(node)
                del self._held[-256:]

    def hold(self, node: Node) -> None:
        """Keeps the node until this object is closed. Call with the lock held."""
        if not node.held:
            node.held = True
            self._held.append(node)

    def child(self, parent: Node, name: bytes) -> LiveEntry | None:
        with self._lock:
            try:
                node, info = self.tree.lookup(parent, name)
            except OSError:
                return None
            self.hold(node)
        return LiveEntry(parent, name, node, info)

    def stat_names(self, parent: Node, names: Iterable[bytes]) -> list[tuple[bytes, os.stat_result]]:
        """Returns the `stat` of each of these names that exists, without keeping their nodes."""
        found = []
        with self._lock:
            for name in names:
                with contextlib.suppress(OSError):
                    node, info = self.tree.lookup(parent, name)
                    self.tree.prune(node)
                    found.append((name, info))
        return found

    def directory(self, oid: int) -> Node | None:
        """Returns the directory's node, if it still exists where the history last recorded it."""
        if oid not in self._directories:
            self._directories[oid] = None
            entry = self.locate(oid)
            if entry and entry.node.kind == S_IFDIR:
                self._directories[oid] = entry.node
        return self._directories[oid]

    def forget_directories(self) -> None:
        self._directories = {ROOT: self.tree.root}

    def directory_or_successor(self, oid: int) -> Node | None:
        """Like `directory`, but for a removed directory returns the one that now has its name."""
        if node := self.directory(oid):
            return node
        record = self.store.object(oid)
        entry = self.at(record.last_place) if record and record.last_place and not record.names else None
        return entry.node if entry and entry.node.kind == S_IFDIR else None

    def at(self, place: Place) -> LiveEntry | None:
        parent = self.directory_or_successor(place[0])
        return self.child(parent, place[1]) if parent else None

    def at_path(self, path: bytes) -> LiveEntry | None:
        node, entry = self.tree.root, None
        for name in self.tree.split(path):
            entry = self.child(node, name) if node.kind == S_IFDIR else None
            if entry is None:
                break
            node = entry.node
        return entry

    def locate(self, oid: int) -> LiveEntry | None:
        """Finds the object under one of the names that the history has for it."""
        record = self.store.object(oid)
        for directory, name in record.names if record else ():
            parent = self.directory(directory)
            if parent and (entry := self.child(parent, name)):
                return entry
        return None

    def oid_of(self, directory: int, entry: LiveEntry) -> int:
        """Returns the entry's oid, or 0 if the history has no record of the file."""
        oid = entry.node.oid or self.store.id_at(name_key((directory, entry.name)))
        if not oid and entry.info.st_nlink > 1 and entry.node.kind != S_IFDIR:
            return self.store.id_at(inode_key(entry.node.id))
        return oid

    def path(self, node: Node, name: bytes = b"") -> bytes:
        with self._lock:
            return self.tree.path(node, name)

    def listing(self, directory: Node) -> list[bytes]:
        with self._lock:
            return self.tree.listing(directory)

    def typed_listing(self, directory: Node) -> list[tuple[bytes, bool]]:
        """Lists each name with whether it is a directory, which readdir(3) usually tells without a stat."""
        with self._lock:
            fd = self.tree.fd(directory, READ)
            os.lseek(fd, 0, os.SEEK_SET)  # `scandir` reads on from the descriptor's current offset.
            with os.scandir(fd) as entries:
                return [(os.fsencode(each.name), each.is_dir(follow_symlinks=False)) for each in entries]

    def walk(self, directory: Node) -> Iterator[LiveEntry]:
        """Yields everything below the directory, children before their parent."""
        for name in self.listing(directory):
            if entry := self.child(directory, name):
                if entry.node.kind == S_IFDIR:
                    yield from self.walk(entry.node)
                yield entry

    def stat(self, node: Node) -> os.stat_result:
        with self._lock:
            return self.tree.stat(node)

    def is_surely_closed(self, entry: LiveEntry) -> bool:
        """Whether no other process has the real file open. Returns False if that cannot be told.

        fcntl(2) grants a write lease only if no other descriptor of the file is open.
        """
        # Opening an unreadable file needs a temporary chmod, which would change its ctime.
        if entry.node.kind != S_IFREG or not entry.info.st_mode & S_IRUSR:
            return False
        with self._lock, contextlib.suppress(OSError):
            return can_lease(self.tree.fd(entry.node, READ), fcntl.F_WRLCK)
        return False

    def meta(self, node: Node) -> Meta:
        with self._lock:
            xattrs = self.tree.xattrs(node)
            target = self.tree.readlink(node) if node.kind == S_IFLNK else b""
            return meta_of(self.tree.stat(node), xattrs, target)

    def data_blocks(self, node: Node, first: int, end: int) -> list[int]:
        with self._lock:
            try:
                return list(data_blocks(self.tree.fd(node, READ), first, end))
            except OSError as error:
                raise Unavailable(f"it cannot be read: {error.strerror}") from None

    def read(self, node: Node, block: int, seen: Meta) -> bytes:
        """Reads one block. Raises Unavailable if the file's size or mtime is no longer that of `seen`."""
        with self._lock:
            try:
                fd = self.tree.fd(node, READ)
                data = os.pread(fd, BLOCK, block * BLOCK)
                info = os.fstat(fd)
            except OSError as error:
                raise Unavailable(f"it cannot be read: {error.strerror}") from None
        if (info.st_size, meta_of(info, None).mtime) != (seen.size, seen.mtime):
            raise Unavailable("it is being written right now")
        return data
