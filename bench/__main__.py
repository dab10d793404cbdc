"""Runs the chosen rows in the chosen modes, and writes results.json, table.md and chart.svg."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from bench import chart, inputs, table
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


def _measure(options: RunOptions, results: Results) -> list[str]:
    """Returns the rows that failed."""
    for name in [name for name in os.environ if name.startswith(("COWFS_", "GIT_", "PYTHONDONTWRITE"))]:
        del os.environ[name]
    os.environ.update(inputs.GIT_ENVIRONMENT)
    failed = []
    for name in options.rows:
        row = ROWS[name]
        sizes = [size for size in options.sizes or row.sizes if size in row.possible_sizes]
        for mode in options.modes if row.every_mode else options.modes[:1]:
            started = time.monotonic()
            try:
                with _scratch(mode, options.disk) as scratch:
                    plan = sizes or row.sizes, options.contenders, options.repeats or row.repeats
                    row.run(Trial(results, mode, scratch, *plan, options.mount_flags, options.attach))
            except (RuntimeError, OSError, CowfsError) as error:
                failed.append(f"{name} on {mode}")
                print(f"error: {failed[-1]}: {error}", file=sys.stderr)
            else:
                print(f"{name} on {mode}: {time.monotonic() - started:.0f} s", file=sys.stderr)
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
@click.argument("runs", metavar="[JSON...]", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(render: bool, runs: tuple[Path, ...], mount_flags: str, **given: Any) -> None:
    if render != bool(runs):
        raise click.UsageError("--render and the JSON files of earlier runs go together")
    options = RunOptions(mount_flags=shlex.split(mount_flags), **given)
    if "cowfs" not in options.contenders:
        options.contenders.append("cowfs")
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results({} if render else describe_machine(options.disk))
    for path in runs:
        results.update(Results.load(path))
    failed = [] if render else _measure(options, results)
    for total, parts in TOTALS.items():
        results.add_up(total, parts)
    (options.out / "table.md").write_text(text := table.markdown(results))
    (options.out / "chart.svg").write_text(chart.svg(results))
    print(text)
    if failed:
        print(f"error: these rows failed: {', '.join(failed)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main(prog_name="scripts/bench")
