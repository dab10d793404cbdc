"""The command that starts the next daemon. It must not run from the mount, which nobody serves meanwhile."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import cowfs
from cowfs.locate import is_within


def this_installation() -> dict[str, Any]:
    """Call while every path can be resolved: before mounting, or in another process than the daemon."""
    package_parent = os.path.dirname(os.path.abspath(cowfs.__path__[0]))
    return {
        "python": sys.executable,
        "environment": os.path.realpath(sys.prefix),
        "interpreter": os.path.realpath(sys.executable),
        "path": [os.path.realpath(path) for path in (*sys.path, package_parent) if os.path.isabs(path)],
    }


def command(installation: Mapping[str, Any], covered: Mapping[str, int]) -> list[str]:
    """Returns the successor's command line, or [] if the Python interpreter itself lies under a mount.

    `covered` maps each directory that our mounts hide to a descriptor of the real directory.
    """

    def underneath(path: str) -> str:
        top = max((top for top in covered if is_within(path, top)), key=len, default=None)
        return path if top is None else f"/proc/self/fd/{covered[top]}{path[len(top) :]}"

    # The loader finds a program's libraries by its real path, whichever path it was started by.
    if underneath(installation["interpreter"]) != installation["interpreter"]:
        return []
    paths = [installation["python"], installation["environment"], *installation["path"]]
    if all(underneath(path) == path for path in paths):
        return [installation["python"], "-P", "-m", "cowfs.daemon"]
    search_path = [underneath(path) for path in installation["path"]]
    script = f"import sys; sys.path[:] = {search_path!a}; import cowfs.daemon.__main__"
    return [installation["interpreter"], "-IS", "-c", script]
