"""Recognises a byte-for-byte copy of a secret file, such as `cp .env backup.txt` makes.

No record says where written bytes came from, so a file counts as a copy if it was given contents that a
secret file already had. The order matters: after `cp .env.example .env`, the template had them first.

Secret files are looked for in the history, in the directories above the copy, and in a breadth-first search
of the workspace. That search is bounded, so that a query's cost does not grow with the size of the tree.
"""

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from stat import S_IFDIR, S_IFREG
from weakref import WeakKeyDictionary

from cowfs.history.reader import Reader
from cowfs.history.replacements import Replacements
from cowfs.history.snapshot import Snapshot
from cowfs.history.versions import Version, after, before
from cowfs.store.records import Change, Place
from cowfs.text.rebuildable import rebuildable_tree
from cowfs.tree.nodes import Node

_SMALLEST = 5  # Shorter contents, such as "{}\n", are equal by chance and hold no credential.
_NAMES_SEARCHED = 10_000
_CHANGES_PER_BLOCK = 1024
_BLOCKS_SEARCHED = 8  # for a secret file that was renamed or deleted after an older write


@dataclass
class _SecretIndex:
    """The versions of secret files found so far. It holds no nodes, so it outlives `Reader.forget`."""

    # By size: the file's path, and the seq of the change that found the version, or 0 for the present file.
    by_size: defaultdict[int, list[tuple[bytes, int]]] = field(default_factory=lambda: defaultdict(list))
    objects: set[int] = field(default_factory=set)
    directories: set[bytes] = field(default_factory=set)
    blocks: set[int] = field(default_factory=set)
    ranges: set[range] = field(default_factory=set)


_indexes: WeakKeyDictionary[Reader, _SecretIndex] = WeakKeyDictionary()


class SecretCopies:
    """Caches its answers, so it is valid for one query only."""

    def __init__(
        self,
        reader: Reader,
        replacements: Replacements,
        is_secret: Callable[[bytes], bool],
        is_secret_place: Callable[[Place], bool],
    ) -> None:
        self._reader, self._replacements = reader, replacements
        self._is_secret, self._is_secret_place = is_secret, is_secret_place
        self._index = _indexes.setdefault(reader, _SecretIndex())
        self._verdicts: dict[tuple[int, bool], bool] = {}

    def includes(self, path: bytes, version: Version, oid: int) -> bool:
        """Whether this version of object `oid` is a copy of a secret file, or was edited from one."""
        if version.kind != S_IFREG:
            return False
        walked: list[tuple[int, bool]] = []
        verdict = was_restored = False
        for write in self._replacements.writes_up_to(self._last_change(version, oid)):
            if (key := (write.seq, was_restored)) in self._verdicts:
                verdict = self._verdicts[key]
                break
            is_shown = version.is_after and not walked
            walked.append(key)
            if write.step[0] < 0:
                was_restored = True
            elif not (was_restored and self._is_undone(write)) and self._is_copy(path, write, is_shown):
                verdict = True
                break
        self._verdicts.update(dict.fromkeys(walked, verdict))
        return verdict

    def has_a_secrets_contents(self, path: bytes, version: Version) -> bool:
        """For a file that a fork wrote, which has no history: whether a secret file has the same bytes."""
        if version.meta.size < _SMALLEST:
            return False
        self._search_tree(os.path.dirname(path))
        self._search_history(self._reader.horizon, False)
        secrets = self._secrets_of_size(version.meta.size)
        return any(self._reader.versions.same_contents(secret, version) for _, secret, _ in secrets)

    def _is_undone(self, write: Change) -> bool:
        step = self._reader.store.step(write.step)
        return bool(step and step.undone) or self._reader.attempts.took_back(write)

    def _last_change(self, version: Version, oid: int) -> int:
        """The seq of the newest change that led to the version, or 0 if it is older than the history."""
        if version.change:
            return version.change.seq if version.is_after else version.change.previous
        return self._reader.chains.object(oid).last if oid else 0

    def _is_copy(self, path: bytes, write: Change, search_to_the_end: bool) -> bool:
        written = after(write)
        if written.meta.size < _SMALLEST:
            return False
        self._search_tree(os.path.dirname(path))
        self._search_history(write.seq, search_to_the_end)
        for secret_path, secret, oid in self._secrets_of_size(written.meta.size):
            if oid != write.oid and self._reader.versions.same_contents(secret, written):
                secret_since, copy_since = self._held_since(secret, oid), self._held_since(written, write.oid)
                # Later writes of a step add no record, so the seqs alone may give the wrong order.
                is_newer = copy_since == write.seq and secret.meta.mtime < written.meta.mtime
                if (secret_since < copy_since or is_newer) and not self._came_from_a_template(
                    secret_path, secret, secret_since, write.oid
                ):
                    return True
        return False

    def _held_since(self, version: Version, oid: int) -> int:
        """The seq from which the file has had these contents, or 0 if it had them before the history."""
        since, same = 0, self._reader.versions.same_contents
        for write in self._replacements.writes_up_to(self._last_change(version, oid)):
            if since and not same(after(write), version):
                break
            since = write.seq
            changes = list(self._replacements.changes_from(write.seq))
            oldest = self._replacements.replaced_by(changes) or changes[-1]
            if not oldest.previous and (found := before(oldest)) and same(found, version):
                return 0
        return since

    def _came_from_a_template(self, path: bytes, secret: Version, since: int, copy_oid: int) -> bool:
        """Whether an ordinary file beside the secret one had these contents first, so they are public."""
        directory = os.path.dirname(path)
        for name, is_directory in self._listing(self._node_at(directory)) if since else ():
            sibling = os.path.join(directory, name)
            found = None if is_directory or self._is_secret(sibling) else self._present.find(sibling)
            if found and found.oid != copy_oid:
                then = self._version_at(found.version, found.oid, since)
                if then and self._reader.versions.same_contents(then, secret):
                    return True
        return False

    def _version_at(self, present: Version, oid: int, seq: int) -> Version | None:
        """What a file, or the one that it has since replaced, was just before change `seq`."""
        version: Version | None = present
        last = self._last_change(present, oid)
        while last >= seq:
            changes = list(self._replacements.changes_from(last))
            later = [change for change in changes if change.seq >= seq]
            version = before(later[-1]) if later else None
            replaced = None if version else self._replacements.replaced_by(changes)
            last = replaced.seq if replaced else 0
        return version

    @cached_property
    def _present(self) -> Snapshot:
        return Snapshot(self._reader.store, self._reader.live, self._reader.horizon)

    def _secrets_of_size(self, size: int) -> Iterator[tuple[bytes, Version, int]]:
        for path, seq in self._index.by_size.get(size, ()):
            if not seq:
                if found := self._present.find(path):
                    yield path, found.version, found.oid
            elif (change := self._reader.store.change(seq)) and (version := before(change)):
                yield path, version, change.oid

    def _search_tree(self, directory: bytes) -> None:
        """Indexes the secret files in `directory` and above it and, the first time, in the workspace."""
        if not self._index.directories:
            live, names = self._reader.live, 0
            queue = deque([(b"", live.tree.root, b"")])
            queue += ((name, live.tree.root, name) for name in live.tree.root.attached_roots or ())
            while queue and names < _NAMES_SEARCHED:
                path, node, name = queue.popleft()
                if name:
                    if (entry := live.child(node, name)) is None:
                        continue
                    node = entry.node
                entries, prefix = self._search_directory(path, node), path and path + b"/"
                names += len(entries)
                inner = (name for name, is_directory in entries if is_directory and _may_hold_secrets(name))
                queue += ((prefix + name, node, name) for name in inner)
        while directory not in self._index.directories:
            self._search_directory(directory, self._node_at(directory))
            directory = os.path.dirname(directory)

    def _search_directory(self, directory: bytes, node: Node | None) -> list[tuple[bytes, bool]]:
        """Returns the name of each entry, and whether it is a directory."""
        self._index.directories.add(directory)
        entries, prefix = self._listing(node), directory and directory + b"/"
        for path in (prefix + name for name, is_directory in entries if not is_directory):
            if self._is_secret(path) and (found := self._present.find(path)):
                self._index.by_size[found.version.meta.size].append((path, 0))
                self._add_past_versions(path, found.oid)
        return entries

    def _node_at(self, path: bytes) -> Node | None:
        live = self._reader.live
        return live.tree.root if not path else entry.node if (entry := live.at_path(path)) else None

    def _listing(self, node: Node | None) -> list[tuple[bytes, bool]]:
        with contextlib.suppress(OSError):
            return self._reader.live.typed_listing(node) if node and node.kind == S_IFDIR else []
        return []

    def _search_history(self, seq: int, to_the_end: bool) -> None:
        """Indexes the secret files that were renamed, replaced or deleted from shortly before `seq` on."""
        reader, first = self._reader, max(0, seq // _CHANGES_PER_BLOCK - 1)
        end = reader.horizon // _CHANGES_PER_BLOCK + 1
        blocks = range(first, end if to_the_end else min(end, first + _BLOCKS_SEARCHED))
        if blocks in self._index.ranges:
            return
        self._index.ranges.add(blocks)
        for block in set(blocks) - self._index.blocks:
            self._index.blocks.add(block)
            start = block * _CHANGES_PER_BLOCK
            for change in reader.store.readable_changes(start, start + _CHANGES_PER_BLOCK):
                place = change.unlinked
                if place and change.kind == S_IFREG and self._is_secret_place(place):
                    path = reader.chains.path(place, change.seq)
                    self._add_past_versions(path, change.oid)

    def _add_past_versions(self, path: bytes, oid: int) -> None:
        if oid and oid not in self._index.objects:
            self._index.objects.add(oid)
            for change in self._replacements.changes_from(self._reader.chains.object(oid).last):
                if change.before and not change.continues:
                    self._index.by_size[change.before.size].append((path, change.seq))


def _may_hold_secrets(directory_name: bytes) -> bool:
    is_rebuildable = rebuildable_tree(directory_name + b"/", lambda *_: False)
    return not is_rebuildable and directory_name != b".git"
