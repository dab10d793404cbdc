"""What a restore will do. Making a plan changes nothing."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from stat import S_IFDIR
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
    merge: bool = False
    skip_conflicts: bool = False
    force: bool = False
    keep_times: bool = False
    guest: int | None = None  # may touch only this user's files


class Folder:
    """A directory that exists, or that the plan will make."""

    __slots__ = ("maker", "node")

    def __init__(self, node: Node | None, maker: "Action | None" = None) -> None:
        self.node = node
        self.maker = maker


class Action:
    """`current` goes, or moves to the destination, or stays; `target` is what must be there in the end."""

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
        self.present: Version | None = None  # what `current` is, where it has been looked at
        self.target = target
        self.goal = goal  # the place that history names, where it is not `current`'s
        self.destination: tuple[Folder, bytes] | None = None
        self.recreates = current is None  # `target` is made anew, in place of any `current`
        self.content: Content | None = None  # None leaves the contents as they are
        self.blocks: list[int] = []  # to write, where `current` is rewritten in place
        self.displaced: list[LiveEntry] = []  # others' files in the way, children first
        self.empties = False  # `current` is a directory that goes with whatever is in it
        self.is_successor = False  # `current` is not the file that the change left, but has taken its name
        self.link_to: Node | None = None  # another name of the file that is to come back
        self.folder: Folder | None = None  # the directory that this action makes
        self.fresh_time = False

    @property
    def removes(self) -> bool:
        return self.target is None and self.goal is None

    @property
    def going(self) -> LiveEntry | None:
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
        overwrites = self.removes or self.recreates or self.content
        entries = [*self.displaced, *([self.current] if self.current and overwrites else [])]
        return [entry for entry in entries if entry.node.kind != S_IFDIR]


class Returning(NamedTuple):
    """A file of a deleted tree, where a plan lists it among its actions."""

    path: bytes
    gone: DeletedFile
    kind: Kind = "added"


@dataclass
class Draft:
    actions: list[Action] = field(default_factory=list)  # sorted by path, so parents come first
    retimed: list[Action] = field(default_factory=list)  # files of which only the mtime changes
    replaced: dict[Action, os.stat_result] = field(default_factory=dict)  # what a moved file takes over from
    trees: DeletedTrees = field(default_factory=DeletedTrees)  # to put into directories that actions make
    conflicts: list[Problem] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    left: list[Problem] = field(default_factory=list)  # what stays changed, beyond any restore's reach
    notes: list[Problem] = field(default_factory=list)
    rebuild: list[bytes] = field(default_factory=list)  # trees that stay, as their contents have expired
    git: list[api.GitEvent] = field(default_factory=list)
    units: list[api.Unit] = field(default_factory=list)
    bundles: list[tuple[bytes, list[Action]]] = field(default_factory=list)  # each unit's path and actions
    ruled_out: list[tuple[bytes, str]] = field(default_factory=list)  # conflicts, and what would not help

    @property
    def ways_out(self) -> list[str]:
        paths = {each.path for each in self.conflicts}
        ruled_out = {way for path, way in self.ruled_out if path in paths}
        return [way for way in ("merge", "skip_conflicts", "force") if way not in ruled_out]

    def tops(self) -> dict[int, Action]:
        """For each top of `trees`, the action that makes it anew, if there is one."""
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
        """A tree stays away if its top does, as in a dependency tree that must stay whole."""
        self.trees = trees
        reported = [each.path for each in (*self.conflicts, *self.failures, *self.left)]
        for oid in sorted(set(trees.tops).difference(self.tops())):
            trees.stranded.update(gone.oid for _, gone in trees.beneath(oid, b""))
            if not is_under(path_of(oid), reported):
                self.conflicts.append(
                    Problem(path_of(oid), Code.DIRECTORY_GONE, "this directory cannot be made anew")
                )

    def listing(self) -> Sequence[Action | Returning]:
        """Sorted by path."""
        returning = [
            Returning(*each) for oid, top in self.tops().items() for each in self.trees.beneath(oid, top.path)
        ]
        return sorted([*self.actions, *returning], key=attrgetter("path")) if returning else self.actions

    def fingerprint(self, refs: list[str]) -> str:
        """Differs if anything that the plan would touch has changed."""
        digest = hashlib.sha256(repr((refs, self.conflicts, self.failures, self.git)).encode())
        for action in self.listing():
            if isinstance(action, Returning):
                digest.update(repr((action.path, action.path, [], action.gone.seq)).encode())
                continue
            entries = [*action.displaced, *([action.current] if action.current else [])]
            stamps = [entry.info.st_ctime_ns for entry in entries if entry.node.kind != S_IFDIR]
            change = action.target and action.target.change
            digest.update(repr((action.path, action.from_path, stamps, change and change.seq)).encode())
        return digest.hexdigest()[:24]


Plan = Draft
