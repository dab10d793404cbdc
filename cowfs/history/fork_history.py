"""Presents a fork to the planner as a turn that can be taken back.

Adopting a fork is the same as undoing an imagined turn, which found the fork's tree and left the base just
before the base's point. All that the workspace has recorded since is then later work, so conflicts, merges
and units need no rules of their own. The imagined records exist only in memory.
"""

from collections.abc import Iterator
from itertools import count
from stat import S_IFDIR, S_IFREG
from typing import Any, cast

from cowfs.history.chains import Chains
from cowfs.history.fork_changes import ForkChange, ForkView, Location
from cowfs.history.fork_layers import LayerFile
from cowfs.history.partial_undos import Attempts
from cowfs.history.reader import Reader, Recent
from cowfs.history.versions import Content, Version, Versions
from cowfs.store.records import FIRST_IMAGINED_ID, ROOT, Change, Object, Place, Step, StepId
from cowfs.store.store import Store

_STEP = (0, 0)  # No real turn has the id 0.


class _ImaginedChange(Change):
    """A change of the imagined turn, with the versions that hold its contents."""

    in_fork: Version | None = None
    in_base: Version | None = None


def real_version(version: Version) -> Version:
    """The fork's or the base's own version, for one that an imagined change found or left."""
    change = version.change
    if not isinstance(change, _ImaginedChange):
        return version
    real = change.in_base if version.is_after else change.in_fork
    assert real is not None
    return real


class _ImaginedStore:
    """A store, with the imagined step and objects for the files that the history has no record of."""

    def __init__(self, store: Store, step: Step) -> None:
        self._store = store
        self._step = step
        self.imagined: dict[int, Object] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def object(self, oid: int) -> Object | None:
        return self.imagined.get(oid) or self._store.object(oid)

    def step(self, step: StepId) -> Step | None:
        return self._step if step == _STEP else self._store.step(step)


class _ChainsSince(Chains):
    """Hides the changes before a point, since the imagined turn takes their place."""

    def __init__(self, store: Store, point: int) -> None:
        super().__init__(store)
        self._first = point

    def _load(self, oid: int, point: int) -> list[Change | int]:
        return super()._load(oid, max(point, self._first))


class _ForkVersions(Versions):
    def content(self, version: Version) -> Content:
        return super().content(real_version(version))


class ForkHistory(Reader):
    """A reader for which `imagined` is the last work before the fork's base.

    It shares the real reader's `Live`, and makes that aware of the imagined objects.
    """

    def __init__(self, reader: Reader, view: ForkView) -> None:
        base = view.fork.base
        self._point = base.point
        seconds = base.when / 1e9
        self._records = _ImaginedStore(reader.store, Step(_STEP, "", "", seconds, base.point - 1, seconds))
        reader.live.store = cast(Store, self._records)
        super().__init__(reader.live.store, reader.live, Recent())
        self.horizon = reader.horizon
        self._new_ids = count(FIRST_IMAGINED_ID)
        self._base_ids: dict[Location, int] = {}
        self._fork_ids: dict[Location | int, int] = {}
        self.imagined = [each for change in view.changes for each in self._reversed(change)]

    def _start_afresh(self) -> None:
        self.chains = _ChainsSince(self.store, self._point)
        self.versions = _ForkVersions(self.store.chunks, self.chains, self.live)
        self.attempts = Attempts(self.store, self.chains)

    def since_the_base(self) -> list[Change]:
        return list(self.store.changes(self._point, self.horizon))

    def _imagine(self, record: Object) -> int:
        oid = next(self._new_ids)
        self._records.imagined[oid] = record
        return oid

    def _place(self, location: Location, in_fork: bool) -> Place:
        above = location.directory
        if above is None:
            return ROOT, location.name
        is_in_base = above.base and above.base.version.kind == S_IFDIR
        return self._fork_id(above) if in_fork and not is_in_base else self._base_id(above), location.name

    def _base_id(self, location: Location) -> int:
        assert location.base is not None
        if location not in self._base_ids:
            known = location.base.oid
            self._base_ids[location] = known or self._imagine(Object([self._place(location, False)]))
        return self._base_ids[location]

    def _fork_id(self, location: Location, version: Version | None = None) -> int:
        """The id of a file that only the fork has. Its hard links share the id, and so stay linked."""
        key = version.meta.ino if version and isinstance(version.file, LayerFile) else location
        if key not in self._fork_ids:
            self._fork_ids[key] = self._imagine(Object([], last_place=self._place(location, True)))
        return self._fork_ids[key]

    def _reversed(self, change: ForkChange) -> Iterator[Change]:
        """Yields the changes that would turn the fork's file into the base's."""
        origin, location, own = change.origin, change.location, change.version
        base = change.base and change.base.version
        leaves = self._place(location, True) if location else None
        arrives = self._place(origin, False) if origin else None
        if origin and own and base and (origin is not location or _is_edited_in_place(own, base)):
            moves = origin is not location
            edit = self._change(self._base_id(origin), own, base, *((leaves, arrives) if moves else ()))
            edit.wrote |= change.is_edited_rename
            yield edit
            return
        if location and own:
            yield self._change(self._fork_id(location, own), own, None, unlinked=leaves)
        if origin and base:
            yield self._change(self._base_id(origin), None, base, linked=arrives)

    def _change(
        self,
        oid: int,
        own: Version | None,
        base: Version | None,
        unlinked: Place | None = None,
        linked: Place | None = None,
    ) -> Change:
        either = own or base
        assert either is not None
        found, left = (version.meta if version else None for version in (own, base))
        change = _ImaginedChange(self._point - 1, _STEP, oid, 0, either.kind, found, unlinked, linked)
        change.continues, change.after, change.in_fork, change.in_base = True, left, own, base
        change.wrote = either.kind == S_IFREG and not (unlinked and linked)
        return change


def _is_edited_in_place(own: Version, base: Version) -> bool:
    """A file with hard links is replaced instead: in the fork, writing to it left its other names alone."""
    if own.kind == S_IFDIR == base.kind:
        return True
    return own.kind == S_IFREG == base.kind and own.meta.nlink == 1 == base.meta.nlink
