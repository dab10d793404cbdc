"""Finds and reads loose and packed objects. Packs are read in small pieces, as they may be gigabytes."""

import contextlib
import hashlib
import re
import struct
import zlib
from bisect import bisect_left
from functools import cached_property

from dulwich.errors import ApplyDeltaError
from dulwich.pack import OFS_DELTA, REF_DELTA, apply_delta, unpack_object

from cowfs.git.files import ContentsUnavailable, GitFiles

COMMIT, TREE, BLOB, TAG = 1, 2, 3, 4
Object = tuple[int, bytes]
_TYPES = {b"commit": COMMIT, b"tree": TREE, b"blob": BLOB, b"tag": TAG}
_ALGORITHMS = {20: "sha1", 32: "sha256"}
_UNREADABLE = (
    ContentsUnavailable,
    ApplyDeltaError,
    AssertionError,
    LookupError,
    ValueError,
    struct.error,
    zlib.error,
)
_FAN_OUT = struct.Struct(">8s256I")
_DEEPEST_DELTA = 4095  # git's own limit
_CACHED_OBJECTS = 512
_ANNEX_KEY = re.compile(rb"(MD5|SHA(?:1|224|256|384|512))E?(?:-\w+)*--([0-9a-f]+)")
_PIECE = 1 << 20


class _Pack:
    """One pack and its index. Only version 2 of the index is read, which git has written since 2008."""

    def __init__(self, files: GitFiles, stem: bytes) -> None:
        self._files = files
        self.stem = stem
        self._cache: dict[int, Object] = {}

    def _index(self, offset: int, length: int) -> bytes:
        return self._files.read(self.stem + b".idx", offset, length) or b""

    @cached_property
    def _fan_out(self) -> tuple[int, ...]:
        signature, *counts = _FAN_OUT.unpack(self._index(0, _FAN_OUT.size))
        return (0, *counts) if signature == b"\377tOc\0\0\0\2" else (0,) * 257

    def offset_of(self, raw_id: bytes) -> int | None:
        size, count = len(raw_id), self._fan_out[256]
        low, high = self._fan_out[raw_id[0] : raw_id[0] + 2]

        def id_at(number: int) -> bytes:
            return self._index(_FAN_OUT.size + number * size, size)

        number = bisect_left(range(count), raw_id, low, high, key=id_at)
        if number == high or id_at(number) != raw_id:
            return None
        offsets = _FAN_OUT.size + count * (size + 4)
        offset = int.from_bytes(self._index(offsets + 4 * number, 4))
        is_large = offset >> 31
        return (
            int.from_bytes(self._index(offsets + 4 * count + 8 * (offset - 2**31), 8)) if is_large else offset
        )

    def object_at(self, offset: int, id_size: int, depth: int = 0) -> Object:
        if offset in self._cache:
            return self._cache[offset]
        at = offset

        def read(length: int) -> bytes:
            nonlocal at
            data = self._files.read(self.stem + b".pack", at, length) or b""
            at += len(data)
            return data

        unpacked, _ = unpack_object(
            read, hashlib.sha1 if id_size == 20 else hashlib.sha256, zlib_bufsize=4096
        )
        kind, data, base = unpacked.pack_type_num, b"".join(unpacked.decomp_chunks), unpacked.delta_base
        if kind in (OFS_DELTA, REF_DELTA):
            base_at = offset - base if isinstance(base, int) else self.offset_of(base or b"")
            if base_at is None or base_at < 0 or depth > _DEEPEST_DELTA:
                raise ValueError("a delta has no base")
            kind, source = self.object_at(base_at, id_size, depth + 1)
            data = b"".join(apply_delta(source, data))
        if len(self._cache) >= _CACHED_OBJECTS:
            self._cache.clear()
        self._cache[offset] = kind, data
        return kind, data


class Objects:
    """A repository's object database. Ids are in hexadecimal, and a damaged object counts as absent."""

    def __init__(self, files: GitFiles) -> None:
        self._files = files

    @cached_property
    def _packs(self) -> list[_Pack]:
        names = self._files.listing(b"objects/pack")
        stems = [b"objects/pack/" + name.removesuffix(b".idx") for name in names if name.endswith(b".idx")]
        return [_Pack(self._files, stem) for stem in stems if self._files.size(stem + b".pack")]

    def _packed(self, object_id: bytes) -> tuple[_Pack, int] | None:
        for pack in self._packs:
            with contextlib.suppress(*_UNREADABLE):
                if (offset := pack.offset_of(bytes.fromhex(object_id.decode()))) is not None:
                    return pack, offset
        return None

    def files_holding(self, object_id: bytes) -> list[bytes]:
        """The files that store the object: one loose file, a pack and its index, or none."""
        if self._files.size(path := _loose_path(object_id)):
            return [path]
        packed = self._packed(object_id)
        return [packed[0].stem + b".pack", packed[0].stem + b".idx"] if packed else []

    def read(self, object_id: bytes) -> Object | None:
        with contextlib.suppress(*_UNREADABLE):
            if deflated := self._files.read(_loose_path(object_id)):
                header, _, data = zlib.decompress(deflated).partition(b"\0")
                return _TYPES[header.partition(b" ")[0]], data
        with contextlib.suppress(*_UNREADABLE):
            if packed := self._packed(object_id):
                return packed[0].object_at(packed[1], len(object_id) // 2)
        return None


def _loose_path(object_id: bytes) -> bytes:
    return b"objects/%b/%b" % (object_id[:2], object_id[2:])


def is_intact(files: GitFiles, path: bytes) -> bool:
    """Whether an object file matches its hash.

    The hash is in the name of a loose object, and at the end of a pack, an index or a commit-graph.
    """
    folder, name = (b"/" + path).split(b"/")[-2:]
    with contextlib.suppress(ContentsUnavailable, zlib.error):
        if path.startswith(b"lfs/"):
            return _digest(files, path, "sha256", 0).hex().encode() == name
        if path.startswith(b"annex/"):
            key = _ANNEX_KEY.match(name)  # Contents under any other kind of key cannot be verified.
            return bool(key and _digest(files, path, key[1].decode().lower(), 0).hex().encode() == key[2])
        if len(folder) == 2 and path.startswith(b"objects/"):
            algorithm = _ALGORITHMS.get(len(folder + name) // 2, "sha1")
            return _digest(files, path, algorithm, 0, inflate=True).hex().encode() == folder + name
        size = files.size(path) or 0
        return any(
            size > length and files.read(path, size - length) == _digest(files, path, algorithm, length)
            for length, algorithm in _ALGORITHMS.items()
        )
    return False


def _digest(files: GitFiles, path: bytes, algorithm: str, trailer: int, inflate: bool = False) -> bytes:
    """Hashes the file without its last `trailer` bytes. With `inflate`, hashes the decompressed data."""
    digest, inflater = hashlib.new(algorithm, usedforsecurity=False), zlib.decompressobj()
    end = (files.size(path) or 0) - trailer
    for offset in range(0, end, _PIECE):
        piece = files.read(path, offset, min(_PIECE, end - offset)) or b""
        while inflate and piece and not inflater.eof:
            digest.update(inflater.decompress(piece, _PIECE))
            piece = inflater.unconsumed_tail
        if not inflate:
            digest.update(piece)
    digest.update(inflater.flush())
    return b"" if inflate and (not inflater.eof or inflater.unused_data) else digest.digest()
