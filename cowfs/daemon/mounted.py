"""`cowfs.mount`, which keeps a workspace mounted for the length of a `with` block."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cowfs.client import Client
from cowfs.daemon import enabled, launch
from cowfs.locate import current_directory, find_mount, is_within


@contextmanager
def mount(
    directory: str | os.PathLike[str] = ".",
    *,
    store: str | os.PathLike[str] | None = None,
    session: str | None = None,
    **settings: object,
) -> Iterator[Client]:
    """Mounts the directory with these settings, yields a client for it, and unmounts it afterwards.

    A workspace that was mounted already is used as it is, and stays mounted.
    """
    with Client(directory, store=store, session=session) as client:
        # The daemon gets its settings as JSON, and runs in another directory.
        flags = json.loads(json.dumps(settings, default=os.path.abspath))
        flags |= {"store": client.store} if client.store else {}
        found = find_mount(client.directory)
        workspace = found.workspace if found else client.directory
        is_ours = not (found and launch.is_alive(found))
        daemon = None
        with _entering_again(workspace):
            if is_ours or flags:  # For a live mount, this only checks that it has these settings.
                daemon = launch.mount(workspace, enabled.with_flags(workspace, flags))["pid"]
        try:
            yield client
        finally:
            if is_ours and find_mount(workspace):
                with _entering_again(workspace):
                    launch.unmount(workspace)
                if daemon:
                    with suppress(ChildProcessError):  # A root daemon is not this process's child.
                        os.waitpid(daemon, 0)


@contextmanager
def _entering_again(workspace: str) -> Iterator[None]:
    """Looks the current directory up again afterwards, if it is in the workspace.

    A process keeps the directory that it had, so it would otherwise write underneath a new mount, unrecorded.
    """
    directory = current_directory()
    try:
        yield
    finally:
        if is_within(directory, workspace):
            with suppress(FileNotFoundError):
                os.chdir(directory)
