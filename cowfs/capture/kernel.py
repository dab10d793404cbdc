"""The interface through which lower layers call the mount.

`fs/` implements it, and the daemon connects the two.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cowfs.tree.nodes import Node


class Touched(NamedTuple):
    """A name that a restore changed.

    The kernel must drop what it cached of it, and inotify watchers must be told.
    """

    directory: Node
    name: bytes
    event: Literal["created", "deleted", "modified"]
    node: Node


class Kernel:
    """The operations of a mount.

    This base class does nothing, and is used while the workspace is not mounted.
    """

    is_mounted = False
    is_accelerated = False
    socket: str | None = None
    device = 0

    def serves(self, device: int) -> bool:
        return False

    def add_extra_mount(self, path: str) -> None:
        """Mounts over a further root, where it can. Raises OSError."""

    def barrier(self) -> None:
        """Returns once all that was stored into shared mappings has passed the gate."""

    def catch_up(self) -> None:
        """Returns once every change underneath the mount that inotify has reported is noted."""

    def refresh(self, touched: Sequence[Touched]) -> None:
        """Returns once the kernel has dropped what it cached of these."""

    def warnings(self) -> list[str]:
        return []

    def requests(self) -> dict[str, int]:
        return {}
