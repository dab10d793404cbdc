"""The cost of leaving a mount on: idle processor time, the pause when the daemon is killed, and recording a
home directory.
"""

import os
import signal
import tempfile
import time
from pathlib import Path

from bench import inputs
from bench.contenders import COWFS, Cowfs, timed
from bench.trial import Row, Trial, work_tree
from cowfs.linux.processes import start_time

_SETTLING_SECONDS = 5
_TIDYING_SECONDS = 1
_IDLE_SECONDS = 20
_FILES_AT_HOME = 1_000_000


def _cache_every_file(place: Cowfs) -> None:
    inputs.run("rg", "--no-ignore", "--hidden", "--count", "import", ".", cwd=place.path)


def _processor_ms(pid: int) -> float:
    """Returns the processor time of all of a process's threads, ended ones too, more exactly than /proc gives
    it.
    """
    return time.clock_gettime_ns(~pid << 3 | 2) / 1e6  # the id that clock_getcpuclockid(3) gives


def _idle(trial: Trial) -> None:
    for size in trial.interleaved(trial.sizes):
        with trial.cowfs(work_tree(size)) as place:
            _cache_every_file(place)
            time.sleep(_SETTLING_SECONDS)
            before = _processor_ms(place.pid)
            time.sleep(_IDLE_SECONDS)
            trial.record("idle", size, "cowfs", (_processor_ms(place.pid) - before) / _IDLE_SECONDS)


def _kill_and_wait(place: Cowfs) -> None:
    os.kill(place.pid, signal.SIGKILL)
    while start_time(place.pid):
        time.sleep(0.001)
    os.statvfs(place.path)


def _pause(trial: Trial) -> None:
    for size in trial.sizes:
        with trial.cowfs(work_tree(size)) as place:
            for _ in range(trial.repeats):
                place.unmount()
                trial.record("pause", size, "cowfs mount", timed(place.mount))
            _cache_every_file(place)
            for _ in range(trial.repeats):
                trial.record("pause", size, "cowfs", timed(_kill_and_wait, place))
                # A daemon that dies before it has served a change makes the next one check the whole store.
                time.sleep(_TIDYING_SECONDS)
                place.shell("echo >> served")
                place.client.close()
                place.pid = place.client.status()["pid"]


def _fill_a_home(home: Path, files: int) -> None:
    home.mkdir()
    for number in range(files):
        directory = home / f"{number // 10_000}/{number // 100 % 100}"
        if number % 100 == 0:
            directory.mkdir(parents=True)
        os.mknod(f"{directory}/{number}")


def _home(trial: Trial) -> None:
    top = Path(tempfile.mkdtemp(dir=trial.scratch))
    homes = {"cowfs": top / "full", "an empty home": top / "empty"}
    for name, home in homes.items():
        _fill_a_home(home, _FILES_AT_HOME if name == "cowfs" else 0)
        (home / "project").mkdir()
    for name in trial.interleaved(homes):
        home = homes[name]
        run = [COWFS, "-C", home / "project", "run", "--also", home, "true"]
        command = ["env", f"COWFS_HOME={home}/state", *run]
        trial.record("home", "small", name, timed(inputs.run, *command))
    inputs.run("rm", "-rf", top)


ROWS = {
    "home": Row(_home, possible_sizes=("small",), repeats=7, every_mode=False),
    "idle": Row(_idle, sizes=("large",), repeats=1, every_mode=False),
    "pause": Row(_pause, sizes=("small", "large"), repeats=5, every_mode=False),
}
