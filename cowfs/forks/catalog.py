"""Makes, lists and discards forks. Whoever makes one holds `Forks.locked()`."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from cowfs.errors import CowfsError
from cowfs.forks import layers, namespace
from cowfs.forks.records import Base, Fork, Forks
from cowfs.linux import processes
from cowfs.protocol.fork_results import ForkInfo

# The options of a mount must fit in 4,096 bytes, and a layer takes 11 or 12 of them.
MOST_LAYERS = 300


def require_free(forks: Forks, name: str) -> None:
    if forks.exists(name):
        hint = f"choose another name, or delete that fork with `cowfs discard {name}`"
        raise CowfsError("fork_exists", f"there is already a fork {name}", hint)


def from_base(forks: Forks, name: str, base: Base) -> Fork:
    xattrs = layers.xattr_namespace(forks.layers)
    fork = Fork(name, time.time(), base, [""], [layers.new(forks)], xattrs)
    forks.put(fork)
    return fork


def from_fork(forks: Forks, name: str, parent: Fork) -> Fork:
    """Freezes the parent's newest layer, and gives each of the two forks a new one on top."""
    shared = parent.layers[1:]
    if layers.root_directories(forks, parent.layers[0]):
        if len(parent.layers) >= MOST_LAYERS:
            raise CowfsError(
                "too_deep",
                f"the fork {parent.name} has {MOST_LAYERS} layers, and overlayfs can take no more",
                f"`cowfs adopt {parent.name}` brings it into the workspace, which you can fork again",
            )
        if forks.is_in_use(parent):
            shared = [layers.copy(forks, parent.layers[0]), *shared]
        else:
            shared = parent.layers
            forks.put(replace(parent, layers=[layers.new(forks), *shared]))
    fork = replace(
        parent, name=name, created=time.time(), parent=parent.name, layers=[layers.new(forks), *shared]
    )
    layers.add_gaps(forks, fork, layers.gaps(forks, parent))
    forks.put(fork)
    return fork


def describe(forks: Forks, chosen: Sequence[Fork]) -> list[ForkInfo]:
    sizes = layers.sizes(forks, chosen)
    in_use = {fork.name for fork in chosen if forks.is_in_use(fork)}
    running = namespace.processes_by_layer() if in_use else {}
    return [
        {
            "name": fork.name,
            "created": fork.created,
            "parent": fork.parent,
            "base": fork.base.title,
            "size": sum(sizes.get(layer, 0) for layer in fork.layers),
            "in_use": fork.name in in_use,
            "running": [
                {"pid": pid, "command": processes.command(pid)} for pid in running.get(fork.layers[0], ())
            ],
            "gaps": [{"path": path, "reason": reason} for path, reason in sorted(layers.gaps(forks, fork))],
        }
        for fork in chosen
    ]


def total_size(forks: Forks) -> int:
    return sum(layers.sizes(forks, forks.all()).values())


def require_idle(forks: Forks, names: Sequence[str]) -> None:
    """Raises `busy` if any of these forks is in use."""
    for fork in forks.all():
        if fork.name in names and forks.is_in_use(fork):
            pids = namespace.processes_by_layer().get(fork.layers[0], [])[:5]
            users = ", ".join(f"{processes.command(pid)} ({pid})" for pid in pids) or "a command"
            message = f"the fork {fork.name} is in use by {users}, so nothing was deleted"
            raise CowfsError("busy", message, "end its commands first; `cowfs forks` lists them")


def discard(forks: Forks, names: Sequence[str]) -> None:
    """Deletes all of these forks, or none if one is unknown or in use."""
    for name in names:
        if not forks.exists(name):
            forks.get(name)
    with forks.locked():
        require_idle(forks, names)
        for name in filter(forks.exists, names):
            forks.delete(name)
        garbage = layers.unused(forks)
    layers.remove(garbage)
