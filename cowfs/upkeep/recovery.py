"""Finishes the records that a killed daemon or a power cut left open."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from stat import S_IFDIR, S_IFREG

from cowfs.capture.identity import Identities
from cowfs.history.live import Live
from cowfs.history.versions import links_up
from cowfs.store.chunks import Unavailable
from cowfs.store.reasons import Reason
from cowfs.store.records import ROOT, Change, Extent, Gap, Step, StepId, Turn, meta_of
from cowfs.store.store import Store
from cowfs.tree.nodes import READ

# Coarse clocks stamp a file up to a tick before or after we read the time; the heartbeat is older still.
_LAST_CHANGE_SLACK_NS = 10**6
_HEARTBEAT_SLACK_NS = 2 * 10**9
_WRITE_BACK_SECONDS = 60  # The kernel writes a dirty page within about 35.
_POWER_CUTS_KEPT = 16


def account_for_lost_writes(store: Store, live: Live, machine: str) -> None:
    """Adds a gap to the open turns if the end of the journal may be lost. Call before `recover`."""
    state = store.state
    tails = {key: loss for key, loss in store.losses().items() if loss.is_tail and not loss.mended}
    if _was_cut_off(store, machine):
        for key in tails:
            # After a power cut, unsynced frames may hold anything, which is not damage.
            store.note_loss(None, key)
        state.power_cuts = [*state.power_cuts, state.heartbeat][-_POWER_CUTS_KEPT:]
        _accept_lost_file_writes(store, live)
        _account_for_held_files(store, live)
        _note_gap(store, Reason.POWER_CUT, "(the machine stopped)")
    elif tails:
        _note_gap(store, Reason.RECORDS_LOST, "(the journal was damaged)")


def _was_cut_off(store: Store, machine: str) -> bool:
    """Whether the machine restarted, or is another one, since the store was left open.

    `state.machine` is set by a mount or by beginning a turn, and cleared when the store is closed.
    """
    return store.state.machine not in ("", machine)


def _note_gap(store: Store, reason: Reason, label: str) -> None:
    state = store.state
    turns = [turn for number in state.open if number > 0 and (turn := store.turn(number))]
    if all(turn.kind == "unmarked" for turn in turns):
        # A whole marked turn may have been lost. Add a placeholder, which also keeps its id from being
        # reused.
        when = max(store.stamps.last_change, state.heartbeat) / 1e9 or time.time()
        turns.append(Turn(state.next_turn, "marked", label, "", "", 0, when, store.tick()))
        store.put_turn(turns[-1])
        state.open.append(state.next_turn)
        state.next_turn, state.turns = state.next_turn + 1, state.turns + 1
    for turn in turns:
        steps = store.steps(turn.id) or [Step((turn.id, 1), "", "", turn.started, store.tick())]
        steps[-1].gaps[reason], steps[-1].summary = Gap(1, []), None
        store.put_step(steps[-1])
    store.put_state()


def _recent_changes(store: Store) -> Iterator[Change]:
    since = store.state.heartbeat / 1e9 - _WRITE_BACK_SECONDS
    turns = [turn for each in (store.turns(), store.restores()) for turn in each]
    points = [turn.point for turn in turns if turn.ended is None or turn.ended > since]
    return store.readable_changes(min(points)) if points else iter(())


def _account_for_held_files(store: Store, live: Live) -> None:
    """Marks held files that the power cut lost, or saves them again if they are still in the workspace.

    A record may have reached the disk before the rename or the bytes that it refers to.
    """
    for change in _recent_changes(store):
        extent, before = change.before_blocks, change.before
        if not extent or not extent.is_held or not before or change.seq in store.chunker.returned:
            continue
        with contextlib.suppress(Unavailable):
            store.held.as_found(change)
            continue
        change.before_blocks, change.why_unsaved = Extent(extent.first, extent.end, []), Reason.POWER_CUT
        entry = live.at(change.unlinked) if change.unlinked else live.locate(change.oid)
        found = entry and meta_of(entry.info, None)
        if (
            entry
            and found
            and (found.ino, found.size, found.mtime) == (before.ino, before.size, before.mtime)
        ):
            with contextlib.suppress(OSError):
                saving, fd = store.chunks.begin_saving(), live.tree.fd(entry.node, READ)
                change.before_blocks, change.why_unsaved = (
                    store.chunks.stream(saving, fd, extent.first, extent.end),
                    Reason.NONE,
                )
        store.put_change(change)


def _accept_lost_file_writes(store: Store, live: Live) -> None:
    """Updates the records of files that lost unsynced writes, so they do not look changed underneath.

    The blocks that were never saved are still in those files.
    """
    newest = {change.oid: change for change in _recent_changes(store)}
    for change in newest.values():
        if change.kind != S_IFREG or not change.after or change.after_blocks:
            continue
        entry = live.locate(change.oid)
        if entry is None or entry.info.st_ino != change.after.ino:
            continue
        found = live.meta(entry.node)
        if found.ctime <= change.after.ctime and not links_up(change.after, found):
            change.after.ctime = found.ctime
            _shorten(store, change, found.size)


def _shorten(store: Store, change: Change, size: int) -> None:
    """Cuts recorded sizes to `size`, so that lost appends do not come back as zeros in earlier versions."""
    while change.after or change.before:
        if change.after:
            change.after.size = size
        before = change.before
        is_last = before is None or before.size <= size or change.before_blocks is not None
        earlier = None if is_last else store.change(change.previous)
        if before and not is_last and not (earlier and earlier.after_blocks):
            before.size = size
        store.put_change(change)
        if earlier is None or earlier.after_blocks:
            return
        change = earlier


def recover(
    store: Store,
    live: Live,
    identities: Identities,
    machine: str,
    keep_open: bool = False,
    open_files: Iterable[int] = (),
) -> list[int]:
    """Completes the open steps and turns, and returns the restores that were interrupted.

    Those restores stay open until they are rolled back. With `keep_open`, turns and steps stay open for a
    daemon that has taken over the mount. `open_files` are the dead daemon's descriptors, which may be the
    only way to reach a file whose known name was removed.
    """
    state = store.state
    latest_own = store.stamps.last_change + _LAST_CHANGE_SLACK_NS
    if _was_cut_off(store, machine):
        latest_own = max(latest_own, state.heartbeat + _HEARTBEAT_SLACK_NS)
    turns = [turn for number in state.open if (turn := store.turn(number))]
    interrupted = [turn.id for turn in turns if turn.is_all_or_nothing]
    steps = {step.id: step for turn in turns for step in store.steps(turn.id) if step.ended is None}
    if steps:
        # Changes before `start` are complete, and the steps' records already include them.
        start = min(max(step.point, min(step.last, state.sealed)) for step in steps.values())
        changes = list(store.readable_changes(start))
        _retract_unperformed(store, changes, live, identities)
        changes = _without_unperformed_batch(changes, live, identities)
        still_open = {info.st_ino: info for info in map(os.fstat, open_files) if info.st_nlink}
        spans: dict[StepId, list[int]] = {}
        for change in changes:
            spans.setdefault(change.step, [change.seq, 0])[1] = change.seq
        for change in {change.oid: change for change in changes}.values():
            if change.after is None and (change.linked or not change.unlinked or _has_other_names(change)):
                _seal(store, live, change, latest_own, still_open)
        for step in steps.values():
            first, last = spans.get(step.id, (0, 0))
            step.first = step.first if 0 < step.first < start else first
            step.last = last or (step.first and min(step.last, start))
    ended = max(store.stamps.last_change, state.heartbeat) / 1e9
    for step in steps.values():
        if step.id[0] in interrupted or not keep_open:
            step.ended = min(time.time(), max(ended, step.started))
        store.put_step(step)
    for turn in turns:
        if turn.id not in interrupted and not keep_open:
            turn.ended = min(time.time(), max(ended, turn.started))
            store.put_turn(turn)
    state.open = [turn.id for turn in turns if turn.id in interrupted or keep_open]
    state.machine, state.sealed = machine if keep_open else "", state.clock
    store.put_state()
    return interrupted


def _has_other_names(change: Change) -> bool:
    return change.kind != S_IFDIR and change.before is not None and change.before.nlink > 1


def _retract_unperformed(store: Store, changes: list[Change], live: Live, identities: Identities) -> None:
    """Removes the last record if its operation never ran.

    Records are written first and operations run one at a time, so only the last can be affected.
    """
    if not changes or changes[-1].seq < store.state.sealed or changes[-1].after:
        return
    last = changes[-1]
    if last.unlinked and last.before:
        entry = live.at(last.unlinked)
        happened = not entry or (entry.info.st_ino, entry.info.st_ctime_ns) != (
            last.before.ino,
            last.before.ctime,
        )
    else:
        happened = not last.linked or live.at(last.linked) is not None
    if not happened:
        count = 2 if last.joined else 1
        first = changes[-count]
        identities.retract(changes[-count:])
        del changes[-count:]
        live.forget_directories()
        if first.seq in store.held.files:
            _unlink_held(store, changes, live, first)


def _without_unperformed_batch(changes: list[Change], live: Live, identities: Identities) -> list[Change]:
    """Removes the records of files that a restore recorded in a batch, but never created."""
    unperformed = [
        change
        for change in {change.oid: change for change in changes}.values()
        if change.step[0] < 0
        and not change.before
        and not change.after
        and change.linked
        and not live.at(change.linked)
    ]
    identities.retract(unperformed)
    live.forget_directories()
    retracted = {change.seq for change in unperformed}
    return [change for change in changes if change.seq not in retracted]


def _unlink_held(store: Store, changes: list[Change], live: Live, retracted: Change) -> None:
    """Removes the store's hard link to a file that a rename was about to replace.

    Linking and unlinking change the ctime, so the file's record is updated. Otherwise it would look edited
    underneath.
    """
    store.held.let_go(retracted.seq)
    store.held.unlink(retracted.seq)
    entry, before = live.locate(retracted.oid), retracted.before
    previous = next((each for each in changes if each.seq == retracted.previous), None)
    previous = previous or store.change(retracted.previous)
    if entry and before and previous and (previous.after is None or links_up(previous.after, before)):
        found = live.meta(entry.node)
        if (found.ino, found.size, found.mtime) == (before.ino, before.size, before.mtime):
            previous.wrote |= previous.after is None
            previous.after = found
            store.put_change(previous)


def _seal(
    store: Store, live: Live, change: Change, latest_own: int, still_open: Mapping[int, os.stat_result]
) -> None:
    """Ends an open edit run by recording the file's present metadata as what the run left."""
    entry = live.locate(change.oid)
    node = live.tree.root if change.oid == ROOT else entry.node if entry else None
    if node:
        change.after = live.meta(node)
    elif change.before and change.before.ino in still_open and change.kind == S_IFREG:
        change.after = meta_of(still_open[change.before.ino], None)
    else:
        return
    # Whether it was written is not known; saying so only makes readers compare the contents.
    change.wrote = True
    if change.after.ctime > latest_own and change.kind != S_IFDIR:
        # The file was changed underneath after the daemon died. A ctime of 0 matches no later record.
        change.after.ctime = 0
    store.put_change(change)
