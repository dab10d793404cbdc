"""Tells file watchers on the mount of changes that did not pass through it: a restore's, or edits underneath.

inotify reports only system calls, so a thread repeats each change through the mount. The doors hand that
thread's requests to `Charade`, which plays along and touches nothing.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from stat import S_IFDIR, S_IFREG
from typing import NamedTuple

from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.invalidate import Invalidator
from cowfs.fs.cache.moved_directories import holding_mounts
from cowfs.fs.cache.noop_filesystem import NoopFilesystem
from cowfs.linux import libc
from cowfs.linux.isolated import IsolatedThreads
from cowfs.tree.nodes import Node

_WAITED_FOR = 100
_MOST_BEHIND = 20_000
_MOUNTS_TRUSTED_SECONDS = 0.5


class _News(NamedTuple):
    change: Touched
    moved_from: Touched | None = None


def _news(touched: Sequence[Touched]) -> Iterator[_News]:
    """A file that lost one name and then gained another has moved."""
    departure = None
    for each in touched:
        if departure and each.event == "created" and each.node is departure.node:
            yield _News(each, departure)
        else:
            if departure:
                yield _News(departure)
            if each.event != "deleted":
                yield _News(each)
        departure = each if each.event == "deleted" else None
    if departure:
        yield _News(departure)


def _open_directory(top: str, names: Sequence[bytes]) -> int:
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    directory = os.open(top, flags)
    for name in names:
        above = directory
        try:
            directory = os.open(name, flags, dir_fd=above)
        finally:
            os.close(above)
    return directory


class Replayer:
    def __init__(self, recorder: Recorder, invalidator: Invalidator, noop_filesystem: NoopFilesystem) -> None:
        self._recorder = recorder
        self._invalidator = invalidator
        self._noop_filesystem = noop_filesystem
        self._waiting: queue.SimpleQueue[_News | threading.Event] = queue.SimpleQueue()
        # It makes each system call on the mount, and holds the descriptors that those open.
        self._inside = IsolatedThreads(1).call
        self.in_the_mount = threading.Lock()  # which it would keep busy
        self._holding_mounts: set[Node] = set()
        self._mounts_expire = 0.0

    def tell(self, touched: Sequence[Touched]) -> None:
        """Returns once the first few have been told; the rest follow."""
        self._mounts_expire = 0.0
        news, told = list(_news(touched)), threading.Event()
        items: list[_News | threading.Event] = [*news[:_WAITED_FOR], told, *news[_WAITED_FOR:]]
        for item in items:
            self._waiting.put(item)
        told.wait(2)

    def tell_later(self, touched: Sequence[Touched]) -> None:
        """A program underneath can outrun the replay for ever, so a backlog drops what is new."""
        if self._waiting.qsize() < _MOST_BEHIND:
            for item in _news(touched):
                self._mounts_expire = 0.0
                self._waiting.put(item)

    def run_once(self) -> None:
        item = self._waiting.get()
        if isinstance(item, threading.Event):
            item.set()
            return
        if self._noop_filesystem.thread < 0:
            self._noop_filesystem.play_to(self._inside(threading.get_native_id))
        with self.in_the_mount:
            if self._holds_a_mount(item.change):
                # Pretending that it is missing would detach the mount.
                item = item._replace(change=item.change._replace(event="modified"))
            elif item.moved_from and self._attempt(item.change, item.moved_from):
                return
            for change in filter(None, (item.moved_from, item.change)):
                self._attempt(change, None)

    def _holds_a_mount(self, change: Touched) -> bool:
        if change.event != "created" or change.node.kind != S_IFDIR or not change.node.lookups:
            return False
        if time.monotonic() > self._mounts_expire:
            self._mounts_expire = time.monotonic() + _MOUNTS_TRUSTED_SECONDS
            self._holding_mounts = holding_mounts(self._recorder)
        return change.node in self._holding_mounts

    def _attempt(self, change: Touched, moved_from: Touched | None) -> bool:
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            directory = self._enter(change, opened)
            if moved_from:
                self._move(moved_from, self._enter(moved_from, opened), change, directory)
            elif change.event == "deleted":
                self._remove(change, directory)
            else:
                self._make_or_modify(change, directory)
            return True
        return False

    def _enter(self, change: Touched, opened: contextlib.ExitStack) -> int:
        """Opens the change's directory through the mount. Raises if the change is no longer the truth."""
        recorder, tree = self._recorder, self._recorder.tree
        with recorder.lock:
            way = recorder.roots.way_to(change.directory) if change.directory.lookups else None
            if way is None or change.name in (change.directory.attached_roots or ()):
                raise FileNotFoundError
            exists = os.access(change.name, os.F_OK, dir_fd=tree.fd(change.directory), follow_symlinks=False)
        if exists == (change.event == "deleted"):
            raise FileNotFoundError
        top, names = way
        directory = self._inside(_open_directory, top or recorder.path, names)
        opened.callback(self._inside, os.close, directory)
        # Were this not our mount, the calls that follow would be real.
        if not recorder.kernel.serves(self._inside(os.fstat, directory).st_dev):
            raise FileNotFoundError
        return directory

    @contextlib.contextmanager
    def _pretending(self, *names: tuple[Touched, Node | None]) -> Iterator[None]:
        with self._noop_filesystem.pretending(
            {(change.directory, change.name): node for change, node in names}
        ):
            for change, _ in names:
                self._invalidator.drop_name(change.directory.id, change.name)
            yield

    def _move(self, old: Touched, old_directory: int, new: Touched, new_directory: int) -> None:
        tree = self._recorder.tree
        with self._recorder.lock:
            node, _ = tree.lookup(new.directory, new.name)
            node.lookups += 1  # The kernel may forget it as its names are dropped.
        try:
            with self._pretending((old, node), (new, None)):
                self._inside(
                    os.rename, old.name, new.name, src_dir_fd=old_directory, dst_dir_fd=new_directory
                )
        finally:
            with self._recorder.lock:
                tree.forget(node, 1)

    def _remove(self, change: Touched, directory: int) -> None:
        with self._pretending((change, self._noop_filesystem.phantom(change.node.kind))):
            remove = os.rmdir if change.node.kind == S_IFDIR else os.unlink
            self._inside(remove, change.name, dir_fd=directory)

    def _make_or_modify(self, change: Touched, directory: int) -> None:
        name, kind = change.name, change.node.kind
        self._invalidator.drop_node(change.node.id)  # A watcher reads the file the moment that it hears.
        if change.event == "created":
            with self._pretending((change, None)):
                if kind == S_IFDIR:
                    self._inside(os.mkdir, name, dir_fd=directory)
                elif kind == S_IFREG:
                    self._inside(os.mknod, name, dir_fd=directory)
                else:
                    self._inside(os.symlink, b".", name, dir_fd=directory)
        self._inside(self._touch, directory, name, kind)

    def _touch(self, directory: int, name: bytes, kind: int) -> None:
        # Setting the mtime alone raises IN_MODIFY; closing a writable descriptor, IN_CLOSE_WRITE.
        path = b"/proc/thread-self/fd/%d/%b" % (directory, name)
        info = os.stat(name, dir_fd=directory, follow_symlinks=False)
        if not self._recorder.kernel.serves(info.st_dev):
            return  # Something is mounted on it.
        libc.set_times(path, (0, libc.UTIME_OMIT), (0, libc.UTIME_NOW), follow=False)
        # While a file is open for writing, running it fails with ETXTBSY.
        if kind == S_IFREG and not info.st_mode & 0o111:
            os.close(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory))
