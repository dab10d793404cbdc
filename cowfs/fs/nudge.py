"""Tells file watchers on the mount what a restore did underneath it.

inotify reports only system calls, so a thread repeats each change through the mount, and the filesystem
plays along for that thread without touching anything: a created file is "missing" until it is made, and a
deleted one is a phantom until it is unlinked.
"""

import contextlib
import errno
import os
import queue
import threading
from array import array
from collections.abc import Sequence
from stat import S_IFDIR, S_IFREG

from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.fs.invalidate import Invalidator
from cowfs.linux import libc
from cowfs.linux.threads import inside_the_mount
from cowfs.tree.nodes import Node

_PHANTOM_IDS = 2**63
_WAITED_FOR = 100


class Nudger:
    def __init__(self, recorder: Recorder, invalidator: Invalidator) -> None:
        self._recorder = recorder
        self._invalidator = invalidator
        self._waiting: queue.SimpleQueue[Touched | threading.Event] = queue.SimpleQueue()
        self._now: Touched | None = None
        self._phantoms = 0
        self._has_phantom = False
        self.thread = -1
        self.shared_thread = array("i", [-1])  # the same, where _shortcuts.c can see it
        self.in_the_mount = threading.Lock()  # which it would keep busy

    def tell(self, touched: Sequence[Touched]) -> None:
        """Returns once the first few have been told; the rest follow."""
        told = threading.Event()
        items: list[Touched | threading.Event] = [*touched[:_WAITED_FOR], told, *touched[_WAITED_FOR:]]
        for item in items:
            self._waiting.put(item)
        told.wait(2)

    def run_once(self) -> None:
        self.thread = self.shared_thread[0] = threading.get_native_id()
        item = self._waiting.get()
        if isinstance(item, threading.Event):
            item.set()
            return
        with self.in_the_mount, inside_the_mount(), contextlib.suppress(OSError):
            try:
                self._replay(item)
            finally:
                self._now, self._has_phantom = None, False

    def _replay(self, item: Touched) -> None:
        tree = self._recorder.tree
        with self._recorder.lock:
            if not item.directory.lookups or tree.root not in tree.ancestry(item.directory):
                return
            exists = os.access(item.name, os.F_OK, dir_fd=tree.fd(item.directory), follow_symlinks=False)
            parts = tree.path(item.directory).split(b"/")
        if exists == (item.event == "deleted"):
            return
        directory = self._open(parts)
        try:
            # Were this not our mount, the calls below would be real.
            if os.fstat(directory).st_dev == self._recorder.kernel.device:
                self._repeat(item, directory)
        finally:
            os.close(directory)

    def _open(self, parts: list[bytes]) -> int:
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        directory = os.open(self._recorder.path, flags)
        for part in filter(None, parts):
            above = directory
            try:
                directory = os.open(part, flags, dir_fd=above)
            finally:
                os.close(above)
        return directory

    def _repeat(self, item: Touched, directory: int) -> None:
        name, kind = item.name, item.node.kind
        if item.event != "modified":
            self._now = item
            self._invalidator.drop_name(item.directory.id, name)
            if item.event == "deleted":
                (os.rmdir if kind == S_IFDIR else os.unlink)(name, dir_fd=directory)
                return
            if kind == S_IFDIR:
                os.mkdir(name, dir_fd=directory)
            elif kind == S_IFREG:
                os.mknod(name, dir_fd=directory)
            else:
                os.symlink(b".", name, dir_fd=directory)
            self._now = None
        # Setting the mtime alone raises IN_MODIFY; closing a writable descriptor, IN_CLOSE_WRITE.
        path = b"/proc/self/fd/%d/%b" % (directory, name)
        libc.set_times(path, (0, libc.UTIME_OMIT), (0, libc.UTIME_NOW), follow=False)
        if kind == S_IFREG:
            os.close(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory))

    def is_pretending(self, directory: Node, name: bytes) -> bool:
        return self._now is not None and self._now.directory is directory and self._now.name == name

    def pretended_lookup(self) -> tuple[Node, os.stat_result] | None:
        assert self._now is not None
        if self._now.event == "created":
            return None
        self._phantoms += 1
        self._has_phantom = True
        mode = (S_IFDIR if self._now.node.kind == S_IFDIR else S_IFREG) | 0o700
        times = {f"st_{name}time_ns": 0 for name in "amc"}
        fields = (mode, 0, 0, 1, os.geteuid(), os.getegid(), 0, 0, 0, 0)
        info = os.stat_result(fields, {**times, "st_blocks": 0, "st_blksize": 4096, "st_rdev": 0})
        phantom = Node(_PHANTOM_IDS + self._phantoms, mode)
        phantom.watch = 1  # so that nobody tries to watch it
        return phantom, info

    def pretend_to_remove(self) -> None:
        """If somebody has just made a real one of that name, the kernel must not take it for dead."""
        if not self._has_phantom:
            raise OSError(errno.EBUSY, "it exists again")

    @staticmethod
    def is_phantom(node: Node) -> bool:
        return node.id > _PHANTOM_IDS and not node.stamp
