"""Tells a directory from its copy in a snapshot, a clone or a copied disk image.

The copy has the same inode number and birth time. Its device number differs, but a reboot may change device
numbers too.
"""

import contextlib
import fcntl
import os
import struct
from pathlib import Path

from cowfs.linux import libc

_BTRFS, _ZFS = 0x9123683E, 0x2FC12FC1  # as statfs(2) gives them
_BTRFS_IOC_INO_LOOKUP = 0xD0009412
_BTRFS_SUBVOLUME_ROOT = 256  # Looking up this inode in tree 0 needs no privilege, and gives the tree's id.
_INO_LOOKUP_ARGUMENTS = struct.Struct("=QQ4080x")


def subvolume_of(directory: int) -> int:
    """The persistent id of the directory's btrfs subvolume or ZFS dataset, or 0 if there is none."""
    magic = libc.filesystem_magic(directory)
    if magic == _ZFS:
        return os.fstatvfs(directory).f_fsid  # ZFS gives the dataset's own GUID, which it keeps on disk.
    if magic != _BTRFS:
        return 0
    with contextlib.suppress(OSError):
        readable = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)  # O_PATH takes no ioctl.
        try:
            arguments = bytearray(_INO_LOOKUP_ARGUMENTS.pack(0, _BTRFS_SUBVOLUME_ROOT))
            fcntl.ioctl(readable, _BTRFS_IOC_INO_LOOKUP, arguments)
            return int(_INO_LOOKUP_ARGUMENTS.unpack(arguments)[0])
        finally:
            os.close(readable)
    return 0


def image_of(device: int) -> bytes:
    """The path of the file behind a loop device, or behind a partition of one. Empty for any other device."""
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    for disk in (block, block / ".."):
        with contextlib.suppress(OSError):
            return (disk / "loop/backing_file").read_bytes().removesuffix(b"\n")
    return b""
