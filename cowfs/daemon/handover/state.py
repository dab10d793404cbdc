"""What a daemon leaves for the next. A newer cowfs may read it: add fields, with defaults, and drop none."""

import json
from typing import Any

from cowfs.linux.memfd import Memfd


class HandoverState:
    """Plain attributes, as the guardian is forked before anything heavier is imported."""

    workspace = ""
    settings: dict[str, Any]
    flags: dict[str, Any]  # those of the settings that were given on the command line
    is_transient = False  # a `run` mounted it, and it goes when nothing uses it
    is_foreground = False  # somebody waits for this very process
    store = ""
    socket = ""
    device = 0  # the mount's; 0 where there is none to look after
    descriptors: dict[str, int]  # by what they are for; empty where no daemon can carry on
    command: list[str]  # starts the next daemon
    is_planned = False
    serving_since = 0.0  # by the monotonic clock
    strikes = 0  # the daemons in a row that died having achieved nothing
    restarts = 0
    stuck_threads: list[int]  # of earlier daemons

    def __init__(self, fd: int | None = None) -> None:
        self.settings, self.flags, self.descriptors = {}, {}, {}
        self.command, self.stuck_threads = [], []
        self._memfd = Memfd(fd)
        self.update(json.loads(self._memfd.get() or b"{}"))

    @property
    def fd(self) -> int:
        return self._memfd.fd

    def update(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        self._memfd.put(json.dumps(fields).encode())
