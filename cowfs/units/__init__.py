"""Units: files that only make sense together. Each kind has a module, and is known by its marker files."""

from cowfs.units.git import Git
from cowfs.units.jj import Jujutsu
from cowfs.units.kind import Directory
from cowfs.units.kind import Kind as Kind
from cowfs.units.leveldb import LevelDB
from cowfs.units.lmdb import LMDB
from cowfs.units.mercurial import Mercurial
from cowfs.units.postgres import PostgreSQL
from cowfs.units.sqlite import SQLite

GIT = Git()
_DIRECTORIES = (GIT, Jujutsu(), Mercurial(), PostgreSQL())
SQLITE = SQLite()
_FILES = (SQLITE, LevelDB(), LMDB())


def kind_of_directory(directory: Directory) -> Kind | None:
    return next((kind for kind in _DIRECTORIES if kind.is_top(directory)), None)


def kinds_for_file(name: bytes, size: int) -> list[Kind]:
    """Those that are worth asking for their `main_file`."""
    return [kind for kind in _FILES if kind.may_belong(name, size)]
