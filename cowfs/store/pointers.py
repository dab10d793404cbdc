"""The links, in the state's home, from a workspace to its store. Hooks read them, so this imports little."""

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
    """For a snapshot or a copy of the directory whose store `pointer(key)` leads to."""
    return f"{pointer(key)}-{short_hash(store)}"


def pointers(key: str) -> list[str]:
    """Those of `pointer(key)` and its twins' that lead to a store."""
    directory, name = os.path.split(pointer(key))
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    links = (f"{directory}/{each}" for each in names if each.startswith(name) and "." not in each)
    return [link for link in links if os.path.exists(f"{link}/format")]
