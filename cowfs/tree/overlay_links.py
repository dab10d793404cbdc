"""Hard links in a lower layer of overlayfs, which share an inode number and yet are separate files.

Unless its `index` option is on, overlayfs copies up only the name that is written to. A FUSE write names a
node and not a name, so each such name needs a node of its own. Its id is then not its inode number.
"""

import contextlib
import fcntl
import os
import random
import struct

_ALIAS_BITS = 3 << 61  # above the ids of other devices and of placeholder directories
_LOCK = struct.Struct("hhqqi4x")  # struct flock
_UNUSED_OFFSET = 2**62


def new_alias() -> int:
    """A new node id. It is random, so that it differs from those that an earlier daemon gave the kernel."""
    return _ALIAS_BITS | random.getrandbits(60)


def is_alias(node_id: int) -> bool:
    return node_id & _ALIAS_BITS == _ALIAS_BITS


def are_separate(known: int, directory: int, name: bytes) -> bool:
    """Whether `name` and the descriptor `known` are different inodes of the overlay.

    `stat` cannot tell. Locks belong to the overlay's inode, so a lock on one shows on the other if they are
    the same.
    """

    def lock(kind: int) -> bytes:
        return _LOCK.pack(kind, os.SEEK_SET, _UNUSED_OFFSET, 1, 0)

    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, one := os.open(f"/proc/self/fd/{known}", os.O_RDONLY))
        opened.callback(
            os.close, other := os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        )
        fcntl.fcntl(one, fcntl.F_OFD_SETLK, lock(fcntl.F_RDLCK))
        kind, *_ = _LOCK.unpack(fcntl.fcntl(other, fcntl.F_OFD_GETLK, lock(fcntl.F_WRLCK)))
        return bool(kind == fcntl.F_UNLCK)
    return False
