"""Held files: pre-images that are kept as plain files in `held/` until they are chunked.

An unlink, or a rename over a file, moves the inode here without reading it. Each file is named after the seq
of its change. It has the pre-image's size, and the saved blocks at their original offsets. A file over
LARGE_BYTES normally stays here, because chunking it could take its size in disk space a second time.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from cowfs.linux import filesystems, libc
from cowfs.linux.leases import can_lease
from cowfs.linux.syncing import fsync_each, is_syncfs_cheaper
from cowfs.store.chunks import Unavailable, data_blocks
from cowfs.store.overwritten import SUFFIX, OverwrittenBlocks
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, Change, Stat, mtime_of

LARGE_BYTES = 8 << 20

MOST_FILES = 250_000
_WRITE_BACK_NS = 60 * 10**9  # The kernel writes a dirty page within about 35 s.
_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC


class CannotHold(OSError):
    """The inode could not be moved, and nothing has changed. The caller can copy its contents instead."""


def has_writers(fd: int) -> bool:
    """Whether any process may have the file open, or mapped, for writing. `fd` must be read-only.

    The kernel refuses a read lease on such a file. It also refuses one to anyone but the owner and root, and
    then the answer errs towards True.
    """
    return not can_lease(fd, fcntl.F_RDLCK)


def _require_as_found(change: Change, info: os.stat_result) -> None:
    """Raises Unavailable if a held file no longer matches its change's record.

    The ctime is not compared, because moving the file changed it. The mtime is compared only for the original
    inode, because a copy of the store need not have kept it.
    """
    before = change.before
    if (
        not before
        or info.st_size != before.size
        or (info.st_ino == before.ino and mtime_of(info) != before.mtime)
    ):
        raise Unavailable(Reason.ALTERED)


class HeldFiles:
    """The `held/` directory.

    Files are added and removed under the gate's lock. Any thread may read and sync them.
    """

    def __init__(self, store_directory: str) -> None:
        self._path = f"{store_directory}/held"
        self.files: dict[int, int] = {}  # the disk space of each file, by seq, oldest first
        self.size = 0
        self.waiting_since = 0.0  # the monotonic time since which small files have been waiting
        self.last_added = 0.0  # the monotonic time at which the newest file arrived
        # Whether a program may have this inode open through the mount. `PreImages` supplies the real test.
        self.is_in_use: Callable[[os.stat_result], bool] = lambda info: True
        self._large: set[int] = set()
        self._overwritten = OverwrittenBlocks(self._path)
        self._contents_lock = threading.Lock()  # keeps a file and its overwritten blocks in step for readers
        self._seqs: dict[int, int] = {}  # by inode number, for as long as the name exists
        self._maybe_dirty: list[int] = []
        self._moves = self._synced_moves = 0
        self._syncing = threading.Lock()
        self._fd = self._device = -1
        self._takes_inodes = False
        with contextlib.suppress(OSError):
            os.mkdir(self._path, 0o700)
        if os.path.isdir(self._path):
            self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            self._device = os.fstat(self._fd).st_dev
            # Inodes are moved only on a local filesystem. A file lease cannot detect writers on another
            # machine, and overlayfs may copy a file in order to move it.
            self._takes_inodes = (
                filesystems.is_local(self._fd) and libc.filesystem_magic(self._fd) != filesystems.OVERLAY
            )
            self._load()

    def _load(self) -> None:
        names = os.listdir(self._path)
        for seq in sorted(int(name) for name in names if name.isdecimal() and len(name) < 15):
            self.add(seq, os.stat(b"%d" % seq, dir_fd=self._fd, follow_symlinks=False))
        for stem in (name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)):
            if stem.isdecimal():
                self._overwritten.load(int(stem))
                if int(stem) not in self.files:
                    self._overwritten.remove(int(stem))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = self._device = -1

    def fileno(self) -> int:
        return self._fd

    def device_of_inodes(self) -> int:
        """The device whose inodes can be moved here, or -1 if none can."""
        return self._device if self._takes_inodes else -1

    def add(self, seq: int, info: Stat) -> None:
        """Counts a file that has just been moved or linked here."""
        self.last_added = time.monotonic()
        if not self.has_small_files():
            self.waiting_since = self.last_added
        self.files[seq] = taken = info.st_blocks * 512
        if taken > LARGE_BYTES:
            self._large.add(seq)
        self.size += taken
        self._seqs[info.st_ino] = seq
        self._moves += 1
        if info.st_ctime_ns > time.time_ns() - _WRITE_BACK_NS:
            self._maybe_dirty.append(seq)

    def has_small_files(self) -> bool:
        return len(self.files) > len(self._large)

    def shares_a_mount_with(self, directory: int) -> bool:
        """rename(2) compares the mounts before it refuses ".", so this asks and moves nothing."""
        try:
            os.rename(".", ".", src_dir_fd=directory, dst_dir_fd=self._fd)
        except OSError as error:
            return error.errno == errno.EBUSY
        return False

    def would_take(self, info: os.stat_result) -> bool:
        """Whether this inode can be moved here.

        It must have no other hard link, through which it could change, and its owner must be able to read it,
        in order to chunk it.
        """
        return (
            self._takes_inodes
            and info.st_nlink == 1
            and info.st_dev == self._device
            and info.st_mode & 0o400 != 0
            and (len(self.files) < MOST_FILES or info.st_size > LARGE_BYTES)
        )

    def seq_of(self, info: os.stat_result) -> int:
        """The seq of the change that holds this inode, or 0."""
        return self._seqs.get(info.st_ino, 0) if info.st_dev == self._device else 0

    def move_in(self, seq: int, directory: int, name: bytes, info: os.stat_result) -> None:
        try:
            os.rename(name, b"%d" % seq, src_dir_fd=directory, dst_dir_fd=self._fd)
        except OSError as error:
            raise CannotHold(error.errno, error.strerror) from None
        self.add(seq, info)

    def link_in(self, seq: int, directory: int, name: bytes, info: os.stat_result) -> None:
        """Holds a file by a hard link.

        A rename is about to replace it, and its name must never be missing.
        """
        try:
            os.link(name, b"%d" % seq, src_dir_fd=directory, dst_dir_fd=self._fd, follow_symlinks=False)
        except OSError as error:
            raise CannotHold(error.errno, error.strerror) from None
        self.add(seq, info)

    def copy_in(self, seq: int, fd: int, first: int, end: int, info: os.stat_result) -> bool:
        """Copies some blocks of a file that stays in the workspace, uncompressed.

        Returns whether that worked.
        """
        if self._fd < 0 or len(self.files) >= MOST_FILES:
            return False
        try:
            copy = os.open(b"%d" % seq, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._fd)
        except OSError:
            return False
        try:
            os.ftruncate(copy, info.st_size)
            offset, length = first * BLOCK, min(end * BLOCK, info.st_size) - first * BLOCK
            os.lseek(copy, offset, os.SEEK_SET)
            is_whole = os.sendfile(copy, fd, offset, length) == length
            if is_whole:
                self.add(seq, os.fstat(copy))
        except OSError:
            is_whole = False
        finally:
            os.close(copy)
        if not is_whole:
            self.unlink(seq)
        return is_whole

    def move_out(self, seq: int, directory: int, name: bytes, info: os.stat_result) -> None:
        if seq in self._overwritten.blocks:
            raise CannotHold(errno.EBUSY, "it has been written to since it was deleted")
        try:
            libc.renameat2(self._fd, b"%d" % seq, directory, name, libc.RENAME_NOREPLACE)
        except OSError as error:
            raise CannotHold(error.errno, error.strerror) from None
        self.let_go(seq)
        self._seqs.pop(info.st_ino, None)
        self._moves += 1

    def let_go(self, seq: int) -> None:
        """Stops counting a file that no record needs any more. `unlink` it once the records are synced."""
        self.size -= self.files.pop(seq, 0)
        self._large.discard(seq)

    def unlink(self, seq: int) -> None:
        """Call without the lock where the file may be large: freeing its blocks takes a while."""
        with contextlib.suppress(FileNotFoundError):
            fd = os.open(b"%d" % seq, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._fd)
            try:
                os.unlink(b"%d" % seq, dir_fd=self._fd)
                # The open descriptor keeps the inode number from being reused before it is removed here.
                self._seqs.pop(os.fstat(fd).st_ino, None)
            finally:
                os.close(fd)
        with self._contents_lock:
            self._overwritten.remove(seq)

    # Reading

    @contextlib.contextmanager
    def opened(self, change: Change) -> Iterator[int]:
        """Opens a held file. Raises Unavailable if it is missing or, checked on exit, no longer matches the
        record.

        A file that was written to after its deletion is not checked, and only `read` gives its pre-image.
        """
        with self._contents_lock:
            try:
                fd = os.open(b"%d" % change.seq, _OPEN_FLAGS, dir_fd=self._fd)
            except FileNotFoundError:
                raise Unavailable(Reason.MISSING) from None
            except PermissionError:
                raise Unavailable(Reason.ALTERED) from None
            try:
                yield fd
                info = os.fstat(fd)
            finally:
                os.close(fd)
            if change.seq not in self._overwritten.blocks:
                _require_as_found(change, info)

    def as_found(self, change: Change) -> os.stat_result:
        """The held file's status. Raises Unavailable as `opened` does."""
        with self._contents_lock:
            try:
                info = os.stat(b"%d" % change.seq, dir_fd=self._fd, follow_symlinks=False)
            except FileNotFoundError:
                raise Unavailable(Reason.MISSING) from None
            if change.seq not in self._overwritten.blocks:
                _require_as_found(change, info)
        return info

    def data_blocks(self, change: Change) -> Iterable[int]:
        assert change.before_blocks is not None and change.before is not None
        if not change.before.sparse:
            return range(change.before_blocks.first, change.before_blocks.end)
        with self.opened(change) as fd:
            return list(self._data_blocks(change, fd, change.before_blocks.first))

    def _data_blocks(self, change: Change, fd: int, first: int) -> Iterable[int]:
        assert change.before_blocks is not None
        end = change.before_blocks.end
        in_file = data_blocks(fd, first, end)
        copied = self._overwritten.blocks.get(change.seq)
        return sorted({*in_file, *(each for each in copied if first <= each < end)}) if copied else in_file

    def read(self, change: Change, number: int) -> bytes:
        with self.opened(change) as fd:
            return self._block(change, fd, number)

    def read_some(self, change: Change, first: int, most: int) -> list[tuple[int, bytes]]:
        """The numbered blocks, from `first` on, that may hold anything but zeros."""
        with self.opened(change) as fd:
            numbers = islice(self._data_blocks(change, fd, first), most)
            return [(number, self._block(change, fd, number)) for number in numbers]

    def _block(self, change: Change, fd: int, number: int) -> bytes:
        assert change.before is not None
        if number not in self._overwritten.blocks.get(change.seq, ()):
            return os.pread(fd, max(0, min(BLOCK, change.before.size - number * BLOCK)), number * BLOCK)
        try:
            return self._overwritten.read(change.seq, number)
        except FileNotFoundError:
            raise Unavailable(Reason.MISSING) from None

    # Writes to a deleted file that is still open

    def written_to(self) -> list[int]:
        return list(self._overwritten.blocks)

    def overwritten_blocks(self, seq: int) -> set[int] | None:
        """The blocks that have a separate copy, and so may be overwritten.

        None until `save_overwritten` has been called, when even an append must wait.
        """
        return self._overwritten.blocks.get(seq)

    def save_overwritten(self, change: Change, numbers: Iterable[int]) -> None:
        """Copies these blocks aside, after which a program may overwrite them or append to the file.

        Call without the gate's lock.
        """
        with self.opened(change) as fd:
            if change.seq in self.files:
                if change.seq not in self._overwritten.blocks:
                    _require_as_found(change, os.fstat(fd))
                blocks = ((number, self._block(change, fd, number)) for number in numbers)
                self._overwritten.save(change.seq, blocks)

    def revert_writes(self, change: Change) -> bool:
        """Makes the file its pre-image again, once nothing has it open. Returns whether it now is."""
        seq, before = change.seq, change.before
        if seq not in self._overwritten.blocks or before is None:
            return True
        with (
            self._contents_lock,
            contextlib.suppress(OSError),
            open(os.open(b"%d" % seq, _OPEN_FLAGS | os.O_RDWR, dir_fd=self._fd), "r+b") as file,
        ):
            # The kernel grants a write lease only while no other descriptor or mapping has the file.
            info = os.fstat(file.fileno())
            if not self.is_in_use(info) and can_lease(file.fileno(), fcntl.F_WRLCK):
                file.truncate(before.size)
                for number in self._overwritten.blocks.get(seq, ()):
                    file.seek(number * BLOCK)
                    file.write(self._overwritten.read(seq, number))
                file.flush()
                os.utime(file.fileno(), ns=(info.st_atime_ns, before.mtime))
                os.fsync(file.fileno())
                self._overwritten.remove(seq)
        return seq not in self._overwritten.blocks

    # Durability

    def _open_each(self, seqs: list[int]) -> Iterator[int]:
        for seq in seqs:
            try:
                yield os.open(b"%d" % seq, _OPEN_FLAGS, dir_fd=self._fd)
            except FileNotFoundError:
                pass  # It has been chunked or moved back.
            except OSError:  # For example, the process has run out of descriptors.
                return libc.syncfs(self._fd)

    def sync(self) -> None:
        """Makes the held files survive a power cut.

        One that was written just before it came here may still be only in the page cache.
        """
        with self._syncing:
            moves, dirty = self._moves, self._maybe_dirty[:]
            if moves == self._synced_moves:
                return
            if is_syncfs_cheaper(len(dirty)):
                libc.syncfs(self._fd)
            else:
                fsync_each(self._open_each(dirty))
            os.fsync(self._fd)
            del self._maybe_dirty[: len(dirty)]
            self._synced_moves = moves
