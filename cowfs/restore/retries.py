"""Chooses the turn for an undo or redo with no argument, when an earlier one took a turn back only in part.

The rest of that turn is tried again. If nothing more of it can be restored, the turn before it is chosen.
"""

from collections.abc import Callable, Iterable, Iterator

from cowfs.history.reader import Reader
from cowfs.history.refs import Work
from cowfs.protocol import params
from cowfs.restore.plan import Plan
from cowfs.store.records import Step

_EXHAUSTED = "it was already taken back in part, and the rest cannot be taken back now"


class Retries:
    """Filters the candidates for an undo or redo. `passed_over` collects those that it skips, and why."""

    def __init__(self, reader: Reader, given: params.Restoring, plan_of: Callable[[Work], Plan]) -> None:
        self._reader = reader
        self._overrides_conflicts = given.force or given.merge
        self._plan_of = plan_of
        self.passed_over: list[tuple[Work, str]] = []

    def sift(self, works: Iterable[Work]) -> Iterator[Work]:
        """Yields the works that still have something to take back.

        If there is none, it yields the newest one that it skipped, so that the report says what is left of
        it.
        """
        has_found = False
        for work in works:
            tried = [step for step in work.steps if self._reader.attempts.on_all_of(step)]
            if (
                tried
                and not self._goes_back_with_the_rest(work, tried)
                and self._is_exhausted(Work(work.turn, tried, work.is_whole))
            ):
                work.steps = [step for step in work.steps if step not in tried]
                if not self._reader.assess(work.steps, self._reader.deltas(work.steps))[0].changed:
                    continue
            has_found = True
            yield work
        if self.passed_over and not has_found:
            yield self.passed_over.pop(0)[0]

    def _goes_back_with_the_rest(self, work: Work, tried: list[Step]) -> bool:
        """Whether all of `work` can go back. A later step of it may be what blocked the `tried` steps."""
        on_all_of = self._reader.attempts.on_all_of
        if len(tried) == len(work.steps) or not any(on_all_of(step)[0].left for step in tried):
            return False
        plan = self._plan_of(work)
        return not (plan.conflicts or plan.failures or plan.left)

    def _is_exhausted(self, work: Work) -> bool:
        """Whether another attempt at `work` would restore nothing more."""
        attempts = max(map(self._reader.attempts.on_all_of, work.steps), key=len)
        if not attempts[0].left:
            return True
        plan = self._plan_of(work)
        # Some failures, such as an immutable file, show only when the plan is applied.
        failed_again = len(attempts) > 1 and not attempts[0].took_some and not self._overrides_conflicts
        if plan.actions and not failed_again:
            return False
        if plan.actions or plan.conflicts or plan.failures or plan.left:
            self.passed_over.append((work, _EXHAUSTED))
        return True
