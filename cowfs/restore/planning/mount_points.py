"""Files and directories that another filesystem is mounted on.

The real directory has no such mount, so nothing stops a restore from removing one. The kernel would then
detach the mount, in whichever namespace it is, and all that a tmpfs held would be lost. A directory that
only moves keeps its mounts: see fs/cache/moved_directories.py.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from stat import S_IFDIR

from cowfs.history.live import LiveEntry
from cowfs.linux import mounts
from cowfs.restore.plan import Action
from cowfs.restore.units.unit import Surroundings
from cowfs.tree.nodes import Node, Tree

_MOUNTED_ON = "another filesystem is mounted on it; unmount that first, or stop the container that did"
_MOUNTED_INSIDE = "another filesystem is mounted inside it, and cannot move along; unmount that first"


class MountPoints:
    """The mount points inside the workspace, in any mount namespace."""

    def __init__(self, tree: Tree, around: Surroundings) -> None:
        self._tree = tree
        self._around = around

    @cached_property
    def _nodes(self) -> set[Node]:
        found = (
            self._tree.known_at(self._names(each)) for each in mounts.inner_mounts(self._around.is_mount)
        )
        return set(filter(None, found))

    def _names(self, mount: mounts.InnerMount) -> Sequence[bytes]:
        """The mount point's path components from the workspace's root.

        A further root may be on another device.
        """
        if mount.device == self._around.device:
            return mount.names
        top = next((each.path for each in mounts.table() if each.device_number == mount.device), "/")
        path = self._around.relative(os.path.join(top, *map(os.fsdecode, mount.names)))
        return self._tree.split(path or b"")

    def _is_mounted_on(self, entry: LiveEntry) -> bool:
        return bool(entry.node.lookups) and entry.node in self._nodes

    def why_blocked(self, action: Action) -> str:
        """The message of a conflict if the action would detach a mount, and otherwise an empty string."""
        entry = action.current
        is_directory = entry is not None and entry.node.kind == S_IFDIR
        leaves = action.going or (action.moves and not is_directory)
        if any(map(self._is_mounted_on, [*action.displaced, *([entry] if entry and leaves else [])])):
            return _MOUNTED_ON
        # In a directory without an inotify watch the kernel does not cache names. Any lookup of the old name
        # would then detach the mount before the kernel hears of the move.
        is_at_risk = entry and action.moves and entry.node.lookups and entry.node.watch < 0
        if entry and is_at_risk and any(entry.node in self._tree.ancestry(each) for each in self._nodes):
            return _MOUNTED_INSIDE
        return ""
