"""A remote-tracking ref that a push moved stays: it describes the remote, which no restore reaches."""

import os
import re
import shlex
from collections.abc import Sequence

from cowfs.git.refs import is_id
from cowfs.history.git.views import Run, Timeline
from cowfs.restore.units.unit import PlanContext

TRACKING = b"refs/remotes/"
_LOGGED_BY_PUSH = b"update by push"  # Git never translates it.
_PUSH_COMMAND = re.compile(r"\bgit\b[^\n;|&]*\spush\b")


def pushed_refs(bench: PlanContext, timeline: Timeline) -> set[bytes]:
    if not any(ref.startswith(TRACKING) for ref in timeline.moves):
        return set()
    # A restore, whose steps have negative ids, may bring back a reflog that tells of old pushes.
    ids = {change.step for change in bench.around.changes if change.step[0] > 0}
    steps = filter(None, map(bench.reader.store.step, ids))
    turns = filter(None, map(bench.reader.store.turn, {turn for turn, _ in ids}))
    labels = [*(step.label for step in steps), *(turn.label for turn in turns)]
    return {ref for run in timeline.runs for ref in _pushed_in(run, labels)} if ids else set()


def _pushed_in(run: Run, labels: Sequence[str]) -> list[bytes]:
    moved = [ref for ref in run.moves if ref.startswith(TRACKING)]
    # `git remote rename` carries old entries over to new refs.
    earlier = {
        entry.details for ref in moved if not run.after.get(ref) for entry in run.before.log(ref) or ()
    }
    names_a_push = any(map(_PUSH_COMMAND.search, labels))

    def is_pushed(ref: bytes) -> bool:
        before, after = set(run.before.log(ref) or ()), run.after.log(ref)
        if not after:
            # A deletion takes the reflog with it, and reflogs can be switched off. Only the command tells.
            return names_a_push
        new = (entry.details for entry in after if entry not in before and entry.details not in earlier)
        return any(details.rstrip(b"\n").endswith(_LOGGED_BY_PUSH) for details in new)

    return list(filter(is_pushed, moved))


def why_it_stays(ref: bytes, earlier: bytes | None) -> str:
    """With the command that takes the remote back too."""
    remote, _, branch = os.fsdecode(ref.removeprefix(TRACKING)).partition("/")
    source = earlier.decode() if earlier and is_id(earlier) else ""
    command = shlex.join(["git", "push", "--force-with-lease", remote, f"{source}:refs/heads/{branch}"])
    return f"the work pushed this, and the remote has not gone back; `{command}` takes the remote back too"
