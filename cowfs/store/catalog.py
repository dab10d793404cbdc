"""Typed access to a store's records. Every `put` and `delete` is staged until the next commit."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice

from cowfs.errors import CowfsError
from cowfs.store import cancellation
from cowfs.store.keys import LOSSES, change_key, id_value, loss_key, named_key, object_key, step_key, turn_key
from cowfs.store.records import (
    Change,
    Checkpoint,
    Decoder,
    Loss,
    Object,
    Place,
    Record,
    Step,
    StepId,
    StoreState,
    Turn,
    damaged,
    encode,
)
from cowfs.store.tables import Tables

_SETTINGS = b"!settings"
_STATE = b"!state"
_END = 2**63 - 1
_MOST_TICKS = 2**48  # A key with a larger number is damaged, and must not advance the clock.

_decode_change, _decode_object = Decoder(Change), Decoder(Object)
_decode_turn, _decode_step = Decoder(Turn), Decoder(Step)
_decode_checkpoint, _decode_state = Decoder(Checkpoint), Decoder(StoreState)
_decode_loss, _decode_text = Decoder(Loss), Decoder(bytes)


class Catalog:
    """Reads and writes changes, objects, turns, steps and checkpoints as typed records."""

    def __init__(self, tables: Tables, fresh: StoreState, was_used: bool) -> None:
        """`fresh` is the state of a new store. It is also used if the stored state is damaged."""
        self.tables = tables
        saved = self.tables.get(_STATE)
        self.state = fresh
        with contextlib.suppress(CowfsError):
            self.state = _decode_state(saved or b"")
        if self.state is fresh:
            if saved or was_used or next(self.turns(), None):
                self.note_loss(Loss("the store's own state was damaged or missing, and has been rebuilt"))
            self.put_state()
        for table, end in ((b"c", change_key(_END)), (b"o", object_key(_END))):
            for key, _ in islice(self.tables.scan(table, end, reverse=True), 1):
                if len(key) == len(change_key(0)) and int.from_bytes(key[1:]) < _MOST_TICKS:
                    self.state.clock = max(self.state.clock, int.from_bytes(key[1:]) + 1)

    def tick(self) -> int:
        """Returns a new number from the store's clock, for an object id, a seq or a point."""
        self.state.clock += 1
        return self.state.clock - 1

    def put_state(self) -> None:
        self.tables.stage(_STATE, encode(self.state))

    def change(self, seq: int) -> Change | None:
        value = self.tables.get(change_key(seq))
        return None if value is None else self.decode_change(seq, value)

    def encoded_changes(self, first: int = 0, end: int = _END) -> Iterator[tuple[int, bytes]]:
        """Yields each change's seq and stored bytes.

        The pages are verified first. LMDB may skip a damaged page silently, and a restore would take a
        skipped change to mean that the file did not exist.
        """
        self.tables.verify_range(change_key(first), change_key(end))
        for key, value in self.tables.scan(change_key(first), change_key(end)):
            cancellation.check()
            yield int.from_bytes(key[1:]), value

    @staticmethod
    def decode_change(seq: int, value: bytes) -> Change:
        change = _decode_change(value)
        if change.seq != seq:
            raise damaged(f"change {change.seq} is filed under another number")
        return change

    def changes(self, first: int = 0, end: int = _END) -> Iterator[Change]:
        return (self.decode_change(seq, value) for seq, value in self.encoded_changes(first, end))

    def readable_changes(self, first: int = 0, end: int = _END) -> Iterator[Change]:
        """As `changes`, but skips damaged records, which `check` reports."""
        for seq, value in self.encoded_changes(first, end):
            try:
                change = self.decode_change(seq, value)
            except CowfsError:
                continue
            yield change

    def put_change(self, change: Change) -> None:
        self.tables.stage(change_key(change.seq), encode(change))

    def put_sealed(self, changes: list[Change]) -> None:
        """Stores changes that the gate kept in memory until their edit run was sealed.

        Their pre-images may have been chunked or purged meanwhile, so those fields are taken from the stored
        record.
        """
        self.tables.derive()
        for change in changes:
            if change.before_blocks and (stored := self.change(change.seq)):
                change.before_blocks, change.why_unsaved = stored.before_blocks, stored.why_unsaved
        self.tables.stage_unrelated({change_key(change.seq): encode(change) for change in changes})

    def object(self, oid: int) -> Object | None:
        value = self.tables.get(object_key(oid))
        return None if value is None else _decode_object(value)

    def put_object(self, oid: int, record: Object) -> None:
        self.tables.stage(object_key(oid), encode(record))

    def id_at(self, key: bytes) -> int:
        """The object id under a `name_key` or an `inode_key`, or 0."""
        return int.from_bytes(self.tables.get(key) or b"")

    def turn(self, turn: int) -> Turn | None:
        value = self.tables.get(turn_key(turn)) if abs(turn) < _END else None
        return None if value is None else _decode_turn(value)

    def turns(self, before: int = _END, reverse: bool = True) -> Iterator[Turn]:
        return self._readable(_decode_turn, b"t", turn_key(min(before, _END)), reverse)

    def restores(self, reverse: bool = True) -> Iterator[Turn]:
        return self._readable(_decode_turn, b"r", b"s", reverse)

    def _readable(
        self, decode: Decoder[Record], start: bytes, stop: bytes, reverse: bool
    ) -> Iterator[Record]:
        """Skips damaged records, so that one does not hide the others. `check` reports them."""
        for _, value in self.tables.scan(start, stop, reverse):
            cancellation.check()
            try:
                record = decode(value)
            except CowfsError:
                continue
            yield record

    def damaged_records(self) -> Iterator[tuple[bytes, str]]:
        """The key and kind of each record that cannot be read, or is not under its own key."""
        kinds: dict[bytes, tuple[str, Callable[[bytes, bytes], bytes]]] = {
            b"c": ("change", lambda _, value: change_key(_decode_change(value).seq)),
            b"i": ("hard link", _own_key_of_id),
            b"n": ("name", _own_key_of_id),
            b"o": ("file", _own_key_of_object),
            b"p": ("checkpoint", lambda _, value: named_key(b"p", _decode_checkpoint(value).name)),
            b"r": ("restore", lambda _, value: turn_key(_decode_turn(value).id)),
            b"s": ("step", lambda _, value: step_key(*_decode_step(value).id)),
            b"t": ("turn", lambda _, value: turn_key(_decode_turn(value).id)),
        }
        for table, (kind, own_key) in kinds.items():
            for key, value in self.tables.scan(table, bytes([table[0] + 1])):
                cancellation.check()
                with contextlib.suppress(CowfsError):
                    if own_key(key, value) == key:
                        continue
                yield key, kind

    def drop_damaged_records(self) -> None:
        for key, kind in list(self.damaged_records()):
            self.tables.stage(key, None)
            self.note_loss(Loss(f"a {kind} record was damaged", key, key + b"\0"))

    def objects(self) -> Iterator[tuple[int, Object]]:
        for key, value in self.tables.scan(b"o", b"p"):
            yield int.from_bytes(key[1:]), _decode_object(value)

    def names(self) -> Iterator[tuple[Place, int]]:
        for key, value in self.tables.scan(b"n", b"o"):
            yield (int.from_bytes(key[1:9]), key[9:]), int.from_bytes(value)

    def all_steps(self) -> Iterator[Step]:
        return self._readable(_decode_step, b"s", b"t", reverse=False)

    def losses(self) -> dict[bytes, Loss]:
        found = {}
        for key, value in self.tables.scan(LOSSES, LOSSES + b"\xff"):
            try:
                found[key] = _decode_loss(value)
            except CowfsError as error:
                found[key] = Loss(error.message)
        return found

    def note_loss(self, loss: Loss | None, key: bytes = b"") -> None:
        self.tables.stage(key or loss_key(), encode(loss) if loss else None)

    def last_settings(self) -> bytes:
        """What `put_settings` was last given, if that can be read."""
        with contextlib.suppress(CowfsError):
            return _decode_text(self.tables.get(_SETTINGS) or b"")
        return b""

    def put_settings(self, text: bytes) -> None:
        self.tables.stage(_SETTINGS, encode(text))

    def put_turn(self, turn: Turn) -> None:
        self.tables.stage(turn_key(turn.id), encode(turn))

    def delete_turn(self, turn: int) -> None:
        for step in self.steps(turn):
            self.tables.stage(step_key(*step.id), None)
        self.tables.stage(turn_key(turn), None)

    def step(self, step: StepId) -> Step | None:
        value = self.tables.get(step_key(*step))
        return None if value is None else _decode_step(value)

    def steps(self, turn: int) -> list[Step]:
        """Steps are numbered from 1 with no gaps."""
        found: list[Step] = []
        while step := self.step((turn, len(found) + 1)):
            found.append(step)
        return found

    def put_step(self, step: Step) -> None:
        self.tables.stage(step_key(*step.id), encode(step))

    def checkpoint(self, name: str) -> Checkpoint | None:
        value = self.tables.get(named_key(b"p", name))
        return None if value is None else _decode_checkpoint(value)

    def checkpoints(self) -> list[Checkpoint]:
        """Newest first. Raises if a record is damaged, or eviction would delete history that the checkpoint
        pins.
        """
        found = [_decode_checkpoint(value) for _, value in self.tables.scan(b"p", b"q")]
        return sorted(found, key=lambda checkpoint: (checkpoint.point, checkpoint.time), reverse=True)

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.tables.stage(named_key(b"p", checkpoint.name), encode(checkpoint))

    def delete_checkpoint(self, name: str) -> None:
        self.tables.stage(named_key(b"p", name), None)

    def told(self, session: str) -> int:
        """The first restore that the session has not been told of; 0 for a session never seen."""
        return self.id_at(named_key(b"u", session))

    def put_told(self, session: str, restore: int) -> None:
        self.tables.stage(named_key(b"u", session), id_value(restore))


def _own_key_of_id(key: bytes, value: bytes) -> bytes:
    """An index entry has no checksum, so only a value that cannot be an object id shows damage."""
    if value != id_value(int.from_bytes(value) % _MOST_TICKS):
        raise damaged("an index entry holds no object id")
    return key


def _own_key_of_object(key: bytes, value: bytes) -> bytes:
    _decode_object(value)
    return object_key(int.from_bytes(key[1:9]) % _MOST_TICKS)
