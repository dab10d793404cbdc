"""What a row is given: scratch directories under each contender, and somewhere to put its figures."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bench import inputs
from bench.contenders import FILESYSTEMS, Cowfs, Plain, timed
from bench.results import Results, Series

Fill = Callable[[Path], object]
Place = TypeVar("Place", bound=Plain)


def copy_of(source: Path) -> Fill:
    return lambda into: inputs.run("cp", "-a", f"{source}/.", into)


def work_tree(size: str) -> Fill:
    """The tree without its repository."""
    return lambda into: inputs.run("tar", "xf", inputs.tarball(size), "-C", into)


def nothing(_: Path) -> None:
    pass


@dataclass
class Trial:
    """One run of a row in one mode: its settings, its scratch directory and the results that it adds to."""

    results: Results
    mode: str
    scratch: Path
    sizes: Sequence[str]
    contenders: Sequence[str]
    repeats: int
    mount_flags: Sequence[str] = ()
    attach: str | None = None
    counts_deferred: bool = True

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.contenders]

    def interleaved(self, names: Iterable[str], rounds: int | None = None) -> Iterator[str]:
        """Each name once a round, with a different one going first each time."""
        order = list(names)
        for _ in range(rounds or self.repeats):
            yield from order
            order = order[1:] + order[:1]

    @contextmanager
    def place(self, contender: str, fill: Fill) -> Iterator[Plain]:
        opened = self.cowfs(fill) if contender == "cowfs" else self._mounted(FILESYSTEMS[contender], fill)
        with opened as place:
            yield place

    @contextmanager
    def cowfs(self, fill: Fill) -> Iterator[Cowfs]:
        with self._mounted(lambda home: Cowfs(home, self.mount_flags, self.attach), fill) as place:
            self.results.machine["accelerated"] = place.client.status()["accelerated"]
            yield place

    @contextmanager
    def places(self, contenders: Iterable[str], fill: Fill) -> Iterator[dict[str, Plain]]:
        with ExitStack() as stack:
            yield {name: stack.enter_context(self.place(name, fill)) for name in contenders}

    @contextmanager
    def _mounted(self, make: Callable[[Path], Place], fill: Fill) -> Iterator[Place]:
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        place = make(home)
        fill(place.backing)
        # Otherwise the first contender to sync would pay for writing out the set-up.
        inputs.run("sync", "--file-system", home)
        place.mount()
        try:
            yield place
        finally:
            place.unmount()
        inputs.run("rm", "-rf", home)

    def record(
        self, measure: str, size: str, contender: str, value: float, requests: Counter[str] | None = None
    ) -> Series:
        return self.results.add(measure, self.mode, size, contender, value, requests or {})

    def count_deferred(self, series: Series, place: Plain) -> None:
        """Waits for the daemon's deferred work and records it, which also keeps it out of the next
        contender's sample. Without `counts_deferred`, the unmount finishes that work instead.
        """
        if self.counts_deferred and (deferred := place.await_idle()):
            series.until_idle.append(round(deferred.until_idle))
            series.deferred.append(deferred.processor_time)

    def time_work(self, measure: str, size: str, contender: str, place: Plain, script: str) -> Series:
        before = place.requests()
        elapsed = timed(place.work, script)
        return self.record(measure, size, contender, elapsed, place.requests() - before)


@dataclass(frozen=True)
class Row:
    """A group of measurements, with its default sizes and number of repeats."""

    run: Callable[[Trial], None]
    sizes: tuple[str, ...] = ("small",)
    possible_sizes: tuple[str, ...] = ("small", "large")
    repeats: int = 3
    every_mode: bool = True  # False where neither pinning nor the medium matters
