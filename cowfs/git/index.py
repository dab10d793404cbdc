"""Parses git's index, to tell a refresh of cached file times from a change to what is staged.

The format is described in gitformat-index(5).
"""

import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dulwich.bitmap import EWAHBitmap

from cowfs.git import varint

Neighbours = Callable[[bytes], bytes | None]  # reads a file in the index's directory, such as a shared index
_STAT_SIZE = 40
_MODE = slice(24, 28)
_EXTENDED = 0x4000
_ASSUME_VALID_AND_STAGE = 0xB000
_SUBMODULE = 0o160000


class Cached(NamedTuple):
    """A staged object's id, in hexadecimal, and the size and mtime that its file had when git last looked."""

    id: bytes
    size: int  # modulo 2**32
    mtime: int  # in nanoseconds


@dataclass(slots=True)
class _Staged:
    path: bytes
    mode: int
    id: bytes
    flags: tuple[int, int]
    stat: bytes = field(compare=False)


class _Index(NamedTuple):
    entries: list[_Staged]
    extensions: dict[bytes, bytes]
    id_size: int

    @property
    def meaning(self) -> object:
        # A capital letter marks an optional extension, which is only a cache.
        return self.entries, {name: data for name, data in self.extensions.items() if not name[:1].isupper()}


def same_entries(a: bytes, b: bytes, neighbours: Neighbours = lambda name: None) -> bool:
    """Whether both stage the same paths, modes, ids and flags. False if either cannot be parsed."""
    one = _read(a, neighbours)
    other = one and _read(b, neighbours)
    return one is not None and other is not None and one.meaning == other.meaning


def staged_paths(data: bytes, neighbours: Neighbours) -> list[bytes]:
    index = _read(data, neighbours)
    return [entry.path for entry in index.entries] if index else []


def cached_entries(data: bytes, neighbours: Neighbours) -> tuple[dict[bytes, Cached], str]:
    """The entries by path, and the name of the repository's hash function."""
    index, found = _read(data, neighbours), {}
    for entry in index.entries if index else ():
        seconds, nanoseconds, size = struct.unpack(">8xII20xI", entry.stat)
        found[entry.path] = Cached(entry.id.hex().encode(), size, seconds * 10**9 + nanoseconds)
    return found, "sha256" if index and index.id_size == 32 else "sha1"


def objects_named(data: bytes, neighbours: Neighbours) -> set[bytes]:
    """The ids, in hexadecimal, that `git fsck` expects to find for this index."""
    index = _read(data, neighbours)
    if index is None:
        return set()
    ids = [entry.id for entry in index.entries if entry.mode != _SUBMODULE]
    try:
        ids += _cached_trees(index.extensions.get(b"TREE", b""), index.id_size)
        ids += _resolved(index.extensions.get(b"REUC", b""), index.id_size)
    except ValueError:
        pass  # Git too ignores such an extension when it is malformed.
    return {each.hex().encode() for each in ids}


def staged_tree(data: bytes) -> bytes | None:
    """The id of the tree that a commit would get, if the index caches it. Staging clears that cache."""
    index = _read(data, lambda name: None)
    cached = index.extensions.get(b"TREE", b"-") if index else b"-"
    is_valid = index and cached.startswith(b"\0") and not cached.startswith(b"\0-")
    return cached.partition(b"\n")[2][: index.id_size].hex().encode() if index and is_valid else None


def _read(data: bytes, neighbours: Neighbours) -> _Index | None:
    # The file does not name its hash function. With index.skipHash the checksum is zeros.
    for algorithm, size in (("sha1", 20), ("sha256", 32)):
        body, checksum = data[:-size], data[-size:]
        if checksum in (bytes(size), hashlib.new(algorithm, body, usedforsecurity=False).digest()):
            try:
                return _joined(_parse(body, size), neighbours)
            except (ValueError, IndexError, struct.error):
                continue
    return None


def _joined(index: _Index, neighbours: Neighbours) -> _Index:
    """Merges a split index with its shared index.

    A refresh moves entries between the two files, so only the merged result can be compared.
    """
    link, size = index.extensions.get(b"link"), index.id_size
    data = link and neighbours(b"sharedindex." + link[:size].hex().encode())
    if not link or not data:
        return index
    shared = _parse(data[:-size], size).entries
    second = size + 12 + 8 * int.from_bytes(link[size + 4 : size + 8])
    deleted, replaced = (EWAHBitmap(part, len(shared)).bits for part in (link[size:second], link[second:]))
    for position, entry in zip(sorted(replaced), index.entries, strict=False):
        shared[position] = replace(entry, path=shared[position].path)
    entries = [entry for position, entry in enumerate(shared) if position not in deleted]
    del index.extensions[b"link"]
    entries += index.entries[len(replaced) :]
    return index._replace(entries=sorted(entries, key=lambda entry: (entry.path, entry.flags[0] & 0x3000)))


def _parse(body: bytes, id_size: int) -> _Index:
    signature, version, count = struct.unpack_from(">4sII", body)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    index = _Index([], {}, id_size)
    at, path = 12, b""
    for _ in range(count):
        start, at = at, at + _STAT_SIZE + id_size
        mode, object_id = int.from_bytes(body[start:at][_MODE]), body[at - id_size : at]
        (flags,) = struct.unpack_from(">H", body, at)
        (extended,) = struct.unpack_from(">H", body, at + 2) if flags & _EXTENDED else (0,)
        at += 4 if flags & _EXTENDED else 2
        shared = b""
        if version == 4:
            dropped, at = varint.decode(body, at)
            if dropped > len(path):
                raise ValueError("a path drops more than the one before it has")
            shared = path[: len(path) - dropped]
        end = body.index(b"\0", at)
        path = shared + body[at:end]
        if min(len(path), 0xFFF) != flags & 0xFFF:
            raise ValueError("a path has the wrong length")
        at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        kept_flags = flags & _ASSUME_VALID_AND_STAGE, extended
        index.entries.append(_Staged(path, mode, object_id, kept_flags, body[start : start + _STAT_SIZE]))
    while at < len(body):
        name, size = struct.unpack_from(">4sI", body, at)
        index.extensions[name] = body[at + 8 : at + 8 + size]
        at += 8 + size
    if at != len(body):
        raise ValueError("cut short")
    return index


def _cached_trees(data: bytes, id_size: int) -> Iterator[bytes]:
    """The ids of the valid trees in the cache-tree extension."""
    at = 0
    while at < len(data):
        counts = data.index(b"\0", at) + 1
        at = data.index(b"\n", counts) + 1
        if not data.startswith(b"-", counts):
            yield data[at : at + id_size]
            at += id_size


def _resolved(data: bytes, id_size: int) -> Iterator[bytes]:
    """The ids in the resolve-undo extension: the sides of conflicts that have been resolved."""
    at = 0
    while at < len(data):
        at = data.index(b"\0", at) + 1
        modes = []
        for _ in range(3):
            end = data.index(b"\0", at)
            modes.append(int(data[at:end], 8))
            at = end + 1
        for mode in filter(None, modes):
            if mode != _SUBMODULE:
                yield data[at : at + id_size]
            at += id_size
