"""Limits an undo or redo with no argument to the linked git worktree that it is run in.

Several agents may each work in a worktree inside one workspace, and must not undo each other's turns.
"""

import os
from collections.abc import Sequence
from stat import S_IFREG

from cowfs.history.reader import Reader, is_under
from cowfs.history.refs import Work
from cowfs.history.versions import Version
from cowfs.store.records import meta_of
from cowfs.workspace.workspace import Workspace

_LONGEST_LINK = 4096


class Worktree:
    """A linked worktree inside the workspace. `passed_over` collects the work that was done elsewhere."""

    def __init__(self, reader: Reader, path: bytes, git_directory: bytes) -> None:
        self._reader = reader
        self.path = path
        self._git_directory = git_directory  # `.git/worktrees/NAME`, which holds its HEAD and index
        self.passed_over: list[Work] = []

    def _changed(self, work: Work) -> list[bytes]:
        deltas = self._reader.attempts.remaining(self._reader.deltas(work.steps))
        return [side.path for delta in deltas if delta.kind for side in (delta.old, delta.new) if side]

    def admits(self, work: Work) -> bool:
        """Whether `work` changed this worktree.

        Work that changed nothing counts, as it may have run anywhere.
        """
        changed = self._changed(work)
        if not changed or any(is_under(path, [self.path, self._git_directory]) for path in changed):
            return True
        self.passed_over.append(work)
        return False

    def limits(self, works: Sequence[Work]) -> list[bytes]:
        """The paths to limit the undo of `works` to. Empty if they changed no other checkout."""
        changed = [path for work in works for path in self._changed(work)]
        repository = os.path.dirname(os.path.dirname(self._git_directory))
        if all(is_under(path, [self.path, repository]) for path in changed):
            return []
        tops = (self.path, self._git_directory)
        return [top for top in tops if any(is_under(path, [top]) for path in changed)]


def around(workspace: Workspace, reader: Reader, directory: str) -> Worktree | None:
    """The linked worktree that holds `directory`. See gitrepository-layout(5) for the two links."""
    place = workspace.recorder.roots.relative(os.path.normpath(directory)) if directory else None
    below: list[bytes] = []
    while place is not None and not place.startswith(b".."):
        dot_git = os.path.join(place, b".git")
        if place and (link := _read(reader, dot_git)).startswith(b"gitdir: "):
            git_directory = _resolve(workspace, place, link.removeprefix(b"gitdir: "))
            # A submodule has such a file too, which leads to `.git/modules/`.
            if os.path.basename(os.path.dirname(git_directory)) == b"worktrees":
                return Worktree(reader, place, git_directory)
        # The agent may have deleted that file. The repository's link back to it remains.
        records = os.path.join(dot_git, b"worktrees")
        entry = reader.live.at_path(records) if below else None
        for name in reader.live.listing(entry.node) if entry and entry.node.children is not None else ():
            record = os.path.join(records, name)
            top = os.path.dirname(_resolve(workspace, record, _read(reader, record + b"/gitdir")))
            if top in below:
                return Worktree(reader, top, record)
        below.append(place)
        place = os.path.dirname(place) if place else None
    return None


def _read(reader: Reader, path: bytes) -> bytes:
    entry = reader.live.at_path(path)
    if entry is None or entry.node.kind != S_IFREG:
        return b""
    version = Version(meta_of(entry.info, None), node=entry.node)
    return reader.versions.read(version, 0, _LONGEST_LINK).strip()


def _resolve(workspace: Workspace, directory: bytes, link: bytes) -> bytes:
    """The path of `link` from the workspace's root. The link is absolute, or relative to `directory`."""
    top = os.fsencode(workspace.path)
    return os.path.relpath(os.path.join(top, directory, link), top)
