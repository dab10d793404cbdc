"""Tells a refresh of git's index from a change to what is staged. The format is gitformat-index(5)."""

import hashlib
import struct

_STAT_SIZE = 40
_MODE = slice(24, 28)
_EXTENDED = 0x4000
_ASSUME_VALID_AND_STAGE = 0xB000


def same_entries(a: bytes, b: bytes) -> bool:
    """Whether both stage the same paths, modes, ids and flags. False if either cannot be parsed."""
    staged = _staged(a)
    return staged is not None and staged == _staged(b)


def _staged(index: bytes) -> list[object] | None:
    # The file does not name its hash function. With index.skipHash the checksum is zeros.
    for algorithm, size in (("sha1", 20), ("sha256", 32)):
        body, checksum = index[:-size], index[-size:]
        if checksum in (bytes(size), hashlib.new(algorithm, body, usedforsecurity=False).digest()):
            try:
                return _parse(body, size)
            except (ValueError, IndexError, struct.error):
                continue
    return None


def _parse(body: bytes, id_size: int) -> list[object]:
    signature, version, count = struct.unpack_from(">4sII", body)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    found: list[object] = []
    at, path = 12, b""
    for _ in range(count):
        start, at = at, at + _STAT_SIZE + id_size
        mode, object_id = body[start:at][_MODE], body[at - id_size : at]
        (flags,) = struct.unpack_from(">H", body, at)
        (extended,) = struct.unpack_from(">H", body, at + 2) if flags & _EXTENDED else (0,)
        at += 4 if flags & _EXTENDED else 2
        shared = b""
        if version == 4:
            dropped, at = _varint(body, at)
            if dropped > len(path):
                raise ValueError("a path drops more than the one before it has")
            shared = path[: len(path) - dropped]
        end = body.index(b"\0", at)
        path = shared + body[at:end]
        if min(len(path), 0xFFF) != flags & 0xFFF:
            raise ValueError("a path has the wrong length")
        at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        found.append((path, mode, object_id, flags & _ASSUME_VALID_AND_STAGE, extended))
    while at < len(body):
        name, size = struct.unpack_from(">4sI", body, at)
        # A capital letter marks an optional extension. Others, like a split index's link, add entries.
        if not name[:1].isupper():
            found.append(body[at : at + 8 + size])
        at += 8 + size
    if at != len(body):
        raise ValueError("cut short")
    return found


def _varint(body: bytes, at: int) -> tuple[int, int]:
    value = -1
    for end in range(at, at + 10):
        value = (value + 1) << 7 | body[end] & 0x7F
        if body[end] < 0x80:
            return value, end + 1
    raise ValueError("an endless number")
