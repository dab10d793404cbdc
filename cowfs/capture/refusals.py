"""Refuses changes to protected paths, to cowfs's own files, and to files that are locked underneath the
mount.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence
from stat import S_IFDIR, S_IFREG, S_IRWXU
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

from cowfs import units
from cowfs.capture.intents import Intent, Recreation
from cowfs.capture.protection import Protection
from cowfs.capture.roots import Roots
from cowfs.capture.turns.open_turns import OpenStep, OpenTurn
from cowfs.capture.turns.sessions import Sessions
from cowfs.linux import processes
from cowfs.linux.open_files.probes import holder_of
from cowfs.settings import Settings
from cowfs.store.records import Refused
from cowfs.store.store import Store
from cowfs.tree.nodes import READ, Node, Tree, is_further_root

_MOST_REFUSALS_KEPT = 100
_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class _Refusal(NamedTuple):
    path: bytes
    cause: Literal["protected", "cowfs", "locked"]
    code: int = errno.EPERM
    process: str = ""


def _operation(intent: Intent) -> str:
    if intent.unlinked:
        return "rename" if intent.linked else "remove"
    if intent.linked:
        return "link" if intent.node else "create"
    return "write" if intent.destroys else "change attributes"


class ChangeGuard:
    """Checks each operation for the gate, and notes refusals in the step. Callers hold the gate's lock."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        roots: Roots,
        sessions: Sessions,
        settings: Settings,
        revoke_leases: Callable[[], None],
    ) -> None:
        self._revoke_leases = revoke_leases
        self._store = store
        self._tree = tree
        self._roots = roots
        self._sessions = sessions
        self._patterns = list(settings.protect)
        self._guest = settings.guest_uid
        self._compiled: WeakKeyDictionary[OpenTurn, tuple[object, Protection]] = WeakKeyDictionary()

    def _is_agents(self, turn: OpenTurn) -> bool:
        """Whether `protect` applies to this turn.

        It always does to a container's guest user, who could otherwise escape it by ending the turn. A guest
        that is root is recognised by having a session.
        """
        record = turn.record
        return turn.is_agents or (record.uid == self._guest and bool(record.uid or record.session))

    def _protection(self, step: OpenStep) -> Protection | None:
        patterns = self._patterns
        turns = [run.turn for run in self._sessions.runs.values()]
        # A process that a `run` left running stays bound by that run's patterns.
        for turn in [*turns, step.turn] if step.turn.record.started_by else turns:
            patterns = patterns + [os.fsdecode(each) for each in turn.record.protect]
        if not patterns or not self._is_agents(step.turn):
            return None
        key = (patterns, len(self._tree.attached))  # A pattern may name a path in a root that came later.
        compiled = self._compiled.get(step.turn)
        if compiled is None or compiled[0] != key:
            compiled = self._compiled[step.turn] = key, Protection(self._tree, self._roots, patterns)
        return compiled[1]

    def note_symlink(self, node: Node) -> None:
        """Call when the kernel reads a symlink. The target of a protected one is protected too."""
        for turn, (_, protection) in list(self._compiled.items()):
            if turn.record.ended is None:
                protection.note_symlink(node)
                self._revoke_leases()
            else:
                del self._compiled[turn]

    def refuses_no_path(self, step: OpenStep) -> bool:
        """Whether only a lock could make `check` refuse one of this step's changes."""
        return not self._roots.immovable and not self._roots.served.on_the_way and not self._protection(step)

    def refuses_no_path_below(self, step: OpenStep, directory: Node) -> bool:
        """As `refuses_no_path`, for the changes below one directory."""
        roots, path, protection = self._roots, self._tree.path(directory), self._protection(step)
        if roots.immovable and (directory in roots.immovable or directory is self._tree.root):
            return False
        inside = path + b"/"
        if any(each.startswith(inside) for each in (*roots.served.on_the_way, *roots.served.own_trees)):
            return False
        if any(inside.startswith(top + b"/") for top in roots.served.own_trees):
            return False
        return protection is None or protection.leaves_alone(path)

    def check_recreations(self, step: OpenStep, batch: Sequence[Recreation]) -> None:
        """As `check`, for names that a restore makes in directories that it has just made. Sets the `failure`
        of each that is refused.
        """
        if not (protection := self._protection(step)):
            return
        for each in batch:
            try:
                if protection.covers(each.path, each.deletion.kind == S_IFDIR):
                    self._refuse(step, "create", _Refusal(each.path, "protected"))
            except OSError as refusal:
                each.failure = refusal

    def check(self, step: OpenStep, intents: Sequence[Intent]) -> None:
        """Raises, having noted it in the step, if the operation must not go ahead."""
        protection = self._protection(step)
        for intent in intents:
            if step.is_restore and intent.linked and is_further_root(intent.linked[1]):
                raise OSError(errno.ENOENT, "its root is gone")
            refusal = self._needed_by_cowfs(step, intent) if self._roots.immovable else None
            if protection and not refusal:
                refusal = self._protected(protection, intent)
            if not refusal and not step.is_restore:
                refusal = self._locked(intent)
            if refusal:
                self._refuse(step, _operation(intents[-1]), refusal)

    def _refuse(self, step: OpenStep, operation: str, refusal: _Refusal) -> None:
        self._note(step, operation, refusal)
        raise OSError(refusal.code, os.strerror(refusal.code))

    def _paths(self, intent: Intent) -> list[bytes]:
        """The names that the operation gives or takes and, where it changes the inode, all that it has."""
        names = [name for name in (intent.unlinked, intent.linked) if name]
        if intent.node and not intent.unlinked:
            names = self._tree.names(intent.node) + names
        return [self._tree.path(*name) for name in names]

    def _needed_by_cowfs(self, step: OpenStep, intent: Intent) -> _Refusal | None:
        roots, node = self._roots, intent.node
        if node in roots.placeholders or (intent.linked and intent.linked[0] in roots.placeholders):
            return _Refusal(self._paths(intent)[0], "cowfs")
        # A directory without the owner's rwx bits would lock cowfs out of its own files below it.
        shuts_out = intent.mode is not None and intent.mode & S_IRWXU != S_IRWXU
        if node in roots.immovable and intent.unlinked:
            return _Refusal(self._tree.path(node), "cowfs", errno.EBUSY)
        if step.is_restore or not roots.served.on_the_way:
            return None
        is_harmless = intent.kind == S_IFDIR and not intent.unlinked and not shuts_out
        for path in self._paths(intent):
            if (path in roots.served.on_the_way and not is_harmless) or any(
                (path + b"/").startswith(top + b"/") for top in roots.served.own_trees
            ):
                return _Refusal(path, "cowfs")
        return None

    def _protected(self, protection: Protection, intent: Intent) -> _Refusal | None:
        node, info = intent.node, intent.info
        is_directory = intent.kind == S_IFDIR
        path = next((path for path in self._paths(intent) if protection.covers(path, is_directory)), None)
        if path is None and node and info:
            if is_directory and intent.unlinked and intent.linked:
                path = protection.moved_with(node, self._tree.path(*intent.linked))
            elif not is_directory and not intent.unlinked and info.st_nlink > len(self._tree.names(node)):
                path = protection.other_name(node, info)
        if path is not None and node and node.kind == S_IFREG:
            self._tree.outdated.add(node)  # A refused write through a mapping is still in the page cache.
        return None if path is None else _Refusal(path, "protected")

    def _locked(self, intent: Intent) -> _Refusal | None:
        """Refuses a change to a file on which a process holds a record lock underneath the mount.

        The kernel keeps a FUSE mount's locks apart from those on the real files. A program on the mount would
        believe that it is a database's only user, and SQLite would delete the other's write-ahead log.
        """
        if intent.kind != S_IFREG:
            return None
        tree, node, info = self._tree, intent.node, intent.info
        pid = _lock_holder_of_file(tree, node, info) if node and info else None
        name = intent.unlinked or intent.linked or (node and node.parent and (node.parent, node.name))
        for each in (name, intent.unlinked and intent.linked):
            if each and pid is None:
                pid = _lock_holder_of_unit(tree, *each, info.st_size if info else 0)
        if pid is None:
            return None
        process = f"process {pid} ({processes.command(pid)})" if pid > 0 else "a process"
        return _Refusal(tree.path(*name) if name else b"", "locked", errno.EBUSY, process)

    def _note(self, step: OpenStep, operation: str, refusal: _Refusal) -> None:
        refused = step.record.refused
        for each in refused:
            if (each.path, each.operation, each.cause) == (refusal.path, operation, refusal.cause):
                each.count += 1
                return
        if len(refused) < _MOST_REFUSALS_KEPT:
            refused.append(Refused(refusal.path, operation, refusal.cause, refusal.process))
            self._store.put_step(step.record)
            with contextlib.suppress(OSError):
                self._store.commit_staged()


def _lock_holder_of_file(tree: Tree, node: Node, info: os.stat_result) -> int | None:
    # Opening an unreadable file needs a temporary chmod, which would change its ctime.
    if node.kind != S_IFREG or (node.access < READ and not info.st_mode & 0o400):
        return None
    try:
        return holder_of(tree.fd(node, READ))
    except OSError:
        return None


def _lock_holder_of_unit(tree: Tree, directory: Node, name: bytes, size: int) -> int | None:
    """If `name` could be part of a database, the process that has locked that database's lock file."""
    for kind in units.kinds_for_file(name, size):
        if lock_file := kind.lock_file(name):
            with contextlib.suppress(OSError):
                fd = os.open(lock_file, _OPEN_FLAGS, dir_fd=tree.fd(directory))
                pid = holder_of(fd)
                os.close(fd)
                if pid is not None:
                    return pid
    return None
