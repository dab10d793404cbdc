"""Plans the restore of a unit that only makes sense as a whole, such as a database."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from stat import S_IFDIR, S_IFREG
from typing import NamedTuple

from cowfs import units
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta
from cowfs.history.unit_locations import ChangeSite
from cowfs.history.versions import Version, links_up, same_attributes
from cowfs.linux.open_files import holders
from cowfs.restore.plan import Action, Draft
from cowfs.restore.planning.in_use import file_of
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.servers import servers_of
from cowfs.restore.units.unit import PlanContext, Unit
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change, meta_of

_PATHS_LISTED = 10


class UnitLocation(NamedTuple):
    """Where a unit is: a directory, or a main file in a directory."""

    kind: units.Kind
    site: ChangeSite
    main: bytes = b""  # empty where the unit is the whole directory

    def holds(self, site: ChangeSite, name: bytes) -> bool:
        return site is self.site and self.kind.includes(self.main, name)


class WholeUnit(Unit):
    """A unit whose files all go back to the same moment. Any later change to its data is a conflict."""

    def __init__(self, context: PlanContext, part: UnitLocation) -> None:
        super().__init__(context, part.site.path_of(part.main) if part.main else part.site.path)
        self.parts = [part]
        self.kind = part.kind
        self.has_moved = False  # later work gave its one file another name
        self._holders: list[int] = []
        self._is_at_stake = False

    @cached_property
    def _later(self) -> list[Delta]:
        return self.context.reader.net(self.kept)

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        reader, options = self.context.reader, self.context.options
        files = list(self._files())
        self._holders = self._find_holders([entry for _, entry in files])
        if not any(map(self._matters, self.deltas)):
            return [] if self._holders or self.kept else self._actions_for(self.deltas, Draft(), force=False)
        unrecorded = [(path, entry) for path, entry in files if self._is_unaccounted_for(path, entry)]
        # The report names the newest later change. An older one may belong to an undo that has since been
        # redone.
        later = sorted(filter(self._matters, self._later), key=lambda each: -_cause(each).seq)
        obstacles = [(delta.path, self._describe_change(delta)) for delta in later]
        obstacles += [(self._path(entry), "changed underneath the mount") for _, entry in unrecorded]
        deltas: Sequence[Delta] = self.deltas
        if self.kept and (obstacles or not self.has_moved):
            # The restored unit cannot contain later changes, so they are undone with the work.
            deltas = reader.net(sorted([*self.ours, *self.kept], key=attrgetter("seq")))
            if not unrecorded and not any(map(self._matters, deltas)):
                return []
        self._is_at_stake = True
        findings = Draft()
        actions = self._actions_for(deltas, findings, options.force)
        obstacles += [(each.path, each.message) for each in findings.conflicts]
        if self._holders and not (options.force and self.kind.survives_replacement):
            problems = plan.failures if options.force else plan.conflicts
            problems.append(
                Problem(
                    self.path,
                    Code.IN_USE,
                    f"this {self.kind.title} is open in {self._users()}; stop that first",
                )
            )
            plan.ruled_out += [(self.path, "force"), (self.path, "merge")]
        elif obstacles and not options.force:
            path, reason = obstacles[0]
            member = os.fsdecode(self._inner(path)) if self.parts[0].main else "a file in it"
            subject = "" if path == self.path else f"{member} was "
            plan.conflicts.append(
                Problem(
                    self.path,
                    Code.CHANGED_SINCE,
                    f"{subject}{reason}; this {self.kind.title} goes back only whole",
                )
            )
            plan.ruled_out.append((self.path, "merge"))
        else:
            actions = self._without_unrecorded_logs(unrecorded, actions, findings)
            actions = self._as_new_files(actions, files, findings) if self._holders else actions
            if failures := findings.failures or self.context.lost_contents(actions):
                plan.failures += failures
                self.give_up(plan)
            else:
                self.atomic_actions = actions
        if not self.atomic_actions:
            self.context.held_back.add(self.path)
        return self.atomic_actions

    def _actions_for(self, deltas: Sequence[Delta], findings: Draft, force: bool) -> list[Action]:
        check, lenient = self.context.conflict_check(findings), self.context.conflict_check(Draft())
        found = (
            check.action_for(delta, force or self._was_only_refreshed(delta))
            if self._matters(delta) or _is_directory(delta)
            else lenient.action_for(delta, True)
            for delta in deltas
            if delta.kind
        )
        return [action for action in found if action]

    def _matters(self, delta: Delta) -> bool:
        """Whether the delta changes the unit's data, rather than a scratch file or a cache."""
        old, new = delta.old, delta.new
        if delta.kind is None or (delta.kind == "renamed" and self.has_moved and not delta.rewritten):
            return False
        if self.context.is_back_in_place(delta):
            return False
        if delta.kind == "metadata" and old and new and same_attributes(old.version.meta, new.version.meta):
            return delta in self.deltas and self._holds_data(delta)
        if delta.kind == "modified" and old and new and self.kind.stat_cache:
            path = self._inner(self.context.survey.path(new.place))
            return self._holds_data(delta) and not self._is_refresh(path, old.version, new.version)
        return self._holds_data(delta)

    def _holds_data(self, delta: Delta) -> bool:
        return not all(
            self.kind.is_scratch(self._inner(self.context.survey.path(side.place)), side.version.meta.size)
            for side in (delta.old, delta.new)
            if side
        )

    def _inner(self, path: bytes) -> bytes:
        return path.rpartition(b"/")[2] if self.parts[0].main else self.parts[0].site.inner(path)

    def _path(self, entry: LiveEntry) -> bytes:
        return self.context.reader.live.path(entry.parent, entry.name)

    def _files(self) -> Iterator[tuple[bytes, LiveEntry]]:
        live = self.context.reader.live
        for kind, site, main in self.parts:
            markers = self.context.survey.markers(site)
            if site.node:
                entries = map(markers.entry, kind.members(markers, main)) if main else live.walk(site.node)
                for entry in entries:
                    if entry and entry.node.kind == S_IFREG:
                        yield self._inner(self._path(entry)), entry

    def _describe_change(self, delta: Delta) -> str:
        """Says what a later change did and who made it."""
        verb = "deleted" if delta.new is None else "made" if delta.old is None else "changed again"
        return f"{verb} {self.context.conflict_check(Draft()).author(_cause(delta))}"

    def _is_unaccounted_for(self, path: bytes, entry: LiveEntry) -> bool:
        """Whether the file was written underneath the mount since the work began."""
        reader, info = self.context.reader, entry.info
        if min(info.st_mtime_ns, info.st_ctime_ns) < self.context.span[0] or self.kind.is_scratch(
            path, info.st_size
        ):
            return False
        if path == self.kind.stat_cache and any(map(self._was_only_refreshed, [*self.deltas, *self._later])):
            return False
        oid = self.context.survey.oid_of(entry)
        last = reader.store.change(reader.chains.object(oid).last) if oid else None
        if last is None or last.after is None:
            return True
        left = Version(last.after, last, is_after=True)
        return not links_up(last.after, meta_of(info, None)) and not self.context.conflict_check(
            Draft()
        ).is_as_left(left, entry)

    def _without_unrecorded_logs(
        self, unrecorded: list[tuple[bytes, LiveEntry]], actions: list[Action], findings: Draft
    ) -> list[Action]:
        """Deletes the logs that were written underneath the mount, since they would be replayed over the
        restored database.

        Any other file that was written there cannot be restored, and is a failure.
        """
        met = {each.node for action in actions for each in (action.current, *action.displaced) if each}
        goals = {action.path for action in actions if action.goal}
        for inner, entry in unrecorded:
            path = self._path(entry)
            if entry.node in met or path in goals:
                continue
            if self.kind.is_log(inner):
                actions.append(Action(path, entry, None, None))
            else:
                findings.failures.append(
                    Problem(
                        path,
                        Code.NOT_RECORDED,
                        "it changed underneath the mount, so its earlier state is lost",
                    )
                )
        return actions

    def _as_new_files(
        self, actions: list[Action], files: list[tuple[bytes, LiveEntry]], findings: Draft
    ) -> list[Action]:
        """Makes the actions replace every file with a new inode.

        A process that has the database open caches pages of the present state, and would write them over the
        restored files.
        """
        check, versions = self.context.conflict_check(findings), self.context.reader.versions
        met = {action.current.node for action in actions if action.current}
        goals = {action.path for action in actions if action.goal}
        for _, entry in files:
            if entry.node not in met and (path := self._path(entry)) not in goals:
                actions.append(Action(path, entry, check.present(entry), None))
        for action in actions:
            try:
                check.check_allowed(action)
                if action.target and action.current and not action.recreates:
                    action.recreates, action.content = True, versions.content(action.target)
            except Unavailable as reason:
                findings.failures.append(Problem(action.path, Code.UNAVAILABLE, str(reason)))
        return actions

    def _find_holders(self, entries: list[LiveEntry]) -> list[int]:
        """The pids of the processes that have the unit open or locked, or that are its server."""
        users = self.context.users
        pids = {pid for locking in users.locking(entries).values() for pid in locking}
        files = [file_of(entry) for entry in entries]
        if not self.kind.survives_replacement:
            # A server goes on writing to files that were deleted under it, and would never see them return.
            gone = (delta.old for delta in self.deltas if delta.old and delta.old.version.kind == S_IFREG)
            files += [holders.FileIdentity(old.place[1], 0, *[old.version.meta.ino] * 2) for old in gone]
        for file in files:
            pids |= users.open_files.having_open(file)
        for part in self.parts:
            pids.update(servers_of(self.context, *part))
        return sorted(pids - {holders.UNKNOWN} or pids)

    def _users(self) -> str:
        return holders.describe(self._holders)

    def _stat_cache_meaning(self, version: Version, deltas: Iterable[Delta]) -> object | None:
        """Parses one version of the stat cache. `deltas` supply files that it refers to but that are gone."""
        markers = self.context.survey.markers(self.parts[0].site)

        def read(name: bytes) -> bytes | None:
            entry = markers.entry(name)
            present = [Version(meta_of(entry.info, None), node=entry.node)] if entry else []
            sides = (side for delta in deltas for side in (delta.new, delta.old) if side)
            past = (side.version for side in sides if side.place[1] == name)
            for each in [version] if name == self.kind.stat_cache else chain(present, past):
                with contextlib.suppress(Unavailable):
                    return self.context.reader.versions.read(each)
            return None

        return self.kind.meaning_of_stat_cache(read)

    def _is_refresh(self, path: bytes, one: Version, other: Version) -> bool:
        """Whether two versions of the file differ only in cached sizes and times, as after `hg status`."""
        if path != self.kind.stat_cache or not one.kind == other.kind == S_IFREG:
            return False
        deltas = [*self.deltas, *self._later]
        meaning = self._stat_cache_meaning(one, deltas)
        return meaning is not None and meaning == self._stat_cache_meaning(other, deltas)

    def _was_only_refreshed(self, delta: Delta) -> bool:
        """Whether every change to the file since `delta`, recorded or not, was only a refresh."""
        path = self._inner(self.context.survey.path(delta.new.place)) if delta.new else b""
        if not delta.new or path != self.kind.stat_cache:
            return False
        entry = self.context.reader.live.at(delta.new.place)
        present = entry and Version(meta_of(entry.info, None), node=entry.node)
        pairs = [*delta.other_edits, (delta.new.version, present)]
        return all(one and other and self._is_refresh(path, one, other) for one, other in pairs)

    def give_up(self, plan: Draft) -> None:
        super().give_up(plan)
        plan.notes.append(
            Problem(
                self.path,
                Code.UNIT_STAYS,
                f"this {self.kind.title} is left as it is: it goes back only whole",
            )
        )

    def report(self, plan: Draft) -> None:
        if self.atomic_actions and self._holders:
            stale = (
                f"{self._users()} still has the replaced files open, so what it writes is lost; restart it"
            )
            plan.notes.append(Problem(self.path, Code.IN_USE, stale))
        if self._is_at_stake:
            named = [pid for pid in self._holders if pid != holders.UNKNOWN]
            changed = [delta.path for delta in self.deltas if delta.kind]
            plan.units.append(
                {
                    "kind": self.kind.name,
                    "title": self.kind.title,
                    "path": os.fsdecode(self.path) or ".",
                    "paths": [os.fsdecode(path) for path in changed[:_PATHS_LISTED]],
                    "goes_back": bool(self.atomic_actions),
                    "holders": [{"pid": pid, "command": holders.command_of(pid)} for pid in named],
                }
            )


def _cause(delta: Delta) -> Change:
    side = delta.new or delta.old
    assert side and side.version.change
    return side.version.change


def _is_directory(delta: Delta) -> bool:
    return any(side.version.kind == S_IFDIR for side in (delta.old, delta.new) if side)
