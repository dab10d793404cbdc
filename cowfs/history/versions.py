"""Represents a file at some point, and reads its contents.

Each block of an old version is the first copy of that block saved from then on. A block that was never saved
is still in the real file, provided that each change found the ctime which the previous one left. A "held"
file is a deleted inode that was moved into the store and has not been split into chunks yet.
"""

from collections.abc import Iterable, Iterator, Mapping
from stat import S_IFDIR, S_IFLNK, S_IFREG
from struct import Struct
from typing import Protocol

from cowfs.capture import block_ranges
from cowfs.capture.block_ranges import Spans
from cowfs.history.chains import Chains
from cowfs.history.live import CHANGED_UNDERNEATH, Live
from cowfs.store import cancellation
from cowfs.store.chunks import Chunks, Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, HASH_SIZE, Change, Extent, Meta, Xattrs, block_count
from cowfs.tree.nodes import KIND_MASK, Node

OTHER_USER = "it belongs to another user"  # Why a guest may neither read nor restore a version.
# Names a block of a held file by seq and block number. Its length distinguishes it from a hash.
_HANDLE = Struct(">xQQ")
_NO_SPANS: Spans = []
_LONG_WALK = 16
_GATHERED_KEPT = 4
_INHERITED_XATTRS = (b"system.", b"security.")


class ForkFile(Protocol):
    """Contents that are in neither the history nor the workspace. Both methods may raise Unavailable."""

    @property
    def is_secret(self) -> bool:
        """Whether the fork renamed, copied or edited a secret file into this one."""

    def block(self, number: int) -> bytes: ...

    def data_blocks(self, first: int, end: int) -> list[int]: ...


class Version:
    """One state of a file.

    It is the object just before or just after `change`, the present file `node`, the bytes `data`, or a
    fork's `file`.
    """

    __slots__ = ("change", "data", "file", "is_after", "kind", "meta", "node")

    def __init__(
        self,
        meta: Meta,
        change: Change | None = None,
        is_after: bool = False,
        node: Node | None = None,
        data: bytes | None = None,
        file: ForkFile | None = None,
    ) -> None:
        self.meta = meta
        self.kind = meta.mode & KIND_MASK
        self.change = change
        self.is_after = is_after
        self.node = node
        self.data = data
        self.file = file

    @property
    def oid(self) -> int:
        return self.change.oid if self.change else 0


def before(change: Change) -> Version | None:
    """Returns the version that the change found, or None if the change created the object."""
    return Version(change.before, change) if change.before else None


def after(change: Change) -> Version:
    """Returns the version that the change left."""
    # Only a killed daemon's newest changes lack `after`, until the store is recovered.
    meta = change.after or change.before or Meta(change.kind, 0, 0, 0, 0, 0, 0, 1, 0, False, None, b"")
    return Version(meta, change, is_after=True)


def links_up(left: Meta | None, found: Meta | None) -> bool:
    """Whether a file was found as it had been left, so that no unrecorded change came in between."""
    return left is not None and found is not None and (left.ctime, left.size) == (found.ctime, found.size)


def same_xattrs(one: Xattrs | None, other: Xattrs | None) -> bool:
    """None means that no attributes were set, though the file may have inherited an ACL or a label."""
    if one is None or other is None:
        return all(key.startswith(_INHERITED_XATTRS) for key in one or other or ())
    return one == other


def same_attributes(one: Meta, other: Meta) -> bool:
    return (one.mode, one.uid, one.gid) == (other.mode, other.uid, other.gid) and same_xattrs(
        one.xattrs, other.xattrs
    )


class Content:
    """Says where each block of a version is. A block that is neither `stored` nor `in_file` is zeros."""

    __slots__ = ("_stored", "data", "file", "held", "in_file", "node", "seen", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self._stored: dict[int, bytes] | bytes = {}  # `compact` replaces the dict of a lone first block
        self.held = 0  # the change that holds an inode with exactly these contents, if one does
        self.in_file: Spans = [(0, block_count(size))] if size else []
        self.node: Node | None = None
        # The metadata of `node` when it was found to hold the blocks `in_file`.
        self.seen: Meta | None = None
        self.data: bytes | None = None
        self.file: ForkFile | None = None

    @property
    def stored(self) -> Mapping[int, bytes]:
        """Each block's hash, or a handle for one that is still held."""
        return {0: self._stored} if isinstance(self._stored, bytes) else self._stored

    def _store(self, blocks: Iterable[tuple[int, bytes]]) -> None:
        assert isinstance(self._stored, dict)
        self._stored.update(blocks)

    def compact(self) -> None:
        """Call once every block is located. Most files have one, and a plan keeps a `Content` for each."""
        self.in_file = self.in_file or _NO_SPANS
        if len(stored := self.stored) == 1 and 0 in stored:
            self._stored = stored[0]

    def take_from(self, extent: Extent, blocks: Iterable[tuple[int, bytes]] | None = None) -> None:
        """Takes the blocks that are still missing from a saved extent."""
        blocks = extent.blocks() if blocks is None else blocks
        taken = block_ranges.take(self.in_file, extent.first, extent.end)
        if taken == [(extent.first, extent.end)]:
            self._store(blocks)
        elif taken:
            self._store(each for each in blocks if block_ranges.overlap(taken, each[0], each[0] + 1))

    def take_rest_from(self, later: "Content") -> bool:
        """Takes the missing blocks from a later version, none of whose blocks were saved in between.

        Returns False if that version is too short to supply them.
        """
        if self.in_file[-1][1] > block_count(later.size):
            return False
        wanted = self.in_file
        self._store(
            each for each in later.stored.items() if block_ranges.overlap(wanted, each[0], each[0] + 1)
        )
        self.in_file = [
            span for first, end in wanted for span in block_ranges.overlap(later.in_file, first, end)
        ]
        if self.in_file:
            self.node, self.seen = later.node, later.seen
        return True


class Versions:
    """Reads and compares versions. It caches, so it is valid for one query only."""

    def __init__(self, chunks: Chunks, chains: Chains, live: Live) -> None:
        self._chunks = chunks
        self._chains = chains
        self._live = live
        self._store = live.store
        # The seq of the held file last read, and where its blocks are.
        self._holder: tuple[int, Change | Content | None] = (0, None)
        # By object and seq: the contents before a few changes, where gathering them took a long walk. Without
        # them, reading every version of a growing log would take quadratic time.
        self._gathered: dict[int, dict[int, Content]] = {}

    def content(self, version: Version) -> Content:
        """Locates the version's blocks, or raises Unavailable. A damaged chunk shows only when it is read."""
        cancellation.check()
        content = Content(version.meta.size if version.kind == S_IFREG else 0)
        change = version.change
        if version.data is not None:
            content.data = version.data
        elif version.file:
            content.file = version.file
        elif change is None:
            content.node, content.seen = version.node, version.meta
        elif self._gather(content, change, version.is_after) > _LONG_WALK and not version.is_after:
            known = self._gathered.setdefault(change.oid, {})
            known[change.seq] = content
            if len(known) > _GATHERED_KEPT:
                del known[next(iter(known))]
        content.compact()
        return content

    def _gather(self, content: Content, change: Change, skip_saved: bool) -> int:
        """Fills `content` from `change` and the object's later changes, and returns how many it walked."""
        walked = 0
        known = self._gathered.get(change.oid) or {}
        while content.in_file:
            if change.seq in known and not skip_saved and content.take_rest_from(known[change.seq]):
                break
            if not skip_saved and change.before_blocks and change.before_blocks.is_held:
                if self._take_held(content, change):
                    skip_saved = True
                else:
                    self._gather_since_held(content, change.seq)
                    break
            if not skip_saved:
                saved = change.before_blocks
                if change.why_unsaved and (
                    not saved or block_ranges.overlap(content.in_file, saved.first, saved.end)
                ):
                    raise Unavailable(change.why_unsaved)
                if saved:
                    content.take_from(saved)
            if content.in_file and change.after_blocks:
                content.take_from(change.after_blocks)
            if not content.in_file:
                break
            following = self._chains.following(change)
            if following is None:
                entry = self._live.locate(change.oid)
                seen = self._live.meta(entry.node) if entry else None
                if entry is None or not (
                    links_up(change.after, seen) or self._matches_after_chmod(change, seen)
                ):
                    raise Unavailable(CHANGED_UNDERNEATH)
                content.node, content.seen = entry.node, seen
                break
            if not following.continues and not links_up(change.after, following.before):
                raise Unavailable(CHANGED_UNDERNEATH)
            change, skip_saved, walked = following, False, walked + 1
        return walked

    def _take_held(self, content: Content, change: Change) -> bool:
        """Takes blocks from the change's held file. Returns False if the file is no longer held."""
        held, extent, meta = self._store.held, change.before_blocks, change.before
        if change.seq not in held.files or not extent or not meta:
            return False
        try:
            numbers = held.data_blocks(change)
        except Unavailable:
            if change.seq in held.files:
                raise
            return False
        whole = [(0, block_count(meta.size))]
        if content.size == meta.size and content.in_file == whole == [(extent.first, extent.end)]:
            content.held = change.seq
        content.take_from(extent, ((number, _HANDLE.pack(change.seq, number)) for number in numbers))
        return True

    def _gather_since_held(self, content: Content, seq: int) -> None:
        """For a file that is no longer held, because it was chunked or a restore moved it back.

        That may have happened after this query read the records, so they are read again.
        """
        change = self._store.change(seq)
        if change and not (change.before_blocks and change.before_blocks.is_held):
            self._gather(content, change, False)
            return
        chains = Chains(self._store)
        following = change and chains.following(change)
        if not following or not following.is_return:
            raise Unavailable(Reason.MISSING)
        try:
            Versions(self._chunks, chains, self._live)._gather(content, following, True)
        except Unavailable:
            change = self._store.change(seq)
            if not change or not change.before_blocks or change.before_blocks.is_held:
                raise
            self._gather(content, change, False)

    def _held_block(self, seq: int, number: int) -> bytes:
        holder = self._holder[1] if self._holder[0] == seq else self._store.change(seq)
        if isinstance(holder, Change):
            self._holder = seq, holder
            try:
                return self._store.held.read(holder, number)
            except Unavailable:
                if seq in self._store.held.files or not holder.before or not holder.before_blocks:
                    raise
            extent, holder = holder.before_blocks, Content(holder.before.size)
            holder.in_file = [(extent.first, extent.end)]
            self._gather_since_held(holder, seq)
            self._holder = seq, holder
        if holder is None:
            raise Unavailable(Reason.MISSING)
        return self.block(holder, number)

    def _matches_after_chmod(self, change: Change, seen: Meta | None) -> bool:
        """Whether the stored record matches the file, though the cached record does not.

        Reading an unreadable file needs a temporary chmod, which updates the ctime in the store too.
        """
        stored = self._chains.read_again(change)
        return stored is not None and links_up(stored.after, seen)

    def block(self, content: Content, number: int) -> bytes:
        cancellation.check()
        length = max(0, min(BLOCK, content.size - number * BLOCK))
        if content.data is not None:
            data = content.data[number * BLOCK : number * BLOCK + BLOCK]
        elif content.file:
            data = content.file.block(number)
        elif name := content.stored.get(number):
            data = (
                self._chunks.read(name) if len(name) == HASH_SIZE else self._held_block(*_HANDLE.unpack(name))
            )
        elif content.node and content.seen and block_ranges.overlap(content.in_file, number, number + 1):
            data = self._live.read(content.node, number, content.seen)
        else:
            data = b""
        return data if len(data) == length else data[:length].ljust(length, b"\0")

    def data_blocks(self, content: Content) -> list[int]:
        """The blocks that may hold anything but zeros."""
        if not content.in_file:
            return sorted(content.stored)
        return sorted({*content.stored, *self._in_file(content, content.in_file)})

    def _in_file(self, content: Content, where: Spans) -> Iterable[int]:
        for first, end in where:
            if content.node:
                yield from self._live.data_blocks(content.node, first, end)
            else:
                yield from content.file.data_blocks(first, end) if content.file else range(first, end)

    def differing(self, wanted: Content, present: Content) -> Iterator[int]:
        """The blocks to write so that `present`, cut or extended to size, becomes `wanted`."""
        candidates = {*wanted.stored, *present.stored}
        for one, other in ((wanted, present), (present, wanted)):
            where = list(one.in_file)
            if one.node is not None and one.node is other.node:
                for first, end in other.in_file:
                    block_ranges.take(where, first, end)
            candidates.update(self._in_file(one, where))
        blocks = block_count(wanted.size)
        for number in sorted(candidates):
            name = wanted.stored.get(number)
            if number >= blocks or (
                name and name == present.stored.get(number) and wanted.size <= present.size
            ):
                continue
            data = self.block(wanted, number)
            if data != self.block(present, number)[: len(data)].ljust(len(data), b"\0"):
                yield number

    def read(self, version: Version, offset: int = 0, length: int | None = None) -> bytes:
        if version.kind == S_IFLNK:
            return version.meta.target[offset:][:length]
        content = self.content(version)
        end = content.size if length is None else min(content.size, offset + length)
        data = b"".join(self.block(content, number) for number in range(offset // BLOCK, block_count(end)))
        return data[offset % BLOCK :][: max(0, end - offset)]

    def same_contents(self, one: Version, other: Version) -> bool:
        """Whether the contents are equal. Returns False if either version cannot be read."""
        if one.kind != other.kind:
            return False
        if one.kind != S_IFREG:
            return one.kind == S_IFDIR or (one.meta.target, one.meta.rdev) == (
                other.meta.target,
                other.meta.rdev,
            )
        if one.meta.size != other.meta.size:
            return False
        try:
            return next(self.differing(self.content(one), self.content(other)), None) is None
        except Unavailable:
            return False

    def same(self, one: Version | None, other: Version | None) -> bool:
        """Whether contents, mode, owner and extended attributes are equal. Timestamps are ignored."""
        if one is None or other is None:
            return one is other
        return same_attributes(one.meta, other.meta) and self.same_contents(one, other)
