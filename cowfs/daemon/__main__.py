"""The entry point of a detached daemon.

The first daemon of a mount has one argument, the workspace. `launch` writes its settings to its standard
input, and reads one line of JSON in answer. A successor has a second argument: the descriptor of the memfd
that holds the handover state.
"""

import contextlib
import gc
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
    handover = HandoverState()
    handover.update(json.load(sys.stdin))
    try:
        guardian = Guardian(handover)
        from cowfs.daemon.main import start

        return start(handover, guardian, _on_ready)
    except CowfsError as error:
        print(json.dumps({"error": error.as_json()}))
        return error.exit_code


def _take_over(handover: HandoverState) -> NoReturn:
    guardian = Guardian(handover)  # Fork it first: until a guardian exists, a kill would end the mount.
    gc.disable()  # The collector would walk the modules and nodes repeatedly while every caller waits.
    from cowfs.daemon.main import take_over

    take_over(handover, guardian)


sys.exit(_take_over(HandoverState(int(sys.argv[2]))) if sys.argv[2:] else _start())
