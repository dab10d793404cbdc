"""The rows that the manual shows, and the rewriting of its tables and its chart."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from bench import chart, table
from bench.results import Results
from bench.targets import Comparison, comparisons

_PLAIN = ("cowfs", "plain")
_PEERS = ("cowfs", "bindfs", "fuse-overlayfs")
_WRITES = ("untar", "sed", "rm")
_GENERATED = re.compile(r"(?<=<!-- scripts/bench --manual -->\n).*?(?=<!-- end -->)", re.DOTALL)
_LINES_IN_README = 9


class Run(NamedTuple):
    """One row of the benchmark, and how to run it. What is left out is the row's own default."""

    row: str
    contenders: tuple[str, ...]
    mode: str = "tmpfs"
    sizes: tuple[str, ...] = ()
    repeats: int | None = None
    counts_deferred: bool = False


RUNS = (
    Run("agent-thinking", _PLAIN),
    Run("rg-ahead", _PLAIN, repeats=3),
    Run("git-status", _PLAIN),
    Run("pip", _PLAIN, repeats=5),
    Run("npm", _PLAIN, repeats=5),
    Run("history", ("cowfs", "shadow-git"), sizes=("small",)),
    Run("undo-rm-held", _PLAIN, repeats=5),
    Run("agent", _PLAIN),
    *(Run(row, _PEERS, "disk") for row in _WRITES),
    *(Run(row, _PEERS, counts_deferred=True) for row in _WRITES),
    Run("pause", _PLAIN, sizes=("large",), repeats=3),
    Run("heap-restore-files", _PLAIN),
    *(Run(row, _PLAIN, "disk") for row in ("forks", "adopt", "resets")),
)

# The measure, mode and size of each line of the table, and its words. What users feel most comes first.
# A figure that is listed again is compared with its next target.
LINES = (
    ("agent-thinking", "tmpfs", "small", "An agent's 50 steps, with 2 s of thinking before each"),
    ("agent-thinking", "tmpfs", "large", "The same in 37,000 files"),
    ("rg-ahead", "tmpfs", "large", "The first `rg` and `git status` of 37,000 files, 20 s into a turn"),
    ("git-status", "tmpfs", "small", "A later `git status`"),
    ("pip", "tmpfs", "small", "`pip install`"),
    ("npm", "tmpfs", "small", "`npm ci`"),
    ("turn", "tmpfs", "small", "Opening and closing a turn"),
    ("undo", "tmpfs", "small", "Undoing a turn of one file"),
    ("undo-rm-held", "tmpfs", "large", "Undoing `rm -rf` of 37,000 files"),
    ("untar", "disk", "small", "untar, on the disk"),
    ("sed", "disk", "small", "`sed -i` of every source file, on the disk"),
    ("rm", "disk", "small", "`rm -rf`, on the disk"),
    ("untar", "tmpfs", "small", "untar"),
    ("sed", "tmpfs", "small", "`sed -i` of every source file"),
    ("rm", "tmpfs", "small", "`rm -rf`"),
    ("three-writes", "tmpfs", "small", "Those three, with the work that the daemon does later"),
    ("agent", "tmpfs", "small", "An agent's 50 steps, with no thinking"),
    ("agent", "tmpfs", "large", "Those steps in 37,000 files"),
    ("pause", "tmpfs", "large", "The pause after the daemon is killed, with 37,000 files cached"),
    ("heap-restore-files", "tmpfs", "large", "Memory for each path of an undo that is planned file by file"),
    ("fork", "disk", "large", "Making a fork of 37,000 files and running `true` in it"),
    ("fork", "disk", "large", "The same, compared with a tenth of the files"),
    ("fork-rg", "disk", "large", "`rg` of 37,000 files in a new fork of a state that another has read"),
    ("fork-untar", "disk", "large", "untar of 37,000 files in a fork"),
    ("fork-memory", "disk", "large", "Memory for each of 32 forks that run at once"),
    ("fork-diff", "disk", "large", "`diff --fork` of one file in 37,000"),
    ("adopt", "disk", "large", "`adopt` of one file in 37,000"),
    ("reset", "disk", "small", "Each of the last 100 of 1,000 restores to one checkpoint"),
)
_BASELINES = {
    "plain": "a plain directory",
    "shadow-git": "a shadow-git checkpoint",
    "faster FUSE peer": "FUSE that records nothing",
    "cp -a": "`cp -a`",
    "cowfs mount": "`cowfs mount`",
    "git worktree add": "`git worktree add`",
    "small, new workspace": "the same in 3,700 files",
    "the first 100": "one of the first 100",
}


def _lines(results: Results) -> list[tuple[str, Comparison]]:
    """Raises LookupError if a line was not measured, so that no table is ever cut short."""
    found = []
    listed: Counter[tuple[str, str, str]] = Counter()
    for measure, mode, size, words in LINES:
        matching = [
            each
            for each in comparisons(results, mode)
            if (each.ours.measure, each.ours.size) == (measure, size)
        ][listed[measure, mode, size] :]
        listed[measure, mode, size] += 1
        if not matching:
            raise LookupError(f"the results have no {measure} on {mode} for the {size} tree")
        found.append((words, matching[0]))
    return found


def _ratio(compared: Comparison) -> str:
    return f"{compared.figure:#.2g} × {_BASELINES[compared.baseline_name]}" if compared.baseline else ""


def _cells(words: str, compared: Comparison) -> list[str]:
    amount = f"{table.number(compared.ours.median)} {compared.measure.unit}"
    return [words, amount, _ratio(compared), table.verdict(compared)]


def _replace_generated(page: Path, text: str) -> None:
    rewritten, count = _GENERATED.subn(lambda _: f"\n{text}\n\n", page.read_text())
    if count != 1:
        raise LookupError(f"{page} must have one pair of comments that mark the place of its table")
    page.write_text(rewritten)


def publish(results: Results, checkout: Path) -> None:
    """Rewrites the tables in docs/performance.md and README.md, and docs/performance.svg."""
    lines = _lines(results)
    rows = [_cells(*line) for line in lines]
    whole = table.grid(["Work", "cowfs takes", "Which is", "Target"], rows)
    machine = (
        "Measured on {processor} with {cores} cores, Linux {kernel}, Python {python} and {disk}."
    ).format_map(results.machine)
    _replace_generated(checkout / "docs/performance.md", f"{whole}\n\n{machine}")
    first = [[words, _ratio(compared)] for words, compared in lines[:_LINES_IN_README]]
    _replace_generated(checkout / "README.md", table.grid(["Work", "cowfs takes"], first))
    bars = {words.replace("`", ""): compared for words, compared in lines if compared.baseline}
    (checkout / "docs/performance.svg").write_text(chart.draw({"": bars}))
