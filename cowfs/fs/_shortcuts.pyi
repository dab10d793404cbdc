import mmap
from array import array
from collections.abc import Callable

from cowfs.capture.gate import Changed
from cowfs.capture.leases import Leases
from cowfs.store.directory import Stamps
from cowfs.tree.nodes import Node

class Shortcuts:
    def __init__(
        self,
        device: int,
        top: int,  # the node that this connection calls 1
        request: bytearray | mmap.mmap,
        real_root: int,
        has_stable_offsets: bool,  # on that root's filesystem, where `sorted_batch` is then not asked
        ceiling: int,  # `Tree.ceiling`
        last_change: Stamps,
        bypassing_thread: array[int],  # one thread id, whose requests all go to the handlers
        acquire: Callable[[], object],
        release: Callable[[], None],
        nodes: dict[int, Node],
        other_devices: dict[int, int],
        new_node: Callable[[int, int, int, Node, bytes, int], Node],
        open_node: Callable[[Node, int], int],
        start_watching: Callable[[Node], int],  # returns the seconds for which it may be cached
        sorted_batch: Callable[[int, int, int], bytes | None],
        leases: Leases,
        changed: Changed,  # takes each node that is changed under a lease
        forget: Callable[[int, int], None],
        errno_of: Callable[[Exception], int],
    ) -> None: ...
    def next_declined(self, answer: bytes | None, /) -> int:
        """Sends `answer` to the last request. Then serves until one needs a handler, leaves that in
        `request`, and returns its length."""
    def counts(self) -> list[int]:
        """The requests read so far, by opcode."""
