import mmap
from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import Self

from cowfs.capture.edit_runs import EditRun
from cowfs.capture.gate import Changed
from cowfs.capture.leases import DirectoryLease, DirectoryLeases, Lease, Leases
from cowfs.store.directory import Stamps
from cowfs.store.records import Change, Extent, LeftAs, Meta, Place
from cowfs.store.store import Store
from cowfs.store.tables import Tables
from cowfs.tree.nodes import Node, Tree

class Shortcuts:
    def __new__(
        cls,
        *,
        # The connection.
        device: int,
        top: int,  # the node that this connection calls 1
        request: bytearray | mmap.mmap,
        bypassing_thread: array[int],  # one thread id, whose requests all go to the handlers
        acquire: Callable[[], object],
        release: Callable[[], None],
        errno_of: Callable[[Exception], int],
        # Nodes.
        tree: Tree,
        nodes: dict[int, Node],
        other_devices: dict[int, int],
        real_root: int,
        has_stable_offsets: bool,  # on that root's filesystem, where `sorted_batch` is then not asked
        is_plain_disk: bool,  # likewise; see `filesystems.is_plain_disk`
        node_type: type[Node],
        blank_node: Node,  # a regular file, which each new node starts as a copy of
        open_node: Callable[[Node, int], int],
        forget: Callable[[int, int], None],
        enter_made: Callable[[Node, bytes, int, int], Node | None],
        sorted_batch: Callable[[int, int, int], bytes | None],
        # Descriptors: see `DescriptorTables`.
        ceiling: int,
        cached: OrderedDict[Node, None],
        most_cached: int,
        writable: set[Node],
        pinned: set[Node],
        most_pinned: int,
        retire: Callable[[Node], None],
        # Watches: see `Watches`.
        start_watching: Callable[[Node], int],  # returns the seconds for which the node may be cached
        inotify: int,
        watched: dict[int, Node],
        watched_events: int,
        most_watches: int,
        has_casefold_flag: bool,
        keep_scanning: Callable[[], None],
        # Leases.
        leases: Leases,
        directory_leases: DirectoryLeases,
        extend_lease: Callable[[DirectoryLease, Node], bool],
        is_special_name: Callable[
            [bytes], object | None
        ],  # no lease covers a name for which this is not None
        special_size: int,  # nor the removal or renaming of a file whose size is a multiple of this
        # Recording.
        changed: Changed,  # takes each node and name that is changed under a lease
        last_change: Stamps,
        edit_runs: dict[int, EditRun],
        store: Store,
        tables: Tables,
        commit: Callable[[list[Change]], None],
        retract: Callable[[list[Change], Node | None, LeftAs], None],
        directory_oid: Callable[[Node], int],
        oid_at: Callable[[Place, Node, LeftAs], int],
        held_directory: int,
        held_files: dict[int, int],
        most_held: int,
        add_held: Callable[[int, LeftAs], None],
        unholdable: set[int],
        block: int,
        change_type: type[Change],
        meta_type: type[Meta],
        extent_type: type[Extent],
        left_as_type: type[LeftAs],
        edit_run_type: type[EditRun],
        lease_type: type[Lease],
    ) -> Self: ...
    def next_declined(self, answer: bytes | None, /) -> int:
        """Sends `answer` to the last request. Then serves until one needs a handler, leaves that in
        `request`, and returns its length."""
    def counts(self) -> list[int]:
        """The requests read so far, by opcode."""
    def rebuild_unchanged(
        self,
        directory: Node,
        names: dict[int, dict[bytes, int]],  # by directory, the node id of each name
        known: dict[int, tuple[int, int, bool]],  # by node id, as are the next two
        descriptors: dict[int, int],
        hashes: dict[int, int],
        /,
    ) -> list[Node]:
        """Makes and watches the nodes below `directory` that are as the previous daemon left them, and takes
        them out of `names`, `descriptors` and `hashes`. Returns the new directories that have names left."""
