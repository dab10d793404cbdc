"""Kills the daemon again and again under programs that must not notice."""

import os
import random
import subprocess
import sys
import time
from collections import Counter

from daemon import programs
from restore.model import operations
from workspaces import COWFS, eventually, guardian_of, kill, manifest

_SCRIPT = (
    'for name in "${@:3}"; do "$0" "$1" $name "$2" & all+=($!); done; for p in ${all[@]}; do wait $p; done'
)
# What is deleted or rewritten here existed before the turn, so the undo needs its pre-images.
_DAMAGE = (
    "for f in old/*[05]; do rm $f; sleep 0.1; done & for f in old/*[16]; do echo >$f; sleep 0.1; done; wait"
)


class Soak:
    """One turn on one store. `pauses` has the seconds from each single kill to the next answer."""

    def __init__(self, ws, seed):
        self.ws = ws
        self.rng = random.Random(seed)
        self.tally = Counter()
        self.pauses = []
        (ws / "old").mkdir()
        for number in range(100):
            operations.write(ws / f"old/f{number}", self.rng.choice([9, 4096, 70_000]), number)
        started = time.monotonic()
        ws.cowfs("mount")
        self.mount_seconds = time.monotonic() - started

    def run(self, kills):
        ws, stop = self.ws, self.ws.out / "stop"
        before = ws.tree()
        script = f"({_DAMAGE}) & damage=$!; {_SCRIPT}; wait $damage"
        command = ["bash", "-ec", script, sys.executable, programs.__file__, stop, *programs.PROGRAMS]
        with subprocess.Popen([COWFS, "-C", ws.path, "run", "--", *command], cwd="/") as work:
            try:
                eventually(lambda: all((ws.under / name).exists() for name in programs.PROGRAMS), 60)
                while self.tally["kills"] < kills and work.poll() is None:
                    self._kill(twice=self.tally["kills"] < kills - 1 and self.rng.random() < 0.1)
            finally:
                stop.touch()
        assert work.returncode == 0, work.returncode
        assert ws.client.status()["restarts"] == self.tally["kills"] == kills
        turns = ws.client.log()["turns"]
        assert [(turn["id"], turn["coverage"]) for turn in turns] == [(1, "full")], turns
        after = ws.tree()
        assert ws.client.check()["problems"] == []
        for take_back, expected in ((ws.client.undo, before), (ws.client.redo, after)):
            assert take_back()["outcome"] == "done"
            assert manifest(ws.path) == manifest(ws.under) == expected

    def _kill(self, twice):
        daemon = self.ws.client.status()["pid"]
        successor = guardian_of(daemon)
        time.sleep(self.rng.uniform(0, 0.2))
        killed = time.monotonic()
        kill(daemon)
        if twice:
            guardian_of(successor)
            time.sleep(self.rng.uniform(0, self.mount_seconds))
            kill(successor)
            self.tally["kills of a daemon that was taking over, or just had"] += 1
        os.statvfs(self.ws.path)
        self.pauses += [] if twice else [time.monotonic() - killed]
        self.tally["kills"] += 1 + twice
