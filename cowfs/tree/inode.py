"""What the daemon remembers of one inode of the real directory."""

import errno
import os
from stat import S_IFDIR

from cowfs.linux.file_handles import file_handle

KIND_MASK = 0o170000
NO_FD = -1
_HASH_MODULUS = 2**31 - 19  # a prime, as in fs/_shortcuts.c
_KINDS = [bits << 12 for bits in range(16)]  # shared, so that a node holds no integer of its own for it


def stale() -> OSError:
    """ESTALE makes the kernel look the path up afresh and try once more."""
    return OSError(errno.ESTALE, "it was moved or replaced underneath the mount")


def stamp_of(info: os.stat_result) -> int:
    """Differs after any change to the inode, as no process can set a ctime."""
    return info.st_ctime_ns + info.st_size


def handle_hash(fd: int, name: bytes = b"") -> int:
    """Tells an inode from a later one with the same number. NO_FD if the filesystem cannot.

    It is negative and fits a C int, so that it can take the place of a node's descriptor and costs no memory.
    """
    handle = file_handle(fd, name)
    return NO_FD - 1 - int.from_bytes(handle) % _HASH_MODULUS if handle else NO_FD


class Node:
    __slots__ = (
        "access",
        "attached_roots",
        "children",
        "end_has_moved",
        "fd",
        "generation",
        "held",
        "id",
        "is_reborn",
        "kind",
        "links",
        "lookups",
        "name",
        "oid",
        "parent",
        "stamp",
        "watch",
    )

    def __init__(self, node_id: int, mode: int, stamp: int = 0) -> None:
        self.id = node_id
        self.kind = _KINDS[mode >> 12]
        self.stamp = stamp  # of the state that the kernel may have cached
        self.parent: Node | None = None
        self.name = b""
        self.links: list[tuple[Node, bytes]] | None = None  # its other names
        self.children: dict[bytes, Node] | None = {} if self.kind == S_IFDIR else None
        self.attached_roots: dict[bytes, Node] | None = (
            None  # names never looked up on the disk; it keeps the node
        )
        self.lookups = 0  # the kernel's references
        self.held = False  # by a query or a restore
        self.generation = 0
        self.is_reborn = False  # the kernel still means the generation before
        self.end_has_moved = False  # behind the back of the kernel, which may append at the old one
        self.oid = 0  # 0 until history has been asked who this is
        self.fd = NO_FD  # Below that, it is the `handle_hash` of an inode that has no descriptor.
        self.access = -1
        self.watch = 0
