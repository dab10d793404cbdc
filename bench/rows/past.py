"""The speed of blame, search and earlier states on a history of 10,000 steps."""

import random
import time
from pathlib import Path

from bench import inputs
from bench.contenders import COWFS, Cowfs, timed
from bench.rows.footprint import peak_heap
from bench.trial import Row, Trial, copy_of, work_tree

_STEPS = 10_000
_STEPS_PER_TURN = 5
_VERSIONS = 200
_BLAMED = "django/db/models/query.py"
_NEEDLE = "a needle in the first step"
_CALLS_PER_REPEAT = 5


def _save(path: Path, lines: list[bytes]) -> None:
    """Saves a file the way that editors and agents' tools do."""
    spare = path.with_name(path.name + ".tmp")
    spare.write_bytes(b"".join(lines))
    spare.rename(path)


def _work(place: Cowfs, steps: range) -> list[bytes]:
    """One step in 50 edits a line of the blamed file, and the others append to some source file.

    Returns the blamed file's new versions.
    """
    sources = sorted(set((place.path / "django").rglob("*.py")) - {place.path / _BLAMED})
    lines = (place.path / _BLAMED).read_bytes().splitlines(keepends=True)
    versions = []
    for number in steps:
        if number % _STEPS_PER_TURN == 0:
            place.client.begin("bench")
        place.client.call("step", {"label": f"step {number}"})
        if number % (_STEPS // _VERSIONS) == 1:
            lines[random.Random(number).randrange(len(lines))] = b"# edited in step %d\n" % number
            _save(place.path / _BLAMED, lines)
            versions.append(b"".join(lines))
        else:
            with open(sources[number % len(sources)], "a") as file:
                file.write(f"# {number or _NEEDLE}\n")
    place.client.end()
    return versions


def _repository(home: Path, versions: list[bytes]) -> Path:
    commit = b"commit refs/heads/main\ncommitter b <b@example.com> %d +0000\ndata 0\n"
    commit += b"M 644 inline f\ndata %d\n%s\n"
    stream = b"".join(commit % (number, len(text), text) for number, text in enumerate(versions, 1))
    inputs.run("git", "init", "-q", "--bare", "-b", "main", repository := home / "versions.git")
    inputs.run("git", "-C", repository, "fast-import", "--quiet", stdin=stream)
    return repository


def _search(trial: Trial, place: Cowfs, contender: str) -> None:
    """Searches in a new daemon, so that it reuses nothing that an earlier call left in memory."""
    place.unmount()
    place.mount()
    found = []

    def search() -> None:
        started = time.perf_counter()
        found.extend(place.client.log(search=_NEEDLE)["turns"])
        trial.record("search", "small", contender, (time.perf_counter() - started) * 1000)

    trial.record("heap-search", "small", contender, peak_heap(place.pid, search) / 1e6)
    if [turn["id"] for turn in found] != [1]:
        raise RuntimeError(f"log -S found {found}")


def _blame(trial: Trial, place: Cowfs, versions: list[bytes]) -> None:
    git = ["git", "-C", _repository(place.home, versions)]
    ours = [line["ref"] is not None for line in place.client.blame(_BLAMED)["lines"]]
    if ours != [line.startswith(b"# edited in step") for line in versions[-1].splitlines()]:
        raise RuntimeError("blame names other lines than were edited")
    for _ in range(trial.repeats * _CALLS_PER_REPEAT):
        trial.record("blame", "small", "cowfs", timed(place.client.blame, _BLAMED))
        starting = timed(inputs.run, *git, "rev-parse", "main")
        trial.record(
            "blame", "small", "git blame", timed(inputs.run, *git, "blame", "main", "--", "f") - starting
        )


def _checkout(trial: Trial, place: Cowfs, original: Path) -> None:
    copy = place.home / "copy"
    last_turns = str(_STEPS // _STEPS_PER_TURN - 19)
    ways = {
        "cp -a": lambda: inputs.run("cp", "-a", original, copy),
        "checkout-old": lambda: inputs.run(COWFS, "-C", place.path, "checkout", "1", copy),
        "checkout": lambda: inputs.run(COWFS, "-C", place.path, "checkout", last_turns, copy),
    }
    for way in trial.interleaved(ways):
        elapsed = timed(ways[way])
        for measure in ("checkout", "checkout-old") if way == "cp -a" else (way,):
            trial.record(measure, "large", way if way == "cp -a" else "cowfs", elapsed)
        if way == "checkout-old":
            inputs.run("diff", "--recursive", "--brief", "--no-dereference", original, copy)
        inputs.run("rm", "-rf", copy)


def _past(trial: Trial) -> None:
    with trial.place("plain", work_tree("large")) as plain, trial.cowfs(copy_of(plain.path)) as place:
        versions = [(place.path / _BLAMED).read_bytes(), *_work(place, range(_STEPS // 10))]
        _search(trial, place, "1,000 steps")
        versions += _work(place, range(_STEPS // 10, _STEPS))
        _search(trial, place, "cowfs")
        _blame(trial, place, versions)
        _checkout(trial, place, plain.path)


def _exec(trial: Trial) -> None:
    with trial.cowfs(work_tree("small")) as small, trial.cowfs(work_tree("large")) as large:
        places = {"small": small, "large": large}
        for place in places.values():
            _work(place, range(100))
        for size in trial.interleaved(places, trial.repeats * 2):
            command = (COWFS, "-C", places[size].path, "exec", "1", "--", "cat", _BLAMED)
            trial.record("exec", size, "cowfs", timed(inputs.run, *command))


ROWS = {
    "past": Row(_past, sizes=("large",), possible_sizes=("large",)),
    "exec": Row(_exec, sizes=("small", "large")),
}
