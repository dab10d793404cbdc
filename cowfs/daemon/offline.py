"""Serves one call in the caller's own process, for a workspace with no daemon."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cowfs import settings as configuration
from cowfs.agents.methods import METHODS as AGENT_METHODS
from cowfs.capture.recorder import Recorder
from cowfs.daemon import launch, opening
from cowfs.daemon.system import broker_client, locations
from cowfs.errors import CowfsError
from cowfs.locate import Mount, find_mount, is_within
from cowfs.protocol.connection import Connection
from cowfs.rpc.dispatch import Dispatcher, is_a_restore
from cowfs.settings import Settings
from cowfs.store import location
from cowfs.store.directory import Requests
from cowfs.workspace.history_lock import Abandoned
from cowfs.workspace.workspace import Peer, Workspace

_SYNC_SECONDS = 0.4
_ONLY_READING = frozenset(
    {
        "status",
        "usage",
        "forks",
        "log",
        "show",
        "diff",
        "cat",
        "blame",
        "versions",
        "stale",
        "quarantine.list",
        "quarantine.cat",
        "tools",
        "notices",
    }
)
# LMDB must not be opened twice in one process, and a page's threads may call at once.
_one_call_at_a_time = threading.Lock()


class _MountedMeanwhile(Exception):
    pass


def call(
    directory: str,
    store: str | None,
    method: str,
    params: dict[str, Any],
    on_progress: Callable[[int, int], None] | None,
    caller: Peer | None = None,
) -> Any:
    """Opens the store, runs one method and closes it.

    If root keeps the history, the call goes to root's broker, which calls this function with the user's
    process as `caller`.
    """
    system = locations.holding(directory)
    if system and (store is None or is_within(store, str(system.folder))):
        return broker_client.ask(system, method, params, on_progress)
    peer = Peer(caller.pid, caller.uid) if caller else Peer(os.getpid(), os.geteuid())
    if on_progress:
        peer.progress = on_progress
    with _one_call_at_a_time:
        try:
            mount = find_mount(directory)
            if mount and launch.is_alive(mount):
                raise _MountedMeanwhile
            if mount and (method in _ONLY_READING or method.startswith("state.")):
                with _behind_a_dead_mount(mount, store) as workspace:
                    return Dispatcher(workspace, AGENT_METHODS).call(peer, method, params)
            if mount and params.get("dry_run"):
                # A plan needs the files, and clearing the mount would let an agent change them unrecorded.
                raise CowfsError(
                    "dead_mount",
                    f"the cowfs daemon of {mount.workspace} is dead, so a dry run cannot reach the files",
                    "`cowfs mount` clears the dead mount and starts again; then repeat this",
                )
            if mount:
                launch.clear_dead_mount(mount)
            return _call_unmounted(directory, store, peer, method, params)
        except _MountedMeanwhile:
            mount = find_mount(directory)
    if mount is None:
        return call(directory, store, method, params, on_progress, caller)
    with contextlib.closing(Connection(mount)) as connection:
        return connection.call(method, params, on_progress)


def _call_unmounted(
    directory: str, store: str | None, peer: Peer, method: str, params: dict[str, Any]
) -> Any:
    """Only one process can have the store open, so a query closes it for a restore, and then starts again."""
    found = _find(directory, store)[1]
    try:
        requests = Requests(found)
    except OSError as error:
        raise location.unusable(found, error) from None
    with contextlib.closing(requests):
        if is_a_restore(method):
            requests.make()
        # An export cannot restart: its reader would take the closed pipe for the end of the archive.
        elif method != "export":
            peer.has_gone = requests.is_any_made
        while True:
            with contextlib.suppress(Abandoned), unmounted(directory, store) as workspace:
                return Dispatcher(workspace, AGENT_METHODS).call(peer, method, params)
            requests.wait_for_none()


def _upward(directory: str) -> Iterator[str]:
    yield directory
    while directory != "/":
        yield (directory := os.path.dirname(directory))


def _find(directory: str, store: str | None) -> tuple[str, str, Settings]:
    """The nearest directory at or above this one that has a store."""
    named = configuration.load(directory, {"store": store})
    os.close(opening.open_directory(directory))
    for path in _upward(directory):
        try:
            fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        try:
            found = location.store_of(path, fd) or location.store_by_path(path)
        finally:
            os.close(fd)
        if found and (named.store is None or os.path.realpath(named.store) == found):
            return path, found, configuration.load(path, {"store": store})
    if named.store and os.path.exists(f"{named.store}/format"):
        return directory, os.path.realpath(named.store), named
    raise CowfsError(
        "no_workspace",
        f"{named.store} is not a cowfs store"
        if named.store
        else f"cowfs has no history of {directory}, nor of a directory above it",
        "`cowfs mount` or `cowfs run -- COMMAND` starts one; "
        "`-C DIR` names a workspace, and `--store PATH` its store",
    )


@contextlib.contextmanager
def unmounted(directory: str, store: str | None) -> Iterator[Workspace]:
    def yield_to_a_mount() -> None:
        if find_mount(directory):
            raise _MountedMeanwhile

    path, found, settings = _find(directory, store)
    root_fd = opening.open_directory(path)
    if find_mount(directory):
        os.close(root_fd)
        raise _MountedMeanwhile
    workspace = opening.open_workspace(path, root_fd, found, settings, yield_to_a_mount, to_mount=False)
    try:
        with _syncing(workspace):
            yield workspace
    finally:
        opening.close_workspace(workspace)


@contextlib.contextmanager
def _syncing(workspace: Workspace) -> Iterator[None]:
    """Syncs the journal as a daemon does, so that a power cut loses at most a second of a restore."""
    finished = threading.Event()

    def keep_syncing() -> None:
        while not finished.wait(_SYNC_SECONDS):
            with contextlib.suppress(OSError):
                workspace.recorder.make_durable()

    thread = threading.Thread(target=keep_syncing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@contextlib.contextmanager
def _behind_a_dead_mount(mount: Mount, store: str | None) -> Iterator[Workspace]:
    """Opens the store read-only and leaves the dead mount in place.

    The dead mount is what keeps a running agent from making unrecorded changes, so a query must not clear it.
    """
    settings = configuration.load(mount.workspace, {"store": store})
    found = settings.store or location.store_by_path(mount.workspace)
    if found is None or not os.path.exists(f"{found}/format"):
        raise CowfsError(
            "dead_mount",
            f"the cowfs daemon of {mount.workspace} is dead",
            "`cowfs mount` clears it and starts again",
        )
    opened = location.open_store(found, mount.workspace, None, False, lambda: None)
    opened.tables.is_read_only = True
    try:
        # The mount hides the real directory, so an empty one is used, and nothing is written to the store.
        root_fd = opening.open_directory(opened.empty_directory)
    except CowfsError:
        opened.abandon()
        raise
    workspace = Workspace(
        Recorder(mount.workspace, root_fd, opened, opening.as_last_mounted(opened, settings))
    )
    workspace.is_dead = True
    try:
        yield workspace
    finally:
        opened.abandon()
        workspace.recorder.tree.close()
