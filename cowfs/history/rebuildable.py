"""Finds the caches and dependency trees of a workspace, by the rule in `text.rebuildable`."""

import re
from collections.abc import Iterable, Iterator

from cowfs.history.chains import NOW
from cowfs.history.reader import Reader
from cowfs.store.records import Change
from cowfs.text.rebuildable import MARKERS, RebuildableTree, rebuildable_tree

_ANY_MARKER = re.compile(b"|".join(map(re.escape, MARKERS)))


def changes_of_markers(reader: Reader, first: int, end: int) -> Iterator[Change]:
    """Yields the changes in that range that may name a marker file, and decodes no others."""
    for seq, value in reader.store.encoded_changes(first, end):
        if _ANY_MARKER.search(value):
            yield reader.store.decode_change(seq, value)


class Rebuildable:
    """Answers by path, for the length of one query. A whole root is never rebuildable."""

    def __init__(self, reader: Reader, changes: Iterable[Change] = ()) -> None:
        self._reader = reader
        self._roots = reader.live.tree.root.attached_roots or {}
        self._markers: dict[bytes, bool] = {}
        self._unread = changes  # These are read only if an answer depends on them.

    def note(self, changes: Iterable[Change]) -> None:
        """Notes the marker files that these changes removed or made, since deleting a cache deletes its
        marker.
        """
        for change in changes:
            for place in (change.unlinked, change.linked):
                if place and place[1] in MARKERS:
                    for point in (change.seq, NOW):
                        self._markers[self._reader.chains.path(place, point)] = True

    def tree_of(self, path: bytes, is_directory: bool = False) -> RebuildableTree | None:
        """The outermost cache or dependency tree that holds `path`, or that is the directory `path`."""
        return rebuildable_tree(path + b"/" if is_directory else path, self._has_marker)

    def dependency_tree_of(self, path: bytes, is_directory: bool = False) -> bytes | None:
        tree = self.tree_of(path, is_directory)
        return tree.path if tree and tree.is_dependency_tree else None

    def _has_marker(self, directory: bytes, name: bytes) -> bool:
        if directory in self._roots:
            return False
        unread, self._unread = self._unread, ()
        self.note(unread)
        path = directory + b"/" + name
        if path not in self._markers:
            self._markers[path] = self._reader.live.at_path(path) is not None
        return self._markers[path]
