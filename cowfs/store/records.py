"""The records of store format 3. Fields are encoded by position, so add new ones only at the end, with
defaults.

An object is a file or directory that history tracks, and an oid is its id. A seq is the sequence number of a
change, and a point is a moment in the history. All three come from one counter, the store's clock. An edit
run is one step's consecutive changes to one object.
"""

import os
import zlib
from collections.abc import Iterator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

from cowfs.errors import CowfsError
from cowfs.store.reasons import Reason

FORMAT = 3
ROOT = 1
FIRST_IMAGINED_ID = 2**62  # Object ids from here on exist only while a fork is adopted, and are never stored.
SPARE_PREFIX = b".cowfs-"  # begins the temporary names that a restore uses
BLOCK = 64 * 1024
HASH_SIZE = 16
TARGETS_RECORDED = 20  # the most REFs in a restore's `targets`

Place = tuple[int, bytes]  # a directory's object id, and a name in it
StepId = tuple[int, int]  # a turn's id (negative for a restore), and the step's number in it
Xattrs = dict[bytes, bytes]

_EARLIEST, _LATEST = -(2**63), 2**64 - 1


class Meta(msgspec.Struct, array_like=True, gc=False):
    """A file's metadata at one moment. Times are in nanoseconds."""

    mode: int
    uid: int
    gid: int
    size: int
    mtime: int
    ctime: int
    ino: int
    nlink: int
    rdev: int
    sparse: bool
    xattrs: Xattrs | None  # None where they were not read
    target: bytes


class LeftAs(NamedTuple):
    """The part of an `os.stat_result` that a record keeps. The first seven fields are in its order."""

    st_mode: int
    st_ino: int
    st_dev: int
    st_nlink: int
    st_uid: int
    st_gid: int
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    st_blocks: int
    st_rdev: int


Stat = os.stat_result | LeftAs


def mtime_of(info: Stat) -> int:
    return min(max(info.st_mtime_ns, _EARLIEST), _LATEST)


def meta_of(info: Stat, xattrs: Xattrs | None, target: bytes = b"") -> Meta:
    mtime = info.st_mtime_ns
    if not _EARLIEST <= mtime <= _LATEST:
        mtime = mtime_of(info)
    mode, ino, _, nlink, uid, gid, size = info[:7]
    sparse = info.st_blocks * 512 < size
    return Meta(
        mode, uid, gid, size, mtime, info.st_ctime_ns, ino, nlink, info.st_rdev, sparse, xattrs, target
    )


def block_count(size: int) -> int:
    return -(-size // BLOCK)


class Extent(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Saved contents: the blocks from `first` up to `end`.

    A block that is in none of the runs is all zeros.
    """

    first: int
    end: int
    runs: list[tuple[int, bytes]]  # a block number, and the hashes of the blocks from there on
    is_held: bool = False  # the blocks are in a held file, and not yet in `runs`; see held.py

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        for start, hashes in self.runs:
            for offset in range(0, len(hashes), HASH_SIZE):
                yield start + offset // HASH_SIZE, hashes[offset : offset + HASH_SIZE]


class Change(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one object was just before one operation, written before the operation runs."""

    seq: int
    step: StepId
    oid: int
    previous: int  # the seq of this object's change before, or 0; filled in by index.py
    kind: int  # S_IFMT
    before: Meta | None  # None where the operation creates the object
    unlinked: Place | None
    linked: Place | None
    before_blocks: Extent | None = None  # the blocks that this operation destroys
    why_unsaved: Reason = Reason.NONE  # If set, `before_blocks` only says which blocks are not kept.
    continues: bool = False  # nobody else touched the object since `previous`
    joined: bool = False  # part of the same operation as the change just before it
    wrote: bool = False  # the contents changed, here or earlier in this edit run
    directory_mtimes: dict[int, int] | None = None  # of directories that this step touches first here
    after: Meta | None = None  # set on the last change of an edit run, unless the object is gone
    after_blocks: Extent | None = None  # with `after`, for small files
    is_return: bool = False  # it makes the object by moving back the inode that `previous` held


class Object(msgspec.Struct, array_like=True, gc=False):
    """A file or directory that history knows of. It keeps its id when a restore brings it back."""

    names: list[Place]
    last: int = 0  # the seq of its newest change
    last_place: Place | None = None  # where it was last unlinked
    # The size and mtime of contents that an agent wrote, once the record of that write has been evicted.
    left_by_agent: tuple[int, int] | None = None
    was_secret: bool = False  # for a reason that no record shows: an evicted name, or its origin in a fork

    def remember_place(self, place: Place) -> None:
        """Sets `last_place`. A restore's temporary name does not replace a real one, because a directory may
        be restored under this name.
        """
        if self.last_place is None or not place[1].startswith(SPARE_PREFIX):
            self.last_place = place


class Summary(msgspec.Struct, array_like=True):
    """Cached counts of what a turn or step changed, and how much of that can be undone."""

    added: int
    modified: int
    deleted: int
    coverage: Literal["full", "partial", "none"]
    changed: bool


class Gap(msgspec.Struct, array_like=True):
    """The changes that went unrecorded for one reason: how many, and the first few paths."""

    count: int
    paths: list[bytes]


# For reports. A key is a sentence only for a passing failure, such as a file that cannot be read just now.
Gaps = dict[Reason | str, Gap]


class Refused(msgspec.Struct, array_like=True):
    """An operation that the gate refused, and how often it was tried."""

    path: bytes
    operation: str
    cause: Literal["protected", "cowfs", "locked"]
    process: str  # the process that holds the lock, if the cause is "locked"
    count: int = 1


class Step(msgspec.Struct, array_like=True):
    """A part of a turn, usually one tool call."""

    id: StepId
    label: str
    key: str
    started: float
    point: int  # the clock when it opened
    ended: float | None = None
    first: int = 0  # the seqs of its first and last change, once it has ended
    last: int = 0
    undone: bool = False
    gaps: dict[Reason, Gap] = {}
    summary: Summary | None = None
    refused: list[Refused] = []
    # In an unmarked turn: each time that another program began to write, the next seq and its name.
    # The name is "" from a change whose program is not known.
    writers: list[tuple[int, str]] = []


class Attempt(msgspec.Struct, array_like=True):
    """What a restore did with the steps that it undid only in part."""

    steps: list[StepId]
    took_some: bool
    left: set[int] | None = None  # it tried everything, and these objects remain
    taken: set[int] = set()  # or it was asked for some paths, and took back these
    hunks: list[bytes] = []  # or for some hunks: the `partial_undos.hunk_id` of each


class Goal(msgspec.Struct, array_like=True):
    """The point to which a restore returns the whole workspace, and the options that bear on the result."""

    point: int
    keep_times: bool
    exact: bool
    force: bool
    never_rewound: list[str]


class Turn(msgspec.Struct, array_like=True):
    """A turn or, with a negative id, a restore."""

    id: int
    kind: Literal["marked", "run", "unmarked", "undo", "restore", "redo", "rollback"]
    label: str
    session: str
    key: str
    uid: int
    started: float
    point: int
    ended: float | None = None
    expired: bool = False  # evicted, but some of its changes are still needed by a checkpoint
    summary: Summary | None = None
    within: str = ""  # the session of the `run` that it was marked inside
    after_turn: int = 0  # the newest turn when this began. The fields from here to `attempt` are for restores
    agent: str = ""
    flipped: list[tuple[StepId, bool]] = []  # each step whose `undone` it set, with the value before
    outcome: Literal["done", "partial", "interrupted"] = "done"
    interrupted_kind: str = ""  # its `kind`, before it became part of a rollback
    targets: list[str] = []  # the first few REFs that it took back
    attempt: Attempt | None = None
    protect: list[Any] = []  # the patterns that a `run` added, while it lasts: bytes, or str before format 3
    stranded: list[bytes] = []  # of an interrupted restore, the first few paths that could not be taken back
    # For an agent's background work, which is an unmarked turn: the turn that started the process.
    started_by: int = 0
    programs: list[str] = []  # the first few that wrote in an unmarked turn
    announces_tools: bool = False  # its harness marks a step for each tool call, so none runs between them
    reached: Goal | None = None  # for a restore that left nothing undone; see restore/resets.py
    end_point: int = 0  # with `reached`, the clock once all its changes were made
    adopts: str = ""  # the fork whose changes this turn applied
    misses_roots: bool = False  # the history has a further root that the mount did not serve to this turn

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether cowfs itself makes the changes, and rolls them back if it is interrupted."""
        return self.id < 0 or bool(self.adopts)


class Checkpoint(msgspec.Struct, array_like=True):
    """A named point in the history. Eviction keeps what is needed to restore a pinned one."""

    name: str
    time: float
    point: int
    after_turn: int
    pinned: bool
    uid: int


class StoreState(msgspec.Struct, array_like=True):
    """The store's counters and the other values that exist once per store."""

    identity: tuple[int, int]  # the workspace's inode number and birth time
    workspace: bytes
    clock: int = ROOT + 1  # object ids and seqs come from this one counter
    next_turn: int = 1
    next_restore: int = 1
    turns: int = 0
    ever_marked: bool = False
    open: list[int] = []
    sealed: int = 0  # every edit run before this seq has its `after`
    expired_before: int = 0  # a point before this one can be restored only if it is pinned
    garbage: int = 0  # roughly how many bytes eviction has freed since the last sweep of chunks
    machine: str = ""  # the boot and the disk on which turns were last opened
    heartbeat: int = 0
    power_cuts: list[int] = []  # the last heartbeat before each
    interrupted: list[int] = []  # restores that were cut short and taken back, until someone has been told
    mounted_at: int = 0
    unmounted_at: int = 0  # 0 while mounted, and after a daemon's death until the store is next opened
    mounted_identity: tuple[int, int] = (0, 0)
    is_between_runs: bool = False  # the last mount was made by `run`, and went with its last user
    harness_logs: list[bytes] = []  # the paths at which harnesses have said that they keep their own state


class Unmounted(msgspec.Struct, array_like=True):
    """A span of time in which nothing was recorded."""

    start: int
    end: int | None
    point: int  # the clock at its end
    after_turn: int
    is_copy: bool  # another directory had this history when it began, so ctimes say nothing
    is_between_runs: bool = False  # it is expected, so `log` does not list it


class Loss(msgspec.Struct, array_like=True):
    """Damage that was found and removed from the store.

    The record stays until `gc`, so that `check` reports it.
    """

    what: str
    start: bytes = b""  # entries with start <= key < stop may have gone with it
    stop: bytes = b""
    is_tail: bool = False  # only the newest history was lost, and what is left is consistent
    mended: bool = False  # the remaining records have been made consistent again


Record = TypeVar("Record")
_encode = msgspec.msgpack.Encoder().encode


def encode(record: object) -> bytes:
    body = _encode(record)
    return zlib.crc32(body).to_bytes(4) + body


def damaged(what: str) -> CowfsError:
    return CowfsError(
        "store_damaged",
        f"the store is damaged: {what}",
        "`cowfs check` names what is lost; the rest is usable",
    )


class Decoder(Generic[Record]):
    """Decodes one type of record. Raises `damaged` if the checksum or the layout is wrong."""

    def __init__(self, kind: type[Record]) -> None:
        self._name = kind.__name__.lower()
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def __call__(self, value: bytes) -> Record:
        body = value[4:]
        if zlib.crc32(body).to_bytes(4) != value[:4]:
            raise damaged(f"a {self._name} record fails its checksum")
        try:
            return self._decode(body)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise damaged(f"a {self._name} record cannot be read ({error})") from None
