"""Deleting many files or large ones, reading while the daemon chunks them, and showing or undoing the
deletion.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import inputs
from bench.contenders import COWFS, Cowfs, timed
from bench.rows.files import SEARCH
from bench.rows.footprint import heap, peak_heap
from bench.trial import Fill, Row, Trial, copy_of, work_tree

_SMALL_FILES = 5
# git must not write a lock file: that is a change, and the daemon postpones chunking after any change.
_READS = {"rg-folding": SEARCH, "git-status-folding": "git --no-optional-locks status --short"}
_CHUNKED_MEBIBYTES = 512


def _rm_large(trial: Trial) -> None:
    def fill(workspace: Path) -> None:
        inputs.write_noise(workspace / "large", 2048)
        for number in range(_SMALL_FILES):
            (workspace / str(number)).write_bytes(b"%1024d" % number)

    for _ in range(trial.repeats):
        with trial.cowfs(fill) as place:
            for number in range(_SMALL_FILES):
                trial.record("rm-large", "small", "rm of 1 KiB", timed(place.work, f"rm {number}"))
            trial.count_deferred(trial.time_work("rm-large", "small", "cowfs", place, "rm large"), place)
            place.require_recorded()


def _reads_while_chunking(trial: Trial) -> None:
    """The plain directory is read first: later it too would share its core with the daemon."""
    fill = copy_of(inputs.tree("small"))

    def fill_with_ballast(workspace: Path) -> None:
        fill(workspace)
        (workspace / ".git/ballast").mkdir()
        # Use files of 4 MiB, since a large one would stay held and never be chunked.
        for number in range(_CHUNKED_MEBIBYTES // 4):
            (workspace / f".git/ballast/{number}").write_bytes(os.urandom(4 << 20))

    with trial.place("plain", fill) as plain, trial.cowfs(fill_with_ballast) as place:
        for script in ["git status", *_READS.values()] * 2:
            for each in (plain, place):
                each.shell(script)
        place.await_idle()
        for measure in trial.interleaved(_READS):
            trial.record(measure, "small", "plain", timed(plain.shell, _READS[measure]))
        data = place.store / "data.mdb"
        size = data.stat().st_size
        place.work("rm -r .git/ballast")
        while data.stat().st_size < size + (1 << 20):
            time.sleep(0.05)
        for measure in trial.interleaved(_READS):
            trial.record(measure, "small", "cowfs", timed(place.shell, _READS[measure]))
        if not place.is_holding():
            raise RuntimeError("the daemon finished chunking before the reads did")


def _require_same(original: Path, place: Cowfs) -> None:
    # A bind mount that is not recursive shows the real directory, which is quicker to compare.
    bare = place.home / "bare"
    inputs.run("mount", "--bind", "--mkdir", place.home, bare)
    try:
        inputs.run("diff", "--recursive", "--brief", original, bare / place.backing.name)
    finally:
        inputs.run("umount", bare)


def _undo_rm_once(trial: Trial, size: str, measure: str) -> None:
    with trial.place("plain", work_tree(size)) as plain:

        def timed_copy(into: Path) -> None:
            trial.record(measure, size, "cp -a", timed(copy_of(plain.path), into))

        with trial.cowfs(timed_copy) as place:
            place.work("rm -rf ./*")
            if measure == "undo-rm":
                place.await_idle()
            trial.count_deferred(trial.record(measure, size, "cowfs", timed(place.client.undo)), place)
            _require_same(plain.path, place)


def _undo_rm(measure: str) -> Row:
    def run(trial: Trial) -> None:
        for size in trial.interleaved(trial.sizes):
            _undo_rm_once(trial, size, measure)

    return Row(run, sizes=("large",), repeats=1)


def _undo_and_count(place: Cowfs, paths: list[int]) -> None:
    paths.append(place.client.undo()["total"])


def _heap_of_restore(measure: str, script: str) -> Row:
    def run(trial: Trial) -> None:
        for size in trial.interleaved(trial.sizes):
            with trial.cowfs(work_tree(size)) as place:
                place.work(script)
                # Restart the daemon, or planning would reuse memory that the deletions freed, and hide its
                # own.
                place.unmount()
                place.mount()
                before = heap(place.pid)
                paths: list[int] = []
                peak = peak_heap(place.pid, partial(_undo_and_count, place, paths))
                trial.record(measure, size, "cowfs", (peak - before) / paths[0])

    return Row(run, sizes=("large",), repeats=1, every_mode=False)


def _numbered_files(files: int) -> Fill:
    def fill(workspace: Path) -> None:
        for number in range(files):
            directory = workspace / f"d{number // 100}"
            directory.mkdir(exist_ok=True)
            (directory / f"f{number}").write_text(f"{number}\n")

    return fill


def _rm_many_once(trial: Trial, contender: str, files: int) -> None:
    """Deletes the files and undoes that at once, as a person would, so some are still held and some are
    chunked.
    """

    def measure(name: str, work: Callable[[], object]) -> None:
        def timed_work() -> None:
            trial.record(name, "small", contender, timed(work))

        trial.record(f"heap-{name}", "small", contender, peak_heap(place.pid, timed_work) / 1e6)

    with trial.cowfs(_numbered_files(files)) as place:
        measure("rm-many", lambda: place.work("rm -rf ./*"))
        measure("undo-many", place.client.undo)
        with trial.place("plain", _numbered_files(files)) as plain:
            _require_same(plain.path, place)


def _rm_many(trial: Trial) -> None:
    for _ in range(trial.repeats):
        _rm_many_once(trial, "30,000 files", 30_000)
        _rm_many_once(trial, "cowfs", 300_000)


def _time_diff_stat(trial: Trial, files: int) -> float:
    with trial.cowfs(_numbered_files(files)) as place:
        place.work("rm -rf ./*")
        place.client.gc()
        return timed(inputs.run, COWFS, "-C", place.path, "diff", "--stat")


def _diff_stat(trial: Trial) -> None:
    for _ in range(trial.repeats):
        trial.record("diff-stat", "small", "10,000 files", _time_diff_stat(trial, 10_000))
        trial.record("diff-stat", "small", "cowfs", _time_diff_stat(trial, 100_000))


ROWS = {
    "rm-large": Row(_rm_large, possible_sizes=("small",), repeats=1),
    "folding": Row(_reads_while_chunking, possible_sizes=("small",), repeats=7),
    "undo-rm-held": _undo_rm("undo-rm-held"),
    "undo-rm": _undo_rm("undo-rm"),
    "heap-restore": _heap_of_restore("heap-restore", "rm -rf ./*"),
    "heap-restore-files": _heap_of_restore("heap-restore-files", "find ./* -type f -delete"),
    "rm-many": Row(_rm_many, possible_sizes=("small",), repeats=1, every_mode=False),
    "diff-stat": Row(_diff_stat, possible_sizes=("small",), repeats=1, every_mode=False),
}
