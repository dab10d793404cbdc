"""Remembers which files of which turns the person has reviewed.

The marks are kept on disk, because a browser keeps a page's storage by port, and `cowfs ui` gets a new port
each time. Paths are stored as hashes, so that no file name outlives an erased history.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.settings import state_home

_SCHEMA = """create table if not exists marks (
    history text, path text, subject text, last_turn integer, primary key (history, path, subject)
)"""


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _subject(shown: api.Show) -> str:
    """Names what was reviewed. The times make it differ once a session has grown."""
    return _hash(f"{shown['id']} {shown['started']} {shown['ended']}")


def _last_turn(shown: api.Show) -> int | None:
    """Returns the newest turn of a turn, a range or a session, and None for a step or a restore."""
    return shown["id"] if isinstance(shown["id"], int) else max(shown.get("turns", ()), default=None)


class Reviewed:
    """The marks of the history in one store."""

    def __init__(self, store: str) -> None:
        self._history = _hash(store)
        self._file = Path(state_home(), "reviewed.sqlite")

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._file)) as database, database:
                database.execute(_SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            message = f"cannot keep the review marks in {self._file}: {error}"
            raise CowfsError("unavailable", message, "make it writable, or delete it") from None

    def _marks(self, columns: str, condition: str = "true", *values: str) -> list[Any]:
        """Reads marks. An unusable file counts as empty, since it must not keep anyone from an undo."""
        query = f"select {columns} from marks where history = ? and {condition}"
        with contextlib.suppress(CowfsError):
            if os.path.exists(self._file):
                with self._database() as database:
                    return database.execute(query, (self._history, *values)).fetchall()
        return []

    def mark(self, shown: api.Show, path: str, is_reviewed: bool) -> None:
        key = (self._history, _hash(path), _subject(shown))
        with self._database() as database:
            if is_reviewed:
                database.execute("replace into marks values (?, ?, ?, ?)", (*key, _last_turn(shown)))
            else:
                database.execute("delete from marks where (history, path, subject) = (?, ?, ?)", key)

    def newest_turn(self) -> int | None:
        """Returns the newest turn in which a file was reviewed."""
        return next((turn for (turn,) in self._marks("max(last_turn)")), None)

    def annotated(self, shown: api.Show) -> dict[str, Any]:
        """Adds `reviewed` to each change, and `since_review` if the file was reviewed in an earlier turn.

        `since_review` is the range of turns from that review up to the shown ones.
        """
        subject, last = _subject(shown), _last_turn(shown) or 0
        hashes = [_hash(change["path"]) for change in shown["changes"]]
        by_path: defaultdict[str, dict[str, int | None]] = defaultdict(dict)
        listed = "path in (select value from json_each(?))"
        for path, marked, turn in self._marks("path, subject, last_turn", listed, json.dumps(hashes)):
            by_path[path][marked] = turn
        changes = []
        for change, path in zip(shown["changes"], hashes, strict=True):
            marks = by_path[path]
            earlier = max((turn for turn in marks.values() if turn and turn < last), default=None)
            since = f"{earlier + 1}..{last}" if earlier else None
            changes.append({**change, "reviewed": subject in marks, "since_review": since})
        return {**shown, "changes": changes}
