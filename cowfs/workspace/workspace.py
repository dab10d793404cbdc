"""An open workspace, as the methods of the protocol see it, mounted or not."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cowfs.capture.kernel import Kernel
from cowfs.capture.recorder import Recorder
from cowfs.capture.turns.sessions import GuestScope
from cowfs.errors import CowfsError
from cowfs.history.live import Live
from cowfs.history.reader import Reader, Recent
from cowfs.retention.quota import Retention
from cowfs.store.records import Checkpoint, Turn
from cowfs.workspace.history_lock import HistoryLock
from cowfs.workspace.unmarked_turns import UnmarkedTurns

_DEEPEST_RECURSION = 50_000  # Paths are built a directory at a time, and a tree may be thousands deep.


@dataclass
class Peer:
    """The caller of a method. A guest, such as a container's confined command, sees only its own turns."""

    pid: int
    uid: int
    is_guest: bool = False
    progress: Callable[[int, int], None] = lambda done, total: None
    has_gone: Callable[[], bool] = lambda: False  # A query stops once this returns True.
    scope: GuestScope | None = None  # of a guest in a container, whose user other containers share

    def may_see(self, turn: Turn) -> bool:
        return not self.is_guest or (turn.uid == self.uid and self.is_in_scope(turn))

    def is_in_scope(self, turn: Turn) -> bool:
        """A guest may give its turns any session's name, so only the name that its run was given counts."""
        if self.scope is None or (turn.id if turn.id > 0 else turn.after_turn) >= self.scope.first_turn:
            return True
        return (turn.within or turn.session) == self.scope.session

    def may_see_checkpoint(self, checkpoint: Checkpoint, turn_before: Turn | None) -> bool:
        if not self.is_guest:
            return True
        is_recent = self.scope is None or checkpoint.after_turn >= self.scope.first_turn
        return checkpoint.uid == self.uid and (is_recent or bool(turn_before and self.may_see(turn_before)))

    def require(self, turn: Turn) -> None:
        if not self.may_see(turn):
            raise forbidden("that part of the history belongs to another user or session")


def forbidden(why: str) -> CowfsError:
    return CowfsError("forbidden", why, "ask the user who mounted the workspace to do it")


class Workspace:
    """A recorder, and what it takes to read its history. Changes to files go through `recorder`."""

    def __init__(self, recorder: Recorder) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_RECURSION))
        self.recorder = recorder
        self.store, self.settings = recorder.store, recorder.settings
        self.lock, self.policy = recorder.lock, recorder.policy
        self.open_turns, self.sessions = recorder.open_turns, recorder.sessions
        self.is_dead = False  # a dead mount hides the real directory
        self.history_lock = HistoryLock(self.lock)  # taken before `lock`
        self.retention = Retention(self.store, self.settings, self.lock, self.reading)
        self.save_claims: Callable[[], None] = lambda: None  # for the successor of this daemon
        self.unmarked_turns = UnmarkedTurns(recorder)
        self.recent = Recent()
        self.large_query_at: float | None = None  # until the memory that it used has been given back

    @property
    def path(self) -> str:
        return self.recorder.path

    @property
    def kernel(self) -> Kernel:
        return self.recorder.kernel

    def paths(self, given: Sequence[str]) -> list[bytes]:
        """Converts paths to the form that the history uses: relative bytes, with b"" for the workspace."""
        return [self._path(path) for path in given]

    def _path(self, given: str) -> bytes:
        with contextlib.suppress(UnicodeError):
            path = self.recorder.roots.relative(os.path.normpath(os.path.join(self.path, given)))
            if path is not None and b"\0" not in path:
                return path
        raise CowfsError(
            "usage", f"{given!r} is not a path in the workspace {self.path}", "name a path inside it"
        )

    def require_open(self) -> None:
        if self.recorder.is_closed:
            raise CowfsError("not_mounted", f"{self.path} has just been unmounted", "run the command again")

    def require_alive(self) -> None:
        """For what needs the present files as well as the history."""
        if self.is_dead:
            message = f"the cowfs daemon of {self.path} is dead, and its mount hides the files"
            raise CowfsError("dead_mount", message, "`cowfs mount` clears it and starts again")

    def flush(self) -> None:
        """Call with the lock held, after opening or closing a turn or a step."""
        with contextlib.suppress(OSError):
            # This comes first: after a crash, a claim with no turn is harmless, but a turn with no claim
            # would lose its writes to another.
            self.save_claims()
        self.recorder.flush()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.recorder.paused()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        with self.history_lock, Live(self.store, self.recorder.tree, self.lock) as live:
            self.require_open()
            with self.lock:
                self.open_turns.publish()
                reader = Reader(self.store, live, self.recent)
            try:
                yield reader
            finally:
                if self.recent or self.recent.listing or reader.was_large:
                    self.large_query_at = time.monotonic()
