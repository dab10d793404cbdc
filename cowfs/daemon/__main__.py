"""The detached daemon: `WORKSPACE` for the first, and `WORKSPACE WILL` for one that carries on.

`launch` writes the first one's orders to standard input, and reads one line of answer.
"""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from cowfs.daemon.handover.guardian import Guardian
from cowfs.daemon.handover.state import HandoverState
from cowfs.errors import CowfsError


def _on_ready(status: Mapping[str, object]) -> None:
    with contextlib.suppress(BrokenPipeError):  # Whoever started us may have been interrupted.
        print(json.dumps({"status": status}), flush=True)
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 2, 1):
        os.dup2(nothing, standard)
    os.close(nothing)


def _start() -> int:
    will = HandoverState()
    will.update(json.load(sys.stdin))
    try:
        guardian = Guardian(will)
        from cowfs.daemon.main import start

        return start(will, guardian, _on_ready)
    except CowfsError as error:
        print(json.dumps({"error": error.as_json()}))
        return error.exit_code


def _carry_on(will: HandoverState) -> NoReturn:
    guardian = Guardian(will)  # First of all: until then, a kill would end the mount.
    from cowfs.daemon.main import carry_on

    carry_on(will, guardian)


sys.exit(_carry_on(HandoverState(int(sys.argv[2]))) if sys.argv[2:] else _start())
