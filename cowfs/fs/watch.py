"""Keeps the kernel's cache true to changes made underneath the mount.

Each directory that the kernel knows has an inotify watch, as has each hard-linked file, whose other name
may be anywhere. Where no watch can be had, whatever was served is dropped from the cache a moment later.
"""

import contextlib
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterable
from stat import S_IFDIR

from cowfs.linux import libc
from cowfs.service.workspace import Workspace
from cowfs.tree.nodes import READ, Node, stamp_of

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_NAMING = 0x40 | 0x80 | 0x100 | 0x200  # moved from, moved to, created, deleted
_OVERFLOW, _IGNORED, _DONT_FOLLOW = 0x4000, 0x8000, 0x2000000
_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMING
_EVENT = struct.Struct("=iIII")
_ROUND_SECONDS = 0.25
_BATCH_SECONDS = 0.04
_EVENTS_PER_LOCK = 64
# NFS, SMB, CIFS, SMB2, 9p, FUSE (virtiofs too), Ceph and VirtualBox: other machines' edits raise no event.
_SHARED_FILESYSTEMS = {0x6969, 0x517B, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546, 0x00C36400, 0x786F4256}


class Watcher:
    def __init__(self, workspace: Workspace) -> None:
        self._tree = workspace.tree
        self._lock = workspace.lock
        self._editor = workspace.editor
        self._watched: dict[int, Node] = {}
        self._changed_lately: set[Node] = set()
        self._invalidating = threading.Lock()
        self.invalidate_node: Callable[[int], None] = lambda node_id: None
        self.invalidate_name: Callable[[int, bytes], None] = lambda node_id, name: None
        self.expiring: set[Node] = set()
        self.has_gaps = False
        self.why_gaps = ""
        self._fd = -1
        self._tree.on_drop = self._unwatch
        if libc.filesystem_magic(self._tree.root.fd) in _SHARED_FILESYSTEMS:
            self.why_gaps = "the workspace is on a shared filesystem, which reports no changes"
        else:
            try:
                self._fd = libc.inotify_init()
            except OSError:
                self.why_gaps = "no inotify instance is left (raise fs.inotify.max_user_instances)"
        self.watch(self._tree.root)

    def watch(self, node: Node) -> None:
        node.watch = -1
        if self._fd >= 0:
            try:
                if node.parent is None:
                    path, mask = b"/proc/self/fd/%d" % self._tree.fd(node), _EVENTS
                else:
                    path = b"/proc/self/fd/%d/%b" % (self._tree.fd(node.parent), node.name)
                    mask = _EVENTS | _DONT_FOLLOW
                node.watch = libc.inotify_add_watch(self._fd, path, mask)
                self._watched[node.watch] = node
                return
            except (FileNotFoundError, PermissionError):
                pass
            except OSError:
                self.why_gaps = "the inotify watch limit is reached (raise fs.inotify.max_user_watches)"
        self.has_gaps = True

    def _unwatch(self, node: Node) -> None:
        if self._watched.get(node.watch) is node:
            del self._watched[node.watch]
            libc.inotify_rm_watch(self._fd, node.watch)
        node.watch = 0

    def run_once(self) -> None:
        """Waits a little for events, and acts on them."""
        if select.select([self._fd] if self._fd >= 0 else [], [], [], _ROUND_SECONDS)[0]:
            time.sleep(_BATCH_SECONDS)
        with self._lock:
            ours, self._editor.changed = self._editor.changed, set()
        events = list(self._read_events().items())
        recently_ours, self._changed_lately = ours | self._changed_lately, ours
        if any(mask & _OVERFLOW for _, mask in events):
            self._check_everything()
        for start in range(0, len(events), _EVENTS_PER_LOCK):
            with self._lock:
                for (watch, name), mask in events[start : start + _EVENTS_PER_LOCK]:
                    if node := self._watched.get(watch):
                        self._on_event(node, name, mask, recently_ours)
        self.invalidate()

    def _read_events(self) -> dict[tuple[int, bytes], int]:
        events: dict[tuple[int, bytes], int] = {}
        try:
            data = os.read(self._fd, 1 << 21) if self._fd >= 0 else b""
        except BlockingIOError:
            return events
        position = 0
        while position < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, position)
            position += _EVENT.size + length
            key = (watch, data[position - length : position].rstrip(b"\0"))
            events[key] = events.get(key, 0) | mask
        return events

    def _on_event(self, watched: Node, name: bytes, mask: int, ours: set[Node]) -> None:
        """Our own changes raise events too. A ctime that we have not seen tells the others apart."""
        tree = self._tree
        if mask & _IGNORED:
            del self._watched[watched.watch]
            watched.watch = 0
            return
        node = watched
        try:
            if not name:
                info = tree.stat(node)
                if node.stamp != stamp_of(info):
                    tree.notice_change(node, info)
            elif watched.children is not None and (name in watched.children or mask & _NAMING):
                was_known = name in watched.children
                node, _ = tree.lookup(watched, name)
                if not was_known:
                    tree.outdated_names.add((watched, name))
                    tree.outdated.add(watched)
                    tree.prune(node)
            else:
                return
        except OSError:
            tree.outdated.add(watched)
            return
        # On kernels with coarse timestamps, two changes in one tick share a ctime.
        if mask & (_MODIFY | _ATTRIB) and node not in ours and node not in self._editor.changed:
            tree.outdated.add(node)

    def _check_everything(self) -> None:
        """Events were lost, so compare all that the kernel knows with what is there."""
        with self._lock:
            watched = list(self._watched.values())
        for node in watched:
            with self._lock, contextlib.suppress(OSError):
                self._on_event(node, b"", 0, set())
                if node.kind == S_IFDIR and node.children is not None:
                    self._tree.outdated.add(node)
                    for name in {*node.children, *map(os.fsencode, os.listdir(self._tree.fd(node, READ)))}:
                        self._on_event(node, name, _NAMING, set())

    def invalidate(self, nodes: Iterable[Node] = (), names: Iterable[tuple[Node, bytes]] = ()) -> None:
        """Never call with the lock held: the kernel waits for requests that are under way on the same inode."""
        tree = self._tree
        with self._invalidating:
            with self._lock:
                stale_names = [
                    (node.id, name) for node, name in {*names, *tree.outdated_names} if node.lookups
                ]
                stale_nodes = [node for node in {*nodes, *tree.outdated, *self.expiring} if node.lookups]
                tree.outdated_names.clear()
                tree.outdated.clear()
                self.expiring.clear()
            for directory, name in stale_names:
                self.invalidate_name(directory, name)
            for node in stale_nodes:
                self.invalidate_node(node.id)
