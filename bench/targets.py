"""What is measured, and the target for each figure."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.results import MODES, SIZES, Results, Series


@dataclass(frozen=True)
class Target:
    """An upper limit for cowfs's median divided by the smallest median of the contenders in `against`.

    If `against` is empty, the limit applies to the median itself.
    """

    against: tuple[str, ...]
    limit: float | None
    modes: tuple[str, ...] = tuple(MODES)
    sizes: tuple[str, ...] = ("small", "large")
    against_size: str | None = None
    name: str = ""  # for `against`, where that is not one other contender


@dataclass(frozen=True)
class Measure:
    """One measured quantity, with its title and its targets."""

    title: str
    targets: tuple[Target, ...]
    unit: str = "ms"


def _near_fuse(limit: float, on_disk: float | None = None) -> tuple[Target, ...]:
    peers, name = ("bindfs", "fuse-overlayfs"), "faster FUSE peer"
    return Target(peers, limit, ("tmpfs",), name=name), Target(peers, on_disk, ("disk",), name=name)


_NEAR_PLAIN = (Target(("plain",), 1.25),)
_NEAR_FUSE = _near_fuse(1.25)
_WHILE_CHUNKING = (Target(("plain",), 1.5),)
_THINKING = (Target(("plain",), 1.1, sizes=("small",)), Target(("plain",), 1.2, sizes=("large",)))
_REPORTED = (Target(("plain",), None),)
_FLAT = Target(("cowfs",), 1.5, sizes=("large", "aged"), against_size="small", name="small, new workspace")
_BOUNDARY = (Target(("shadow-git",), 1 / 25, sizes=("small",)), _FLAT)
_AHEAD = Target(("shadow-git", "walk"), 1, name="faster checkpointer")
_STARTS_FAST = (Target(("python -c pass",), 3),)
_TEN_TIMES_AS_MANY = (Target(("30,000 files",), None),)
_FORKING = (Target(("git worktree add",), 0.05, sizes=("large",)), _FLAT)
_COMPACT = (Target(("shadow-git",), 1),)

MEASURES = {
    "rg-warm": Measure("warm rg", _NEAR_PLAIN),
    "git-status": Measure("warm git status", (Target(("plain",), 1.15),)),
    "find": Measure("warm find", _NEAR_PLAIN),
    "import": Measure("warm import of Django", _NEAR_PLAIN),
    "rg-folding": Measure("warm rg while chunking", _WHILE_CHUNKING),
    "git-status-folding": Measure("warm git status while chunking", _WHILE_CHUNKING),
    "rg-first": Measure("first rg", _NEAR_FUSE),
    "rg-ahead": Measure("first rg and git status, 20 s into a turn", (Target(("plain",), 1.5),)),
    "untar": Measure("untar", _near_fuse(1, on_disk=1.15)),
    "sed": Measure("sed -i over every source file", _near_fuse(1, on_disk=1)),
    "rm": Measure("rm -rf", _near_fuse(0.8, on_disk=0.8)),
    "three-writes": Measure("those three, with the work that they defer", _near_fuse(1.2)),
    "rm-large": Measure("rm of a 2 GiB file", (Target(("rm of 1 KiB",), 2),)),
    "write-4k": Measure("10,000 writes of 4 KiB, new file", _NEAR_FUSE),
    "overwrite-4k": Measure("10,000 writes of 4 KiB, over a file", _near_fuse(1.5)),
    "write-1g": Measure("1 GiB sequential write", _NEAR_FUSE),
    "turn": Measure("open and close a one-file turn", _BOUNDARY),
    "step": Measure("open and close a one-file step", _BOUNDARY),
    "undo": Measure("undo a one-file turn", (Target(("shadow-git",), 1 / 4, sizes=("small",)), _FLAT)),
    "mount": Measure("mount", (_FLAT,)),
    "pause": Measure("pause when the daemon is killed, all files cached", (Target(("cowfs mount",), 2),)),
    "idle": Measure("processor time of an idle mount, all files cached", (Target((), 1),), "ms/s"),
    "undo-rm-held": Measure("undo rm -rf, files still held", (Target(("cp -a",), 1.5),)),
    "undo-rm": Measure("undo rm -rf, from LMDB", (Target(("cp -a",), 3),)),
    "heap-restore": Measure("heap to undo rm -rf, per path", (Target((), 1024),), "bytes"),
    "heap-restore-files": Measure(
        "heap to undo find -type f -delete, per path", (Target((), 2048),), "bytes"
    ),
    "rm-many": Measure("rm -rf of 300,000 files", _TEN_TIMES_AS_MANY),
    "undo-many": Measure("undo of that", _TEN_TIMES_AS_MANY),
    "heap-rm-many": Measure("peak heap in rm -rf of 300,000 files", _TEN_TIMES_AS_MANY, "MB"),
    "heap-undo-many": Measure("peak heap in the undo of that", _TEN_TIMES_AS_MANY, "MB"),
    "diff-stat": Measure("diff --stat of 100,000 deleted files", (Target(("10,000 files",), 12),)),
    "blame": Measure("blame of 200 versions among 10,000 steps", (Target(("git blame",), 3),)),
    "search": Measure("log -S through 10,000 steps", (Target(("1,000 steps",), None),)),
    "heap-search": Measure(
        "peak heap of log -S through 10,000 steps", (Target(("1,000 steps",), 1.25),), "MB"
    ),
    "checkout": Measure("checkout from 100 steps ago", (Target(("cp -a",), 1.5),)),
    "checkout-old": Measure("checkout from 10,000 steps ago", (Target(("cp -a",), 1.5),)),
    "exec": Measure("exec of cat, 100 steps ago", (_FLAT,)),
    "fork": Measure("make a fork and run true in it", _FORKING),
    "fork-client": Measure("the same through Client", _FORKING),
    "fork-rg": Measure("rg in a new fork of a state that another has read", (Target(("plain",), 2),)),
    "fork-untar": Measure("untar in a fork", (Target(("plain",), 1.5),)),
    "fork-diff": Measure("diff --fork of one file", (_FLAT,)),
    "adopt": Measure("adopt of one file", (_FLAT,)),
    "fork-memory": Measure("memory for each of 32 running forks", (Target((), 10),), "MiB"),
    "reset": Measure("the last 100 of 1,000 restores to one checkpoint", (Target(("the first 100",), 1.5),)),
    "agent": Measure("agent run of 50 steps", (*_REPORTED, _AHEAD)),
    "agent-thinking": Measure("agent run of 50 steps, with thinking", _THINKING),
    "begin": Measure("cowfs begin, whole process", _STARTS_FAST),
    "hook": Measure("cowfs hook, whole process", _STARTS_FAST),
    "heap-idle": Measure("daemon heap, idle", (Target((), 60),), "MB"),
    "heap-per-file": Measure("daemon heap per cached inode", (Target((), 600),), "bytes"),
    "heap-saving": Measure("peak heap saving 2 GiB", (Target(("saving 128 MiB",), 1.25),), "MB"),
    "store-edits": Measure("store after 100 edits of a 1 MB file", _COMPACT, "MB"),
    "store-delete": Measure("store after deleting the tree", _COMPACT, "MB"),
    "home": Measure("run --also ~, a million files", (Target(("an empty home",), 1.5),)),
    "pip": Measure("pip install", (Target(("plain",), 1.6),)),
    "npm": Measure("npm ci", (Target(("plain",), 1.4),)),
    "make": Measure("C build", _REPORTED),
}
TOTALS = {"three-writes": ("untar", "sed", "rm")}


@dataclass(frozen=True)
class Comparison:
    """One of cowfs's figures beside the figure that it is compared with."""

    measure: Measure
    ours: Series
    baseline: Series | None = None
    baseline_name: str = ""
    limit: float | None = None

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.measure.title, SIZES[self.ours.size]]))

    @property
    def figure(self) -> float:
        return self.ours.median / (self.baseline.median if self.baseline else 1)

    @property
    def met(self) -> bool | None:
        return None if self.limit is None else self.figure <= self.limit


def comparisons(results: Results, mode: str) -> Iterator[Comparison]:
    """Yields at least one comparison for each series of cowfs.

    A target applies only if all of its contenders ran.
    """
    for name, measure in MEASURES.items():
        for size in SIZES:
            ours = results.find(name, mode, size, "cowfs")
            if ours is None:
                continue
            found = []
            for target in measure.targets:
                named = [results.find(name, mode, target.against_size or size, one) for one in target.against]
                ran = [series for series in named if series]
                if mode in target.modes and size in target.sizes and (ran or not named):
                    limit = target.limit if len(ran) == len(named) else None
                    fastest = min(ran, key=lambda series: series.median, default=None)
                    found.append(
                        Comparison(measure, ours, fastest, target.name or "".join(target.against), limit)
                    )
            yield from found or [Comparison(measure, ours)]
