"""Opens and closes a store, and accounts for the disk space that it uses."""

import contextlib
import os
import time

from cowfs.errors import CowfsError
from cowfs.store.catalog import Catalog
from cowfs.store.chunker import Chunker
from cowfs.store.chunks import Chunks
from cowfs.store.directory import Lock, check_format
from cowfs.store.held import HeldFiles
from cowfs.store.journal import Operation, Writes
from cowfs.store.records import StoreState
from cowfs.store.reserve import FOR_BOUNDARIES, FOR_RESTORES, JOURNAL_MARGIN, Reserve
from cowfs.store.tables import OUT_OF_SPACE as OUT_OF_SPACE
from cowfs.store.tables import Tables


class Store(Catalog):
    """An open store: its records, its chunks and its held files. Only one process has it open at a time."""

    def __init__(self, directory: str, workspace: str, identity: tuple[int, int]) -> None:
        self.directory = directory
        self.empty_directory = f"{directory}/empty"
        self.names_synced_at = time.time_ns()  # when the workspace's directories were last synced
        self.full = ""  # why writes are being refused
        with contextlib.ExitStack() as undo:
            self._lock = Lock(directory)
            undo.callback(self._lock.release)
            check_format(directory)
            with contextlib.suppress(OSError):
                os.mkdir(self.empty_directory, 0o700)
            self.stamps = self._lock.map_stamps()
            left_as, self.stamps.data_as_closed = self.stamps.data_as_closed, 0
            # The pages are checked unless the store was closed cleanly and is untouched since. After a kill,
            # which damage may have caused, the trees are checked. If something else wrote the file, the large
            # values are checked too.
            self.was_left_sound = bool(left_as) and left_as == self._data_stamp()
            self.held = HeldFiles(directory)
            undo.callback(self.held.close)
            tables = Tables(
                directory,
                "no" if self.was_left_sound else "thoroughly" if left_as else "trees",
                self.held.sync,
            )
            undo.callback(tables.close)
            self.chunks = Chunks(tables, self.has_room)
            self._reserve = Reserve(f"{directory}/reserve", tables.free_disk)
            self.reserve_spent = not self._reserve.refill()
            super().__init__(
                tables, StoreState(identity, os.fsencode(workspace)), bool(self.stamps.last_change)
            )
            # A held file whose record was lost must not get the same seq as a new change.
            self.state.clock = max(self.state.clock, max(self.held.files, default=0) + 1)
            self.chunker = Chunker(self, self.chunks, self.held, self.has_room)
            with contextlib.suppress(OSError):
                self.commit_staged()
            undo.pop_all()

    def _data_stamp(self) -> int:
        try:
            return os.stat(f"{self.directory}/data.mdb").st_ctime_ns
        except FileNotFoundError:
            return 0

    def close(self) -> None:
        if self.state.mounted_at and not self.state.unmounted_at:
            self.state.unmounted_at = time.time_ns()
            self.put_state()
        if self.state.machine and not self.state.open:
            self.state.machine = ""  # The store is about to be synced, so a later reboot is no power cut.
            self.put_state()
        with contextlib.suppress(OSError, CowfsError):
            self.chunker.chunk_all(contextlib.nullcontext())
        with contextlib.suppress(OSError, CowfsError):
            self.commit_staged()
            if self.has_room_to_flush():
                self.tables.flush_journal()
        with contextlib.suppress(OSError):
            self.tables.sync()
        self.abandon()

    def abandon(self) -> None:
        """Closes without writing what is staged."""
        self.tables.close()
        self.held.close()
        self.stamps.data_as_closed = self._data_stamp()
        self._lock.release()

    # Disk

    def has_room(self, size: int) -> bool:
        free = self.tables.free_disk()
        return free >= size + JOURNAL_MARGIN or (
            free >= JOURNAL_MARGIN // 4 and free + self.tables.reusable() >= size + JOURNAL_MARGIN
        )

    def has_room_to_flush(self) -> bool:
        return self.has_room(min(self.tables.unflushed, JOURNAL_MARGIN))

    def has_room_for_a_copy(self) -> bool:
        return self.tables.free_disk() > self.tables.used() * 1.1 + JOURNAL_MARGIN

    def used(self) -> int:
        """What counts against the quota."""
        return self.tables.used() + self.held.size

    def size_on_disk(self) -> int:
        """The disk space in use, not counting the reserve, which holds no data."""
        total = self.held.size
        for entry in os.scandir(self.directory):
            with contextlib.suppress(FileNotFoundError):
                total += entry.stat().st_blocks * 512 if entry.name != "reserve" else 0
        return total

    def spend_reserve(self, down_to: int = 0) -> bool:
        """Returns whether that freed any disk."""
        self.reserve_spent = True
        return self._reserve.spend(down_to)

    def refill_reserve(self, even_in_part: bool = False) -> bool:
        if self.reserve_spent:
            self.reserve_spent = not self._reserve.refill(even_in_part)
        return not self.reserve_spent

    def commit_urgently(self, writes: Writes, operation: Operation | None = None) -> None:
        """Commits, and spends the reserve if the disk is full."""
        try:
            self.tables.commit(writes, operation)
        except OSError as error:
            down_to = FOR_RESTORES if writes or operation else FOR_BOUNDARIES
            if error.errno not in OUT_OF_SPACE or not self.spend_reserve(down_to):
                raise
            self.tables.commit(writes, operation)

    def commit_staged(self) -> None:
        """Writes the staged records to the journal."""
        self.commit_urgently({})
