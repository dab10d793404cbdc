"""Messages that both the daemon and the front ends print."""

from collections.abc import Iterator, Mapping
from typing import Any

_MOST_OBSTACLES = 20
_OBSTACLES = {
    "record_lock": "{process} holds a lock on {path} underneath the mount, so changes to it through the "
    "mount are refused until it lets go. Stop it, or restart it inside the mount",
    "flock": "{process} holds a flock on {path} underneath the mount. Programs inside respect it only if it "
    "was taken before the mount. If that process locks it again, restart it inside the mount",
    "socket": "{process} bound the socket {path} underneath the mount, and connections through the mount "
    "are refused. Restart it inside the mount",
}


def shortened(text: str, width: int = 60) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def interruption(restore: Mapping[str, Any]) -> str:
    """The warning about an interrupted restore, given its `api.Restore`."""
    state = "was taken back" if restore["ended"] else "will be taken back by the next mount or restore"
    stranded = ", ".join(restore["stranded"])
    effect = f"but for {stranded}" if stranded else "so it changes nothing"
    return (
        f"restore {restore['ref']} ({restore['label']}) was interrupted and {state}, "
        f"{effect}: run the {restore['action']} again"
    )


def obstacles(status: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each lock or socket underneath the mount that an `api.Status` lists."""
    found = status["obstacles"]
    for each in found[:_MOST_OBSTACLES]:
        process = f"process {each['pid']} ({shortened(each['command'], 40)})"
        yield _OBSTACLES[each["kind"]].format(process=process, path=each["path"])
    if len(found) > _MOST_OBSTACLES:
        yield f"and {len(found) - _MOST_OBSTACLES:,} more like these; `cowfs status --json` lists them"
