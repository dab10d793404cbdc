"""Ends a mount that `cowfs run` made for itself, and keeps those of other runs that its command needs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from cowfs.errors import CowfsError
from cowfs.locate import is_within, mounts
from cowfs.protocol.connection import connect


def release(directory: str) -> bool:
    """Unmounts it if nothing uses it any more and returns whether it did, once the store is closed."""
    os.chdir("/")
    is_unmounted = False
    with suppress(CowfsError), closing(connect(directory)) as connection:
        if is_unmounted := bool(connection.call("unmount", {"if_unused": True})["unmounted"]):
            connection.receive()
    return is_unmounted


@contextmanager
def keeping(paths: Iterable[str]) -> Iterator[None]:
    """Keeps the cowfs mounts that hold these paths busy, so that none ends with the run that made it.

    Its copy in the command's mount namespace would be left dead, and its changes unrecorded.
    """
    needed = {mount.workspace for path in paths for mount in mounts() if is_within(path, mount.workspace)}
    with ExitStack() as stack:
        for workspace in needed:
            with suppress(OSError):
                stack.callback(os.close, os.open(workspace, os.O_PATH))
        yield
