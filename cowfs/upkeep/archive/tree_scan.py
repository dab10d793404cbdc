"""Describes each file of a tree, in the same order for export and import, in constant memory."""

import os
import threading
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IFSOCK

from blake3 import blake3

from cowfs.capture.policy import Policy
from cowfs.errors import CowfsError
from cowfs.history.live import Live, LiveEntry
from cowfs.store.chunks import Unavailable
from cowfs.store.keys import name_key
from cowfs.store.records import BLOCK, HASH_SIZE, block_count
from cowfs.store.store import Store
from cowfs.tree.nodes import Node, Tree
from cowfs.upkeep.archive.file_format import NAME, ArchivedFile

Names = list[bytes]
_ZEROS = bytes(BLOCK)
_BLOCKS_AT_ONCE = 4096


class TreeScan:
    """Walks a real directory and takes the checksums of its files."""

    def __init__(self, store: Store, tree: Tree, lock: threading.Lock) -> None:
        self._store = store
        self._tree = tree
        self._new_live: Callable[[], Live] = lambda: Live(store, tree, lock)
        self._live = self._new_live()

    def everything(self, policy: Policy) -> Iterator[tuple[Names, Node]]:
        """Yields every file, sorted by path. Sockets and lost+found are skipped, since copies lack them."""

        def below(directory: Node, above: Names) -> Iterator[tuple[Names, Node]]:
            for name in sorted(self._live.listing(directory)):
                names = [*above, name]
                with self._new_live() as holder:
                    entry = None if names == [b"lost+found"] else holder.child(directory, name)
                    if entry is None or entry.node.kind == S_IFSOCK:
                        continue
                    if not policy.is_excluded(b"/".join(names), entry.node.kind == S_IFDIR):
                        yield names, entry.node
                        if entry.node.kind == S_IFDIR:
                            yield from below(entry.node, names)

        yield [], self._tree.root
        yield from below(self._tree.root, [])

    def known(self, directory: Node, oid: int, above: Names) -> Iterator[tuple[Names, Node]]:
        """Yields only the files that the history knows.

        This is for a further root, which may be a whole home.
        """
        prefix = name_key((oid, b""))
        for key, value in self._store.tables.scan(prefix, name_key((oid + 1, b""))):
            names = [*above, key[len(prefix) :]]
            with self._new_live() as holder:
                entry = holder.child(directory, names[-1])
                if entry and entry.node.kind != S_IFSOCK:
                    yield names, entry.node
                    if entry.node.kind == S_IFDIR:
                        yield from self.known(entry.node, int.from_bytes(value), names)

    def at(self, root: bytes, names: Names) -> ArchivedFile | None:
        node = self._tree.root
        with self._new_live() as holder:
            for name in names:
                entry: LiveEntry | None = holder.child(node, name) if node.kind == S_IFDIR else None
                if entry is None:
                    return None
                node = entry.node
            return self.describe(root, names, node)

    def describe(self, root: bytes, names: Names, node: Node) -> ArchivedFile:
        try:
            digest = self._digest(node)
            # Read the metadata last: an unreadable file needs a temporary chmod, which changes its ctime.
            meta = self._live.meta(node)
        except (Unavailable, OSError) as error:
            path = os.fsdecode(os.path.join(root, *names))
            cause = error.strerror if isinstance(error, OSError) else error
            hint = "stop what writes there underneath the mount, or leave it out with the setting `exclude`"
            raise CowfsError("unavailable", f"cannot take the checksum of {path}: {cause}", hint) from None
        size = meta.size if node.kind == S_IFREG else 0
        times = meta.mtime, meta.ctime
        return ArchivedFile(
            root, names, meta.mode, meta.uid, meta.gid, size, *times, meta.ino, node.id, digest
        )

    def _digest(self, node: Node) -> bytes:
        """Returns a checksum that is the same whether zeros are stored or are holes."""
        digest, meta = blake3(), self._live.meta(node)
        if node.kind == S_IFLNK:
            digest.update(meta.target)
        end = block_count(meta.size) if node.kind == S_IFREG else 0
        for first in range(0, end, _BLOCKS_AT_ONCE):
            for block in self._live.data_blocks(node, first, min(first + _BLOCKS_AT_ONCE, end)):
                if not _ZEROS.startswith(data := self._live.read(node, block, meta)):
                    digest.update(block.to_bytes(8)).update(data)
        return digest.digest(HASH_SIZE)

    def is_an_archive(self, node: Node) -> bool:
        try:
            return node.kind == S_IFREG and self._live.read(node, 0, self._live.meta(node)).startswith(NAME)
        except (Unavailable, OSError):
            return False
