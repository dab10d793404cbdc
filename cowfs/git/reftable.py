"""Reads and writes one table in git's reftable format.

dulwich does not read reflogs from reftables, and the stash is a reflog.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from cowfs.git import varint

SYMBOLIC = b"ref: "
MALFORMED = (ValueError, IndexError, struct.error, zlib.error)
_LAST_UPDATE = 2**64 - 1
_POSITIONS = struct.Struct(">5Q")
_USUAL_BLOCK = 4096


class ReflogEntry(NamedTuple):
    """One line of a reflog. Ids are in hexadecimal."""

    old: bytes
    new: bytes
    details: bytes  # who, when and why, as the file had it


class RefRecord(NamedTuple):
    """A ref's value in one table, with the update index at which it was set."""

    update: int
    value: bytes | None  # None hides the ref in the tables before this one


Logs = dict[bytes, dict[int, ReflogEntry | None]]  # by ref and update index; None hides an entry


class Table:
    """A parsed reftable. Parsing a damaged one raises one of the exceptions in `MALFORMED`."""

    def __init__(self, data: bytes) -> None:
        if data[:5] not in (b"REFT\1", b"REFT\2"):
            raise ValueError("not a reftable")
        self._data = data
        self._header_size = 24 if data[4] == 1 else 28
        self.id_size = 32 if data[4] == 2 and data[24:28] == b"s256" else 20
        self._end = len(data) - self._header_size - _POSITIONS.size - 4
        footer = data[self._end :]
        if self._end < self._header_size or zlib.crc32(footer[:-4]).to_bytes(4) != footer[-4:]:
            raise ValueError("the footer fails its checksum")
        self._first_update, self.last_update = struct.unpack_from(">QQ", data, 8)
        self._logs_at = _POSITIONS.unpack_from(footer, self._header_size)[3]
        self.refs = dict(self._read_refs())

    def _block_at(self, start: int, kind: bytes) -> tuple[int, int] | None:
        """The offset of the block's records and the block's length, or None if it is not of this kind.

        The first block includes the file's header.
        """
        head = start or self._header_size
        if head >= self._end or self._data[head : head + 1] != kind:
            return None
        return head + 4, int.from_bytes(self._data[head + 1 : head + 4])

    def _read_refs(self) -> Iterator[tuple[bytes, RefRecord]]:
        data, start = self._data, 0
        while block := self._block_at(start, b"r"):
            at, end = block[0], start + block[1]
            if end <= at:
                raise ValueError("a block is too short")
            name, last = b"", _end_of_records(data, end)
            while at < last:
                name, kind, at = _key(data, at, name)
                update, at = varint.decode(data, at)
                value = None
                if kind == 3:
                    length, at = varint.decode(data, at)
                    value, at = SYMBOLIC + data[at : at + length], at + length
                elif kind:
                    value, at = data[at : at + self.id_size].hex().encode(), at + kind * self.id_size
                yield name, RefRecord(self._first_update + update, value)
            start = end
            while start < self._end and not data[start]:
                start += 1

    @cached_property
    def logs(self) -> Logs:
        found: Logs = {}
        start, size = self._logs_at, self.id_size
        while block := self._block_at(start, b"g"):
            inflater = zlib.decompressobj()
            # Deflating adds at most a few bytes in a thousand.
            deflated = self._data[block[0] : block[0] + 2 * block[1] + 64]
            body = inflater.decompress(deflated, block[1])
            start = block[0] + len(deflated) - len(inflater.unused_data)
            key, at, last = b"", 0, _end_of_records(body, len(body))
            while at < last:
                key, kind, at = _key(body, at, key)
                entry = None
                if kind:
                    ids, details = body[at : at + 2 * size].hex().encode(), at + 2 * size
                    at = _after_string(body, _after_string(body, details))
                    at = _after_string(body, varint.decode(body, at)[1] + 2)
                    entry = ReflogEntry(ids[: 2 * size], ids[2 * size :], body[details:at])
                found.setdefault(key[:-9], {})[_LAST_UPDATE - int.from_bytes(key[-8:])] = entry
        return found


def _end_of_records(data: bytes, end: int) -> int:
    return end - 2 - 3 * int.from_bytes(data[end - 2 : end])


def _key(data: bytes, at: int, previous: bytes) -> tuple[bytes, int, int]:
    shared, at = varint.decode(data, at)
    length_and_kind, at = varint.decode(data, at)
    end = at + (length_and_kind >> 3)
    return previous[:shared] + data[at:end], length_and_kind & 7, end


def _after_string(data: bytes, at: int) -> int:
    length, at = varint.decode(data, at)
    return at + length


def write(
    refs: Mapping[bytes, bytes | None],
    peeled: Mapping[bytes, bytes],
    logs: Logs,
    updates: tuple[int, int],
    id_size: int,
) -> bytes:
    """Serialises a table. Each section is written as a single block, so the table needs no index."""
    ref_records = b"".join(
        _ref_record(name, refs[name], peeled.get(name), updates[1] - updates[0]) for name in sorted(refs)
    )
    keyed = {
        name + b"\0" + (_LAST_UPDATE - update).to_bytes(8): entry
        for name, entries in logs.items()
        for update, entry in entries.items()
    }
    log_records = b"".join(_log_record(key, keyed[key]) for key in sorted(keyed))
    version, hash_id = (1, b"") if id_size == 20 else (2, b"s256")
    block_size = max(_USUAL_BLOCK, len(ref_records) + 64)
    header = b"REFT" + bytes([version]) + block_size.to_bytes(3) + struct.pack(">QQ", *updates) + hash_id
    table, logs_at = header, 0
    if ref_records:
        table += b"".join(_block(b"r", ref_records, len(header)))
    if log_records:
        logs_at = len(table) if ref_records else 0
        head, body = _block(b"g", log_records, 0 if ref_records else len(header))
        table += head + zlib.compress(body)
    footer = header + _POSITIONS.pack(0, 0, 0, logs_at, 0)
    return table + footer + zlib.crc32(footer).to_bytes(4)


def _block(kind: bytes, records: bytes, lead: int) -> tuple[bytes, bytes]:
    body = records + (lead + 4).to_bytes(3) + (1).to_bytes(2)
    return kind + (lead + 4 + len(body)).to_bytes(3), body


def _record(key: bytes, kind: int, rest: bytes) -> bytes:
    return b"\0" + varint.encode(len(key) << 3 | kind) + key + rest


def _ref_record(name: bytes, value: bytes | None, peeled: bytes | None, update: int) -> bytes:
    if value is None:
        kind, rest = 0, b""
    elif value.startswith(SYMBOLIC):
        target = value.removeprefix(SYMBOLIC)
        kind, rest = 3, varint.encode(len(target)) + target
    else:
        kind, rest = 2 if peeled else 1, bytes.fromhex((value + (peeled or b"")).decode())
    return _record(name, kind, varint.encode(update) + rest)


def _log_record(key: bytes, entry: ReflogEntry | None) -> bytes:
    if entry is None:
        return _record(key, 0, b"")
    return _record(key, 1, bytes.fromhex((entry.old + entry.new).decode()) + entry.details)
