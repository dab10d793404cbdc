"""Runs the chosen rows in the chosen modes, and writes results.json, table.md and chart.svg.

The JSON files of earlier runs supply the rows that this run leaves out.
"""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from bench import chart, inputs, manual, table
from bench.contenders import CHECKPOINTERS, FILESYSTEMS
from bench.results import MODES, SIZES, Results, describe_machine
from bench.rows import ROWS
from bench.targets import TOTALS
from bench.trial import Trial
from cowfs import CowfsError


class RunOptions(NamedTuple):
    """The options that decide what is measured, and where the results go."""

    rows: list[str]
    contenders: list[str]
    modes: list[str]
    sizes: list[str] | None
    repeats: int | None
    mount_flags: list[str]
    attach: str | None
    disk: Path
    out: Path


def _some_of(flag: str, known: Collection[str], default: str = "") -> click.Option:
    """An option for a comma-separated list. Without a `default` text, it defaults to all of `known`."""

    def parse(ctx: click.Context, param: click.Parameter, text: str | None) -> list[str] | None:
        if text is None:
            return None if default else list(known)
        return [click.Choice(list(known)).convert(name, param, ctx) for name in text.split(",")]

    return click.Option([flag], callback=parse, help=f"of {', '.join(known)}; by default {default or 'all'}")


@contextmanager
def _scratch(mode: str, disk: Path) -> Iterator[Path]:
    """Yields a scratch directory.

    In tmpfs mode it also pins this process, and so its children, to one core.
    """
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory(prefix="cowfs-bench-", dir=disk.resolve()) as directory:
        if mode == "tmpfs":
            inputs.run("mount", "-t", "tmpfs", "-o", "mode=700,nr_inodes=0", "tmpfs", directory)
            os.sched_setaffinity(0, {max(cores)})
        os.environ["COWFS_HOME"] = os.environ["XDG_RUNTIME_DIR"] = os.environ["XDG_CONFIG_HOME"] = directory
        try:
            yield Path(directory)
        finally:
            os.sched_setaffinity(0, cores)
            if mode == "tmpfs":
                inputs.run("umount", "--lazy", directory)


def _chosen_runs(options: RunOptions) -> list[manual.Run]:
    return [
        manual.Run(name, tuple(options.contenders), mode, tuple(options.sizes or ()), counts_deferred=True)
        for name in options.rows
        for mode in (options.modes if ROWS[name].every_mode else options.modes[:1])
    ]


def _measure(options: RunOptions, runs: Sequence[manual.Run], results: Results) -> list[str]:
    """Returns the rows that failed."""
    for name in [name for name in os.environ if name.startswith(("COWFS_", "GIT_", "PYTHONDONTWRITE"))]:
        del os.environ[name]
    os.environ.update(inputs.GIT_ENVIRONMENT)
    failed = []
    for run in runs:
        row, title = ROWS[run.row], f"{run.row} on {run.mode}"
        sizes = [size for size in run.sizes if size in row.possible_sizes] or row.sizes
        plan = sizes, run.contenders, options.repeats or run.repeats or row.repeats
        started = time.monotonic()
        try:
            with _scratch(run.mode, options.disk) as scratch:
                mounting = options.mount_flags, options.attach
                row.run(Trial(results, run.mode, scratch, *plan, *mounting, run.counts_deferred))
        except (RuntimeError, OSError, CowfsError) as error:
            failed.append(title)
            print(f"error: {title}: {error}", file=sys.stderr)
        else:
            print(f"{title}: {time.monotonic() - started:.0f} s", file=sys.stderr)
        results.save(options.out / "results.json")
    return failed


@click.command(
    help=__doc__,
    params=[
        _some_of("--rows", ROWS),
        _some_of("--contenders", [*FILESYSTEMS, *CHECKPOINTERS]),
        _some_of("--modes", MODES),
        _some_of("--sizes", SIZES, default="each row's own"),
    ],
)
@click.option("--repeats", type=click.IntRange(1), help="samples for each median; by default each row's own")
@click.option("--mount-flags", default="", help="as in --mount-flags=--no-accelerator")
@click.option("--attach", metavar="COMMAND", help="a profiler to run beside each daemon, given as {pid}")
@click.option("--disk", type=click.Path(path_type=Path), default="/var/tmp", help="where the disk mode works")
@click.option("--out", type=click.Path(path_type=Path), default="build/bench", show_default=True)
@click.option(
    "--render", is_flag=True, help="only draw the table and the chart of the runs in the JSON files"
)
@click.option(
    "--manual",
    "is_for_the_manual",
    is_flag=True,
    help="run the manual's rows, or those of them in --rows, and rewrite its tables and its chart",
)
@click.argument("runs", metavar="[JSON...]", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(
    render: bool, is_for_the_manual: bool, runs: tuple[Path, ...], mount_flags: str, **given: Any
) -> None:
    if render and not runs:
        raise click.UsageError("--render needs the JSON files of earlier runs")
    options = RunOptions(mount_flags=shlex.split(mount_flags), **given)
    if "cowfs" not in options.contenders:
        options.contenders.append("cowfs")
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results({} if render else describe_machine(options.disk))
    earlier = Results()
    for path in runs:
        earlier.update(Results.load(path))
    chosen = [run for run in manual.RUNS if run.row in options.rows] if is_for_the_manual else None
    failed = [] if render else _measure(options, _chosen_runs(options) if chosen is None else chosen, results)
    earlier.update(results)
    results = earlier
    results.save(options.out / "results.json")
    for total, parts in TOTALS.items():
        results.add_up(total, parts)
    (options.out / "table.md").write_text(text := table.markdown(results))
    (options.out / "chart.svg").write_text(chart.svg(results))
    print(text)
    if failed:
        print(f"error: these rows failed: {', '.join(failed)}", file=sys.stderr)
        sys.exit(1)
    if is_for_the_manual:
        try:
            manual.publish(results, Path(__file__).parents[1])
        except LookupError as error:
            raise click.ClickException(f"{error}; run `scripts/bench --manual` for every row") from None


if __name__ == "__main__":
    main(prog_name="scripts/bench")
