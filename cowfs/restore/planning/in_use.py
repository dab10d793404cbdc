"""Plans for files that other processes are using.

A locked file is a conflict. A running program is replaced by a new file and not rewritten, so that it keeps
running.
"""

import bisect
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter
from stat import S_IFLNK, S_IFREG, S_IRUSR

from cowfs.history.live import LiveEntry
from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.linux.open_files import holders, probes
from cowfs.restore.plan import Action, Draft, Folder
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import meta_of
from cowfs.tree.nodes import Node

_MOST_PROBED = 100
_ELF = b"\x7fELF"
# A shell reads its script as it goes, and Java and Python do the same with an archive.
_READ_AS_THEY_RUN = (b"#!", b"PK\x03\x04")
_SCRIPT_SUFFIXES = (b".sh", b".bash", b".zsh")
_HARD_LINK_KEPT = "it is in use, so it was replaced, and its hard link outside the workspace keeps the change"


def file_of(entry: LiveEntry) -> holders.FileIdentity:
    return holders.FileIdentity(entry.name, entry.info.st_dev, entry.info.st_ino, entry.node.id)


class FileUsers:
    """The other processes that use the files of one plan. `device` is that of the workspace's mount."""

    def __init__(self, reader: Reader, workspace: str, device: int, is_mount: Callable[[int], bool]) -> None:
        self._live = reader.live
        self._workspace = os.fsencode(workspace)
        self._device = device
        self.open_files = holders.OpenFiles(is_mount)

    @cached_property
    def _some_are_unseen(self) -> bool:
        return bool(self._device) and probes.may_have_unseen_users(self._device)

    def _path_in_mount(self, entry: LiveEntry) -> bytes:
        return self._workspace + b"/" + self._live.path(entry.parent, entry.name)

    def _are_surely_closed(self, entries: Sequence[LiveEntry]) -> bool:
        """A quick test that avoids /proc/locks.

        Reading that waits for an RCU grace period, longer than a small undo.
        """
        if len(entries) > _MOST_PROBED or not all(map(self._live.is_surely_closed, entries)):
            return False
        # Nobody can have a file open through the mount unless the kernel has looked it up.
        paths = [self._path_in_mount(entry) for entry in entries if entry.node.lookups]
        return not (self._device and paths) or probes.surely_closed(paths, self._device)

    def locking(self, files: Iterable[LiveEntry]) -> dict[Node, set[int]]:
        """Returns the ids of the processes that hold a lock, for each of the files that is locked."""
        entries = [entry for entry in files if entry.node.kind != S_IFLNK]
        if self._are_surely_closed(entries):
            return {}
        found: dict[Node, set[int]] = {}
        unsure: dict[bytes, Node] = {}
        for entry in entries:
            if pids := self.open_files.locking(file_of(entry)):
                found[entry.node] = pids
            elif self._some_are_unseen and entry.node.kind == S_IFREG and entry.node.lookups:
                unsure[self._path_in_mount(entry)] = entry.node
        found.update((unsure[path], {holders.UNKNOWN}) for path in probes.locked(unsure))
        return found


def _entries(action: Action) -> Sequence[LiveEntry]:
    return [*action.displaced, action.current] if action.current else action.displaced


def without_locked_files(users: FileUsers, actions: Sequence[Action], plan: Draft) -> list[Action]:
    """Adds a conflict for each action that would change a locked file, and returns the others."""
    locked = users.locking(action.current for action in actions if action.current)
    free = []
    for action in actions:
        if action.current and action.current.node in locked:
            plan.conflicts.append(Problem(action.path, Code.LOCKED, "it is locked"))
        else:
            free.append(action)
    return free


def name_lock_holders(reader: Reader, users: FileUsers, units: Container[bytes], plan: Draft) -> set[bytes]:
    """Adds the locking processes to each conflict at a locked file, and returns those paths."""
    entries = {
        path: entry
        for path, _, _ in plan.conflicts
        if path not in units and (entry := reader.live.at_path(path))
    }
    locked = users.locking(entries.values())
    found = set()
    for index, (path, code, reason) in enumerate(plan.conflicts):
        pids = locked.get(entries[path].node) if path in entries else None
        if pids or code is Code.LOCKED:
            holder = f"it is locked by {holders.describe(pids or ())}; stop that first"
            message = holder if code is Code.LOCKED else f"{reason}, and {holder}"
            plan.conflicts[index] = Problem(path, code, message)
            plan.ruled_out.append((path, "merge"))
            found.add(path)
    return found


def replace_files_in_use(reader: Reader, users: FileUsers, plan: Draft, is_forced: bool) -> None:
    """Changes the action on a file that a process runs or has locked, from rewriting it to replacing it.

    The kernel's ETXTBSY does not protect a running program here, because the restore writes underneath the
    mount.
    """
    actions = [action for action in plan.actions if action.current or action.displaced]
    locked = users.locking(each for action in actions for each in _entries(action)) if is_forced else {}
    in_units = {action for _, bound in plan.bundles for action in bound} if locked else set()
    rewritten: defaultdict[Node, list[Action]] = defaultdict(list)
    for action in actions:
        if action.current and action.content and not action.recreates:
            rewritten[action.current.node].append(action)
        pids = {pid for each in _entries(action) for pid in locked.get(each.node, ())}
        if pids and action.kind != "metadata" and action not in in_units:
            stale = f"{holders.describe(pids)} still has the file that was here open and locked; restart it"
            plan.notes.append(Problem(action.path, Code.IN_USE, stale))
    for node, names in rewritten.items():
        entry = names[0].current
        assert entry is not None
        has_other_names = entry.info.st_nlink > len(names)
        if node in locked or _may_be_running(reader, users, entry, has_other_names):
            for action in names:
                action.recreates = True
            if has_other_names:
                _replace_other_names(reader, names[0], entry, plan)


def _replace_other_names(reader: Reader, model: Action, file: LiveEntry, plan: Draft) -> None:
    """Adds an action for each other hard link of a replaced file, which would otherwise keep the changed
    contents.
    """
    live, root = reader.live, reader.live.tree.root
    top = (root.attached_roots or {}).get(live.tree.split(model.path)[0], root)
    planned = {(each.parent, each.name) for action in plan.actions for each in _entries(action)}
    names = list(islice((each for each in live.walk(top) if each.node is file.node), file.info.st_nlink))
    for entry in names:
        if (entry.parent, entry.name) not in planned:
            action = Action(live.path(entry.parent, entry.name), entry, model.target, None)
            action.destination = Folder(entry.parent), entry.name
            action.recreates, action.content, action.fresh_time = True, model.content, model.fresh_time
            bisect.insort(plan.actions, action, key=attrgetter("path"))
    if len(names) < file.info.st_nlink:
        plan.left.append(Problem(model.path, Code.OUTSIDE_WORKSPACE, _HARD_LINK_KEPT))


def _may_be_running(reader: Reader, users: FileUsers, entry: LiveEntry, has_other_names: bool) -> bool:
    mode = entry.info.st_mode
    if mode & S_IRUSR:
        try:
            head = reader.versions.read(Version(meta_of(entry.info, None), node=entry.node), 0, len(_ELF))
        except Unavailable:
            return False
    else:
        # Reading it would take a temporary chmod, and planning must change nothing. Only a compiled
        # program can be run without being read.
        head = _ELF if mode & 0o111 else b""
    if head == _ELF:
        # Other users' processes cannot be inspected, so a binary is always replaced, unless that would
        # separate it from its other hard links.
        return not has_other_names or users.open_files.may_be_mapped(file_of(entry))
    is_program = head.startswith(_READ_AS_THEY_RUN) or entry.name.endswith(_SCRIPT_SUFFIXES)
    return is_program and bool(users.open_files.having_open(file_of(entry)))
