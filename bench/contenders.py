"""The directories that a workload runs in, and the checkpointers that can watch a plain one."""

import os
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.inputs import run
from cowfs import Client
from cowfs.store.held import LARGE_BYTES

COWFS = Path(sys.executable).with_name("cowfs")
# Far above what any row writes, so that nothing is evicted or left unsaved.
_ROOMY = ["--max-store-size", "20GB", "--keep-turns", "100000"]
_STILL_SECONDS = 0.4
# The daemon waits for a quiet moment before it chunks held files, so it looks idle until then.
_CHUNKING_BEGINS_SECONDS = 3.5
_LONGEST_DEFERRAL_SECONDS = 600


def timed(action: Callable[..., object], *arguments: object) -> float:
    """Milliseconds."""
    started = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - started) * 1000


class Deferred(NamedTuple):
    """The work that a daemon went on doing after the workload had returned, in milliseconds."""

    until_idle: float
    processor_time: float


class Plain:
    """A plain directory, and the base of the other filesystems.

    Fill `backing`, call `mount`, then work in `path`.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.path = self.backing = home / "workspace"
        self.backing.mkdir()

    def mount(self) -> None:
        pass

    def unmount(self) -> None:
        pass

    @contextmanager
    def turn(self) -> Iterator[None]:
        yield

    def requests(self) -> Counter[str]:
        return Counter()

    def await_idle(self) -> "Deferred | None":
        return None

    def shell(self, script: str) -> None:
        run("sh", "-ec", script, cwd=self.path)

    def work(self, script: str) -> None:
        with self.turn():
            self.shell(script)


class Bindfs(Plain):
    """bindfs, a FUSE passthrough in C that saves nothing."""

    def mount(self) -> None:
        self.path = self.home / "mount"
        self.path.mkdir()
        run(*self._command(), self.path)

    def _command(self) -> list[str | Path]:
        return ["bindfs", "--no-allow-other", self.backing]

    def unmount(self) -> None:
        run("fusermount3", "-u", self.path)


class Overlay(Bindfs):
    """The files are in the upper layer, so that it neither copies up nor writes whiteouts."""

    def _command(self) -> list[str | Path]:
        lower, work = self.home / "lower", self.home / "work"
        lower.mkdir()
        work.mkdir()
        return ["fuse-overlayfs", "-o", f"lowerdir={lower},upperdir={self.backing},workdir={work}"]


class Cowfs(Plain):
    """A cowfs mount, with a client of its daemon."""

    def __init__(self, home: Path, flags: Sequence[str] = (), attach: str | None = None) -> None:
        super().__init__(home)
        self.store = home / "store"
        self.client = Client(self.path, store=self.store)
        self._flags = flags
        self._attach = attach
        self._attached: subprocess.Popen[bytes] | None = None

    def mount(self) -> None:
        run(COWFS, "mount", self.path, "--store", self.store, *_ROOMY, *self._flags)
        self.pid = self.client.status()["pid"]
        if self._attach:
            command = self._attach.replace("{pid}", str(self.pid))
            self._attached = subprocess.Popen(shlex.split(command), stdout=sys.stderr)

    def unmount(self) -> None:
        self.client.close()
        run(COWFS, "unmount", self.path)
        if self._attached:
            self._attached.wait()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.client.turn("bench"):
            yield

    def requests(self) -> Counter[str]:
        return Counter(self.client.call("status").get("requests", {}))

    def is_holding(self) -> bool:
        """Whether any held file is waiting to be chunked. Large files stay held, so they do not count."""
        with os.scandir(self.store / "held") as entries:
            try:
                return any(entry.stat().st_blocks * 512 <= LARGE_BYTES for entry in entries)
            except FileNotFoundError:
                return True

    def _processor_time(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")

    def await_idle(self) -> Deferred:
        """Waits until the journal is flushed, held files are chunked, and the daemon has stopped using the
        processor.
        """
        started = busy_at = time.monotonic()
        first = used = used_when_busy = self._processor_time()
        while (now := time.monotonic()) < max(busy_at + _STILL_SECONDS, started + _CHUNKING_BEGINS_SECONDS):
            if now > started + _LONGEST_DEFERRAL_SECONDS:
                raise RuntimeError("the daemon never became idle")
            time.sleep(0.1)
            used = self._processor_time()
            if used > used_when_busy + 10 or self.is_holding() or any(self.store.glob("journal.*")):
                busy_at, used_when_busy = time.monotonic(), used
        return Deferred((busy_at - started) * 1000, used - first)

    def require_recorded(self) -> None:
        """Fails unless the turn can be undone. A timing would mean nothing if cowfs had skipped the work."""
        turn = self.client.log(n=1)["turns"][0]
        if turn["coverage"] != "full" or not any(turn["counts"].values()):
            raise RuntimeError(f"cowfs did not record the workload in full: {turn}")


class ShadowGit:
    """A second repository, outside the workspace, that takes a snapshot of it."""

    def __init__(self, place: Plain) -> None:
        self.repository = place.home / "shadow.git"
        self._git = ["git", f"--git-dir={self.repository}", f"--work-tree={place.path}"]
        if (place.path / ".git").exists():
            run("cp", "-a", place.path / ".git", self.repository)
        else:
            run("git", "init", "-q", "--bare", "--template=", self.repository)
        self.checkpoint()

    def checkpoint(self) -> None:
        run(*self._git, "add", "-A")
        run(*self._git, "write-tree")


class Walk:
    """Finds the files outside `.git` whose size or mtime changed.

    It saves nothing, so it is a lower bound for any checkpointer that scans.
    """

    def __init__(self, place: Plain) -> None:
        self._top = str(place.path)
        self._seen: dict[str, tuple[int, int]] = {}
        self.checkpoint()

    def checkpoint(self) -> list[str]:
        seen, pending = {}, [self._top]
        while pending:
            for entry in os.scandir(pending.pop()):
                if not entry.is_dir(follow_symlinks=False):
                    info = entry.stat(follow_symlinks=False)
                    seen[entry.path] = (info.st_size, info.st_mtime_ns)
                elif entry.name != ".git":
                    pending.append(entry.path)
        before, self._seen = self._seen, seen
        changed = [path for path, facts in seen.items() if before.pop(path, None) != facts]
        return changed + list(before)


FILESYSTEMS: dict[str, type[Plain]] = {
    "cowfs": Cowfs,
    "plain": Plain,
    "bindfs": Bindfs,
    "fuse-overlayfs": Overlay,
}
CHECKPOINTERS: dict[str, type[ShadowGit | Walk]] = {"shadow-git": ShadowGit, "walk": Walk}
