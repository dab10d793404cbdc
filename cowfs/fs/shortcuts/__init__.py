"""Connects the C request loop, whose source is in this folder, to the objects that it shares with Python.

shortcuts.h lists the C files, and fs/_shortcuts.pyi says what each part is for.
"""

import functools
import mmap
import re
from stat import S_IFREG
from typing import TYPE_CHECKING

from cowfs import units
from cowfs.capture.edit_runs import EditRun
from cowfs.capture.leases import Lease
from cowfs.capture.recorder import Recorder
from cowfs.fs import trash
from cowfs.fs.passthrough import Passthrough, errno_of
from cowfs.linux import filesystems
from cowfs.store import held
from cowfs.store.records import BLOCK, Change, Extent, LeftAs, Meta
from cowfs.tree.nodes import Node

if TYPE_CHECKING:
    from array import array

    from cowfs.fs._shortcuts import Shortcuts

# Names for which a handler may do more than the plain operation, so that C must leave them alone.
_SPECIAL_NAMES = re.compile(b"|".join([trash.NAMES, *units.NAMES_WITH_A_LOCK_FILE]), re.DOTALL)


def for_connection(
    recorder: Recorder,
    fs: Passthrough,
    device: int,
    top: int,
    request: "bytearray | mmap.mmap",
    bypassing_thread: "array[int]",
) -> "Shortcuts":
    """Makes the request loop for one connection. Raises ImportError if the extension is not built."""
    from cowfs.fs._shortcuts import Shortcuts

    store, tree, gate, edit_runs = recorder.store, recorder.tree, recorder.gate, recorder.edit_runs
    return Shortcuts(
        device=device,
        top=top,
        request=request,
        bypassing_thread=bypassing_thread,
        acquire=recorder.lock.acquire,
        release=recorder.lock.release,
        errno_of=errno_of,
        tree=tree,
        nodes=tree.nodes,
        other_devices=tree.other_devices,
        real_root=tree.root.fd,
        has_stable_offsets=filesystems.has_stable_offsets(tree.root.fd),
        is_plain_disk=filesystems.is_plain_disk(tree.root.fd),
        node_type=Node,
        blank_node=Node(0, S_IFREG),
        open_node=tree.fd,
        **tree.shared_descriptor_tables(),
        forget=fs.forget,
        enter_made=fs.enter_made,
        sorted_batch=fs.listings.batch,
        start_watching=fs.start_watching,
        **fs.watcher.shared_watches(),
        leases=edit_runs.leases,
        directory_leases=recorder.directory_leases,
        extend_lease=gate.extend_lease,
        is_special_name=_SPECIAL_NAMES.fullmatch,
        special_size=units.SIZE_WITH_A_LOCK_FILE,
        changed=gate.changed,
        last_change=store.stamps,
        edit_runs=edit_runs.open,
        store=store,
        tables=store.tables,
        commit=functools.partial(store.tables.commit, {}),
        retract=gate.retract_leased,
        directory_oid=gate.identities.of_directory,
        oid_at=gate.identities.at,
        held_directory=store.held.fileno(),
        held_files=store.held.files,
        most_held=held.MOST_FILES,
        add_held=store.held.add,
        unholdable=gate.preimages.unholdable,
        block=BLOCK,
        change_type=Change,
        meta_type=Meta,
        extent_type=Extent,
        left_as_type=LeftAs,
        edit_run_type=EditRun,
        lease_type=Lease,
    )
