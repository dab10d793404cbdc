"""Describes changes to a repository in git's terms: branches, commits and stash entries."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from cowfs import units
from cowfs.git.graph import Ancestry, Graph
from cowfs.git.layout import is_shared, split_worktree
from cowfs.git.objects import Objects
from cowfs.git.refs import STASH, UNKNOWN, is_id, target_of
from cowfs.git.reftable import ReflogEntry
from cowfs.history.git.views import GitDirectory, GitSnapshot, Timeline
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader, is_under
from cowfs.history.unit_locations import ChangeSite, UnitSurvey
from cowfs.protocol import api
from cowfs.store.records import Change

EventKind = Literal["created", "deleted", "moved", "stays", "rescued"]
_MAY_HOLD_REFS = re.compile(rb"(?:^|/)(?:HEAD$|packed-refs$|objects$|refs(?:/|$)|reftable/)")
_NOUNS = {b"refs/heads/": "branch ", b"refs/tags/": "tag ", b"refs/remotes/": "remote branch "}
_MOST_COUNTED = 2000  # commits, for one ref
_REFS_COUNTED = 50
_COMMITS_LISTED = 10


def short_name(ref: bytes) -> str:
    worktree, name = split_worktree(ref)
    if worktree:
        return f"{os.fsdecode(name)} of worktree {os.fsdecode(worktree.split(b'/')[1])}"
    prefix = next((prefix for prefix in (*_NOUNS, b"refs/") if ref.startswith(prefix)), b"")
    return os.fsdecode(ref.removeprefix(prefix))


def _title(ref: bytes) -> str:
    return next((noun for prefix, noun in _NOUNS.items() if ref.startswith(prefix)), "") + short_name(ref)


def _short_value(value: bytes | None) -> str:
    if target := target_of(value):
        return short_name(target)
    return value[:7].decode() if value and is_id(value) else "a damaged value"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def is_reported(ref: bytes) -> bool:
    """Whether changes to the ref are reported. Git's bookkeeping refs, such as ORIG_HEAD, are not."""
    return is_shared(ref) or split_worktree(ref)[1] == b"HEAD"


class GitEventReader:
    """Builds the events for one repository.

    With `taking_back` their text describes what a restore does, and otherwise what the recorded work did.
    """

    def __init__(self, site: ChangeSite, graph: Graph, taking_back: bool) -> None:
        self._site = site
        self._graph = graph
        self._taking_back = taking_back
        self._gains, self._losses = ("back", "taken back") if taking_back else ("added", "dropped")
        self._counts_left = _REFS_COUNTED

    def event(
        self, ref: bytes, kind: EventKind, old: bytes | None, new: bytes | None, text: str
    ) -> api.GitEvent:
        was, now = (os.fsdecode(target_of(each) or each) if each else None for each in (old, new))
        return {
            "repository": os.fsdecode(self._site.path) or ".",
            "ref": os.fsdecode(ref),
            "kind": kind,
            "old": was,
            "new": now,
            "added": None,
            "dropped": None,
            "commits": [],
            "text": text,
        }

    def whole(self, exists: bool) -> api.GitEvent:
        """The event for a repository that was created or deleted as a whole."""
        words = ("removed", "deleted, back whole") if self._taking_back else ("deleted", "created")
        return self.event(
            b"HEAD", "created" if exists else "deleted", None, None, f"repository: {words[exists]}"
        )

    def move(self, ref: bytes, old: bytes | None, new: bytes | None) -> api.GitEvent:
        if old is None:
            words = "deleted, back at" if self._taking_back else "created at"
            return self.event(ref, "created", old, new, f"{_title(ref)}: {words} {_short_value(new)}")
        if new is None:
            words = "removed" if self._taking_back else "deleted"
            return self.event(ref, "deleted", old, new, f"{_title(ref)}: {words}, was at {_short_value(old)}")
        words = (
            f"back {'on' if target_of(new) else 'at'}"
            if self._taking_back
            else f"moved from {_short_value(old)} to"
        )
        event = self.event(ref, "moved", old, new, f"{_title(ref)}: {words} {_short_value(new)}")
        if not ref.startswith(b"refs/tags/") and self.count(event, old, new):
            event["text"] = f"{short_name(ref)}: {self._summary(event, 'commit', 'commits')}"
        return event

    def count(self, event: api.GitEvent, old: bytes | None, new: bytes | None) -> bool:
        """Adds the commits between `old` and `new` to the event.

        Returns False if they cannot be counted, or if counting would take too long.
        """
        self._counts_left -= 1
        if not (old and new and is_id(old) and is_id(new)) or self._counts_left < 0:
            return False
        sides = []
        for tip, other in ((new, old), (old, new)):
            known = Ancestry(self._graph, [other], 2 * _MOST_COUNTED)
            sides.append(found := self._graph.beyond(tip, known, _MOST_COUNTED))
            if known.gave_up or len(found) == _MOST_COUNTED or not all(map(self._graph.commit, found)):
                return False
        self._list(event, *sides)
        return True

    def stash(self, old: Sequence[ReflogEntry], new: Sequence[ReflogEntry]) -> Iterator[api.GitEvent]:
        was, now = (dict.fromkeys(entry.new for entry in reversed(entries)) for entries in (old, new))
        if was.keys() != now.keys():
            kind: EventKind = "moved" if was and now else "deleted" if was else "created"
            event = self.event(STASH, kind, next(iter(was), None), next(iter(now), None), "")
            self._list(event, [each for each in now if each not in was], [e for e in was if e not in now])
            event["text"] = f"stash: {self._summary(event, 'entry', 'entries')}"
            yield event

    def _list(self, event: api.GitEvent, added: list[bytes], dropped: list[bytes]) -> None:
        event["added"], event["dropped"] = len(added), len(dropped)
        for ids in (added, dropped):
            for each in islice(ids, _COMMITS_LISTED):
                commit = self._graph.commit(each)
                subject = commit.subject.decode(errors="replace") if commit else ""
                event["commits"].append({"id": each.decode(), "subject": subject, "dropped": ids is dropped})

    def _summary(self, event: api.GitEvent, one: str, many: str) -> str:
        parts = ((event["dropped"], self._losses), (event["added"], self._gains))
        return ", ".join(f"{_counted(count, one, many)} {verb}" for count, verb in parts if count)


def events_of(
    reader: Reader, deltas: Sequence[Delta], paths: Sequence[bytes] = (), taking_back: bool = False
) -> list[api.GitEvent]:
    """The events for the refs at or below `paths` that the net changes moved, in any repository."""
    deltas = [delta for delta in deltas if _MAY_HOLD_REFS.search(delta.path)]
    if not deltas:
        return []
    survey = UnitSurvey(reader, deltas)
    by_top: defaultdict[ChangeSite, list[Delta]] = defaultdict(list)
    for delta in deltas:
        side = delta.old or delta.new
        if side and (top := survey.top_of(side.place)) and top.kind is units.GIT:
            by_top[top].append(delta)
    return [
        event
        for top, inside in by_top.items()
        for event in _events(GitDirectory(reader, survey, top), inside, taking_back)
        if not paths or is_under(top.path_of(os.fsencode(event["ref"])), paths)
    ]


def _events(directory: GitDirectory, deltas: list[Delta], taking_back: bool) -> Iterator[api.GitEvent]:
    site = directory.site
    before, after = (directory.sides(deltas, after=side).get(b"objects", True) for side in (False, True))
    objects = Objects(GitSnapshot(directory, {}))
    event_reader = GitEventReader(site, Graph(objects.read), taking_back)
    if not (before and after):
        yield event_reader.whole(exists=bool(after))
        return
    run = Timeline(directory, deltas, (), ()).runs[0]
    if directory.has_met_the_unknown or directory.entry(b"HEAD") is None:
        # Reading every later change is slow, so it is done only if the present files were not enough.
        run = Timeline(directory, deltas, (), _later_changes(directory, deltas)).runs[0]
    for ref, (old, new) in sorted(run.moves.items()):
        if ref != STASH and is_reported(ref) and UNKNOWN not in (old, new):
            yield event_reader.move(ref, old, new)
    if STASH in run.logged:
        logs = run.before.log(STASH), run.after.log(STASH)
        yield from event_reader.stash(logs[0], logs[1]) if logs[0] is not None and logs[1] is not None else ()


def _later_changes(directory: GitDirectory, deltas: list[Delta]) -> list[Change]:
    survey, reader = directory.survey, directory.reader
    changes = (side.version.change for delta in deltas for side in (delta.old, delta.new) if side)
    last = max(change.seq for change in changes if change)
    return [
        change
        for change in reader.store.changes(last + 1, reader.horizon)
        if any(survey.top_of(place) is directory.site for place in survey.places(change))
    ]
