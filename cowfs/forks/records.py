"""The record of each fork, and where its layers lie in the store.

A fork is a base, which is a state of the history, and a stack of overlayfs layers. Records are plain files,
so that the process which mounts forks can read them while the daemon has the store open.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from cowfs.errors import CowfsError

FOLDER = "forks"
_NAME = re.compile(r"\w[\w.+@-]*")
_LONGEST_NAME = 100  # bytes

XattrNamespace = Literal["trusted", "user"]


class Base(msgspec.Struct, frozen=True):
    """The state in which a fork, or its oldest ancestor, left the workspace."""

    point: int
    when: int  # in nanoseconds; a file with a later ctime and no record was changed unrecorded
    title: str


class Fork(msgspec.Struct, frozen=True):
    name: str
    created: float
    base: Base
    roots: list[str]  # The root at index N has the directory N in each layer. The first is the workspace, "".
    layers: list[str]  # Newest first. Only the first is written to; the others may be shared.
    xattrs: XattrNamespace  # where overlayfs keeps its marks, such as `trusted.overlay.opaque`
    parent: str | None = None


def require_valid_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
        raise CowfsError(
            "usage",
            f"{name[:_LONGEST_NAME]!r} cannot be the name of a fork",
            f"use up to {_LONGEST_NAME} letters, digits and `_.+@-`, and begin with a letter or digit",
        )


class Forks:
    """The forks of one store."""

    def __init__(self, store: str) -> None:
        self.directory = Path(store, FOLDER)
        self.layers = self.directory / "layers"
        self._records = self.directory / "records"

    def make_directories(self) -> None:
        for directory in (self.directory, self.layers, self._records):
            directory.mkdir(0o700, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Excludes other threads and processes that change records, or that begin to use a fork."""
        self.make_directories()
        fd = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            # A child that another thread has just forked shares the descriptor, and would keep the lock.
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def _path(self, name: str) -> Path:
        require_valid_name(name)
        return self._records / f"{name}.json"

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._records.glob("*.json"))

    def exists(self, name: str) -> bool:
        return self._path(name).exists()

    def get(self, name: str) -> Fork:
        try:
            return msgspec.json.decode(self._path(name).read_bytes(), type=Fork)
        except FileNotFoundError:
            raise CowfsError(
                "unknown_fork", f"there is no fork {name!r}", "`cowfs forks` lists them"
            ) from None
        except msgspec.DecodeError as error:
            message = f"the record of the fork {name} is damaged: {error}"
            raise CowfsError("store_damaged", message, f"`cowfs discard {name}` deletes the fork") from None

    def all(self) -> list[Fork]:
        """Returns the forks whose records can be read, oldest first."""
        found = []
        for name in self.names():
            with suppress(CowfsError):
                found.append(self.get(name))
        return sorted(found, key=lambda fork: fork.created)

    def points(self) -> list[int]:
        """Returns the points of the history that the forks need."""
        return sorted({fork.base.point for fork in self.all()})

    def put(self, fork: Fork) -> None:
        """Writes a record atomically and durably. Call it with the lock held."""
        unfinished = self._records / "new"
        with unfinished.open("wb") as file:
            file.write(msgspec.json.encode(fork))
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(self._path(fork.name))
        self._sync()

    def delete(self, name: str) -> None:
        self._path(name).unlink()
        self._sync()

    def _sync(self) -> None:
        fd = os.open(self._records, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def layer_paths(self, fork: Fork, root: int = 0) -> list[str]:
        """Returns the directories that hold the fork's changes to one root, newest first.

        A layer has no such directory until it has been mounted.
        """
        paths = (self.layers / layer / str(root) for layer in fork.layers)
        return [str(path) for path in paths if path.exists()]

    def claim(self, fork: Fork) -> int | None:
        """Marks the fork as in use until the returned descriptor is closed. Returns None if it is already."""
        fd = os.open(self.layers / fork.layers[0], os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def is_in_use(self, fork: Fork) -> bool:
        """Whether the fork is mounted, so that its newest layer may be changing."""
        try:
            fd = os.open(self.layers / fork.layers[0], os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(fd, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
        return False
