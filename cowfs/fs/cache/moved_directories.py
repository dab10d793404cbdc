"""Tells the kernel that a directory has moved, without detaching the filesystems mounted inside it.

Invalidating a name detaches every mount beneath it, in every namespace. But when a lookup returns a directory
that the kernel has cached under another name, the kernel moves that entry, mounts and all.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence

from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.invalidate import StaleEntries
from cowfs.linux import mounts
from cowfs.linux.isolated import IsolatedThreads
from cowfs.tree.nodes import Node

_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_ATTEMPTS = 20


def holding_mounts(recorder: Recorder) -> set[Node]:
    """The nodes that have a mount on or beneath them. Call without the workspace's lock."""
    tree, found = recorder.tree, mounts.inner_mounts(recorder.kernel.serves)
    with recorder.lock:
        # The names start at the workspace or at an attached root. Trying both can only find too many.
        tops = [tree.root, *(tree.root.attached_roots or {}).values()]
        points = [tree.known_at(each.names, top) for each in found for top in tops]
        return {node for point in points for node in tree.ancestry(point)}


class DirectoryMover:
    """Moves the kernel's cached entries for directories. Call without the workspace's lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._call_isolated = IsolatedThreads(1).call

    def move(self, directories: Collection[Node], stale: StaleEntries) -> None:
        """Moves each directory's cached entry to its real location.

        The names that lead there are removed from `stale`, because invalidating them would detach the mounts.
        """
        recorder, tree = self._recorder, self._recorder.tree
        if not mounts.inner_mounts(recorder.kernel.serves):
            return
        with recorder.lock:
            locations = {node: location for node in directories if (location := recorder.roots.way_to(node))}
        # One may be cached under the name that another needs, so all are first moved out of the way.
        for node, (top, _) in locations.items():
            self._move_aside(node, top)
        for node, (top, names) in locations.items():
            if self._look_up(top, names):
                with recorder.lock:
                    for each in tree.ancestry(node):
                        stale.get(each.parent.id if each.parent else 0, set()).discard(each.name)

    def _move_aside(self, node: Node, top: str) -> None:
        """Has the kernel look the directory up under a name that exists only for that moment."""
        recorder, tree = self._recorder, self._recorder.tree
        name = b".cowfs-moving-" + os.urandom(8).hex().encode()
        with recorder.lock:
            parent = (tree.root.attached_roots or {})[recorder.roots.shown[top]] if top else tree.root
            if tree.nodes.get(node.id) is not node:
                return
            tree.attach_root(node, parent, name)
        try:
            self._look_up(top, [name])
        finally:
            with recorder.lock:
                tree.detach_root(parent, name)

    def _look_up(self, top: str, names: Sequence[bytes]) -> bool:
        path, is_ours = top or self._recorder.path, self._recorder.kernel.serves
        # The kernel gives ESTALE, and does not wait, if someone holds a lock that the move needs.
        return any(self._call_isolated(_look_up_uncached, path, names, is_ours) for _ in range(_ATTEMPTS))


def _look_up_uncached(top: str, names: Sequence[bytes], is_ours: Callable[[int], bool]) -> bool:
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, directory := os.open(top, _FLAGS))
        for name in names:
            if not is_ours(os.fstat(directory).st_dev):
                return False
            # The kernel always repeats the lookup of a name that is about to be created. The link itself
            # always fails, because its source is a directory.
            with contextlib.suppress(OSError):
                os.link(".", name, src_dir_fd=directory, dst_dir_fd=directory)
            opened.callback(os.close, directory := os.open(name, _FLAGS, dir_fd=directory))
        return True
    return False
