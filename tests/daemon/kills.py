"""Kills a daemon at a random moment of its work, and requires that nothing was lost."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

from restore.model import operations
from workspaces import COWFS, kill_for_good, manifest

from cowfs import CowfsError
from cowfs.daemon import launch
from cowfs.protocol.connection import connect

PHASES = ("capture", "restore", "eviction", "compaction")
_SIZES = [0, 9, 300, 300, 4096, 70_000, 200_000]
_KEPT_TURNS = 3


def _random_operation(top, rng):
    entries = sorted(top.rglob("*"))
    plain = [path for path in entries if not path.is_symlink()]
    file = rng.choice([path for path in plain if path.is_file()] or [top / "none"])
    new = rng.choice([top, *(path for path in plain if path.is_dir())]) / f"n{rng.randrange(1000)}"
    one, other = rng.choices(entries or [new], k=2)
    size, seed = rng.choice(_SIZES), rng.randrange(100)
    return rng.choice(
        [
            *[(operations.write, new, size, seed)] * 2,
            *[(operations.write, file, size, seed)] * 2,
            (operations.overwrite, file, rng.choice(_SIZES), size, seed),
            (operations.append, file, size, seed),
            (operations.write_mapped, file, seed),
            (operations.save, file, size, seed),
            (os.truncate, file, size),
            (os.unlink, file),
            (operations.remove, one),
            (os.mkdir, new),
            (os.rename, one, new),
            (os.rename, one, other),
            (operations.exchange, one, other),
            (operations.link, file, new),
            (operations.symlink, new, seed),
            (operations.chmod, file, seed),
            (operations.set_xattr, file, seed),
        ]
    )


def _churn(ws, rng, count=None):
    """Changes files through the mount, `count` times or until it is dead."""
    for _ in range(count) if count else itertools.count():
        os.statvfs(ws.path)
        function, *arguments = _random_operation(ws.under, rng)
        with contextlib.suppress(OSError):
            function(
                *[ws / each.relative_to(ws.under) if isinstance(each, Path) else each for each in arguments]
            )


def _differences(wanted, found):
    return [(k, wanted.get(k), found.get(k)) for k in {*wanted, *found} if wanted.get(k) != found.get(k)]


class Killer:
    """One workspace and one store, killed again and again.

    `tally` counts the phases that the kills really interrupted.
    """

    def __init__(self, ws, seed):
        self.ws = ws
        self.rng = random.Random(seed)
        self.tally = Counter()
        self._store = None
        self._took = {"undo": 0.05, "gc": 0.05}
        for number in range(40):
            (ws / f"d{number % 5}").mkdir(exist_ok=True)
            operations.write(ws / f"d{number % 5}/f{number}", self.rng.choice(_SIZES), number)
        # Large enough for their pre-images to bypass the journal.
        for number in range(3):
            operations.write(ws / f"d{number}/large", 2_500_000, number)
        self._mount()
        ws.client.checkpoint("start")
        self._start = self._tree()

    def _tree(self):
        return manifest(self.ws.under)

    def _mount(self):
        flags = {"keep_turns": _KEPT_TURNS, "accelerator": self.rng.random() < 0.75}
        status = launch.mount(str(self.ws.path), flags)
        self._pid, self._store = status["pid"], Path(status["store"])

    def _kill(self):
        kill_for_good(self._pid, self.ws.path)
        self.tally["kills"] += 1
        with contextlib.suppress(OSError):
            (self.ws / "unrecorded").touch()
        assert not (self.ws.under / "unrecorded").exists()
        if self.rng.random() < 0.2:
            assert self.ws.client.status()["state"] == "dead"

    def _kill_during(self, call, wait):
        """Returns whether the call was cut off."""
        answers = []

        def ask():
            with (
                contextlib.suppress(CowfsError),
                contextlib.closing(connect(str(self.ws.path))) as connection,
            ):
                asking.set()
                answers.append(connection.call(*call))

        asking = threading.Event()
        thread = threading.Thread(target=ask)
        thread.start()
        asking.wait(30)
        wait(thread)
        os.kill(self._pid, signal.SIGSTOP)  # Or the call would run on while the guardian is found and killed.
        self._kill()
        thread.join()
        return not answers

    def _come_back(self):
        """Either `mount` or a command clears the dead mount."""
        if self.rng.random() < 0.5:
            assert self.ws.client.check()["problems"] == []
        self._mount()
        assert self.ws.client.check()["problems"] == []

    def _turn(self, count):
        with self.ws.client.turn() as turn:
            _churn(self.ws, self.rng, count)
        return turn["id"]

    def _require(self, report, tree):
        problems = report["conflicts"] + report["failures"] + report["gaps"]
        assert not problems, problems
        differences = _differences(tree, self._tree())
        assert not differences, differences

    def _timed(self, name, call):
        started = time.monotonic()
        result = call()
        self._took[name] = time.monotonic() - started
        return result

    def capture(self):
        before = self._tree()
        turn = self.ws.client.begin()["id"]
        rng = random.Random(self.rng.random())
        # A process of its own, as a store into a mapping of a dead mount is SIGBUS.
        if (writer := os.fork()) == 0:
            try:
                signal.signal(signal.SIGBUS, signal.SIG_DFL)
                _churn(self.ws, rng)
            finally:
                os._exit(0)
        for _ in range(self.rng.choice([0, 0, 1, 3])):
            time.sleep(self.rng.uniform(0, 0.05))
            self.ws.client.begin_step()
        if self.rng.random() < 0.3:
            self._kill_during(("step", {}), lambda _: time.sleep(self.rng.uniform(0, 0.005)))
        else:
            self._wait_for_a_change()
            self._kill()
        os.waitpid(writer, 0)
        self.tally["capture: the tree had changed"] += self._tree() != before
        self._come_back()
        self._require(self.ws.client.undo(turn), before)

    def _wait_for_a_change(self):
        """The daemon's heartbeat timestamp runs ahead of the clock while an operation is under way."""
        time.sleep(self.rng.uniform(0.01, 0.15))
        deadline = time.monotonic() + self.rng.choice([0, 0.1])
        with open(self._store / "lock", "rb", buffering=0) as lock:
            while time.monotonic() < deadline:
                if memoryview(os.pread(lock.fileno(), 8, 0)).cast("q")[0] > time.time_ns():
                    return
                os.sched_yield()

    def restore(self):
        before = self._tree()
        turn = self._turn(40)
        after = self._tree()
        self._require(self._timed("undo", lambda: self.ws.client.undo(turn)), before)
        self._require(self.ws.client.redo(), after)
        pulse = (self._store / "lock").read_bytes()

        def wait(call):
            while call.is_alive() and (self._store / "lock").read_bytes() == pulse:
                time.sleep(0.0002)
            # The files change early in an undo, and syncing them takes the rest, so most delays are short.
            time.sleep(self._took["undo"] / 2 * self.rng.random() ** 3)

        self._kill_during(("undo", {"ref": turn}), wait)
        is_half_done = self._tree() not in (before, after)
        self.tally["restore: the tree was half restored"] += is_half_done
        if is_half_done and self.rng.random() < 0.5:
            self._kill_the_recovery()
        self._come_back()
        nearest = min((_differences(tree, self._tree()) for tree in (before, after)), key=len)
        assert not nearest, nearest
        if self._tree() != before:
            self._require(self.ws.client.undo(turn), before)

    def _kill_the_recovery(self):
        half_done = (self._store / "lock").read_bytes()[:8]
        with subprocess.Popen([COWFS, "-C", self.ws.path, "check"], stdout=subprocess.DEVNULL) as command:
            while command.poll() is None and (self._store / "lock").read_bytes()[:8] == half_done:
                time.sleep(0.0005)
            time.sleep(self.rng.uniform(0, 0.004))
            command.kill()
        self.tally["restore: its recovery was killed too"] += command.returncode == -signal.SIGKILL

    def _kill_gc(self, wait):
        """Afterwards the oldest turn that is kept, and a named checkpoint, must still be exact."""
        client = self.ws.client
        self._timed("gc", client.gc)
        client.checkpoint("held")
        trees = {}
        for _ in range(_KEPT_TURNS + 1):
            tree = self._tree()
            trees[self._turn(8)] = tree
        client.call("checkpoint", {"name": "held", "delete": True})
        was_cut_off = self._kill_during(("gc", {}), wait)
        was_compacting = (self._store / "compacted").exists()
        self.tally["compaction: the copy was half made"] += was_compacting
        self.tally["eviction: gc was cut off before or after its copy"] += was_cut_off and not was_compacting
        self._come_back()
        oldest = max(trees) - _KEPT_TURNS + 1
        self._require(client.restore(oldest), trees[oldest])
        self._require(client.restore("start"), self._start)

    def eviction(self):
        self._kill_gc(lambda _: time.sleep(self.rng.uniform(0, self._took["gc"] / 2)))

    def compaction(self):
        def wait(call):
            while call.is_alive() and not (self._store / "compacted").exists():
                time.sleep(0.0002)
            time.sleep(self.rng.uniform(0, self._took["gc"] / 3))

        self._kill_gc(wait)
