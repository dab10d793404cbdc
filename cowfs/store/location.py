"""Finds, creates and opens the store that belongs to a workspace."""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Callable

from cowfs.errors import CowfsError
from cowfs.linux import filesystems, libc, mounts, volumes
from cowfs.locate import is_within
from cowfs.settings import state_home
from cowfs.store import ownership
from cowfs.store.directory import Locked
from cowfs.store.pointers import follow, pointer, pointers, twin_pointer
from cowfs.store.pointers import short_hash as short_hash
from cowfs.store.store import OUT_OF_SPACE, Store

_LOCK_PATIENCE_SECONDS = 10
_UNKNOWN = (0, 0)
_OWN_FILES = re.compile(r"lock|format(\.new)?|daemon\.log(\.1)?|importing|lost\+found")


def identity_of(fd: int) -> tuple[int, int]:
    """A directory's inode number and birth time. They are the same under any path or mount, and differ for a
    new directory that reuses the inode number.

    On overlayfs the first write changes them, so the directory is copied up first. With an O_PATH descriptor
    nothing is copied up.
    """
    if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
        filesystems.copy_up(fd)
    return filesystems.lasting_inode_number(fd), libc.birth_time(fd)


def store_by_path(workspace: str) -> str | None:
    """The store last used at this path, perhaps for another directory."""
    return follow(workspace)


def store_of(workspace: str, fd: int) -> str | None:
    """The store of the directory that `fd` has open, even if the directory has been moved."""
    link = _own_pointer(_identity_key(workspace, identity_of(fd)), workspace, fd)
    return link and os.path.realpath(link)


def _own_pointer(key: str, workspace: str, fd: int) -> str | None:
    ranked = [(ownership.likeness(os.path.realpath(link), workspace, fd), link) for link in pointers(key)]
    likeness, link = max(ranked, default=(0, ""))
    return link if likeness else None


def _identity_key(workspace: str, identity: tuple[int, int]) -> str:
    # An inode number or a birth time alone could be another directory's, so then the path must agree too.
    return f"{identity}" if all(identity) else f"{identity}{workspace}"


def new_store_path(workspace: str, fd: int) -> str:
    """The path for a new store.

    It is deterministic, so two commands that start together contend for one lock rather than make two stores.
    """
    name = re.sub(r"[^\w.-]", "_", os.path.basename(workspace), flags=re.ASCII)[:40]
    key = _identity_key(workspace, identity_of(fd))
    while True:
        store = f"{state_home()}/stores/{name}-{short_hash(key)}"
        if not os.path.exists(f"{store}/format") or ownership.likeness(store, workspace, fd):
            return store
        # That store belongs to a snapshot or clone with the same name.
        key += f"{workspace}{volumes.subvolume_of(fd)}"


def remember(workspace: str, fd: int, store: str) -> None:
    """Writes the links by which later commands find `store`.

    If the home is not writable, they need `--store`.
    """
    with contextlib.suppress(OSError):
        if mounts.overlap(f"{os.path.realpath(state_home())}/workspaces", workspace):
            return
        _make_private(f"{state_home()}/workspaces")
        # A relative link stays valid if the home is a volume that is mounted elsewhere next time.
        inside = is_within(store, os.path.realpath(state_home()))
        target = os.path.relpath(store, os.path.realpath(f"{state_home()}/workspaces")) if inside else store
        key = _identity_key(workspace, identity_of(fd))
        # If this directory had another store, its link is replaced. The links of its snapshots and clones
        # stay.
        own = _own_pointer(key, workspace, fd)
        for link in (pointer(workspace), own or (twin_pointer(key, store) if follow(key) else pointer(key))):
            if os.path.realpath(link) != store:
                scratch = f"{link}.{os.getpid()}"
                os.symlink(target, scratch)
                os.rename(scratch, link)


def _make_private(directory: str) -> None:
    """`os.makedirs` gives its mode to the last directory only."""
    if not os.path.isdir(directory):
        _make_private(os.path.dirname(directory))
        with contextlib.suppress(FileExistsError):
            os.mkdir(directory, 0o700)


def prepare(directory: str, workspace: str) -> None:
    """Makes the store's directory. Raises if it overlaps the workspace or holds other files."""
    if mounts.overlap(directory, workspace):
        is_plain = is_within(directory, workspace) or is_within(workspace, directory)
        how = "" if is_plain else " by way of a bind mount"
        raise CowfsError(
            "bad_setting",
            f"the store {directory} and the workspace {workspace} overlap{how}, "
            "so the agent could erase its history",
            "pass `--store PATH`, or set COWFS_HOME, to a directory outside the workspace",
        )
    try:
        _make_private(directory)
        names = os.listdir(directory)
        if "format" not in names and "data.mdb" not in names and not all(map(_OWN_FILES.fullmatch, names)):
            raise CowfsError(
                "bad_setting",
                f"{directory} holds other files, and is not a cowfs store",
                "pass `--store PATH` with a new or empty directory",
            )
        os.chmod(directory, 0o700)
    except OSError as error:
        raise unusable(directory, error) from None


def unusable(directory: str, error: OSError) -> CowfsError:
    if error.errno in OUT_OF_SPACE:
        hint = "free some disk there, or pass `--store PATH`"
        return CowfsError("store_full", f"the disk under the store {directory} is full", hint)
    if error.errno == errno.ENOMEM:
        hint = "the store must fit in the address space: raise `ulimit -v`, or lower max_store_size"
        return CowfsError("unavailable", f"cannot map the store {directory}: {error.strerror}", hint)
    if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOENT):
        hint = "check its disk and this shell's limits (`ulimit -a`), or pass `--store PATH`"
        return CowfsError("unavailable", f"cannot use the store {directory}: {error.strerror}", hint)
    hint = "run cowfs as the store's owner, or pass `--store PATH`"
    return CowfsError("forbidden", f"cannot use the store {directory}: {error.strerror}", hint)


def open_store(
    directory: str,
    workspace: str,
    fd: int | None,
    adopt: bool,
    while_waiting: Callable[[], None],
) -> Store:
    """Opens a store, waiting a while if another command has it.

    With `fd`, the store must belong to that directory, unless `adopt` is set.
    """
    identity = None if fd is None else identity_of(fd)
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        try:
            store = Store(directory, workspace, identity or _UNKNOWN)
            break
        except OSError as error:
            raise unusable(directory, error) from None
        except Locked:
            while_waiting()
            if time.monotonic() > deadline:
                raise CowfsError(
                    "busy",
                    f"the store {directory} is in use by another cowfs",
                    "run the command where that workspace is mounted (`docker exec` in a container), or wait",
                ) from None
            time.sleep(0.01)
    state = store.state
    if fd is None or identity is None:
        return store
    last_seen_at = os.fsdecode(state.workspace)
    is_own = state.identity == identity and ownership.likeness(directory, workspace, fd, last_seen_at)
    if not is_own and state.identity != _UNKNOWN and not adopt:
        store.abandon()
        raise CowfsError(
            "wrong_workspace",
            f"the store {directory} holds the history of another directory, "
            f"last seen at {last_seen_at}, not of this {workspace}",
            "name the right directory with `-C DIR`; if this one is a copy of it, set COWFS_ADOPT=1",
        )
    if (state.identity, last_seen_at) != (identity, workspace):
        state.identity, state.workspace = identity, os.fsencode(workspace)
        store.put_state()
    ownership.note(directory, fd)
    return store
