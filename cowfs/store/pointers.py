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
