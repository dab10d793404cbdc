"""Makes, measures and deletes the layers of forks, and keeps the gaps that were met in each."""

import json
import os
import subprocess
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from cowfs.errors import CowfsError
from cowfs.forks.records import Fork, Forks, XattrNamespace
from cowfs.locate import is_within

Gap = tuple[str, str]  # a path, and why it is not as it was


def new(forks: Forks) -> str:
    """Makes an empty layer and returns its id. The mounter adds the directory of each root."""
    while True:
        with suppress(FileExistsError):
            (forks.layers / (layer := os.urandom(4).hex())).mkdir(0o700)
            return layer


def xattr_namespace(directory: Path) -> XattrNamespace:
    """Only a process that may write trusted xattrs can mount an overlay that keeps its marks in them."""
    try:
        os.setxattr(directory, "trusted.cowfs", b"")
        os.removexattr(directory, "trusted.cowfs")
    except OSError:
        return "user"
    return "trusted"


def root_directories(forks: Forks, layer: str) -> list[Path]:
    return [path for path in (forks.layers / layer).iterdir() if path.name.isdecimal()]


def has_contents_at(forks: Forks, fork: Fork, path: str) -> bool:
    """Whether any layer of the fork has a regular file at or below `path`, even a hidden one."""
    for number, root in enumerate(fork.roots):
        if not root or is_within(path, root):
            for layer in forks.layer_paths(fork, number):
                top = Path(layer, path.removeprefix(root).lstrip("/"))
                below = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
                if any(os.path.isfile(each) and not each.is_symlink() for each in chain([top], below)):
                    return True
    return False


def copy(forks: Forks, layer: str) -> str:
    """Copies a layer that is mounted, with its whiteouts and xattrs, and returns the copy's id."""
    target = forks.layers / new(forks)
    command = ["cp", "-a", "--reflink=auto", "-t", str(target), *map(str, root_directories(forks, layer))]
    # `cp` fails if a running command deletes a file that it has listed.
    for _ in range(3):
        if (
            done := subprocess.run(command, capture_output=True, text=True, errors="replace")
        ).returncode == 0:
            return target.name
        remove(root_directories(forks, target.name))
    remove([target])
    cause = done.stderr.partition("\n")[0]
    raise CowfsError(
        "unavailable", f"cannot copy a fork that is in use: {cause}", "let its commands end first"
    )


def unused(forks: Forks) -> list[Path]:
    """Returns the layers that no fork has. Call it with the lock held."""
    readable = forks.all()
    if len(readable) < len(forks.names()):
        return []  # A damaged record may be repaired, and may name any of them.
    used = {layer for fork in readable for layer in fork.layers}
    return [path for path in forks.layers.iterdir() if path.name not in used]


def remove(paths: Collection[Path]) -> None:
    """Deletes trees of any depth, even with directories of mode 000 such as overlayfs's work directory."""
    if paths and subprocess.run(["rm", "-rf", "--", *paths], capture_output=True).returncode:
        subprocess.run(["chmod", "-R", "u+rwX", "--", *paths], capture_output=True)
        subprocess.run(["rm", "-rf", "--", *paths], capture_output=True)


def sizes(forks: Forks, of: Collection[Fork]) -> dict[str, int]:
    """Returns the bytes on disk of each layer. A layer is measured again only after it has been mounted."""
    found: dict[str, int] = {}
    wanted = {layer for fork in of for layer in fork.layers}
    for layer in wanted:
        with suppress(OSError, ValueError):
            found[layer] = int((forks.layers / layer / "size").read_text())
    if unknown := wanted - found.keys():
        changing = {fork.layers[0] for fork in of if forks.is_in_use(fork)}
        listed = subprocess.run(
            ["du", "-sk", "--", *unknown], cwd=forks.layers, capture_output=True, text=False
        )
        changing |= {fork.layers[0] for fork in of if forks.is_in_use(fork)}
        for kibibytes, layer in map(str.split, listed.stdout.decode().splitlines()):
            found[layer] = int(kibibytes) << 10
            if layer not in changing:
                with suppress(OSError):
                    (forks.layers / layer / "size").write_text(str(found[layer]))
    return found


def forget_size(forks: Forks, layer: str) -> None:
    (forks.layers / layer / "size").unlink(missing_ok=True)


def gaps(forks: Forks, fork: Fork) -> set[Gap]:
    """Returns the gaps that commands have met in the fork and its ancestors.

    They are kept because a command may have copied the wrong bytes into a layer, where no check sees them.
    """
    found: set[Gap] = set()
    for layer in fork.layers:
        with suppress(OSError):
            for line in (forks.layers / layer / "gaps").read_bytes().splitlines():
                with suppress(ValueError):
                    found.add(tuple(json.loads(line)))
    return found


def add_gaps(forks: Forks, fork: Fork, met: Iterable[Gap]) -> None:
    if added := set(met) - gaps(forks, fork):
        with suppress(OSError), (forks.layers / fork.layers[0] / "gaps").open("a") as file:
            file.writelines(f"\n{json.dumps(gap)}" for gap in added)
