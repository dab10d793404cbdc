"""A store's directory: its lock, its format, its reserve of disk, and typed access to its records."""

import contextlib
import fcntl
import mmap
import os
import shlex
import struct
import time
from collections.abc import Callable, Iterator
from itertools import islice

from cowfs.errors import CowfsError
from cowfs.store.chunks import Chunks, digest
from cowfs.store.journal import Writes, sync_path
from cowfs.store.records import (
    FORMAT,
    Change,
    Checkpoint,
    Decoder,
    Loss,
    Object,
    Place,
    Record,
    State,
    Step,
    StepId,
    Turn,
    damaged,
    encode,
)
from cowfs.store.reserve import FOR_BOUNDARIES, FOR_RESTORES, JOURNAL_MARGIN, Reserve
from cowfs.store.tables import LOSSES, Tables, loss_key
from cowfs.store.tables import OUT_OF_SPACE as OUT_OF_SPACE

_LOCK_BYTES = 16
_SETTINGS = b"!settings"
_STATE = b"!state"
_END = 2**63 - 1
_MOST_TICKS = 2**48  # A key beyond this is damaged, and must not use up the clock.

_numbered = struct.Struct(">cQ").pack
_decode_change, _decode_object = Decoder(Change), Decoder(Object)
_decode_turn, _decode_step = Decoder(Turn), Decoder(Step)
_decode_checkpoint, _decode_state = Decoder(Checkpoint), Decoder(State)
_decode_loss, _decode_text = Decoder(Loss), Decoder(bytes)


def change_key(seq: int) -> bytes:
    return _numbered(b"c", seq)


def object_key(oid: int) -> bytes:
    return _numbered(b"o", oid)


def name_key(place: Place) -> bytes:
    return _numbered(b"n", place[0]) + place[1]


def inode_key(node_id: int) -> bytes:
    return _numbered(b"i", node_id)


def id_value(oid: int) -> bytes:
    return oid.to_bytes(8)


def _turn_key(turn: int) -> bytes:
    return _numbered(b"t" if turn >= 0 else b"r", abs(turn))


def _step_key(turn: int, number: int) -> bytes:
    return b"s" + _turn_key(turn) + number.to_bytes(8)


class Locked(Exception):
    """Another process has the store open."""


class Store:
    def __init__(self, directory: str, workspace: str, identity: tuple[int, int]) -> None:
        self.directory = directory
        self.empty_directory = f"{directory}/empty"
        self.names_synced_at = time.time_ns()  # those of the workspace
        self.full = ""  # why writes are being refused
        with contextlib.ExitStack() as undo:
            self._lock = os.open(f"{directory}/lock", os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Locked from None
            self._check_format()
            with contextlib.suppress(OSError):
                os.mkdir(self.empty_directory, 0o700)
            # The mapping of the lock file outlives a killed daemon. It holds the time of the last change, and
            # the ctime with which the last process to close the store left data.mdb.
            os.posix_fallocate(self._lock, 0, _LOCK_BYTES)
            self._lock_page = undo.enter_context(mmap.mmap(self._lock, _LOCK_BYTES))
            self.pulse = undo.enter_context(memoryview(self._lock_page).cast("q"))
            left_as, self.pulse[1] = self.pulse[1], 0
            # A killed process may have met damage. A file that others have written is read in full.
            self.was_left_sound = bool(left_as) and left_as == self._data_stamp()
            self.tables = Tables(
                directory, "no" if self.was_left_sound else "thoroughly" if left_as else "trees"
            )
            undo.callback(self.tables.close)
            self.chunks = Chunks(self.tables, self.has_room)
            self._reserve = Reserve(f"{directory}/reserve", self.tables.free_disk)
            self.reserve_spent = not self._reserve.refill()
            self._load_state(State(identity, os.fsencode(workspace)))
            with contextlib.suppress(OSError):
                self.flush()
            undo.pop_all()

    def _data_stamp(self) -> int:
        try:
            return os.stat(f"{self.directory}/data.mdb").st_ctime_ns
        except FileNotFoundError:
            return 0

    def _load_state(self, fresh: State) -> None:
        saved = self.tables.get(_STATE)
        self.state = fresh
        with contextlib.suppress(CowfsError):
            self.state = _decode_state(saved or b"")
        if self.state is fresh:
            if saved or self.pulse[0] or next(self.turns(), None):
                self.note_loss(Loss("the store's own state was damaged or missing, and has been rebuilt"))
            self.put_state()
        for table in (b"c", b"o"):
            for key, _ in islice(self.tables.scan(table, _numbered(table, _END), reverse=True), 1):
                if len(key) == len(change_key(0)) and int.from_bytes(key[1:]) < _MOST_TICKS:
                    self.state.clock = max(self.state.clock, int.from_bytes(key[1:]) + 1)

    def _check_format(self) -> None:
        path = f"{self.directory}/format"
        if not os.path.exists(path):
            if os.path.exists(f"{self.directory}/data.mdb"):
                raise _no_format(path, "is missing")
            with open(f"{path}.new", "w") as new:
                print(FORMAT, file=new, flush=True)
                os.fsync(new.fileno())
            os.rename(f"{path}.new", path)
            sync_path(self.directory)
            sync_path(os.path.dirname(self.directory))
        with open(path, "rb") as file:
            text = file.read(20).strip()
        if not text.isdigit():
            raise _no_format(path, "holds no format number")
        if int(text) != FORMAT:
            newer = int(text) > FORMAT
            raise CowfsError(
                "store_version",
                f"the store {self.directory} has format {int(text)}, which is too "
                f"{'new' if newer else 'old'}: this cowfs reads format {FORMAT}",
                "upgrade cowfs"
                if newer
                else "upgrade the store with the cowfs that wrote it, or start another with `--store PATH`",
            )

    def close(self) -> None:
        if self.state.mounted_at and not self.state.unmounted_at:
            self.state.unmounted_at = time.time_ns()
            self.put_state()
        if self.state.machine and not self.state.open:
            self.state.machine = ""  # From here on, a power cut can take nothing.
            self.put_state()
        with contextlib.suppress(OSError, CowfsError):
            self.flush()
            if self.has_room_to_fold():
                self.tables.fold()
        with contextlib.suppress(OSError):
            self.tables.sync()
        self.abandon()

    def abandon(self) -> None:
        """Closes without writing what is staged."""
        self.tables.close()
        self.pulse[1] = self._data_stamp()
        self.pulse.release()
        self._lock_page.close()
        os.close(self._lock)

    # Disk

    def has_room(self, size: int) -> bool:
        free = self.tables.free_disk()
        return free >= size + JOURNAL_MARGIN or (
            free >= JOURNAL_MARGIN // 4 and free + self.tables.reusable() >= size + JOURNAL_MARGIN
        )

    def has_room_to_fold(self) -> bool:
        return self.has_room(min(self.tables.unfolded, JOURNAL_MARGIN))

    def has_room_for_a_copy(self) -> bool:
        return self.tables.free_disk() > self.tables.used() * 1.1 + JOURNAL_MARGIN

    def size_on_disk(self) -> int:
        total = 0
        for entry in os.scandir(self.directory):
            with contextlib.suppress(FileNotFoundError):
                total += entry.stat().st_blocks * 512
        return total

    def spend_reserve(self, down_to: int = 0) -> bool:
        """Returns whether that freed any disk."""
        self.reserve_spent = True
        return self._reserve.spend(down_to)

    def refill_reserve(self, even_in_part: bool = False) -> bool:
        if self.reserve_spent:
            self.reserve_spent = not self._reserve.refill(even_in_part)
        return not self.reserve_spent

    def commit_urgently(self, writes: Writes) -> None:
        try:
            self.tables.commit(writes)
        except OSError as error:
            down_to = FOR_RESTORES if writes else FOR_BOUNDARIES
            if error.errno not in OUT_OF_SPACE or not self.spend_reserve(down_to):
                raise
            self.tables.commit(writes)

    def flush(self) -> None:
        self.commit_urgently({})

    # Records. Every `put` and `delete` is staged.

    def tick(self) -> int:
        self.state.clock += 1
        return self.state.clock - 1

    def put_state(self) -> None:
        self.tables.stage(_STATE, encode(self.state))

    def change(self, seq: int) -> Change | None:
        value = self.tables.get(change_key(seq))
        return None if value is None else self.decode_change(seq, value)

    def encoded_changes(self, first: int = 0, end: int = _END) -> Iterator[tuple[int, bytes]]:
        """A change that a scan passed over would read as a file that did not exist, so pages are verified."""
        self.tables.verify_range(change_key(first), change_key(end))
        for key, value in self.tables.scan(change_key(first), change_key(end)):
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
        """Passes over damaged records, which `check` reports."""
        for seq, value in self.encoded_changes(first, end):
            try:
                change = self.decode_change(seq, value)
            except CowfsError:
                continue
            yield change

    def put_change(self, change: Change) -> None:
        self.tables.stage(change_key(change.seq), encode(change))

    def object(self, oid: int) -> Object | None:
        value = self.tables.get(object_key(oid))
        return None if value is None else _decode_object(value)

    def put_object(self, oid: int, record: Object) -> None:
        self.tables.stage(object_key(oid), encode(record))

    def id_at(self, key: bytes) -> int:
        """The object id under a `name_key` or an `inode_key`, or 0."""
        return int.from_bytes(self.tables.get(key) or b"")

    def turn(self, turn: int) -> Turn | None:
        value = self.tables.get(_turn_key(turn)) if abs(turn) < _END else None
        return None if value is None else _decode_turn(value)

    def turns(self, before: int = _END, reverse: bool = True) -> Iterator[Turn]:
        return self._readable(_decode_turn, b"t", _turn_key(min(before, _END)), reverse)

    def restores(self, reverse: bool = True) -> Iterator[Turn]:
        return self._readable(_decode_turn, b"r", b"s", reverse)

    def _readable(
        self, decode: Decoder[Record], start: bytes, stop: bytes, reverse: bool
    ) -> Iterator[Record]:
        """A damaged record must not hide the others. `check` reports it."""
        for _, value in self.tables.scan(start, stop, reverse):
            try:
                record = decode(value)
            except CowfsError:
                continue
            yield record

    def damaged_records(self) -> Iterator[tuple[bytes, str]]:
        """The key and kind of each record that cannot be read, or is not under its own key."""
        kinds: dict[bytes, tuple[str, Callable[[bytes, bytes], bytes]]] = {
            b"c": ("change", lambda _, value: change_key(_decode_change(value).seq)),
            b"o": ("file", _own_key_of_object),
            b"p": ("checkpoint", lambda _, value: _named_key(b"p", _decode_checkpoint(value).name)),
            b"r": ("restore", lambda _, value: _turn_key(_decode_turn(value).id)),
            b"s": ("step", lambda _, value: _step_key(*_decode_step(value).id)),
            b"t": ("turn", lambda _, value: _turn_key(_decode_turn(value).id)),
        }
        for table, (kind, own_key) in kinds.items():
            for key, value in self.tables.scan(table, bytes([table[0] + 1])):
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
        self.tables.stage(_turn_key(turn.id), encode(turn))

    def delete_turn(self, turn: int) -> None:
        for step in self.steps(turn):
            self.tables.stage(_step_key(*step.id), None)
        self.tables.stage(_turn_key(turn), None)

    def step(self, step: StepId) -> Step | None:
        value = self.tables.get(_step_key(*step))
        return None if value is None else _decode_step(value)

    def steps(self, turn: int) -> list[Step]:
        """Steps are numbered from 1 with no gaps."""
        found: list[Step] = []
        while step := self.step((turn, len(found) + 1)):
            found.append(step)
        return found

    def put_step(self, step: Step) -> None:
        self.tables.stage(_step_key(*step.id), encode(step))

    def checkpoint(self, name: str) -> Checkpoint | None:
        value = self.tables.get(_named_key(b"p", name))
        return None if value is None else _decode_checkpoint(value)

    def checkpoints(self) -> list[Checkpoint]:
        """Raises if one is damaged: eviction must not overlook what it pins."""
        found = [_decode_checkpoint(value) for _, value in self.tables.scan(b"p", b"q")]
        return sorted(found, key=lambda checkpoint: (checkpoint.point, checkpoint.time), reverse=True)

    def put_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.tables.stage(_named_key(b"p", checkpoint.name), encode(checkpoint))

    def delete_checkpoint(self, name: str) -> None:
        self.tables.stage(_named_key(b"p", name), None)

    def told(self, session: str) -> int:
        """The first restore that the session has not been told of; 0 for a session never seen."""
        return self.id_at(_named_key(b"u", session))

    def put_told(self, session: str, restore: int) -> None:
        self.tables.stage(_named_key(b"u", session), id_value(restore))


def _own_key_of_object(key: bytes, value: bytes) -> bytes:
    _decode_object(value)
    return object_key(int.from_bytes(key[1:9]) % _MOST_TICKS)


def _no_format(path: str, why: str) -> CowfsError:
    hint = f"if this version of cowfs made the store, `echo {FORMAT} > {shlex.quote(path)}` puts it right"
    return CowfsError("store_damaged", f"the store is damaged: {path} {why}", hint)


def _named_key(table: bytes, name: str) -> bytes:
    return table + digest(name.encode(errors="surrogatepass"))
