"""Lists every workspace that has a store under COWFS_HOME or is enabled."""

import contextlib
import os
from typing import Literal, TypedDict

from cowfs.daemon import enabled
from cowfs.daemon.system import broker_client, locations
from cowfs.errors import CowfsError
from cowfs.locate import mounts
from cowfs.protocol.connection import Connection
from cowfs.store import location, registry

_TIMEOUT_SECONDS = 5


class Known(TypedDict):
    """One workspace in the list."""

    path: str
    # "missing": the recorded directory is no longer at this path, though a different one may be.
    state: Literal["mounted", "unmounted", "dead", "missing"]
    mounted: bool
    enabled: bool
    store: str | None
    store_size: int


def workspaces() -> list[Known]:
    """Sorted by path. A path appears twice if a new directory took the place of one with a history."""
    served, dead = _mounted()
    switched_on = enabled.workspaces()
    found = []
    for store in registry.stores():
        path = served.get(store) or registry.workspace_of(store)
        state: Literal["mounted", "unmounted", "dead", "missing"] = "missing"
        if store in served:
            state = "mounted"
        elif path in dead:
            state = "dead" if location.store_by_path(path) == store else "missing"
        elif path not in served.values() and store_of(path) == store:
            state = "unmounted"
        size = registry.size_of(store)
        is_on = path in switched_on
        found.append(
            Known(
                path=path, state=state, mounted=store in served, enabled=is_on, store=store, store_size=size
            )
        )
    for system in locations.of_this_user():
        with contextlib.suppress(CowfsError):
            status = broker_client.ask(system, "status", {})
            found.append(
                Known(
                    path=system.workspace,
                    state=status["state"],
                    mounted=status["mounted"],
                    enabled=True,
                    store=status["store"],
                    store_size=status["store_size"],
                )
            )
    for path in set(switched_on) - {each["path"] for each in found}:
        state = "unmounted" if os.path.isdir(path) else "missing"
        found.append(Known(path=path, state=state, mounted=False, enabled=True, store=None, store_size=0))
    return sorted(found, key=lambda each: (each["path"], each["state"] == "missing"))


def _mounted() -> tuple[dict[str, str], set[str]]:
    """The path of each store that a daemon serves, and the paths of the mounts that do not answer."""
    served, dead = {}, set()
    for mount in mounts():
        try:
            with contextlib.closing(Connection(mount, _TIMEOUT_SECONDS)) as connection:
                served[connection.call("status", {})["store"]] = mount.workspace
        except CowfsError as error:
            if error.code != "forbidden":
                dead.add(mount.workspace)
    return served, dead


def store_of(directory: str) -> str | None:
    """The store of the directory now at this path, found by its identity. It must not be mounted over."""
    try:
        fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        return location.store_of(directory, fd)
    finally:
        os.close(fd)
