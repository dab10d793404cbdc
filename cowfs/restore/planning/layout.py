"""Fits the actions on single files together into one directory tree.

conflicts.py looks at each file alone. This module finds the directory that each file goes into, and the
conflicts that arise between files: a name that is taken, or a directory that is gone or is not empty.
"""

import os
from operator import attrgetter
from stat import S_IFDIR

from cowfs.history.chains import NOW
from cowfs.history.live import LiveEntry
from cowfs.history.reader import Reader
from cowfs.history.versions import Version, before
from cowfs.restore.plan import Action, Draft, Folder, RestoreOptions
from cowfs.restore.planning.conflicts import ConflictCheck
from cowfs.restore.planning.mount_points import MountPoints
from cowfs.restore.problems import Code, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Meta
from cowfs.tree.nodes import Node

DirectoryAndName = tuple[Node, bytes]
_NO_DIRECTORY = "its directory cannot come back"
_TWO_FILES = "two files would come back under this name"


def one_action_per_name(actions: list[Action], plan: Draft) -> list[Action]:
    """Drops the second action on the same present file.

    After `mv a b`, the changes to both files lead to the name `b`. The action for `a` wins, as `a` is what is
    there.
    """
    claimed: set[DirectoryAndName] = set()
    dropped: set[Action] = set()
    for action in sorted(actions, key=attrgetter("is_successor")):
        if entry := action.current:
            if (entry.parent, entry.name) in claimed:
                dropped.add(action)
                if not action.removes:
                    plan.conflicts.append(Problem(action.path, Code.NAME_TAKEN, _TWO_FILES))
            claimed.add((entry.parent, entry.name))
    return [action for action in actions if action not in dropped]


class Layout:
    """Gives each action its destination, and collects in `blocked` those that cannot go ahead.

    A blocked action may leave a name taken that another needs, so the planner repeats this without the
    blocked actions until there are none.
    """

    def __init__(
        self,
        reader: Reader,
        check: ConflictCheck,
        options: RestoreOptions,
        actions: list[Action],
        successors: dict[int, int],
        mount_points: MountPoints,
    ) -> None:
        self._reader = reader
        self._live = reader.live
        self._check = check
        self._options = options
        self._successors = successors  # maps a removed directory to the one that was created with its name
        self.blocked: set[Action] = set()
        self.conflicts: list[Problem] = []
        self.failures: list[Problem] = []
        self.ruled_out: list[tuple[bytes, str]] = []
        self._kept_directories: dict[DirectoryAndName, Problem] = {}
        self._needless: set[Action] = set()
        self._implied: list[Action] = []
        self._placed: set[Action] = set()
        self._taken: set[tuple[Folder, bytes]] = set()
        self._folders: dict[int, Folder | None] = {}
        self._existing: dict[Node, Folder] = {}
        self._paths: dict[Folder, bytes] = {}
        self._makers = {
            a.target.oid: a for a in actions if a.recreates and a.target and a.target.kind == S_IFDIR
        }
        self._movers = {a.current.node: a for a in actions if a.moves and a.current}
        self._vacated: set[DirectoryAndName] = set()
        self._vacate(actions)
        for action in actions:
            self._place(action)
        for node, mover in self._movers.items():
            if node.kind == S_IFDIR and mover not in self.blocked and self._would_hold_itself(node, mover):
                self._block(
                    mover,
                    self.conflicts,
                    Code.DIRECTORY_CYCLE,
                    "the directory that it came from has been moved inside it",
                )
        self.actions = [action for action in (*actions, *self._implied) if action not in self._needless]
        self.notes = [note for spot, note in self._kept_directories.items() if spot not in self._vacated]
        for action in self.actions:
            if action not in self.blocked and (reason := mount_points.why_blocked(action)):
                self._block(action, self.conflicts, Code.MOUNT_POINT, reason)
                self.ruled_out += [(action.path, "merge"), (action.path, "force")]
        self._protect_restored_files()
        for action in self.actions:
            if action.destination and action not in self.blocked:
                action.set_path(self._path(*action.destination))

    def _vacate(self, actions: list[Action]) -> None:
        """Works out which names will be free. A directory goes only if the plan empties it."""
        emptied: list[tuple[Action, LiveEntry]] = []
        for action in actions:
            entry, action.displaced = action.current, ()
            if entry and action.going and entry.node.kind == S_IFDIR:
                emptied.append((action, entry))
            elif entry and (action.removes or action.goal):
                self._vacated.add((entry.parent, entry.name))
        receiving = (
            {self._live.directory(action.goal[0]) for action in actions if action.goal} if emptied else set()
        )
        staying: set[DirectoryAndName] = set()
        for action, entry in sorted(emptied, key=lambda pair: pair[0].from_path, reverse=True):
            try:
                left = [
                    name for name in self._live.listing(entry.node) if (entry.node, name) not in self._vacated
                ]
            except OSError as error:
                self._block(action, self.failures, Code.SYSTEM_ERROR, error.strerror or "")
                continue
            if not left and entry.node not in receiving:
                if action.removes or action.goal:
                    self._vacated.add((entry.parent, entry.name))
            elif action.empties or (self._options.force and not action.removes):
                self._displace(action, self._inside(entry))
                if action.removes or action.goal:
                    self._vacated.add((entry.parent, entry.name))
            elif action.removes:
                self._needless.add(action)
                staying.add((entry.parent, entry.name))
                if others := [name for name in left if (entry.node, name) not in staying]:
                    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
                    reason = f"the directory stays, as it also holds {os.fsdecode(min(others))}{more}"
                    self._kept_directories[entry.parent, entry.name] = Problem(
                        action.from_path, Code.DIRECTORY_NOT_EMPTY, reason
                    )
            else:
                self._block(
                    action,
                    self.conflicts,
                    Code.DIRECTORY_NOT_EMPTY,
                    "it is now a directory that holds others' files",
                )

    def _would_hold_itself(self, directory: Node, mover: Action) -> bool:
        """Whether the move would put the directory inside itself."""
        folder = mover.destination[0] if mover.destination else None
        seen = set()
        while folder and folder.node is not directory and folder not in seen:
            seen.add(folder)
            folder = self._above(folder)[0]
        return folder is not None and folder.node is directory

    def _above(self, folder: Folder) -> tuple[Folder | None, bytes]:
        """The parent and the name that the directory will have once the plan is applied."""
        node = folder.node
        mover = self._movers.get(node) if node else folder.maker
        if mover and mover.destination:
            return mover.destination
        return (self._existing_folder(node.parent), node.name) if node and node.parent else (None, b"")

    def _block(self, action: Action, problems: list[Problem], code: Code, message: str) -> None:
        self.blocked.add(action)
        problems.append(Problem(action.path, code, message))

    def _existing_folder(self, node: Node) -> Folder:
        folder = self._existing.get(node)
        if folder is None:
            folder = self._existing[node] = Folder(node)
        return folder

    def _folder(self, oid: int) -> Folder | None:
        """The directory with that object id. None if it is gone and cannot be created again."""
        if oid in self._folders:
            return self._folders[oid]
        self._folders[oid] = None
        if node := self._live.directory(oid):
            self._folders[oid] = self._existing_folder(node)
        elif oid not in self._makers and self._successors.get(oid, oid) != oid:
            self._folders[oid] = self._folder(self._successors[oid])
        elif maker := self._makers.get(oid) or self._add_missing_directory(oid):
            self._place(maker)
            self._folders[oid] = None if maker in self.blocked else maker.folder
        return self._folders[oid]

    def _add_missing_directory(self, oid: int) -> Action | None:
        """Adds an action to create a directory that other work removed, since a restored file needs it."""
        place = self._reader.chains.place_at(oid, NOW)
        if place is None:
            return None
        last = self._reader.store.change(self._reader.chains.object(oid).last)
        version = before(last) if last else None
        if version is None or version.kind != S_IFDIR:
            root = self._live.meta(self._live.tree.root)
            version = Version(
                Meta(root.mode, root.uid, root.gid, 0, root.mtime, 0, 0, 1, 0, False, None, b"")
            )
        action = self._makers[oid] = Action(self._reader.chains.path(place, NOW), None, version, place)
        self._implied.append(action)
        return action

    def _place(self, action: Action) -> None:
        """Sets the action's destination, or blocks it."""
        if action in self._placed or action.removes:
            return
        self._placed.add(action)
        entry, target = action.current, action.target
        if action.recreates and target and target.kind == S_IFDIR:
            action.folder = Folder(None, action)
        if action.goal is None:
            assert entry is not None
            action.destination = (self._existing_folder(entry.parent), entry.name)
            return
        folder, name = self._folder(action.goal[0]), action.goal[1]
        if folder is None:
            self._block(action, self.conflicts, Code.DIRECTORY_GONE, _NO_DIRECTORY)
            return
        action.destination = (folder, name)
        if folder.node:
            action.set_path(self._live.path(folder.node, name))
        if folder.node and not self._may_write_in(folder.node):
            self._block(action, self.failures, Code.OTHER_USER, "its directory belongs to another user")
        elif action.destination in self._taken:
            self._block(action, self.conflicts, Code.NAME_TAKEN, _TWO_FILES)
        elif folder.node and (occupant := self._live.child(folder.node, name)):
            self._resolve_taken_name(action, occupant)
        if action not in self._needless:
            self._taken.add(action.destination)

    def _may_write_in(self, directory: Node) -> bool:
        if self._options.guest is None:
            return True
        meta = self._live.meta(directory)
        return meta.uid == self._options.guest or bool(meta.mode & 0o002)

    def _resolve_taken_name(self, action: Action, occupant: LiveEntry) -> None:
        """Decides what happens when `occupant` has the name that the action needs."""
        entry, target = action.current, action.target
        if entry and (entry.parent, entry.name) == (occupant.parent, occupant.name):
            self._vacated.discard((entry.parent, entry.name))
            action.goal = None
            if target is None:
                self._needless.add(action)
                self.blocked.add(action)
        elif (occupant.parent, occupant.name) in self._vacated:
            return
        elif entry is None and action.folder and occupant.node.kind == S_IFDIR:
            action.folder = self._existing_folder(occupant.node)
            self._needless.add(action)
        elif entry is None and self._reader.versions.same(target, self._check.present(occupant)):
            self._needless.add(action)
        elif not self._options.force:
            self._block(action, self.conflicts, Code.NAME_TAKEN, "another file has taken its name since")
        else:
            action.fresh_time |= action.recreates
            self._displace(action, [*self._inside(occupant), occupant])

    def _inside(self, entry: LiveEntry) -> list[LiveEntry]:
        """Everything below the directory that no other action moves or removes, children first."""
        found: list[LiveEntry] = []
        for name in self._live.listing(entry.node) if entry.node.kind == S_IFDIR else ():
            if (entry.node, name) not in self._vacated and (child := self._live.child(entry.node, name)):
                found += [*self._inside(child), child]
        return found

    def _displace(self, action: Action, entries: list[LiveEntry]) -> None:
        """Has the action remove files that are in its way. They go to the quarantine."""
        action.displaced = [*action.displaced, *entries]
        self._vacated.update((each.parent, each.name) for each in entries)
        try:
            self._check.check_allowed(action)
        except Unavailable as reason:
            self._block(action, self.failures, Code.UNAVAILABLE, str(reason))

    def _protect_restored_files(self) -> None:
        """Blocks an action that would remove a file which this same plan restores.

        `--force` does not cover that.
        """
        displacing = [a for a in self.actions if a.displaced or (a.going and a.going.node.kind == S_IFDIR)]
        if not displacing:
            return
        placed = [a for a in self.actions if a.destination and a not in self.blocked]
        filled = {a.destination[0].node for a in placed if a.destination}
        staying = {(a.current.parent, a.current.name) for a in placed if a.current and not a.goal}
        for action in displacing:
            if any(each and each.node in filled for each in (*action.displaced, action.going)) or any(
                (each.parent, each.name) in staying for each in action.displaced
            ):
                self._block(
                    action, self.conflicts, Code.NAME_TAKEN, "it is in the way, and is itself being restored"
                )
        # A file cannot be restored if the action that creates its directory is blocked.
        while stranded := [
            a
            for a in placed
            if a not in self.blocked and a.destination and a.destination[0].maker in self.blocked
        ]:
            for action in stranded:
                self._block(action, self.conflicts, Code.DIRECTORY_GONE, _NO_DIRECTORY)

    def _path(self, folder: Folder, name: bytes) -> bytes:
        """The path that `name` will have once the plan is applied."""
        prefix = self._paths.get(folder)
        if prefix is None:
            self._paths[folder] = b""
            above, own_name = self._above(folder)
            if above:
                self._paths[folder] = self._path(above, own_name) + b"/"
            prefix = self._paths[folder]
        return prefix + name
