"""The cost of restoring one checkpoint again and again, which must not grow with the number of attempts."""

from bench.contenders import timed
from bench.trial import Row, Trial, work_tree

_RESETS = 1000
_COMPARED = 100
_FILES_PER_ATTEMPT = 20


def _resets(trial: Trial) -> None:
    for size in trial.sizes:
        with trial.cowfs(work_tree(size)) as place:
            edited = place.path / "django/__init__.py"
            original = edited.read_text()
            place.client.checkpoint("base")
            for number in range(_RESETS):
                with place.turn():
                    edited.write_text(f"{original}# attempt {number}\n")
                    for name in range(_FILES_PER_ATTEMPT):
                        (place.path / f"output{name}").write_text(str(number))
                elapsed = timed(place.client.restore, "base")
                if edited.read_text() != original or (place.path / "output0").exists():
                    raise RuntimeError(f"reset {number} did not bring the checkpoint back")
                if number < _COMPARED:
                    trial.record("reset", size, "the first 100", elapsed)
                elif number >= _RESETS - _COMPARED:
                    trial.record("reset", size, "cowfs", elapsed)


ROWS = {"resets": Row(_resets, every_mode=False)}
