"""Finds what other processes changed while an agent's command ran.

When an agent asks a server to change a file, the change is recorded as the server's. That cannot be told
apart from a person saving a file at the same moment. So cowfs reports both, and undoes neither together with
the agent's work.
"""

from bisect import bisect_right
from collections.abc import Iterator
from math import inf
from operator import itemgetter

from cowfs.capture.turns.background import command_times
from cowfs.history import refs
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.history.routine_writes import has_significant
from cowfs.store.records import Change, Turn
from cowfs.store.store import Store


def others_during(reader: Reader, work: Work) -> list[Work]:
    """Returns the unmarked turns that overlap the commands of `work`, without their undone steps."""
    store, turn = reader.store, work.turn
    later = list(_begun_during(reader, turn)) if refs.is_marked(turn) else []
    # If the command of a `run` marks its own turns, the `run` itself only waits for prompts between them.
    if not later or (turn.kind == "run" and any(each.within == turn.session for each in later)):
        return []
    spans = command_times(turn, store.steps(turn.id)) if work.is_whole else work.steps
    found = []
    for other in later:
        if other.kind == "unmarked" and not other.expired:
            own = store.steps(other.id)
            # Every mark ends the open unmarked steps, so a step that began within a command also ended within
            # it.
            steps = [
                step
                for step in refs.pending(own)
                if any(span.started <= step.started < (span.ended or inf) for span in spans)
            ]
            found += [Work(other, steps, is_whole=len(steps) == len(own))] if steps else []
    return found


def _begun_during(reader: Reader, turn: Turn) -> Iterator[Turn]:
    """Yields the turns that began while `turn` was open.

    Older unmarked turns cannot overlap it, because beginning a marked turn ends them.
    """
    for number in range(turn.id + 1, reader.store.state.next_turn):
        if later := reader.store.turn(number):
            if later.started > (turn.ended or inf):
                return
            yield later


def only_others_changed(reader: Reader, work: Work, others: list[Work]) -> bool:
    """Whether `work` may have had its whole effect through another process.

    That is so if others made significant changes while `work` itself changed nothing, or changed only caches
    and logs that have been undone since.
    """
    own = reader.store.steps(work.turn.id) if work.is_whole else work.steps
    return (
        not any(delta.kind for delta in reader.deltas(refs.pending(own)))
        and any(has_significant(reader, other.steps) for other in others)
        and not has_significant(reader, own)
    )


def program_of(store: Store, change: Change | None) -> str:
    """The program that made an unmarked change, or "" if that is not known."""
    if change is None or (step := store.step(change.step)) is None:
        return ""
    index = bisect_right(step.writers, change.seq, key=itemgetter(0))
    return step.writers[index - 1][1] if index else ""
