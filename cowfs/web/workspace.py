"""The page's one client, which outlives mounts and unmounts."""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from cowfs import api
from cowfs.client import Client
from cowfs.errors import CowfsError

_RESUBSCRIBE_SECONDS = 1.0


class Workspace:
    def __init__(self, directory: str) -> None:
        with Client(directory) as client:
            status = client.status()
        # The root, as an undo may remove the subdirectory in which the command was typed.
        self.client = Client(status["workspace"], store=status["store"])
        self.progress: dict[str, tuple[int, int]] = {}
        self._events_seen = 0
        self._event_arrived = threading.Condition()

    def status(self) -> api.Status:
        status = self.client.status()
        # Once unmounted, nothing else leads to a store that was given with `mount --store`.
        self.client.store = status["store"]
        return status

    def apply(self, method: str, params: Mapping[str, Any], plan: str) -> Any:
        """Carries out a previewed plan, and no other."""

        def on_progress(done: int, total: int) -> None:
            self.progress[plan] = (done, total)

        try:
            return self.client.call(method, {**params, "expect": plan}, on_progress)
        finally:
            self.progress.pop(plan, None)

    def follow_events(self) -> None:
        while True:
            with contextlib.suppress(CowfsError):
                for _ in self.client.events():
                    with self._event_arrived:
                        self._events_seen += 1
                        self._event_arrived.notify_all()
            time.sleep(_RESUBSCRIBE_SECONDS)

    def wait_for_event(self, seen: int, seconds: float) -> int:
        """The number of events so far, once it is not `seen` or the time is up."""
        with self._event_arrived:
            self._event_arrived.wait_for(lambda: self._events_seen != seen, seconds)
            return self._events_seen
