"""The archive's format: a first line that identifies it, followed by checksummed frames.

A frame is the length of its body, that length's complement, the running BLAKE3 of all bodies so far, and a
MessagePack body. The frames are one `Head`, then `Files`, then `Entries`, then one `End`.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

import msgspec
from blake3 import blake3

from cowfs.errors import CowfsError
from cowfs.store.records import HASH_SIZE

NAME = b"cowfs archive "
_FIRST_LINE = NAME + b"1\n"
_PREFIX = struct.Struct(f">II{HASH_SIZE}s")
_ALL_BITS = 2**32 - 1
_BATCH_BYTES = 1 << 20
_LARGEST_FRAME = 256 << 20  # The record of a deleted file of 1 TiB is just under this.


class Head(msgspec.Struct, tag=1, array_like=True):
    """The first frame, which describes the exported workspace."""

    store_format: int
    workspace: bytes
    time: int
    exclude: list[str]


class ArchivedFile(msgspec.Struct, array_like=True, gc=False):
    """One name in the tree, as it was when the archive was made."""

    root: bytes  # empty for the workspace, or the name of a further root
    names: list[bytes]
    mode: int
    uid: int
    gid: int
    size: int
    mtime: int
    ctime: int
    ino: int
    node_id: int  # as `ino`, but distinct across devices
    digest: bytes  # of its contents or target


class Files(msgspec.Struct, tag=2, array_like=True):
    """A batch of the workspace's files, against which `import` checks the copy."""

    files: list[ArchivedFile]


class Entries(msgspec.Struct, tag=3, array_like=True):
    """A batch of the store's records."""

    entries: list[tuple[bytes, bytes]]  # the store's keys and values


class End(msgspec.Struct, tag=4, array_like=True):
    """The last frame. An archive without it is cut short."""


Frame = Head | Files | Entries | End
_decode = msgspec.msgpack.Decoder(Frame).decode
Item = TypeVar("Item")


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item) + 64
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Encoder:
    """Encodes the frames of one archive, in order."""

    def __init__(self) -> None:
        self._so_far = blake3()
        self.size = 0

    def encode(self, frame: Frame) -> bytes:
        body = msgspec.msgpack.encode(frame)
        if len(body) > _LARGEST_FRAME:
            message = f"a record of this history is over the {_LARGEST_FRAME >> 20} MiB that an archive takes"
            raise CowfsError(
                "too_large", message, "move the store's directory instead, and mount with --adopt"
            )
        prefix = _PREFIX.pack(len(body), len(body) ^ _ALL_BITS, self._so_far.update(body).digest(HASH_SIZE))
        data = (b"" if self.size else _FIRST_LINE) + prefix + body
        self.size += len(data)
        return data


def bad_archive(cause: str) -> CowfsError:
    hint = "fetch it again, or make another with `cowfs export`"
    return CowfsError("bad_archive", f"the archive {cause}, so nothing was imported", hint)


def frames(source: IO[bytes]) -> Iterator[Frame]:
    """Yields each frame once its checksum is verified. Raises unless the input ends just after `End`."""
    first_line = source.readline(len(_FIRST_LINE) + 8)
    if first_line != _FIRST_LINE:
        if (
            first_line.startswith(NAME)
            and first_line[len(NAME) :].removesuffix(b"\n").isdigit()
            and first_line.endswith(b"\n")
        ):
            raise too_new()
        if _FIRST_LINE.startswith(first_line):
            raise bad_archive("is cut short" if first_line else "is empty")
        raise bad_archive("does not begin as one from `cowfs export` does; it may be compressed or damaged")
    so_far, offset = blake3(), len(first_line)

    def read(size: int) -> bytes:
        if len(data := source.read(size)) < size:
            raise bad_archive(f"is cut short, after {offset + len(data):,} bytes")
        return data

    while True:
        damage = bad_archive(f"is damaged after byte {offset:,}")
        size, complement, digest = _PREFIX.unpack(read(_PREFIX.size))
        offset += _PREFIX.size
        if size ^ complement != _ALL_BITS or size > _LARGEST_FRAME:
            raise damage
        body = read(size)
        offset += size
        if so_far.update(body).digest(HASH_SIZE) != digest:
            raise damage
        try:
            frame = _decode(body)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise damage from None
        if isinstance(frame, End):
            break
        yield frame
    if source.read(1):
        raise bad_archive(f"has other data after its end, at byte {offset:,}")
    yield frame


def too_new() -> CowfsError:
    return CowfsError(
        "store_version", "the archive was made by a newer cowfs", "upgrade cowfs, then import it"
    )
