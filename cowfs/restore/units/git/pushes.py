"""A remote-tracking ref that a push may have moved stays: it describes the remote, which no restore reaches.

Such a ref goes back only if the repository shows that something other than a push changed it. Usually its
reflog shows that. But git deletes the reflog with the ref, and reflogs can be switched off. Then a push looks
exactly like `git fetch --prune`, and both leave the ref agreeing with the remote, so it stays.

If the work also deleted the reflog, as `git remote remove` does, the history still shows that it was written.
"""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from stat import S_IFREG

from cowfs.git import config
from cowfs.git.files import ContentsUnavailable
from cowfs.git.refs import PACKED, UNKNOWN, Refs, is_id, target_of
from cowfs.history.git.views import GitDirectory, Timeline, WorkPeriod
from cowfs.history.versions import before
from cowfs.restore.units.unit import PlanContext
from cowfs.store.chunks import Unavailable

TRACKING = b"refs/remotes/"
ERASED = (
    "the work moved this ref, perhaps by a push, and then deleted git's record of it; "
    "an undo does not reach the remote, so check it with `git ls-remote`"
)
_LOGGED_BY_PUSH = b"update by push"  # Git never translates it.
_PUSH_COMMAND = re.compile(r"\bgit\b[^\n;|&]*\spush\b")


def pushed_refs(context: PlanContext, timeline: Timeline) -> set[bytes]:
    """The remote-tracking refs that a push during the work moved, or may have moved."""
    if not any(ref.startswith(TRACKING) for ref in timeline.moves):
        return set()
    # A restore, whose steps have negative ids, may bring back a reflog that tells of old pushes.
    ids = {change.step for change in context.around.changes if change.step[0] > 0}
    steps = filter(None, map(context.reader.store.step, ids))
    turns = filter(None, map(context.reader.store.turn, {turn for turn, _ in ids}))
    labels = [*(step.label for step in steps), *(turn.label for turn in turns)]
    return {ref for run in timeline.runs for ref in _pushed_in(run, labels)} if ids else set()


def with_erased_logs(context: PlanContext, directory: GitDirectory) -> list[bytes]:
    """The remote-tracking refs whose reflog the work wrote, perhaps in a push, and then deleted."""
    reader, logs = context.reader, directory.site.path_of(b"logs/")
    old_sizes: dict[int, int] = {}  # of each file that the work wrote
    erased = set()

    @cache
    def is_for_remotes(folder: int) -> bool:
        return context.survey.path((folder, b"-")).startswith(logs + TRACKING)

    for change in context.around.changes:
        place = change.unlinked
        if change.kind != S_IFREG or change.step[0] < 0:
            continue
        if not place:
            old_sizes.setdefault(change.oid, change.before.size if change.before else 0)
        elif change.oid in old_sizes and not change.linked and is_for_remotes(place[0]):
            # A file that one step both wrote and deleted may not have been saved.
            entries, version = _LOGGED_BY_PUSH, before(change)
            with suppress(Unavailable):
                entries = reader.versions.read(version, old_sizes[change.oid]) if version else entries
            if _LOGGED_BY_PUSH in entries:
                erased.add(context.survey.path(place).removeprefix(logs))
    return sorted(ref for ref in erased if not ref.endswith((b"/HEAD", b".lock")))


def _pushed_in(run: WorkPeriod, labels: Sequence[str]) -> list[bytes]:
    moved = [ref for ref in run.moves if ref.startswith(TRACKING)]
    # `git remote rename` carries old entries over to new refs.
    earlier = {
        entry.details for ref in moved if not run.after.get(ref) for entry in run.before.log(ref) or ()
    }
    names_a_push = any(map(_PUSH_COMMAND.search, labels))

    def is_pushed(ref: bytes) -> bool:
        before, after = set(run.before.log(ref) or ()), run.after.log(ref)
        if any(map(target_of, run.moves[ref])):
            return False  # A push never changes a symbolic ref, such as `origin/HEAD`.
        if not after:
            # Removing a remote also removes its reflogs. See `with_erased_logs` too.
            return names_a_push or not (_remote_was_removed(run, ref) or _was_destroyed(run, ref))
        new = (entry.details for entry in after if entry not in before and entry.details not in earlier)
        return any(details.rstrip(b"\n").endswith(_LOGGED_BY_PUSH) for details in new)

    return list(filter(is_pushed, moved))


def _remote_was_removed(run: WorkPeriod, ref: bytes) -> bool:
    """Whether the configuration lost the ref's remote, as in `git remote remove` and `git remote rename`."""

    def has_remote(refs: Refs) -> bool:
        settings = config.parse(refs.files.read(b"config") or b"")
        remotes = (each.subsection for each in settings if each.section == b"remote")
        return any(ref.startswith(TRACKING + remote + b"/") for remote in remotes)

    try:
        return has_remote(run.before) and not has_remote(run.after)
    except ContentsUnavailable:
        return False


def _was_destroyed(run: WorkPeriod, ref: bytes) -> bool:
    """Whether the files that held the ref were removed or overwritten in a way that git never leaves them."""
    before, after, value = run.before, run.after, run.moves[ref][1]
    if value is not None:
        return value != UNKNOWN and not is_id(value)
    if before.stack():
        stack = after.stack()
        return stack is None or not stack.tables or len(stack.tables) < len(stack.names)
    if ref in (before.packed or ()):
        with suppress(ContentsUnavailable):
            return not (after.files.read(PACKED) or b"").startswith(b"# pack-refs")
        return False
    # Git removes empty directories below `refs/remotes`, but never that directory itself.
    return b"remotes" not in after.files.listing(b"refs")


def why_it_stays(timeline: Timeline, ref: bytes, earlier: bytes | None) -> str:
    """The message for the report, with the command that takes the remote back too."""
    remote, _, branch = os.fsdecode(ref.removeprefix(TRACKING)).partition("/")
    source = earlier.decode() if earlier and is_id(earlier) else ""
    command = shlex.join(["git", "push", "--force-with-lease", remote, f"{source}:refs/heads/{branch}"])
    if timeline.runs[-1].after.log(ref):
        return (
            f"the work pushed this, and the remote has not gone back; `{command}` takes the remote back too"
        )
    return (
        "git kept no record of whether a push changed this, and an undo does not reach the remote; "
        f"if the work did push it, `{command}` takes the remote back too"
    )
