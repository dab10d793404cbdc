"""The `export` method: writes the archive into a pipe that the caller has made."""

import os
import select
import stat
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Annotated

from msgspec import Meta

from cowfs.errors import CowfsError
from cowfs.forks.records import Forks
from cowfs.protocol import params
from cowfs.protocol.api import Exported
from cowfs.store import cancellation
from cowfs.store.chunks import Unavailable
from cowfs.store.keys import name_key
from cowfs.store.pages import AFTER_EVERY_KEY
from cowfs.store.records import FORMAT, ROOT
from cowfs.store.tables import CHUNKS
from cowfs.upkeep.archive import file_format, records
from cowfs.upkeep.archive.tree_scan import TreeScan
from cowfs.upkeep.check import repair_store
from cowfs.upkeep.chunking import chunk_everything
from cowfs.workspace.workspace import Peer, Workspace

_AFTER_CHUNKS = bytes([CHUNKS[0] + 1])
_TIMEOUT_SECONDS = 300
_CHUNKS_AT_ONCE = 20


class Export(params.Params):
    # The name of a pipe in the store, or the caller's descriptor of a pipe, where it cannot write there.
    pipe: Annotated[str, Meta(pattern=r"^export\.[0-9a-f]{1,32}$")] | params.Count
    output_inode: int = 0  # of the file that the archive goes to, which may lie in the workspace


def export(workspace: Workspace, peer: Peer, given: Export) -> Exported:
    store = workspace.store
    if isinstance(given.pipe, int):
        pipe = _callers_pipe(peer, given.pipe)
    else:
        pipe = os.open(f"{store.directory}/{given.pipe}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        if not stat.S_ISFIFO(os.fstat(pipe).st_mode):
            raise CowfsError("usage", f"{given.pipe} is not a pipe", "make one in the store with mkfifo")
        return workspace.history_lock.query(
            partial(_write, workspace, pipe, given.output_inode), peer.has_gone
        )
    finally:
        os.close(pipe)


def _write(workspace: Workspace, pipe: int, output_inode: int) -> Exported:
    """Writes the archive. A restore makes it start again, until it has begun to send; then both can run."""
    store, encoder = workspace.store, file_format.Encoder()
    # No chunk is deleted under the history lock, so changes are paused only while the other records are read.
    with workspace.history_lock, tempfile.TemporaryFile(dir=store.directory) as spool:
        workspace.require_open()
        repair_store(workspace)
        chunk_everything(workspace, "all")
        workspace.kernel.barrier()
        with workspace.paused():
            for frame in _all_but_chunks(workspace, output_inode):
                cancellation.check()
                spool.write(encoder.encode(frame))
            turns = store.state.turns
        spool.seek(0)
        with workspace.history_lock.admitting_restores():
            for data in iter(partial(spool.read, 1 << 20), b""):
                _send(pipe, data)
            damaged = _send_chunks(workspace, encoder, pipe)
            _send(pipe, encoder.encode(file_format.End()))
    return {
        "workspace": workspace.path,
        "turns": turns,
        "size": encoder.size,
        "whole": not damaged and not store.losses(),
        "forks_left_out": Forks(store.directory).names(),
    }


def _callers_pipe(peer: Peer, descriptor: int) -> int:
    """Checks the descriptor before opening it, as it may be a file that the caller cannot write to."""
    handle = os.open(f"/proc/{peer.pid}/fd/{descriptor}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}"
        if not os.readlink(path).startswith("pipe:") or os.fstat(handle).st_uid != peer.uid:
            raise CowfsError(
                "usage", f"descriptor {descriptor} is not a pipe that you own", "make one with pipe(2)"
            )
        return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def _all_but_chunks(workspace: Workspace, output_inode: int) -> Iterator[file_format.Frame]:
    store, tables = workspace.store, workspace.store.tables
    with workspace.lock:
        workspace.open_turns.end_unmarked()
        workspace.open_turns.publish()
    # Chunk the files deleted since the first pass, which ran before changes were paused.
    chunk_everything(workspace, "all")
    if store.held.files:
        message = f"the disk under the store {store.directory} is too full to pack its deleted files"
        raise CowfsError("store_full", message, "free some disk there, then export again")
    yield file_format.Head(
        FORMAT, os.fsencode(workspace.path), time.time_ns(), list(workspace.settings.exclude)
    )
    files = (file for file in _files(workspace) if file.ino != output_inode)
    yield from map(
        file_format.Files, file_format.batches(files, lambda file: 200 + sum(map(len, file.names)))
    )
    with workspace.lock:
        store.put_state()
        workspace.flush()
    entries = chain(tables.scan(b"", CHUNKS), tables.scan(_AFTER_CHUNKS, AFTER_EVERY_KEY))
    yield from _frames(workspace, (entry for entry in entries if records.travels(entry[0])))


def _files(workspace: Workspace) -> Iterator[file_format.ArchivedFile]:
    tree = workspace.recorder.tree
    scan = TreeScan(workspace.store, tree, workspace.lock)
    for names, node in scan.everything(workspace.policy):
        yield scan.describe(b"", names, node)
    for root in workspace.recorder.roots.paths():
        if oid := workspace.store.id_at(name_key((ROOT, root))):
            for names, node in scan.known((tree.root.attached_roots or {})[root], oid, []):
                yield scan.describe(root, names, node)


def _frames(workspace: Workspace, entries: Iterator[tuple[bytes, bytes]]) -> Iterator[file_format.Entries]:
    for batch in file_format.batches(entries, lambda entry: len(entry[1])):
        yield file_format.Entries(batch)
        workspace.store.tables.release_pages()


def _chunks(workspace: Workspace) -> Iterator[tuple[bytes, bytes]]:
    """Yields the chunks in small batches, because one long scan would keep hundreds of them in memory."""
    tables, start = workspace.store.tables, CHUNKS
    while some := list(islice(tables.scan(start, _AFTER_CHUNKS), _CHUNKS_AT_ONCE)):
        yield from some
        start = some[-1][0] + b"\0"


def _send_chunks(workspace: Workspace, encoder: file_format.Encoder, pipe: int) -> int:
    """Sends every chunk, and returns how many are damaged.

    Those go too, so `check` reports them after import.
    """
    store, damaged = workspace.store, 0
    store.tables.flush_journal()  # Otherwise each scan would go through every record in the journal.
    for frame in _frames(workspace, _chunks(workspace)):
        for key, _ in frame.entries:
            try:
                store.chunks.read(key[1:])
            except Unavailable:
                damaged += 1
        _send(pipe, encoder.encode(frame))
    return damaged


def _send(pipe: int, data: bytes) -> None:
    """Writes with a timeout, so that a stalled reader cannot block queries and eviction for ever."""
    poller, left = select.poll(), memoryview(data)
    poller.register(pipe, select.POLLOUT)
    while left:
        if not poller.poll(_TIMEOUT_SECONDS * 1000):
            message = f"nothing has read the archive for {_TIMEOUT_SECONDS} seconds, so it is cut short"
            raise CowfsError("unavailable", message, "check the program that reads it, and export again")
        left = left[os.write(pipe, left) :]
