"""Finds what was changed underneath the mount since a point, which a restore to that point cannot revert.

The watcher names such a change exactly, but only in the directories that it watches. Elsewhere it shows as a
timestamp that no recorded change accounts for, in the tree or in a later pre-image.
"""

import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from stat import S_IFDIR, S_ISDIR

from cowfs.capture import outside_changes
from cowfs.capture.outside_changes import OutsideChange
from cowfs.history.reader import Reader
from cowfs.history.tree_search import Found
from cowfs.store.records import Change, Meta, Step, StepId
from cowfs.store.store import Store
from cowfs.store.unmounted_spans import FILE_CLOCK_LAG_NS

CHANGED = "it changed underneath the mount, and what it was before is not known"
MADE = "it was made underneath the mount"
REMOVED = "it was removed underneath the mount, so it was not saved"
NAMES_CHANGED = "names in this directory came or went underneath the mount"
# The end of an unmarked step is dated from when its last change was admitted, which is before it was made.
_UNMARKED_SLACK_NS = 10**9


class Underneath:
    """Compares timestamps with the changes that were recorded from `point` on. `since` is that point's time.

    `steps` are those since then. `is_unmounted` says whether nothing was mounted at a given time. Such
    timestamps are not judged here.
    """

    def __init__(
        self,
        reader: Reader,
        point: int,
        since: int,
        steps: Sequence[Step],
        is_unmounted: Callable[[int], bool],
    ) -> None:
        self._reader = reader
        self._point = point
        self._since = since
        self._is_unmounted = is_unmounted
        self._seen = [each for each in outside_changes.since(reader.store, point) if each.ctime > since]
        # By a directory's path: the last change in it that the watcher saw, or that is reported as a gap.
        self._explained_until: dict[bytes, int] = {}
        for each in self._seen:
            self._explain(os.path.dirname(each.path), each.ctime)
        self._recorded_until: dict[int, int] = {}  # by directory's oid: the end of the last step to change it
        self._linked_inodes: set[int] = set()  # a change to one of their names moves the ctime of all
        self._overwritten_mtimes: list[tuple[int, int]] = []  # a directory's oid, and an mtime with no record
        self._last_recorded = 0
        self._all_explained_until = 0
        self._expired = list(_expired_periods(reader.store, point))
        self._read_changes()
        self._read_gaps(steps)

    def _read_gaps(self, steps: Sequence[Step]) -> None:
        """An excluded file has no record, though making or removing it changes its directory's mtime."""
        for step in steps:
            end = int((step.ended or time.time()) * 1e9) + _UNMARKED_SLACK_NS
            for gap in step.gaps.values():
                for directory in map(os.path.dirname, gap.paths):
                    self._explain(directory, end)
                if gap.count > len(gap.paths):
                    self._all_explained_until = max(end, self._all_explained_until)

    def _explain(self, directory: bytes, moment: int) -> None:
        self._explained_until[directory] = max(moment, self._explained_until.get(directory, 0))

    def _read_changes(self) -> None:
        store = self._reader.store

        @cache
        def end_of(step_id: StepId) -> int:
            step, turn = store.step(step_id), store.turn(step_id[0])
            slack = _UNMARKED_SLACK_NS if turn and turn.kind == "unmarked" else FILE_CLOCK_LAG_NS
            return int(((step and step.ended) or time.time()) * 1e9) + slack

        made: set[int] = set()
        for change in store.changes(self._point, self._reader.horizon):
            end, before = end_of(change.step), change.before
            self._last_recorded = max(self._last_recorded, end)
            mtimes = dict(change.directory_mtimes or {})
            directories = [place[0] for place in (change.unlinked, change.linked) if place]
            if change.kind == S_IFDIR:
                directories.append(change.oid)
                if before:
                    mtimes[change.oid] = before.mtime
                elif not change.previous:
                    made.add(change.oid)
            elif before and before.nlink + bool(change.linked and not change.unlinked) > 1:
                self._linked_inodes.add(before.ino)
            self._overwritten_mtimes += [
                (oid, mtime)
                for oid, mtime in mtimes.items()
                if oid not in made and mtime <= end and self._is_unrecorded(oid, mtime)
            ]
            for oid in directories:
                self._recorded_until[oid] = max(end, self._recorded_until.get(oid, 0))

    def _is_unrecorded(self, directory: int, mtime: int) -> bool:
        is_later = mtime > max(self._since, self._recorded_until.get(directory, 0))
        return is_later and not self._is_unmounted(mtime) and not self._has_expired(mtime)

    def _has_expired(self, moment: int) -> bool:
        return any(start <= moment <= end for start, end in self._expired)

    def _is_explained(self, directory: bytes, mtime: int) -> bool:
        until = max(self._all_explained_until, self._explained_until.get(directory, 0))
        return mtime <= until + FILE_CLOCK_LAG_NS

    def found_without_searching(self, settled: Container[bytes]) -> dict[bytes, str]:
        """What the watcher saw, and what the pre-images of later changes show, each with a reason."""
        reader, point, since = self._reader, self._point, self._since
        found = dict.fromkeys(_edited_before_being_recorded(reader, point, since, self._seen), CHANGED)
        for oid, mtime in self._overwritten_mtimes:
            place = reader.chains.place_at(oid, point)
            if not self._is_explained(path := reader.chains.path(place, point) if place else b"", mtime):
                found[path] = NAMES_CHANGED
        for each in self._seen:
            is_new = each.created > since
            if (is_new and each.is_gone) or _plan_accounts_for(reader, each, point, each.path in settled):
                continue
            found[each.path] = REMOVED if each.is_gone else MADE if is_new else CHANGED
        return found

    def reason(self, found: Found) -> str | None:
        """Why a restore cannot revert what a search found, if it changed underneath the mount."""
        meta = found.meta
        if meta.ctime > time.time_ns():
            return None  # The clock has been set back, so this says nothing about the order of events.
        if not S_ISDIR(meta.mode):
            return CHANGED if not found.is_absent and self._file_has_changed(found) else None
        directory = os.path.dirname(found.path) if found.is_absent else found.path
        has_new_names = meta.mtime <= meta.ctime and self._is_unrecorded(found.oid, meta.mtime)
        if has_new_names and not self._is_explained(directory, meta.mtime):
            return (
                "it is absent, and " + NAMES_CHANGED.replace("this", "its")
                if found.is_absent
                else NAMES_CHANGED
            )
        # overlayfs copies up every directory above a changed file, which moves their ctimes.
        is_recorded = found.oid and meta.ctime <= self._last_recorded
        if found.is_root or found.is_absent or is_recorded or meta.ctime == meta.mtime:
            return None
        return CHANGED if self._is_telling(meta) else None

    def _file_has_changed(self, found: Found) -> bool:
        store, meta = self._reader.store, found.meta
        record = store.object(found.oid) if found.oid else None
        last = store.change(record.last) if record else None
        if self._is_unmounted(meta.ctime):
            return False
        if last and last.after and last.seq >= self._point:
            return _attributes(last.after) != _attributes(meta)
        if last and (last.after is None or last.after.ctime == meta.ctime):
            return False  # A change with no `after` is still going on, or removed another name.
        if meta.ino in self._linked_inodes:
            return self._last_recorded < meta.mtime <= meta.ctime
        is_written = self._since < meta.mtime <= meta.ctime
        return is_written or (meta.nlink == 1 and self._is_telling(meta))

    def _is_telling(self, meta: Meta) -> bool:
        """Whether a new ctime alone shows that another program changed the file."""
        return not self._is_unmounted(meta.ctime) and not outside_changes.may_be_temporary_chmod(meta.mode)


def _expired_periods(store: Store, point: int) -> Iterator[tuple[int, int]]:
    """Yields the times of the turns and restores since `point` whose records eviction may have deleted.

    It deletes those of files that came and went, which leaves their directory's mtime unaccounted for. Of a
    turn that is gone altogether, only the hole in the numbering is left.
    """
    for turns, following in (
        (store.turns(), store.state.next_turn),
        (store.restores(), store.state.next_restore),
    ):
        end = time.time()
        for turn in turns:
            if turn.expired or abs(turn.id) + 1 < following:
                yield int(turn.started * 1e9) - FILE_CLOCK_LAG_NS, int(end * 1e9)
            if turn.point < point:
                break
            following, end = abs(turn.id), turn.ended or time.time()
        else:
            if following > 1:
                yield 0, int(end * 1e9)


def _attributes(meta: Meta) -> tuple[int, ...]:
    return meta.mtime, meta.size, meta.mode, meta.uid, meta.gid


def _plan_accounts_for(reader: Reader, seen: OutsideChange, point: int, is_settled: bool) -> bool:
    """Whether the restore's plan already reverts this outside change, or reports it as a conflict."""
    changes = reader.chains.since(seen.oid, point) if seen.oid else []
    if not changes or changes[0].seq >= seen.first_point:
        # The plan may remove a later file of that name, but it has no pre-image of the one that is gone.
        return is_settled and not seen.is_gone
    # An edit between two recorded changes is reported as a conflict. A file that was created after the point
    # and is gone again needs nothing.
    return is_settled or changes[-1].seq >= seen.point or (seen.is_gone and changes[0].before is None)


def _edited_before_being_recorded(
    reader: Reader, point: int, since: int, seen: Sequence[OutsideChange]
) -> Iterator[bytes]:
    """Yields the files edited underneath between the point and their first recorded change.

    A restore brings back that change's pre-image, which already includes the edit.
    """
    seen_ctimes = {each.ctime for each in seen}
    for change in reader.store.changes(point, reader.horizon):
        before = change.before
        if change.previous >= point or not before or before.ctime <= since or change.kind == S_IFDIR:
            continue
        # A ctime alone also moves when the workspace is copied, or when a link is made from outside.
        is_edited = since < before.mtime <= before.ctime or before.ctime in seen_ctimes
        if is_edited and not _is_as_last_recorded(reader, change):
            place = change.unlinked or reader.chains.place_at(change.oid, point)
            yield from [reader.chains.path(place, point)] if place else []


def _is_as_last_recorded(reader: Reader, change: Change) -> bool:
    previous = reader.store.change(change.previous) if change.previous else None
    left, found = previous and previous.after, change.before
    return bool(
        left and found and (left.mtime, left.size, left.mode) == (found.mtime, found.size, found.mode)
    )
