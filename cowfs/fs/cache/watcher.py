"""Detects changes made underneath the mount, and invalidates what the kernel has cached of them.

Each directory that the kernel knows has an inotify watch. So has each hard-linked file, because its other
name may be anywhere. Where a watch cannot be added, each answer is invalidated shortly after it is served. A
slow periodic scan finds the changes that raise no inotify event.
"""

import contextlib
import errno
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from stat import S_IFDIR, S_IFREG
from typing import TypedDict, TypeVar

from cowfs.capture import outside_changes
from cowfs.capture.gate import Changed, version_key
from cowfs.capture.kernel import Touched
from cowfs.capture.recorder import Recorder
from cowfs.fs.cache.invalidate import Invalidator, StaleEntries
from cowfs.fs.cache.moved_directories import DirectoryMover
from cowfs.linux import filesystems, libc
from cowfs.tree.nodes import PATH, Node, stamp_of

Item = TypeVar("Item")
Events = dict[tuple[int, bytes], int]  # by watch and name, the union of the events' masks

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_ARRIVED, _LEFT = 0x80 | 0x100, 0x40 | 0x200  # moved to or created; moved from or deleted
_NAMING = _ARRIVED | _LEFT
_MOVED_AWAY, _CREATED, _IS_DIR = 0x40, 0x100, 0x40000000
_IGNORED, _DONT_FOLLOW = 0x8000, 0x2000000
_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMING
_OVERFLOW = (-1, b"")
_EVENT = struct.Struct("=iI4xI")
_READ_BYTES = 1 << 16
_LONGEST_EVENT = _EVENT.size + 272
_ROUND_SECONDS = 0.25
_BATCH_SECONDS = 0.04
_ITEMS_PER_LOCK = 64
_SCANNED_PER_ROUND = 250
_SCAN_SECONDS = 2


class Watches(TypedDict):
    """What fs/shortcuts/nodes.c needs in order to add and remove the watch of a plain directory."""

    inotify: int
    watched: dict[int, Node]
    watched_events: int
    most_watches: int  # beyond which `Watcher.watch` must decide
    has_casefold_flag: bool  # on the workspace's filesystem
    keep_scanning: Callable[[], None]


class _NotifyingSet(set[Item]):
    """A set that calls a function when it stops being empty, so that nobody has to poll it."""

    def __init__(self, on_first_item: Callable[[], None], items: Iterable[Item] = ()) -> None:
        super().__init__(items)
        self._on_first_item = on_first_item

    def add(self, item: Item) -> None:
        if not self:
            self._on_first_item()
        super().add(item)


def _is_as_we_left_it(node: Node, mask: int) -> bool:
    """Whether the node is unchanged since our own last change to it.

    A directory's ctime also changes with its entries, but those have events of their own.
    """
    info = os.fstat(node.fd)
    is_unchanged = node.stamp == info.st_ctime_ns + info.st_size
    return info.st_nlink > 0 and (is_unchanged or (node.kind == S_IFDIR and not mask & _ATTRIB))


def _event_of(mask: int) -> outside_changes.Event:
    if mask & _NAMING:
        return "created" if mask & _CREATED else "named"
    return "written" if mask & _MODIFY else "chmod"


class Watcher:
    """Reads inotify events in rounds, and separates outside changes from the daemon's own."""

    def __init__(self, recorder: Recorder, invalidator: Invalidator) -> None:
        self._recorder = recorder
        self._tree = recorder.tree
        self._in_a_round = threading.Lock()
        self._lock = recorder.lock
        self._editor = recorder.editor
        self._roots = recorder.roots
        self._invalidator = invalidator
        self._mover = DirectoryMover(recorder)
        self._watched: dict[int, Node] = {}
        self._unwatched: set[Node] = set()
        self._device = os.fstat(self._tree.root.fd).st_dev
        self._is_shared: dict[int, bool] = {}  # by device
        self._to_scan: list[int] = []
        self._scan_due = 0.0
        self._scan_until = 0.0
        self._is_asleep = False
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.expiring: set[Node] = _NotifyingSet(self._wake)
        self._tree.outdated = _NotifyingSet(self._wake, self._tree.outdated)
        self._tree.outdated_names = _NotifyingSet(self._wake, self._tree.outdated_names)
        self._stamps = recorder.store.stamps
        self._drained_at = time.time_ns()
        self._ours_unread: Changed = set()  # our own changes whose events may still be in the queue
        self._was_quiet = False  # none of the events in hand is our own
        self._outside_changes: list[Touched] = []
        # Called after each round with the changes that others made underneath the mount.
        self.on_outside_changes: Callable[[list[Touched]], None] = lambda changes: None
        self.has_gaps = False
        self.why_gaps = ""
        self._fd = -1
        self._poll = select.poll()
        self._poll.register(self._wakeup_reader, select.POLLIN)
        self._tree.on_drop = self._unwatch
        self.watch(self._tree.root)

    def shared_watches(self) -> Watches:
        magic = self._tree.magic(self._device, self._tree.root.fd)
        return Watches(
            inotify=self._fd,
            watched=self._watched,
            watched_events=_EVENTS,
            most_watches=self._share_of_watches if self._tree.root.watch > 0 else 0,
            has_casefold_flag=magic in filesystems.HAS_CASEFOLD_FLAG,
            keep_scanning=self.keep_scanning,
        )

    def keep_scanning(self) -> None:
        """Keeps the periodic scan running for a little longer. An idle watcher sets no timer."""
        self._scan_until = time.monotonic() + _SCAN_SECONDS
        self._wake()

    def _wake(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            with contextlib.suppress(BlockingIOError):
                os.write(self._wakeup_writer, b".")

    def _await_events(self) -> bool:
        tree = self._tree
        with self._lock:
            self._is_asleep = True  # Set first, so that whoever adds work from now on wakes us.
            has_work = tree.outdated or tree.outdated_names or self.expiring
            if has_work or time.monotonic() < self._scan_until:
                self._is_asleep = False
        ready = dict(self._poll.poll(None if self._is_asleep else _ROUND_SECONDS * 1000))
        self._is_asleep = False
        if self._wakeup_reader in ready:
            os.read(self._wakeup_reader, _READ_BYTES)
        if self._fd in ready:
            self.keep_scanning()
        return bool(ready)

    def watch(self, node: Node) -> None:
        """Adds an inotify watch and stores it in `node.watch`, which is -1 if that fails."""
        try:
            node.watch = self._add_watch(node)
        except OSError as error:
            node.watch = -1
            if error.errno == errno.ENOSPC:
                self.why_gaps = "the inotify watch limit is reached (raise fs.inotify.max_user_watches)"
        if node.watch > 0:
            self._watched[node.watch] = node
            self.keep_scanning()
        else:
            self._unwatched.add(node)
            self.has_gaps = True

    def _add_watch(self, node: Node) -> int:
        if self._is_shared.get(self._device) or (self._fd < 0 and not self._start_inotify()):
            return -1
        tree = self._tree
        if tree.attached and len(self._watched) >= self._share_of_watches:
            self.why_gaps = "cowfs takes a quarter of the inotify watches (raise fs.inotify.max_user_watches)"
            return -1
        if node.fd >= 0 or node.parent is None:
            watch = libc.inotify_add_watch(self._fd, b"/proc/self/fd/%d" % tree.fd(node), _EVENTS)
            info = os.fstat(node.fd)
        else:
            directory = tree.fd(node.parent)
            path = b"/proc/self/fd/%d/%b" % (directory, node.name)
            watch = libc.inotify_add_watch(self._fd, path, _EVENTS | _DONT_FOLLOW)
            info = os.stat(node.name, dir_fd=directory, follow_symlinks=False)
        # The name may have passed to another inode since it was looked up.
        if self._watched.get(watch, node) is not node:
            return -1
        if (node.fd < 0 and tree.id_of(info) != node.id) or self._is_on_a_shared_filesystem(
            node, info.st_dev
        ):
            libc.inotify_rm_watch(self._fd, watch)
            return -1
        if node.kind == S_IFDIR and self._ignores_case(node, info.st_dev):
            # The kernel would cache each spelling by itself, and a change to one would not reach the others.
            self.why_gaps = "the filesystem ignores case"
            libc.inotify_rm_watch(self._fd, watch)
            return -1
        if node.stamp != stamp_of(info):
            tree.notice_change(node, info)
        return watch

    def _ignores_case(self, directory: Node, device: int) -> bool:
        fd = self._tree.fd(directory)
        magic = self._tree.magic(device, fd)
        if magic in filesystems.HAS_CASEFOLD_FLAG:
            return filesystems.has_casefold_flag(fd)
        return magic in filesystems.IGNORES_CASE

    def has_watches_to_spare(self) -> bool:
        """Whether directories that no program has asked for may be watched too."""
        return not self.has_gaps and len(self._watched) < self._share_of_watches

    @cached_property
    def _share_of_watches(self) -> int:
        """How many watches we may use. Walking a home directory could leave other programs none."""
        limits = ("/proc/sys/user/max_inotify_watches", "/proc/sys/fs/inotify/max_user_watches")
        try:
            return min(int(Path(limit).read_text()) for limit in limits) // 4
        except OSError:  # A service with `ProcSubset=pid` has no /proc/sys.
            return 0

    def _start_inotify(self) -> bool:
        try:
            self._fd = libc.inotify_init()
        except OSError:
            self.why_gaps = "no inotify instance is left (raise fs.inotify.max_user_instances)"
            return False
        self._poll.register(self._fd, select.POLLIN)
        return True

    def _is_on_a_shared_filesystem(self, node: Node, device: int) -> bool:
        if device not in self._is_shared:
            self._is_shared[device] = not filesystems.is_local(self._tree.fd(node))
        if self._is_shared[device]:
            self.why_gaps = "the files may be on a shared filesystem, which reports no changes"
        return self._is_shared[device]

    def _unwatch(self, node: Node) -> None:
        if self._watched.get(node.watch) is node:
            del self._watched[node.watch]
            libc.inotify_rm_watch(self._fd, node.watch)
        self._unwatched.discard(node)
        node.watch = 0

    def run_once(self) -> None:
        """Waits for events, and acts on them."""
        if self._invalidator.is_behind or self._await_events():
            time.sleep(_BATCH_SECONDS)
        self.catch_up()

    def catch_up(self) -> None:
        """Handles the events so far. Any thread may call this, without the workspace's lock."""
        with self._in_a_round:
            self._round()

    def _round(self) -> None:
        # In this order, every event of our own is for a node in `ours` or in the editor's new set.
        with self._lock:
            ours = self._editor.changed.copy()
            self._editor.changed.clear()
            if self._roots.extra_mounts:
                # Each connection has a cache of its own, and a hard link can put one file in two.
                self._tree.outdated.update(each for each in ours if isinstance(each, Node) and each.links)
        drained_at = self._drained_at
        events, is_drained = self._read_events()
        ours |= self._ours_unread
        self._ours_unread = set() if is_drained else ours
        self._was_quiet = self._stamps.last_change < drained_at
        unexplained = self._without_our_own(events, ours)
        self._each(unexplained, lambda event: self._on_event(*event[0], event[1], ours))
        if _OVERFLOW in events:
            with self._lock:
                watched = list(self._watched.values())
            self._each(watched, self._recheck, per_lock=1)
        if time.monotonic() >= self._scan_due:
            self._scan_due = time.monotonic() + _ROUND_SECONDS
            self._scan()
        if any(self._is_shared.values()):
            with self._lock:
                served = sorted(self.expiring, key=lambda node: len(list(self._tree.ancestry(node))))
            self._each(served, self._reopen)
        self._invalidator.soon(self.take_stale())
        changes, self._outside_changes = self._outside_changes, []
        self.on_outside_changes(changes)

    def _each(
        self, items: Sequence[Item], act: Callable[[Item], None], per_lock: int = _ITEMS_PER_LOCK
    ) -> None:
        """Calls `act` on each item, releasing the lock between batches so that requests are served."""
        for start in range(0, len(items), per_lock):
            with self._lock:
                for item in items[start : start + per_lock]:
                    act(item)

    def _read_events(self) -> tuple[Events, bool]:
        """Returns the queued events, and whether the queue was emptied before the round's time ran out."""
        events: Events = {}
        unpack, head = _EVENT.unpack_from, _EVENT.size
        deadline = time.monotonic() + _ROUND_SECONDS
        with contextlib.suppress(BlockingIOError):
            while self._fd >= 0:
                if time.monotonic() > deadline:
                    return events, False
                started = time.time_ns()
                data = os.read(self._fd, _READ_BYTES)
                position, end = 0, len(data)
                while position < end:
                    watch, mask, length = unpack(data, position)
                    position += head + length
                    key = (watch, data[position - length : position].rstrip(b"\0"))
                    events[key] = events.get(key, 0) | mask
                if end < _READ_BYTES - _LONGEST_EVENT:
                    self._drained_at = started
                    break
        return events, True

    def _without_our_own(self, events: Events, ours: Changed) -> list[tuple[tuple[int, bytes], int]]:
        """Drops the events that our own changes explain, which during heavy writing is nearly all."""
        found = []
        with self._lock:
            for event in events.items():
                (watch, name), mask = event
                directory = self._watched.get(watch)
                if directory is None or mask & _IGNORED or (mask & _NAMING and (directory, name) not in ours):
                    found.append(event)
                    continue
                node = (directory.children or {}).get(name) if name else directory
                if node is None:
                    if mask & _ARRIVED or not mask & _LEFT:
                        found.append(event)
                elif mask & _LEFT or node.fd < 0 or node not in ours or not _is_as_we_left_it(node, mask):
                    found.append(event)
        return found

    def _on_event(self, watch: int, name: bytes, mask: int, ours: Changed) -> None:
        """Handles one event. Our own changes raise events too; an outside one has a ctime new to us."""
        tree = self._tree
        node = watched = self._watched.get(watch)
        if watched is None:
            return
        known = (watched.children or {}).get(name)
        if mask & _IGNORED:
            self._on_inode_gone(watched)
            return
        is_our_name = self._is_ours((watched, name), ours)
        if mask & _NAMING and not is_our_name:
            tree.outdated.add(watched)
        is_ours = is_our_name or (known and not mask & _NAMING and self._is_ours(known, ours))
        if name and not is_ours and mask & (_NAMING | _MODIFY | _ATTRIB):
            outside_changes.note(self._recorder, watched, name, _event_of(mask))
        if not name:
            self._compare(watched)
        elif known or mask & _ARRIVED or self._was_quiet:
            node = self._look_again(watched, name)
            if mask & _NAMING and node is not known:
                tree.outdated.add(watched)
            # Our own removals leave no node behind. So the removal of an unknown name counts as an outside
            # change only if we changed nothing meanwhile.
            if node is None and mask & _LEFT and (known or (self._was_quiet and not mask & _ARRIVED)):
                gone = (
                    known if known and mask & _MOVED_AWAY else Node(0, S_IFDIR if mask & _IS_DIR else S_IFREG)
                )
                self._outside_changes.append(Touched(watched, name, "deleted", gone))
        else:
            return
        # Dropping the name of a directory that a restore made would fail `getcwd` for whoever has entered it.
        if (
            node
            and not self._is_ours(node, ours)
            and not (is_our_name and self._is_ours(version_key(node), ours))
        ):
            if mask & _ARRIVED:
                tree.outdated_names.add((watched, name))
            # On kernels with coarse timestamps, two changes in one tick share a ctime.
            if mask & (_MODIFY | _ATTRIB):
                tree.outdated.add(node)
            if name and mask & (_ARRIVED | _MODIFY | _ATTRIB):
                self._outside_changes.append(
                    Touched(watched, name, "created" if mask & _ARRIVED else "modified", node)
                )

    def _is_ours(self, what: object, ours: Changed) -> bool:
        return what in ours or what in self._editor.changed

    def _compare(self, node: Node) -> None:
        with contextlib.suppress(OSError):
            info = self._tree.stat(node)
            if node.stamp != stamp_of(info):
                self._tree.notice_change(node, info)

    def _look_again(self, directory: Node, name: bytes) -> Node | None:
        tree = self._tree
        known = (directory.children or {}).get(name)
        node = None
        try:
            node, _ = tree.lookup(directory, name)
            tree.prune(node)
        except FileNotFoundError:
            pass
        except OSError:
            tree.outdated_names.add((directory, name))
        if known and known.parent is None and known.fd >= 0 and not os.fstat(known.fd).st_nlink:
            tree.pin(known)
        return node

    def _on_inode_gone(self, node: Node) -> None:
        """Forgets the node's names. ext4 reuses the inode number at once, often under the same name."""
        self._unwatch(node)
        if node.fd >= 0 and node.parent:
            self.watch(node)  # Its filesystem was unmounted.
        for directory, name in self._tree.names(node):
            self._tree.lost_underneath(directory, name)

    def _recheck(self, node: Node) -> None:
        """After the event queue overflowed, compares what the kernel has cached of the node with the disk."""
        tree = self._tree
        if node.watch <= 0:
            return
        with contextlib.suppress(OSError):
            if (watch := self._add_watch(node)) not in (node.watch, -1):
                libc.inotify_rm_watch(self._fd, watch)
                self._on_inode_gone(node)
            elif node.children is not None:
                tree.outdated.add(node)
                for name in list(node.children):
                    self._look_again(node, name)
                # The kernel may remember any of the others as missing.
                tree.outdated_names.update(
                    (node, name) for name in tree.listing(node) if name not in node.children
                )

    def _scan(self) -> None:
        """Checks a few nodes for changes that raise no event.

        A store into a shared mapping is one. A write through a hard link that was made outside the workspace
        is another.
        """
        with self._lock:
            self._to_scan = self._to_scan or list(self._tree.nodes)
            if not self._unwatched:
                self.has_gaps, self.why_gaps = False, ""
        self._each(self._to_scan[-_SCANNED_PER_ROUND:], self._scan_node)
        del self._to_scan[-_SCANNED_PER_ROUND:]

    def _scan_node(self, node_id: int) -> None:
        node = self._tree.nodes.get(node_id)
        if node is None or not node.lookups:
            return
        if node.watch < 0:
            self._unwatched.discard(node)
            self.watch(node)
            if node.watch > 0:
                self.why_gaps = ""  # If there is still a reason, the next failure gives it.
        elif node.kind == S_IFREG and not node.watch and node.parent:
            # Not `tree.stat`, which would temporarily chmod the directories on the way.
            with contextlib.suppress(OSError):
                info = os.stat(node.name, dir_fd=self._tree.fd(node.parent), follow_symlinks=False)
                if node.stamp != stamp_of(info):
                    self._look_again(node.parent, node.name)
                    if info.st_nlink > 1 and node.lookups:
                        self.watch(node)

    def _reopen(self, node: Node) -> None:
        """Reopens a node on a shared filesystem.

        There an old descriptor may keep serving stale pages, or refer to a path from which the file has
        moved.
        """
        for directory, name in (
            self._tree.names(node) if node.fd >= 0 and node not in self._tree.attached else ()
        ):
            with contextlib.suppress(OSError):
                fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._tree.fd(directory))
                try:
                    if self._tree.id_of(os.fstat(fd)) == node.id:
                        self._tree.keep(node, os.dup(fd), PATH)
                        return
                finally:
                    os.close(fd)

    def take_stale(
        self, nodes: Iterable[Node] = (), names: Iterable[tuple[Node, bytes]] = ()
    ) -> StaleEntries:
        """What to invalidate: the arguments, and everything found out of date since the last call.

        Nodes that the kernel does not know are left out. Call without the workspace's lock, because a
        directory that has moved with a mount inside it is looked up through our mount here.
        """
        tree = self._tree
        arrived = set()
        with self._lock:
            stale: StaleEntries = {
                node.id: set() for node in (*nodes, *tree.outdated, *self.expiring) if node.lookups
            }
            for directory, name in (*names, *tree.outdated_names):
                if directory.lookups:
                    stale.setdefault(directory.id, set()).add(name)
                if (node := (directory.children or {}).get(name)) and node.kind == S_IFDIR and node.lookups:
                    arrived.add(node)
            tree.outdated_names.clear()
            tree.outdated.clear()
            self.expiring.clear()
        if arrived:
            self._mover.move(arrived, stale)
        return stale
