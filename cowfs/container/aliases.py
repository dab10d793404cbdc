"""Other paths by which a directory's files can be reached, as when a volume is mounted twice."""

import os
from typing import NamedTuple

from cowfs.linux import mounts
from cowfs.locate import is_within


class Alias(NamedTuple):
    """A second path to the same files as `original`."""

    path: str
    original: str  # the directory itself, or something inside it


def _moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


def _home_of(directory: str, table: list[mounts.MountPoint]) -> mounts.MountPoint:
    holding = [mount for mount in reversed(table) if is_within(directory, mount.path)]
    return max(holding, key=lambda mount: len(mount.path))


def is_on_a_volume(directory: str) -> bool:
    return _home_of(directory, mounts.table()).path != "/"


def aliases_of(directory: str) -> list[Alias]:
    """`directory` is a real path that cowfs is not mounted over."""
    table = mounts.table()
    home = _home_of(directory, table)
    source = _moved(directory, home.path, home.root)
    found = []
    for mount in table:
        if mount.device != home.device:
            continue
        if is_within(source, mount.root):
            found.append(Alias(_moved(source, mount.root, mount.path), directory))
        elif is_within(mount.root, source):
            found.append(Alias(mount.path, _moved(mount.root, source, directory)))
    return [alias for alias in found if not is_within(alias.path, directory) and _is_visible(alias)]


def _is_visible(alias: Alias) -> bool:
    """The table also lists mounts that a later one covers."""
    try:
        return os.path.samefile(*alias)
    except OSError:
        return False
