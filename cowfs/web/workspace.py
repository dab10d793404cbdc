"""The server's connection to each workspace. It keeps working across mounts and unmounts."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cowfs.client import Client
from cowfs.daemon import known_workspaces
from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.text.notices import obstacles
from cowfs.web.reviewed import Reviewed

_OWN_COMMANDS = ("cowfs", "cowfs-keeper")
_RESUBSCRIBE_SECONDS = 1.0
_TURNS_FOR_SUGGESTIONS = 20
_PATHS_OF_EACH_TURN = 200


class OpenWorkspace:
    """The client for one workspace, with a count of its events and the progress of running restores."""

    def __init__(self, directory: str, store: str | None = None) -> None:
        with Client(directory, store=store) as client:
            status = client.status()
        # Use the top of the workspace: an undo may remove the subdirectory in which the command was typed.
        self.client = Client(status["workspace"], store=status["store"])
        self.reviewed = Reviewed(status["store"])
        self.progress: dict[str, tuple[int, int]] = {}
        self._events_seen = 0
        self._event_arrived = threading.Condition()
        threading.Thread(target=self._follow_events, daemon=True).start()

    def status(self) -> api.Status:
        status = self.client.status()
        # Remember the store: after an unmount, one that was given with `mount --store` could not be found
        # again.
        self.client.store = status["store"]
        status["bypassers"] = [each for each in status["bypassers"] if not _only_waits_for_cowfs(each["pid"])]
        status["warnings"] += obstacles(status)
        return status

    def recent_paths(self) -> list[str]:
        """Returns the paths that the newest turns changed, and their parents, as suggestions for the path
        filter.
        """
        found: set[str] = set()
        for turn in self.client.log(n=_TURNS_FOR_SUGGESTIONS)["turns"]:
            with contextlib.suppress(CowfsError):
                shown = self.client.call(
                    "show",
                    {"ref": turn["id"], "fold": True, "limit": _PATHS_OF_EACH_TURN, "only_copies": False},
                )
                paths = [change["path"] for change in shown["changes"]]
                for path in paths + [tree["path"] for tree in shown["folded"]]:
                    while os.path.basename(path) not in ("", ".."):
                        found.add(path)
                        path = os.path.dirname(path)
        return sorted(found)

    def apply(self, method: str, params: Mapping[str, Any], plan: str) -> Any:
        """Applies the plan that the page previewed. The daemon refuses if the plan has changed since."""

        def on_progress(done: int, total: int) -> None:
            self.progress[plan] = (done, total)

        try:
            return self.client.call(method, {**params, "expect": plan}, on_progress)
        finally:
            self.progress.pop(plan, None)

    def _follow_events(self) -> None:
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


class OpenWorkspaces:
    """The workspace in which `cowfs ui` was started, and whichever other known ones the page asks for."""

    def __init__(self, directory: str) -> None:
        self.first = OpenWorkspace(directory)
        self._opened = {self.first.client.directory: self.first}
        self._lock = threading.Lock()

    def get(self, path: str) -> OpenWorkspace:
        with self._lock:
            if path not in self._opened:
                listed = next((each for each in known_workspaces.workspaces() if each["path"] == path), None)
                if listed is None:
                    raise CowfsError(
                        "no_workspace", f"{path} is not a known workspace", "`cowfs workspaces` lists them"
                    )
                self._opened[path] = OpenWorkspace(path, listed["store"])
            return self._opened[path]


def _only_waits_for_cowfs(pid: int) -> bool:
    """Whether a process is cowfs or only waits for it, like the shell in which `cowfs ui` was typed."""
    process = Path(f"/proc/{pid}")
    try:
        if (process / "comm").read_text(errors="replace").strip() in _OWN_COMMANDS:
            return True
        threads = list((process / "task").iterdir())
        children = (process / f"task/{pid}/children").read_text().split()
    except OSError:
        return not process.exists()
    return (
        len(threads) == 1 and bool(children) and all(_only_waits_for_cowfs(int(child)) for child in children)
    )
