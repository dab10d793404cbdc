"""The bases that the fork server has open, and the rule by which forks share one.

Two forks of the present have the same point if nothing was recorded between them. They are the same state
only if nothing changed unrecorded either, so the directories that have been read are watched with inotify.
"""

import os
import select
import socket
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from itertools import count

from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.forks import channel
from cowfs.fs.past_server import PastServer
from cowfs.linux import libc
from cowfs.past.state import PastFile, PastState
from cowfs.protocol.past_results import OpenState

# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE and IN_DELETE
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200


class _Watch:
    """Knows a time, `unchanged_until`, before which none of the watched directories changed."""

    def __init__(self) -> None:
        self._lock, self.unchanged_until = threading.Lock(), 0
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = libc.inotify_init()

    def add(self, state: PastState, directory: PastFile) -> None:
        fd = state.open_live(directory)
        with self._lock:
            try:
                if self._fd is not None:
                    libc.inotify_add_watch(self._fd, f"/proc/self/fd/{fd}".encode(), _CHANGES)
            except OSError:
                self._end()
        if fd is not None:
            os.close(fd)

    def check(self) -> bool:
        """Advances `unchanged_until` to now and returns True, unless something has changed."""
        with self._lock:
            if self._fd is not None:
                now, events = time.time_ns(), select.poll()
                events.register(self._fd, select.POLLIN)
                if events.poll(0):
                    self._end()
                else:
                    self.unchanged_until = now
            return self._fd is not None

    def _end(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


class OpenBase:
    """A base that is being served. `number` names its mount."""

    def __init__(self, number: int, client: Client, description: OpenState, watch: _Watch) -> None:
        self.number = number
        self.client, self.watch, self.used_at = client, watch, time.monotonic()
        # A fork's record, or the process that runs `exec`, keeps the state from being evicted.
        self.state = PastState(client, {**description, "pins": ""})
        self.point, self.when = description["view"]["point"], description["view"]["when"]

    def serve(self, device: int, is_all_mine: bool) -> None:
        """Serves the base until the last overlay on it has gone, and then releases it."""
        try:
            PastServer(device, self.state, partial(self.watch.add, self.state), is_all_mine).serve()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # Commands would hang on a FUSE device that nobody reads.
        os.close(device)
        self.state.release()
        self.client.close()

    def can_serve(self, wanted: OpenState) -> bool:
        view, own = wanted["view"], self.state.description
        places = [
            [(root["name"], root["path"], root["identity"]) for root in s["roots"]] for s in (own, wanted)
        ]
        is_unchanged = self.when <= view["when"] <= max(self.when, self.watch.unchanged_until)
        return view["point"] == self.point and is_unchanged and places[0] == places[1]

    def gaps(self, of: OpenState) -> list[tuple[str, str]]:
        """Returns the gaps met so far, except changes that were made before the later state `of`."""
        met = list(self.state.gaps)
        if met and of["view"]["when"] != self.when:
            with suppress(CowfsError), PastState(self.client, {**of, "pins": ""}) as later:
                found = later.ask([b"" if path == "." else os.fsencode(path) for path, _ in met])
                exact = {os.fsdecode(entry.path) or "." for entry in found if not entry.doubt}
                return [gap for gap in met if gap[0] not in exact]
        return met


class Bases:
    """Each base has a FUSE mount of its own, since whether to ask for xattrs is settled per mount."""

    def __init__(self, mounter: socket.socket, is_all_mine: bool) -> None:
        self._mounter, self._is_all_mine = mounter, is_all_mine
        self._watch, self._numbers = _Watch(), count()
        self.open: list[OpenBase] = []

    def check_for_changes(self) -> None:
        if not self._watch.check():
            self._watch = _Watch()

    def get(self, store: str | None, description: OpenState) -> OpenBase:
        self.check_for_changes()
        base = next((each for each in self.open if each.can_serve(description)), None)
        if base is None:
            client = Client(description["roots"][0]["path"], store=store)
            channel.send(self._mounter, {"mount_base": (number := next(self._numbers))})
            _, [device] = channel.receive(self._mounter)
            base = OpenBase(number, client, description, self._watch)
            threading.Thread(target=base.serve, args=(device, self._is_all_mine), daemon=True).start()
            self.open.append(base)
        return base

    def close(self, base: OpenBase) -> None:
        self.open.remove(base)
        channel.send(self._mounter, {"unmount_base": base.number})
        channel.receive(self._mounter)
