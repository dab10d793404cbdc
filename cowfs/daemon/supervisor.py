"""Runs the daemon's background work. While nothing happens in the workspace, nothing here wakes up."""

import logging
import math
import threading
import time
from collections.abc import Callable

import trio

from cowfs.errors import CowfsError

Chore = Callable[[], float]  # returns the seconds until it must run again, unless `wake` is called
_RETRY_SECONDS = 2

log = logging.getLogger("cowfs")


def _attempt(work: Callable[[], float | None]) -> float | None:
    """No failure may end a job: the disk that was full may have room next time."""
    try:
        return work()
    except (OSError, CowfsError) as error:
        log.warning("%s: %s", work.__name__, error)
    except Exception:
        log.exception("%s failed", work.__name__)
    return _RETRY_SECONDS


class Supervisor:
    """Runs jobs in threads, and logs their failures instead of letting them end the daemon."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._woken = trio.Event()
        self._is_woken = False  # `wake` was called and no chore has begun since, so another call adds nothing
        self._chores = threading.Condition()
        self._running: set[int] = set()  # threads
        self._is_stopping = False

    def run_forever(self, wait_and_act: Callable[[], None]) -> None:
        """Calls a blocking job over and over in a thread of its own, until the process ends."""

        def loop() -> None:
            while True:
                if pause := _attempt(wait_and_act):
                    time.sleep(pause)

        threading.Thread(target=loop, name=wait_and_act.__name__, daemon=True).start()

    def run_once(self, work: Callable[[], None]) -> None:
        threading.Thread(target=_attempt, args=(work,), name=work.__name__, daemon=True).start()

    def when_woken(self, chore: Chore, pace: float) -> None:
        """Runs `chore` after each `wake` and whenever it asks, but at most once in `pace` seconds."""
        self._nursery.start_soon(self._repeat, chore, pace)

    def wake(self) -> None:
        """Makes every chore run again soon. It may be called from any thread."""
        if not self._is_woken:
            self._is_woken = True
            self._token.run_sync_soon(self._wake_chores)

    def stop_chores(self) -> None:
        """Waits until no chore but the caller's own is running, and keeps any from starting again."""
        with self._chores:
            self._is_stopping = True
            self._chores.wait_for(lambda: self._running <= {threading.get_ident()})

    def _wake_chores(self) -> None:
        self._woken.set()
        self._woken = trio.Event()

    async def _repeat(self, chore: Chore, pace: float) -> None:
        while True:
            await trio.sleep(pace)
            woken = self._woken  # Taken first, so that a `wake` during the chore is not missed.
            self._is_woken = False
            rest = await trio.to_thread.run_sync(self._run, chore, abandon_on_cancel=True)
            with trio.move_on_after(max(0, rest)):
                await woken.wait()

    def _run(self, chore: Chore) -> float:
        with self._chores:
            if self._is_stopping:
                return math.inf
            self._running.add(threading.get_ident())
        try:
            return _attempt(chore) or 0
        finally:
            with self._chores:
                self._running.remove(threading.get_ident())
                self._chores.notify_all()
