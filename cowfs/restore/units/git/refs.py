"""Decides which refs are restored and which stay.

If a ref stays, the commits that the work dropped from it get a rescue ref, so that git does not prune them.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from cowfs.git.editing import Update
from cowfs.git.graph import Ancestry
from cowfs.git.layout import is_shared
from cowfs.git.refs import PACKED, STASH, UNKNOWN, is_id
from cowfs.git.reftable import ReflogEntry
from cowfs.history.git.events import GitEventReader, is_reported, short_name
from cowfs.history.git.views import Timeline
from cowfs.protocol import api
from cowfs.restore.units.git.objects import ObjectCheck

RESCUED = b"refs/cowfs/rescued/"
_GONE = "cannot go back: git has pruned what it pointed at, and the history does not hold it"
_LONGEST_SEARCH = 100_000  # commits. Giving up costs only a rescue that was not needed.


@dataclass
class RefDecisions:
    """The decisions about a repository's refs."""

    update: Update = field(default_factory=Update)
    staying: list[bytes] = field(default_factory=list)
    rescues: dict[bytes, tuple[bytes, bytes]] = field(default_factory=dict)  # by new name: the ref, its value
    failures: list[tuple[bytes, str]] = field(default_factory=list)  # by ref


class RefPlanner:
    """Decides the refs of one repository. `wanted` has the earlier value of each ref that now differs."""

    def __init__(
        self,
        timeline: Timeline,
        object_check: ObjectCheck,
        is_chosen: Callable[[bytes], bool],
        pushed: set[bytes],
        fork: str = "",
    ) -> None:
        """With the name of a `fork` that is being adopted, its commits are rescued on a branch."""
        self._fork = fork
        self.pushed = pushed
        self._timeline = timeline
        self._now = timeline.now
        self._stock = object_check
        self._is_chosen = is_chosen
        self.decisions = RefDecisions()
        self.wanted = {
            ref: moves[0][0]
            for ref, moves in timeline.moves.items()
            if moves[0][0] != self._now.get(ref) and ref != STASH
        }

    def is_free(self, ref: bytes) -> bool:
        """Whether the ref already has its earlier value, or can return to it without losing later work."""
        if ref not in self.wanted:
            return ref in self._timeline.moves or not self._timeline.was_moved_by_others(ref)
        if ref in self.pushed:
            return False
        value = self.wanted[ref]
        return (
            value != UNKNOWN and not self._timeline.was_moved_by_others(ref) and self._stock.is_whole(value)
        )

    def decide(self, is_held: Callable[[bytes], bool]) -> RefDecisions:
        """Makes the decisions. `is_held` says whether a ref must stay because its worktree does."""
        values, chosen = self.decisions.update.values, list(filter(self._is_chosen, self.wanted))
        values.update((ref, self.wanted[ref]) for ref in chosen if not is_held(ref) and self.is_free(ref))
        for ref in list(self._clashing()):
            del values[ref]
        for ref in chosen:
            if ref not in values and is_reported(ref):
                self._stay(ref)
        # If the earlier `packed-refs` is lost, there is no way to know which refs were deleted from it.
        if any(run.has_lost_packed_refs for run in self._timeline.runs) and self._is_chosen(PACKED):
            self.decisions.failures.append(self._not_known(PACKED))
        for ref in {ref for run in self._timeline.runs for ref in (*run.logged, *run.moves)}:
            if self._is_chosen(ref):
                self._restore_log(ref, stays=ref not in values and (ref in self.wanted or is_held(ref)))
        for ref, value in values.items():
            if value and is_id(value) and len(chain := self._stock.graph.peel(value)) > 1:
                self.decisions.update.peeled[ref] = chain[-1]
        return self.decisions

    def _clashing(self) -> Iterator[bytes]:
        """The returning refs whose names clash with another: git does not allow both `feat` and `feat/x`."""
        values = self.decisions.update.values
        returning = [ref for ref, value in values.items() if value and not self._now.get(ref)]
        remaining = {ref for ref in self._now.names if values.get(ref, True)} if returning else set()
        folders = {folder for ref in remaining for folder in _folders(ref)}
        return (ref for ref in returning if ref in folders or not remaining.isdisjoint(_folders(ref)))

    def _stay(self, ref: bytes) -> None:
        """Records that the ref stays, and rescues the commits that the work dropped from it."""
        decisions, graph = self.decisions, self._stock.graph
        decisions.staying.append(ref)
        for old, new in self._timeline.moves[ref]:
            if old == UNKNOWN:
                decisions.failures.append(self._not_known(ref))
            elif old and is_id(old):
                tip = graph.peel(old)[-1]
                if not self._stock.is_whole(old):
                    decisions.failures.append((ref, _GONE))
                    continue
                # The commits of a detached HEAD need no rescue if some branch still reaches them.
                is_kept = not is_shared(ref) and tip in self._stock.in_use
                holders = [self._now.resolve(ref), new]
                if ref in self.pushed:
                    holders += decisions.update.values.values()  # The local branch usually returns to it.
                if not is_kept and not any(self._leads_to(each, tip) for each in holders):
                    self._rescue(ref, old)

    def _not_known(self, ref: bytes) -> tuple[bytes, str]:
        return ref, f"cannot go back, as its earlier value is not known: {self._timeline.why_unknown}"

    def _leads_to(self, value: bytes | None, commit: bytes) -> bool:
        return bool(
            value and is_id(value) and commit in Ancestry(self._stock.graph, [value], _LONGEST_SEARCH)
        )

    def _rescue(self, ref: bytes, value: bytes) -> None:
        label = os.fsencode(short_name(ref)).replace(b"/", b"-").replace(b" ", b"-")[:100]
        names = [RESCUED + label + b"-" + value[:length] for length in (7, len(value))]
        if self._fork and ref.startswith((b"refs/heads/", b"HEAD")):
            # A fork's name may hold what git forbids in a ref's, such as "..".
            branch = os.fsencode("refs/heads/fork-" + re.sub(r"[.@]", "-", self._fork))
            names = [branch, *(branch + b"-" + value[:length] for length in (7, len(value)))]
        planned = self.decisions.update.values
        name = next((name for name in names if planned.get(name, self._now.get(name)) in (None, value)), None)
        if name is None:
            self.decisions.failures.append(
                (ref, f"its commit {value.decode()} has no name to be rescued under")
            )
            return
        self.decisions.rescues[name] = ref, value
        if self._now.get(name) is None:
            self.decisions.update.values[name] = value

    def _restore_log(self, ref: bytes, stays: bool) -> None:
        """Restores the ref's log.

        Entries that the work removed return, before any later ones. Entries that the work added are removed,
        unless the ref stays where the work put it.
        """
        update, present = self.decisions.update, self._now.log(ref)
        entries = present
        for run in reversed(self._timeline.runs):
            if ref in run.logged:
                old, new = run.before.log(ref), run.after.log(ref)
                is_alike = bool(run.before.stack()) == bool(self._now.stack())
                if entries is None or old is None or new is None or not is_alike:
                    self.decisions.failures += [self._not_known(ref)] * (ref == STASH)
                    return
                entries = _taken_back(old, new, entries, ref == STASH, keeps_own=stays and ref != STASH)
        if present is None or entries is None:
            return
        known = set(present)
        entries = [entry for entry in entries if entry in known or self._is_whole(ref, entry)]
        if ref == STASH:
            self._point_stash(present, entries)
        if not update.values.get(ref, self._now.get(ref)):
            entries = []
        if entries != present:
            update.logs[ref] = entries

    def _is_whole(self, ref: bytes, entry: ReflogEntry) -> bool:
        is_whole = self._stock.is_whole(entry.new) and (ref == STASH or self._stock.is_whole(entry.old))
        self.decisions.failures += [(ref, f"an entry {_GONE}")] * (ref == STASH and not is_whole)
        return is_whole

    def _point_stash(self, present: list[ReflogEntry], entries: list[ReflogEntry]) -> None:
        """Points `refs/stash` at the newest entry of the restored stash."""
        timeline = self._timeline
        if entries != present:
            for number, entry in enumerate(entries):
                entries[number] = entry._replace(
                    old=entries[number - 1].new if number else b"0" * len(entry.new)
                )
        value = entries[-1].new if entries else None
        if not entries and not present and STASH in timeline.moves:
            # A stash with no log is a plain ref.
            value = timeline.moves[STASH][0][0]
            if value == UNKNOWN or timeline.was_moved_by_others(STASH) or not self._stock.is_whole(value):
                return
        if value != self._now.get(STASH):
            self.decisions.update.values[STASH] = value

    def events(self, event_reader: GitEventReader) -> Iterator[api.GitEvent]:
        decisions, now = self.decisions, self._now
        for ref, value in sorted(decisions.update.values.items()):
            if is_reported(ref) and ref != STASH and ref not in decisions.rescues:
                yield event_reader.move(ref, now.get(ref), value)
        if STASH in decisions.update.logs:
            yield from event_reader.stash(now.log(STASH) or [], decisions.update.logs[STASH])
        for ref in decisions.staying:
            yield event_reader.event(
                ref, "stays", now.get(ref), now.get(ref), f"{short_name(ref)}: stays where it is"
            )
        for name, (ref, value) in decisions.rescues.items():
            event = event_reader.event(name, "rescued", None, value, "")
            is_counted = event_reader.count(event, now.resolve(ref), value)
            event["commits"] = [each for each in event["commits"] if not each["dropped"]]
            count, event["dropped"] = event["added"], 0 if is_counted else None
            commits = f"{count:,} dropped commit{'s' * (count != 1)}" if count else "dropped commits"
            event["text"] = f"{short_name(ref)}: {commits} kept at {os.fsdecode(name)}"
            branch = "rescued/" + os.fsdecode(name.removeprefix(RESCUED))
            where = [] if event["repository"] == ".git" else [f"--git-dir={event['repository']}"]
            event["command"] = shlex.join(["git", *where, "branch", branch, os.fsdecode(name)])
            if self._fork:
                kept_at = short_name(name)
                event["text"] = f"{short_name(ref)}: the fork's commits are on {kept_at}"
                event["command"] = shlex.join(["git", *where, "merge", kept_at])
            yield event


def _folders(ref: bytes) -> Iterator[bytes]:
    return (ref[:at] for at, letter in enumerate(ref) if letter == ord("/"))


def _taken_back(
    old: Sequence[ReflogEntry],
    new: Sequence[ReflogEntry],
    present: Sequence[ReflogEntry],
    is_stash: bool,
    keeps_own: bool,
) -> list[ReflogEntry]:
    """The `present` reflog with the change from `old` to `new` reversed."""

    def key(entry: ReflogEntry) -> object:
        return entry.new if is_stash else entry  # Dropping from the stash rewrites its neighbour's `old`.

    was, left, now = ({key(entry) for entry in log} for log in (old, new, present))
    going = set() if keeps_own else left - was
    return [
        *(entry for entry in old if key(entry) in now or key(entry) not in left),
        *(entry for entry in present if key(entry) not in was and key(entry) not in going),
    ]
