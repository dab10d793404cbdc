"""Chooses new mtimes for restored files, so that build tools notice that they have changed.

A rewritten file always gets one. So does a file that moves back over a different one: after `sed -i.bak`, or
`mv src src.old; cp -r new src`, it is older than what was built from the file that had its path.
"""

import contextlib
import time
from collections.abc import Sequence
from stat import S_IFDIR, S_IFREG

from cowfs.errors import CowfsError
from cowfs.history.live import LiveEntry
from cowfs.history.reader import Reader, is_under
from cowfs.history.versions import Version, Versions
from cowfs.restore.plan import Action, Draft, Plan
from cowfs.store.chunks import Unavailable

_SECOND = 10**9


def freshen_replacements(reader: Reader, plan: Draft, guest: int | None) -> None:
    """Marks for a new mtime each file that takes the path of a file with other contents."""
    going = {each.from_path for each in plan.actions if each.current and (each.removes or each.goal)}
    moving = [each.from_path for each in plan.actions if each.moves and each.file_kind == S_IFDIR]
    freshener = _Freshener(reader, plan, guest)
    for action in plan.actions:
        if action.goal and (action.displaced or action.path in going or is_under(action.path, moving)):
            freshener.mark(action)


class _Freshener:
    """Compares the files that move back with those that have their paths now."""

    def __init__(self, reader: Reader, plan: Draft, guest: int | None) -> None:
        self._live = reader.live
        self._versions = reader.versions
        self._plan = plan
        self._guest = guest
        self._actions = {(a.current.parent, a.current.name): a for a in plan.actions if a.current}

    def mark(self, action: Action) -> None:
        occupant = self._live.at_path(action.path)
        if occupant is None or occupant.node.kind != action.file_kind:
            return
        if action.file_kind == S_IFREG:
            self._compare(action, occupant)
        elif action.file_kind == S_IFDIR and action.moves and action.current:
            self._compare_trees(action.current, occupant, action.path)

    def _present(self, entry: LiveEntry) -> Version:
        return Version(self._live.meta(entry.node), node=entry.node)

    def _compare(self, action: Action, occupant: LiveEntry) -> bool:
        coming = action.target or (action.current and self._present(action.current))
        if not coming or self._guest not in (None, coming.meta.uid):
            return False
        if self._versions.same_contents(coming, self._present(occupant)):
            return False
        action.target, action.fresh_time = coming, True
        self._plan.replaced[action] = occupant.info
        return True

    def _compare_trees(self, coming: LiveEntry, occupant: LiveEntry, path: bytes) -> None:
        try:
            names = self._live.listing(occupant.node)
        except OSError:
            return
        for name in names:
            ours = self._live.child(coming.node, name)
            theirs = ours and self._live.child(occupant.node, name)
            action = self._actions.get((coming.node, name))
            if not ours or not theirs or ours.node.kind != theirs.node.kind:
                continue
            if action and (action.removes or action.goal):
                continue
            if ours.node.kind == S_IFDIR:
                self._compare_trees(ours, theirs, path + b"/" + name)
            elif ours.node.kind == S_IFREG and action:
                self._compare(action, theirs)
            elif ours.node.kind == S_IFREG:
                touch = Action(path + b"/" + name, ours, None, None)
                if self._compare(touch, theirs):
                    self._plan.retimed.append(touch)


def _is_a_stat_cache(versions: Versions, path: bytes, file: Version) -> bool:
    """Whether the file is git's index or jj's equivalent, which must keep its old mtime.

    Both tools trust their cached stat of a file only if that file is older than the index. A later mtime on
    the index would hide an edit of the same size that was made just after the index was written.
    """
    if path.rpartition(b"/")[2] == b"index":
        with contextlib.suppress(OSError, Unavailable, CowfsError):  # Restoring it fails then, and says why.
            return versions.read(file, 0, 4) == b"DIRC"
    return path.endswith(b".jj/working_copy/tree_state")


def fresh_times(versions: Versions, plan: Plan) -> dict[Action, int]:
    """Returns the new mtime of each marked file.

    They keep the order of the old mtimes, which `make` relies on.
    """
    actions: Sequence[Action] = (*plan.actions, *plan.retimed)
    rolled_back = [
        (a.target.meta, a)
        for a in actions
        if a.fresh_time and a.target and a.target.kind == S_IFREG
        if not _is_a_stat_cache(versions, a.path, a.target)
    ]
    times: dict[Action, int] = {}
    now, previous = time.time_ns(), None
    for meta, action in sorted(rolled_back, key=lambda pair: pair[0].mtime):
        now += meta.mtime != previous
        previous = meta.mtime
        occupant = plan.replaced.get(action, action.current.info if action.current else None)
        # Python trusts a .pyc whose source has the same size, and an mtime in the same whole second.
        is_alike = occupant and (occupant.st_size, occupant.st_mtime_ns // _SECOND) == (
            meta.size,
            now // _SECOND,
        )
        if is_alike and action.path.endswith(b".py"):
            now += _SECOND - now % _SECOND
        times[action] = now
    return times
