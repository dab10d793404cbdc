"""Reads what Mercurial's dirstate says is tracked, without the sizes and times that it caches.

`hg status` rewrites the file only to refresh those. `hg help internals.dirstate-v2` describes version 2.
"""

import struct
from collections.abc import Callable, Iterator

_V1_PARENTS = 40
_V1_ENTRY = struct.Struct(">c4xi4xI")  # state, size, length of the name
_V1_FROM_SECOND_PARENT = -2  # in place of a size
_V2_MARKER = b"dirstate-v2\n"
_V2_DOCKET = struct.Struct(">12x64sII40xB")  # parents, where the root's children are, length of the data's id
_V2_NODE = struct.Struct(">IH2xIHII8xH12x")  # where its path, its copy source and its children are; flags
_V2_TRACKING_FLAGS = 0b111  # in the working copy, in the first parent, in the second

Tracked = frozenset[tuple[object, ...]]


def tracked(read: Callable[[bytes], bytes | None]) -> Tracked | None:
    """The parents and the tracked files, or None if the dirstate is missing or damaged.

    `read` returns the contents of a file in `.hg`.
    """
    head = read(b"dirstate") or b""
    try:
        if not head.startswith(_V2_MARKER):
            return frozenset(_version_1(head)) if len(head) >= _V1_PARENTS else None
        parents, start, count, id_length = _V2_DOCKET.unpack_from(head)
        data = read(b"dirstate." + head[_V2_DOCKET.size :][:id_length]) or b""
        return frozenset([(parents,), *_version_2(data, start, count)])
    except struct.error:
        return None


def _version_1(data: bytes) -> Iterator[tuple[object, ...]]:
    yield (data[:_V1_PARENTS],)
    offset = _V1_PARENTS
    while offset < len(data):
        state, size, length = _V1_ENTRY.unpack_from(data, offset)
        offset += _V1_ENTRY.size + length
        # The size field records merge state: always for a removed file, and as -2 for any other. The name
        # includes the copy source, if there is one.
        yield data[offset - length : offset], state, size if state == b"r" else size == _V1_FROM_SECOND_PARENT


def _version_2(data: bytes, start: int, count: int) -> Iterator[tuple[object, ...]]:
    waiting, allowance = [(start, count)], len(data) // _V2_NODE.size
    while waiting:
        start, count = waiting.pop()
        if (allowance := allowance - count) < 0:
            raise struct.error("more nodes than the file can hold")
        for offset in range(start, start + count * _V2_NODE.size, _V2_NODE.size):
            path, length, source, source_length, first, children, flags = _V2_NODE.unpack_from(data, offset)
            waiting.append((first, children))
            if tracking := flags & _V2_TRACKING_FLAGS:
                yield data[path : path + length], source and data[source : source + source_length], tracking
