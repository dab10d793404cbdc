"""The objects that the service returns, on the socket, from `Client` and with `--json`.

Paths are relative to the workspace. Bytes that are not UTF-8 appear as lone surrogates, as
`os.fsdecode` gives them. Times are seconds since the epoch. An object is `masked` where credentials were
taken out of its label, as they are unless the call passed `secrets`.
"""

from typing import Any, Literal, NotRequired, TypedDict

Coverage = Literal["full", "partial", "none"]
Kind = Literal["added", "modified", "deleted", "renamed", "metadata"]
FileType = Literal["file", "directory", "symlink", "special"]
Action = Literal["undo", "restore", "redo", "adopt"]
Outcome = Literal["done", "nothing", "planned", "conflict", "partial"]
RestoreOutcome = Literal["done", "partial", "interrupted", "running"]


class Counts(TypedDict):
    """Renames and changes of metadata count as modified."""

    added: int
    modified: int
    deleted: int


class Gap(TypedDict):
    reason: str
    count: int
    paths: list[str]  # the first few


class Problem(TypedDict):
    path: str
    reason: str


class GitCommit(TypedDict):
    id: str
    subject: str
    masked: NotRequired[bool]
    dropped: bool  # true if the ref loses this commit, false if it gains it


class GitEvent(TypedDict):
    """What a turn did to one ref or, in a report, what the restore does to it."""

    repository: str  # the git directory: ".git"
    ref: str  # "refs/heads/feat", "refs/stash", "HEAD"
    kind: Literal["created", "deleted", "moved", "stays", "rescued"]
    old: str | None  # an object id, or for a symbolic ref another ref
    new: str | None
    added: int | None  # commits, or entries of the stash; None where they were not counted
    dropped: int | None
    commits: list[GitCommit]  # the first few of those
    text: str  # "branch feat: deleted, back at 15608ed"
    command: NotRequired[str]  # makes a branch of rescued commits


class Holder(TypedDict):
    pid: int
    command: str


class Unit(TypedDict):
    """Files that a restore takes together or not at all."""

    # "sqlite", "duckdb", "postgresql", "mysql", "mongodb", "redis", "leveldb", "lmdb", "jj" or "mercurial"
    kind: str
    title: str  # "SQLite database"
    path: str  # its main file or its directory
    paths: list[str]  # the first few of its files that changed
    goes_back: bool
    holders: list[Holder]  # the processes that have it open


Change = TypedDict(
    "Change",
    {
        "path": str,
        "kind": Kind,
        "type": FileType,
        "old_type": NotRequired[FileType],  # in `show`, where the path held another type of file before
        "from": NotRequired[str],
        "old_size": NotRequired[int],
        "new_size": NotRequired[int],
        "old_mode": NotRequired[str],  # the permission bits, in octal: "644", "4755"
        "new_mode": NotRequired[str],
        "edited": NotRequired[bool],  # renamed, and its contents changed too
        "replaced": NotRequired[bool],  # it was renamed over another file
        "ignored": NotRequired[bool],  # by git; only with `mark_ignored`
        "rebuildable": NotRequired[bool],  # in a cache or dependency tree; only with `mark_rebuildable`
        "secret": NotRequired[bool],
        "undone": NotRequired[bool],  # in `show` of work that is partly undone
    },
)


class Refusal(TypedDict):
    """A change that cowfs did not let through."""

    path: str
    operation: str  # "write", "create", "remove", "rename", "link" or "change attributes"
    cause: Literal["protected", "cowfs", "locked"]
    reason: str
    count: int


class Meanwhile(TypedDict):
    """What one other program changed while an agent's command ran. An undo of that command leaves it."""

    during: str  # the agent's turn or step
    ref: str  # the unmarked turn, or its steps, that holds these changes
    program: str  # "" where it is not known
    paths: list[str]  # the first few; a database is listed once for all its files
    total: int
    databases: list[str]
    command: str  # the command that undoes them


class Running(TypedDict):
    """A process that undone work started, and that may write again."""

    pid: int
    command: str
    turn: int


class Writers(TypedDict, total=False):
    """Who made an unmarked turn."""

    programs: list[str]  # the first few
    started_by: int  # of an agent's background work: the turn that started the process


class Step(TypedDict):
    id: str  # "7.2"
    turn: int
    label: str
    masked: NotRequired[bool]
    key: str
    session: str
    started: float
    ended: float | None
    undone: bool
    partly_undone: NotRequired[bool]
    counts: NotRequired[Counts]  # in `log` and `show`
    patch: NotRequired[str]


class Turn(Writers):
    id: int
    label: str
    masked: NotRequired[bool]
    key: str
    session: str  # "" for changes from outside any session
    marked: bool
    started: float
    ended: float | None
    undone: bool
    partly_undone: NotRequired[bool]
    counts: NotRequired[Counts]  # these three in `log`
    coverage: NotRequired[Coverage]
    steps: NotRequired[list[Step]]
    paths: NotRequired[list[str]]  # in a `log` of paths: those, and what they were called in this turn
    patch: NotRequired[str]


class Run(TypedDict):
    id: int
    ref: str  # the turn, or the step where the command ran inside an open turn
    session: str


class Ended(TypedDict):
    id: int | None  # None where nothing was open
    ref: str | None
    refused: NotRequired[list[Refusal]]  # of a `run`, if there were any


class Checkpoint(TypedDict):
    name: str
    time: float
    after_turn: int
    pinned: bool  # given a name by its maker, so never evicted


class Restore(TypedDict):
    ref: str  # "r3"
    action: Action
    label: str
    masked: NotRequired[bool]
    session: str
    time: float
    agent: str  # the session of the model that asked for it, if one did
    after_turn: int
    undone: bool
    outcome: RestoreOutcome  # an interrupted one did nothing: it was taken back, or will be
    stranded: list[str]  # the first few paths that the rollback of an interrupted restore could not put back
    ended: float | None
    partly_undone: NotRequired[bool]


Unmounted = TypedDict("Unmounted", {"from": float, "to": float | None, "after_turn": int})


class ExpiredPath(TypedDict):
    path: str
    ref: str  # the newest turn or restore of which a version has expired
    time: float


class Log(TypedDict):
    turns: list[Turn]
    more: bool  # pass the last id as `before` for the next page
    restores: list[Restore]  # those that fall among these turns, newest first
    checkpoints: list[Checkpoint]  # all of them, newest first
    unmounted: list[Unmounted]  # the spans among these turns when nothing was recorded, newest first
    unsearched: NotRequired[list[Problem]]  # the first few files that a search could not read
    expired: NotRequired[list[ExpiredPath]]  # of the paths that were asked for


class OnlyCopy(TypedDict):
    """An original that was deleted or overwritten, and that git does not have."""

    path: str
    kind: Literal["deleted", "overwritten"]
    size: int


class Show(Writers):
    id: int | str  # 7, "7.2" or "r3"
    label: str
    masked: NotRequired[bool]
    session: str
    marked: bool
    started: float
    ended: float | None
    undone: bool
    partly_undone: NotRequired[bool]
    outcome: NotRequired[RestoreOutcome]  # of a restore
    coverage: Coverage
    gaps: list[Gap]
    counts: Counts
    steps: list[Step]
    changes: list[Change]  # sorted by path
    folded: list["Folded"]
    total: int  # changes before `offset` and `limit`
    unsearched: NotRequired[list[Problem]]  # with `search`: the first few files that it could not read
    refused: NotRequired[list[Refusal]]
    meanwhile: NotRequired[list[Meanwhile]]
    turns: NotRequired[list[int]]  # of a range, a session or the time since a point, oldest first
    git: NotRequired[list[GitEvent]]
    # What is at stake. These four are on the first page only.
    only_copies: NotRequired[list[OnlyCopy]]  # deleted files first; cut to `limit`, but not to fewer than 20
    only_copies_counts: NotRequired[dict[str, int]]  # by kind
    dropped_commits: NotRequired[list[GitEvent]]  # those of `git` that lose work
    git_settings: NotRequired[list[str]]  # the hooks and config files that changed


class Folded(TypedDict):
    """A `.git` or a dependency tree, left out of `changes` by `fold`."""

    path: str
    counts: Counts
    is_file: NotRequired[bool]  # with `fold_more`, which also collapses single files


class Hunk(TypedDict):
    old_start: int
    old_lines: int
    new_start: int
    new_lines: int
    lines: list[str]  # each begins with " ", "-", "+" or, after a last line with no newline, a backslash
    undone: NotRequired[bool]  # it was taken back with `hunk`


FileDiff = TypedDict(
    "FileDiff",
    {
        "path": str,
        "kind": Kind,
        "from": NotRequired[str],
        "old_size": NotRequired[int],
        "new_size": NotRequired[int],
        "added": int,
        "removed": int,
        "binary": bool,
        "secret": NotRequired[bool],
        "omitted": NotRequired[str],  # why the patch lacks this file's contents
        "old_mode": NotRequired[str],  # the real ones, as in `Change`; a patch knows only 644 and 755
        "new_mode": NotRequired[str],
        "replaced": NotRequired[bool],  # renamed over another file, which is then the old side
        "to": NotRequired[str],  # on the name that such a file left
        "shared": NotRequired[str],  # why it holds someone else's changes too
        "ignored": NotRequired[bool],
        "hunks": NotRequired[list[Hunk]],  # with `hunks`
        "old_data": NotRequired[str],  # these four with `contents`; base64
        "new_data": NotRequired[str],
        "old_type": NotRequired[FileType],
        "new_type": NotRequired[FileType],
    },
)


class Diff(TypedDict):
    outcome: Literal["done", "partial"]  # partial where this page's patch lacks a change, or there are gaps
    gaps: list[Gap]  # changes that were not recorded
    id: int | str
    patch: str
    files: list[FileDiff]
    folded: list[Folded]
    total: int
    next: int | None  # the `offset` of the next page


class Author(TypedDict):
    ref: str | None  # a step or a restore
    label: str  # the step's, or else its turn's
    masked: NotRequired[bool]
    session: str
    time: float | None


class LineAuthor(Author):
    path: str  # what the file was called then
    why: NotRequired[str]  # why there is no `ref`


class BlamedLine(LineAuthor):
    number: int
    text: str


class Blame(TypedDict):
    path: str
    total: int
    lines: list[BlamedLine]


class FileVersion(Author):
    """`cat` reads it by `ref`, `path` and `after`. With no `ref` it is the file as it is now."""

    after: bool  # false if no step made this version; `ref` is then the step that replaced it
    path: str
    kind: Kind | Literal["unrecorded", "oldest"]
    size: int | None  # None where it was deleted


class Versions(TypedDict):
    path: str
    secret: bool
    versions: list[FileVersion]  # newest first
    more: bool


class Bytes(TypedDict):
    data: str  # base64
    size: int  # of the whole file
    eof: bool


class Target(Writers):
    ref: str
    label: str
    masked: NotRequired[bool]
    session: str
    agent: str  # for a restore, the session of the model that made it
    marked: bool
    paths: NotRequired[list[str]]  # in a dry run, the first few that an unmarked turn changed
    paths_total: NotRequired[
        int
    ]  # these two leave out `.git` and dependency trees, unless nothing else changed
    reason: NotRequired[str]  # in `passed_over`


class Report(TypedDict):
    """What an undo, restore or redo did or would do. A change's `kind` is what the restore does to it."""

    action: Action
    outcome: Outcome
    dry_run: bool
    ref: str | None  # "r3", once applied
    label: str
    masked: NotRequired[bool]
    session: str  # whose work it takes back
    targets: list[Target]
    changes: list[Change]
    folded: list[Folded]
    total: int
    counts: Counts
    conflicts: list[Problem]
    failures: list[Problem]
    left: list[Problem]  # what else stays changed, such as edits made while nothing was mounted
    passed_over: list[Target]  # newer work that a bare undo or redo did not take
    mounted: bool
    notes: list[Problem]  # directories and repositories left in place, merges, failed on_restore commands
    quarantined: list[str]  # cut to `limit`
    quarantined_total: int
    coverage: Coverage  # of the recording; `outcome` is that of the restore
    gaps: list[Gap]
    git: NotRequired[list[GitEvent]]
    units: NotRequired[list[Unit]]
    meanwhile: NotRequired[list[Meanwhile]]
    running: NotRequired[list[Running]]  # each is in `notes` too
    reached: NotRequired[str]  # of a restore to a time: the time whose state it gives, as a REF
    rebuild: NotRequired[list[str]]  # caches and dependency trees that stay, as their contents expired
    ways_out: NotRequired[list[str]]  # of "merge", "skip_conflicts" and "force", those that do no harm here
    plan: str  # of a dry run; pass it as `expect` to apply only this very plan
    patch: NotRequired[str]
    files: NotRequired[list[FileDiff]]
    next: NotRequired[int | None]  # the `offset` of the patch's next page


class QuarantineEntry(TypedDict):
    id: str
    path: str
    type: FileType
    size: int
    restore: str
    action: Action  # of that restore
    label: str  # of that restore
    masked: NotRequired[bool]
    turns: list[str]  # the first few REFs that it took back
    session: str  # that wrote the file; "" for a person
    put_back: bool  # an earlier restore had left it so
    time: float
    secret: bool


class Quarantine(TypedDict):
    entries: list[QuarantineEntry]
    total: int
    sessions: dict[str, int]  # entries per session, before any filter


class KeptEntry(TypedDict):
    """A quarantine entry that a purge did not erase."""

    id: str
    path: str
    checkpoint: str  # which needs it, or "" if a fork does
    fork: str  # whose base needs it, or ""


class BytesHolder(TypedDict):
    path: str  # of the entry that was erased
    ref: str  # the entry, checkpoint, turn or restore that has some of the same bytes
    reason: str


class Purged(TypedDict):
    purged: int
    still_held: list[str]  # the paths in `kept` and `holders`
    kept: list[KeptEntry]
    holders: list[BytesHolder]
    store_size: int


class Bypasser(TypedDict):
    pid: int
    command: str
    cwd: str


class Obstacle(TypedDict):
    """What a process holds underneath the mount, and programs inside cannot share."""

    kind: Literal["record_lock", "flock", "socket"]
    path: str
    pid: int
    command: str


class RootStatus(TypedDict):
    path: str  # absolute
    recorded: Literal["always", "run", "missing"]  # "run": only for the commands that `run` starts


class ServedRoot(TypedDict):
    path: str
    source: str  # where the mount serves it: bind this over `path`


class Roots(TypedDict):
    roots: list[ServedRoot]
    kept: list[str]  # mounts inside them, to bind back as they are
    read_only: list[str]  # cowfs's own directories inside them, to bind back read-only
    warnings: list[str]


QuotaState = Literal["met", "evicting", "exceeded"]
UsageKind = Literal[
    "originals", "checkpoints", "newest", "other_versions", "large_versions", "rebuildable", "records"
]


class Moment(TypedDict):
    ref: str
    time: float


class KeptOriginals(TypedDict):
    """Originals that one turn or restore destroyed."""

    path: str  # the file, or the directory that holds them all
    ref: str
    files: int
    size: int
    kept_until: float  # they are kept until then even if the store is over its quota


class Usage(TypedDict):
    oldest: Moment | None  # the oldest turn that is kept
    unbroken_since: Moment | None  # no turn after this one has expired
    bytes: dict[UsageKind, int]  # estimates, largest first
    expiring_next: list[KeptOriginals]
    largest: list[KeptOriginals]


class ExpiryNotice(TypedDict):
    """Any result may have one, as `expiry_notice`. Show it to the person, and then call `noticed`."""

    text: str
    through: int


class Status(TypedDict):
    mounted: bool
    recording: bool  # mounted, with room in the store
    state: Literal["mounted", "unmounted", "dead"]
    workspace: str
    pid: int | None
    store: str
    socket: str | None
    version: str
    accelerated: bool
    open_turns: list[Turn]
    turns: int
    store_size: int
    max_store_size: int
    quota: NotRequired[QuotaState]
    settings: dict[str, Any]
    bypassers: list[Bypasser]
    roots: list[RootStatus]
    obstacles: list[Obstacle]
    outlives_daemon: NotRequired[bool]  # a successor would take over if this daemon died
    restarts: NotRequired[int]  # how many successors have taken over since it was mounted
    requests: dict[str, int]  # served so far, by name, under the accelerator
    warnings: list[str]  # a full store, no accelerator, the watch limit, a quota held up by checkpoints


class Whoami(TypedDict):
    session: str | None
    turn: int | None
    bypasses: bool  # the process's current directory is underneath the mount


class Check(TypedDict):
    ok: bool
    records: int
    chunks: int
    problems: list["Damage"]


class Damage(TypedDict):
    ref: str
    path: str
    reason: str


class ErasedVersion(TypedDict):
    path: str
    ref: str  # the step or restore that saved it
    time: float
    size: int


class Erased(TypedDict):
    dry_run: bool
    versions: list[ErasedVersion]  # the newest thousand
    total: int
    size: int
    checkpoints: list[str]  # the named ones that lose a file
    still_held: list[Problem]  # other files of the history that have the same bytes, and copies in forks
    store_size: int


class Collected(TypedDict):
    evicted_turns: int
    expired_versions: NotRequired[int]
    size_before: int
    store_size: int


class Stale(TypedDict):
    """What restores changed since a session last asked."""

    restores: list[Restore]
    restored: list[str]
    removed: list[str]
    total: int
    rejected: NotRequired[list[FileDiff]]  # what each undo of single hunks did, as `hunks`
    git: NotRequired[list[GitEvent]]


class Event(TypedDict):
    event: Literal["begin", "step", "end", "checkpoint", "restore", "purge", "gc"]
    time: float
    ref: str | None
    label: str
    session: str


class Exported(TypedDict):
    workspace: str
    turns: int
    size: int
    whole: bool  # false where the store was damaged
    forks_left_out: list[str]


class Imported(TypedDict):
    workspace: str
    store: str
    exported_from: str
    turns: int
    files: int
    mismatches: list[Problem]  # the first few of those that --force accepted
    mismatches_total: int
    detached_roots: list[str]
