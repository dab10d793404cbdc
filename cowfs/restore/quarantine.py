"""The `quarantine` commands, which list, read, restore and purge the files that restores overwrote or
removed.

The quarantine has no storage of its own. An entry is a pre-image that was saved when a restore changed a
file.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from stat import S_IFDIR
from typing import NamedTuple, cast

from cowfs.capture.turns.open_turns import turn_ref
from cowfs.errors import CowfsError
from cowfs.forks.records import Forks
from cowfs.history.authors import author
from cowfs.history.net_changes import Delta, Side
from cowfs.history.reader import Reader
from cowfs.history.secret_files import SecretFiles
from cowfs.protocol import api, params
from cowfs.restore import perform
from cowfs.retention import erase
from cowfs.review import describe, selection, show
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import Change, Turn
from cowfs.upkeep import chunking, gc
from cowfs.workspace.workspace import Peer, Workspace

_HOLDERS_NAMED = 1000
_NO_LONGER_KEPT = (Reason.PURGED, Reason.ERASED, Reason.EXPIRED, Reason.REBUILDABLE_EXPIRED)


class QuarantineEntry(NamedTuple):
    """One file as it was just before `restore` overwrote or removed it."""

    restore: Turn
    delta: Delta
    side: Side
    change: Change

    @property
    def id(self) -> str:
        return f"q{self.change.seq}"


def _entries_of(reader: Reader, restore: Turn) -> Iterator[QuarantineEntry]:
    seen = set()
    for delta in reader.deltas(reader.store.steps(restore.id)):
        old = delta.old
        if old and old.version.kind != S_IFDIR and (delta.rewritten or not delta.new):
            change = old.version.change
            if change and change.seq not in seen and not _is_gone(reader, change, old):
                seen.add(change.seq)
                yield QuarantineEntry(restore, delta, old, change)


def _is_gone(reader: Reader, change: Change, side: Side) -> bool:
    """Whether it was purged, erased or evicted. An entry that is damaged is still listed."""
    if change.why_unsaved or change.unlinked:
        return change.why_unsaved in _NO_LONGER_KEPT
    try:
        reader.versions.content(side.version)
    except Unavailable as reason:
        return reason.reason in _NO_LONGER_KEPT
    return False


def _entries(reader: Reader, peer: Peer) -> Iterator[QuarantineEntry]:
    for restore in selection.visible_restores(reader, peer):
        yield from _entries_of(reader, restore)


def _unknown(entry: str) -> CowfsError:
    return CowfsError(
        "unknown_ref", f"the quarantine has no entry {entry!r}", "`cowfs quarantine list` lists them"
    )


def _find(reader: Reader, peer: Peer, entry: str) -> QuarantineEntry:
    number = entry.strip().lower().removeprefix("q")
    change = reader.store.change(int(number)) if number.isdecimal() and len(number) < 19 else None
    restore = reader.store.turn(change.step[0]) if change and change.step[0] < 0 else None
    if change and restore and not restore.expired:
        peer.require(restore)
        for found in _entries_of(reader, restore):
            if found.change.seq == change.seq:
                return found
    raise _unknown(entry)


def _is_of(maker: Turn | None, session: str | None) -> bool:
    return selection.is_of_session(maker, session) if maker else not session


def _was_put_back(reader: Reader, entry: QuarantineEntry) -> bool:
    """Whether the file was as an earlier restore had left it."""
    earlier = reader.store.change(entry.change.previous) if entry.change.previous else None
    left, found = earlier and earlier.after, entry.side.version.meta
    return bool(
        earlier and left and earlier.step[0] < 0 and (left.size, left.mtime) == (found.size, found.mtime)
    )


def entries(workspace: Workspace, peer: Peer, given: params.QuarantineList) -> api.Quarantine:
    with workspace.reading() as reader:
        everything = [(entry, author(reader, entry.side.version)) for entry in _entries(reader, peer)]
        chosen = [(entry, maker) for entry, maker in everything if _is_of(maker, given.session)]
        listed = describe.page(chosen, given)
        secrecy = SecretFiles(reader, workspace.policy.is_secret)
        put_back = {entry.id for entry, _ in listed if _was_put_back(reader, entry)}
        secret = {entry.id for entry, _ in listed if secrecy.covers(entry.side.path, entry.side.version)}
    return {
        "entries": [
            {
                "id": entry.id,
                "path": os.fsdecode(entry.side.path),
                "type": describe.file_type(entry.side.version.kind),
                "size": entry.side.version.meta.size,
                "restore": turn_ref(entry.restore.id),
                "action": cast(api.Action, entry.restore.kind),
                "label": entry.restore.label,
                "turns": entry.restore.targets,
                "session": maker.session if maker else "",
                "put_back": entry.id in put_back,
                "time": entry.restore.started,
                "secret": entry.id in secret,
            }
            for entry, maker in listed
        ],
        "total": len(chosen),
        "sessions": dict(Counter(maker.session if maker else "" for _, maker in everything)),
    }


def cat(workspace: Workspace, peer: Peer, given: params.QuarantineCat) -> api.Bytes:
    with workspace.reading() as reader:
        side = _find(reader, peer, given.id).side
        return show.read_page(reader, peer, side.version, side.path, given)


def restore(workspace: Workspace, peer: Peer, given: params.QuarantineRestore) -> api.Report:
    """Takes back the restore for that one path, so a file that has changed since is a conflict."""

    def choose(planner: perform.Planner) -> perform.Request:
        reader = planner.reader
        entry = _find(reader, peer, given.id)
        label = f"bring back {perform.naming([entry.side.path])}"
        origin, session = reader.store.steps(entry.restore.id), entry.restore.session
        return perform.Request("restore", label, [], deltas=[entry.delta], origin=origin, session=session)

    return perform.perform(workspace, peer, given, choose)


def purge(workspace: Workspace, peer: Peer, given: params.Purge) -> api.Purged:
    if given.ids is None and given.session is None and not given.all:
        raise CowfsError(
            "usage",
            "purge erases for good, so it must be told which entries; nothing was erased",
            "give ids from `cowfs quarantine list`, or --session NAME, or --all",
        )
    with workspace.history_lock:
        chunking.chunk_everything(workspace)
        with workspace.reading() as reader:
            everything = list(_entries(reader, peer))
            pinned = _pins(reader)
            asked = {
                entry.id: (entry, erase.pin_holding(reader, entry.change, pinned))
                for entry in _asked_for(reader, peer, everything, given)
            }
            going = {name: entry for name, (entry, pin) in asked.items() if pin is None}
            staying = [entry for entry in everything if entry.id not in going]
            paths = {
                name: entry.side.path
                for entry in going.values()
                for name in erase.hashes_of_version(reader, entry.side.version)
            }
            if going:
                chosen = [entry.change for entry in going.values()]
                erase.erase(reader, workspace.lock, chosen, [entry.change for entry in staying])
            holders = _holders(reader, paths, staying, pinned) if paths else []
        workspace.recent.clear()
        gc.give_back_disk(workspace)
    with workspace.lock:
        workspace.open_turns.announce("purge", "")
    kept: list[api.KeptEntry] = [
        {"id": entry.id, "path": os.fsdecode(entry.side.path), "checkpoint": pin.checkpoint, "fork": pin.fork}
        for entry, pin in asked.values()
        if pin
    ]
    return {
        "purged": len(going),
        "still_held": sorted({each["path"] for each in kept} | {each["path"] for each in holders}),
        "kept": kept,
        "holders": holders[:_HOLDERS_NAMED],
        "store_size": workspace.store.size_on_disk(),
    }


def _pins(reader: Reader) -> list[erase.Pin]:
    named = [
        erase.Pin(each.point, checkpoint=each.name) for each in reader.store.checkpoints() if each.pinned
    ]
    return named + [
        erase.Pin(each.base.point, fork=each.name) for each in Forks(reader.store.directory).all()
    ]


def _asked_for(
    reader: Reader, peer: Peer, everything: list[QuarantineEntry], given: params.Purge
) -> list[QuarantineEntry]:
    chosen = everything
    if given.ids is not None:
        by_id = {entry.id: entry for entry in everything}
        chosen = [by_id.get(name) or _find(reader, peer, name) for name in given.ids]
    if given.session is None:
        return chosen
    return [entry for entry in chosen if _is_of(author(reader, entry.side.version), given.session)]


def _holders(
    reader: Reader,
    paths: dict[bytes, bytes],
    staying: Sequence[QuarantineEntry],
    pinned: Sequence[erase.Pin],
) -> list[api.BytesHolder]:
    """Finds what else in the store still has a chunk of an erased entry.

    `paths` maps each chunk to that entry.
    """
    entries = {(entry.change.oid, entry.change.step): entry for entry in staying}
    found: dict[tuple[bytes, str], str] = {}
    for change in reader.store.readable_changes(0, reader.horizon):
        saved = erase.hashes_saved_by(reader, change) & paths.keys()
        if not (shared := saved | (erase.hashes(change.after_blocks) & paths.keys())):
            continue
        place = change.unlinked or reader.chains.place_at(change.oid, change.seq + 1)
        name = os.fsdecode(reader.chains.path(place, change.seq)) if place else "a file"
        ref = turn_ref(change.step[0])
        owner = f"{'turn' if change.step[0] > 0 else 'restore'} {ref}"
        if saved and (entry := entries.get((change.oid, change.step))):
            ref, owner = entry.id, f"quarantine entry {entry.id}"
        elif saved and (pins := [each for each in pinned if change.previous < each.point < change.seq]):
            checkpoint, fork = pins[0].checkpoint, pins[0].fork
            ref, owner = (
                (f"fork:{fork}", f"fork {fork}") if fork else (checkpoint, f"checkpoint {checkpoint}")
            )
        for chunk in shared:
            found.setdefault((paths[chunk], ref), f"{owner} has the same bytes, as {name}")
    return [
        {"path": os.fsdecode(path), "ref": ref, "reason": reason}
        for (path, ref), reason in sorted(found.items())
    ]
