"""Finds what a fork has changed: the paths at which its tree differs from its base.

Only the layers are walked. A directory of the base is listed only if the fork removed or moved it, so the
cost follows the change and not the size of the tree. A change of timestamps alone does not count, because
overlayfs copies a file into a layer as soon as it is opened for writing.
"""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from stat import S_IFDIR

from cowfs.errors import CowfsError
from cowfs.forks.records import Fork, Forks
from cowfs.history.edited_renames import edited_renames
from cowfs.history.fork_layers import Entry, LayeredTree, LayerFile, unknown_like
from cowfs.history.reader import Reader
from cowfs.history.snapshot import FoundVersion
from cowfs.history.states import PastState, TimedChangesSince
from cowfs.history.versions import Version
from cowfs.store import cancellation

_CANDIDATES_COMPARED = 8  # A rename that is missed is a removal and an addition, which give the same tree.


@dataclass(slots=True, eq=False)
class Location:
    """A name in a directory. `directory` is None for the workspace's own top directory."""

    directory: "Location | None"
    name: bytes
    path: bytes
    base: FoundVersion | None  # what the base has there


@dataclass(slots=True)
class ForkChange:
    """One changed file. A side is None if the file is only in the base, or only in the fork."""

    origin: Location | None  # where the base has it
    location: Location | None  # where the fork has it
    version: Version | None  # the fork's
    is_edited_rename: bool = False

    @property
    def base(self) -> FoundVersion | None:
        return self.origin.base if self.origin else None


class ForkView:
    """A fork as one query sees it. In `changes`, a directory comes before its contents."""

    def __init__(self, reader: Reader, fork: Fork) -> None:
        self.fork = fork
        self._reader = reader
        self._versions = reader.versions
        forks = Forks(reader.store.directory)
        state = PastState(reader, TimedChangesSince(fork.base.point, fork.base.when))
        top = Location(None, b".", b"", state.root())
        self._trees: dict[bytes, LayeredTree] = {}
        found: list[tuple[Location, Version | None]] = []
        for number, name in enumerate(map(os.fsencode, fork.roots)):
            root = Location(top, name, name, state.child(state.root(), name)) if name else top
            if root.base is None:
                message = f"the fork {fork.name} has the root {os.fsdecode(name)}, which is gone"
                raise CowfsError("unavailable", message, "put that directory back")
            tree = LayeredTree(state, root.base, forks.layer_paths(fork, number), fork.xattrs)
            self._trees[name] = tree
            try:
                found += _walk(tree, root, tree.root())
            except OSError as error:
                message = f"cannot read the fork {fork.name}: {error.strerror}"
                hint = f"`cowfs run --fork {fork.name} -- chmod -R u+rX .` makes all of it readable"
                is_denied = isinstance(error, PermissionError)
                raise CowfsError("unavailable", message, hint if is_denied else "run it again") from None
        # The layers of a fork that was discarded or forked meanwhile may have been read only in part.
        if forks.get(fork.name).layers != fork.layers:
            raise CowfsError("busy", f"the fork {fork.name} has just been forked", "run it again")
        self.changes = self._with_edited_renames(self._with_renames(self._differing(found)))
        for change in self.changes:
            self._note_if_lost_from_the_base(change)
        self._changed_versions = {each.location.path: each.version for each in self.changes if each.location}

    def version_at(self, path: bytes, in_base: bool = False) -> Version | None:
        """The file at any path of the fork, or of its base."""
        if not in_base and (changed := self._changed_versions.get(path)):
            return changed
        tree, names = self._split(path)
        entry = tree.find(names, len(self.fork.layers) if in_base else 0)
        return entry and entry.version

    def _split(self, path: bytes) -> tuple[LayeredTree, list[bytes]]:
        names = self._reader.live.tree.split(path)
        return self._trees[names.pop(0) if names and names[0] in self._trees else b""], names

    def _note_if_lost_from_the_base(self, change: ForkChange) -> None:
        """Turns an addition into an edit of an unknown file, if the file was removed or moved with no record.

        The fork then has a copy that overlayfs made of a file which the base seems never to have had.
        """
        location, version = change.location, change.version
        if change.origin or not (location and version and location.directory and location.directory.base):
            return
        if isinstance(version.file, LayerFile) and version.file.was_copied_up:
            tree, names = self._split(location.path)
            if (doubt := tree.doubt_about_names(location.directory.base)) and tree.came_from_the_base(names):
                location.base, change.origin = unknown_like(FoundVersion(0, version), doubt), location

    def _differing(self, found: list[tuple[Location, Version | None]]) -> list[ForkChange]:
        names = Counter(each.meta.ino for _, each in found if each and isinstance(each.file, LayerFile))
        changes = []
        for location, version in found:
            base = location.base and location.base.version
            has_new_links = False
            if version and isinstance(version.file, LayerFile):
                # Layers share files by hard links, so only the names in this tree count.
                version.meta.nlink = names[version.meta.ino]
                has_new_links = version.meta.nlink > 1
            if has_new_links or not self._versions.same(base, version):
                changes.append(ForkChange(location if base else None, location if version else None, version))
        return changes

    def _with_renames(self, changes: list[ForkChange]) -> list[ForkChange]:
        """Joins each new file with a removed one that has its mtime and contents.

        overlayfs does not record the rename of a file, but the copy that it makes keeps the mtime.
        """
        removed: defaultdict[tuple[int, int, bytes], deque[ForkChange]] = defaultdict(deque)

        def keys(version: Version, name: bytes) -> list[tuple[int, int, bytes]]:
            """Files from one archive share an mtime, so one with the same name is tried first."""
            meta = version.meta
            is_plain = version.kind != S_IFDIR and meta.nlink == 1
            return [(meta.size, meta.mtime, each) for each in (name, b"")] if is_plain else []

        for change in changes:
            if change.origin and change.base and not change.version:
                for key in keys(change.base.version, change.origin.name):
                    removed[key].append(change)
        for change in changes if removed else ():
            if change.origin or not change.location or not (version := change.version):
                continue
            groups = (removed[key] for key in keys(version, change.location.name))
            if source := next(filter(None, (self._source_among(each, version) for each in groups)), None):
                change.origin, source.origin = source.origin, None
        return [change for change in changes if change.origin or change.location]

    def _with_edited_renames(self, changes: list[ForkChange]) -> list[ForkChange]:
        removed = {each.origin.path: each for each in changes if each.origin and not each.location}
        added = {each.location.path: each for each in changes if each.location and not each.origin}
        olds = {path: each.base.version for path, each in removed.items() if each.base}
        news = {path: each.version for path, each in added.items() if each.version}
        for path, source in edited_renames(self._versions, olds, news).items():
            added[path].origin, removed[source].origin = removed[source].origin, None
            added[path].is_edited_rename = not self._versions.same_contents(olds[source], news[path])
        return [change for change in changes if change.origin or change.location]

    def _source_among(self, removed: deque[ForkChange], version: Version) -> ForkChange | None:
        while removed and not removed[0].base:
            removed.popleft()
        for each in islice(removed, _CANDIDATES_COMPARED):
            if each.base and (
                each.base.version is version or self._versions.same(each.base.version, version)
            ):
                return each
        return None


def _walk(
    tree: LayeredTree, location: Location, entry: Entry | None
) -> Iterator[tuple[Location, Version | None]]:
    """Yields each location that may differ from the base with the fork's version, parents first."""
    cancellation.check()
    base = location.base
    if (entry.version if entry else None) is (base.version if base else None):
        return
    if entry and base:
        tree.keep_what_a_user_cannot_copy(entry.version, base.version)
    yield location, entry and entry.version
    directory = entry if entry and entry.version.kind == S_IFDIR else None
    names = tree.names_in_layers(directory) if directory else set()
    if directory is None or directory.base is not base:
        names.update(tree.names_in_base(base), tree.names_in_base(directory and directory.base))
    for name in sorted(names):
        inner = Location(location, name, os.path.join(location.path, name), tree.in_base(base, name))
        yield from _walk(tree, inner, directory and tree.child(directory, name))
