"""Saves memory in a long list of changes, in which decoding has made a new object of every value."""

from collections.abc import Iterable, Iterator
from typing import Any

from cowfs.store.records import Change, Xattrs


def with_shared_values(changes: Iterable[Change]) -> Iterator[Change]:
    """Yields the changes, with one object for each step, directory, mode and owner that they name."""
    seen: dict[Any, Any] = {}
    share = seen.setdefault
    no_xattrs: Xattrs = {}  # Nothing changes a record's xattrs in place.
    for change in changes:
        change.step, change.kind = share(change.step, change.step), share(change.kind, change.kind)
        if place := change.unlinked:
            change.unlinked = share(place[0], place[0]), place[1]
        if place := change.linked:
            change.linked = share(place[0], place[0]), place[1]
        for meta in change.before, change.after:
            if meta:
                meta.mode = share(meta.mode, meta.mode)
                meta.uid, meta.gid = share(meta.uid, meta.uid), share(meta.gid, meta.gid)
                if meta.xattrs == no_xattrs:
                    meta.xattrs = no_xattrs
        yield change
