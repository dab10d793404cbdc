"""The kernel's FUSE messages, as `linux/fuse.h` lays them out in protocol 7.33. This is a stable ABI."""

import enum
from struct import Struct

MAJOR, MINOR = 7, 33


class Opcode(enum.IntEnum):
    """The kinds of request: `enum fuse_opcode`."""

    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    SETXATTR = 21
    GETXATTR = 22
    LISTXATTR = 23
    REMOVEXATTR = 24
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    RELEASEDIR = 29
    FSYNCDIR = 30
    CREATE = 35
    DESTROY = 38
    IOCTL = 39
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    RENAME2 = 45
    LSEEK = 46
    TMPFILE = 51  # Linux 6.1 sends it whatever version was agreed
    STATX = 52  # and so does Linux 6.6, when a birth time is asked for


class Feature(enum.IntFlag):
    """The flags of FUSE_INIT that the accelerator asks for."""

    ASYNC_READ = 1 << 0
    BIG_WRITES = 1 << 5
    DONT_MASK = 1 << 6
    DO_READDIRPLUS = 1 << 13
    NO_OPEN_SUPPORT = 1 << 17
    PARALLEL_DIROPS = 1 << 18
    POSIX_ACL = 1 << 20
    MAX_PAGES = 1 << 22
    CACHE_SYMLINKS = 1 << 23
    NO_OPENDIR_SUPPORT = 1 << 24
    HANDLE_KILLPRIV_V2 = 1 << 28


SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = (1 << bit for bit in range(6))
SET_ATIME_NOW, SET_MTIME_NOW, SET_KILL_SUIDGID = 1 << 7, 1 << 8, 1 << 11
WRITE_CACHE, WRITE_KILL_SUIDGID = 1, 4
FSYNC_DATA_ONLY = 1
NOTIFY_INVAL_INODE, NOTIFY_INVAL_ENTRY = 2, 3

# ino, size, blocks, three times, their nanoseconds, mode, nlink, uid, gid, rdev, blksize
_ATTR = "QQQqqqIIIIIIIII4x"
IN_HEADER = Struct("=4xIQQIII4x")  # opcode, unique, node, uid, gid, pid
OUT_HEADER = Struct("=IiQ")  # length, error, unique
ENTRY_HEAD = Struct("=QQQQ8x")  # node, generation, seconds for the name, and for the attributes
ENTRY_OUT = Struct(ENTRY_HEAD.format + _ATTR)
ATTR_HEAD = Struct("=Q8x")  # seconds
STATX_HEAD = Struct("=Q24x")  # seconds
# mask, blksize, nlink, uid, gid, mode, ino, size, blocks, atime, btime, ctime, mtime, the two halves of rdev
STATX = Struct("=II8xIIIH2xQQQ8x" + "qI4x" * 4 + "II120x")
STATX_BASIC_STATS, STATX_BTIME = 0x7FF, 0x800
DIRENT = Struct("=QqII")  # ino, cookie, length of the name, type
INIT_IN = Struct("=IIII")  # major, minor, max_readahead, flags
INIT_OUT = Struct("=IIIIHHIIH34x")  # the same, max_background, congestion, max_write, time_gran, max_pages
SETATTR_IN = Struct("=I12xQ8xqq8xII4xI4xII4x")  # valid, size, atime, mtime, their nanoseconds, mode, uid, gid
IO_IN = Struct("=8xqII8xI4x")  # offset, size, write flags, open flags
MKNOD_IN = Struct("=III4x")  # mode, rdev, umask
CREATE_IN = Struct("=4xII4x")  # mode, umask
OPENED = Struct("=QI4x").pack(0, 1 << 1)  # no handle, and FOPEN_KEEP_CACHE
MKDIR_IN = Struct("=II")  # mode, umask
RENAME2_IN = Struct("=QI4x")  # new directory, flags
FALLOCATE_IN = Struct("=8xqqI4x")  # offset, length, mode
LSEEK_IN = Struct("=8xqI4x")  # offset, whence
FSYNC_IN = Struct("=8xI4x")
XATTR_IN = Struct("=II")  # size, flags
FORGET_ONE = Struct("=QQ")  # node, count
STATFS_OUT = Struct("=QQQQQIII28x")  # blocks, free, available, files, free files, bsize, namelen, frsize
INVAL_INODE = Struct("=Qqq")  # node, offset, length
INVAL_ENTRY = Struct("=QI4x")  # directory, length of the name
SIZE = Struct("=I4x")
NUMBER = Struct("=Q")
