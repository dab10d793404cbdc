"""The results of checkout, exec, bisect and commit, and of the `state` methods behind them."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from cowfs.protocol.api import FileDiff, Folded, Outcome, Problem

OLDER_THAN_THE_HISTORY = "older than the history"  # the `why` of a blamed line


class Service(Protocol):
    """The part of `Client` that cowfs.past uses. That package lies below the client, and cannot import it."""

    directory: str
    store: str | None

    def call(self, method: str, params: Mapping[str, object] | None = None) -> Any: ...


class Checkout(TypedDict):
    outcome: Outcome  # partial where there are gaps
    state: str  # "before 7", "after 7.2", or the name of a checkpoint or a time
    directory: str  # the copy of the workspace
    files: int
    gaps: list[Problem]  # every path that is not as it was
    environments: list[str]  # the virtual environments in the copy that still lead to the workspace


class Executed(TypedDict):
    status: int  # 128 + N for signal N; 126 or 127, with `error`, where it could not be started
    state: str
    gaps: list[Problem]  # those that were known beforehand, and those that the command met
    error: NotRequired[dict[str, str]]


class Trial(TypedDict):
    state: str
    label: str
    left: int  # how many candidate steps were left before this trial
    status: int | None  # these two are None until it has ended
    verdict: Literal["good", "bad", "skip"] | None
    gaps: list[Problem]
    error: NotRequired[str]


class Bisected(TypedDict):
    outcome: Outcome  # partial with several suspects, or with gaps
    ref: str | None  # the first step or restore after which the command fails
    label: str
    session: str
    suspects: list[str]  # several where the states between them were skipped
    alongside: list[str]  # steps that had made some of their changes by then
    files: list[FileDiff]  # the first few of its diffstat
    folded: list[Folded]
    total: int
    undo: str | None  # the command
    runs: int
    trials: list[Trial]
    gaps: list[Problem]  # that the command met in the last good state or the first bad one


class Committed(TypedDict):
    outcome: Outcome
    ref: int | str
    commit: str | None
    branch: str | None
    message: str
    paths: list[str]
    conflicts: list[Problem]
    # With conflicts: they are with HEAD, with the index, or changes by an agent to what git runs.
    cause: NotRequired[Literal["head", "index", "programs"]]
    left_out: list[Problem]  # ignored files aside
    passed_over: list[Problem]  # files that git has been told to overlook


class StateView(TypedDict):
    """Identifies an open past state in later calls. It stays valid across a restart of the daemon."""

    key: str
    point: int
    when: int


class StateRoot(TypedDict):
    name: str  # "" for the workspace
    path: str
    underneath: str  # a path to the real directory, good if its device and inode are `identity`
    identity: list[int]


class OpenState(TypedDict):
    view: StateView
    title: str
    settled: int  # a file with an earlier ctime has not changed since this state
    roots: list[StateRoot]
    attached_roots: list[str]  # paths that lead elsewhere than the disk says
    pins: str  # a read lock on this file's byte at `point` keeps the state from being evicted
    was_unmounted: bool  # at some time since this state
    gaps: list[Problem]


class LiveFile(TypedDict):
    path: str
    ino: int
    ctime: int


class StateEntry(TypedDict):
    stat: list[int]  # the fields of `state.Stat`
    target: str
    xattrs: dict[str, str]  # base64
    doubt: str  # why it may not be as it was
    is_lost: bool
    live: LiveFile | None  # where its bytes or its other names still are
    changed: list[str]  # of a directory, the names that came or went since
    names: NotRequired[list[str]]


class StateEntries(TypedDict):
    entries: list[StateEntry | None]


class StatePiece(TypedDict):
    blocks: list[tuple[int, str]]  # each offset, with its bytes in base64; the rest is zeros
    next: int | None  # the offset to go on from
    error: str


class StatePieces(TypedDict):
    pieces: list[StatePiece]


class Candidate(TypedDict):
    ref: str
    label: str
    session: str
    first: int  # the places of its first and last change in the order of all
    last: int


class Between(TypedDict):
    steps: list[Candidate]
