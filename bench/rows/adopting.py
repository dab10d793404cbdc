"""The cost of reading and adopting a fork that changed one file, which must not grow with the tree."""

from contextlib import ExitStack
from functools import partial

from bench.contenders import timed
from bench.trial import Row, Trial, work_tree

_ROUNDS_PER_REPEAT = 3


def _adopt(trial: Trial) -> None:
    with ExitStack() as stack:
        places = {size: stack.enter_context(trial.cowfs(work_tree(size))) for size in trial.sizes}
        for number, size in enumerate(trial.interleaved(places, trial.repeats * _ROUNDS_PER_REPEAT)):
            place, fork = places[size], f"attempt{number}"
            edited = place.path / "django/__init__.py"
            place.client.run_in_fork(fork, ["sed", "-i", f"1i# {fork}", str(edited)])
            trial.record("fork-diff", size, "cowfs", timed(partial(place.client.diff, fork=fork)))
            trial.record("adopt", size, "cowfs", timed(place.client.adopt, fork))
            if not edited.read_text().startswith(f"# {fork}\n"):
                raise RuntimeError(f"adopting {fork} did not change {edited}")
            place.client.discard(fork)


ROWS = {"adopt": Row(_adopt, sizes=("small", "large"), every_mode=False)}
