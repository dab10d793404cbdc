"""Undo for coding agents."""

# `typing` costs a hook more than its whole call to the daemon; mypy honours this name without it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cowfs.client import Client
    from cowfs.errors import CowfsError

__version__ = "0.2.0"
# The `client.Unmounted` that answers where no daemon runs. It is loaded only then, with LMDB behind it.
SERVES_UNMOUNTED = "cowfs.daemon.offline:call"
__all__ = ["Client", "CowfsError", "__version__"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'cowfs' has no attribute {name!r}")
    from cowfs import client, errors

    return {"Client": client.Client, "CowfsError": errors.CowfsError}[name]
