"""Source files that return after something may have been built without them.

`make` rebuilds only what is older than a source. A source that came back with its old mtime would leave in
place a build that lacks it. So it gets a fresh mtime if git tracks it, and a file that stays was written
while it was gone.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from stat import S_IFDIR, S_IFREG

from cowfs.errors import CowfsError
from cowfs.git.index import staged_paths
from cowfs.history.chains import NOW
from cowfs.history.git.ignore import Ignores
from cowfs.history.live import LiveEntry
from cowfs.history.net_changes import Delta
from cowfs.history.reader import Reader
from cowfs.history.versions import Version
from cowfs.restore.plan import Action, Draft
from cowfs.store.chunks import Unavailable
from cowfs.store.records import Change


class ReturningSources:
    """Marks for a new mtime the tracked files that a restore brings back after a later write."""

    def __init__(
        self, reader: Reader, workspace: str, deltas: Sequence[Delta], staying: Callable[[], Sequence[Change]]
    ) -> None:
        """`deltas` are being taken back.

        `staying` returns the changes since the first of them that are not.
        """
        self._reader = reader
        self._workspace = workspace
        self._deltas = deltas
        self._staying = staying

    @cached_property
    def _last_write(self) -> int:
        """The sequence number of the newest write to a file that still exists outside `.git`, or 0."""
        chains, store = self._reader.chains, self._reader.store
        for change in reversed(self._staying()):
            if change.kind == S_IFREG and change.step[0] > 0 and (change.wrote or not change.before):
                names, step = chains.object(change.oid).names, store.step(change.step)
                if (
                    names
                    and step
                    and not step.undone
                    and b".git" not in chains.path(names[0], NOW).split(b"/")
                ):
                    return change.seq
        return 0

    @cached_property
    def _git(self) -> Ignores:
        return Ignores(self._reader.live, self._workspace)

    @cached_property
    def _in_returning_indexes(self) -> set[bytes]:
        """The paths, with their directories, in the git indexes being restored.

        After `git rm`, only those list the file.
        """
        found: set[bytes] = set()
        for old in (delta.old for delta in self._deltas):
            if old and (b"/" + old.path).endswith(b"/.git/index"):
                with contextlib.suppress(Unavailable, CowfsError):
                    for name in staged_paths(self._reader.versions.read(old.version), lambda name: None):
                        path = old.path.removesuffix(b".git/index") + name
                        while path and path not in found:
                            found.add(path)
                            path = path.rpartition(b"/")[0]
        return found

    def was_missed(self, path: bytes, gone_since: int) -> bool:
        """Whether a build may have run without this tracked file, or without a file in this directory."""
        return self._last_write > gone_since and (
            path in self._in_returning_indexes or self._git.tracks(path)
        )

    def freshen(self, plan: Draft, guest: int | None) -> None:
        gone_since = {
            d.old.place: d.old.version.change.seq for d in self._deltas if d.old and d.old.version.change
        }
        inside = {(a.current.parent, a.current.name): a for a in plan.actions + plan.retimed if a.current}

        def freshen_file(action: Action) -> bool:
            coming = action.target or (action.current and self._present(action.current))
            if not coming or coming.kind != S_IFREG or guest not in (None, coming.meta.uid):
                return False
            action.target, action.fresh_time = coming, True
            return True

        def freshen_moved_directory(directory: LiveEntry, path: bytes, seq: int) -> None:
            with contextlib.suppress(OSError):
                for name in self._reader.live.listing(directory.node):
                    inner, action = path + b"/" + name, inside.get((directory.node, name))
                    if (action and (action.removes or action.goal)) or not self.was_missed(inner, seq):
                        continue
                    if action and action.file_kind == S_IFREG:
                        freshen_file(action)
                    elif entry := self._reader.live.child(directory.node, name):
                        if entry.node.kind == S_IFDIR:
                            freshen_moved_directory(entry, inner, seq)
                        elif not action and freshen_file(touch := Action(inner, entry, None, None)):
                            plan.retimed.append(touch)

        for action in plan.actions:
            seq = gone_since.get(action.goal) if action.goal and not action.fresh_time else None
            if seq and self.was_missed(action.path, seq):
                if action.file_kind == S_IFDIR and action.moves and action.current:
                    freshen_moved_directory(action.current, action.path, seq)
                else:
                    freshen_file(action)

    def _present(self, entry: LiveEntry) -> Version:
        return Version(self._reader.live.meta(entry.node), node=entry.node)
