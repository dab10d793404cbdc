"""Recognises units: groups of files that are only valid together, such as a database and its log.

The kinds of unit are listed in `databases` and `repositories`. `cowfs.restore.units` plans their restores.
"""

from cowfs.units.databases import DIRECTORY_DATABASES, FILE_DATABASES
from cowfs.units.databases import SIZE_WITH_A_LOCK_FILE as SIZE_WITH_A_LOCK_FILE
from cowfs.units.databases import SQLITE as SQLITE
from cowfs.units.kind import Directory
from cowfs.units.kind import Kind as Kind
from cowfs.units.repositories import GIT as GIT
from cowfs.units.repositories import REPOSITORIES

_DIRECTORY_KINDS = (*REPOSITORIES, *DIRECTORY_DATABASES)
NAMES_WITH_A_LOCK_FILE = [names for kind in FILE_DATABASES if (names := kind.names_with_a_lock_file)]


def kind_of_directory(directory: Directory) -> Kind | None:
    """The kind of unit that the whole directory is, if any."""
    return next((kind for kind in _DIRECTORY_KINDS if kind.is_top(directory)), None)


def kinds_for_file(name: bytes, size: int) -> list[Kind]:
    """The kinds that a file of this name and size could belong to. `Kind.main_file` then decides."""
    return [kind for kind in FILE_DATABASES if kind.may_belong(name, size)]
