"""Runs the chosen rows in the chosen modes, and writes results.json, table.md and chart.svg."""

import argparse
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import chart, inputs, table
from bench.contenders import CHECKPOINTERS, FILESYSTEMS
from bench.results import MODES, SIZES, Results, describe_machine
from bench.rows import ROWS
from bench.targets import TOTALS
from bench.trial import Trial
from cowfs import CowfsError


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    contenders = [*FILESYSTEMS, *CHECKPOINTERS]
    for flag, known in (("--rows", ROWS), ("--contenders", contenders), ("--modes", MODES)):
        parser.add_argument(flag, type=_some_of(known), default=list(known), help=f"of {', '.join(known)}")
    parser.add_argument(
        "--sizes", type=_some_of(SIZES), help=f"of {', '.join(SIZES)}; by default each row's own"
    )
    parser.add_argument("--repeats", type=int, help="samples for each median; by default each row's own")
    parser.add_argument(
        "--mount-flags", type=shlex.split, default=[], help="as in --mount-flags=--no-accelerator"
    )
    parser.add_argument(
        "--attach", metavar="COMMAND", help="a profiler to run beside each daemon, given as {pid}"
    )
    parser.add_argument("--disk", type=Path, default=Path("/var/tmp"), help="where the disk mode works")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="default: %(default)s")
    parser.add_argument(
        "--render",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="only draw the table and the chart of these runs",
    )
    options = parser.parse_args()
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if "cowfs" not in options.contenders:
        options.contenders.append("cowfs")
    return options


@contextmanager
def _scratch(mode: str, disk: Path) -> Iterator[Path]:
    """Daemons and workloads inherit this process's affinity."""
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


def _measure(options: argparse.Namespace, results: Results) -> list[str]:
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


def main() -> int:
    options = _parse()
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results({} if options.render else describe_machine(options.disk))
    for path in options.render or ():
        results.update(Results.load(path))
    failed = [] if options.render else _measure(options, results)
    for total, parts in TOTALS.items():
        results.add_up(total, parts)
    (options.out / "table.md").write_text(text := table.markdown(results))
    (options.out / "chart.svg").write_text(chart.svg(results))
    print(text)
    if failed:
        print(f"error: these rows failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
