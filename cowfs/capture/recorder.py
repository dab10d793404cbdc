"""Assembles the parts that record a workspace's changes. `fs/` reaches a workspace only through this."""

import contextlib
import threading
import time
from collections.abc import Iterator

from cowfs.capture.edit_runs import EditRuns
from cowfs.capture.editor import Editor
from cowfs.capture.gate import Gate
from cowfs.capture.kernel import Kernel
from cowfs.capture.leases import DirectoryLeases
from cowfs.capture.policy import Policy
from cowfs.capture.refusals import ChangeGuard
from cowfs.capture.roots import Roots
from cowfs.capture.turns.open_turns import OpenTurns, describe_machine
from cowfs.capture.turns.sessions import Sessions
from cowfs.linux import processes
from cowfs.settings import Settings
from cowfs.store.store import Store
from cowfs.tree.nodes import Tree


class Recorder:
    """One workspace's tree, gate, editor and open turns, and the "gate's lock" that guards them."""

    def __init__(self, path: str, root_fd: int, store: Store, settings: Settings) -> None:
        self.path = path
        self.store = store
        self.settings = settings
        self.kernel = Kernel()
        self.is_closed = False
        self.lock = threading.Lock()  # guards all below, for one operation at a time
        self.tree = Tree(root_fd)
        self.policy = Policy(settings)
        self.directory_leases = DirectoryLeases()
        revoke = self.directory_leases.clear
        self.edit_runs = EditRuns(store, self.tree, self.policy, self.directory_leases)
        self.machine = describe_machine(processes.boot_id(), store.directory)
        self.open_turns = OpenTurns(store, self.edit_runs, self.machine)
        self.sessions = Sessions(store, self.open_turns, self.tree, path, revoke)
        self.roots = Roots(path, store, self.tree, self.lock, revoke)
        self.guard = ChangeGuard(store, self.tree, self.roots, self.sessions, settings, revoke)
        self.gate = Gate(store, self.tree, self.policy, self.edit_runs, self.guard, self.lock)
        self.editor = Editor(store, self.tree, self.gate)

    def flush(self) -> None:
        """Commits the staged records.

        Call with the lock held. On a full disk they stay in memory until the next commit.
        """
        with contextlib.suppress(OSError):
            self.store.commit_staged()

    def make_durable(self) -> None:
        """Syncs the store. It first records the time of the last change, so that recovery from a power cut
        can tell cowfs's changes from later ones.
        """
        store = self.store
        with self.lock:
            if store.state.open and store.stamps.last_change > store.state.heartbeat + 10**9:
                store.state.heartbeat = max(store.stamps.last_change, time.time_ns())
                store.put_state()
            self.flush()
        store.tables.sync()

    def go_idle(self) -> None:
        """Revokes leases and closes writable descriptors.

        Call with the lock held, once the mount is quiet.
        """
        self.edit_runs.leases.clear()
        self.directory_leases.clear()
        self.tree.stop_writing()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds back every change through the mount. Reads go on."""
        resume = threading.Event()
        with self.lock:
            self.sessions.pause = resume
            self.edit_runs.leases.clear()
            self.directory_leases.clear()
        try:
            yield
        finally:
            self.sessions.pause = None
            resume.set()
