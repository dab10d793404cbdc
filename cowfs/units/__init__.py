"""Units: files that only make sense together. Each kind has a module, and is known by its marker files."""

from cowfs.units.duckdb import DuckDB
from cowfs.units.git import Git
from cowfs.units.jj import Jujutsu
from cowfs.units.kind import Directory
from cowfs.units.kind import Kind as Kind
from cowfs.units.leveldb import LevelDB
from cowfs.units.lmdb import LMDB
from cowfs.units.mercurial import Mercurial
from cowfs.units.mongodb import MongoDB
from cowfs.units.mysql import MySQL
from cowfs.units.postgres import PostgreSQL
from cowfs.units.redis import Redis
from cowfs.units.sqlite import SQLite

GIT = Git()
_DIRECTORIES = (GIT, Jujutsu(), Mercurial(), PostgreSQL(), MySQL(), MongoDB())
SQLITE = SQLite()
_FILES = (SQLITE, LevelDB(), LMDB(), DuckDB(), Redis())


def kind_of_directory(directory: Directory) -> Kind | None:
    return next((kind for kind in _DIRECTORIES if kind.is_top(directory)), None)


def kinds_for_file(name: bytes, size: int) -> list[Kind]:
    """Those that are worth asking for their `main_file`."""
    return [kind for kind in _FILES if kind.may_belong(name, size)]
