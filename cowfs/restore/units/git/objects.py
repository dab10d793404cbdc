"""Keeps a repository's objects consistent in a restore.

No object is removed, damaged ones are restored, and no ref is pointed at an object that is missing.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from stat import S_IFDIR, S_IFREG

from cowfs.git.files import ContentsUnavailable
from cowfs.git.graph import Ancestry, Graph
from cowfs.git.layout import Role, role_of
from cowfs.git.objects import TREE, Object, Objects, is_intact
from cowfs.git.refs import Refs, is_id
from cowfs.history.git.views import GitDirectory, GitSnapshot
from cowfs.history.net_changes import Delta, Side
from cowfs.history.versions import before, same_attributes
from cowfs.restore.plan import Action
from cowfs.restore.units.git.files import GitFileActions
from cowfs.store.records import BLOCK, Change

# Git knows the empty tree and the empty blob without storing them.
_BUILT_IN = {
    hashlib.new(algorithm, kind + b" 0\0", usedforsecurity=False).hexdigest().encode()
    for algorithm in ("sha1", "sha256")
    for kind in (b"tree", b"blob")
}
# If the history recorded no removal of an object, only a prune underneath the mount can have removed any. The
# newest commits are the first to become unreachable, so only this many of them are checked.
_COMMITS_SAMPLED = 500
_UNLIMITED = 2**62


class ObjectCheck:
    """Checks which objects the repository will have after the restore.

    If a needed object was pruned but the history saved it, `actions` gains an action that restores it.
    """

    def __init__(
        self, directory: GitDirectory, editing: GitFileActions, changes: Iterable[Change], now: Refs
    ) -> None:
        self._directory = directory
        self._editing = editing
        self._now = now
        self._present = GitSnapshot(directory, {})
        self.actions: list[Action] = []
        self.stay_intact: list[bytes] = []
        returning = []
        for delta in self._damage():
            self.actions += (actions := editing.force([delta]))
            returning += [delta] * bool(actions)
        self._view = GitSnapshot(directory, directory.sides(returning, after=False))
        self._objects = Objects(self._view)
        self._pruned_files = dict(self._removed(changes))
        self._pruned_view = GitSnapshot(
            directory, {path: side.version for path, side in self._pruned_files.items()}
        )
        self._pruned_objects = Objects(self._pruned_view)
        self._revived: set[bytes] = set()
        self._whole: dict[bytes, bool] = {}
        self._allowance = _UNLIMITED if self._pruned_files or editing.findings.failures else _COMMITS_SAMPLED
        self._is_readable = cache(self._read_through)
        self.graph = Graph(self._read)

    def _damage(self) -> Iterator[Delta]:
        """The deltas in which the work removed or damaged an object. Adding or touching one is harmless."""
        by_role = self._editing.by_role
        moved_aside = {path for path, delta in by_role[Role.OBJECT] if delta.kind == "renamed"}
        for path, delta in (*by_role[Role.OBJECT_FOLDER], *by_role[Role.OBJECT]):
            old, new, present = delta.old, delta.new, self._directory.present(path)
            if old is None or self._directory.path(old) is None:
                if path in moved_aside and present and not is_intact(self._present, path):
                    yield delta
            elif delta.kind == "metadata" and new:
                is_freshened = old.version.oid == new.version.oid and same_attributes(
                    old.version.meta, new.version.meta
                )
                if not is_freshened and self._editing.is_as_left(delta):
                    yield delta
            elif present is None:
                if delta.kind != "modified":
                    yield delta
            elif present.kind != S_IFDIR and not is_intact(self._present, path):
                yield delta
            elif delta.kind == "modified":
                self.stay_intact.append(path)

    def _removed(self, changes: Iterable[Change]) -> Iterator[tuple[bytes, Side]]:
        for change in changes:
            if (
                change.unlinked
                and not change.linked
                and change.kind == S_IFREG
                and (version := before(change))
            ):
                side = Side(change.unlinked, version, self._directory.survey.path(change.unlinked))
                path = self._directory.path(side)
                if path and role_of(path) is Role.OBJECT and self._view.version(path) is None:
                    yield path, side

    @property
    def was_pruned(self) -> bool:
        return bool(self._pruned_files)

    def pruned_large_files(self) -> dict[bytes, bytes]:
        """The paths of the objects of Git LFS and git-annex that were removed, by their names."""
        paths = (path for path in self._pruned_files if path.startswith((b"lfs/", b"annex/")))
        return {path.rpartition(b"/")[2]: path for path in paths}

    def cut_history_at(self, shallow: Iterable[bytes]) -> None:
        """Treats exactly these commits as shallow, so that their parents need not exist."""
        self.graph = Graph(self._read, frozenset(shallow))
        self.__dict__.pop("in_use", None)

    def _read(self, object_id: bytes) -> Object | None:
        return self._objects.read(object_id) or (
            self._pruned_objects.read(object_id) if self._pruned_files else None
        )

    def _read_through(self, view: GitSnapshot, path: bytes) -> bool:
        version = view.version(path)
        try:
            for offset in range(0, version.meta.size, BLOCK) if version and version.change else ():
                view.read(path, offset, BLOCK)
        except ContentsUnavailable:
            return False
        return True

    @cached_property
    def _has_external_objects(self) -> bool:
        """Whether objects may be stored where cowfs does not look: in an alternate or a promisor remote."""
        folder = self._view.version(b"objects")
        return (
            bool(self._view.size(b"objects/info/alternates"))
            or (folder is not None and folder.kind != S_IFDIR)
            or any(name.endswith(b".promisor") for name in self._view.listing(b"objects/pack"))
        )

    def has(self, object_id: bytes) -> bool:
        """Whether the object will exist. If it was pruned and the history has it, this plans its return."""
        for objects, view in ((self._objects, self._view), (self._pruned_objects, self._pruned_view)):
            files = objects.files_holding(object_id)
            if files and all(self._is_readable(view, path) for path in files):
                self.revive(files)
                return True
        return object_id in _BUILT_IN or self._has_external_objects

    def revive(self, files: list[bytes]) -> None:
        """Plans the return of those of the files that were pruned."""
        promisor = files[0].removesuffix(b"pack") + b"promisor"
        for path in (*files, promisor):
            if path in self._pruned_files and path not in self._revived:
                self._revived.add(path)
                delta = Delta(self._pruned_files[path], None, "deleted")
                delta.path = self._pruned_files[path].path
                self.actions += self._editing.force([delta])

    @cached_property
    def in_use(self) -> Ancestry:
        """The commits reachable from the present refs, which git never prunes."""
        tips = {value for ref in self._now.names if (value := self._now.get(ref)) and is_id(value)}
        return Ancestry(self.graph, tips, max(self._allowance, 10 * _COMMITS_SAMPLED))

    def is_whole(self, value: bytes | None) -> bool:
        """Whether every object reachable from this value will exist, so that a ref may point to it."""
        if value is None or not is_id(value):
            return True
        if value not in self._whole:
            self._whole[value] = self._check(value)
        return self._whole[value]

    def _check(self, value: bytes) -> bool:
        *_, tip = chain = self.graph.peel(value)
        if not all(map(self.has, chain)):
            return False
        if not self.graph.commit(tip):
            found = self._read(tip)
            return (
                self._has_tree(tip, [])
                if found and found[0] == TREE
                else bool(found) or self._has_external_objects
            )
        commits = self.graph.beyond(tip, _KnownComplete(self._whole, self.in_use), max(self._allowance, 1))
        self._allowance -= len(commits)
        if not all(map(self._has_commit, commits)):
            return False
        self._whole.update(dict.fromkeys(commits, True))
        return True

    def _has_commit(self, object_id: bytes) -> bool:
        commit = self.graph.commit(object_id)
        if commit is None or not self.has(object_id):
            return self._has_external_objects
        parents = filter(None, map(self.graph.commit, commit.parents))
        return self._has_tree(commit.tree, [parent.tree for parent in parents])

    def _has_tree(self, tree: bytes, sound: list[bytes]) -> bool:
        """Whether the tree is complete.

        `sound` are trees checked elsewhere, so shared entries are skipped.
        """
        if tree in sound or tree in _BUILT_IN:
            return True
        entries = self.graph.entries(tree)
        if entries is None or not self.has(tree):
            return self._has_external_objects
        others = [self.graph.entries(each) or {} for each in sound]
        for name, (object_id, is_tree) in entries.items():
            alike = [other[name][0] for other in others if name in other and other[name][1] == is_tree]
            if not (
                self._has_tree(object_id, alike) if is_tree else object_id in alike or self.has(object_id)
            ):
                return False
        return True


class _KnownComplete:
    """The commits that need no check: those already checked, and those reachable from a present ref."""

    def __init__(self, checked: dict[bytes, bool], in_use: Ancestry) -> None:
        self._checked = checked
        self._in_use = in_use

    def __contains__(self, object_id: object) -> bool:
        return isinstance(object_id, bytes) and (self._checked.get(object_id) or object_id in self._in_use)
