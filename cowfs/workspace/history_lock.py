"""The lock that lets one query, restore or eviction at a time work on the history.

A query reads the present files as well as the records, so no snapshot of the store alone would keep its
answer true through a restore. Instead it gives way: it stops, lets the restore run, and starts again.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from cowfs.errors import CowfsError
from cowfs.store import cancellation

Result = TypeVar("Result")

_LOOK_EVERY_SECONDS = 0.02
# A query may run this long before it gives way. That doubles at each restart, so that a short query gets its
# answer however often restores come.
_FIRST_GRACE_SECONDS = 0.05
_LONGEST_GRACE_SECONDS = 0.4
_RESTARTS_FOR_ANYONE = 2  # After this many restarts, a query gives way only to restores.


class Abandoned(CowfsError):
    """A query was stopped because its caller has gone, or must release the store."""

    def __init__(self) -> None:
        super().__init__("busy", "the query was stopped, as its answer is no longer awaited", "run it again")


class _ThreadPriority(threading.local):
    is_urgent: bool = False
    has_given_way: bool = False


class HistoryLock:
    """Reentrant. Restores get it first, and a query that has given way gets it last."""

    def __init__(self, gate_lock: threading.Lock) -> None:
        self._gate_lock = gate_lock
        self._changed = threading.Condition()
        self._priority = _ThreadPriority()
        self._owner: int | None = None
        self._depth = 0
        self._taken_at = 0.0
        self._admits_only_restores = False
        self._urgent = self._ordinary = 0  # how many of each are waiting

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        with self._changed:
            if self._owner != threading.get_ident():
                if not self._wait_for_turn(timeout if blocking else 0):
                    return False
                self._owner, self._taken_at = threading.get_ident(), time.monotonic()
            self._depth += 1
            return True

    def _wait_for_turn(self, timeout: float | None) -> bool:
        is_last = self._priority.has_given_way
        is_urgent = self._priority.is_urgent and not is_last
        is_ordinary = not is_urgent and not is_last

        def is_our_turn() -> bool:
            must_wait = self._admits_only_restores or self._urgent or (is_last and self._ordinary)
            return self._owner is None and (is_urgent or not must_wait)

        self._urgent += is_urgent
        self._ordinary += is_ordinary
        try:
            return self._changed.wait_for(is_our_turn, timeout)
        finally:
            self._urgent -= is_urgent
            self._ordinary -= is_ordinary
            self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._depth -= 1
            if not self._depth:
                self._owner = None
                self._changed.notify_all()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    @contextlib.contextmanager
    def urgently(self, is_urgent: bool = True) -> Iterator[None]:
        """Any query gives way when this thread asks for the lock."""
        outer, self._priority.is_urgent = self._priority.is_urgent, is_urgent
        try:
            yield
        finally:
            self._priority.is_urgent = outer

    @contextlib.contextmanager
    def admitting_restores(self) -> Iterator[None]:
        """Lets restores, and nothing else, take the lock for a while.

        This suits a holder such as an export, which only needs that no chunk is deleted.
        """
        with self._changed:
            depth, self._depth, self._owner, self._admits_only_restores = self._depth, 0, None, True
            self._changed.notify_all()
        try:
            with cancellation.shielded():
                yield
        finally:
            with self._changed:
                self._changed.wait_for(lambda: self._owner is None)
                self._depth, self._owner, self._admits_only_restores = depth, threading.get_ident(), False

    def query(self, read: Callable[[], Result], is_abandoned: Callable[[], bool]) -> Result:
        """Runs `read`, which takes the lock itself and must be safe to repeat. Raises Abandoned."""
        restarts = 0
        try:
            while True:
                with (
                    contextlib.suppress(cancellation.Stopped),
                    cancellation.watched(self._watch(restarts, is_abandoned)),
                ):
                    return read()
                if is_abandoned():
                    raise Abandoned
                restarts += 1
                self._priority.has_given_way = True
        finally:
            self._priority.has_given_way = False

    def _watch(self, restarts: int, is_abandoned: Callable[[], bool]) -> Callable[[], None]:
        grace = min(_FIRST_GRACE_SECONDS * 2 ** min(restarts, 8), _LONGEST_GRACE_SECONDS)
        due = time.monotonic() + _LOOK_EVERY_SECONDS

        def watch() -> None:
            nonlocal due
            # If the gate's lock is taken, this thread may be the one in the middle of a change.
            if (now := time.monotonic()) < due or self._gate_lock.locked():
                return
            due = now + _LOOK_EVERY_SECONDS
            is_awaited = self._urgent or (self._ordinary and restarts < _RESTARTS_FOR_ANYONE)
            is_in_the_way = (
                is_awaited and self._owner == threading.get_ident() and now > self._taken_at + grace
            )
            if is_in_the_way or is_abandoned():
                due = float("inf")  # Clean-up code may read the store too.
                raise cancellation.Stopped

        return watch
