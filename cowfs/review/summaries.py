"""The counts and coverage of a turn or step, cached in its record so that `log` computes them only once."""

from cowfs.errors import CowfsError
from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.store.records import Summary

_DAMAGED = Summary(0, 0, 0, "none", True)


def summary(reader: Reader, work: Work) -> Summary:
    """Stores the result once the work has ended, unless it depends on files that may still change."""
    record = work.turn if work.is_whole else work.steps[0]
    if record.summary:
        return record.summary
    found, _, is_final = reader.assess(work.steps, reader.deltas(work.steps))
    if is_final and record.ended and all(step.last < reader.horizon for step in work.steps):
        record.summary = found
        if work.is_whole:
            reader.store.put_turn(work.turn)
        else:
            reader.store.put_step(work.steps[0])
    return found


def summary_or_damaged(reader: Reader, work: Work) -> Summary:
    """Reports no coverage for damaged records, because one damaged turn must not hide the rest of the log."""
    try:
        return summary(reader, work)
    except CowfsError:
        return _DAMAGED
