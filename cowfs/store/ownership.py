"""Tells a workspace from its twins: other directories with the same inode number and birth time.

A btrfs snapshot, a ZFS clone and a copied disk image all make twins, and a twin must not use the original's
store. So each store notes, in its file `volume`, which volume its workspace was last seen on.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from cowfs.linux import libc, volumes
from cowfs.locate import find_mount
from cowfs.store import registry


class Volume(msgspec.Struct, array_like=True):
    """Identifies the volume that a workspace is on."""

    device: int = 0  # valid only until the filesystem is unmounted
    subvolume: int = 0
    image: bytes = b""
    has_store: bool = False  # the store is on it too, so a copy of the volume has a copy of the store


def _volume_of(fd: int, store: str) -> Volume:
    device = os.fstat(fd).st_dev
    return Volume(device, volumes.subvolume_of(fd), volumes.image_of(device), os.stat(store).st_dev == device)


def _noted(store: str) -> Volume:
    try:
        return msgspec.msgpack.decode(Path(store, "volume").read_bytes(), type=Volume)
    except (OSError, msgspec.DecodeError):
        return Volume()  # as in a store of format 2


def note(store: str, fd: int) -> None:
    """Records the workspace's volume.

    Call with the store open. It is a plain file, so that it can be read while a daemon holds the store's
    lock.
    """
    with contextlib.suppress(OSError):
        if (volume := _volume_of(fd, store)) != _noted(store):
            Path(store, "volume.new").write_bytes(msgspec.msgpack.encode(volume))
            os.rename(f"{store}/volume.new", f"{store}/volume")


def likeness(store: str, workspace: str, fd: int, last_seen_at: str = "") -> int:
    """Scores the evidence that the store belongs to this directory. 0 means that it belongs to a twin."""
    then, now = _noted(store), _volume_of(fd, store)
    if then.has_store and now.has_store:
        return 5
    if then.subvolume and now.subvolume and then.subvolume != now.subvolume:
        return 0
    if then.image and then.image == now.image:
        return 4
    last_seen_at = last_seen_at or registry.workspace_of(store)
    if last_seen_at == workspace:
        return 3
    if _has_twin_at(last_seen_at, fd, then) or (then.image and now.image and os.path.exists(then.image)):
        return 0
    return 2 if then.device == now.device else 1  # It was renamed, or is mounted elsewhere.


def _has_twin_at(path: str, fd: int, then: Volume) -> bool:
    ours = os.fstat(fd)
    if mount := find_mount(path):
        # A cowfs mount hides that directory. Its daemon noted the device, and the number is still valid
        # because the daemon keeps the filesystem mounted.
        return mount.workspace == path and then.device not in (0, ours.st_dev)
    try:
        other = os.open(path, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        theirs = os.fstat(other)
        is_alike = (theirs.st_ino, libc.birth_time(other)) == (ours.st_ino, libc.birth_time(fd))
        return is_alike and theirs.st_dev != ours.st_dev
    finally:
        os.close(other)
