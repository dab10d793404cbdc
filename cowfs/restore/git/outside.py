"""Parts of a repository that lie outside every root, where nothing is recorded and nothing may be written."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from stat import S_IFREG

from cowfs.history.deltas import Delta
from cowfs.history.sites import Site
from cowfs.history.versions import Version
from cowfs.locate import find_mount
from cowfs.restore.plan import Plan
from cowfs.restore.unit import Bench
from cowfs.store.chunks import Unavailable
from cowfs.store.records import meta_of

_LONGEST_PATH = 4096
_OWN = ("HEAD", "logs/HEAD")
_SHARED = ("packed-refs", "refs/heads", "refs/tags", "logs/refs/stash", "reftable/tables.list")


def pointed_at(bench: Bench, version: Version | None, directory: bytes) -> str | None:
    """The absolute path in a `.git` file, or in a worktree's `gitdir` file, that lies in `directory`."""
    if version is None or version.kind != S_IFREG:
        return None
    try:
        line = bench.reader.versions.read(version, 0, _LONGEST_PATH).partition(b"\n")[0]
    except Unavailable:
        return None
    path = os.fsdecode(line.removeprefix(b"gitdir:").strip())
    if not path or "\0" in path:
        return None
    return os.path.normpath(os.path.join(bench.around.workspace, os.fsdecode(directory), path))


def leads_to_survivor(bench: Bench, delta: Delta) -> bool:
    """Whether it is a new `.git` file whose git directory stays, and is of no use without it."""
    if not bench.survivors or delta.old or delta.new is None or delta.new.place[1] != b".git":
        return False
    target = pointed_at(bench, delta.new.version, bench.survey.site(delta.new.place[0]).path)
    return target is not None and bench.around.relative(target) in bench.survivors


def _glance(path: str) -> os.stat_result | None:
    """None where nothing is. Raises OSError rather than follow a symlink, which might lead into our mount."""
    if find_mount(path):
        raise OSError("it lies in a cowfs mount")
    fd = os.open("/", os.O_PATH)
    try:
        *above, name = path.split("/")
        for each in filter(None, above):
            fd, parent = os.open(each, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd), fd
            os.close(parent)
        return os.stat(name, dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return None
    finally:
        os.close(fd)


def is_gone(path: str) -> bool:
    try:
        return _glance(path) is None
    except OSError:
        return False


def _times(git_directory: str) -> Iterator[int]:
    above = os.path.dirname(git_directory)
    common = os.path.dirname(above) if os.path.basename(above) == "worktrees" else git_directory
    for path in (*(f"{git_directory}/{name}" for name in _OWN), *(f"{common}/{name}" for name in _SHARED)):
        with contextlib.suppress(OSError):
            if info := _glance(path):
                yield info.st_mtime_ns


def _git_directories(bench: Bench, sites: Iterable[Site]) -> Iterator[tuple[bytes, str]]:
    live = bench.reader.live
    for site in sites:
        entry = live.child(site.node, b".git") if site.node and not site.top else None
        if entry:
            version = Version(meta_of(entry.info, None), node=entry.node)
            if target := pointed_at(bench, version, site.path):
                yield site.path_of(b".git"), target
        elif site.parent is None and not site.top:
            above = bench.around.workspace
            while above != (above := os.path.dirname(above)):
                if not is_gone(candidate := os.path.join(above, ".git")):
                    yield b"", candidate
                    break


def name_what_stays(bench: Bench, plan: Plan) -> None:
    """A work tree goes back without the commits made in it, if its git directory is not recorded."""
    if not bench.around.workspace or bench.around.paths:
        return
    for path, directory in _git_directories(bench, bench.survey.sites):
        if bench.around.relative(directory) is None:
            started, ended = bench.span
            for turn in bench.around.turns:
                started = min(started, int(turn.started * 1e9))
                ended = max(ended, int((turn.ended or time.time()) * 1e9))
            times = [each for each in _times(directory) if each >= started]
            where = f"the git directory {directory} lies outside the workspace"
            if any(each <= ended for each in times):
                plan.left.append((path, f"{where}, so the commits, branches and index there stay changed"))
            elif times:
                plan.notes.append((path, f"{where}, so any commit that this work made there stays"))
