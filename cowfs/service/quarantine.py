"""What restores overwrote or removed. An entry is simply a pre-image that a restore saved."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from stat import S_IFDIR
from typing import NamedTuple

from cowfs import api
from cowfs.capture import spans
from cowfs.capture.ledger import turn_ref
from cowfs.errors import CowfsError
from cowfs.history.deltas import Delta, Side
from cowfs.history.reader import Reader
from cowfs.service import collecting, describe, params, reading, restoring, selecting
from cowfs.service.workspace import Peer, Workspace
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change, Extent, Turn, block_count

PURGED = "it was purged from the quarantine"


class Entry(NamedTuple):
    restore: Turn
    delta: Delta
    side: Side
    change: Change

    @property
    def id(self) -> str:
        return f"q{self.change.seq}"


def _entries_of(reader: Reader, restore: Turn) -> Iterator[Entry]:
    seen = set()
    for delta in reader.deltas(reader.store.steps(restore.id)):
        old = delta.old
        if old and old.version.kind != S_IFDIR and (delta.rewritten or not delta.new):
            change = old.version.change
            if change and change.lost != PURGED and change.seq not in seen:
                seen.add(change.seq)
                yield Entry(restore, delta, old, change)


def _entries(reader: Reader, peer: Peer) -> Iterator[Entry]:
    for restore in selecting.visible_restores(reader, peer):
        yield from _entries_of(reader, restore)


def _unknown(entry: str) -> CowfsError:
    return CowfsError(
        "unknown_ref", f"the quarantine has no entry {entry!r}", "`cowfs quarantine list` lists them"
    )


def _find(reader: Reader, peer: Peer, entry: str) -> Entry:
    number = entry.strip().lower().removeprefix("q")
    change = reader.store.change(int(number)) if number.isdecimal() and len(number) < 19 else None
    restore = reader.store.turn(change.step[0]) if change and change.step[0] < 0 else None
    if change and restore and not restore.expired:
        peer.require(restore)
        for found in _entries_of(reader, restore):
            if found.change.seq == change.seq:
                return found
    raise _unknown(entry)


def entries(workspace: Workspace, peer: Peer, given: params.QuarantineList) -> api.Quarantine:
    with workspace.reading() as reader:
        everything = list(_entries(reader, peer))
    chosen = [entry for entry in everything if selecting.is_of_session(entry.restore, given.session)]
    return {
        "entries": [
            {
                "id": entry.id,
                "path": os.fsdecode(entry.side.path),
                "type": describe.file_type(entry.side.version.kind),
                "size": entry.side.version.meta.size,
                "restore": turn_ref(entry.restore.id),
                "session": entry.restore.session,
                "time": entry.restore.started,
                "secret": workspace.policy.is_secret(entry.side.path),
            }
            for entry in describe.page(chosen, given)
        ],
        "total": len(chosen),
        "sessions": dict(Counter(entry.restore.session for entry in everything)),
    }


def cat(workspace: Workspace, peer: Peer, given: params.QuarantineCat) -> api.Bytes:
    with workspace.reading() as reader:
        side = _find(reader, peer, given.id).side
        return reading.read_page(reader, peer, side.version, side.path, given)


def restore(workspace: Workspace, peer: Peer, given: params.QuarantineRestore) -> api.Report:
    """Takes back the restore for that one path, so a file that has changed since is a conflict."""

    def choose(reader: Reader) -> restoring.Request:
        entry = _find(reader, peer, given.id)
        return restoring.Request(
            "restore", f"bring back {entry.id}", [], deltas=[entry.delta], session=entry.restore.session
        )

    return restoring.perform(workspace, peer, given, choose)


def _names(extent: Extent | None) -> set[bytes]:
    return {name for _, name in extent.blocks()} if extent else set()


def purge(workspace: Workspace, peer: Peer, given: params.Purge) -> api.Purged:
    with workspace.history_lock:
        with workspace.reading() as reader:
            chosen = list(_entries(reader, peer))
            if given.ids is not None:
                by_id = {entry.id: entry for entry in chosen}
                chosen = [by_id.get(name) or _find(reader, peer, name) for name in dict.fromkeys(given.ids)]
            chosen = [entry for entry in chosen if selecting.is_of_session(entry.restore, given.session)]
            chosen, held = _erase(workspace, reader, chosen)
        workspace.recent.clear()
        collecting.give_back_disk(workspace, must_erase=True)
    with workspace.lock:
        workspace.ledger.announce("purge", "")
    return {
        "purged": len(chosen),
        "still_held": sorted(map(os.fsdecode, held)),
        "store_size": workspace.store.size_on_disk(),
    }


def _read_by_checkpoints(reader: Reader, oid: int, pins: list[int]) -> list[Change]:
    """The object's changes that hold blocks of it as it was at one of `pins`."""
    found = []
    for pin in pins:
        chain = reader.chains.since(oid, pin)
        wanted = [(0, block_count(chain[0].before.size))] if chain and chain[0].before else []
        for change in chain:
            if change.saved and spans.take(wanted, change.saved.first, change.saved.end):
                found.append(change)
    return found


def _erase(workspace: Workspace, reader: Reader, chosen: list[Entry]) -> tuple[list[Entry], set[bytes]]:
    """Drops the entries' contents, and every other copy that no checkpoint or standing turn needs.

    Returns the entries that went, and the paths whose bytes stay.
    """
    store = reader.store
    pins = [checkpoint.point for checkpoint in store.checkpoints() if checkpoint.pinned]
    pinned = functools.cache(lambda oid: _read_by_checkpoints(reader, oid, pins))
    staying = {e.id for e in chosen if any(each.step == e.change.step for each in pinned(e.change.oid))}
    held = {entry.side.path for entry in chosen if entry.id in staying}
    chosen = [entry for entry in chosen if entry.id not in staying]
    doomed: dict[bytes, bytes] = {}  # each chunk, with a path that it belongs to
    for entry in chosen:
        try:
            doomed.update(
                dict.fromkeys(reader.versions.content(entry.side.version).stored.values(), entry.side.path)
            )
        except Unavailable:
            continue
    streaks = {(entry.change.oid, entry.change.step) for entry in chosen}
    firsts = {entry.change.seq for entry in chosen}
    for change in store.readable_changes(0, reader.horizon) if chosen else ():
        saved, left = _names(change.saved), _names(change.left)
        is_entry = (change.oid, change.step) in streaks and (bool(change.saved) or change.seq in firsts)
        shared = saved & doomed.keys()
        drop_saved = is_entry
        if shared and not is_entry:
            step = store.step(change.step)
            is_pinned = any(each.seq == change.seq for each in pinned(change.oid))
            drop_saved = shared == saved and not is_pinned and (step is None or step.undone or step.id[0] < 0)
            if not drop_saved:
                held.update(doomed[name] for name in shared)
        drop_left = not left.isdisjoint(doomed)
        if drop_saved or drop_left:
            with workspace.lock:
                current = store.change(change.seq) or change
                if drop_saved:
                    # Older versions that need none of these blocks can still be read through this change.
                    was = current.saved or Extent(0, 0, [])
                    current.saved, current.lost = Extent(was.first, was.end, []), PURGED
                    _forget_summaries(reader, change)
                if drop_left:
                    current.left = None
                store.put_change(current)
    return chosen, held


def _forget_summaries(reader: Reader, change: Change) -> None:
    step, turn = reader.store.step(change.step), reader.store.turn(change.step[0])
    if step and step.summary:
        step.summary = None
        reader.store.put_step(step)
    if turn and turn.summary:
        turn.summary = None
        reader.store.put_turn(turn)
