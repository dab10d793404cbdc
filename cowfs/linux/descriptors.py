"""This process's open descriptors, looked at without touching the files behind them."""

import contextlib
import os


def targets() -> dict[int, str]:
    """What each leads to, as /proc words it. The standard streams are left out."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):  # The listing had one of its own.
            if fd > 2:
                found[fd] = os.readlink(f"/proc/self/fd/{fd}")
    return found
