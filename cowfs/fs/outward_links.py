"""Detects writes through symlinks that lead out of the workspace.

Such writes never reach the mount and cannot be undone, so each is recorded as a gap. The kernel reads a
symlink before it follows it, which tells us the links in use. Their targets are checked for new ctimes at
each step boundary, until no turn is open.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from stat import S_IFLNK, S_ISDIR, S_ISREG
from typing import NamedTuple

from cowfs.capture.recorder import Recorder
from cowfs.fs.nested_mounts import MOST_SEARCHED, WITHOUT_FILES, ctimes_beneath
from cowfs.linux import mounts, served_user
from cowfs.locate import FILESYSTEM_TYPE, is_within
from cowfs.store.reasons import Reason
from cowfs.tree.nodes import Node

_CLOCK_REALTIME_COARSE = 5  # No later write gets a ctime before this clock's time.
# These filesystems are not searched: the end of a step must not wait for a server that may be down.
_REMOTE = ("nfs", "cifs", "smb", "ceph", "9p", "afs", "lustre", "autofs", "fuse")


class _Link(NamedTuple):
    path: bytes
    target: str  # absolute
    since: int  # when the link was first read; a later ctime means a write


class OutwardLinks:
    """The symlinks out of the workspace that were read during the open turns."""

    def __init__(self, recorder: Recorder, is_ours: Callable[[int], bool]) -> None:
        """`is_ours` says whether this daemon serves a device."""
        self._recorder = recorder
        self._is_ours = is_ours
        self._links: dict[Node, _Link] = {}
        self._seen: dict[bytes, int] = {}  # the ctimes that have been reported

    def note(self, node: Node, text: bytes) -> None:
        """Call with the lock held, when the kernel reads a symlink."""
        if node in self._links or not (text.startswith(b"/") or b".." in text):
            return
        workspace, path = self._recorder.path, self._recorder.tree.path(node)
        target = os.path.normpath(
            os.path.join(workspace, os.fsdecode(os.path.join(os.path.dirname(path), text)))
        )
        if not self._is_recorded(target):
            self._links[node] = _Link(path, target, time.clock_gettime_ns(_CLOCK_REALTIME_COARSE))

    def note_all_known(self) -> None:
        """Tracks every known symlink. After a takeover the kernel may follow one from its cache, unseen."""
        tree = self._recorder.tree
        with self._recorder.lock:
            for node in [node for node in tree.nodes.values() if node.kind == S_IFLNK]:
                try:
                    self.note(node, tree.readlink(node))
                except OSError:
                    continue

    def _is_recorded(self, path: str) -> bool:
        return any(is_within(path, top) for top in (self._recorder.path, *tuple(self._recorder.roots.shown)))

    def release(self) -> list[Node]:
        """If no turn is open, stops tracking the links and returns their nodes.

        The caller must invalidate those, so that the kernel reads each link again on its next use.
        """
        with self._recorder.lock:
            if self._recorder.open_turns.marked:
                return []
            nodes, self._links, self._seen = list(self._links), {}, {}
        return nodes

    def followed(self) -> list[_Link]:
        with self._recorder.lock:
            return list(self._links.values())

    @served_user.users_rights()
    def gaps(self, links: Sequence[_Link]) -> list[tuple[Reason, bytes]]:
        """A gap for each file behind these links that has changed since the last call.

        Do not hold the workspace's lock, because a target's path may lead through our own mount.
        """
        table, budget, found = mounts.table(), MOST_SEARCHED, []
        for link in links:
            target = link.target if _is_remote(_holder(table, link.target)) else os.path.realpath(link.target)
            mount = _holder(table, target)
            is_unwritable = mount and (not mount.is_writable or mount.type in WITHOUT_FILES)
            if is_unwritable or self._is_recorded(target):
                continue
            if _is_remote(mount):
                found.append((Reason.THROUGH_SYMLINK_UNSEARCHED, link.path))
                continue
            ctimes = list(islice(self._ctimes(target, link.path), budget + 2))
            if len(ctimes) == budget + 2:
                found.append((Reason.THROUGH_SYMLINK_UNSEARCHED, link.path))
            budget = max(0, budget - len(ctimes))
            new = {path: ctime for path, ctime in ctimes if link.since <= ctime != self._seen.get(path)}
            self._seen |= new
            found += [(Reason.THROUGH_SYMLINK, path) for path in new]
        return found

    def _ctimes(self, target: str, shown_as: bytes) -> Iterator[tuple[bytes, int]]:
        try:
            info = os.lstat(target)
        except OSError:
            return
        if self._is_ours(info.st_dev) or not (S_ISREG(info.st_mode) or S_ISDIR(info.st_mode)):
            return
        skipped = [os.fsencode(path) for path in (self._recorder.path, self._recorder.store.directory)]
        yield from ctimes_beneath(os.fsencode(target), shown_as, skipped)


def _holder(table: Sequence[mounts.MountPoint], path: str) -> mounts.MountPoint | None:
    """The mount that holds `path`. Of several mounts on one directory, the last in the table is on top."""
    above = [mount for mount in reversed(table) if is_within(path, mount.path)]
    return max(above, key=lambda mount: len(mount.path), default=None)


def _is_remote(mount: mounts.MountPoint | None) -> bool:
    return bool(mount and mount.type != FILESYSTEM_TYPE and mount.type.startswith(_REMOTE))
