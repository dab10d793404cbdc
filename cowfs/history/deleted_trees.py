"""Separates the files that `rm -rf` deleted from the other changes, so that they can be restored in bulk.

Nothing can conflict inside a directory that no longer exists. So a file that was deleted with its directory,
and that nobody has touched since, needs no net change and no conflict check of its own. The outermost deleted
directory remains an ordinary change.
"""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IRWXU

import msgspec

from cowfs import units
from cowfs.history.reader import Reader
from cowfs.history.unit_locations import UnitSurvey
from cowfs.store.records import Change, Place, StepId, block_count
from cowfs.text.rebuildable import VENV_CONFIG

# Larger files are restored one by one, because the gate's lock is held while a batch is written.
_LARGEST = 2 << 20
_DEEPEST = 100  # Restoring holds one open descriptor for each level of the tree.


class DeletedFile(msgspec.Struct, gc=False):
    """A file, link or directory that was deleted together with its parent directory."""

    seq: int  # of its deletion
    oid: int
    directory: int
    name: bytes
    kind: int
    size: int


@dataclass
class DeletedTrees:
    """The deleted files that can be restored in bulk. Directories are given by oid."""

    contents: dict[int, list[DeletedFile]] = field(default_factory=dict)  # by directory
    # The keys of `contents` that are restored as ordinary changes.
    tops: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)  # Where the outermost deleted directories were.
    mtimes: dict[int, int] = field(default_factory=dict)  # of directories, before they were emptied
    steps: set[StepId] = field(default_factory=set)
    # The objects in those of `tops` that the plan does not recreate.
    stranded: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return sum(map(len, self.contents.values()))

    def beneath(self, directory: int, path: bytes) -> Iterator[tuple[bytes, DeletedFile]]:
        """Yields everything deleted below the directory with its path, parents first."""
        # Recursive generators would pass each file up through one frame for each level of the tree.
        unfinished = [(path + b"/", iter(self.contents.get(directory, ())))]
        while unfinished:
            prefix, rest = unfinished[-1]
            for gone in rest:
                yield (inner := prefix + gone.name), gone
                if gone.oid in self.contents:
                    unfinished.append((inner + b"/", iter(self.contents[gone.oid])))
                    break
            else:
                unfinished.pop()


class _Names:
    """A directory of which only the names are known, for detecting units such as databases.

    Contents are not read, so any file is assumed to begin with the bytes that are asked for.
    """

    def __init__(self, names: set[bytes]) -> None:
        self._names = names

    def has(self, name: bytes) -> bool:
        return name in self._names

    def begins(self, name: bytes, prefix: bytes, offset: int = 0) -> bool:
        return name in self._names

    def names(self) -> Iterable[bytes]:
        return self._names


def set_apart(
    reader: Reader, start: int, steps: Container[StepId] | None
) -> tuple[list[Change], list[Change], DeletedTrees]:
    """Divides the changes from `start` on into three groups.

    They are the ordinary changes of `steps`, the changes of all other steps, and the trees that `steps`
    deleted. If `steps` is None, every step counts.
    """
    sorting = _Sorting(reader)
    kept = []
    for change in reader.store.changes(start, reader.horizon):
        is_ours = steps is None or change.step in steps
        sorting.add(change, start, is_ours)
        if not is_ours:
            kept.append(change)
    others, trees = sorting.finish()
    return others, kept, trees


class _Sorting:
    """Sorts changes into deleted trees and ordinary changes. Call `add` for each, and then `finish`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._nodes = reader.live.tree.nodes
        self._owner = (os.geteuid(), os.getegid())
        self._trees = DeletedTrees()
        self._others: list[Change] = []
        self._gone: dict[int, DeletedFile] = {}
        self._touched_again: set[int] = set()
        self._busy: defaultdict[int, set[bytes]] = defaultdict(set)  # the names that other changes use
        self._inside: defaultdict[int, list[DeletedFile]] = defaultdict(list)

    def add(self, change: Change, start: int, is_ours: bool) -> None:
        if is_ours and change.directory_mtimes:
            for oid, mtime in change.directory_mtimes.items():
                self._trees.mtimes.setdefault(oid, mtime)
        place, meta = change.unlinked, change.before
        if (
            is_ours
            and place
            and meta
            and not change.linked
            and change.previous < start
            and self._is_plain(change)
        ):
            self._gone[change.oid] = DeletedFile(change.seq, change.oid, *place, change.kind, meta.size)
            self._trees.steps.add(change.step)
            return
        if is_ours:
            self._others.append(change)
        if change.oid in self._gone:
            self._touched_again.add(change.oid)
        for directory, name in filter(None, (place, change.linked)):
            self._busy[directory].add(name)

    def _is_plain(self, change: Change) -> bool:
        """Whether the deleted file needs none of the special handling that only a full plan gives."""
        meta, saved, kind = change.before, change.before_blocks, change.kind
        assert meta is not None and change.unlinked is not None
        name = change.unlinked[1]
        if meta.xattrs != {} or change.why_unsaved or name in (b".git", VENV_CONFIG):
            return False
        if self._owner[0] and (meta.uid, meta.gid) != self._owner:
            return False
        if kind == S_IFDIR:
            return meta.mode & S_IRWXU == S_IRWXU
        if kind != S_IFREG or meta.nlink > 1:
            return kind == S_IFLNK and meta.nlink == 1
        is_saved = not meta.size or bool(saved and not saved.first and saved.end >= block_count(meta.size))
        # An inode that the kernel still knows may be open, and its node must be given the name again.
        is_known = saved and saved.is_held and meta.ino in self._nodes
        is_simple = meta.size <= _LARGEST and not meta.sparse and not meta.mode & 0o7000
        return is_saved and is_simple and not is_known and not units.kinds_for_file(name, meta.size)

    def finish(self) -> tuple[list[Change], DeletedTrees]:
        candidates = self._gone
        for gone in list(candidates.values()):
            if gone.oid in self._touched_again or gone.name in self._busy.get(gone.directory, ()):
                self._busy[gone.directory].add(gone.name)
                self._put_back(candidates.pop(gone.oid))
            else:
                self._inside[gone.directory].append(gone)
        survey, live = UnitSurvey(self._reader, ()), self._reader.live
        for gone in [
            each for each in candidates.values() if each.kind == S_IFDIR and each.directory not in candidates
        ]:
            place = (gone.directory, gone.name)
            if live.directory(gone.directory) and not live.at(place) and not survey.top_of(place):
                self._trees.places.append(place)
                if self._take_contents(gone, 1) and gone.oid in self._trees.contents:
                    self._trees.tops.append(gone.oid)
        for taken in self._trees.contents.values():
            for gone in taken:
                del candidates[gone.oid]
        for gone in candidates.values():
            self._put_back(gone)
        return sorted(self._others, key=lambda change: change.seq), self._trees

    def _put_back(self, gone: DeletedFile) -> None:
        if change := self._reader.store.change(gone.seq):
            self._others.append(change)

    def _take_contents(self, directory: DeletedFile, depth: int) -> bool:
        """Moves the directory's deleted files into the result, and returns whether that was all of them."""
        inside, others = self._inside.pop(directory.oid, []), self._busy.get(directory.oid, set())
        names = others.union([gone.name for gone in inside])
        if depth > _DEEPEST or (len(names) > 1 and units.kind_of_directory(_Names(names))):
            return False
        taken = [gone for gone in inside if gone.kind != S_IFDIR or self._take_contents(gone, depth + 1)]
        is_whole = not others and len(taken) == len(inside)
        if taken:
            self._trees.contents[directory.oid] = taken
            if not is_whole:
                self._trees.tops.append(directory.oid)
        return is_whole
