"""A lease lets one thread change one inode, for a moment, without asking the gate again.

The gate grants it once it has nothing more to save there. fs/_shortcuts.c checks it and notes in it what each
change left, so `struct lease` there and the two layouts here must agree.
"""

import time
from struct import Struct

from cowfs.store.records import LeftAs, Stat
from cowfs.tree.nodes import Node

# A lease expires so that the gate still learns, at least this often, that the writer is active.
_LIFETIME_NS = 250 * 10**6
_EARLIEST, _LATEST = -(2**62), 2**62

# The terms: the thread, the expiry time, the inode's stamp, a range of bytes that may be written, and an
# offset from which all bytes may be.
_TERMS = Struct("=qqqqqq")
# Whether it was used, whether the contents changed, and a `LeftAs`.
_USE = Struct("=qq" + "QQQQQQqqqQQ")
_pack = Struct(f"{_TERMS.format}{_USE.size}x").pack


class Lease(bytearray):
    """The bytes of one `struct lease`, which the accelerator reads and updates in place."""

    __slots__ = ()

    def use(self) -> tuple[LeftAs, bool] | None:
        """The inode as the last change under this lease left it, and whether any of them wrote to it."""
        fields = _USE.unpack_from(self, _TERMS.size)
        return (tuple.__new__(LeftAs, fields[2:]), bool(fields[1])) if fields[0] else None


class Leases(dict[int, Lease]):
    """The current leases, by node id. Removing one revokes it."""

    def grant(
        self, node: Node, thread: int, info: Stat, free: tuple[int, int], free_from: int
    ) -> Lease | None:
        if not _EARLIEST < info.st_mtime_ns < _LATEST:
            return None
        expires, stamp = time.monotonic_ns() + _LIFETIME_NS, info.st_ctime_ns + info.st_size
        lease = self[node.id] = Lease(_pack(thread, expires, stamp, free[0], free[1], free_from))
        return lease
