"""Keeps git repositories sound through a restore.

Objects are never removed from a repository that survives. Refs, HEAD and the index go back together or not
at all. A repository's submodules and worktrees, which keep their state inside it, count as part of it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from stat import S_IFDIR

from cowfs.history.deltas import Delta, is_index_refresh
from cowfs.history.reader import Reader
from cowfs.history.versions import Version, links_up
from cowfs.restore.judge import Judge
from cowfs.restore.plan import Action, Problem
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change, meta_of

_REPOSITORY = re.compile(rb"(?:[^/]*/)*?[^/]*\.git(?=/|$)", re.DOTALL)
_OBJECTS = re.compile(
    rb"(?:/modules/.+?)?/objects(?=/(?:[0-9a-f]{2}|pack|info)(?:/|$)|$)|/lfs/objects", re.DOTALL
)
_SETTINGS = re.compile(
    rb"(?:/modules/.+?)?/(?:config|description|hooks(?:/.*)?|info/(?:exclude|attributes))", re.DOTALL
)
_POSITION = re.compile(rb".*/(?:HEAD|index|packed-refs|(?:refs|reftable)/.+)", re.DOTALL)
_LEFT_ALONE = "the repository is left as it is: later work has moved its refs, HEAD or index"


class GitRules:
    def __init__(self, reader: Reader, judge: Judge) -> None:
        self._reader = reader
        self._judge = judge
        self._is_bare: dict[bytes, bool] = {}
        self.notes: list[Problem] = []

    def _repository(self, path: bytes) -> bytes | None:
        match = _REPOSITORY.match(path) if b".git" in path else None
        if match is None:
            return None
        top = match[0]
        if top == b".git" or top.endswith(b"/.git"):
            return top
        if top not in self._is_bare:
            self._is_bare[top] = all(self._at(top + name) for name in (b"/HEAD", b"/objects"))
        if self._is_bare[top]:
            return top
        inner = self._repository(path[len(top) + 1 :])
        return inner and top + b"/" + inner

    def _at(self, path: bytes) -> Version | None:
        node = self._reader.live.tree.root
        for name in path.split(b"/"):
            entry = self._reader.live.child(node, name) if node.kind == S_IFDIR else None
            if entry is None:
                return None
            node = entry.node
        return Version(meta_of(entry.info, None), node=node) if entry else None

    def _group(self, deltas: Sequence[Delta]) -> tuple[list[Delta], dict[bytes, list[Delta]]]:
        outside: list[Delta] = []
        inside: defaultdict[bytes, list[Delta]] = defaultdict(list)
        for delta in deltas:
            top = self._repository(delta.path)
            side = delta.new or delta.old
            # A `.git` file only points at a repository, and a `.git` that was moved is moved whole.
            if top == delta.path and (delta.kind == "renamed" or (side and side.version.kind != S_IFDIR)):
                top = None
            (inside[top] if top else outside).append(delta)
        return outside, inside

    def select(
        self, everything: Sequence[Delta], chosen: Sequence[Delta], kept: Callable[[], list[Change]]
    ) -> list[Delta]:
        """`chosen` is part of `everything`; `kept` gives the later changes that are to stay."""
        selected, repositories = self._group(chosen)
        if not repositories:
            return selected
        whole = repositories if len(chosen) == len(everything) else self._group(everything)[1]
        kept_changes = kept()
        moved = self._group([delta for delta in self._reader.net(kept_changes) if delta.kind])[1]
        for top, deltas in repositories.items():
            if any(self._is_state(top, delta) for delta in deltas):
                deltas = list(
                    {*deltas, *(d for d in whole[top] if not _SETTINGS.fullmatch(d.path, len(top)))}
                )
            state = [delta for delta in deltas if delta.kind and self._is_state(top, delta)]
            has_moved = any(_POSITION.fullmatch(d.path, len(top)) and _is_file(d) for d in moved.get(top, ()))
            if state and (has_moved or self._moved_underneath(top, state, whole[top], kept_changes)):
                self.notes.append((top, _LEFT_ALONE))
                selected += self._leaving_alone(top, deltas)
            else:
                selected += self._going_back(top, deltas)
        return selected

    @staticmethod
    def _is_state(top: bytes, delta: Delta) -> bool:
        return not _OBJECTS.match(delta.path, len(top)) and not _SETTINGS.fullmatch(delta.path, len(top))

    def _moved_underneath(
        self, top: bytes, state: list[Delta], ours: list[Delta], kept: list[Change]
    ) -> bool:
        for delta in state:
            if _is_file(delta) and _POSITION.fullmatch(delta.path, len(top)) and not self._is_as_left(delta):
                return True
        # A commit on top of a mere `git add` touches none of our files, but does touch these.
        changes = [side.version.change for delta in ours for side in (delta.old, delta.new) if side]
        stamps = [change.after.ctime for change in changes if change and change.after]
        recorded = [change.after for change in (*changes, *kept) if change and change.after]
        for name in (b"/HEAD", b"/logs/HEAD", b"/packed-refs"):
            present = self._at(top + name)
            if present and stamps and present.meta.ctime > max(stamps):
                is_ours = any(delta.path == top + name for delta in state)
                if not is_ours and not any(links_up(meta, present.meta) for meta in recorded):
                    return True
        return False

    def _is_as_left(self, delta: Delta) -> bool:
        versions = self._reader.versions
        interludes = [pair for pair in delta.interludes if not versions.same(*pair)]
        if not all(one and other and is_index_refresh(versions, one, other) for one, other in interludes):
            return False
        side = delta.new or delta.old
        assert side is not None
        entry = self._judge.find(side)[0] if delta.new else self._reader.live.at(side.place)
        if entry is None:
            return delta.new is None or delta.old is None
        present = self._judge.present(entry)
        if self._judge.is_as_left(side.version, entry) or (
            delta.old and versions.same(delta.old.version, present)
        ):
            return True
        return entry.name == b"index" and is_index_refresh(versions, side.version, present)

    @staticmethod
    def _leaving_alone(top: bytes, deltas: list[Delta]) -> list[Delta]:
        """Lost objects still come back, and so do hooks and configuration unless they came with it."""
        is_new = any(delta.path == top for delta in deltas)
        return [
            delta
            for delta in deltas
            if (delta.kind == "deleted" and _OBJECTS.match(delta.path, len(top)))
            or (not is_new and _SETTINGS.fullmatch(delta.path, len(top)))
        ]

    def _going_back(self, top: bytes, deltas: list[Delta]) -> list[Delta]:
        made = {delta.path for delta in deltas if delta.kind == "added"}
        selected = []
        for delta in deltas:
            if objects := _OBJECTS.match(delta.path, len(top)):
                if delta.kind == "deleted" or delta.path[: objects.end()] in made:
                    selected.append(delta)
            else:
                selected.append(delta)
        return selected

    def is_internal(self, path: bytes) -> bool:
        """In a repository that is going back, such a file can differ only by git's own bookkeeping."""
        top = self._repository(path)
        return top is not None and top != path and not _SETTINGS.fullmatch(path, len(top))

    def drop_half_restored(self, actions: list[Action], failures: list[Problem]) -> list[Action]:
        """Refs must not go back without all the rest, nor without the objects that they name."""
        broken = {top for path, _ in failures if self.is_internal(path) and (top := self._repository(path))}
        broken |= {top for action in actions if (top := self._damaged_state(action))}
        broken = {top for top in broken if self._at(top + b"/HEAD")}
        for top in broken:
            failures.append((top, "the repository is left as it is: part of its earlier state is lost"))
        return [
            action
            for action in actions
            if (top := self._repository(action.path) if broken else None) not in broken
            or (top and action.current is None and _OBJECTS.match(action.path, len(top)))
            or (top and _SETTINGS.fullmatch(action.path, len(top)))
        ]

    def _damaged_state(self, action: Action) -> bytes | None:
        top = self._repository(action.path)
        if top and action.content and _POSITION.fullmatch(action.path, len(top)):
            try:
                for block in action.content.stored:
                    self._reader.versions.block(action.content, block)
            except Unavailable:
                return top
        return None


def _is_file(delta: Delta) -> bool:
    return any(side.version.kind != S_IFDIR for side in (delta.old, delta.new) if side)
