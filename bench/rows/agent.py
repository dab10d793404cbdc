"""A scripted agent: five turns of ten steps, with a checkpoint after every step."""

from pathlib import Path
from typing import cast

from bench import inputs
from bench.contenders import CHECKPOINTERS, Cowfs, Plain, timed
from bench.rows.files import python_with_django
from bench.trial import Row, Trial, copy_of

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


def _checkout(into: Path, size: str) -> None:
    """Makes a checkout as a developer would have it, with a fresh git index and compiled bytecode."""
    copy_of(inputs.tree(size))(into)
    inputs.run("sh", "-ec", f"git status --short; {python_with_django()} -m unittest test_slugs", cwd=into)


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
    with trial.places(filesystems, lambda into: _checkout(into, size)) as places:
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


ROWS = {"agent": Row(_agent, sizes=("small", "large"), repeats=1)}
