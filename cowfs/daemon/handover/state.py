"""The state that a daemon leaves for its successor, as JSON in a memfd.

A newer cowfs may read it, so add fields with defaults, and never drop a key or change its spelling.
"""

import json
from typing import Any

from cowfs.linux.memfd import Memfd

# The key in `descriptors` of the memfd that handover/claims.py writes. Released daemons use this spelling.
CLAIMS_MEMFD = "standing"


class HandoverState:
    """Each public attribute is a JSON key.

    It is no dataclass, to keep imports few until the guardian is forked.
    """

    workspace = ""
    settings: dict[str, Any]
    flags: dict[str, Any]  # those of the settings that were given on the command line
    is_transient = False  # `cowfs run` made the mount, which ends when nothing uses it
    is_foreground = False  # a parent waits for this pid, so a restart must exec in place
    store = ""
    socket = ""
    device = 0  # the mount's device number, or 0 before it is mounted
    descriptors: dict[str, int]  # by purpose; empty if no successor can take over
    command: list[str]  # starts the next daemon
    is_planned = False  # the daemon exited for a restart, and did not crash
    serving_since = 0.0  # by the monotonic clock
    strikes = 0  # the released spelling of `crashes_in_a_row`
    restarts = 0
    stuck_threads: list[int]  # threads of dead daemons that still wait for the mount

    def __init__(self, fd: int | None = None) -> None:
        self.settings, self.flags, self.descriptors = {}, {}, {}
        self.command, self.stuck_threads = [], []
        self._memfd = Memfd(fd)
        self.update(json.loads(self._memfd.get() or b"{}"))

    @property
    def crashes_in_a_row(self) -> int:
        """How many daemons in a row have died before they served a change or ran for a few seconds."""
        return self.strikes

    @crashes_in_a_row.setter
    def crashes_in_a_row(self, count: int) -> None:
        self.strikes = count

    @property
    def fd(self) -> int:
        return self._memfd.fd

    def update(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)

    def save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        self._memfd.put(json.dumps(fields).encode())
