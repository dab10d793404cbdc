"""The filesystem as the replay's thread sees it. It changes nothing, and never reaches the gate.

A file that was created is missing until that thread makes it, one that was deleted is a phantom until it is
unlinked, and one that moved still has its old name until it is renamed.
"""

import contextlib
import errno
import os
from array import array
from collections.abc import Iterator, Mapping
from stat import S_IFDIR, S_IFREG
from typing import Any

from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.watcher import Watcher
from cowfs.fs.passthrough import Caller, Found, Passthrough
from cowfs.tree.nodes import Node

_PHANTOM_IDS = 2**63


def _phantom_attributes(phantom: Node) -> os.stat_result:
    times = {f"st_{name}time_ns": 0 for name in "amc"}
    fields = (phantom.kind | 0o700, 0, 0, 1, os.geteuid(), os.getegid(), 0, 0, 0, 0)
    return os.stat_result(fields, {**times, "st_blocks": 0, "st_blksize": 4096, "st_rdev": 0})


class NoopFilesystem(Passthrough):
    def __init__(self, recorder: Recorder, watcher: Watcher) -> None:
        super().__init__(recorder, watcher)
        self.thread = -1
        self.shared_thread = array("i", [-1])  # the same, where _shortcuts.c can see it
        self._phantoms = 0
        self._pretended: Mapping[tuple[Node, bytes], Node | None] = {}
        self._is_believed = False

    def play_to(self, thread: int) -> None:
        self.thread = self.shared_thread[0] = thread

    @contextlib.contextmanager
    def pretending(self, names: Mapping[tuple[Node, bytes], Node | None]) -> Iterator[None]:
        self._pretended, self._is_believed = names, False
        try:
            yield
        finally:
            self._pretended = {}

    def phantom(self, kind: int) -> Node:
        self._phantoms += 1
        phantom = Node(_PHANTOM_IDS + self._phantoms, S_IFDIR if kind == S_IFDIR else S_IFREG)
        phantom.watch = 1  # so that nobody tries to watch it
        return phantom

    def lookup(self, caller: Caller, parent: Node, name: bytes) -> Found | None:
        if (parent, name) not in self._pretended:
            return super().lookup(caller, parent, name)
        if (node := self._pretended[parent, name]) is None:
            return None
        self._is_believed = True
        return node, self._tree.stat(node) if node.id in self.nodes else _phantom_attributes(node)

    # The kernel must not keep a pretence for anyone else.

    def hand_out(self, node: Node, info: os.stat_result) -> int:
        seconds = super().hand_out(node, info)
        return 0 if node in self._pretended.values() else seconds

    def miss_lifetime(self, parent: Node) -> int:
        return 0

    def make(
        self, caller: Caller, parent: Node, name: bytes, mode: int, rdev: int = 0, target: bytes = b""
    ) -> Found:
        return self._tree.lookup(parent, name)

    def remove(self, caller: Caller, parent: Node, name: bytes, directory: bool) -> None:
        self._require_belief()

    def rename(
        self, caller: Caller, parent: Node, name: bytes, new_parent: Node, new_name: bytes, flags: int
    ) -> None:
        self._require_belief()
        # Others may have changed either name meanwhile. Now the kernel holds both directories' locks.
        moved = (new_parent.children or {}).get(new_name)
        if moved is not self._pretended[parent, name] or name in (parent.children or ()):
            raise OSError(errno.EBUSY, "it has moved again")

    def setattr(self, caller: Caller, node: Node, **changes: Any) -> os.stat_result:
        return self._tree.stat(node)

    def _require_belief(self) -> None:
        """If somebody has just made a real file of that name, the kernel must not take it for gone."""
        if not self._is_believed:
            raise OSError(errno.EBUSY, "it exists again")
