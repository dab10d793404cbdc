"""A lease lets the C loop in fs/shortcuts/ serve one thread, for a moment, without asking the gate again.

A `Lease` is for changes to one inode. The gate grants it once it has nothing more to save there. The C loop
notes in it what each change left, so `struct lease` in shortcuts.h and the two layouts here must agree.

A `DirectoryLease` is for making, removing and renaming. The gate grants it for directories in which no name
is protected or excluded. The C loop then writes the records that the gate would have written.
"""

import time
from struct import Struct
from typing import TYPE_CHECKING

import msgspec

from cowfs.store.records import LeftAs, Stat
from cowfs.tree.nodes import Node

if TYPE_CHECKING:
    from cowfs.capture.turns.open_turns import OpenStep

# A lease expires so that the gate still learns, at least this often, that the writer is active.
LIFETIME_NS = 250 * 10**6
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
        expires, stamp = time.monotonic_ns() + LIFETIME_NS, info.st_ctime_ns + info.st_size
        lease = self[node.id] = Lease(_pack(thread, expires, stamp, free[0], free[1], free_from))
        return lease


class DirectoryLease(msgspec.Struct, eq=False):
    """The decisions that hold for one thread's changes of names. The C loop reads these fields by name."""

    step: "OpenStep"
    uid: int
    gid: int
    expires: int  # in nanoseconds on the monotonic clock
    # None means every directory. Otherwise `Gate.extend_lease` adds to these, and so does a mkdir in one.
    directories: set[Node] | None
    chowns: bool  # new files must be given to `uid` and `gid`
    holds_on_device: int  # the device whose inodes can be moved into the store, or -1
    largest_held: int


# By thread id. Whatever could change one of a lease's decisions clears this, which revokes them all.
DirectoryLeases = dict[int, DirectoryLease]
