"""The samples of one run, as they are kept in JSON."""

import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import msgspec

import cowfs
from bench.inputs import run

MODES = {"tmpfs": "Pinned to one core, on tmpfs", "disk": "Unpinned, on disk"}
SIZES = {"small": "", "large": "10 × the files", "aged": "after 10,000 turns"}


class Series(msgspec.Struct):
    """The samples of one measure, for one contender in one mode and size."""

    measure: str
    mode: str
    size: str
    contender: str
    samples: list[float] = []
    requests: dict[str, int] = {}  # FUSE requests by name, in the last sample
    until_idle: list[float] = []  # from the end of each sample, in milliseconds
    deferred: list[float] = []  # the processor time that the daemon used meanwhile

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


class Results(msgspec.Struct):
    """All series of a run, with a description of the machine."""

    machine: dict[str, str | int | bool] = {}
    series: list[Series] = []

    def find(self, measure: str, mode: str, size: str, contender: str) -> Series | None:
        key = (measure, mode, size, contender)
        return next(
            (one for one in self.series if (one.measure, one.mode, one.size, one.contender) == key), None
        )

    def add(
        self, measure: str, mode: str, size: str, contender: str, value: float, requests: Mapping[str, int]
    ) -> Series:
        series = self.find(measure, mode, size, contender)
        if series is None:
            self.series.append(series := Series(measure, mode, size, contender))
        series.samples.append(round(value, 3))
        series.requests = dict(requests)
        return series

    def add_up(self, total: str, parts: Sequence[str]) -> None:
        """Makes `total` the sum of the parts' medians, deferred work included, wherever all were measured."""
        self.series = [one for one in self.series if one.measure != total]
        for first in [one for one in self.series if one.measure == parts[0]]:
            found = [
                one for part in parts if (one := self.find(part, first.mode, first.size, first.contender))
            ]
            if len(found) == len(parts):
                value = sum(one.median + statistics.median(one.deferred or [0]) for one in found)
                self.add(total, first.mode, first.size, first.contender, value, {})

    def update(self, newer: Self) -> None:
        """A measure is replaced whole, so that each ratio still comes from one run."""
        replaced = {(one.measure, one.mode) for one in newer.series}
        self.series = [one for one in self.series if (one.measure, one.mode) not in replaced] + newer.series
        self.machine |= newer.machine

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=0) + b"\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)


def describe_machine(disk: Path) -> dict[str, str | int | bool]:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return {
        "cowfs": cowfs.__version__,
        "processor": processor.strip("\t :") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release().partition("-")[0],
        "python": platform.python_version(),
        "disk": run("findmnt", "-fno", "FSTYPE", "--target", disk).decode().strip(),
    }
