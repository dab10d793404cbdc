"""Resolves the REF of a reading command: a turn or step, a range, a session, or everything since a point."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

from cowfs.errors import CowfsError
from cowfs.history import points, refs
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.protocol import params
from cowfs.review import selection
from cowfs.store.records import Checkpoint, Step, Turn
from cowfs.workspace.workspace import Peer

_SESSION = "session:"
_RANGE = re.compile(r"(.*?)\.\.\.?(.*)", re.DOTALL)


@dataclass
class Target:
    """The part of the history that a REF selects."""

    id: int | str  # A REF whose meaning does not change over time, unlike `last`.
    works: list[Work]  # oldest first
    start: int
    started: float
    ended: float | None
    is_single: bool = False  # one turn, step or restore
    is_a_point: bool = False  # A checkpoint or a time, which selects everything since.
    # If set, the target is every change from `start` up to this point, even where that splits a step.
    end: int | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for work in self.works for step in work.steps]

    @property
    def first_change(self) -> int:
        return max(self.start, min((step.first for step in self.steps if step.first), default=0))

    def deltas(self, reader: Reader) -> Sequence[Delta]:
        if self.end is None:
            return reader.deltas(self.steps)
        return reader.net(list(reader.store.changes(self.start, self.end)))

    def deltas_not_undone(self, reader: Reader) -> Sequence[Delta]:
        """Returns the net changes without what was undone.

        Restores are left out too, unless the target is one.
        """
        steps = [step for step in self.steps if not step.undone and (self.is_single or step.id[0] > 0)]
        if len(steps) == len(self.steps) and not any(map(reader.attempts.is_partly_undone, self.works)):
            return self.deltas(reader)
        changes = [
            each for each in reader.changes(steps) if not self.end or self.start <= each.seq < self.end
        ]
        return reader.net(reader.attempts.in_effect(changes))

    def point(self, reader: Reader, after: bool) -> int:
        """Returns the point just before the target, or just after it."""
        if not after or self.is_a_point:
            return self.start
        return self.end or points.point_after(reader.store, self.steps, self.start, reader.horizon)

    def time(self, after: bool) -> float:
        return (self.ended or time.time()) if after else self.started

    def title(self, after: bool) -> str:
        """Names the state before or after the target: `before 7`, `after 7.2`, or a checkpoint's name."""
        return str(self.id) if self.is_a_point else f"{'after' if after else 'before'} {self.id}"


def of_work(work: Work) -> Target:
    timed = work.turn if work.is_whole else work.steps[0]
    named = work.turn.id if work.is_whole and work.turn.id > 0 else work.ref
    return Target(named, [work], work.point, timed.started, timed.ended, is_single=True)


def resolve(reader: Reader, peer: Peer, ref: params.Ref | None, session: str | None = None) -> Target:
    """Resolves `ref`. A `session` limits it to that session's turns, and makes everything the default."""
    text = (refs.LAST if session is None else "..") if ref is None else str(ref).strip()
    if not reader.store.checkpoint(text):
        if text.startswith(_SESSION):
            text, session = "..", text.removeprefix(_SESSION)
        if ends := _RANGE.fullmatch(text):
            target = _range(reader, peer, ends[1].strip(), ends[2].strip(), session)
            return target if session is None else _of_session(target, session, is_all=text == "..")
    found = _bound(reader, peer, text)
    if isinstance(found, Work):
        target = of_work(found)
    else:
        target = _span(reader, peer, found.name, found.point, reader.horizon, found.time, found.time)
        target.is_a_point = True
    return target if session is None else _of_session(target, session, is_all=False)


def for_a_state(reader: Reader, peer: Peer, ref: params.Ref) -> Target:
    """Like `resolve`, but refuses a time before the history began, since the state then is not known."""
    if is_several(reader, ref):
        return resolve(reader, peer, ref)
    found = selection.resolve(reader, peer, ref)
    if isinstance(found, Work):
        return of_work(found)
    return Target(found.name, [], found.point, found.time, found.time, is_a_point=True)


def undoable_turns(target: Target) -> list[Work]:
    """Returns the target's turns that are not undone, newest first."""
    works = (Work(work.turn, refs.pending(work.steps), work.is_whole) for work in reversed(target.works))
    return [work for work in works if work.steps and work.turn.id > 0]


def is_several(reader: Reader, ref: params.Ref) -> bool:
    """Whether the REF is a range or a session."""
    text = str(ref).strip()
    return (text.startswith(_SESSION) or ".." in text) and not reader.store.checkpoint(text)


def _bound(reader: Reader, peer: Peer, text: str) -> Work | Checkpoint:
    """Resolves one end of a range."""
    try:
        return selection.resolve(reader, peer, text)
    except CowfsError as error:
        if error.code != points.BEFORE_THE_HISTORY:
            raise
    # For a time before the history began, start at its beginning.
    return points.beginning(reader.store, reader.horizon)


def _span(
    reader: Reader, peer: Peer, name: str, start: int, end: int, started: float, ended: float | None
) -> Target:
    works = [
        Work(work.turn, steps, work.is_whole)
        for work in reversed(selection.everything_since(reader, peer, start))
        if (steps := [s for s in work.steps if s.point < end and max(s.point, s.last) >= start])
    ]
    return Target(name, works, start, started, ended, end=end)


def _range(reader: Reader, peer: Peer, first: str, last: str, session: str | None) -> Target:
    one, other = (_bound(reader, peer, text) if text else None for text in (first, last))
    names = [
        "" if each is None else each.ref if isinstance(each, Work) else each.name for each in (one, other)
    ]
    start = one.point if one else 0
    until = reader.horizon if other is None else other.point
    if isinstance(other, Work):
        until = max([until, *(step.point for step in other.steps)])
    if start > until:
        raise CowfsError("usage", f"{first} came after {last}", f"the older comes first: `{last}..{first}`")
    if isinstance(one, Checkpoint) or isinstance(other, Checkpoint):
        start = start or points.oldest_point(reader.store, reader.horizon)
        opening, closing = (of_work(each) if isinstance(each, Work) else each for each in (one, other))
        end = closing.point(reader, after=True) if isinstance(closing, Target) else until
        target = _span(reader, peer, "..".join(names), start, end, 0, None)
        target.started = opening.time if isinstance(opening, Checkpoint) else _first_time(target.works)
        target.ended = closing.time if isinstance(closing, Checkpoint) else _last_time(target.works)
        return target
    works = sorted(_between(reader, one, other), key=lambda work: work.turn.point)
    for work in works:
        if selection.is_of_session(work.turn, session):
            peer.require(work.turn)
    return _of_works("..".join(names), works, reader.horizon)


def _between(reader: Reader, one: Work | None, other: Work | None) -> Iterator[Work]:
    """Yields the work in a range. Turns are chosen by their start, so overlapping turns stay whole."""

    def is_late_enough(turn: Turn) -> bool:
        return one is None or turn.point >= one.turn.point

    store = reader.store
    for turn in chain(takewhile(is_late_enough, store.turns()), takewhile(is_late_enough, store.restores())):
        if (other and turn.point > other.turn.point) or (turn.expired and one is None):
            continue
        steps = store.steps(turn.id)
        whole = len(steps)
        if one and not one.is_whole:
            steps = [step for step in steps if step.point >= one.point]
        if other and not other.is_whole and turn.id == other.turn.id:
            steps = [step for step in steps if step.point <= other.point]
        if len(steps) == whole:
            yield Work(turn, steps, is_whole=True)
        else:
            yield from (Work(turn, [step], is_whole=False) for step in steps)


def _of_session(target: Target, session: str, is_all: bool) -> Target:
    works = [work for work in target.works if selection.is_of_session(work.turn, session)]
    if not works:
        where = "" if is_all else f" in {target.id}"
        raise CowfsError(
            "unknown_ref", f"there is no turn of session {session!r}{where}", "`cowfs log` names the sessions"
        )
    return _of_works(_SESSION + session if is_all else target.id, works, target.start)


def _of_works(name: int | str, works: list[Work], if_none: int) -> Target:
    start = min((work.point for work in works), default=if_none)
    return Target(name, works, start, _first_time(works), _last_time(works))


def _first_time(works: list[Work]) -> float:
    return min((of_work(work).started for work in works), default=0.0)


def _last_time(works: list[Work]) -> float | None:
    ends = [of_work(work).ended for work in works]
    return None if None in ends else max(filter(None, ends), default=0.0)
