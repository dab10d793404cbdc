"""Guesses which of a fork's new text files are removed ones that it renamed and edited.

overlayfs does not record the rename of a file, so the contents decide, as in git. A wrong guess changes how
the fork is shown and merged, but not the tree that it describes.
"""

import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from stat import S_IFREG

from cowfs.history.fork_layers import LayerFile
from cowfs.history.versions import Version, Versions
from cowfs.store import cancellation
from cowfs.store.chunks import Unavailable
from cowfs.text.rebuildable import rebuildable_tree

_LARGEST = 1 << 20
_CANDIDATES = 8  # with the same name, and as many again with the nearest sizes


def edited_renames(
    versions: Versions, removed: Mapping[bytes, Version], added: Mapping[bytes, Version]
) -> dict[bytes, bytes]:
    """Maps the path of each added file that was renamed to the path of the removed one."""

    @lru_cache(maxsize=4 * _CANDIDATES)
    def text(version: Version) -> bytes:
        with suppress(Unavailable):
            if b"\0" not in (contents := versions.read(version)):
                return contents
        return b""

    scored = []
    for path, source in _candidates(removed, added) if removed and added else ():
        cancellation.check()
        old, new = removed[source], added[path]
        shorter, longer = sorted((old.meta.size, new.meta.size))
        # overlayfs marks a file that it has copied from a lower layer, so such a file was surely renamed.
        needed = 1 if isinstance(new.file, LayerFile) and new.file.was_copied_up else longer / 2
        if needed <= shorter and (shared := _shared_bytes(text(old), text(new))) >= needed:
            has_new_name = os.path.basename(path) != os.path.basename(source)
            scored.append((-shared / longer, has_new_name, path, source))
    found: dict[bytes, bytes] = {}
    taken: set[bytes] = set()
    for _, _, path, source in sorted(scored):
        if path not in found and source not in taken:
            found[path] = source
            taken.add(source)
    return found


def _candidates(
    removed: Mapping[bytes, Version], added: Mapping[bytes, Version]
) -> Iterator[tuple[bytes, bytes]]:
    """Yields each added path with the few removed ones that are worth reading."""
    by_size = sorted((each.meta.size, path) for path, each in removed.items() if _may_be_paired(path, each))
    by_name: defaultdict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
    for size, path in by_size:
        by_name[os.path.basename(path)].append((size, path))
    for path, version in added.items() if by_size else ():
        if _may_be_paired(path, version):
            groups = by_name[os.path.basename(path)], by_size
            sources = {source for group in groups for _, source in _nearest(group, version.meta.size)}
            yield from ((path, source) for source in sources)


def _nearest(by_size: list[tuple[int, bytes]], size: int) -> list[tuple[int, bytes]]:
    end = min(len(by_size), max(bisect_left(by_size, (size, b"")) + _CANDIDATES // 2, _CANDIDATES))
    return by_size[max(0, end - _CANDIDATES) : end]


def _may_be_paired(path: bytes, version: Version) -> bool:
    """Files in a repository or a dependency tree are left out, since those are adopted by their own rules."""
    is_plain = version.kind == S_IFREG and version.meta.nlink == 1 and 0 < version.meta.size <= _LARGEST
    return is_plain and b".git" not in path.split(b"/") and not rebuildable_tree(path, lambda *_: False)


def _shared_bytes(old: bytes, new: bytes) -> int:
    """The size of the lines that both have. An append counts in full, even if it continues the last line."""
    if new.startswith(old):
        return len(old)
    shared = Counter(old.splitlines(keepends=True)) & Counter(new.splitlines(keepends=True))
    return sum(len(line) * count for line, count in shared.items() if line.strip())
