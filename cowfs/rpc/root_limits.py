"""The methods that a root daemon answers for the user whom it serves.

A method is listed once it is known to reach nothing outside the workspace and the store, and to run no
program as root. Any other is refused, so a new method cannot open a way out by oversight. The methods of
forks are left out on purpose: their layers lie in the store, which the user may not enter.
"""

from cowfs.linux import served_user

REVIEWED = frozenset(
    {
        *("begin", "step", "end", "run", "roots", "checkpoint", "whoami", "follow", "status"),
        *("log", "show", "diff", "cat", "blame", "versions", "stale"),
        *("state.open", "state.find", "state.read", "state.close", "state.between"),
        *("undo", "restore", "redo", "erase", "usage", "noticed"),
        *("quarantine.list", "quarantine.cat", "quarantine.restore", "quarantine.purge"),
        *("check", "export", "gc", "unmount", "restart", "keep"),
    }
)


def require_reviewed(method: str) -> None:
    if served_user.user() and method.replace(" ", ".").replace("_", ".") not in REVIEWED:
        raise served_user.refusal(f"`{method}`")
