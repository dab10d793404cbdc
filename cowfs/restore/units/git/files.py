"""Turns decisions about the files of a git directory into actions."""

import time
from collections import defaultdict
from collections.abc import Iterable
from stat import S_IFDIR, S_IFREG

from cowfs.git.layout import Role, role_of
from cowfs.history.git.views import GitDirectory
from cowfs.history.net_changes import Delta
from cowfs.history.unit_locations import ChangeSite
from cowfs.history.versions import Version
from cowfs.restore.plan import Action, Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext
from cowfs.store.chunks import Unavailable
from cowfs.store.keys import name_key
from cowfs.store.records import Meta


class GitFileActions:
    """Builds the actions for files in one git directory.

    Paths are relative to that directory, and problems are recorded in `findings`.
    """

    def __init__(self, context: PlanContext, directory: GitDirectory, deltas: Iterable[Delta]) -> None:
        self._context = context
        self._directory = directory
        self.findings = Draft()
        self.check = context.conflict_check(self.findings)
        self.by_role: defaultdict[Role, list[tuple[bytes, Delta]]] = defaultdict(list)
        self.earlier = directory.sides(deltas, after=False)
        self.later = directory.sides(deltas, after=True)
        for delta in deltas:
            path = directory.path(delta.old) or directory.path(delta.new) or b""
            if delta.kind:
                self.by_role[role_of(path)].append((path, delta))

    def made(self, path: bytes) -> bool:
        return path in self.earlier and self.earlier[path] is None

    def removed(self, path: bytes) -> bool:
        return path in self.later and self.later[path] is None

    def is_as_left(self, delta: Delta) -> bool:
        """Whether the file is still as the work left it, and nothing else has taken its earlier name."""
        directory, versions = self._directory, self._context.reader.versions
        if not all(versions.same(*other_edit) for other_edit in delta.other_edits):
            return False
        if delta.new:
            entry = self._context.reader.live.at(delta.new.place)
            if entry is None or not self.check.is_as_left(delta.new.version, entry):
                return False
        origin = directory.path(delta.old)
        occupant = directory.entry(origin) if origin and not self.later.get(origin) else None
        return occupant is None or (
            delta.old is not None and delta.old.version.kind == S_IFDIR == occupant.node.kind
        )

    def force(self, deltas: Iterable[Delta]) -> list[Action]:
        """The actions that undo these deltas, whatever has happened to the files since."""
        actions = []
        for delta in deltas:
            if action := self.check.action_for(delta, True):
                path = self._directory.path(delta.old)
                occupant = self._directory.entry(path) if path and action.current is None else None
                if (
                    occupant
                    and occupant.node.kind == S_IFREG == action.file_kind
                    and not self.later.get(path or b"")
                ):
                    action.current, action.goal = occupant, None
                actions.append(action)
        return actions

    def if_as_left(self, deltas: Iterable[Delta]) -> list[Action]:
        """The actions that undo those deltas whose files have not changed since."""
        return self.force(filter(self.is_as_left, deltas))

    def _site_above(self, path: bytes) -> ChangeSite | None:
        site: ChangeSite | None = self._directory.site
        for name in path.split(b"/")[:-1]:
            site = site and site.children.get(name)
        return site

    def can_write(self, path: bytes) -> bool:
        if entry := self._directory.entry(path):
            return entry.node.kind != S_IFDIR
        above = (self._directory.entry(path[:at]) for at, letter in enumerate(path) if letter == ord("/"))
        return self._site_above(path) is not None and all(
            not each or each.node.kind == S_IFDIR for each in above
        )

    def write(self, path: bytes, data: bytes | None) -> list[Action]:
        """Replaces the file with `data`, or deletes it for None.

        As in git, a new file is renamed over the old one, so that no reader sees it half written.
        """
        entry, site = self._directory.entry(path), self._site_above(path)
        whole_path = self._directory.site.path_of(path)
        if data is None:
            if entry is None or entry.node.kind == S_IFDIR:
                return []
            action = Action(whole_path, entry, None, None)
        else:
            goal = (site.oid, path.rpartition(b"/")[2]) if site and not entry else None
            target = Version(self._meta(path, len(data)), data=data)
            action = Action(whole_path, entry, target, goal)
            action.recreates, action.content = True, self._context.reader.versions.content(target)
        try:
            self.check.check_allowed(action)
        except Unavailable as reason:
            self.findings.failures.append(Problem(whole_path, Code.UNAVAILABLE, str(reason)))
        return [action]

    def write_in_known_directory(self, path: bytes, data: bytes) -> list[Action]:
        """As `write`, for a directory that the history knows, though the work left no net change in it."""
        *above, name = path.split(b"/")
        oid = self._directory.site.oid
        for each in above:
            oid = oid and self._context.reader.store.id_at(name_key((oid, each)))
        actions = self.write(path, data) if oid else []
        for action in actions:
            action.goal = None if action.current else (oid, name)
        return actions

    def _meta(self, path: bytes, size: int) -> Meta:
        """The attributes for a written file.

        A new one copies HEAD's, which reflect `core.sharedRepository`.
        """
        models = (
            get(name) for name in (path, b"HEAD") for get in (self._directory.present, self.earlier.get)
        )
        model = next((each.meta for each in models if each and each.kind == S_IFREG), None)
        top = self._directory.site.node
        assert top is not None
        model = model or self._context.reader.live.meta(top)
        mode = S_IFREG | model.mode & 0o666
        return Meta(mode, model.uid, model.gid, size, time.time_ns(), 0, 0, 1, 0, False, None, b"")
