"""Finds record locks that processes hold on the real files, underneath the mount.

The kernel keeps a FUSE mount's locks apart from those on the real files. A program on the mount would
therefore believe that it is a database's only user, and SQLite would delete the other process's write-ahead
log.
"""

import contextlib
import os
from stat import S_IFREG

from cowfs import units
from cowfs.linux.open_files.probes import holder_of as holder_of
from cowfs.tree.nodes import READ, Node, Tree

_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def holder_of_file(tree: Tree, node: Node, info: os.stat_result) -> int | None:
    # Opening an unreadable file needs a temporary chmod, which would change its ctime.
    if node.kind != S_IFREG or (node.access < READ and not info.st_mode & 0o400):
        return None
    try:
        return holder_of(tree.fd(node, READ))
    except OSError:
        return None


def holder_of_unit(tree: Tree, directory: Node, name: bytes, size: int) -> int | None:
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
