"""Finds the turn that wrote a version of a file."""

from cowfs.history.reader import Reader
from cowfs.history.versions import Version, after
from cowfs.store.records import Turn

_FURTHEST_BACK = 1000


def author(reader: Reader, version: Version) -> Turn | None:
    """Returns the turn that wrote the contents which `version.change` found.

    Returns None if they are older than the history, or were written underneath the mount.
    """
    change = version.change
    was_restored = False
    for _ in range(_FURTHEST_BACK):
        earlier = reader.store.change(change.previous) if change else None
        if change is None or earlier is None:
            break
        left, found = earlier.after, change.before
        if left and found and not was_restored and (left.size, left.mtime) != (found.size, found.mtime):
            break
        if left and earlier.wrote:
            # A restore is never the author, because it only brings back contents that a turn wrote earlier.
            if earlier.step[0] > 0 and (
                not was_restored or reader.versions.same_contents(version, after(earlier))
            ):
                return reader.store.turn(earlier.step[0])
            was_restored = True
        change = earlier
    return None
