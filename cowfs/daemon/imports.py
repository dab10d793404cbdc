"""Keeps the interpreter off the daemon's own mount, where cowfs or its Python is installed in the workspace.

An import there would wait for a request that needs a lock which the importing thread may hold, and a thread
that waits on FUSE cannot be killed.
"""

import linecache
import os
import sys
from collections.abc import Collection, Mapping

from cowfs.locate import is_within
from cowfs.restore.on_restore import USERS_PATH


def read_from_underneath(real_directories: Mapping[str, int]) -> None:
    """Redirects imports to the real directories, through /proc/self/fd.

    Call before mounting. `real_directories` maps each path that the mount will cover to a descriptor that
    stays open.
    """

    def beneath(path: str) -> str:
        # A virtual environment may link out of the workspace, and a link to it may lie outside.
        real = os.path.realpath(path)
        for top, fd in real_directories.items():
            if is_within(real, top):
                return f"/proc/self/fd/{fd}{real[len(top) :]}"
        return real if any(is_within(path, top) for top in real_directories) else path

    if all(beneath(path) == path for path in (*sys.path, __file__)):
        return
    sys.path[:] = map(beneath, sys.path)
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if isinstance(names.get("__path__"), list):
            names["__path__"][:] = map(beneath, names["__path__"])
        if isinstance(file := names.get("__file__"), str) and (moved := beneath(file)) != file:
            names["__file__"] = moved
            # A traceback would read the source by its old name. An entry with no mtime is never checked.
            linecache.cache[file] = (0, None, [], file)
    sys.path_importer_cache.clear()


def find_programs_elsewhere(tops: Collection[str]) -> None:
    """Takes the workspace's own directories, as of an active virtual environment, off the search path.

    `subprocess` holds the GIL until the child has found its program, so a search inside the mount would
    deadlock. An agent could also put a program there.
    """
    whole = os.environ.setdefault(USERS_PATH, os.environ.get("PATH", os.defpath))
    outside = [each for each in whole.split(":") if not any(is_within(each, top) for top in tops)]
    os.environ["PATH"] = ":".join(outside) or os.defpath
