"""The check that a daemon is of the same version as its client, which it is not just after an upgrade."""

import cowfs
from cowfs.errors import CowfsError
from cowfs.protocol.connection import Connection


def require_same_version(connection: Connection) -> None:
    """Call before the first request, so that nothing is done whose result the client cannot read."""
    version = connection.call("version", {})["version"]
    if version != cowfs.__version__:
        raise CowfsError(
            "older_daemon",
            f"the daemon of {connection.workspace} is version {version}, "
            f"but this cowfs is version {cowfs.__version__}",
            "run `cowfs restart`, which replaces the daemon and leaves open files and turns as they are",
        )
