"""The `log` method: lists turns and restores, optionally only those that changed some path or text."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from cowfs.capture.turns.open_turns import turn_ref
from cowfs.errors import CowfsError
from cowfs.history import displayed_changes, refs
from cowfs.history.lineage import revisions
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under, unrecorded
from cowfs.history.refs import Work
from cowfs.protocol import api, params
from cowfs.retention import expiry
from cowfs.review import describe, log_filters, selection, show, targets
from cowfs.review.path_filter import PathFilter
from cowfs.review.summaries import summary_or_damaged
from cowfs.review.text_filter import TextFilter
from cowfs.store import unmounted_spans
from cowfs.workspace.workspace import Peer, Workspace

_CHANGES_PER_TURN = 2  # A turn with a cached summary reads no change, but counts as this many.
_CHANGES_BETWEEN_RELEASES = 1000
_SEARCHED_FOR_A_GONE_FILE = 50_000


class _Names:
    """Tells what a file was called at each point. Ask about newer points first; it reads back lazily."""

    def __init__(self, reader: Reader, path: bytes) -> None:
        self._reader = reader
        self._revisions = revisions(reader, path, reader.horizon, reach=_SEARCHED_FOR_A_GONE_FILE)
        self._since = [next(self._revisions, None)]  # the oldest revision under each name, newest first

    def at(self, point: int) -> bytes | None:
        while (oldest := self._since[-1]) and oldest.kind != "oldest" and oldest.point > point:
            older = next(self._revisions, None)
            self._since[-1:] = [older] if older and older.place == oldest.place else [oldest, older]
        then = next((each for each in self._since if each and each.point <= point), self._since[-1])
        return then and self._reader.chains.path(then.place, point)


class _Filter:
    """Decides which turns match all the filters of a request."""

    def __init__(self, workspace: Workspace, reader: Reader, peer: Peer, given: params.Log) -> None:
        self._workspace, self._reader, self._given = workspace, reader, given
        self._paths = workspace.paths(given.paths)
        self._names = [_Names(reader, path) for path in self._paths if path]
        self.text = TextFilter(peer, given.search or "", searches_git=bool(self._paths))
        self._path_filter = PathFilter(reader, workspace.path, given.no_ignored)
        self._patterns = log_filters.PathPatterns(reader, self._paths, given.name)
        self._since = log_filters.earliest(given.since)
        self.narrows = bool(self._paths or given.no_ignored or self._patterns.is_in_use)

    def paths_in(self, work: Work) -> list[bytes]:
        """The paths that were asked for, as the work knew them. For a pattern, those that it matches."""
        if self._patterns.is_in_use:
            return [delta.path for delta in self.deltas(work)]
        return self._named_paths(work)

    def _named_paths(self, work: Work) -> list[bytes]:
        points = (max([work.point, *(step.last + 1 for step in work.steps)]), work.point)
        former = (names.at(point) for names in self._names for point in points)
        return list(dict.fromkeys([*self._paths, *filter(None, former)]))

    def deltas(self, work: Work) -> list[Delta]:
        everything, named = self._reader.deltas(work.steps), self._named_paths(work)
        if not self._patterns.is_in_use:
            return self._path_filter.displayed(everything, named, work.point)
        return [
            delta
            for delta in self._path_filter.displayed(everything, (), work.point)
            if any(self._matches(side.path, named) for side in (delta.old, delta.new) if side)
        ]

    def _matches(self, path: bytes, named: Sequence[bytes]) -> bool:
        if is_under(path, named):
            return self._patterns.has_the_name(path)
        # A pattern such as `*.lock` or `config` is not meant for git's own files.
        is_candidate = b".git" not in path.split(b"/") and (not named or self._patterns.matches_a_glob(path))
        return is_candidate and self._patterns.has_the_name(path)

    def _deleted_something(self, work: Work) -> bool:
        if not summary_or_damaged(self._reader, work).deleted:
            return False
        # Git deletes files of its own all the time, so they count only if the whole repository went.
        deltas = [delta for delta in self.deltas(work) if self._paths or b"/.git/" not in b"/" + delta.path]
        return "deleted" in displayed_changes.kinds(deltas)

    def counts(self, work: Work) -> api.Counts:
        return describe.counts(displayed_changes.kinds(self.deltas(work)))

    def passes(self, work: Work) -> bool:
        given, timed = self._given, work.turn if work.is_whole else work.steps[0]
        if timed.ended and timed.ended < self._since:
            return False
        if given.grep and not log_filters.has_in_a_label(self._workspace, work, given.grep, given.secrets):
            return False
        if given.deleted and not self._deleted_something(work):
            return False
        if given.search:
            return any(self.text.passes(self._reader.versions, delta) for delta in self.deltas(work))
        if not self.narrows:
            return True
        gaps = (path for gap in unrecorded(work.steps).values() for path in gap.paths)
        is_gap = any(self._is_asked_for(path) and self._path_filter.passes(path) for path in gaps)
        return is_gap or bool(self.deltas(work))

    def _is_asked_for(self, path: bytes) -> bool:
        if self._patterns.is_in_use:
            return self._matches(path, self._paths)
        return is_under(path, self._paths or [b""])


def _steps_of(work: Work) -> list[Work]:
    return [Work(work.turn, [step], False) for step in work.steps]


def _matching(reader: Reader, peer: Peer, given: params.Log, wanted: _Filter) -> Iterator[Work]:
    turns = selection.visible_turns(reader, peer, given.session, given.before or 2**62)
    released_at = read_when_shrunk = 0
    for number, turn in enumerate(turns, 1):
        work = refs.whole(reader.store, turn)
        # List an unmarked turn if any one step changed something, even if a later step reverted it.
        by_step = len(work.steps) > 1 and (given.steps or not refs.is_marked(turn))
        parts = _steps_of(work) if by_step else [work]
        is_listed = refs.is_marked(turn) or any(summary_or_damaged(reader, part).changed for part in parts)
        if is_listed and any(map(wanted.passes, parts)):
            yield work
        peer.progress(number, reader.store.state.turns)
        # After the caches are dropped, a file that many turns change is read again from its newest change. So
        # drop them only once more has been read for the first time than again, which keeps the cost linear.
        chains = reader.chains
        progress = chains.changes_read - chains.rereads + (number - released_at) * _CHANGES_PER_TURN
        if progress > _CHANGES_BETWEEN_RELEASES + chains.rereads:
            reader.forget()
            reader.chains.read_before_from, released_at, read_when_shrunk = turn.point, number, 0
        elif chains.changes_read > read_when_shrunk + _CHANGES_BETWEEN_RELEASES:
            chains.shrink()
            reader.store.tables.release_pages()
            read_when_shrunk = chains.changes_read


def log(workspace: Workspace, peer: Peer, given: params.Log) -> api.Log:
    before = given.before or 2**62
    with workspace.reading() as reader:
        store, wanted = reader.store, _Filter(workspace, reader, peer, given)
        works = _matching(reader, peer, given, wanted)
        turns = [
            _turn(workspace, reader, peer, given, wanted, work) for work in islice(works, given.n or None)
        ]
        more = bool(given.n) and next(works, None) is not None
        oldest = turns[-1]["id"] if more else 0
        restores = []
        for record in selection.visible_restores(reader, peer, given.session, with_interrupted=True):
            if record.after_turn < oldest:
                break
            if record.after_turn < before and wanted.passes(work := refs.whole(store, record)):
                restores.append(describe.restore(work, workspace.is_dead))
                restores[-1]["partly_undone"] = reader.attempts.is_partly_undone(work)
        spans = takewhile(lambda span: span.after_turn >= oldest, unmounted_spans.spans(store))
        result: api.Log = {
            "turns": turns,
            "more": more,
            "restores": restores,
            "checkpoints": [
                describe.checkpoint(each)
                for each in store.checkpoints()
                if (each.pinned or each.point >= store.state.expired_before)
                and peer.may_see_checkpoint(each, store.turn(each.after_turn))
            ],
            "unmounted": [
                describe.unmounted(span)
                for span in spans
                if span.after_turn < before and not span.is_between_runs
            ],
        }
        if given.search:
            result["unsearched"] = describe.problems(wanted.text.unsearched.items())
        if given.paths and not peer.is_guest:
            result["expired"] = [
                {"path": os.fsdecode(path) or ".", "ref": turn_ref(last.turn), "time": last.time}
                for path in workspace.paths(given.paths)
                if (last := expiry.last_expired(store, path))
            ]
        return result


def _turn(
    workspace: Workspace, reader: Reader, peer: Peer, given: params.Log, wanted: _Filter, work: Work
) -> api.Turn:
    summary = summary_or_damaged(reader, work)
    entry = describe.turn(work.turn, work.is_undone)
    entry["counts"] = wanted.counts(work) if wanted.narrows else describe.summary_counts(summary)
    entry["coverage"] = summary.coverage
    entry["partly_undone"] = reader.attempts.is_partly_undone(work)
    paths = wanted.paths_in(work)
    if paths:
        entry["paths"] = [os.fsdecode(path) or "." for path in paths]
    if given.steps:
        entry["steps"] = []
        for described, step in zip(
            show.steps_of(reader, work, not wanted.narrows), _steps_of(work), strict=True
        ):
            if wanted.passes(step):
                entry["steps"].append(described)
                if wanted.narrows:
                    described["counts"] = wanted.counts(step)
                if given.patch:
                    described["patch"] = _patch(workspace, reader, peer, given, step, paths)
    if given.patch:
        entry["patch"] = _patch(workspace, reader, peer, given, work, paths)
    return entry


def _patch(
    workspace: Workspace, reader: Reader, peer: Peer, given: params.Log, work: Work, paths: Sequence[bytes]
) -> str:
    options = params.Diff(secrets=given.secrets, no_ignored=given.no_ignored)
    found = show.diff_of(workspace, reader, peer, targets.of_work(work), paths, options)
    if found["next"] is not None:
        raise CowfsError(
            "too_large",
            f"the patch of turn {work.ref} is too large to list",
            f"`cowfs diff {work.ref}` gives it",
        )
    return found["patch"]
