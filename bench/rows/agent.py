"""A scripted agent: five turns of ten steps, with a checkpoint after every step."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, repeat
from typing import cast

from bench.contenders import CHECKPOINTERS, Cowfs, Plain, timed
from bench.rows.files import checkout, python_with_django
from bench.trial import Row, Trial

_THINKING_SECONDS = 2
# By how many steps a session on cowfs starts before the plain ones, so that its reading ahead slows no other.
_LEADS = {"large": 10, "small": 2}
_TASKS = [
    ("slugify", "django/utils/text.py", "django/utils/html.py"),
    ("urlencode", "django/utils/http.py", "django/http/request.py"),
    ("get_field", "django/db/models/options.py", "django/db/models/base.py"),
    ("has_changed", "django/forms/fields.py", "django/forms/forms.py"),
    ("reverse", "django/urls/base.py", "django/urls/resolvers.py"),
]


def _steps(symbol: str, first: str, second: str) -> list[str]:
    return [
        f"rg -n 'def {symbol}' .",
        f"cat {first}",
        f"sed -i '1i # {symbol}' {first}",
        f"rg -l -w {symbol} django",
        f"sed -n 1,200p {second}",
        f"sed -i '1i # {symbol}' {second}",
        f"echo '# {symbol}' >> test_slugs.py",
        f"{python_with_django()} -m unittest test_slugs",
        "git status --short",
        f"git commit -qam {symbol}",
    ]


def _step(place: Plain, script: str) -> None:
    if isinstance(place, Cowfs):
        with place.client.step(script):
            place.shell(script)
    else:
        place.shell(script)


def _session(trial: Trial, size: str) -> None:
    """Times one session. The checkpointers run beside the plain directory, so the total for each is the plain
    time plus that of its own checkpoints.
    """
    names = trial.among(CHECKPOINTERS)
    filesystems = ["cowfs", "plain"] if names or "plain" in trial.contenders else ["cowfs"]
    with trial.places(filesystems, checkout(size)) as places:
        checkpointers = {name: CHECKPOINTERS[name](places["plain"]) for name in names}
        before = {name: place.requests() for name, place in places.items()}
        totals = dict.fromkeys([*places, *checkpointers], 0.0)
        protected = cast(Cowfs, places["cowfs"])
        for task in _TASKS:
            totals["cowfs"] += timed(protected.client.begin, task[0])
            for script in _steps(*task):
                for name, place in places.items():
                    totals[name] += timed(_step, place, script)
                for name, checkpointer in checkpointers.items():
                    totals[name] += timed(checkpointer.checkpoint)
            totals["cowfs"] += timed(protected.client.end)
            protected.require_recorded()
        for name, place in places.items():
            series = trial.record("agent", size, name, totals[name], place.requests() - before[name])
            trial.count_deferred(series, place)
        for name in checkpointers:
            trial.record("agent", size, name, totals["plain"] + totals[name])


def _agent(trial: Trial) -> None:
    for size in trial.interleaved(trial.sizes):
        _session(trial, size)


def _thinking_session(trial: Trial, size: str, name: str, place: Plain) -> Iterator[None]:
    """Yields wherever the agent thinks, and at last records the time that it spent on everything else."""
    total, before = 0.0, place.requests()
    for task in _TASKS:
        if isinstance(place, Cowfs):
            total += timed(place.client.begin, task[0])
        for script in _steps(*task):
            yield
            total += timed(_step, place, script)
        if isinstance(place, Cowfs):
            total += timed(place.client.end)
            place.require_recorded()
    trial.record("agent-thinking", size, name, total, place.requests() - before)


def _agent_that_thinks(trial: Trial) -> None:
    """The sessions take turns, so that they share their waiting and the row takes a quarter of the time."""
    for _ in range(trial.repeats):
        with ExitStack() as stack:
            sessions = []
            for size in trial.sizes:
                places = stack.enter_context(trial.places(("cowfs", "plain"), checkout(size)))
                for name, place in places.items():
                    delay = max(map(_LEADS.__getitem__, trial.sizes)) - (
                        _LEADS[size] if name == "cowfs" else 0
                    )
                    sessions.append(chain(repeat(None, delay), _thinking_session(trial, size, name, place)))
            pause = _THINKING_SECONDS / len(sessions)
            for _ in range(max(_LEADS.values()) + sum(len(_steps(*task)) for task in _TASKS) + 1):
                for session in sessions:
                    time.sleep(pause)
                    next(session, None)


ROWS = {
    "agent-thinking": Row(_agent_that_thinks, sizes=("small", "large"), repeats=1, every_mode=False),
    "agent": Row(_agent, sizes=("small", "large"), repeats=1),
}
