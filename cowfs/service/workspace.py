"""An open workspace: its store, its real directory and the gate between them, mounted or not."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cowfs.capture.editor import Editor
from cowfs.capture.gate import Gate
from cowfs.capture.ledger import Ledger, describe_machine
from cowfs.capture.policy import Policy
from cowfs.capture.sessions import Sessions
from cowfs.capture.tenures import Tenures
from cowfs.errors import CowfsError
from cowfs.history.live import Live
from cowfs.history.reader import Reader, Recent
from cowfs.history.retention import Retention
from cowfs.linux import processes
from cowfs.restore.apply import Touched
from cowfs.service.params import relative_path
from cowfs.settings import Settings
from cowfs.store.records import Turn
from cowfs.store.store import Store
from cowfs.tree.nodes import Tree

_DEEPEST_RECURSION = 50_000  # Paths are built a directory at a time, and a tree may be thousands deep.


class Kernel:
    """What the service needs of a mount. With none, there is nothing to do."""

    is_mounted = False
    is_accelerated = False
    socket: str | None = None
    device = 0

    def barrier(self) -> None:
        """Returns once all that was stored into shared mappings has passed the gate."""

    def refresh(self, touched: Sequence[Touched]) -> None:
        """Returns once the kernel has dropped what it cached of these."""

    def warnings(self) -> list[str]:
        return []

    def requests(self) -> dict[str, int]:
        return {}


@dataclass
class Peer:
    pid: int
    uid: int
    is_guest: bool = False
    progress: Callable[[int, int], None] = lambda done, total: None

    def may_see(self, turn: Turn) -> bool:
        return not self.is_guest or turn.uid == self.uid

    def require(self, turn: Turn) -> None:
        if not self.may_see(turn):
            raise forbidden("that part of the history belongs to another user")


def forbidden(why: str) -> CowfsError:
    return CowfsError("forbidden", why, "ask the user who mounted the workspace to do it")


class Workspace:
    def __init__(self, path: str, root_fd: int, store: Store, settings: Settings) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_RECURSION))
        self.path = path
        self.store = store
        self.settings = settings
        self.kernel = Kernel()
        self.is_dead = False  # a dead mount hides the real directory
        self.is_closed = False
        self.guest_roots: set[int] = set()  # of the runs that were opened for another user
        # `lock` guards the tree, the gate and the ledger, for one operation at a time. `history_lock` is held
        # through a whole query, restore or eviction, and is taken first.
        self.lock = threading.Lock()
        self.history_lock = threading.RLock()
        self.tree = Tree(root_fd)
        self.policy = Policy(settings)
        self.tenures = Tenures(store, self.tree, self.policy)
        self.gate = Gate(store, self.tree, self.policy, self.tenures)
        self.editor = Editor(store, self.tree, self.gate)
        self.machine = describe_machine(processes.boot_id(), store.directory)
        self.ledger = Ledger(store, self.tenures, self.machine)
        self.sessions = Sessions(self.ledger, self.tree, path)
        self.retention = Retention(store, settings, self.lock)
        self.recent: Recent = {}
        self.large_query_at: float | None = None  # until the memory that it used has been given back

    def paths(self, given: Sequence[str]) -> list[bytes]:
        return [relative_path(self.path, path) for path in given]

    def is_in_a_guests_run(self, pid: int) -> bool:
        """True also where its ancestry can no longer be told. A pid of 0 is in another namespace."""
        if not self.guest_roots or not pid:
            return False
        lineage = list(processes.lineage(pid))
        return not lineage or lineage[-1].parent != 0 or any(each.pid in self.guest_roots for each in lineage)

    def require_open(self) -> None:
        if self.is_closed:
            raise CowfsError("not_mounted", f"{self.path} has just been unmounted", "run the command again")

    def flush(self) -> None:
        """Call with the lock held. On a full disk a boundary stays in memory until the next commit."""
        with contextlib.suppress(OSError):
            self.store.flush()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        with self.history_lock, Live(self.store, self.tree, self.lock) as live:
            self.require_open()
            with self.lock:
                self.ledger.publish()
                reader = Reader(self.store, live, self.recent)
            try:
                yield reader
            finally:
                if self.recent or reader.was_large:
                    self.large_query_at = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds back every change through the mount. Reads go on."""
        resume = threading.Event()
        with self.lock:
            self.sessions.pause = resume
        try:
            yield
        finally:
            self.sessions.pause = None
            resume.set()
