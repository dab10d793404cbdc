"""Ends a mount that `cowfs run` made for itself."""

import os
from contextlib import closing, suppress

from cowfs.errors import CowfsError
from cowfs.protocol.connection import connect


def release(directory: str) -> bool:
    """Unmounts it if nothing uses it any more and returns whether it did, once the store is closed."""
    os.chdir("/")
    is_unmounted = False
    with suppress(CowfsError), closing(connect(directory)) as connection:
        if is_unmounted := bool(connection.call("unmount", {"if_unused": True})["unmounted"]):
            connection.receive()
    return is_unmounted
