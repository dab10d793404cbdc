"""Lets an operation that holds the gate's lock have slow work done outside the lock, and then start again."""

import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class Deferred(Exception):
    """The operation has done nothing yet. Run `work` without the lock, then try the operation again."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work


def run_with_lock(lock: threading.Lock, operation: Callable[[], Result]) -> Result:
    """Runs `operation` under the lock, doing any deferred work in between.

    Call it only in a thread that may block.
    """
    while True:
        try:
            with lock:
                return operation()
        except Deferred as deferred:
            deferred.work()
