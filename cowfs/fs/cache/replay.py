"""Notifies file watchers on the mount of changes that bypassed it: restores, and edits underneath.

inotify reports only system calls, so a thread repeats each change through the mount. The servers route that
thread's requests to `NoopFilesystem`, which reports success and changes nothing.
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


class _Event(NamedTuple):
    change: Touched
    moved_from: Touched | None = None


def _events(touched: Sequence[Touched]) -> Iterator[_Event]:
    """Turns changes into events. A deletion followed by a creation of the same node is one move."""
    departure = None
    for each in touched:
        if departure and each.event == "created" and each.node is departure.node:
            yield _Event(each, departure)
        else:
            if departure:
                yield _Event(departure)
            if each.event != "deleted":
                yield _Event(each)
        departure = each if each.event == "deleted" else None
    if departure:
        yield _Event(departure)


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
    """A queue of changes to replay, and the job that replays them."""

    def __init__(self, recorder: Recorder, invalidator: Invalidator, noop_filesystem: NoopFilesystem) -> None:
        self._recorder = recorder
        self._invalidator = invalidator
        self._noop_filesystem = noop_filesystem
        self._waiting: queue.SimpleQueue[_Event | threading.Event] = queue.SimpleQueue()
        # This one thread makes every system call on the mount, and owns the descriptors that they open.
        self._call_isolated = IsolatedThreads(1).call
        # Held during a replay, whose descriptors would make an unmount fail.
        self.in_the_mount = threading.Lock()
        self._holding_mounts: set[Node] = set()
        self._mounts_expire = 0.0

    def replay(self, touched: Sequence[Touched]) -> None:
        """Queues the changes, and waits briefly for the first `_WAITED_FOR` of them to be replayed."""
        self._mounts_expire = 0.0
        events, replayed = list(_events(touched)), threading.Event()
        items: list[_Event | threading.Event] = [*events[:_WAITED_FOR], replayed, *events[_WAITED_FOR:]]
        for item in items:
            self._waiting.put(item)
        replayed.wait(2)

    def replay_later(self, touched: Sequence[Touched]) -> None:
        """Queues the changes unless the queue is full: a writer underneath can outrun the replay."""
        if self._waiting.qsize() < _MOST_BEHIND:
            for item in _events(touched):
                self._mounts_expire = 0.0
                self._waiting.put(item)

    def run_once(self) -> None:
        item = self._waiting.get()
        if isinstance(item, threading.Event):
            item.set()
            return
        if self._noop_filesystem.thread < 0:
            self._noop_filesystem.serve_thread(self._call_isolated(threading.get_native_id))
        with self.in_the_mount:
            if self._holds_a_mount(item.change):
                # Replaying a creation invalidates the name, which would detach the mount.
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
        """Opens the change's directory through the mount. Raises if a later change has superseded it."""
        recorder, tree = self._recorder, self._recorder.tree
        with recorder.lock:
            location = recorder.roots.way_to(change.directory) if change.directory.lookups else None
            if location is None or change.name in (change.directory.attached_roots or ()):
                raise FileNotFoundError
            exists = os.access(change.name, os.F_OK, dir_fd=tree.fd(change.directory), follow_symlinks=False)
        if exists == (change.event == "deleted"):
            raise FileNotFoundError
        top, names = location
        directory = self._call_isolated(_open_directory, top or recorder.path, names)
        opened.callback(self._call_isolated, os.close, directory)
        # On any other filesystem, the calls that follow would really change files.
        if not recorder.kernel.serves(self._call_isolated(os.fstat, directory).st_dev):
            raise FileNotFoundError
        return directory

    @contextlib.contextmanager
    def _overriding(self, *names: tuple[Touched, Node | None]) -> Iterator[None]:
        with self._noop_filesystem.overriding(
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
            with self._overriding((old, node), (new, None)):
                self._call_isolated(
                    os.rename, old.name, new.name, src_dir_fd=old_directory, dst_dir_fd=new_directory
                )
        finally:
            with self._recorder.lock:
                tree.forget(node, 1)

    def _remove(self, change: Touched, directory: int) -> None:
        with self._overriding((change, self._noop_filesystem.placeholder(change.node.kind))):
            remove = os.rmdir if change.node.kind == S_IFDIR else os.unlink
            self._call_isolated(remove, change.name, dir_fd=directory)

    def _make_or_modify(self, change: Touched, directory: int) -> None:
        name, kind = change.name, change.node.kind
        # Invalidate first, because a file watcher reads the file as soon as it is notified.
        self._invalidator.drop_node(change.node.id)
        if change.event == "created":
            with self._overriding((change, None)):
                if kind == S_IFDIR:
                    self._call_isolated(os.mkdir, name, dir_fd=directory)
                elif kind == S_IFREG:
                    self._call_isolated(os.mknod, name, dir_fd=directory)
                else:
                    self._call_isolated(os.symlink, b".", name, dir_fd=directory)
        self._call_isolated(self._touch, directory, name, kind)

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
