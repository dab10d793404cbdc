"""Derives the store's indexes from the changes in the journal.

An operation appends only its changes to the journal, which keeps system calls fast. Each object's record, the
index of names and the links between an object's changes are computed later, many at a time: when one of them
is read, or when the journal is flushed.
"""

from collections.abc import Callable, Iterable

from cowfs.errors import CowfsError
from cowfs.store.journal import Frame, Operation, Writes
from cowfs.store.keys import change_key, id_value, loss_key, name_key, object_key
from cowfs.store.records import Change, Decoder, Loss, Object, encode

Get = Callable[[bytes], bytes | None]
DERIVED = frozenset(b"cno")  # the first bytes of the derived keys: changes, names and objects
_decode_change, _decode_object = Decoder(Change), Decoder(Object)


def derive(operations: Iterable[Operation], get: Get) -> Writes:
    """The writes that these operations imply.

    `get` reads the store as it was before them. Also fills in each change's `previous`.
    """
    writes: Writes = {}
    objects: dict[int, Object] = {}
    for operation in operations:
        for change in operation:
            if change.unlinked:
                writes[name_key(change.unlinked)] = None
        for change in operation:
            record = objects.get(change.oid)
            if record is None:
                record = objects[change.oid] = _object(change.oid, get, writes)
            if record.last < change.seq:
                change.previous, record.last = record.last, change.seq
            else:
                change.previous = _previous_as_stored(change.seq, get)
            if change.before is None:
                record.names = []
            elif record.names and (change.unlinked or change.linked):
                record.names = [at for at in record.names if at not in (change.unlinked, change.linked)]
            if change.unlinked:
                record.remember_place(change.unlinked)
            if change.linked:
                record.names.append(change.linked)
                writes[name_key(change.linked)] = id_value(change.oid)
            writes[change_key(change.seq)] = encode(change)
    for oid, record in objects.items():
        writes[object_key(oid)] = encode(record)
    return writes


def _object(oid: int, get: Get, writes: Writes) -> Object:
    key = object_key(oid)
    try:
        value = get(key)
        return _decode_object(value) if value else Object([])
    except CowfsError:
        writes[loss_key()] = encode(Loss("a file record was damaged", key, key + b"\0"))
        return Object([])


def _previous_as_stored(seq: int, get: Get) -> int:
    """The stored `previous` of a change that is already in LMDB.

    Such a change is replayed if the number of the last flushed journal file was damaged.
    """
    try:
        return _decode_change(get(change_key(seq)) or b"").previous
    except CowfsError:
        return 0


def net_writes(frames: Iterable[Frame], get: Get) -> Writes:
    """The combined effect of a sequence of journal frames."""
    writes: Writes = {}

    def get_so_far(key: bytes) -> bytes | None:
        return writes[key] if key in writes else get(key)

    for frame in frames:
        writes.update(frame if isinstance(frame, dict) else derive([frame], get_so_far))
    return writes
