"""What a restore has to say about a path: a conflict, a failure, a path that stays changed, or a note.

Code decides by a problem's `code`. Its `message` is only shown, so it may be reworded freely.
"""

from enum import StrEnum, auto
from typing import NamedTuple


class Code(StrEnum):
    """Why a path is in a report."""

    # Later work is in the way.
    CHANGED_SINCE = auto()
    NAME_TAKEN = auto()
    DIRECTORY_GONE = auto()
    DIRECTORY_NOT_EMPTY = auto()
    DIRECTORY_CYCLE = auto()

    # The machine's present state is in the way.
    LOCKED = auto()
    IN_USE = auto()
    MOUNT_POINT = auto()
    ROOT_GONE = auto()
    OTHER_USER = auto()
    SYSTEM_ERROR = auto()

    # The history does not have what is needed.
    UNAVAILABLE = auto()
    NOT_RECORDED = auto()
    OUTSIDE_WORKSPACE = auto()

    # cowfs leaves the path alone on purpose.
    UNIT_STAYS = auto()
    IGNORED_BY_GIT = auto()
    CACHE_STAYS = auto()
    NEVER_REWOUND = auto()

    # The path is restored, with something that the user should know.
    MERGED = auto()
    NOT_MERGED = auto()
    OWNER_NOT_RESTORED = auto()
    NOT_SYNCED = auto()


class Problem(NamedTuple):
    """One line of a restore's report."""

    path: bytes
    code: Code
    message: str

    @classmethod
    def from_error(cls, path: bytes, error: Exception) -> "Problem":
        if isinstance(error, OSError):
            return cls(path, Code.SYSTEM_ERROR, error.strerror or str(error))
        return cls(path, Code.UNAVAILABLE, str(error))
