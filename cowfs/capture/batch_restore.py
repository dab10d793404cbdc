"""Recreates deleted files in batches, inside a directory that a restore has just made.

It works on plain descriptors and makes no nodes, which is what makes the undo of a large `rm -rf` fast.
Every batch passes the gate.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from stat import S_IFDIR, S_IMODE, S_ISLNK, S_ISREG
from typing import NamedTuple

from cowfs.capture.editor import create_entry
from cowfs.capture.file_writer import fill_new_file
from cowfs.capture.gate import Gate
from cowfs.capture.intents import Failure, Recreation
from cowfs.capture.privileges import RestoreLimits
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.store.chunks import Unavailable
from cowfs.store.held import CannotHold
from cowfs.store.records import Change, Meta
from cowfs.store.store import Store
from cowfs.tree.nodes import stale

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


class _OpenDirectory(NamedTuple):
    """A directory that is being filled."""

    oid: int
    fd: int
    made: Recreation | None = None  # sealed once the directory is full
    mtime: int = 0


class BatchRestorer:
    """Refills the directory `oid`, and takes ownership of its descriptor `fd`.

    Callers hold the gate's lock.
    """

    def __init__(
        self,
        store: Store,
        gate: Gate,
        step: OpenStep,
        oid: int,
        fd: int,
        mtime_of: Callable[[Change], int],
    ) -> None:
        self._store = store
        self._gate = gate
        self._step = step
        self._mtime_of = mtime_of
        self._open = [_OpenDirectory(oid, fd)]
        self._can_move = store.held.shares_a_mount_with(fd)
        self.failures: dict[int, Failure] = {}  # by object

    def put_back(self, batch: Sequence[Recreation]) -> None:
        """Recreates one batch. Objects must come depth first, each directory before its contents, continuing
        from the previous batch.
        """
        for each in batch:
            each.moves_back = self._can_move and each.deletion.seq in self._store.held.files
        with self._gate.admit_batch(self._step, batch):
            for each in batch:
                try:
                    if each.failure is None:
                        self._create(each)
                except (OSError, Unavailable, CowfsError) as error:
                    each.failure = error
                if each.failure:
                    self.failures[each.deletion.oid] = each.failure

    def close(self) -> None:
        while self._open:
            self._leave_directory()
        self._gate.store_sealed()

    def _leave_directory(self) -> None:
        oid, fd, made, mtime = self._open.pop()
        try:
            if made:
                try:
                    os.utime(fd, ns=(time.time_ns(), mtime))
                finally:
                    self._gate.seal_made(made, os.fstat(fd))
        except OSError as error:
            self.failures[oid] = error
        finally:
            os.close(fd)

    def _create(self, wanted: Recreation) -> None:
        deletion = wanted.deletion
        assert deletion.unlinked is not None and deletion.before is not None
        (directory, name), meta = deletion.unlinked, deletion.before
        if directory in self.failures:
            raise OSError(errno.ENOENT, "its directory could not be made")
        while self._open[-1].oid != directory:
            self._leave_directory()
        parent = self._open[-1].fd
        wanted.moves_back = wanted.moves_back and self._move_back(deletion, parent, name)
        fd = (
            -1
            if wanted.moves_back
            else create_entry(parent, name, deletion.kind, S_IMODE(meta.mode), 0, meta.target)
        )
        try:
            if deletion.kind == S_IFDIR:
                fd = os.open(name, _DIRECTORY, dir_fd=parent)
                _give_owner_and_mode(fd, os.fstat(fd), meta)
                self._open.append(_OpenDirectory(deletion.oid, fd, wanted, self._mtime_of(deletion)))
                fd = -1
            else:
                info = self._fill(deletion, fd, meta) if fd >= 0 else _correct_metadata(parent, name, meta)
                self._gate.seal_made(wanted, info, meta.target)
            wanted.is_made = True
        except (OSError, Unavailable, CowfsError):
            if wanted.moves_back:
                # The file was moved out of the store and is the only copy, so it is kept and stays recorded.
                wanted.is_made = True
                self._gate.seal_made(wanted, os.stat(name, dir_fd=parent))
            else:
                with contextlib.suppress(OSError):
                    (os.rmdir if deletion.kind == S_IFDIR else os.unlink)(name, dir_fd=parent)
            raise
        finally:
            if fd >= 0:
                os.close(fd)

    def _move_back(self, deletion: Change, parent: int, name: bytes) -> bool:
        held = self._store.held
        try:
            held.move_out(deletion.seq, parent, name, held.as_found(deletion))
        except CannotHold:
            return False
        return True

    def _fill(self, deletion: Change, fd: int, meta: Meta) -> os.stat_result:
        store, saved = self._store, deletion.before_blocks
        if saved and saved.is_held:
            blocks = ((number, store.held.read(deletion, number)) for number in range(saved.end))
        else:
            blocks = ((number, store.chunks.read(name)) for number, name in (saved.blocks() if saved else ()))
        fill_new_file(partial(os.pwrite, fd), partial(os.ftruncate, fd), blocks, meta.size, meta.sparse)
        os.utime(fd, ns=(time.time_ns(), meta.mtime))
        info = os.fstat(fd)
        return os.fstat(fd) if _give_owner_and_mode(fd, info, meta) else info


def _give_owner_and_mode(fd: int, info: os.stat_result, meta: Meta) -> bool:
    """Corrects the owner and mode, which a umask or a setgid directory may have changed.

    Returns whether that was needed.
    """
    if (info.st_mode, info.st_uid, info.st_gid) == (meta.mode, meta.uid, meta.gid):
        return False
    if user := served_user.user():
        RestoreLimits(user).check_owner_and_mode(info, fd, S_IMODE(meta.mode), chown=True)
    os.fchown(fd, meta.uid, meta.gid)
    os.fchmod(fd, S_IMODE(meta.mode))
    return True


def _correct_metadata(parent: int, name: bytes, meta: Meta) -> os.stat_result:
    """Corrects the metadata of a new symlink, or of a file that was moved out of the store.

    The latter is normally the deleted inode itself, and needs nothing.
    """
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
        # Work by descriptor, so that a file which has replaced the symlink meanwhile is not given its owner.
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            if not S_ISLNK(os.fstat(fd).st_mode):
                raise stale()
            os.chown(f"/proc/self/fd/{fd}", meta.uid, meta.gid)
            os.utime(f"/proc/self/fd/{fd}", ns=(time.time_ns(), meta.mtime))
        finally:
            os.close(fd)
    return os.stat(name, dir_fd=parent, follow_symlinks=False)
