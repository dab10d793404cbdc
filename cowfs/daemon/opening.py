"""Finds a workspace's store and opens the two together, for a daemon or for one command."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable

from cowfs.capture.recorder import Recorder
from cowfs.daemon.saved_settings import migrated
from cowfs.errors import CowfsError
from cowfs.linux import served_user
from cowfs.locate import is_within
from cowfs.restore.transaction import recover_workspace
from cowfs.settings import Settings, config_path, state_home
from cowfs.store import location, registry, unmounted_spans
from cowfs.store.store import Store
from cowfs.upkeep import chunking, recovery, repair
from cowfs.workspace.workspace import Workspace

# The settings that decide what is kept and shown. The store remembers them for commands run while unmounted.
_LASTING_SETTINGS = (
    *("exclude", "max_store_size", "keep_turns", "keep_age", "keep_originals", "max_file_size"),
    *("secret_patterns", "secret_contents", "when_full", "never_rewound"),
)


def open_directory(path: str) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise CowfsError(
            "no_workspace", f"cannot open {path}: {error.strerror}", "name an existing directory"
        ) from None
    try:
        if not is_within(path, state_home()):
            served_user.require_users_directory(fd, path)
    except CowfsError:
        os.close(fd)
        raise
    return fd


def open_workspace(
    path: str,
    root_fd: int,
    directory: str,
    settings: Settings,
    while_waiting: Callable[[], None],
    to_mount: bool = True,
) -> Workspace:
    """Takes over `root_fd`. It recovers from any crash before it returns."""
    try:
        location.prepare(directory, path)
        store = location.open_store(directory, path, root_fd, settings.adopt, while_waiting)
    except BaseException:
        os.close(root_fd)
        raise
    registry.note_workspace(directory, path)
    location.remember(path, root_fd, directory)
    workspace = Workspace(
        Recorder(path, root_fd, store, settings if to_mount else as_last_mounted(store, settings))
    )
    try:
        _recover(workspace)
        if to_mount:
            _note_mount(workspace)
    except BaseException as error:
        store.abandon()
        workspace.recorder.tree.close()
        if isinstance(error, OSError):
            raise location.unusable(directory, error) from None
        raise
    return workspace


def _recover(workspace: Workspace) -> None:
    store = workspace.store
    workspace.recorder.roots.reopen()
    if not store.was_left_sound or store.state.open:
        # Recovery reads the newest records, and must not be stopped by a damaged one.
        store.drop_damaged_records()
    unmounted_spans.note_death(store)
    workspace.recorder.gate.temporary_chmods.revert_leftovers()
    with workspace.reading() as reader:
        recovery.account_for_lost_writes(store, reader.live, workspace.recorder.machine)
        if repair.needs_repair(store):
            repair.repair_records(store, reader.live, workspace.lock)
    recover_workspace(workspace)


def note_settings(workspace: Workspace) -> None:
    lasting = {name: getattr(workspace.settings, name) for name in _LASTING_SETTINGS}
    workspace.store.put_settings(json.dumps([time.time(), lasting]).encode())


def _note_mount(workspace: Workspace) -> None:
    """Records the mount and syncs it before any change is allowed.

    A power cut is then detected even if it loses every later record.
    """
    store = workspace.store
    note_settings(workspace)
    store.state.machine = workspace.recorder.machine
    unmounted_spans.note_mount(store)
    store.put_state()
    workspace.flush()
    store.tables.sync()


def as_last_mounted(store: Store, present: Settings) -> Settings:
    """The last mount's flags still hold, so that `gc` evicts, and `diff` shows, no more than it would have.

    A variable overrides them, and so does a setting in a configuration file that was saved since.
    """
    mounted_at, lasting = json.loads(store.last_settings() or b"[0, {}]")
    is_edited = False
    with contextlib.suppress(OSError):
        is_edited = os.path.getmtime(config_path()) > mounted_at
    kept = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in migrated(lasting).items()
        if name in _LASTING_SETTINGS
        and not os.environ.get(f"COWFS_{name.upper()}", "").strip()
        and not (is_edited and getattr(present, name) != getattr(Settings, name))
    }
    return dataclasses.replace(present, **kept)  # type: ignore[arg-type]


def close_workspace(workspace: Workspace) -> None:
    with contextlib.suppress(OSError, CowfsError):
        chunking.chunk_everything(workspace)
    workspace.store.close()
    workspace.recorder.tree.close()
