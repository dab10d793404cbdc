"""What a fork costs to make, to read and write in, and to keep running."""

import subprocess
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from bench import inputs
from bench.contenders import COWFS, Cowfs, Plain, timed
from bench.rows.files import SEARCH
from bench.trial import Row, Trial, copy_of
from cowfs.linux import processes

_AT_ONCE = 32
_names = (f"fork{number}" for number in count())


def _in_a_new_fork(place: Cowfs, script: str) -> list[str | Path]:
    return [COWFS, "-C", place.path, "run", "--fork", next(_names), "--", "sh", "-ec", script]


def _timed_inside(place: Plain, script: str) -> float:
    """The milliseconds that the script itself takes, in a new fork if the place has forks."""
    script = f"date +%s%N; {script} >/dev/null; date +%s%N"
    command = _in_a_new_fork(place, script) if isinstance(place, Cowfs) else ["sh", "-ec", script]
    started, ended = map(int, inputs.run(*command, cwd=place.path).split())
    return (ended - started) / 1e6


def _starting(trial: Trial, size: str, place: Cowfs, plain: Plain) -> None:
    inputs.run(*_in_a_new_fork(place, "true"))  # This starts the fork server.
    for _ in range(trial.repeats):
        for _ in range(3):
            trial.record("fork", size, "cowfs", timed(inputs.run, *_in_a_new_fork(place, "true")))
            called = timed(place.client.run_in_fork, next(_names), ["true"])
            trial.record("fork-client", size, "cowfs", called)
        git, tree = ("git", "-C", plain.path, "worktree"), plain.home / "worktree"
        elapsed = timed(inputs.run, *git, "add", "--detach", tree)
        for measure in ("fork", "fork-client"):
            trial.record(measure, size, "git worktree add", elapsed)
        inputs.run(*git, "remove", "--force", tree)


def _working(trial: Trial, size: str, places: dict[str, Plain]) -> None:
    for place in places.values():
        _timed_inside(place, SEARCH)
    for name in trial.interleaved(places):
        trial.record("fork-rg", size, name, _timed_inside(places[name], SEARCH))
    untar = f"cd $(mktemp -d -p .); tar xf {inputs.tarball(size)}"
    for name in trial.interleaved(places):
        inputs.run("sync", "--file-system", trial.scratch)
        trial.record("fork-untar", size, name, _timed_inside(places[name], untar))


def _proportional_size(pid: int) -> int:
    """The process's memory in KiB, where each shared page is divided among the processes that have it."""
    return int(processes.read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()[0])


def _memory(trial: Trial, size: str, place: Cowfs) -> None:
    """Counts each `cowfs run`, and the fork server with all that it has cached."""
    with ExitStack() as stack:
        pids = []
        for _ in range(_AT_ONCE):
            command = _in_a_new_fork(place, "echo; exec cat")
            waiting = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            if not (waiting.stdout and waiting.stdout.readline()):
                raise RuntimeError("a command did not start in its fork")
            pids.append(waiting.pid)
        server = f"fork_server\0{place.store}/".encode()
        pids += (pid for pid in processes.all_pids() if server in processes.read(f"/proc/{pid}/cmdline"))
        trial.record("fork-memory", size, "cowfs", sum(map(_proportional_size, pids)) / 1024 / _AT_ONCE)


def _forks(trial: Trial) -> None:
    for size in trial.sizes:
        fill = copy_of(inputs.tree(size))
        with trial.place("plain", fill) as plain, trial.cowfs(fill) as place:
            _starting(trial, size, place, plain)
            _working(trial, size, {"plain": plain, "cowfs": place})
            _memory(trial, size, place)
            place.client.discard(*(each["name"] for each in place.client.forks()["forks"]))


ROWS = {"forks": Row(_forks, sizes=("small", "large"), every_mode=False)}
