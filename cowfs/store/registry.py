"""Lists the stores that cowfs's state directory links to, and erases one."""

import contextlib
import fcntl
import os
import re
import shutil
from pathlib import Path

from cowfs.errors import CowfsError
from cowfs.settings import state_home

_OWN_NAMES = re.compile(
    r"(format|workspace|volume)(\.new)?|lock|(data|lock|damaged)\.mdb|journal\.\d+|daemon\.log(\.1)?"
    r"|export\.\w+|importing|pins|reserve|empty|compacted|held|forks|\w+\.sock"
)


def _pointers() -> list[Path]:
    return sorted(Path(state_home(), "workspaces").glob("*"))


def stores() -> list[str]:
    found = {os.path.realpath(pointer) for pointer in _pointers()}
    return sorted(store for store in found if os.path.exists(f"{store}/format"))


def note_workspace(store: str, workspace: str) -> None:
    """Records the workspace's path.

    Call with the store open. It is a plain file, so that it can be read while a daemon holds the store's
    lock.
    """
    with contextlib.suppress(OSError):
        if _noted_workspace(store) != workspace:
            Path(store, "workspace.new").write_bytes(os.fsencode(workspace))
            os.rename(f"{store}/workspace.new", f"{store}/workspace")


def _noted_workspace(store: str) -> str:
    try:
        return os.fsdecode(Path(store, "workspace").read_bytes())
    except OSError:
        return ""


def workspace_of(store: str) -> str:
    """Where the store's workspace was last seen.

    Empty if the store has no `workspace` file and cannot be opened now.
    """
    if noted := _noted_workspace(store):
        return noted
    from cowfs.store.directory import Locked  # late, so that `run` does not load LMDB
    from cowfs.store.store import Store

    try:
        opened = Store(store, "", (0, 0))
    except (Locked, OSError, CowfsError):
        return ""
    workspace = os.fsdecode(opened.state.workspace)
    note_workspace(store, workspace)
    opened.abandon()
    return workspace


def size_of(store: str) -> int:
    total = 0
    for parent, _, names in os.walk(store):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


def erase(store: str) -> list[str]:
    """Deletes a store. In a directory that the user chose, files that are not the store's are kept, and their
    names are returned.
    """
    from cowfs.forks import catalog, layers  # late, so that `run` does not load them
    from cowfs.forks.records import Forks

    is_ours = os.path.dirname(store) == os.path.realpath(f"{state_home()}/stores")
    with open(f"{store}/lock", "ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CowfsError(
                "busy",
                f"the store {store} is in use by another cowfs",
                "unmount its workspace where it is mounted, perhaps in a container, or wait",
            ) from None
        forks = Forks(store)
        catalog.require_idle(forks, forks.names())
        layers.remove([forks.directory])
        # Delete `format` near the end, so that an interrupted erasure is still listed as a store and can be
        # repeated.
        names = sorted(os.listdir(store), key=lambda name: (name == "lock", name == "format"))
        left = [] if is_ours else [name for name in names if not _OWN_NAMES.fullmatch(name)]
        for path in (Path(store, name) for name in names if name not in left):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    for pointer in _pointers():
        if os.path.realpath(pointer) == store:
            pointer.unlink()
    with contextlib.suppress(OSError):  # It may be a mount point.
        os.rmdir(store)
    return left
