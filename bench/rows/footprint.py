"""The daemon's memory and the store's size."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import inputs
from bench.contenders import ShadowGit
from bench.trial import Fill, Row, Trial, work_tree

_MB = 1e6


def heap(pid: int) -> int:
    """Anonymous memory. The rest of the resident set is file pages, which the kernel can take back."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def peak_heap(pid: int, work: Callable[[], object]) -> int:
    peak = heap(pid)
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        while not working.done():
            peak = max(peak, heap(pid))
            time.sleep(0.02)
        working.result()
    return peak


def _peak_while_saving(trial: Trial, mebibytes: int) -> float:
    with trial.cowfs(lambda into: inputs.write_noise(into / "data", mebibytes)) as place:
        peak = peak_heap(place.pid, lambda: place.work(": > data"))
        place.require_recorded()
    return peak / _MB


def _memory(trial: Trial) -> None:
    for size in trial.interleaved(trial.sizes):
        with trial.cowfs(work_tree(size)) as place:
            idle = heap(place.pid)
            inodes = len(inputs.run("find", ".", "-printf", r"%s\n", cwd=place.path).split())
            trial.record("heap-idle", size, "cowfs", idle / _MB)
            trial.record("heap-per-file", size, "cowfs", (heap(place.pid) - idle) / inodes)


def _saving(trial: Trial) -> None:
    for _ in range(trial.repeats):
        trial.record("heap-saving", "small", "saving 128 MiB", _peak_while_saving(trial, 128))
        trial.record("heap-saving", "small", "cowfs", _peak_while_saving(trial, 2048))


def _allocated(directory: Path) -> float:
    return int(inputs.run("du", "--summarize", "--block-size=1", directory).split()[0]) / _MB


def _compare_stores(trial: Trial, measure: str, size: str, fill: Fill, scripts: list[str]) -> None:
    with trial.cowfs(fill) as place:
        for script in scripts:
            place.work(script)
        place.require_recorded()
        place.await_idle()
        trial.record(measure, size, "cowfs", _allocated(place.store))
    if trial.among(["shadow-git"]):
        with trial.place("plain", fill) as plain:
            shadow = ShadowGit(plain)
            for script in scripts:
                plain.work(script)
                shadow.checkpoint()
            trial.record(measure, size, "shadow-git", _allocated(shadow.repository))


def _megabyte_of_source(workspace: Path) -> None:
    sources = sorted((inputs.tree("small") / "django/db").rglob("*.py"))
    (workspace / "big.py").write_bytes(b"".join(path.read_bytes() for path in sources)[:1_000_000])


def _store(trial: Trial) -> None:
    edits = [f"sed -i '{number * 250}s/$/ # edit {number}/' big.py" for number in range(1, 101)]
    for _ in range(trial.repeats):
        _compare_stores(trial, "store-edits", "small", _megabyte_of_source, edits)
        for size in trial.sizes:
            _compare_stores(trial, "store-delete", size, work_tree(size), ["rm -rf ./*"])


ROWS = {
    "heap": Row(_memory, sizes=("large",), repeats=1, every_mode=False),
    "heap-saving": Row(_saving, possible_sizes=("small",), repeats=1, every_mode=False),
    "store": Row(_store, repeats=1, every_mode=False),
}
