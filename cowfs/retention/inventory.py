"""Lists every recorded version of every file: where it was, who wrote it, and what is saved of it.

An "original" is contents that no agent wrote and no tool can rebuild, so it is kept longest.
`FileVersion.is_original` is the one place that decides this.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from stat import S_IFLNK, S_IFREG

import msgspec

from cowfs.errors import CowfsError
from cowfs.history import refs
from cowfs.history.directories import Directories
from cowfs.history.reader import Reader
from cowfs.store.records import HASH_SIZE, Change, Extent, Meta, Place, StepId, Turn
from cowfs.store.tables import CHUNKS

_CHUNKS_SAMPLED = 8
_PAGE = 4096
_ENTRY_BYTES = 32  # what LMDB spends on a key and its node


class SavedCopy(msgspec.Struct, eq=False, gc=False):
    """The blocks that one change saved: its `before_blocks`, or its `after_blocks`."""

    seq: int
    is_after: bool
    first: int
    end: int
    hashes: bytes
    held_bytes: int  # the disk that it takes while it is a held file

    def chunks(self) -> Iterator[bytes]:
        return (self.hashes[at : at + HASH_SIZE] for at in range(0, len(self.hashes), HASH_SIZE))


class FileVersion(msgspec.Struct, eq=False, gc=False):
    """The contents that one edit run found in a file. If the run created the file, the size is 0.

    An edit run is a series of changes to one file by one step, with no other writer in between.
    """

    seq: int  # of the edit run's first change
    previous: int  # the seq of the file's change before that
    step: StepId
    size: int
    mtime: int
    place: Place | None
    copies: list[SavedCopy]
    is_creation: bool
    is_destroyed: bool = False  # the edit run overwrote some of it or deleted it, and saved that
    is_lost: bool = False  # the edit run destroyed it, and no copy was or is kept
    is_deleted: bool = False
    is_replaced: bool = False  # overwritten, or deleted and its name given to another file
    wrote: bool = False
    left: tuple[int, int] | None = None  # the size and mtime that the edit run left
    linked: Place | None = None  # the last name that the edit run gave the file
    written_at: int = 0  # 0 for contents that are older than the records
    is_by_agent: bool = False  # an agent wrote these contents
    rebuildable_tree: bytes | None = None  # the cache or dependency tree that it lies in

    @property
    def is_original(self) -> bool:
        return self.size > 0 and self.rebuildable_tree is None and not self.is_by_agent


class FileHistory(msgspec.Struct, eq=False, gc=False):
    """The recorded versions of one file."""

    versions: list[FileVersion]  # oldest first
    records: int = 0
    left_by_agent: tuple[int, int] | None = None  # as in `records.Object`, after its last edit run


class Inventory:
    """The versions of all files. `changes` must be in order, and include all kept changes of each file."""

    def __init__(self, reader: Reader, changes: Iterable[Change], is_partial: bool = False) -> None:
        """With `is_partial`, only the turns that made `changes` are read, and not the whole history's."""
        self._reader = reader
        self._store = store = reader.store
        turns: Iterable[Turn] = chain(store.turns(), store.restores())
        if is_partial:
            changes = list(changes)
            turns = filter(None, map(store.turn, {change.step[0] for change in changes}))
        self.turns = {turn.id: turn for turn in turns}
        self.files: dict[int, FileHistory] = {}  # by object id
        self.records: Counter[int] = Counter()  # how many changes each turn has
        self.directories = Directories(reader)
        self._agents_turns = {turn.id for turn in self.turns.values() if refs.is_agents(turn)}
        self._vacated: dict[Place, FileVersion] = {}
        for change in changes:
            self._add(change)
        self._vacated.clear()
        for oid, file in self.files.items():
            try:
                self._find_places(oid, file)
                self._find_writers(oid, file)
            except CowfsError:
                continue  # With a damaged record, the file's remaining versions count as originals.

    @classmethod
    def of_everything(cls, reader: Reader) -> "Inventory":
        return cls(reader, reader.store.readable_changes(0, reader.horizon))

    def versions(self) -> Iterator[FileVersion]:
        return (version for file in self.files.values() for version in file.versions)

    def turn_of(self, version: FileVersion) -> Turn | None:
        return self.turns.get(version.step[0])

    def is_changed_by_person(self, version: FileVersion) -> bool:
        """Whether the edit run that found the version was neither an agent's nor a restore's."""
        return version.step[0] > 0 and version.step[0] not in self._agents_turns

    def path(self, version: FileVersion) -> bytes:
        try:
            return self.directories.path(version.place, version.seq) if version.place else b"?"
        except CowfsError:
            return b"?"

    def stored_bytes(self, copy: SavedCopy, counted: set[bytes]) -> int:
        """Estimates the copy's size beyond the chunks in `counted`, and adds its own chunks to that set."""
        chunks = [name for name in dict.fromkeys(copy.chunks()) if name not in counted]
        counted.update(chunks)
        sample = chunks[:: len(chunks) // _CHUNKS_SAMPLED or 1]
        return copy.held_bytes + sum(map(self._chunk_bytes, sample)) * len(chunks) // (len(sample) or 1)

    def _chunk_bytes(self, name: bytes) -> int:
        try:
            size = len(self._store.tables.get(CHUNKS + name) or b"") + _ENTRY_BYTES
        except CowfsError:
            return 0
        # LMDB gives a value of more than half a page whole pages of its own.
        return size if size <= _PAGE // 2 else -(-size // _PAGE) * _PAGE

    def _add(self, change: Change) -> None:
        self.records[change.step[0]] += 1
        self.directories.add(change, change.step[0] in self._agents_turns)
        if change.kind not in (S_IFREG, S_IFLNK):
            return
        file = self.files.get(change.oid) or self.files.setdefault(change.oid, FileHistory([]))
        file.records += 1
        if not (change.continues and file.versions):
            file.versions.append(_found_by(change))
        version = file.versions[-1]
        if version.place is None and version.linked is None:
            version.place = change.unlinked
        version.linked = change.linked or version.linked
        version.wrote |= change.wrote
        version.left = _stamp(change.after)
        self._add_copy(version, change, change.before_blocks, False)
        self._add_copy(version, change, change.after_blocks, True)
        version.is_lost |= bool(change.why_unsaved)
        if change.unlinked and not change.linked:
            version.is_deleted = True
            version.is_destroyed |= change.kind == S_IFLNK
            self._vacated[change.unlinked] = version
        elif change.linked and (former := self._vacated.pop(change.linked, None)):
            former.is_replaced = True
        elif change.before_blocks:
            version.is_replaced = True

    def _add_copy(self, version: FileVersion, change: Change, extent: Extent | None, is_after: bool) -> None:
        if extent is None or (change.why_unsaved and not is_after):
            return
        version.is_destroyed |= not is_after
        held_bytes = self._store.held.files.get(change.seq) if extent.is_held else 0
        if held_bytes is None:
            # The file was chunked after this record was read, or a restore has moved the inode back. In the
            # second case its blocks are read through the file's later changes.
            again = self._store.change(change.seq)
            if not again or not again.before_blocks or again.before_blocks.is_held:
                return
            extent, held_bytes = again.before_blocks, 0
        hashes = b"".join(run for _, run in extent.runs)
        version.copies.append(SavedCopy(change.seq, is_after, extent.first, extent.end, hashes, held_bytes))

    def _find_places(self, oid: int, file: FileHistory) -> None:
        """Gives each version a place.

        A write in place records none, so the neighbouring changes supply it.
        """
        place = None
        for version in file.versions:
            version.place = version.place or (version.linked if version.is_creation else place)
            place = version.linked or version.place
        if file.versions[0].place is None:
            place = next((version.place for version in file.versions if version.place), None)
            record = None if place else self._store.object(oid)
            if record:
                place = record.names[0] if record.names else record.last_place
            for version in file.versions:
                version.place = version.place or place

    def _find_writers(self, oid: int, file: FileHistory) -> None:
        """Decides who wrote each version.

        Contents count as a person's unless an agent provably wrote them.
        """
        record = self._store.object(oid) if file.versions[0].previous else None
        left = record.left_by_agent if record else None
        is_by_agent, written_at, written_in, was_restored = left is not None, 0, file.versions[0].place, False
        agents_contents: set[object] = set()
        for version in file.versions:
            stamp = version.size, version.mtime
            before = (copy.hashes for copy in version.copies if not copy.is_after)
            contents = (version.size, hashes) if (hashes := b"".join(before)) else stamp
            if was_restored:  # A restore writes nothing of its own: it brings back an earlier version.
                is_by_agent = stamp in agents_contents or contents in agents_contents
            elif left != stamp:  # It was changed underneath the mount.
                is_by_agent = False
            if is_by_agent:
                agents_contents.update((stamp, contents))
            version.is_by_agent, version.written_at = is_by_agent, written_at
            version.rebuildable_tree = self._tree_of(version, written_in)
            left = version.left
            if version.wrote or version.is_creation:
                was_restored = version.step[0] < 0
                is_agents = version.step[0] in self._agents_turns
                # After an agent's append, all of the original is still in the file.
                if version.is_destroyed or not version.size or not is_agents:
                    is_by_agent, written_at = is_agents, version.seq
                    written_in = version.linked or version.place
        file.left_by_agent = left if is_by_agent and not was_restored else None

    def _tree_of(self, version: FileVersion, written_in: Place | None) -> bytes | None:
        """Returns the rebuildable tree that the version belongs to.

        An original does not become rebuildable by being moved into such a tree, or because an agent adds a
        marker file.
        """
        found = version.place and self.directories.tree_around(version.place[0], version.seq)
        if not found:
            return None
        tree, marker = found
        if version.is_by_agent or version.is_creation:
            return tree
        was_inside = written_in and self.directories.tree_around(written_in[0], version.written_at)
        return tree if was_inside and marker.since <= version.written_at < marker.until else None


def _found_by(change: Change) -> FileVersion:
    size, mtime = _stamp(change.before) or (0, 0)
    return FileVersion(change.seq, change.previous, change.step, size, mtime, None, [], not change.before)


def _stamp(meta: Meta | None) -> tuple[int, int] | None:
    return (meta.size, meta.mtime) if meta else None
