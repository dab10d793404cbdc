"""What each path in a git directory is for. See gitrepository-layout(5)."""

import re
from enum import Enum, auto


class Role(Enum):
    """The purpose of a path in a git directory, which decides how a restore treats it."""

    OBJECT = auto()  # named after its contents, so keeping it does no harm
    OBJECT_FOLDER = auto()
    CATALOGUE = auto()  # lists objects, so it is valid only with the same set of objects
    REF = auto()  # holds the values of refs
    LOG = auto()
    CHECKOUT = auto()  # a work tree's index, and the state of a merge or rebase in it
    SETTING = auto()
    LOCK = auto()
    OTHER = auto()


_WORKTREE = re.compile(rb"worktrees/[^/]+(?:/|$)")
_ROLES = [
    (role, re.compile(pattern, re.DOTALL))
    for role, pattern in (
        (Role.LOCK, rb"(?!hooks/|annex/objects/).*\.lock"),
        (Role.OBJECT, rb"objects/[0-9a-f]{2}/[0-9a-f]{38,62}|sharedindex\.[0-9a-f]+"),
        (Role.OBJECT, rb"objects/pack/[^/]+\.(pack|idx|rev|mtimes|promisor)|lfs/objects/.*/[0-9a-f]{64}"),
        (Role.OBJECT_FOLDER, rb"objects(/([0-9a-f]{2}|pack|info))?|lfs(/objects(/[0-9a-f]{2})*)?"),
        # git-annex keeps each object in a directory of the same name, beneath two that are hashes of it.
        (Role.OBJECT, rb"annex/objects/\w+/\w+/([^/]+)/\1"),
        (Role.OBJECT_FOLDER, rb"annex(/objects(/[^/]+){0,3})?"),
        (Role.CATALOGUE, rb"objects/(info/.+|pack/(multi-pack-index.*|[^/]+\.bitmap))|shallow|info/grafts"),
        (Role.OTHER, rb"FETCH_HEAD"),
        (Role.CHECKOUT, rb"index|MERGE_\w+|SQUASH_MSG|BISECT_(?!HEAD)\w+|info/sparse-checkout"),
        (Role.CHECKOUT, rb"(rebase-merge|rebase-apply|sequencer)(/.*)?"),
        (Role.REF, rb"([A-Z_]+_)?HEAD|AUTO_MERGE|packed-refs|(refs|reftable)(/.*)?"),
        (Role.LOG, rb"logs(/.*)?"),
        (Role.SETTING, rb"config(\.worktree)?|description|hooks(/.*)?|info/(exclude|attributes)"),
    )
]


def split_worktree(path: bytes) -> tuple[bytes, bytes]:
    """Splits a path into its worktree's prefix and the rest.

    A linked worktree keeps its own HEAD and index under `worktrees/NAME/`. The main worktree's prefix is
    empty.
    """
    match = _WORKTREE.match(path)
    return (match[0].rstrip(b"/") + b"/", path[match.end() :]) if match else (b"", path)


def role_of(path: bytes) -> Role:
    worktree, rest = split_worktree(path)
    role = next((role for role, pattern in _ROLES if pattern.fullmatch(rest)), Role.OTHER)
    is_link = worktree and rest in (b"", b"gitdir", b"commondir", b"locked")
    return Role.CHECKOUT if is_link else role


def is_shared(ref: bytes) -> bool:
    """Whether all worktrees share the ref. Each has its own HEAD and `refs/bisect/`, for example."""
    return ref.startswith(b"refs/") and not ref.startswith(
        (b"refs/bisect/", b"refs/worktree/", b"refs/rewritten/")
    )


def log_path(ref: bytes) -> bytes:
    worktree, name = split_worktree(ref)
    return worktree + b"logs/" + name


def ref_of_log(path: bytes) -> bytes:
    worktree, name = split_worktree(path)
    return worktree + name.removeprefix(b"logs/")
