"""The filesystem that answers the replay thread (see replay.py). It changes and records nothing.

The change being replayed has already happened, so lookups are overridden to show the state before it. A
created file is missing until that thread creates it, a deleted file has a placeholder until it is unlinked,
and a moved file keeps its old name until it is renamed.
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

_PLACEHOLDER_IDS = 2**63


def _placeholder_attributes(placeholder: Node) -> os.stat_result:
    times = {f"st_{name}time_ns": 0 for name in "amc"}
    fields = (placeholder.kind | 0o700, 0, 0, 1, os.geteuid(), os.getegid(), 0, 0, 0, 0)
    return os.stat_result(fields, {**times, "st_blocks": 0, "st_blksize": 4096, "st_rdev": 0})


class NoopFilesystem(Passthrough):
    """Reports success for the replay thread's changes without making them."""

    def __init__(self, recorder: Recorder, watcher: Watcher) -> None:
        super().__init__(recorder, watcher)
        self.thread = -1
        self.shared_thread = array("i", [-1])  # the same, where the C loop can see it
        self._placeholders = 0
        self._overrides: Mapping[tuple[Node, bytes], Node | None] = {}
        self._was_looked_up = False

    def serve_thread(self, thread: int) -> None:
        """Has the servers route that thread's requests here."""
        self.thread = self.shared_thread[0] = thread

    @contextlib.contextmanager
    def overriding(self, names: Mapping[tuple[Node, bytes], Node | None]) -> Iterator[None]:
        """Within the block, each (directory, name) resolves to the given node, or is missing for None."""
        self._overrides, self._was_looked_up = names, False
        try:
            yield
        finally:
            self._overrides = {}

    def placeholder(self, kind: int) -> Node:
        """A node that represents a deleted file, with an id that no real file has."""
        self._placeholders += 1
        placeholder = Node(_PLACEHOLDER_IDS + self._placeholders, S_IFDIR if kind == S_IFDIR else S_IFREG)
        placeholder.watch = 1  # so that nobody tries to watch it
        return placeholder

    def lookup(self, caller: Caller, parent: Node, name: bytes) -> Found | None:
        if (parent, name) not in self._overrides:
            return super().lookup(caller, parent, name)
        if (node := self._overrides[parent, name]) is None:
            return None
        self._was_looked_up = True
        return node, self._tree.stat(node) if node.id in self.nodes else _placeholder_attributes(node)

    def hand_out(self, node: Node, info: os.stat_result) -> int:
        """An overridden name is not cached, or other processes would see it too."""
        seconds = super().hand_out(node, info)
        return 0 if node in self._overrides.values() else seconds

    def miss_lifetime(self, parent: Node) -> int:
        return 0

    def make(
        self, caller: Caller, parent: Node, name: bytes, mode: int, rdev: int = 0, target: bytes = b""
    ) -> Found:
        return self._tree.lookup(parent, name)

    def remove(self, caller: Caller, parent: Node, name: bytes, directory: bool) -> None:
        self._require_lookup()

    def rename(
        self, caller: Caller, parent: Node, name: bytes, new_parent: Node, new_name: bytes, flags: int
    ) -> None:
        self._require_lookup()
        # Others may have changed either name meanwhile. Now the kernel holds both directories' locks.
        moved = (new_parent.children or {}).get(new_name)
        if moved is not self._overrides[parent, name] or name in (parent.children or ()):
            raise OSError(errno.EBUSY, "it has moved again")

    def setattr(self, caller: Caller, node: Node, **changes: Any) -> os.stat_result:
        return self._tree.stat(node)

    def _require_lookup(self) -> None:
        """Fails unless the kernel got the name from our override.

        Otherwise someone has just created a real file of that name, which the kernel must not take for
        deleted.
        """
        if not self._was_looked_up:
            raise OSError(errno.EBUSY, "it exists again")
