"""Cancels a long read of the store, at points where stopping leaves nothing half done.

Loops that read records or contents call `check`. It does nothing unless this thread is inside `watched`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

_watches: dict[int, Callable[[], None] | None] = {}  # by thread


class Stopped(BaseException):
    """The read was cancelled.

    It is no `Exception`, so that no handler mistakes it for a damaged record or an unreadable file.
    """


def check() -> None:
    if _watches and (watch := _watches.get(threading.get_ident())):
        watch()


@contextlib.contextmanager
def watched(watch: Callable[[], None] | None) -> Iterator[None]:
    """Each `check` in this thread calls `watch`, which may raise Stopped."""
    thread = threading.get_ident()
    outer, _watches[thread] = _watches.get(thread), watch
    try:
        yield
    finally:
        if outer:
            _watches[thread] = outer
        else:
            _watches.pop(thread, None)


def shielded() -> contextlib.AbstractContextManager[None]:
    """Turns cancellation off, for the part of a query that writes to the store."""
    return watched(None)
