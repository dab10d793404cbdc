"""The properties of the filesystem that holds a descriptor. Nothing is assumed of an unlisted one."""

import fcntl
import os
import re
import struct

from cowfs.linux import libc

# Filesystems are identified by the magic numbers of statfs(2).
OVERLAY = 0x794C7630
NFS = 0x6969
_TMPFS = 0x01021994
_STABLE_OFFSETS = {
    "ext2, ext3, ext4": 0xEF53,
    "xfs": 0x58465342,
    "btrfs": 0x9123683E,
    "f2fs": 0xF2F52010,
    "zfs": 0x2FC12FC1,
    "bcachefs": 0xCA451A4E,
}
_LOCAL = {
    **_STABLE_OFFSETS,
    "overlay": OVERLAY,
    "tmpfs": _TMPFS,
    "ramfs": 0x858458F6,
    "ecryptfs": 0xF15F,
    "nilfs2": 0x3434,
    "vfat": 0x4D44,
    "exfat": 0x2011BAB0,
    "ntfs3": 0x7366746E,
    "squashfs": 0x73717368,
    "erofs": 0xE0F5E1E2,
}
LOCAL = frozenset(_LOCAL.values())
IGNORES_CASE = frozenset(_LOCAL[name] for name in ("vfat", "exfat"))
HAS_CASEFOLD_FLAG = frozenset(_LOCAL[name] for name in ("ext2, ext3, ext4", "f2fs", "bcachefs", "tmpfs"))
_FS_IOC_GETFLAGS = 0x80006601 | struct.calcsize("l") << 16
_FS_CASEFOLD_FL = 0x40000000


def is_local(fd: int) -> bool:
    """Whether every change passes through this kernel, so that inotify reports it."""
    return libc.filesystem_magic(fd) in LOCAL


def is_plain_disk(fd: int) -> bool:
    """Whether it is local, and its inodes keep their numbers, which a copy-up on overlayfs may change."""
    magic = libc.filesystem_magic(fd)
    return magic in LOCAL and magic != OVERLAY


def has_casefold_flag(directory: int) -> bool:
    """Whether `chattr +F` has made the directory ignore case. The descriptor may be O_PATH."""
    try:
        fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
        try:
            (flags,) = struct.unpack_from("i", fcntl.ioctl(fd, _FS_IOC_GETFLAGS, bytes(8)))
        finally:
            os.close(fd)
    except OSError:
        return False
    return bool(flags & _FS_CASEFOLD_FL)


def has_stable_offsets(fd: int) -> bool:
    """Whether an offset in a directory listing stays valid while entries are added and removed.

    On overlayfs, and on tmpfs before Linux 6.6, it does not: an offset is a count of the entries before it.
    """
    magic = libc.filesystem_magic(fd)
    if magic == _TMPFS:
        return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [6, 6]
    return magic in _STABLE_OFFSETS.values()


def copy_up(directory: int) -> None:
    """Makes overlayfs copy a directory to its upper layer now, as the first write in it would.

    The copy has a new birth time. A chown to -1 triggers it, needs no permission, and changes only the ctime.
    """
    if libc.filesystem_magic(directory) == OVERLAY and not os.fstatvfs(directory).f_flag & os.ST_RDONLY:
        os.fchown(directory, -1, -1)


def lasting_inode_number(directory: int) -> int:
    """The directory's inode number, or 0 if that number is not persistent.

    When its layers are on different filesystems, overlayfs invents a number each time a directory enters the
    cache. That case is recognised by a different number for "." in the listing.
    """
    number = os.fstat(directory).st_ino
    if libc.filesystem_magic(directory) != OVERLAY:
        return number
    try:
        listed = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
    except PermissionError:
        return number
    try:
        return number if libc.listed_inode_number(listed, b".") == number else 0
    finally:
        os.close(listed)
