"""What each method accepts. docs/protocol.md explains them."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from cowfs.errors import CowfsError

LONGEST_LABEL = 1000
LONGEST_SEARCH = 10_000
LONGEST_PAGE = 4 << 20

Name = Annotated[str, Meta(max_length=200)]
Ref = Name | int
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class Params(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    progress: bool = False
    secrets: bool = False


class Begin(Params):
    label: str = ""
    session: Name = ""
    pid: Positive | None = None
    key: Name = ""
    env: Annotated[str, Meta(max_length=1000)] = ""
    logs: Annotated[list[str], Meta(max_length=20)] = []


class Step(Begin):
    paths: list[str] = []


class End(Params):
    session: Name = ""
    ref: Ref | None = None
    key: Name = ""
    label: str = ""  # the command takes these two flags as `begin` does
    pid: Positive | None = None


class Run(Params, kw_only=True):
    pid: Positive
    label: str = ""
    session: Name = ""
    uid: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    protect: list[str] = []


class Roots(Params):
    also: list[str] = []
    protect: list[str] = []


class Checkpoint(Params):
    name: Name | None = None
    delete: bool = False


class Whoami(Params):
    pid: Positive | None = None


class Log(Params):
    paths: list[str] = []
    n: Count = 20
    steps: bool = False
    session: Name | None = None
    before: Count | None = None
    search: Annotated[str, Meta(min_length=1, max_length=LONGEST_SEARCH)] | None = None
    patch: bool = False
    no_ignored: bool = False
    deleted: bool = False
    since: Name | float | None = None
    grep: Annotated[str, Meta(min_length=1, max_length=LONGEST_LABEL)] | None = None
    name: Annotated[str, Meta(min_length=1, max_length=LONGEST_LABEL)] | None = None


class Page(Params):
    fold: bool = False
    offset: Count = 0
    limit: Count | None = None


class Show(Page):
    fork: Name | None = None
    ref: Ref | None = None
    paths: list[str] = []
    session: Name | None = None
    no_ignored: bool = False
    mark_ignored: bool = False
    fold_more: bool = False
    only_copies: bool = True
    mark_rebuildable: bool = False
    search: Annotated[str, Meta(min_length=1, max_length=LONGEST_SEARCH)] | None = None


class OfFile(Page):
    path: str = ""
    paths: list[str] = []


class Versions(OfFile):
    ref: Ref | None = None
    after: bool = True


class Blame(OfFile):
    ref: Ref | None = None
    after: bool = True


class Patch(Page):
    binary: bool = True
    stat: bool = False
    hunks: bool = False
    max_bytes: Count | None = None


class Diff(Patch):
    fork: Name | None = None
    ref: Ref | None = None
    paths: list[str] = []
    session: Name | None = None
    no_ignored: bool = False
    mark_ignored: bool = False
    contents: bool = False
    names: bool = False
    no_undone: bool = False


class Read(Params):
    offset: Count = 0
    length: Annotated[int, Meta(ge=0, le=LONGEST_PAGE)] = LONGEST_PAGE


class Cat(Read, kw_only=True):
    ref: Ref
    path: str = ""
    paths: list[str] = []
    after: bool = False


class StateOpen(Params):
    ref: Ref | None = None
    after: bool = False
    assess: bool = False


class OfState(Params, kw_only=True):
    key: Name
    point: Count
    when: Count


class StateFind(OfState, kw_only=True):
    paths: list[str]
    names: bool = False


class StateRead(OfState, kw_only=True):
    paths: list[str]
    offset: Count = 0
    length: Count = LONGEST_PAGE


class Between(Params):
    good: Ref | None = None
    bad: Ref | None = None


class Stale(Params):
    session: Name = ""
    limit: Count = 20


class Restoring(Patch):
    dry_run: bool = False
    patch: bool = False
    merge: bool = False
    skip_conflicts: bool = False
    force: bool = False
    even_if_busy: bool = False
    keep_times: bool = False
    expect: Name | None = None
    agent: Name = ""


class Undo(Restoring):
    ref: Ref | None = None
    refs: list[Ref] | None = None
    paths: list[str] = []
    count: Positive | None = None
    steps: Positive | None = None
    session: Name | None = None
    directory: str = ""  # the caller's current directory, which selects a git worktree
    hunk: list[Positive] = []
    newest: bool = False  # take back the newest change to each of `paths`, whoever made it


class Restore(Restoring, kw_only=True):
    ref: Ref
    exact: bool = False
    after: bool = False
    paths: list[str] = []


class Redo(Restoring):
    keep_brought_back: bool = False  # pass over restores of single quarantine entries
    all: bool = False
    session: Name | None = None
    directory: str = ""


class Adopt(Restoring, kw_only=True):
    name: Name
    paths: list[str] = []
    session: Name | None = None


class QuarantineList(Page):
    session: Name | None = None


class QuarantineCat(Read, kw_only=True):
    id: Name


class QuarantineRestore(Restoring, kw_only=True):
    id: Name


class Purge(Params):
    ids: list[Name] | None = None
    session: Name | None = None
    all: bool = False


class Installation(msgspec.Struct):
    python: str
    environment: str
    interpreter: str
    path: list[str]


class Restart(Params):
    flags: dict[str, Any] = {}
    variables: dict[str, str] = {}
    installation: Installation | None = None


class Keep(Params):
    settings: dict[str, Any] = {}


class Unmount(Params):
    force: bool = False
    if_unused: bool = False


Parsed = TypeVar("Parsed", bound=Params)
_TEXT = ("label", "session", "key", "name", "agent")


def parse(kind: type[Parsed], method: str, given: dict[str, Any]) -> Parsed:
    params = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in _TEXT:
        if isinstance(value := params.get(name), str):
            # Records are UTF-8, which a lone surrogate from a command line is not.
            params[name] = value[:LONGEST_LABEL].encode(errors="backslashreplace").decode()
    try:
        return msgspec.convert(params, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        unlisted = ("progress",) if issubclass(kind, Patch) else Params.__struct_fields__
        accepted = (
            ", ".join(name for name in kind.__struct_fields__ if name not in unlisted) or "no parameters"
        )
        raise CowfsError(
            "usage", f"bad parameters for {method}: {error}", f"{method} takes {accepted}"
        ) from None
