"""Reads a fork's tree from its overlayfs layers and its base, without mounting it.

The rules are those of the kernel's Documentation/filesystems/overlayfs.rst. A name is looked up from the
newest layer down. A whiteout or a file ends the search. Directories are merged, until one is opaque. A
renamed directory has a redirect, which says where the layers below it have its contents.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_ISCHR, S_ISDIR, S_ISLNK, S_ISREG
from typing import NamedTuple

from msgspec.structs import replace

from cowfs.history.snapshot import FoundVersion
from cowfs.history.states import PastState
from cowfs.history.versions import Version
from cowfs.store.chunks import Unavailable, data_blocks
from cowfs.store.records import BLOCK, Xattrs, meta_of

_DIRECTORY_MOVED = "a directory above it may have been moved later with no record (unmounted or underneath)"


class LayerFile:
    """The contents of a regular file in a layer. Reading fails if it has changed since it was looked up."""

    def __init__(self, path: bytes, info: os.stat_result, was_copied_up: bool) -> None:
        self._path = path
        self._stamp = info.st_ino, info.st_size, info.st_mtime_ns
        self.was_copied_up = was_copied_up  # from a lower layer, perhaps under another name
        self.find_out_if_secret: Callable[[], bool] = lambda: False

    @property
    def is_secret(self) -> bool:
        return self.find_out_if_secret()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            # A command in the fork may have put a symlink or a FIFO in the file's place.
            fd = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                yield fd
                info = os.fstat(fd)
            finally:
                os.close(fd)
        except OSError as error:
            raise Unavailable(f"it cannot be read in the fork: {error.strerror}") from None
        if (info.st_ino, info.st_size, info.st_mtime_ns) != self._stamp:
            raise Unavailable("it is being written in the fork right now")

    def block(self, number: int) -> bytes:
        with self._opened() as fd:
            return os.pread(fd, BLOCK, number * BLOCK)

    def data_blocks(self, first: int, end: int) -> list[int]:
        with self._opened() as fd:
            return list(data_blocks(fd, first, end))


class LostFile:
    """Stands for a file of the base that was changed with no record, so that its contents are not known."""

    is_secret = False

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def block(self, number: int) -> bytes:
        raise Unavailable(self.reason)

    def data_blocks(self, first: int, end: int) -> list[int]:
        raise Unavailable(self.reason)


def unknown_like(found: FoundVersion, reason: str) -> FoundVersion:
    """Returns a stand-in that no ctime, link target or empty contents can make equal to a present file."""
    meta = found.version.meta
    meta = replace(meta, mode=S_IFREG | meta.mode & 0o7777, size=meta.size or 1, ctime=0)
    return FoundVersion(found.oid, Version(meta, file=LostFile(reason)))


class Entry(NamedTuple):
    """A file or directory as a command in the fork sees it."""

    version: Version
    layers: Sequence[tuple[int, bytes]] = ()  # of a directory: each layer that it merges, and its path there
    base: FoundVersion | None = None  # the base's file that this is, or the base's directory that it merges


class LayeredTree:
    """One root of a fork. `layers` are newest first, and overlayfs keeps its marks in `namespace`."""

    def __init__(self, state: PastState, top: FoundVersion, layers: Sequence[str], namespace: str) -> None:
        self._state = state
        self._top = top
        self._layers = list(enumerate(map(os.fsencode, layers)))
        self._prefix = f"{namespace}.overlay.".encode()
        self._is_unprivileged = namespace == "user"
        # In a deep fork, listing each layer once costs far less than looking each name up in all of them.
        self._names_in = cache(_names_in)
        self._moved_unrecorded: set[Version] = set()  # directories of the base that may be other ones
        self._in_base: dict[tuple[Version, bytes], FoundVersion | None] = {}

    def root(self) -> Entry:
        if not self._layers:
            return Entry(self._top.version, (), self._top)
        path = self._layers[0][1]
        return Entry(self._version(path, os.lstat(path), _xattrs(path)), self._layers, self._top)

    def in_base(self, directory: FoundVersion | None, name: bytes) -> FoundVersion | None:
        """Looks a name up in the base. Asking again gives the same object, so `is` compares two results."""
        if directory is None or directory.version.kind != S_IFDIR:
            return None
        key = directory.version, name
        if key not in self._in_base:
            found = self._state.child(directory, name)
            inherited = _DIRECTORY_MOVED if directory.version in self._moved_unrecorded else ""
            if found and found.version.kind == S_IFDIR:
                if inherited or self._may_have_moved(found, directory):
                    self._moved_unrecorded.add(found.version)
            elif found and (doubt := self._state.doubt(found) or inherited):
                found = unknown_like(found, doubt)
            self._in_base[key] = found
        return self._in_base[key]

    def _may_have_moved(self, directory: FoundVersion, parent: FoundVersion) -> bool:
        """A rename changes a directory's ctime and its parent's names, but no time of a file inside it.

        Adding or removing a name in the directory would have set its mtime to its ctime.
        """
        meta = directory.version.meta
        return meta.ctime != meta.mtime and bool(self._state.doubt(directory) and self._state.doubt(parent))

    def doubt_about_names(self, directory: FoundVersion) -> str:
        """Returns why the base's directory may have had a name that it now seems to lack, if it may."""
        return (
            _DIRECTORY_MOVED if directory.version in self._moved_unrecorded else self._state.doubt(directory)
        )

    def came_from_the_base(self, names: Sequence[bytes]) -> bool:
        """Whether the oldest layer with a regular file at that path has a copy, and not a new file."""
        entries = (self.find(names, layer) for layer, _ in reversed(self._layers))
        oldest = next(filter(None, entries), None)
        return bool(oldest and isinstance(file := oldest.version.file, LayerFile) and file.was_copied_up)

    def names_in_base(self, directory: FoundVersion | None) -> list[bytes]:
        return self._state.names_in(directory) if directory and directory.version.kind == S_IFDIR else []

    def names_in_layers(self, directory: Entry) -> set[bytes]:
        """The names that the fork has written or removed in the directory."""
        return {name for _, path in directory.layers for name in self._names_in(path)}

    def find(self, names: Sequence[bytes], first_layer: int = 0) -> Entry | None:
        """Looks a path up, leaving out the layers that are newer than `first_layer`."""
        entry: Entry | None = Entry(self._top.version, self._layers[first_layer:], self._top)
        for name in names:
            entry = entry and self.child(entry, name)
        return entry

    def child(self, directory: Entry, name: bytes) -> Entry | None:
        version: Version | None = None
        merged: list[tuple[int, bytes]] = []
        for layer, above in directory.layers:
            if name not in self._names_in(above):
                continue
            path = above + b"/" + name
            try:
                info = os.lstat(path)
            except FileNotFoundError:
                continue
            xattrs = _xattrs(path, is_needed=S_ISDIR(info.st_mode))
            if self._is_whiteout(info, xattrs) or (version and not S_ISDIR(info.st_mode)):
                return Entry(version, merged) if version else None
            version = version or self._version(path, info, xattrs)
            if version.kind != S_IFDIR:
                return Entry(version)
            merged.append((layer, path))
            if xattrs.get(self._prefix + b"opaque") == b"y":
                return Entry(version, merged)
            # The kernel does not follow redirects with `userxattr`, since any user could have set them.
            redirect = b"" if self._is_unprivileged else xattrs.get(self._prefix + b"redirect", b"")
            if redirect.startswith(b"/"):
                below = self.find(redirect[1:].split(b"/"), layer + 1)
                if below is None or below.version.kind != S_IFDIR:
                    return Entry(version, merged)
                return Entry(version, [*merged, *below.layers], below.base)
            name = redirect or name
        found = self.in_base(directory.base, name)
        if version is None:
            return found and Entry(found.version, (), found)
        return Entry(version, merged, found if found and found.version.kind == S_IFDIR else None)

    def _is_whiteout(self, info: os.stat_result, xattrs: Xattrs) -> bool:
        if S_ISCHR(info.st_mode):
            return info.st_rdev == 0
        return S_ISREG(info.st_mode) and not info.st_size and self._prefix + b"whiteout" in xattrs

    def _version(self, path: bytes, info: os.stat_result, xattrs: Xattrs) -> Version:
        # A command's own attribute with overlayfs's prefix is stored with "overlay." twice.
        escaped = self._prefix + b"overlay."
        own = {key: value for key, value in xattrs.items() if not key.startswith(self._prefix)}
        own |= {self._prefix + key[len(escaped) :]: xattrs[key] for key in xattrs if key.startswith(escaped)}
        meta = meta_of(info, own, os.readlink(path) if S_ISLNK(info.st_mode) else b"")
        was_copied_up = self._prefix + b"origin" in xattrs
        return Version(meta, file=LayerFile(path, info, was_copied_up) if S_ISREG(info.st_mode) else None)

    def keep_what_a_user_cannot_copy(self, own: Version, base: Version) -> None:
        """Without root, a copy in a layer loses its owner and privileged xattrs, which is no change."""
        if self._is_unprivileged and own is not base and own.kind == base.kind:
            kept = {key: value for key, value in (base.meta.xattrs or {}).items() if _is_privileged(key)}
            xattrs = {**kept, **(own.meta.xattrs or {})} if own.kind != S_IFLNK else base.meta.xattrs
            own.meta = replace(own.meta, uid=base.meta.uid, gid=base.meta.gid, xattrs=xattrs)


def _names_in(directory: bytes) -> frozenset[bytes]:
    return frozenset(os.listdir(directory))


def _is_privileged(xattr: bytes) -> bool:
    return xattr.startswith((b"security.", b"trusted."))


def _xattrs(path: bytes, is_needed: bool = True) -> Xattrs:
    """Unless they are needed, the attributes of a file whose mode forbids reading them count as none."""
    try:
        keys = os.listxattr(path, follow_symlinks=False)
        return {os.fsencode(key): os.getxattr(path, key, follow_symlinks=False) for key in keys}
    except OSError as error:
        if is_needed and error.errno != errno.EOPNOTSUPP:
            raise
        return {}
