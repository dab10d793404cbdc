"""A store's directory: its lock, its format, its reserve of disk, and typed access to its records."""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator

from cowfs.errors import CowfsError
from cowfs.store.chunks import Chunks, digest
from cowfs.store.journal import Writes, sync_path
from cowfs.store.records import (
    FORMAT,
    Change,
    Checkpoint,
    Decoder,
    Object,
    Place,
    State,
    Step,
    StepId,
    Turn,
    damaged,
    encode,
)
from cowfs.store.tables import Tables

RESERVE_BYTES = 2 << 20
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT)
_JOURNAL_MARGIN = 1 << 20
_STATE = b"!state"
_END = 2**63 - 1

_numbered = struct.Struct(">cQ").pack
_decode_change, _decode_object = Decoder(Change), Decoder(Object)
_decode_turn, _decode_step = Decoder(Turn), Decoder(Step)
_decode_checkpoint, _decode_state = Decoder(Checkpoint), Decoder(State)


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
        self.full = ""  # why writes are being refused
        with contextlib.ExitStack() as undo:
            self._lock = os.open(f"{directory}/lock", os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, self._lock)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Locked from None
            self._check_format()
            # The mapping of the lock file holds the time of the last change, which outlives a killed daemon.
            os.posix_fallocate(self._lock, 0, 8)
            self._lock_page = undo.enter_context(mmap.mmap(self._lock, 8))
            self.tables = Tables(directory)
            undo.callback(self.tables.close)
            self.chunks = Chunks(self.tables, self.has_room)
            saved = self.tables.get(_STATE)
            self.state = _decode_state(saved) if saved else State(identity, os.fsencode(workspace))
            for table in (b"c", b"o"):
                for key, _ in self.tables.scan(table, _numbered(table, _END), reverse=True):
                    self.state.clock = max(self.state.clock, int.from_bytes(key[1:]) + 1)
                    break
            if saved is None:
                self.put_state()
            undo.pop_all()
        self.pulse = memoryview(self._lock_page).cast("q")
        self._reserve = f"{directory}/reserve"
        self.reserve_spent = (
            not os.path.exists(self._reserve) or os.path.getsize(self._reserve) < RESERVE_BYTES
        )
        self.refill_reserve()

    def _check_format(self) -> None:
        path = f"{self.directory}/format"
        if not os.path.exists(path):
            if os.path.exists(f"{self.directory}/data.mdb"):
                raise damaged(f"{path} is missing")
            with open(f"{path}.new", "w") as new:
                print(FORMAT, file=new, flush=True)
                os.fsync(new.fileno())
            os.rename(f"{path}.new", path)
            sync_path(self.directory)
            sync_path(os.path.dirname(self.directory))
        with open(path, "rb") as file:
            text = file.read(20).strip()
        if not text.isdigit():
            raise damaged(f"{path} holds no format number")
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
        with contextlib.suppress(OSError, CowfsError):
            self.flush()
            if not self.reserve_spent:
                self.tables.fold()
        with contextlib.suppress(OSError):
            self.tables.sync()
        self.abandon()

    def abandon(self) -> None:
        """Closes without writing what is staged."""
        self.tables.close()
        self.pulse.release()
        self._lock_page.close()
        os.close(self._lock)

    # Disk

    def free_disk(self) -> int:
        disk = os.statvfs(self.directory)
        return disk.f_bavail * disk.f_frsize

    def has_room(self, size: int) -> bool:
        free = self.free_disk()
        return free >= size + _JOURNAL_MARGIN or (
            free >= _JOURNAL_MARGIN // 4 and free + self.tables.reusable() >= size + _JOURNAL_MARGIN
        )

    def has_room_for_a_copy(self) -> bool:
        return self.free_disk() > self.tables.used() * 1.1

    def size_on_disk(self) -> int:
        total = 0
        for entry in os.scandir(self.directory):
            with contextlib.suppress(FileNotFoundError):
                total += entry.stat().st_blocks * 512
        return total

    def spend_reserve(self) -> None:
        """Frees the disk that was set aside so that undo, gc and purge work when it is full."""
        self.reserve_spent = True
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._reserve, 0)

    def refill_reserve(self) -> bool:
        if self.reserve_spent and self.free_disk() >= RESERVE_BYTES + _JOURNAL_MARGIN // 4:
            with contextlib.suppress(OSError):
                fd = os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    os.posix_fallocate(fd, 0, RESERVE_BYTES)
                finally:
                    os.close(fd)
                self.reserve_spent = False
        return not self.reserve_spent

    def commit_urgently(self, writes: Writes) -> None:
        try:
            self.tables.commit(writes)
        except OSError as error:
            if error.errno not in OUT_OF_SPACE or self.reserve_spent:
                raise
            self.spend_reserve()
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
        return None if value is None else _decode_change(value)

    def encoded_changes(self, first: int = 0, end: int = _END) -> Iterator[tuple[int, bytes]]:
        for key, value in self.tables.scan(change_key(first), change_key(end)):
            yield int.from_bytes(key[1:]), value

    @staticmethod
    def decode_change(value: bytes) -> Change:
        return _decode_change(value)

    def changes(self, first: int = 0, end: int = _END, reverse: bool = False) -> Iterator[Change]:
        entries = self.tables.scan(change_key(first), change_key(end), reverse)
        return (_decode_change(value) for _, value in entries)

    def readable_changes(self, first: int = 0, end: int = _END) -> Iterator[Change]:
        """Passes over damaged records, which `check` reports."""
        for _, value in self.encoded_changes(first, end):
            try:
                change = _decode_change(value)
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

    def _readable(self, decode: Decoder[Turn], start: bytes, stop: bytes, reverse: bool) -> Iterator[Turn]:
        """A damaged turn must not hide the others. `check` reports it."""
        for _, value in self.tables.scan(start, stop, reverse):
            try:
                turn = decode(value)
            except CowfsError:
                continue
            yield turn

    def damaged_records(self) -> Iterator[bytes]:
        """The keys of records, other than changes, that cannot be read."""
        decoders = {b"o": _decode_object, b"p": _decode_checkpoint, b"s": _decode_step}
        for table, decode in (decoders | {b"r": _decode_turn, b"t": _decode_turn}).items():
            for key, value in self.tables.scan(table, bytes([table[0] + 1])):
                try:
                    decode(value)
                except CowfsError:
                    yield key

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


def _named_key(table: bytes, name: str) -> bytes:
    return table + digest(name.encode(errors="surrogatepass"))
