"""Puts deleted files back into a directory that a restore has just made, many to one record of the journal.

A creation destroys nothing, so the gate has nothing to save or to refuse. The record still comes first, and
recovery retracts those that a kill left unperformed. No node or streak is made.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from stat import S_IFDIR, S_IFLNK, S_IMODE, S_ISREG
from typing import NamedTuple

from cowfs.capture.identity import Identities
from cowfs.capture.ledger import OpenStep
from cowfs.errors import CowfsError
from cowfs.store.chunks import Unavailable
from cowfs.store.held import CannotHold
from cowfs.store.journal import Writes
from cowfs.store.keys import returned_key
from cowfs.store.records import BLOCK, Change, Meta, meta_of
from cowfs.store.store import Store

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_BATCH_NS = 10**9

Failure = OSError | Unavailable | CowfsError


class _Open(NamedTuple):
    oid: int
    fd: int
    creation: Change | None = None  # sealed once the directory is full
    mtime: int = 0


class Refiller:
    """Callers hold the lock. It owns the descriptor that it is given."""

    def __init__(
        self,
        store: Store,
        identities: Identities,
        step: OpenStep,
        oid: int,
        fd: int,
        mtime_of: Callable[[Change], int],
    ) -> None:
        self._store = store
        self._identities = identities
        self._step = step
        self._mtime_of = mtime_of
        self._open = [_Open(oid, fd)]
        self._can_move = store.held.shares_a_mount_with(fd)
        self.failures: dict[int, Failure] = {}  # by object

    def put_back(self, deletions: Sequence[Change]) -> None:
        """They come depth first, each directory before what was in it, and go on from the last call's."""
        store, record = self._store, self._step.record
        writes: Writes = {}
        creations = []
        for deletion in deletions:
            creation = Change(
                store.tick(), record.id, deletion.oid, 0, deletion.kind, None, None, deletion.unlinked
            )
            if self._can_move and deletion.seq in store.held.files:
                creation.is_return, writes[returned_key(deletion.seq)] = True, b"1"
            creations.append(creation)
        try:
            store.commit_urgently(writes, creations)
        except OSError as error:
            self.failures.update((deletion.oid, error) for deletion in deletions)
            return
        store.tables.derive()
        store.stamps.last_change = time.time_ns() + _BATCH_NS
        for deletion, creation in zip(deletions, creations, strict=True):
            try:
                self._create(deletion, creation)
                record.first, record.last = record.first or creation.seq, creation.seq
            except (OSError, Unavailable, CowfsError) as error:
                self.failures[deletion.oid] = error
                self._identities.retract([creation])
                store.folder.give_up(deletion.seq)
        store.stamps.last_change = time.time_ns()

    def close(self) -> None:
        while self._open:
            self._leave_directory()

    def _leave_directory(self) -> None:
        oid, fd, creation, mtime = self._open.pop()
        try:
            if creation:
                try:
                    os.utime(fd, ns=(time.time_ns(), mtime))
                finally:
                    self._seal(creation, os.fstat(fd))
        except OSError as error:
            self.failures[oid] = error
        finally:
            os.close(fd)

    def _seal(self, creation: Change, info: os.stat_result, target: bytes = b"") -> None:
        creation.after, creation.wrote = meta_of(info, None, target), True
        self._store.put_change(creation)

    def _create(self, deletion: Change, creation: Change) -> None:
        assert deletion.unlinked is not None and deletion.before is not None
        (directory, name), meta = deletion.unlinked, deletion.before
        if directory in self.failures:
            raise OSError(errno.ENOENT, "its directory could not be made")
        while self._open[-1].oid != directory:
            self._leave_directory()
        parent = self._open[-1].fd
        if creation.is_return and self._move_back(deletion, creation, parent, name):
            made = -1
        elif deletion.kind == S_IFLNK:
            os.symlink(meta.target, name, dir_fd=parent)
            made = -1
        elif deletion.kind == S_IFDIR:
            os.mkdir(name, S_IMODE(meta.mode), dir_fd=parent)
            made = -1
        else:
            made = os.open(name, _NEW_FILE, S_IMODE(meta.mode), dir_fd=parent)
        try:
            if deletion.kind == S_IFDIR:
                made = os.open(name, _DIRECTORY, dir_fd=parent)
                _give_owner_and_mode(made, os.fstat(made), meta)
                self._open.append(_Open(deletion.oid, made, creation, self._mtime_of(deletion)))
                made = -1
            else:
                info = self._fill(deletion, made, meta) if made >= 0 else _settle(parent, name, meta)
                self._seal(creation, info, meta.target)
        except (OSError, Unavailable, CowfsError) as error:
            if creation.is_return:
                # It is the only copy, so it stays, and on record.
                self.failures[deletion.oid] = error
                return self._seal(creation, os.stat(name, dir_fd=parent))
            with contextlib.suppress(OSError):
                (os.rmdir if deletion.kind == S_IFDIR else os.unlink)(name, dir_fd=parent)
            raise
        finally:
            if made >= 0:
                os.close(made)

    def _move_back(self, deletion: Change, creation: Change, parent: int, name: bytes) -> bool:
        store = self._store
        try:
            store.held.move_out(deletion.seq, parent, name, store.held.as_found(deletion))
        except CannotHold:
            creation.is_return = False
            store.folder.give_up(deletion.seq)
            return False
        store.folder.returned.add(deletion.seq)
        return True

    def _fill(self, deletion: Change, fd: int, meta: Meta) -> os.stat_result:
        store, saved, end = self._store, deletion.before_blocks, 0
        if saved and saved.is_held:
            blocks = ((number, store.held.read(deletion, number)) for number in range(saved.end))
        else:
            blocks = ((number, store.chunks.read(name)) for number, name in (saved.blocks() if saved else ()))
        for number, data in blocks:
            end = number * BLOCK
            while data:
                written = os.pwrite(fd, data, end)
                end, data = end + written, data[written:]
        if end != meta.size:
            os.ftruncate(fd, meta.size)
        os.utime(fd, ns=(time.time_ns(), meta.mtime))
        info = os.fstat(fd)
        return os.fstat(fd) if _give_owner_and_mode(fd, info, meta) else info


def _give_owner_and_mode(fd: int, info: os.stat_result, meta: Meta) -> bool:
    """Returns whether it had to: a umask, or a setgid directory, may have had a say."""
    if (info.st_mode, info.st_uid, info.st_gid) == (meta.mode, meta.uid, meta.gid):
        return False
    os.fchown(fd, meta.uid, meta.gid)
    os.fchmod(fd, S_IMODE(meta.mode))
    return True


def _settle(parent: int, name: bytes, meta: Meta) -> os.stat_result:
    """For a new symlink, or a file out of the store, which is normally the very inode that was deleted."""
    info = os.stat(name, dir_fd=parent, follow_symlinks=False)
    if (info.st_mode, info.st_uid, info.st_gid, info.st_mtime_ns) == (
        meta.mode,
        meta.uid,
        meta.gid,
        meta.mtime,
    ):
        return info
    if S_ISREG(meta.mode):
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            _give_owner_and_mode(fd, info, meta)
        finally:
            os.close(fd)
    else:
        os.chown(name, meta.uid, meta.gid, dir_fd=parent, follow_symlinks=False)
        os.utime(name, ns=(time.time_ns(), meta.mtime), dir_fd=parent, follow_symlinks=False)
    return os.stat(name, dir_fd=parent, follow_symlinks=False)
