"""The symlinks in cowfs's state directory that lead from a workspace to its store.

Hooks read them, so this module imports little.
"""

import hashlib
import os

from cowfs.settings import state_home


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def pointer(key: str) -> str:
    return f"{state_home()}/workspaces/{short_hash(key)}"


def follow(key: str) -> str | None:
    link = pointer(key)
    return os.path.realpath(link) if os.path.exists(f"{link}/format") else None


def twin_pointer(key: str, store: str) -> str:
    """The link for a snapshot or clone, which has the same key as the directory that owns `pointer(key)`."""
    return f"{pointer(key)}-{short_hash(store)}"


def pointers(key: str) -> list[str]:
    """The links for this key that lead to an existing store, including those of snapshots and clones."""
    directory, name = os.path.split(pointer(key))
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    links = (f"{directory}/{each}" for each in names if each.startswith(name) and "." not in each)
    return [link for link in links if os.path.exists(f"{link}/format")]
