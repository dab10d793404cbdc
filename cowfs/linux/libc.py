"""Bindings for the glibc functions that `os` lacks. ctypes releases the GIL around each call.

Each function is looked up on first use, so that `cowfs doctor` can load this module on another libc and
report the problem.
"""

import ctypes
import errno
import os
import signal
import struct
from collections.abc import Iterator

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
FALLOC_KEEP_SIZE = 0x01
FALLOC_PUNCH_HOLE = 0x02
FALLOC_COLLAPSE_RANGE = 0x08
FALLOC_ZERO_RANGE = 0x10
FALLOC_INSERT_RANGE = 0x20
MNT_FORCE = 1
MNT_DETACH = 2
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
UTIME_NOW = (1 << 30) - 1
UTIME_OMIT = (1 << 30) - 2

_M_ARENA_MAX = -8
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_HANDLE_FID = 0x200
_MAX_HANDLE_BYTES = 128
_HANDLE_HEAD = struct.Struct("=Ii")  # the start of struct file_handle: length, type
_AT_EMPTY_PATH = 0x1000
_AT_STATX_DONT_SYNC = 0x4000
_CLONE_FILES = 0x400
_SYS_CLONE = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "loongarch64": 220}
_STATX_DEVICE_OFFSET = 136
_STATX_INO, _STATX_INODE_OFFSET = 0x100, 32
_MFD_CLOEXEC = 1
_PR_SET_NAME = 15
_STATX_BTIME = 0x800
_DIRENT_HEAD = struct.Struct("=QqH")
_DIRENT_NAME_OFFSET = 19

_libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, subject: str | None = None) -> int:
    """Returns a C function's result, or raises its errno as an OSError about `subject`."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)
    return result


def renameat2(old_directory: int, old: bytes, new_directory: int, new: bytes, flags: int) -> None:
    checked(_libc.renameat2(old_directory, old, new_directory, new, flags))


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    checked(_libc.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def share_one_heap() -> None:
    """Limits malloc to one arena. Each arena keeps its peak size, and under the GIL more gain nothing."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Returns malloc's free pages to the kernel."""
    _libc.malloc_trim(0)


def memfd_create(name: bytes) -> int:
    """A Python that was built against an old glibc, as conda's is, lacks `os.memfd_create`."""
    return checked(_libc.memfd_create(name, _MFD_CLOEXEC))


def syncfs(fd: int) -> None:
    checked(_libc.syncfs(fd))


def umount(path: str, flags: int) -> None:
    checked(_libc.umount2(os.fsencode(path), flags))


def prctl(option: int, value: int) -> None:
    checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def name_thread(name: bytes) -> None:
    checked(_libc.prctl(_PR_SET_NAME, name, 0, 0, 0))


def fork_sharing_descriptors() -> int:
    """As `os.fork`, but with one table of descriptors for both. The child must start no thread."""
    # `clone3` has one number on every architecture, but container engines refuse it.
    machine = os.uname().machine
    number = _SYS_CLONE.get(machine, 120) if struct.calcsize("P") == 8 else 120  # 120 on x86, ARM, POWER, Z
    flags, stack = ctypes.c_ulong(_CLONE_FILES | signal.SIGCHLD), ctypes.c_ulong(0)
    arguments = (stack, flags) if machine.startswith("s390") else (flags, stack)
    return checked(_libc.syscall(number, *arguments, stack, stack, stack))


def device_of(fd: int) -> int:
    return device_and_inode_of(fd)[0]


def device_and_inode_of(fd: int) -> tuple[int, int]:
    """The device and inode number. Unlike `fstat`, this sends a FUSE mount no request."""
    answer = ctypes.create_string_buffer(256)
    checked(_libc.statx(fd, b"", _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC, _STATX_INO, answer))
    (inode,) = struct.unpack_from("=Q", answer, _STATX_INODE_OFFSET)
    return os.makedev(*struct.unpack_from("=II", answer, _STATX_DEVICE_OFFSET)), inode


def set_times(file: int | bytes, atime: tuple[int, int], mtime: tuple[int, int], follow: bool = True) -> None:
    """Each time is (seconds, nanoseconds), where the nanoseconds may be UTIME_NOW or UTIME_OMIT."""
    times = struct.pack("4l", *atime, *mtime)
    if isinstance(file, int):
        checked(_libc.futimens(file, times))
    else:
        checked(_libc.utimensat(_AT_FDCWD, file, times, 0 if follow else _AT_SYMLINK_NOFOLLOW))


def birth_time(fd: int) -> int:
    """When the inode was created, in nanoseconds; 0 where the filesystem does not record it."""
    answer = ctypes.create_string_buffer(256)
    checked(_libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer))
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", answer)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0


def file_handle(fd: int, name: bytes = b"") -> bytes:
    """name_to_handle_at(2) of `fd`, or of `name` in it. Empty if the filesystem gives no handles.

    A handle includes the inode's generation, so it differs when an inode number is reused.
    """
    answer = ctypes.create_string_buffer(_HANDLE_HEAD.size + _MAX_HANDLE_BYTES)
    mount_id = ctypes.byref(ctypes.c_int())
    # overlayfs gives a handle only with AT_HANDLE_FID, which kernels before 6.5 refuse.
    for flag in (_AT_HANDLE_FID, 0):
        _HANDLE_HEAD.pack_into(answer, 0, _MAX_HANDLE_BYTES, 0)
        if _libc.name_to_handle_at(fd, name, answer, mount_id, _AT_EMPTY_PATH | flag) == 0:
            return answer.raw[_HANDLE_HEAD.size :][: _HANDLE_HEAD.unpack_from(answer)[0]]
        if ctypes.get_errno() != errno.EINVAL:
            break
    return b""


def filesystem_magic(fd: int) -> int:
    answer = ctypes.create_string_buffer(256)
    checked(_libc.fstatfs(fd, answer))
    return int(struct.unpack_from("l", answer)[0]) & 0xFFFFFFFF


def _directory_records(fd: int, cookie: int, batch_bytes: int) -> Iterator[tuple[bytes, int, int]]:
    batch = ctypes.create_string_buffer(batch_bytes)
    os.lseek(fd, cookie, os.SEEK_SET)
    while length := checked(_libc.getdents64(fd, batch, batch_bytes)):
        data = batch.raw
        position = 0
        while position < length:
            inode, following, size = _DIRENT_HEAD.unpack_from(data, position)
            start = position + _DIRENT_NAME_OFFSET
            yield data[start : data.index(0, start)], following, inode
            position += size


def directory_entries(fd: int, cookie: int, batch_bytes: int) -> Iterator[tuple[bytes, int]]:
    """Yields the names from the directory offset `cookie` on, each with the offset of the next."""
    return ((name, following) for name, following, _ in _directory_records(fd, cookie, batch_bytes))


def listed_inode_number(fd: int, name: bytes) -> int:
    """The d_ino of `name`, or 0."""
    return next((inode for listed, _, inode in _directory_records(fd, 0, 512) if listed == name), 0)


def inotify_init() -> int:
    return checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(fd: int, path: bytes, mask: int) -> int:
    return checked(_libc.inotify_add_watch(fd, path, mask))


def inotify_rm_watch(fd: int, watch: int) -> None:
    """The kernel may have dropped the watch already, along with its inode."""
    _libc.inotify_rm_watch(fd, watch)
