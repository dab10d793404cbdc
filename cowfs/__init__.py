"""Undo for coding agents."""

# `typing` costs a hook more than its whole call to the daemon; mypy honours this name without it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cowfs.client import Client
    from cowfs.daemon.mounted import mount
    from cowfs.errors import CowfsError

__version__ = "0.2.0"
# The `client.Unmounted` that answers where no daemon runs. It is loaded only then, with LMDB behind it.
SERVES_UNMOUNTED = "cowfs.daemon.offline:call"
__all__ = ["Client", "CowfsError", "__version__", "mount"]
_HOMES = {"Client": "client", "CowfsError": "errors", "mount": "daemon.mounted"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cowfs' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"cowfs.{_HOMES[name]}"), name)
