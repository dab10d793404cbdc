"""Finds a workspace's store and opens the two together, for a daemon or for one command."""

import os
from collections.abc import Callable

from cowfs.errors import CowfsError
from cowfs.service.restoring import recover_workspace
from cowfs.service.workspace import Workspace
from cowfs.settings import Settings
from cowfs.store import location


def open_directory(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise CowfsError(
            "no_workspace", f"cannot open {path}: {error.strerror}", "name an existing directory"
        ) from None


def open_workspace(
    path: str, root_fd: int, directory: str, settings: Settings, while_waiting: Callable[[], None]
) -> Workspace:
    """Takes over `root_fd`. What a crash left half done is put right before this returns."""
    try:
        identity = location.identity_of(root_fd)
        location.prepare(directory, path)
        store = location.open_store(directory, path, identity, settings.adopt, while_waiting)
    except BaseException:
        os.close(root_fd)
        raise
    location.remember(path, identity, directory)
    workspace = Workspace(path, root_fd, store, settings)
    try:
        recover_workspace(workspace)
    except BaseException:
        store.abandon()
        workspace.tree.close()
        raise
    return workspace


def close_workspace(workspace: Workspace) -> None:
    workspace.store.close()
    workspace.tree.close()
