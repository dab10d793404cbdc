"""Ordinary commands, run in each filesystem."""

import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import inputs
from bench.contenders import FILESYSTEMS, Cowfs, timed
from bench.trial import Fill, Row, Trial, copy_of, nothing, work_tree

PYTHON = shlex.quote(sys.executable)
SEARCH = "rg --count 'def get_' ."
_MODULES = "django.contrib.admin, django.core.mail, django.db.migrations, django.test, django.views.generic"
_AHEAD_SECONDS = 20
_DD_4K = "bs=4k count=10000 of=data"

# Given the trial and the tree's size, how to fill the workspace and the script to time in it.
Workload = Callable[[Trial, str], tuple[Fill, str]]


def python_with_django() -> str:
    return f"PYTHONPATH={shlex.quote(str(inputs.libraries()))} {PYTHON}"


def _warm(measure: str, script: Callable[[], str]) -> Row:
    def run(trial: Trial) -> None:
        for size in trial.sizes:
            with trial.places(trial.among(FILESYSTEMS), copy_of(inputs.tree(size))) as places:
                for name in trial.interleaved(places, rounds=2):
                    places[name].work(script())
                for place in places.values():
                    place.await_idle()
                for name in trial.interleaved(places):
                    trial.time_work(measure, size, name, places[name], script())

    return Row(run, repeats=21)


def _fresh(
    measure: str, workload: Workload, contenders: Sequence[str] = tuple(FILESYSTEMS), *, writes: bool = True
) -> Callable[[Trial], None]:
    """Every sample gets a new directory and a new mount."""

    def run(trial: Trial) -> None:
        for size in trial.sizes:
            fill, script = workload(trial, size)
            for name in trial.interleaved(trial.among(contenders)):
                with trial.place(name, fill) as place:
                    trial.count_deferred(trial.time_work(measure, size, name, place, script), place)
                    if writes and isinstance(place, Cowfs):
                        place.require_recorded()

    return run


def checkout(size: str) -> Fill:
    """A checkout as a developer would have it, with a fresh git index and compiled bytecode."""

    def fill(into: Path) -> None:
        copy_of(inputs.tree(size))(into)
        inputs.run(
            "sh", "-ec", f"git status --short; {python_with_django()} -m unittest test_slugs", cwd=into
        )

    return fill


def _first_search_after_thinking(trial: Trial) -> None:
    script = f"{SEARCH}; git status --short"
    for size in trial.interleaved(trial.sizes):
        with trial.places(("plain", "cowfs"), checkout(size)) as places, places["cowfs"].turn():
            time.sleep(_AHEAD_SECONDS)
            for name, place in reversed(places.items()):
                before = place.requests()
                trial.record("rg-ahead", size, name, timed(place.shell, script), place.requests() - before)


def _on_tree(script: str) -> Workload:
    return lambda _, size: (work_tree(size), script)


def _untar(_: Trial, size: str) -> tuple[Fill, str]:
    return nothing, f"tar xf {shlex.quote(str(inputs.tarball(size)))}"


def _dd(operands: str, mebibytes: int, fill: Fill = nothing) -> Workload:
    def workload(trial: Trial, _: str) -> tuple[Fill, str]:
        source = trial.scratch / "noise"
        inputs.write_noise(source, mebibytes)
        return fill, f"dd if={shlex.quote(str(source))} {operands}"

    return workload


def _existing_file(workspace: Path) -> None:
    inputs.write_noise(workspace / "data", 40)


def _pip(*_: object) -> tuple[Fill, str]:
    def fill(workspace: Path) -> None:
        inputs.run(sys.executable, "-m", "venv", "--without-pip", workspace / ".venv")

    arguments = ["--no-index", "--find-links", str(inputs.wheels()), *inputs.DJANGO]
    return fill, f"{PYTHON} -m pip --python .venv/bin/python install {shlex.join(arguments)}"


def _npm(*_: object) -> tuple[Fill, str]:
    cache = shlex.quote(str(inputs.npm_project() / "cache"))
    script = f"npm ci --offline --ignore-scripts --no-audit --no-fund --no-update-notifier --cache {cache}"
    return copy_of(inputs.npm_project() / "project"), script


def _make(*_: object) -> tuple[Fill, str]:
    return copy_of(inputs.lua()), 'make -j"$(nproc)" CFLAGS=-O1 liblua.a'


def _one_size(measure: str, workload: Workload) -> Row:
    return Row(_fresh(measure, workload), possible_sizes=("small",))


def _build(measure: str, workload: Workload) -> Row:
    return Row(_fresh(measure, workload, ("cowfs", "plain")), possible_sizes=("small",), repeats=1)


ROWS = {
    "rg-warm": _warm("rg-warm", lambda: SEARCH),
    "git-status": _warm("git-status", lambda: "git status --short"),
    "find": _warm("find", lambda: "find . -name '*.py'"),
    "import": _warm("import", lambda: f"{python_with_django()} -c 'import {_MODULES}'"),
    "rg-first": Row(_fresh("rg-first", _on_tree(SEARCH), writes=False)),
    "rg-ahead": Row(_first_search_after_thinking, sizes=("large",), repeats=1),
    "untar": Row(_fresh("untar", _untar)),
    "sed": Row(_fresh("sed", _on_tree("find . -name '*.py' -exec sed -i 's/import/IMPORT/' {} +"))),
    "rm": Row(_fresh("rm", _on_tree("rm -rf ./*"))),
    "write-4k": _one_size("write-4k", _dd(_DD_4K, 40)),
    "overwrite-4k": _one_size("overwrite-4k", _dd(f"{_DD_4K} conv=notrunc", 40, _existing_file)),
    "write-1g": _one_size("write-1g", _dd("bs=1M of=data", 1024)),
    "pip": _build("pip", _pip),
    "npm": _build("npm", _npm),
    "make": _build("make", _make),
}
