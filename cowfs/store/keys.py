"""The LMDB key of each kind of record. Numbers are big-endian, so that keys sort in numeric order."""

import struct
import time

from blake3 import blake3

from cowfs.store.records import HASH_SIZE, Place

LOSSES = b"!loss"
RETURNED = b"h"
EXPIRED_PATHS = b"e"

_numbered = struct.Struct(">cQ").pack


def change_key(seq: int) -> bytes:
    return _numbered(b"c", seq)


def object_key(oid: int) -> bytes:
    return _numbered(b"o", oid)


def name_key(place: Place) -> bytes:
    return _numbered(b"n", place[0]) + place[1]


def inode_key(node_id: int) -> bytes:
    return _numbered(b"i", node_id)


def returned_key(seq: int) -> bytes:
    return _numbered(RETURNED, seq)


def loss_key() -> bytes:
    return LOSSES + time.time_ns().to_bytes(8)


def id_value(oid: int) -> bytes:
    return oid.to_bytes(8)


def turn_key(turn: int) -> bytes:
    return _numbered(b"t" if turn >= 0 else b"r", abs(turn))


def step_key(turn: int, number: int) -> bytes:
    return b"s" + turn_key(turn) + number.to_bytes(8)


def named_key(table: bytes, name: str) -> bytes:
    return table + blake3(name.encode(errors="surrogatepass")).digest(HASH_SIZE)
