"""`cowfs import`: builds a store from an archive in a scratch directory, checks it, and then moves it in."""

import contextlib
import os
import shlex
import shutil
import sqlite3
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import IO

from cowfs import settings
from cowfs.capture.policy import Policy
from cowfs.capture.roots import Root
from cowfs.daemon import opening
from cowfs.daemon.system import broker_client, locations
from cowfs.errors import CowfsError
from cowfs.locate import find_mount, is_within
from cowfs.protocol.api import Imported
from cowfs.store import location
from cowfs.store.directory import Lock, Locked
from cowfs.store.journal import Writes, sync_path
from cowfs.store.records import FORMAT
from cowfs.store.store import Store
from cowfs.tree.nodes import Tree
from cowfs.upkeep.archive import file_format
from cowfs.upkeep.archive.compare import Matching
from cowfs.upkeep.archive.records import Translation
from cowfs.upkeep.archive.tree_scan import TreeScan

_SCRATCH = "importing"
_COMMIT_BYTES = 8 << 20
_DEEPEST_RECURSION = 50_000
_NAMED_IN_AN_ERROR = 5


def import_history(
    source: IO[bytes], workspace: str, store: str | None, also: Sequence[str] = (), force: bool = False
) -> Imported:
    """`workspace` and `also` are real paths. With `force`, files that differ count as changed underneath."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEEPEST_RECURSION))
    _refuse_mounts(workspace, also)
    if system := locations.holding(workspace):
        message = f"root keeps a history of {system.workspace} already"
        hint = f"`cowfs disable` it, import, and then `{broker_client.enabling_command(system.workspace)}`"
        raise CowfsError("has_history", message, hint)
    chosen = settings.load(workspace, {"store": store})
    with contextlib.ExitStack() as stack:
        trees = {
            path: stack.enter_context(_opened(path))
            for path in (workspace, *_with_intermediate_roots(workspace, also))
        }
        known = location.store_of(workspace, trees[workspace].root.fd)
        directory = os.path.realpath(
            chosen.store or known or location.new_store_path(workspace, trees[workspace].root.fd)
        )
        for existing in {directory, known or directory}:
            _refuse_history(existing, workspace)
        scratch = stack.enter_context(_building_in(directory, workspace))
        result = _build(file_format.frames(source), scratch, workspace, trees, force)
        _refuse_mounts(workspace, also)
        _move_in(scratch, directory)
    # Opening it closes the turns that were open, and lets later commands find it.
    root_fd = opening.open_directory(workspace)
    opening.close_workspace(
        opening.open_workspace(workspace, root_fd, directory, chosen, lambda: None, False)
    )
    result["store"] = directory
    return result


def _with_intermediate_roots(workspace: str, also: Sequence[str]) -> list[str]:
    """Each directory between the workspace and a root that holds it is a root too."""
    found = [path for path in also if not is_within(path, workspace)]
    above = workspace
    while (above := os.path.dirname(above)) != "/":
        found += [above] * any(is_within(above, path) for path in also)
    return list(dict.fromkeys(found))


def _refuse_mounts(workspace: str, also: Sequence[str]) -> None:
    for mount in filter(None, map(find_mount, (workspace, *also))):
        raise CowfsError(
            "already_mounted",
            f"cowfs is mounted over {mount.workspace}, and an import needs it unmounted",
            f"`cowfs unmount {shlex.quote(mount.workspace)}` first",
        )


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Tree]:
    with contextlib.closing(Tree(opening.open_directory(path))) as tree:
        yield tree


def _refuse_history(directory: str, workspace: str) -> None:
    """Refuses to replace a store that has a history. An empty one, which a bare mount leaves, is replaced."""
    if not os.path.exists(f"{directory}/format"):
        return
    store = location.open_store(directory, workspace, None, False, lambda: None)
    try:
        owner = os.fsdecode(store.state.workspace)
        is_used = store.state.next_turn > 1 or store.checkpoints() or store.losses()
    finally:
        store.abandon()
    if is_used:
        raise CowfsError(
            "has_history",
            f"{owner} has a history already, in {directory}",
            f"import into a fresh copy, or erase that history: `cowfs forget {shlex.quote(owner)}`",
        )


@contextlib.contextmanager
def _building_in(directory: str, workspace: str) -> Iterator[str]:
    """Yields a scratch directory inside the store's directory, which may be a volume of its own.

    After a failure, the store's directory is left as it was found.
    """
    absent: list[str] = []
    while not os.path.exists(nearest := os.path.dirname(absent[-1]) if absent else directory):
        absent.append(nearest)
    location.prepare(directory, workspace)
    had_lock, scratch = os.path.exists(f"{directory}/lock"), f"{directory}/{_SCRATCH}"
    try:
        lock = Lock(directory)
    except Locked:
        raise CowfsError("busy", f"the store {directory} is in use", "wait for the other cowfs") from None
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        os.mkdir(scratch, 0o700)
        yield scratch
    except OSError as error:
        raise (
            error
            if error.filename and not is_within(os.fsdecode(error.filename), directory)
            else location.unusable(directory, error)
        ) from None
    except sqlite3.OperationalError as error:
        raise CowfsError(
            "store_full", f"cannot write in {directory}: {error}", "free some disk there"
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not os.path.exists(f"{directory}/format"):
            with contextlib.suppress(OSError):
                if not had_lock:
                    os.unlink(f"{directory}/lock")
                for made in absent:
                    os.rmdir(made)
        lock.release()


def _build(
    frames: Iterator[file_format.Frame], scratch: str, workspace: str, trees: Mapping[str, Tree], force: bool
) -> Imported:
    head = next(frames)
    if not isinstance(head, file_format.Head):
        raise file_format.bad_archive("has no head")
    if head.store_format > FORMAT:
        raise file_format.too_new()
    identities = {path: location.identity_of(tree.root.fd) for path, tree in trees.items()}
    names = {path: os.fsencode(os.path.relpath(path, workspace)) for path in trees if path != workspace}
    store = Store(scratch, workspace, identities[workspace])
    try:
        surveys = {path: TreeScan(store, tree, threading.Lock()) for path, tree in trees.items()}
        policy = Policy(settings.Settings(exclude=tuple(head.exclude)))
        further = {name: surveys[path] for path, name in names.items()}
        with contextlib.closing(Matching(scratch, surveys[workspace], policy, further)) as matching:
            while isinstance(frame := next(frames), file_format.Files):
                for file in frame.files:
                    matching.take(file)
            matching.finish()
            if matching.mismatch_count and not force:
                raise _mismatch(workspace, head, matching)
            attached = {name: Root(name, os.fsencode(path), identities[path]) for path, name in names.items()}
            translation = Translation(head, matching, attached)
            _fill(store, translation, chain([frame], frames))
        if translation.state is None:
            raise file_format.bad_archive("holds no history")
        _require_roots(names, translation.roots)
        store.state = translation.state
        store.state.identity, store.state.workspace = identities[workspace], os.fsencode(workspace)
        store.put_state()
        store.tables.flush_journal()
    finally:
        store.abandon()
    return {
        "workspace": workspace,
        "store": scratch,
        "exported_from": os.fsdecode(head.workspace),
        "turns": store.state.turns,
        "files": matching.files,
        "mismatches": [{"path": path, "reason": reason} for path, reason in matching.mismatches],
        "mismatches_total": matching.mismatch_count,
        "detached_roots": [os.fsdecode(name) for name in translation.roots if name not in attached],
    }


def _require_roots(names: Mapping[str, bytes], known: list[bytes]) -> None:
    for path in (path for path, name in names.items() if name not in known):
        theirs = ", ".join(map(os.fsdecode, known))
        hint = f"its further roots are {theirs}, from the workspace" if known else "leave out --also"
        raise CowfsError("bad_setting", f"the archive has no history of {path}", hint)


def _mismatch(workspace: str, head: file_format.Head, matching: Matching) -> CowfsError:
    named = [f"{path}: {reason}" for path, reason in matching.mismatches[:_NAMED_IN_AN_ERROR]]
    if matching.mismatch_count > len(named):
        named.append(f"and {matching.mismatch_count - len(named):,} more")
    return CowfsError(
        "tree_mismatch",
        f"{workspace} does not match {os.fsdecode(head.workspace)} as it was exported, so nothing was "
        f"imported. {'; '.join(named)}",
        "copy the tree with `cp -a` or `tar -p` while nothing changes it; or import with --force, after "
        "which those paths count as changed underneath the mount",
    )


def _fill(store: Store, translation: Translation, frames: Iterator[file_format.Frame]) -> None:
    writes: Writes = {}
    size = 0
    for frame in frames:
        if not isinstance(frame, file_format.Entries | file_format.End):
            raise file_format.bad_archive("has its parts out of order")
        for entry in frame.entries if isinstance(frame, file_format.Entries) else ():
            try:
                translated = translation.entry(*entry)
            except CowfsError as error:
                raise (
                    file_format.bad_archive("holds a damaged record")
                    if error.code == "store_damaged"
                    else error
                ) from None
            if translated:
                writes[translated[0]] = translated[1]
                size += len(translated[1]) + 150
        if size >= _COMMIT_BYTES or isinstance(frame, file_format.End):
            store.tables.put_direct(writes)
            store.tables.release_pages()
            writes, size = {}, 0


def _move_in(scratch: str, directory: str) -> None:
    """Moves the new store in. A crash before the last rename leaves either no store or an empty one."""
    for entry in os.scandir(directory):
        if entry.is_file(follow_symlinks=False) and entry.name.startswith(("journal.", "data.mdb")):
            os.unlink(entry.path)
    os.truncate(f"{directory}/lock", 0)
    for name in ("format", "data.mdb"):
        os.rename(f"{scratch}/{name}", f"{directory}/{name}")
        sync_path(directory)
    sync_path(os.path.dirname(directory))
