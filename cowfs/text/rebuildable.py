"""Which paths a tool can make again: caches, and dependency trees.

Retention drops the saved contents of these files first, so a wrong "yes" loses data. A name counts only if
nothing but a tool's output is ever kept under it. `build`, `vendor`, `target` and `venv` are often a
project's own, and `.gradle` and `.terraform` can hold settings and state. Being ignored by git never counts.

This module looks at no disk. `history.rebuildable` answers the same question for a workspace.
"""

from collections.abc import Callable
from typing import NamedTuple

CACHE_TAG = b"CACHEDIR.TAG"
VENV_CONFIG = b"pyvenv.cfg"
MARKERS = (CACHE_TAG, VENV_CONFIG)  # files that say what the directory around them is

_DEPENDENCY_NAMES = frozenset(
    b"node_modules bower_components .pnpm-store .venv site-packages dist-packages __pypackages__ .eggs "
    b".tox .nox".split()
)
_CACHE_NAMES = frozenset(
    b"__pycache__ .mypy_cache .pytest_cache .ruff_cache .next .nuxt .svelte-kit .turbo .parcel-cache "
    b".dart_tool .stack-work .zig-cache".split()
)
# `python -m venv .` puts an environment among a project's own files, so only these entries belong to it.
_VENV_ENTRIES = frozenset([*b"bin include lib lib64 share .gitignore .lock".split(), *MARKERS])


class RebuildableTree(NamedTuple):
    """A directory whose contents a tool can make again."""

    path: bytes
    is_dependency_tree: bool  # installed packages, which only work as a whole; otherwise a cache


def rebuildable_tree(path: bytes, has_marker: Callable[[bytes, bytes], bool]) -> RebuildableTree | None:
    """The outermost rebuildable directory above `path`. To include a directory itself, end it with a slash.

    `has_marker(directory, name)` says whether that directory has, or had, that one of `MARKERS`.
    """
    names = path.split(b"/")
    for depth, name in enumerate(names[:-1], 1):
        directory = b"/".join(names[:depth])
        if name == b"..":
            continue
        if name in _DEPENDENCY_NAMES:
            return RebuildableTree(directory, True)
        # uv and virtualenv also tag an environment as a cache, so this test comes first.
        if has_marker(directory, VENV_CONFIG):
            if not names[depth] or names[depth] in _VENV_ENTRIES:
                return RebuildableTree(directory, True)
        elif name in _CACHE_NAMES or has_marker(directory, CACHE_TAG):
            return RebuildableTree(directory, False)
    return None
