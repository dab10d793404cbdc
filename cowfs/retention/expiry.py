"""Removes what eviction has chosen.

Records are updated before their chunks are deleted, so a crash leaves only unused chunks.
"""

import threading
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from stat import S_IFDIR

import msgspec

from cowfs.capture import outside_changes
from cowfs.errors import CowfsError
from cowfs.retention.inventory import FileVersion, Inventory, SavedCopy
from cowfs.store import unmounted_spans
from cowfs.store.keys import EXPIRED_PATHS, change_key, object_key
from cowfs.store.reasons import Reason
from cowfs.store.records import BLOCK, HASH_SIZE, Change, Decoder, Extent, StepId, Turn, encode
from cowfs.store.store import Store

_LONGEST_PATH = 500  # LMDB's keys end at 511 bytes.
_UNPINNED_CHECKPOINTS_KEPT = 100


class ExpiredPath(msgspec.Struct, array_like=True):
    """The newest turn or restore for which a version of some path has expired."""

    turn: int
    time: float


_decode_expired_path = Decoder(ExpiredPath)


def drop_copies(
    store: Store, lock: threading.Lock, inventory: Inventory, why: Mapping[SavedCopy, Reason]
) -> None:
    """Drops each copy in `why`, and records the reason. Its chunks remain until the next sweep."""
    steps: set[StepId] = set()
    for file in inventory.files.values():
        if going := [copy for version in file.versions for copy in version.copies if copy in why]:
            steps.update(version.step for version in file.versions if version.seq <= going[-1].seq)
        for copy in going:
            with lock:
                if change := store.change(copy.seq):
                    _drop(change, copy, why[copy])
                    store.put_change(change)
                    store.state.garbage += len(copy.hashes) // HASH_SIZE * BLOCK + copy.held_bytes
    with lock:
        forget_summaries(store, steps)


def _drop(change: Change, copy: SavedCopy, reason: Reason) -> None:
    if copy.is_after:
        change.after_blocks = None
    else:
        # Keep the range, so that a version which needs none of these blocks can still be read past this
        # change.
        change.before_blocks, change.why_unsaved = Extent(copy.first, copy.end, []), reason


def forget_summaries(store: Store, steps: Iterable[StepId]) -> None:
    """Clears the cached summaries of steps whose coverage may have changed.

    Call with the gate's lock held.
    """
    for step_id in steps:
        if (step := store.step(step_id)) and step.summary:
            step.summary = None
            store.put_step(step)
        if (turn := store.turn(step_id[0])) and turn.summary:
            turn.summary = None
            store.put_turn(turn)


def mark_expired(store: Store, lock: threading.Lock, turns: Collection[Turn]) -> None:
    state = store.state
    with lock:
        for turn in turns:
            turn.expired = True
            store.put_turn(turn)
            state.turns -= turn.id > 0
            state.expired_before = max([state.expired_before, *(step.last for step in store.steps(turn.id))])
        store.put_state()


def note_paths(store: Store, inventory: Inventory, versions: Iterable[FileVersion], most: int) -> None:
    """Remembers the `most` paths that expired last, so that `log PATH` can say so.

    A rebuildable tree counts as one path.
    """
    noted: dict[bytes, ExpiredPath] = {}
    for version in sorted(versions, key=lambda version: version.seq):
        path = version.rebuildable_tree or inventory.path(version)
        if (turn := inventory.turn_of(version)) and b".git" not in path.split(b"/"):
            noted[EXPIRED_PATHS + path[:_LONGEST_PATH]] = ExpiredPath(turn.id, turn.started)
    if not noted:
        return
    stored = dict(_scan_paths(store, b""))
    merged = dict(sorted([*stored.items(), *noted.items()], key=lambda item: item[1].time))
    kept = dict(sorted(merged.items(), key=lambda item: item[1].time)[-most:])
    for key in merged:
        if kept.get(key) != stored.get(key):
            store.tables.stage(key, encode(kept[key]) if key in kept else None)


def _scan_paths(store: Store, prefix: bytes) -> Iterator[tuple[bytes, ExpiredPath]]:
    start = EXPIRED_PATHS + prefix[:_LONGEST_PATH]
    for key, value in store.tables.scan(start, start + b"\xff\xff"):
        try:
            yield key, _decode_expired_path(value)
        except CowfsError:
            continue


def last_expired(store: Store, path: bytes) -> ExpiredPath | None:
    """Returns the newest expiry of the file, of a file in that directory, or of a tree above it."""
    found = [record for _, record in _scan_paths(store, path + b"/" if path else b"")]
    while path:
        key = EXPIRED_PATHS + path[:_LONGEST_PATH]
        if value := store.tables.get(key):
            found.append(_decode_expired_path(value))
        path = path.rpartition(b"/")[0]
    return max(found, key=lambda record: record.time, default=None)


def mark_secret(store: Store, lock: threading.Lock, oids: Iterable[int]) -> None:
    """Keeps these files secret after the changes that show why they are secret have been deleted."""
    for oid in oids:
        with lock:
            if record := store.object(oid):
                record.was_secret = True
                store.put_object(oid, record)


def delete_records(store: Store, lock: threading.Lock, inventory: Inventory, points: list[int]) -> None:
    """Deletes the records that neither a kept turn nor the state at one of the sorted `points` needs.

    Those are all records before the first point, and the records of objects that were created and deleted
    between two points.
    """
    remaining = inventory.records.copy()
    for seq, value in store.encoded_changes(0, points[0]):
        with lock:
            store.tables.stage(change_key(seq), None)
            try:
                change = store.decode_change(seq, value)
                _settle_object(store, inventory, change, points[0])
            except CowfsError:
                continue
        remaining[change.step[0]] -= 1
    expired = {turn.id for turn in inventory.turns.values() if turn.expired}
    if any(remaining[turn] for turn in expired):
        for oid, changes in _unseen_objects(store, expired, points).items():
            with lock:
                record = store.object(oid)
                if record and not record.names and record.last == changes[-1][0]:
                    for seq, turn in changes:
                        store.tables.stage(change_key(seq), None)
                        remaining[turn] -= 1
                    store.tables.stage(object_key(oid), None)
    unmounted_spans.forget_before(store, points[0])
    outside_changes.forget_before(store, points[0])
    for turn in expired:
        # A gap of an expired turn is still reported by a restore across it.
        is_needed = inventory.turns[turn].point >= points[0] and any(step.gaps for step in store.steps(turn))
        if remaining[turn] <= 0 and not is_needed:
            with lock:
                store.delete_turn(turn)
    for checkpoint in store.checkpoints()[_UNPINNED_CHECKPOINTS_KEPT:]:
        if not checkpoint.pinned and checkpoint.point < store.state.expired_before:
            store.delete_checkpoint(checkpoint.name)


def _settle_object(store: Store, inventory: Inventory, change: Change, first_kept: int) -> None:
    """Updates the object of a change that is being deleted.

    The object is deleted if the file is gone. Otherwise it notes whether an agent wrote the contents.
    """
    record = store.object(change.oid)
    if record is None:
        return
    if not record.names and change.unlinked and not change.after and record.last == change.seq:
        store.tables.stage(object_key(change.oid), None)
    elif (file := inventory.files.get(change.oid)) and change.after:
        index = bisect_right(file.versions, change.seq, key=lambda version: version.seq)
        stamp = file.left_by_agent
        if index < len(file.versions):
            following = file.versions[index]
            if following.seq < first_kept:
                return
            stamp = (following.size, following.mtime) if following.is_by_agent else None
        if record.left_by_agent != stamp:
            record.left_by_agent = stamp
            store.put_object(change.oid, record)


def _unseen_objects(store: Store, expired: set[int], points: list[int]) -> dict[int, list[tuple[int, int]]]:
    """Finds the objects that existed only between two points and that only expired turns changed.

    Returns the seq and turn of each of their changes, by oid.
    """
    found: dict[int, list[tuple[int, int]]] = {}
    parents: dict[int, set[int]] = {}
    dead: set[int] = set()
    for change in store.readable_changes(points[0]):
        oid, turn = change.oid, change.step[0]
        if change.before is None and not change.previous:
            found[oid] = []
        if oid in found and turn in expired:
            found[oid].append((change.seq, turn))
        else:
            found.pop(oid, None)
        is_last_name = change.before and (change.before.nlink < 2 or change.kind == S_IFDIR)
        (dead.add if change.unlinked and not change.linked and is_last_name else dead.discard)(oid)
        parents.setdefault(oid, set()).update(place[0] for place in (change.unlinked, change.linked) if place)
    found = {
        oid: changes
        for oid, changes in found.items()
        if oid in dead and bisect_right(points, changes[0][0]) == bisect_right(points, changes[-1][0])
    }
    # The records that stay need the directories above them for their paths.
    staying = [oid for oid in parents if oid not in found]
    while staying:
        staying += [parent for parent in parents[staying.pop()] if found.pop(parent, None)]
    return found
