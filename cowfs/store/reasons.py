"""Why a change went unrecorded, or why a file's earlier contents are not in the store.

Records store a reason's code and the program compares codes, so the sentences that users see can be reworded.
"""

import enum


class Reason(enum.Enum):
    """The value is the stored code, which must never change. `str` gives the sentence for users."""

    NONE = ""  # Nothing is missing. This is the only member that is false.
    UNKNOWN = "unknown"

    # The user's settings leave it out.
    EXCLUDED = "excluded"
    SECRET = "secret"
    TOO_LARGE = "too_large"

    # cowfs could not record it.
    STORE_FULL = "store_full"
    NAMELESS = "nameless"
    POWER_CUT = "power_cut"
    OTHER_MOUNT = "other_mount"
    OTHER_MOUNT_UNSEARCHED = "other_mount_unsearched"
    THROUGH_SYMLINK = "through_symlink"
    THROUGH_SYMLINK_UNSEARCHED = "through_symlink_unsearched"

    # It was saved, and later removed on purpose.
    EXPIRED = "expired"
    REBUILDABLE_EXPIRED = "rebuildable_expired"
    RELEASED = "released"
    ERASED = "erased"
    PURGED = "purged"

    # It was saved, and the store was then damaged.
    MISSING = "missing"
    ALTERED = "altered"
    RECORD_LOST = "record_lost"
    RECORDS_LOST = "records_lost"

    def __bool__(self) -> bool:
        return bool(self._value_)

    def __str__(self) -> str:
        return _SENTENCES[self]

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        """Migrates old records as they are read: msgspec calls this for a stored value that is no code."""
        return _STORED_BEFORE_FORMAT_3.get(value, cls.UNKNOWN)


# These lower a turn's coverage, but name no change that a restore is known to leave in place.
UNCERTAIN = frozenset({Reason.POWER_CUT, Reason.OTHER_MOUNT_UNSEARCHED, Reason.THROUGH_SYMLINK_UNSEARCHED})

_SENTENCES = {
    Reason.NONE: "",
    Reason.UNKNOWN: "it was not saved, for a reason that this version of cowfs does not know",
    Reason.EXCLUDED: "excluded by a pattern",
    Reason.SECRET: "its name looks secret, and secret_contents is skip",
    Reason.TOO_LARGE: "larger than max_file_size",
    Reason.STORE_FULL: "written while the store's disk was full",
    Reason.NAMELESS: "changed through a descriptor whose name is unknown",
    Reason.POWER_CUT: "the machine stopped during this turn; changes of its last second may be unrecorded",
    Reason.OTHER_MOUNT: "written under another mount inside the workspace, where nothing is recorded",
    Reason.OTHER_MOUNT_UNSEARCHED: (
        "another mount lies inside the workspace; any writes under it are not recorded"
    ),
    Reason.THROUGH_SYMLINK: (
        "changed behind a symlink that leads out of the workspace; `--also` would record its target"
    ),
    Reason.THROUGH_SYMLINK_UNSEARCHED: (
        "a symlink leads out of the workspace; any writes through it are not recorded"
    ),
    Reason.EXPIRED: "its pre-image has expired",
    Reason.REBUILDABLE_EXPIRED: "its pre-image has expired, as a tool can make it again",
    Reason.RELEASED: "its pre-image has expired, as you deleted it when the disk was nearly full",
    Reason.ERASED: "it was erased from the history",
    Reason.PURGED: "it was purged from the quarantine",
    Reason.MISSING: "its saved contents are missing from the store",
    Reason.ALTERED: "its saved contents were altered in the store",
    Reason.RECORD_LOST: "its record in the store was damaged",
    Reason.RECORDS_LOST: "the store was damaged, and records of this work may be lost",
}

# Formats 1 and 2 stored these sentences in place of codes. They describe data on disk, so never reword them.
_STORED_BEFORE_FORMAT_3: dict[object, Reason] = {
    "excluded by a pattern": Reason.EXCLUDED,
    "its name looks secret, and secret_contents is skip": Reason.SECRET,
    "larger than max_file_size": Reason.TOO_LARGE,
    "written while the store's disk was full": Reason.STORE_FULL,
    "changed through a descriptor whose name is unknown": Reason.NAMELESS,
    "the machine stopped during this turn; changes of its last second may be unrecorded": Reason.POWER_CUT,
    "written under another mount inside the workspace, where nothing is recorded": Reason.OTHER_MOUNT,
    "another mount lies inside the workspace; any writes under it are not recorded": (
        Reason.OTHER_MOUNT_UNSEARCHED
    ),
    "its pre-image has expired": Reason.EXPIRED,
    "it was purged from the quarantine": Reason.PURGED,
    "its saved contents are missing from the store": Reason.MISSING,
    "its saved contents were altered in the store": Reason.ALTERED,
    "its record in the store was damaged": Reason.RECORD_LOST,
    "the store was damaged, and records of this work may be lost": Reason.RECORDS_LOST,
}
