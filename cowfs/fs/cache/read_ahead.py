"""Reads a mounted workspace as a search would, a little at a time, so that the kernel caches the answers."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from cowfs.linux import libc
from cowfs.text.rebuildable import rebuildable_tree

MOST_ENTRIES = 100_000
_MOST_BYTES = 512 << 20
_SHARE_OF_MEMORY = 8
_LARGEST_FILE = 1 << 20
_LARGEST_DIRECTORY = 5_000
_FILES_AT_ONCE = 16
_MOST_IGNORED_NAMES = 200
# ripgrep and git look for these in every directory. A cached listing does not tell the kernel that a name is
# missing, so each would cost a request.
_SOUGHT = (".gitignore", ".ignore", ".rgignore", ".git")
_DIRECTORY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class _Visit(NamedTuple):
    """A directory to list, or some of its files to read."""

    path: str  # from the top of the workspace
    ignored: frozenset[str] = frozenset()  # the names that .gitignore files above it list
    files: tuple[str, ...] = ()


class ReadAhead:
    """One breadth-first pass over a workspace. It holds no descriptor between two calls of `advance`."""

    def __init__(self, device: int, mount_points: Collection[str]) -> None:
        """`mount_points` are the paths of other filesystems inside the workspace, which may be slow."""
        self._device = device
        self._mount_points = mount_points
        self._waiting = deque([_Visit(".")])
        self._entries_left = MOST_ENTRIES
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._bytes_left = min(_MOST_BYTES, memory // _SHARE_OF_MEMORY)

    def advance(self, workspace: str, seconds: float) -> bool:
        """Reads for about that long, and returns whether anything is left."""
        deadline = time.monotonic() + seconds
        top = self._open_directory(workspace, None)
        if top is None:
            return False
        try:
            while self._waiting and time.monotonic() < deadline:
                # A file may be unreadable, or may have gone since it was listed.
                with contextlib.suppress(OSError):
                    self._visit(top, self._waiting.popleft())
        finally:
            os.close(top)
        return bool(self._waiting)

    def _open_directory(self, path: str, top: int | None) -> int | None:
        """Returns None unless the path still leads to a directory of this mount."""
        try:
            fd = os.open(path, _DIRECTORY, dir_fd=top)
        except OSError:
            return None
        if libc.device_of(fd) == self._device:
            return fd
        os.close(fd)
        return None

    def _visit(self, top: int, visit: _Visit) -> None:
        directory = self._open_directory(visit.path, top)
        if directory is None:
            return
        try:
            for name in visit.files:
                with contextlib.suppress(OSError):
                    self._read(directory, name)
            if not visit.files and self._entries_left > 0:
                self._list(directory, visit)
        finally:
            os.close(directory)

    def _list(self, directory: int, visit: _Visit) -> None:
        fd = os.open(".", os.O_RDONLY, dir_fd=directory)
        try:
            with os.scandir(fd) as listing:
                entries = list(islice(listing, min(self._entries_left, _LARGEST_DIRECTORY)))
            self._entries_left -= len(entries)
            os.fstat(fd)  # Listing a directory makes the kernel drop its cached atime.
            entries = [each for each in entries if f"{visit.path}/{each.name}" not in self._mount_points]
            files = [each.name for each in entries if each.is_file(follow_symlinks=False)]
            directories = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
        finally:
            os.close(fd)
        for name in set(_SOUGHT).difference(each.name for each in entries):
            os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False)
        ignored = visit.ignored
        if ".gitignore" in files:
            ignored |= _plain_names(self._read(directory, ".gitignore"))
        if "*" in ignored:
            return
        files = [name for name in files if name not in ignored]
        for start in range(0, len(files), _FILES_AT_ONCE):
            self._waiting.appendleft(_Visit(visit.path, files=tuple(files[start : start + _FILES_AT_ONCE])))
        self._waiting += (
            _Visit(f"{visit.path}/{name}", ignored)
            for name in directories
            if name not in ignored and _is_searched(name)
        )

    def _read(self, directory: int, name: str) -> bytes:
        fd = os.open(name, _FILE, dir_fd=directory)
        try:
            size = os.fstat(fd).st_size
            if not 0 < size <= min(_LARGEST_FILE, self._bytes_left):
                return b""
            self._bytes_left -= size
            data = os.read(fd, size)
            os.fstat(fd)  # Reading a file makes the kernel drop its cached atime.
            return data
        finally:
            os.close(fd)


def _is_searched(name: str) -> bool:
    """Searches leave out git's own directory, installed packages and caches."""
    return name != ".git" and not rebuildable_tree(os.fsencode(name) + b"/", lambda directory, marker: False)


def _plain_names(gitignore: bytes) -> frozenset[str]:
    """The lines of a .gitignore, as names to skip.

    Wildcards are not expanded, because a pattern can take very long to match, and the daemon would serve
    nothing meanwhile. A wrong guess only costs some reading. A `*` with no exceptions stands for everything.
    """
    lines = [os.fsdecode(line).strip().strip("/") for line in gitignore.splitlines()[:_MOST_IGNORED_NAMES]]
    has_exceptions = any(line.startswith("!") for line in lines)
    return frozenset(lines).difference(["*"] if has_exceptions else [])
