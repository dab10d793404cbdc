"""Selects the turns and steps that a request means, such as those that `undo` or `redo` takes back."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile

from cowfs.errors import CowfsError
from cowfs.history import points, refs
from cowfs.history.git.events import events_of
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under, unrecorded
from cowfs.history.refs import Work
from cowfs.history.routine_writes import has_significant, significant
from cowfs.history.versions import Version
from cowfs.protocol import params
from cowfs.review import concurrent_changes, summaries
from cowfs.store.records import Checkpoint, Turn
from cowfs.text import times
from cowfs.units import SQLITE
from cowfs.workspace.workspace import Peer, forbidden

WorkFilter = Callable[[Iterable[Work]], Iterator[Work]]
_TURNS_SEARCHED = 50


def is_of_session(turn: Turn, session: str | None) -> bool:
    return session is None or turn.session == session or (bool(session) and turn.within == session)


def visible_turns(
    reader: Reader, peer: Peer, session: str | None = None, before: int = 2**62
) -> Iterator[Turn]:
    """Yields the turns that have not expired and that the peer may see, newest first."""
    for turn in reader.store.turns(before):
        if not turn.expired and peer.may_see(turn) and is_of_session(turn, session):
            yield turn


def visible_restores(
    reader: Reader, peer: Peer, session: str | None = None, with_interrupted: bool = False
) -> Iterator[Turn]:
    for turn in reader.store.restores():
        is_listed = turn.kind != "rollback" or (with_interrupted and turn.interrupted_kind)
        if is_listed and not turn.expired and peer.may_see(turn) and is_of_session(turn, session):
            yield turn


def _counts_for_undo(reader: Reader, turn: Turn, session: str | None) -> bool:
    """Whether an undo without a REF may pick the turn.

    It skips unmarked turns, which are a person's edits, unless they were asked for or no turn was ever
    marked.
    """
    return refs.is_marked(turn) or session == "" or not reader.store.state.ever_marked


def resolve(reader: Reader, peer: Peer, ref: params.Ref) -> Work | Checkpoint:
    """Resolves any single REF, including `last` and times."""
    text = str(ref).strip()
    if text.startswith("@") and not reader.store.checkpoint(text):
        return points.at_time(reader.store, times.parse(text, time.time()), reader.horizon)
    if text.lower() != refs.LAST:
        found = refs.resolve(reader.store, text)
        if isinstance(found, Work):
            peer.require(found.turn)
        return found
    background = None
    for turn in visible_turns(reader, peer):
        if turn.started_by:
            if not background and has_significant(reader, reader.store.steps(turn.id)):
                background = refs.whole(reader.store, turn)
        elif _counts_for_undo(reader, turn, None) and has_changed(
            reader, work := refs.whole(reader.store, turn)
        ):
            return background if background and background.turn.started_by != turn.id else work
    if background:
        return background
    raise CowfsError("unknown_ref", "no turn has changed anything yet", "`cowfs log` lists the turns")


def has_changed(reader: Reader, work: Work) -> bool:
    """Whether the work has any net change, or a gap that may hide one."""
    # Work that ends by deleting an older file has changed something. This avoids computing the net changes of
    # a whole `rm -rf`.
    last = reader.store.change(max((step.last for step in work.steps), default=0))
    if last and last.unlinked and not last.linked and last.previous < work.point:
        return True
    return (
        any(step.first or step.gaps or step.ended is None for step in work.steps)
        and summaries.summary(reader, work).changed
    )


def touches(reader: Reader, work: Work, paths: Sequence[bytes]) -> bool:
    if any(is_under(path, paths) for gap in unrecorded(work.steps).values() for path in gap.paths):
        return True
    deltas = reader.deltas(work.steps)
    if any(delta.kind for delta in reader.within(deltas, paths)):
        return True
    if any(delta.kind and SQLITE.includes(path, delta.path) for path in paths for delta in deltas):
        return True  # A write to a database may change only its log.
    # A ref that is packed, or in a reftable, has a path but no file.
    ref_paths = [path for path in paths if b"refs/" in path or path.endswith(b"HEAD")]
    return bool(ref_paths and events_of(reader, deltas, ref_paths))


def everything_since(reader: Reader, peer: Peer, point: int) -> list[Work]:
    """The turns and restores with a change from `point` on, or that began then."""
    store = reader.store
    numbers = {change.step[0] for change in store.changes(point, reader.horizon)}
    for turns in (store.turns(), store.restores()):
        for turn in turns:
            if turn.point < point:
                break
            numbers.add(turn.id)
    works = [refs.whole(store, found) for number in numbers if (found := store.turn(number))]
    works = [
        work for work in works if work.turn.id < 0 or any(step.first or step.gaps for step in work.steps)
    ]
    if not all(peer.may_see(work.turn) for work in works):
        raise forbidden("the work of another user has come since")
    return sorted(works, key=lambda work: work.turn.point, reverse=True)


def for_undo(
    reader: Reader,
    peer: Peer,
    given: params.Undo,
    paths: Sequence[bytes],
    session: str | None,
    sift: WorkFilter = iter,
    admits: Callable[[Work], bool] = lambda _: True,
) -> list[Work]:
    """Returns the work to undo, newest first, with only the steps that are to be taken back.

    `sift` and `admits` filter the candidates, and apply only if no REF is given.
    """
    named = given.refs if given.refs is not None else [] if given.ref is None else [given.ref]
    ways = [given.refs is not None, given.ref is not None, given.count is not None, given.steps is not None]
    if sum(ways) > 1:
        raise CowfsError("usage", "a REF, --count and --steps each say what to undo", "give only one of them")
    if given.refs is not None:
        works = [_to_take_back(reader, peer, ref) for ref in named]
        revived = _add_steps_undone_among(reader, works)
        return [
            work
            for work in works
            if refs.pending(work.steps)
            or work.turn.id in revived
            or concurrent_changes.stops_a_bare_undo(reader, peer, work)
        ]
    if named:
        work = _to_take_back(reader, peer, named[0])
        return [*_later_background_work(reader, peer, work.turn, None), work] if work.is_whole else [work]

    def is_wanted(work: Work) -> bool:
        return (not paths or touches(reader, work, paths)) and admits(work)

    found = (_pending_steps if given.steps else _pending_turns)(reader, peer, session, is_wanted)
    by_ref = {
        each.ref: each
        for work in islice(sift(found), given.steps or given.count or 1)
        for each in (
            *(_later_background_work(reader, peer, work.turn, session) if work.is_whole else ()),
            work,
        )
    }
    return list(by_ref.values())


def _add_steps_undone_among(reader: Reader, works: Sequence[Work]) -> set[int]:
    """Adds to each turn in `works` the steps that a restore in `works` undid, and returns those turns' ids.

    Taking back that restore without them would apply those steps again.
    """
    by_id = {work.turn.id: work for work in works if work.is_whole}
    revived: set[int] = set()
    for number in sorted(number for number in by_id if number < 0):  # newest first
        restore = by_id[number]
        is_taken_back = number in revived or refs.pending(restore.steps)
        for step_id, was_undone in restore.turn.flipped if is_taken_back else ():
            work, step = by_id.get(step_id[0]), reader.store.step(step_id)
            if work and step and not was_undone:
                kept = work.steps if work.turn.id in revived else refs.pending(work.steps)
                work.steps = sorted([*(e for e in kept if e.id != step_id), step], key=lambda each: each.id)
                revived.add(work.turn.id)
    return revived


def newest_changes(
    reader: Reader, peer: Peer, paths: Sequence[bytes], session: str | None
) -> list[tuple[Work, list[bytes]]]:
    """Finds the newest turn whose change to each path is still in effect, and groups the paths by turn."""
    wanted = [path for path in dict.fromkeys(paths) if not is_under(path, set(paths) - {path})]
    found, ever_changed = [], set()
    for turn in visible_turns(reader, peer, session):
        whole = refs.whole(reader.store, turn)
        changed = [path for path in wanted if touches(reader, whole, [path])]
        ever_changed.update(changed)
        work = Work(turn, refs.pending(whole.steps), is_whole=True)
        if ours := [path for path in changed if _is_in_effect(reader, work, path)]:
            found.append((work, ours))
            wanted = [path for path in wanted if path not in ours]
        if not wanted:
            break
    if unknown := [path for path in wanted if path not in ever_changed]:
        message = f"no recorded turn changed {os.fsdecode(unknown[0]) or '.'}"
        raise CowfsError("no_such_path", message, "`cowfs log --deleted` lists the turns that deleted files")
    return found


def _is_in_effect(reader: Reader, work: Work, path: bytes) -> bool:
    deltas = [delta for delta in reader.within(reader.deltas(work.steps), [path]) if delta.kind]
    if not deltas:
        return touches(reader, work, [path])
    return not all(_is_as_it_was(reader, delta) for delta in reader.attempts.remaining(deltas))


def _is_as_it_was(reader: Reader, delta: Delta) -> bool:
    entry = delta.old and delta.kind == "modified" and reader.live.at(delta.old.place)
    if not entry or not delta.old:
        return False
    return reader.versions.same(delta.old.version, Version(reader.live.meta(entry.node), node=entry.node))


def _to_take_back(reader: Reader, peer: Peer, ref: params.Ref) -> Work:
    work = resolve(reader, peer, ref)
    if isinstance(work, Checkpoint):
        raise CowfsError(
            "usage",
            f"{ref} is a {'time' if work.name.startswith('@') else 'checkpoint'}, not a change",
            f"`cowfs restore {ref}` returns to it",
        )
    work.steps = refs.pending(work.steps) or work.steps
    return work


def _later_background_work(reader: Reader, peer: Peer, turn: Turn, session: str | None) -> list[Work]:
    """Returns what the turn's background processes wrote between its end and its session's next turn."""
    if not refs.is_marked(turn):
        return []
    # Older stores do not record which turn started a process, so all that the session wrote next counts.
    origins = (turn.id, 0) if turn.kind == "run" or session is not None else (turn.id,)
    found: list[Work] = []
    for later in visible_turns(reader, peer):
        if later.id <= turn.id:
            break
        if later.session == turn.session and (refs.is_marked(later) or later.started_by in origins):
            steps = refs.pending(reader.store.steps(later.id))
            found = [] if refs.is_marked(later) else [*found, Work(later, steps, True)] if steps else found
    return found


def _pending_turns(
    reader: Reader, peer: Peer, session: str | None, is_wanted: Callable[[Work], bool]
) -> Iterator[Work]:
    """Yields the turns that can be undone, newest first.

    Background work is yielded separately, unless the turn that started it is next and takes it along.
    """
    background: list[Work] = []
    for turn in visible_turns(reader, peer, session):
        if turn.started_by:
            background.append(Work(turn, refs.pending(reader.store.steps(turn.id)), is_whole=True))
        elif _counts_for_undo(reader, turn, session):
            whole = refs.whole(reader.store, turn)
            work = Work(turn, refs.pending(whole.steps), is_whole=True)
            is_pending = _has_remaining_changes(reader, whole, work) and is_wanted(work)
            if is_pending and not any(map(reader.attempts.on_all_of, work.steps)):
                background = [each for each in background if each.turn.started_by != turn.id]
            yield from (each for each in background if _is_worth_undoing(reader, each) and is_wanted(each))
            background = []
            if is_pending or (concurrent_changes.stops_a_bare_undo(reader, peer, work) and is_wanted(work)):
                yield work
    yield from (each for each in background if _is_worth_undoing(reader, each) and is_wanted(each))


def _has_remaining_changes(reader: Reader, whole: Work, remaining: Work) -> bool:
    """Whether the steps of `whole` that are not undone, given as `remaining`, have a net change."""
    if not remaining.steps:
        return False
    if any(step.undone for step in whole.steps):
        return reader.assess(remaining.steps, reader.deltas(remaining.steps))[0].changed
    return has_changed(reader, whole)


def _is_worth_undoing(reader: Reader, background: Work) -> bool:
    """Whether an undo without a REF should pick this background work.

    Otherwise a server that keeps writing its log, or rewriting files that were just undone, would use up
    every undo.
    """
    if not has_significant(reader, background.steps):
        return False
    turn, store = background.turn, reader.store
    earlier = takewhile(lambda each: each.id > turn.started_by, islice(store.turns(turn.id), _TURNS_SEARCHED))
    same = (each for each in earlier if each.started_by == turn.started_by)
    undone = [step for each in same for step in store.steps(each.id) if step.undone]
    tried = {delta.path for delta in reader.deltas(undone)}
    return not tried or any(each.delta.path not in tried for each in significant(reader, background.steps))


def _pending_steps(
    reader: Reader, peer: Peer, session: str | None, is_wanted: Callable[[Work], bool]
) -> Iterator[Work]:
    for turn in visible_turns(reader, peer, session):
        if turn.started_by or _counts_for_undo(reader, turn, session):
            steps = sorted(
                reader.store.steps(turn.id), key=lambda step: step.last or step.point, reverse=True
            )
            for work in [Work(turn, [step], is_whole=False) for step in steps] or [Work(turn, [], True)]:
                if not refs.pending(work.steps):
                    is_pending = False
                else:
                    is_pending = (_is_worth_undoing if turn.started_by else has_changed)(reader, work)
                if (is_pending or concurrent_changes.stops_a_bare_undo(reader, peer, work)) and is_wanted(
                    work
                ):
                    yield work


def for_redo(reader: Reader, peer: Peer, session: str | None, sift: WorkFilter = iter) -> list[Work]:
    """Returns the newest undo or restore that has not been taken back, if there is one."""
    turns = (turn for turn in visible_restores(reader, peer, session) if turn.kind != "redo")
    works = (refs.whole(reader.store, turn) for turn in turns)
    return list(islice(sift(work for work in works if not work.is_undone), 1))


def all_for_redo(reader: Reader, peer: Peer, session: str | None) -> list[Work]:
    """Returns every restore since the last ordinary change, newest first, or none if all are undone.

    Restores that were taken back are included, together with whatever took them back, which may have been a
    later `restore`.
    """
    store = reader.store
    works = (refs.whole(store, turn) for turn in visible_turns(reader, peer, session))
    newest = next((work for work in works if has_changed(reader, work)), None)
    changed_at = max(step.last or step.point for step in newest.steps) if newest else 0
    since = list(takewhile(lambda turn: turn.point > changed_at, visible_restores(reader, peer, session)))
    ours = {turn.id for turn in since}

    def is_within_them(turn: Turn) -> bool:
        """False for a redo of an undo from before that change, which must stay."""
        return turn.kind != "redo" or all(step[0] > 0 or step[0] in ours for step, _ in turn.flipped)

    found = [refs.whole(store, turn) for turn in takewhile(is_within_them, since)]
    return found if any(work.turn.kind != "redo" and not work.is_undone for work in found) else []


def _others_since(
    reader: Reader, peer: Peer, chosen: Sequence[Work], session: str | None = None
) -> Iterator[Turn]:
    """Yields the turns that are newer than every marked turn in `chosen`."""
    taken = {work.turn.id for work in chosen}
    newest = max(
        (work.turn.id for work in chosen if refs.is_marked(work.turn)), default=max(taken, default=0)
    )
    newer = takewhile(lambda turn: turn.id > newest, visible_turns(reader, peer, session))
    return (turn for turn in newer if turn.id not in taken)


def empty_since(reader: Reader, peer: Peer, chosen: Sequence[Work], session: str | None) -> Iterator[Work]:
    """The newer marked turns that have ended, and changed nothing that is recorded."""
    for turn in _others_since(reader, peer, chosen, session):
        if refs.is_marked(turn) and turn.ended:
            work = refs.whole(reader.store, turn)
            if not any(step.undone for step in work.steps) and not has_changed(reader, work):
                yield work


def unmarked_since(
    reader: Reader, peer: Peer, chosen: Sequence[Work], paths: Sequence[bytes]
) -> Iterator[Work]:
    """Yields the unmarked turns newer than `chosen` that changed something and are not undone."""
    for turn in _others_since(reader, peer, chosen):
        if not refs.is_marked(turn):
            work = refs.whole(reader.store, turn)
            is_in_effect = refs.pending(work.steps) and has_changed(reader, work)
            if is_in_effect and (not paths or touches(reader, work, paths)):
                yield work
