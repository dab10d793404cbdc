"""Descriptors for nodes: a bounded number stay open, and the rest are opened again by name.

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
from typing import TypeVar

from cowfs.tree.inode import KIND_MASK, Node, stale, stamp_of

PATH, READ, WRITE = range(3)
OPEN_FLAGS = [
    flags | os.O_NOFOLLOW | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY
    for flags in (os.O_PATH, os.O_RDONLY, os.O_RDWR)
]
_MOST_DESCRIPTORS = 2048

Result = TypeVar("Result")


def _let_go(fd: int) -> None:
    """A network filesystem may fail a close. The descriptor is gone all the same."""
    try:  # noqa: SIM105
        os.close(fd)
    except OSError:
        pass


class Descriptors(ABC):
    """A base of `Tree` and no member, as every request goes through `fd`."""

    def __init__(self) -> None:
        self._open: OrderedDict[Node, None] = OrderedDict()
        self._writable: set[Node] = set()
        self._pinned: set[Node] = set()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = max(16, min(limit // 4, _MOST_DESCRIPTORS))
        self._most_pinned = limit // 2
        self._uid = os.geteuid()
        self.on_restamp: Callable[[Node, os.stat_result, os.stat_result], None] = lambda *_: None
        self.while_lent: Callable[[Node, os.stat_result, int], contextlib.AbstractContextManager[None]] = (
            lambda *_: contextlib.nullcontext()
        )

    @abstractmethod
    def id_of(self, info: os.stat_result) -> int: ...

    @abstractmethod
    def lost_underneath(
        self, parent: Node, name: bytes, keep_parent: bool = False, keep_node: bool = False
    ) -> None:
        """The name no longer leads to its node."""

    @staticmethod
    def ancestry(node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = node.parent

    def pin(self, node: Node) -> None:
        """Keeps the descriptor of a node that has lost its name: it may be open, and cannot be reopened."""
        if node in self._open and len(self._pinned) < self._most_pinned:
            del self._open[node]
            self._pinned.add(node)

    def unpin(self, node: Node) -> None:
        self._pinned.discard(node)
        self._open[node] = None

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

    def retrying(self, node: Node, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except PermissionError:
            return self.with_access(node, action)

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
