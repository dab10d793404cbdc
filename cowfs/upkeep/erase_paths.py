"""Removes the saved contents of a file, or of a directory's files, from the history."""

import os
from collections.abc import Callable, Iterator

from cowfs.capture.turns.open_turns import turn_ref
from cowfs.forks import layers
from cowfs.forks.records import Forks
from cowfs.history.chains import NOW
from cowfs.history.reader import Reader, is_under
from cowfs.protocol import api
from cowfs.retention import expiry
from cowfs.retention.inventory import FileHistory, FileVersion, Inventory, SavedCopy
from cowfs.store.reasons import Reason
from cowfs.store.records import StepId
from cowfs.upkeep import chunking, gc
from cowfs.workspace.workspace import Workspace

_MOST_LISTED = 1000
_Chosen = dict[FileVersion, list[SavedCopy]]


def erase_path(
    workspace: Workspace, path: bytes, find_steps: Callable[[Reader], set[StepId] | None], dry_run: bool
) -> api.Erased:
    """`find_steps` gives the steps whose saved contents are erased, or None for all of them."""
    store = workspace.store
    with workspace.history_lock:
        chunking.chunk_everything(workspace)  # Only chunks have hashes, by which other copies are found.
        with workspace.reading() as reader:
            inventory = Inventory.of_everything(reader)
            _add_returned_files(reader, inventory)
            chosen = _choose(inventory, path, find_steps(reader))
            result = _describe(reader, inventory, chosen, dry_run)
            result["still_held"] += _copies_in_forks(Forks(store.directory), os.fsdecode(path))
            if dry_run or not chosen:
                return result
            copies = [copy for each in chosen.values() for copy in each]
            expiry.drop_copies(store, workspace.lock, inventory, dict.fromkeys(copies, Reason.ERASED))
            with workspace.lock:
                workspace.retention.warnings.announce(None)  # It may name what has just been erased.
                for seq in store.chunker.returned & {copy.seq for copy in copies if not copy.is_after}:
                    store.chunker.give_up(seq)
        workspace.recent.clear()
        gc.give_back_disk(workspace)
        workspace.retention.reconsider()
    with workspace.lock:
        workspace.open_turns.announce("purge", "")
    return {**result, "store_size": store.size_on_disk()}


def _copies_in_forks(forks: Forks, path: str) -> list[api.Problem]:
    """A fork's own files lie in the store too. They are work in progress, so they are named and left."""
    return [
        {"path": path or ".", "reason": f"the fork {fork.name} has its own copy until it is discarded"}
        for fork in forks.all()
        if layers.has_contents_at(forks, fork, path)
    ]


def _add_returned_files(reader: Reader, inventory: Inventory) -> None:
    """A file that an undo moved back has no copy in the store yet, but would soon be given one."""
    for seq in list(reader.store.chunker.returned):
        change = reader.store.change(seq)
        if change and (extent := change.before_blocks) and (file := inventory.files.get(change.oid)):
            version = next(each for each in reversed(file.versions) if each.seq <= seq)
            version.copies.append(SavedCopy(seq, False, extent.first, extent.end, b"", 0))


def _choose(inventory: Inventory, path: bytes, steps: set[StepId] | None) -> _Chosen:
    """A file counts if it ever had that path, so a secret is followed through its renames."""
    chosen: _Chosen = {}
    for file in inventory.files.values():
        if any(is_under(each, [path]) for each in _paths_of(inventory, file)):
            if steps is None:
                chosen.update((version, version.copies) for version in file.versions)
            else:
                chosen.update(_destroyed_by(file, steps))
    return {version: copies for version, copies in chosen.items() if copies}


def _paths_of(inventory: Inventory, file: FileHistory) -> Iterator[bytes]:
    for version in file.versions:
        yield inventory.path(version)
        for place in filter(None, (version.place, version.linked)):
            yield inventory.directories.path(place, NOW)


def _destroyed_by(file: FileHistory, steps: set[StepId]) -> Iterator[tuple[FileVersion, list[SavedCopy]]]:
    """Yields the copies that `steps` saved, and those of the same contents that earlier steps wrote."""
    wrote_erased_contents = False
    for version in reversed(file.versions):
        is_erased = version.step in steps and version.is_destroyed
        yield (
            version,
            [copy for copy in version.copies if (wrote_erased_contents if copy.is_after else is_erased)],
        )
        wrote_erased_contents = is_erased or (
            wrote_erased_contents and not version.is_destroyed and not version.is_creation
        )


def _describe(reader: Reader, inventory: Inventory, chosen: _Chosen, is_dry_run: bool) -> api.Erased:
    versions = sorted(chosen, key=lambda version: version.seq, reverse=True)
    erased = {copy for copies in chosen.values() for copy in copies}
    hashes = {name for copy in erased for name in copy.chunks()}
    sharing = {
        (inventory.path(version), turn_ref(version.step[0]))
        for version in inventory.versions()
        if any(copy not in erased and not hashes.isdisjoint(copy.chunks()) for copy in version.copies)
    }

    def size_of(version: FileVersion) -> int:
        is_only_left = all(copy.is_after for copy in chosen[version])
        return version.left[0] if is_only_left and version.left else version.size

    return {
        "dry_run": is_dry_run,
        "versions": [
            {
                "path": os.fsdecode(inventory.path(version)),
                "ref": turn_ref(version.step[0]),
                "time": turn.started if (turn := inventory.turn_of(version)) else 0,
                "size": size_of(version),
            }
            for version in versions[:_MOST_LISTED]
        ],
        "total": len(versions),
        "size": sum(map(size_of, versions)),
        "checkpoints": [
            checkpoint.name
            for checkpoint in reader.store.checkpoints()
            if checkpoint.pinned and any(v.size and v.previous < checkpoint.point < v.seq for v in versions)
        ],
        "still_held": [
            {"path": os.fsdecode(path), "reason": f"it has the same bytes in {ref}"}
            for path, ref in sorted(sharing)[:_MOST_LISTED]
        ],
        "store_size": reader.store.size_on_disk(),
    }
