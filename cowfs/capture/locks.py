"""Record locks that processes hold underneath the mount.

The kernel keeps a FUSE mount's locks apart from those on the real files. A program on the mount would take
itself for a database's only user, and SQLite then deletes the log of the other.
"""

import contextlib
import fcntl
import os
import struct
from stat import S_IFREG

from cowfs import units
from cowfs.tree.nodes import READ, Node, Tree

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def holder_of(fd: int) -> int | None:
    """A process with a lock on any part of the file. Zero or less where the kernel does not say which."""
    try:
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _WHOLE_FILE))
    except OSError:
        return None
    return None if kind == fcntl.F_UNLCK else int(pid)


def holder_of_file(tree: Tree, node: Node, info: os.stat_result) -> int | None:
    # Opening an unreadable file would lend it permissions, and so change it.
    if node.kind != S_IFREG or (node.access < READ and not info.st_mode & 0o400):
        return None
    try:
        return holder_of(tree.fd(node, READ))
    except OSError:
        return None


def holder_of_unit(tree: Tree, directory: Node, name: bytes, size: int) -> int | None:
    """Looks at the file on which the users of a database lock, if `name` would be a part of one."""
    for kind in units.kinds_for_file(name, size):
        if lock_file := kind.lock_file(name):
            with contextlib.suppress(OSError):
                fd = os.open(lock_file, _OPEN_FLAGS, dir_fd=tree.fd(directory))
                pid = holder_of(fd)
                os.close(fd)
                if pid is not None:
                    return pid
    return None
