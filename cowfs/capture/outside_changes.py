"""Records the changes that the watcher saw underneath the mount, so that a restore can report them.

Such a change has no pre-image. There is one note for each path.
"""

import contextlib
import os
from collections.abc import Iterator
from stat import S_IFDIR, S_IFMT, S_ISDIR
from typing import Literal

import msgspec

from cowfs.capture.recorder import Recorder
from cowfs.errors import CowfsError
from cowfs.store.keys import name_key, named_key
from cowfs.store.records import Decoder, encode
from cowfs.store.store import Store
from cowfs.tree.nodes import Node

_TABLE = b"w"
Event = Literal["created", "named", "written", "chmod"]  # "named" is a removal or either end of a move


class OutsideChange(msgspec.Struct, array_like=True):
    """What is known of the changes to one path that bypassed the mount."""

    path: bytes
    ctime: int  # of the file, or of its directory if the file is gone
    is_gone: bool
    created: int  # the ctime at which it was seen to be made, or 0
    first_point: int  # the store's clock at the first change; `point` is that at the latest
    point: int
    oid: int  # the object that history has under that name, or 0


_decode = Decoder(OutsideChange)


def note(recorder: Recorder, directory: Node, name: bytes, event: Event) -> None:
    """Records an inotify event that no change by cowfs explains. Call with the gate's lock held."""
    store, tree = recorder.store, recorder.tree
    path = tree.path(directory, name)
    *_, top = tree.ancestry(directory)
    # Changes underneath a further root are normal, because most programs do not use its mount.
    if top is not tree.root or path.startswith(b"../"):
        return
    with contextlib.suppress(OSError, CowfsError):
        try:
            info = os.stat(name, dir_fd=tree.fd(directory), follow_symlinks=False)
        except FileNotFoundError:
            info = None
        parent = recorder.gate.identities.if_met(directory)
        oid = store.id_at(name_key((parent, name))) if parent else 0
        # A write through a descriptor is reported under the name it was opened by, even once that is gone.
        is_in_place = event in ("written", "chmod")
        if is_in_place and (not info or (event == "written" and S_ISDIR(info.st_mode))):
            return
        if info and (
            _is_recorded(recorder, oid, info, event) or (event == "chmod" and _may_be_temporary_chmod(info))
        ):
            return
        key, clock = named_key(_TABLE, os.fsdecode(path)), store.state.clock
        ctime = (info or tree.stat(directory)).st_ctime_ns
        seen = OutsideChange(path, ctime, not info, ctime if event == "created" else 0, clock, clock, oid)
        if saved := store.tables.get(key):
            earlier = _decode(saved)
            if not (earlier.is_gone and earlier.created):
                seen.created, seen.first_point = earlier.created, earlier.first_point
        # A temporary file that came and went between two points in the history matters to no restore.
        is_trivial = seen.is_gone and seen.created and seen.first_point == clock and not oid
        store.tables.stage(key, None if is_trivial else encode(seen))


def _is_recorded(recorder: Recorder, oid: int, info: os.stat_result, event: Event) -> bool:
    record = recorder.store.object(oid) if oid else None
    last = recorder.store.change(record.last) if record else None
    if last is None or last.after is None:
        # A change with no `after` is still going on, unless it was a deletion.
        return bool(last and (last.linked or not last.unlinked))
    left = last.after
    if event == "chmod" and S_ISDIR(info.st_mode):  # Its ctime moves with its entries too.
        return (left.mode, left.uid, left.gid) == (info.st_mode, info.st_uid, info.st_gid)
    return (left.ino, left.ctime) == (info.st_ino, info.st_ctime_ns)


def _may_be_temporary_chmod(info: os.stat_result) -> bool:
    """Whether a chmod event may have come from the daemon's own temporary chmod.

    Only a daemon that is not root needs those.
    """
    needed = 0o700 if S_IFMT(info.st_mode) == S_IFDIR else 0o600
    return os.geteuid() != 0 and info.st_mode & needed != needed


def _all(store: Store) -> Iterator[tuple[bytes, OutsideChange]]:
    for key, value in store.tables.scan(_TABLE, b"x"):
        with contextlib.suppress(CowfsError):
            yield key, _decode(value)


def since(store: Store, point: int) -> list[OutsideChange]:
    return [seen for _, seen in _all(store) if seen.point >= point]


def forget_before(store: Store, point: int) -> None:
    for key in [key for key, seen in _all(store) if seen.point < point]:
        store.tables.stage(key, None)
