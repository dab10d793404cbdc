"""What the daemon remembers of one inode of the real directory."""

import errno
from stat import S_IFDIR

from cowfs.linux.libc import file_handle
from cowfs.store.records import Stat

KIND_MASK = 0o170000
NO_FD = -1
_HASH_MODULUS = 2**31 - 19  # a prime, as in fs/shortcuts/reading.c
_KINDS = [bits << 12 for bits in range(16)]  # shared int objects, which saves memory in each node


def stale() -> OSError:
    """ESTALE makes the kernel look the path up afresh and try once more."""
    return OSError(errno.ESTALE, "it was moved or replaced underneath the mount")


def stamp_of(info: Stat) -> int:
    """A number that differs after any change to the inode, because no process can set a ctime."""
    return info.st_ctime_ns + info.st_size


def handle_hash(fd: int, name: bytes = b"") -> int:
    """A hash of the file handle, which tells an inode from a later one with the same number. NO_FD if the
    filesystem has no handles.

    The hash is negative and fits a C int, so that it can be stored in `Node.fd` in place of a descriptor.
    """
    handle = file_handle(fd, name)
    return NO_FD - 1 - int.from_bytes(handle) % _HASH_MODULUS if handle else NO_FD


class Node:
    """An inode that the kernel or the daemon is using. The C in fs/shortcuts/ uses these slots by name."""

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
        self.stamp = stamp  # `stamp_of` the state that the kernel may have cached
        self.parent: Node | None = None
        self.name = b""
        self.links: list[tuple[Node, bytes]] | None = None  # its other hard links
        self.children: dict[bytes, Node] | None = {} if self.kind == S_IFDIR else None
        self.attached_roots: dict[bytes, Node] | None = (
            None  # see `Tree.attach_root`; a node that has this is never pruned
        )
        self.lookups = 0  # the kernel's lookup count
        self.held = False  # a query or a restore is using it, so it is not pruned
        self.generation = 0
        self.is_reborn = False  # the inode number was reused, and the kernel still refers to the old file
        # The size changed underneath the mount, so the kernel may append at the old end.
        self.end_has_moved = False
        self.oid = 0  # its object id in the history; 0 until that has been looked up
        self.fd = NO_FD  # A value below NO_FD is the `handle_hash` of an inode that has no descriptor.
        self.access = -1
        self.watch = 0
