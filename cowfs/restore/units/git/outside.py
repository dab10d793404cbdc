"""Reports the parts of a repository that lie outside every root, where cowfs neither records nor writes."""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator
from functools import partial
from stat import S_IFREG

from cowfs.history.net_changes import Delta
from cowfs.history.reader import is_under
from cowfs.history.unit_locations import ChangeSite
from cowfs.history.versions import Version
from cowfs.linux import binds, served_user
from cowfs.linux.deadline import within
from cowfs.locate import find_mount
from cowfs.restore.plan import Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.unit import PlanContext
from cowfs.store.chunks import Unavailable
from cowfs.store.records import meta_of

_LONGEST_PATH = 4096
_SECOND = 10**9
_LOG_TAIL = 1 << 20
_LOGGED_TIME = re.compile(rb"^\w+ \w+ [^\t\n]*> (\d{1,12}) ", re.MULTILINE)
_SECONDS_FOR_ANOTHER_MOUNT = 5
_OWN = ("HEAD", "logs/HEAD", "reftable/tables.list")
_SHARED = ("packed-refs", "refs/heads", "refs/tags", "logs/refs/stash", "reftable/tables.list")


def pointed_at(context: PlanContext, version: Version | None, directory: bytes) -> str | None:
    """The absolute path that a `.git` file or a worktree's `gitdir` file in `directory` points to."""
    if version is None or version.kind != S_IFREG:
        return None
    try:
        line = context.reader.versions.read(version, 0, _LONGEST_PATH).partition(b"\n")[0]
    except Unavailable:
        return None
    path = os.fsdecode(line.removeprefix(b"gitdir:").strip())
    if not path or "\0" in path:
        return None
    return os.path.normpath(os.path.join(context.around.workspace, os.fsdecode(directory), path))


def leads_to_survivor(context: PlanContext, delta: Delta) -> bool:
    """Whether the delta created a `.git` file whose git directory stays. The file must then stay too."""
    if not context.survivors or delta.old or delta.new is None or delta.new.place[1] != b".git":
        return False
    target = pointed_at(context, delta.new.version, context.survey.site(delta.new.place[0]).path)
    return target is not None and context.around.relative(target) in context.survivors


def _open_above(path: str) -> int:
    """Opens the directory that holds `path`. It follows no symlink, as one could lead into our own mount."""
    fd = os.open("/", os.O_PATH)
    try:
        for each in filter(None, path.split("/")[:-1]):
            fd, parent = os.open(each, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd), fd
            os.close(parent)
    except OSError:
        os.close(fd)
        raise
    return fd


@served_user.users_rights()
def _lstat(path: str) -> os.stat_result | None:
    """The result of lstat, or None if the path does not exist."""
    try:
        fd = _open_above(path)
        try:
            return os.stat(os.path.basename(path), dir_fd=fd, follow_symlinks=False)
        finally:
            os.close(fd)
    except FileNotFoundError:
        return None


def is_gone(path: str) -> bool:
    try:
        return not find_mount(path) and _lstat(path) is None
    except OSError:
        return False


@served_user.users_rights()
def _logged_seconds(path: str) -> list[int]:
    """The times of the newest entries of a reflog."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, above := _open_above(path))
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        opened.callback(os.close, fd := os.open(os.path.basename(path), flags, dir_fd=above))
        tail = os.pread(fd, _LOG_TAIL, max(0, os.fstat(fd).st_size - _LOG_TAIL))
        return [int(seconds) for seconds in _LOGGED_TIME.findall(tail)]
    return []


def _common_directory(git_directory: str) -> str:
    above = os.path.dirname(git_directory)
    return os.path.dirname(above) if os.path.basename(above) == "worktrees" else git_directory


def _change_times(git_directory: str, started: int) -> list[int]:
    """The times, in nanoseconds, at which its refs changed since `started`, as far as they are known."""
    common = _common_directory(git_directory)
    times = []
    for path in (*(f"{git_directory}/{name}" for name in _OWN), *(f"{common}/{name}" for name in _SHARED)):
        with contextlib.suppress(OSError):
            if (info := _lstat(path)) and info.st_mtime_ns >= started:
                times.append(info.st_mtime_ns)
    # A later commit replaces those mtimes, but the reflog still has each commit's second.
    logged = _logged_seconds(f"{git_directory}/logs/HEAD") if times else []
    return [*times, *(max(second * _SECOND, started) for second in logged if second >= started // _SECOND)]


def _git_directories(context: PlanContext, sites: Iterable[ChangeSite]) -> Iterator[tuple[bytes, str]]:
    live = context.reader.live
    for site in sites:
        entry = live.child(site.node, b".git") if site.node and not site.top else None
        if entry:
            version = Version(meta_of(entry.info, None), node=entry.node)
            if target := pointed_at(context, version, site.path):
                yield site.path_of(b".git"), target
        elif site.parent is None and not site.top:
            above = context.around.workspace
            while above != (above := os.path.dirname(above)):
                if not is_gone(candidate := os.path.join(above, ".git")):
                    yield b"", candidate
                    break


def _may_be_unrecorded(context: PlanContext, git_directory: str) -> bool:
    """Whether the work could change the git directory without a record.

    The history remembers a further root for good, but only some runs record it.
    """
    inner = context.around.relative(_common_directory(git_directory))
    if inner is None:
        return True
    if not inner.startswith(b"../") or binds.is_shown(git_directory, context.around.device):
        return False
    is_recorded = any(is_under(site.path, [inner]) for site in context.survey.sites)
    return not is_recorded and any(turn.misses_roots for turn in context.around.turns)


def report_outside_commits(context: PlanContext, plan: Draft) -> None:
    """Reports commits that the restore cannot undo, because their git directory was not recorded."""
    if not context.around.workspace or context.around.paths:
        return
    for path, directory in _git_directories(context, context.survey.sites):
        if _may_be_unrecorded(context, directory):
            started, ended = context.span
            for turn in context.around.turns:
                started = min(started, int(turn.started * 1e9))
                ended = max(ended, int((turn.ended or time.time()) * 1e9))
            # It may lie in the mount of another workspace, whose daemon may be busy or stuck.
            times = within(_SECONDS_FOR_ANOTHER_MOUNT, partial(_change_times, directory, started))
            where = f"the git directory {directory} lies outside the workspace"
            if times is None:
                plan.left.append(
                    Problem(
                        path,
                        Code.OUTSIDE_WORKSPACE,
                        f"{where} and does not answer, so any commit made there stays",
                    )
                )
            elif any(each <= ended for each in times):
                reason = f"{where}, so the commits, branches and index there stay changed"
                if other := find_mount(directory):
                    reason += (
                        f"; `cowfs -C {shlex.quote(other.workspace)} log` lists them, to be undone there"
                    )
                plan.left.append(Problem(path, Code.OUTSIDE_WORKSPACE, reason))
            elif times:
                plan.notes.append(
                    Problem(
                        path,
                        Code.OUTSIDE_WORKSPACE,
                        f"{where}, so any commit that this work made there stays",
                    )
                )
