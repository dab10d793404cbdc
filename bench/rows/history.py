"""The cost of marking, undoing and mounting, and how it grows with the tree and with the history."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

from bench import inputs
from bench.contenders import CHECKPOINTERS, COWFS, Cowfs, timed
from bench.trial import Row, Trial, copy_of, nothing

_EDITED = "django/utils/text.py"
_OLD_TURNS = 10_000
_CALLS_PER_REPEAT = 10


def _edit(path: Path) -> None:
    path.write_bytes(path.read_bytes() + b"# edited\n")


def _age(place: Cowfs) -> None:
    sources = sorted((place.path / "django").rglob("*.py"))
    for number in range(_OLD_TURNS):
        with place.turn():
            _edit(sources[number % len(sources)])


def _mark_and_undo(place: Cowfs) -> dict[str, float]:
    client, path = place.client, place.path / _EDITED
    with place.turn():
        step = timed(client.call, "step", {"key": "edit"})
        _edit(path)
        step += timed(client.call, "end", {"key": "edit"})
    before = path.read_bytes()
    turn = timed(client.begin)
    _edit(path)
    turn += timed(client.end)
    undo = timed(client.undo)
    if path.read_bytes() != before:
        raise RuntimeError(f"undo did not bring back {path}")
    return {"turn": turn, "step": step, "undo": undo}


def _history(trial: Trial) -> None:
    with ExitStack() as stack:
        places, checkpointers = {}, {}
        for size in trial.sizes:
            fill = copy_of(inputs.tree("small" if size == "aged" else size))
            places[size] = stack.enter_context(trial.cowfs(fill))
            if size == "aged":
                _age(places[size])
            elif names := trial.among(CHECKPOINTERS):
                plain = stack.enter_context(trial.place("plain", fill))
                checkpointers[size] = plain, {name: CHECKPOINTERS[name](plain) for name in names}
        for size in trial.interleaved(places):
            for _ in range(_CALLS_PER_REPEAT):
                figures = _mark_and_undo(places[size])
                for measure, elapsed in figures.items():
                    trial.record(measure, size, "cowfs", elapsed)
            if size in checkpointers:
                plain, watching = checkpointers[size]
                _edit(plain.path / _EDITED)
                for name, checkpointer in watching.items():
                    elapsed = timed(checkpointer.checkpoint)
                    for measure in figures:
                        trial.record(measure, size, name, elapsed)
        for size in trial.interleaved(places):
            places[size].unmount()
            trial.record("mount", size, "cowfs", timed(places[size].mount))


def _processes(trial: Trial) -> None:
    rounds = trial.repeats * _CALLS_PER_REPEAT
    with trial.cowfs(nothing) as place:

        def start(*command: str | Path, stdin: bytes = b"") -> float:
            return timed(lambda: inputs.run(*command, cwd=place.path, stdin=stdin))

        for number in range(rounds):
            event = {
                "hook_event_name": "PreToolUse",
                "session_id": "bench",
                "cwd": str(place.path),
                "tool_name": "Bash",
                "tool_input": {"command": "make"},
                "tool_use_id": f"call-{number}",
            }
            bare = start(sys.executable, "-c", "pass")
            trial.record("begin", "small", "cowfs", start(COWFS, "begin"))
            trial.record("hook", "small", "cowfs", start(COWFS, "hook", stdin=json.dumps(event).encode()))
            for measure in ("begin", "hook"):
                trial.record(measure, "small", "python -c pass", bare)
        # A hook exits with 0 whatever happens, so only the daemon can tell that it did its work.
        if not any("bench" in turn["session"] for turn in place.client.status()["open_turns"]):
            raise RuntimeError("`cowfs hook` opened no turn")


_ALL_SIZES = ("small", "large", "aged")
ROWS = {
    "history": Row(_history, sizes=_ALL_SIZES, possible_sizes=_ALL_SIZES),
    "processes": Row(_processes, possible_sizes=("small",)),
}
