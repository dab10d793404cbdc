"""The plan of a restore: one action for each file, and the problems that the report will name."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from stat import S_IFDIR
from types import MappingProxyType
from typing import NamedTuple

from cowfs.history.deleted_trees import DeletedFile, DeletedTrees
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Kind
from cowfs.history.reader import is_under
from cowfs.history.versions import Content, Version
from cowfs.protocol import api
from cowfs.restore.problems import Code, Problem
from cowfs.store.records import Place
from cowfs.tree.nodes import Node


@dataclass(frozen=True)
class RestoreOptions:
    """The command's options that bear on its plan."""

    merge: bool = False
    skip_conflicts: bool = False
    force: bool = False
    keep_times: bool = False
    guest: int | None = None  # the uid of a guest, who may change only that user's files
    exact: bool = False  # git objects that were made since are removed too


class Folder:
    """The directory that a file goes into. Either it exists (`node`), or an action creates it (`maker`)."""

    __slots__ = ("maker", "node")

    def __init__(self, node: Node | None, maker: "Action | None" = None) -> None:
        self.node = node
        self.maker = maker


class Action:
    """What a restore does to one file, directory or link.

    `current` is the file as it is now, and `target` is the version that must be there afterwards. With no
    `current` the file is created. With a `goal` it is moved. With neither `target` nor `goal` it is removed.
    """

    __slots__ = (
        "blocks",
        "content",
        "current",
        "destination",
        "displaced",
        "empties",
        "folder",
        "fresh_time",
        "from_path",
        "goal",
        "is_successor",
        "link_to",
        "path",
        "present",
        "recreates",
        "target",
    )

    def __init__(
        self, path: bytes, current: LiveEntry | None, target: Version | None, goal: Place | None
    ) -> None:
        self.path = self.from_path = path
        self.current = current
        self.present: Version | None = None  # the version of `current`, if planning has read it
        self.target = target
        self.goal = goal  # the directory id and name to move to, or to create the file at
        self.destination: tuple[Folder, bytes] | None = None  # its final directory and name
        self.recreates = current is None  # `target` is created as a new file, replacing any `current`
        self.content: Content | None = None  # None leaves the contents as they are
        self.blocks: Sequence[int] = ()  # the blocks to write when `current` is rewritten in place
        self.displaced: Sequence[LiveEntry] = ()  # others' files in the way, children first
        self.empties = False  # `current` is a directory that goes with whatever is in it
        self.is_successor = False  # `current` is a later file that took the name of the changed one
        self.link_to: Node | None = None  # another name of the file that is to come back
        self.folder: Folder | None = None  # the directory that this action makes
        self.fresh_time = False  # the file gets a new mtime, so that build tools notice the change

    def set_path(self, path: bytes) -> None:
        """Keeps the present object if it is equal, as it usually is, since the delta refers to it too."""
        if path != self.path:
            self.path = path

    @property
    def removes(self) -> bool:
        return self.target is None and self.goal is None

    @property
    def going(self) -> LiveEntry | None:
        """The present file, if this action removes it or replaces it with a new one."""
        return self.current if self.removes or self.recreates else None

    @property
    def moves(self) -> bool:
        return self.goal is not None and not self.recreates

    @property
    def file_kind(self) -> int:
        if self.target:
            return self.target.kind
        assert self.current is not None
        return self.current.node.kind

    @property
    def kind(self) -> Kind:
        if self.removes:
            return "deleted"
        if self.moves:
            return "renamed"
        if self.current is None and not self.displaced:
            return "added"
        return "modified" if self.recreates or self.content else "metadata"

    def quarantined(self) -> list[LiveEntry]:
        """The files whose present contents this action overwrites or removes."""
        overwrites = self.removes or self.recreates or self.content
        entries = [*self.displaced, *([self.current] if self.current and overwrites else [])]
        return [entry for entry in entries if entry.node.kind != S_IFDIR]


class TreeFile(NamedTuple):
    """A file of a deleted tree, as a plan lists it. Such files have no `Action`, which saves memory."""

    path: bytes
    gone: DeletedFile
    kind: Kind = "added"


@dataclass
class Draft:
    """A plan while `make_plan` builds it. `Plan` explains the fields. Only planning code sees a draft."""

    actions: list[Action] = field(default_factory=list)
    retimed: list[Action] = field(default_factory=list)
    replaced: dict[Action, os.stat_result] = field(default_factory=dict)
    trees: DeletedTrees = field(default_factory=DeletedTrees)
    conflicts: list[Problem] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    left: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    rebuild: list[bytes] = field(default_factory=list)
    git: list[api.GitEvent] = field(default_factory=list)
    units: list[api.Unit] = field(default_factory=list)
    bundles: list[tuple[bytes, list[Action]]] = field(default_factory=list)
    # The path of a conflict, and an option such as "merge" that would not get past it.
    ruled_out: list[tuple[bytes, str]] = field(default_factory=list)

    def _tree_roots(self) -> dict[int, Action]:
        """For the root directory of each of `trees`, the action that creates it again, if there is one."""
        wanted = set(self.trees.tops)
        return {
            action.target.oid: action
            for action in (self.actions if wanted else ())
            if action.target
            and action.target.oid in wanted
            and action.folder
            and action.folder.maker is action
        }

    def add_trees(self, trees: DeletedTrees, path_of: Callable[[int], bytes]) -> None:
        """Adds the deleted trees. One whose root directory the plan does not create stays deleted."""
        self.trees = trees
        reported = [each.path for each in (*self.conflicts, *self.failures, *self.left)]
        for oid in sorted(set(trees.tops).difference(self._tree_roots())):
            trees.stranded.update(gone.oid for _, gone in trees.beneath(oid, b""))
            if not is_under(path_of(oid), reported):
                self.conflicts.append(
                    Problem(path_of(oid), Code.DIRECTORY_GONE, "this directory cannot be made anew")
                )

    def finish(self) -> "Plan":
        conflicting = {each.path for each in self.conflicts}
        ruled_out = {way for path, way in self.ruled_out if path in conflicting}
        return Plan(
            actions=tuple(self.actions),
            retimed=tuple(self.retimed),
            replaced=MappingProxyType(self.replaced),
            trees=self.trees,
            tree_roots=MappingProxyType(self._tree_roots()),
            conflicts=tuple(self.conflicts),
            failures=tuple(self.failures),
            left=tuple(self.left),
            notes=tuple(self.notes),
            rebuild=tuple(self.rebuild),
            git=tuple(self.git),
            units=tuple(self.units),
            bundles=tuple(self.bundles),
            ways_out=tuple(way for way in ("merge", "skip_conflicts", "force") if way not in ruled_out),
        )


@dataclass(frozen=True)
class Plan:
    """Everything that a restore will do and report. Neither reporting nor applying it changes it."""

    actions: Sequence[Action]  # sorted by path, so parents come first
    retimed: Sequence[Action]  # files of which only the mtime changes
    replaced: Mapping[Action, os.stat_result]  # for a file that moves back, the file that has its path now
    trees: DeletedTrees  # deleted directory trees, whose contents are restored in batches
    tree_roots: Mapping[int, Action]  # by object id, the action that creates the root directory of each tree
    conflicts: Sequence[Problem]  # these stop the restore, unless the user picks one of `ways_out`
    failures: Sequence[Problem]  # paths that cannot be restored, for example as their contents were not saved
    left: Sequence[Problem]  # paths that stay changed without stopping the restore
    notes: Sequence[Problem]  # things to know, which do not make the result partial
    rebuild: Sequence[bytes]  # caches and dependency trees that stay, as their saved contents have expired
    git: Sequence[api.GitEvent]
    units: Sequence[api.Unit]
    bundles: Sequence[tuple[bytes, Sequence[Action]]]  # each unit's path, and actions that must all succeed
    ways_out: Sequence[str]  # the options that would get past `conflicts`

    def listing(self) -> Sequence[Action | TreeFile]:
        """The actions and the files of the deleted trees, sorted by path."""
        returning = [
            TreeFile(*each)
            for oid, top in self.tree_roots.items()
            for each in self.trees.beneath(oid, top.path)
        ]
        return sorted([*self.actions, *returning], key=attrgetter("path")) if returning else self.actions

    def fingerprint(self, refs: list[str]) -> str:
        """A hash that differs if anything that the plan would touch has changed. `--expect` compares it."""
        digest = hashlib.sha256(repr((refs, self.conflicts, self.failures, self.git)).encode())
        for action in self.listing():
            if isinstance(action, TreeFile):
                digest.update(repr((action.path, action.path, [], action.gone.seq)).encode())
                continue
            entries = [*action.displaced, *([action.current] if action.current else [])]
            stamps = [entry.info.st_ctime_ns for entry in entries if entry.node.kind != S_IFDIR]
            change = action.target and action.target.change
            digest.update(repr((action.path, action.from_path, stamps, change and change.seq)).encode())
        return digest.hexdigest()[:24]
