"""The lock on a store's directory, and the check of its format number."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import shlex

from cowfs.errors import CowfsError
from cowfs.store.journal import sync_path
from cowfs.store.records import FORMAT


class Locked(Exception):
    """Another process has the store open."""


class Stamps(ctypes.Structure):
    """Two timestamps in the lock file.

    The file is mapped, so an update needs no system call and still survives a kill of the daemon.
    """

    _fields_ = (("last_change", ctypes.c_int64), ("data_as_closed", ctypes.c_int64))
    last_change: int  # when the gate last changed the workspace; ahead of the clock while it does
    data_as_closed: int  # the ctime with which data.mdb was left; 0 while the store is open


class Lock:
    """The exclusive lock that a process holds while it has the store open. Raises Locked if it is taken."""

    def __init__(self, directory: str) -> None:
        self._fd = os.open(f"{directory}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(self._fd)
            raise Locked if isinstance(error, BlockingIOError) else error from None

    def map_stamps(self) -> Stamps:
        os.posix_fallocate(self._fd, 0, ctypes.sizeof(Stamps))
        return Stamps.from_buffer(mmap.mmap(self._fd, ctypes.sizeof(Stamps)))

    def release(self) -> None:
        # The mapping has a copy of the descriptor, which would keep the lock.
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)


class Requests:
    """Lets a restore ask a query in another process to close the store.

    The restore holds a shared `flock` on the store's directory for as long as it needs the store.
    """

    def __init__(self, directory: str) -> None:
        self._fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self._fd)

    def make(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_SH)

    def is_any_made(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # NFS has no exclusive lock on a directory.
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False

    def wait_for_none(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        fcntl.flock(self._fd, fcntl.LOCK_UN)


def write_format(directory: str) -> None:
    with open(f"{directory}/format.new", "w") as new:
        print(FORMAT, file=new, flush=True)
        os.fsync(new.fileno())
    os.rename(f"{directory}/format.new", f"{directory}/format")
    sync_path(directory)


def check_format(directory: str) -> None:
    """Raises unless this version can read the store, and raises the number of an older format.

    No record is rewritten: newer formats only add fields, and reasons.py translates old reasons as they are
    read.
    """
    path = f"{directory}/format"
    if not os.path.exists(path):
        if os.path.exists(f"{directory}/data.mdb"):
            raise _no_format(path, "is missing")
        write_format(directory)
        sync_path(os.path.dirname(directory))
    with open(path, "rb") as file:
        text = file.read(20).strip()
    if not text.isdigit():
        raise _no_format(path, "holds no format number")
    if 1 <= int(text) < FORMAT:
        # Overwrite in place, because the disk may be full. A one-byte write is atomic.
        with open(path, "r+b", buffering=0) as file:
            file.write(b"%d" % FORMAT)
            os.fsync(file.fileno())
    elif int(text) != FORMAT:
        newer = int(text) > FORMAT
        raise CowfsError(
            "store_version",
            f"the store {directory} has format {int(text)}, which is too "
            f"{'new' if newer else 'old'}: this cowfs reads formats 1 to {FORMAT}",
            "upgrade cowfs"
            if newer
            else "upgrade the store with the cowfs that wrote it, or start another with `--store PATH`",
        )


def _no_format(path: str, why: str) -> CowfsError:
    hint = f"if this version of cowfs made the store, `echo {FORMAT} > {shlex.quote(path)}` repairs it"
    return CowfsError("store_damaged", f"the store is damaged: {path} {why}", hint)
