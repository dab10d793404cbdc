"""Reads the whole workspace as it was at one moment, while the workspace goes on changing.

No process can set a ctime, so a file whose ctime is older than the state is unchanged. Such a file is called
settled, and is read directly from the real directory. The daemon is asked about the other files, and about
any file that changes while it is being read.
"""

import base64
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from operator import attrgetter
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, NamedTuple, Self

from cowfs.errors import CowfsError
from cowfs.linux import pins
from cowfs.protocol import api, past_results

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_PATHS_PER_CALL = 1000
_PATH_BYTES_PER_CALL = 100_000  # JSON may take six bytes for one, and a message has at most a million.


class Stat(NamedTuple):
    """The fields of `os.stat_result` that describe a past file. They take under half its memory."""

    st_mode: int
    st_ino: int
    st_nlink: int
    st_uid: int
    st_gid: int
    st_size: int
    st_rdev: int
    st_mtime_ns: int
    st_ctime_ns: int
    st_blocks: int


_fields_of_stat = attrgetter(*Stat._fields)
_NO_NAMES: frozenset[bytes] = frozenset()  # Each empty frozenset would take 216 bytes.


class PastFile:
    """A file, directory or symlink in a past state.

    `live` is the path that holds the same contents now. It is valid only while that path has the inode number
    and ctime in `stamp`.
    """

    __slots__ = ("changed", "doubt", "info", "is_lost", "live", "path", "stamp", "target", "xattrs")

    def __init__(self, path: bytes, info: Stat, live: bytes | None) -> None:
        self.path = path
        self.info = info
        self.live = live
        self.stamp = (info.st_ino, info.st_ctime_ns)
        self.target = b""
        self.xattrs: dict[bytes, bytes] | None = None  # None until they are read
        self.changed = _NO_NAMES  # in a directory, the names added or removed since
        self.doubt = ""  # why this may differ from what was there; empty if it is exact
        self.is_lost = False

    @property
    def identity(self) -> tuple[int, int, int]:
        """A key that hard links to one file share. Inode numbers alone can repeat across nested mounts."""
        return self.info.st_ino, self.info.st_size, self.info.st_mtime_ns


def joined(directory: bytes, name: bytes) -> bytes:
    return directory + b"/" + name if directory else name


def read_xattrs(fd: int) -> dict[bytes, bytes]:
    try:
        keys = os.listxattr(fd)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {os.fsencode(key): os.getxattr(fd, key) for key in keys} if keys else {}


class PastState:
    """An open past state. Use it as a context manager, so that the daemon can release its contents."""

    def __init__(self, client: past_results.Service, description: past_results.OpenState) -> None:
        self._client = client
        self.description = description
        self.gaps: dict[tuple[str, str], None] = {}  # the path and reason of each gap met so far
        self._settled = description["settled"]
        self._roots: dict[bytes, int] = {}
        further = (os.fsencode(root["name"]) for root in description["roots"][1:])
        self._further = sorted(further, key=len, reverse=True)
        self._always_asked: set[bytes] = set()
        for path in map(os.fsencode, description["attached_roots"]):
            while path:
                self._always_asked.add(path)
                path = path.rpartition(b"/")[0]
        self._open = ExitStack()
        # The pin file and the real directories cannot be opened by another user or from another pid
        # namespace. The daemon then answers every request.
        with suppress(OSError):
            pins.hold(self._keep_open(description["pins"], os.O_RDONLY), description["view"]["point"])
        for root in description["roots"]:
            with suppress(OSError):
                info = os.fstat(fd := self._keep_open(root["underneath"], os.O_PATH | os.O_DIRECTORY))
                if [info.st_dev, info.st_ino] == root["identity"]:
                    self._roots[os.fsencode(root["name"])] = fd

    @classmethod
    def of(
        cls, client: past_results.Service, ref: int | str | None, after: bool, assess: bool = False
    ) -> Self:
        """Opens the state before or after `ref`, or the present one if `ref` is None.

        Its contents are not evicted until it is closed.
        """
        return cls(client, client.call("state.open", {"ref": ref, "after": after, "assess": assess}))

    def _keep_open(self, path: str, flags: int) -> int:
        fd = os.open(path, flags)
        self._open.callback(os.close, fd)
        return fd

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._open, suppress(CowfsError):
            self._call("close")

    def release(self) -> None:
        """Closes this process's descriptors, and leaves the state open in the daemon."""
        self._open.close()

    def _call(self, method: str, **params: object) -> Any:
        return self._client.call(f"state.{method}", {**self.description["view"], **params})

    def note(self, path: bytes, reason: str) -> None:
        """Records a gap: a path that may not be as it was."""
        # Python checks each cached module against its source, so a wrong one does no harm.
        if reason and b"__pycache__" not in path.split(b"/"):
            self.gaps[os.fsdecode(path) or ".", reason] = None

    def problems(self, with_known: bool = True) -> list[api.Problem]:
        known = self.description["gaps"] if with_known else []
        found = {*self.gaps, *((gap["path"], gap["reason"]) for gap in known)}
        return [{"path": path, "reason": reason} for path, reason in sorted(found)]

    # Reading through the daemon

    def ask(self, paths: Sequence[bytes]) -> Iterator[PastFile]:
        """Asks the daemon about these paths, and yields those that existed in the state."""
        while paths:
            batch = _batch(paths)
            answers = self._call("find", paths=[os.fsdecode(path) for path in batch])["entries"]
            yield from (_entry(path, each) for path, each in zip(batch, answers, strict=True) if each)
            paths = paths[len(batch) :]

    def read(self, paths: Sequence[bytes], offset: int, length: int) -> list[past_results.StatePiece]:
        """Reads file contents from the daemon. It may answer for only the first few paths."""
        named = [os.fsdecode(path) for path in _batch(paths)]
        pieces: list[past_results.StatePiece] = self._call("read", paths=named, offset=offset, length=length)[
            "pieces"
        ]
        return pieces

    # From the real directory

    def open_live(self, entry: PastFile) -> int | None:
        """Opens the file in the real directory.

        Trust what is read only if `is_unchanged` holds afterwards.
        """
        if entry.live is None:
            return None
        root = b""
        if self._further:
            root = next((top for top in self._further if (entry.live + b"/").startswith(top + b"/")), b"")
        if root not in self._roots:
            return None
        try:
            return os.open(entry.live[len(root) :].lstrip(b"/") or b".", _FLAGS, dir_fd=self._roots[root])
        except OSError:
            return None

    @staticmethod
    def is_unchanged(entry: PastFile, fd: int) -> bool:
        info = os.fstat(fd)
        return (info.st_ino, info.st_ctime_ns) == entry.stamp

    def _settled_child(self, directory: PastFile, fd: int, name: bytes) -> PastFile | None:
        """The child if it is settled, or None if the daemon must be asked. Raises FileNotFoundError."""
        path = joined(directory.path, name)
        if name in directory.changed or path in self._always_asked:
            return None
        info = os.stat(name, dir_fd=fd, follow_symlinks=False)
        if info.st_ctime_ns >= self._settled or directory.live is None:
            return None
        live = path if directory.live == directory.path else joined(directory.live, name)
        entry = PastFile(path, Stat._make(_fields_of_stat(info)), live)
        if S_ISLNK(info.st_mode):
            entry.target = os.readlink(name, dir_fd=fd)
        return entry

    def child(self, directory: PastFile, name: bytes) -> PastFile | None:
        if (fd := self.open_live(directory)) is not None:
            try:
                with suppress(OSError):
                    try:
                        entry = self._settled_child(directory, fd, name)
                    except FileNotFoundError:
                        if self.is_unchanged(directory, fd):
                            return None
                    else:
                        if entry and self.is_unchanged(directory, fd):
                            return entry
            finally:
                os.close(fd)
        return next(self.ask([joined(directory.path, name)]), None)

    def listing(self, directory: PastFile) -> tuple[list[PastFile], list[bytes]]:
        """The directory's settled children, and the paths of the others, which must be passed to `ask`."""
        fd = self.open_live(directory)
        try:
            return self.listing_from(directory, fd)
        finally:
            if fd is not None:
                os.close(fd)

    def listing_from(self, directory: PastFile, fd: int | None) -> tuple[list[PastFile], list[bytes]]:
        """Like `listing`, with the descriptor that `open_live` returned for the directory."""
        if fd is not None:
            with suppress(OSError):
                settled, unsure = [], []
                for name in sorted({*map(os.fsencode, os.listdir(fd)), *directory.changed}):
                    if entry := self._settled_child(directory, fd, name):
                        settled.append(entry)
                    else:
                        unsure.append(joined(directory.path, name))
                xattrs = read_xattrs(fd) if directory.xattrs is None else directory.xattrs
                if self.is_unchanged(directory, fd):
                    directory.xattrs = xattrs
                    return settled, unsure
        [answer] = self._call("find", paths=[os.fsdecode(directory.path)], names=True)["entries"]
        if answer is None or not S_ISDIR(answer["stat"][0]):
            self.note(directory.path, "it was removed underneath the mount just now")
            return [], []
        again = _entry(directory.path, answer)
        directory.xattrs, directory.doubt = again.xattrs, again.doubt
        return [], [joined(directory.path, os.fsencode(name)) for name in answer["names"]]

    def xattrs(self, entry: PastFile) -> dict[bytes, bytes]:
        """The file's extended attributes.

        Those of symlinks and special files are not read: they are only security labels, which a copy should
        not inherit.
        """
        is_plain = S_ISREG(entry.info.st_mode) or S_ISDIR(entry.info.st_mode)
        if entry.xattrs is None and is_plain and (fd := self.open_live(entry)) is not None:
            try:
                with suppress(OSError):
                    found = read_xattrs(fd)
                    entry.xattrs = found if self.is_unchanged(entry, fd) else None
            finally:
                os.close(fd)
        if entry.xattrs is None and is_plain:
            entry.xattrs = next((again.xattrs for again in self.ask([entry.path])), {})
        return entry.xattrs or {}


def _batch(paths: Sequence[bytes]) -> Sequence[bytes]:
    sizes = accumulate(map(len, paths[:_PATHS_PER_CALL]))
    return paths[: max(1, sum(size <= _PATH_BYTES_PER_CALL for size in sizes))]


def _entry(path: bytes, answer: past_results.StateEntry) -> PastFile:
    live = answer["live"]
    entry = PastFile(path, Stat(*answer["stat"]), os.fsencode(live["path"]) if live else None)
    if live:
        entry.stamp = (live["ino"], live["ctime"])
    entry.target, entry.doubt, entry.is_lost = (
        os.fsencode(answer["target"]),
        answer["doubt"],
        answer["is_lost"],
    )
    entry.xattrs = {os.fsencode(key): base64.b64decode(value) for key, value in answer["xattrs"].items()}
    entry.changed = frozenset(map(os.fsencode, answer["changed"]))
    return entry
