"""Random histories on a real mount, against the model. The mount must also match a plain directory.

COWFS_MODEL_RUNS=200 runs that many histories in each mode, and COWFS_MODEL_SEED other ones.
"""

import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test
from restore.model.model import KEEP_TURNS, Model, pick, picks
from restore.model.operations import aim, operations, perform
from restore.model.snapshots import Scanner
from support.scenes import scratch_workspace

RUNS = int(os.environ.get("COWFS_MODEL_RUNS", "5"))
SEED = int(os.environ.get("COWFS_MODEL_SEED", "1"))


def as_git_sees(snapshot):
    """Leaves out hard links too, as a diff names only the path that was written."""
    paths = snapshot.paths()
    seen = {}
    for path, identity in paths.items():
        node = snapshot.nodes[identity]
        if stat.S_ISREG(node.mode) or stat.S_ISLNK(node.mode):
            seen[path] = (stat.S_IFMT(node.mode), node.mode & stat.S_IXUSR, node.contents)
    return seen, len(set(paths.values())) < len(paths)


class History(Model):
    def __init__(self, accelerated):
        super().__init__()
        self.ws = self.cleanup.enter_context(scratch_workspace(accelerated))
        self.client, self.plain = self.ws.client, self.ws.out / "plain"
        self.plain.mkdir()
        self.watch(self.ws.under)
        self.mounted = False

    @initialize(first=st.lists(operations, min_size=3, max_size=6), evicting=st.booleans())
    def start(self, first, evicting):
        # Forced thresholds delay the daemon's eviction into the midst of a rule. test_many_histories.py
        # evicts at each level, with no daemon.
        self.evicting = evicting and "THRESHOLDS" not in os.environ
        for numbers in first:
            self.operate(numbers)
        self.mount()

    def mount(self):
        if not self.mounted:
            note(f"mount, evicting={self.evicting}")
            self.ws.mount(*(["--keep-turns", KEEP_TURNS] if self.evicting else []))
            self.mounted = True

    def operate(self, numbers):
        self.redoable.clear()
        for number in numbers:
            if aimed := aim(number, self.now):
                error = perform(*aimed, self.plain)
                note(f"    {aimed[0].__name__}{tuple(aimed[1])!a} -> {error}")
                assert perform(*aimed, self.ws.path) == error
                self.now = self.scanner.scan()
        self.expect(Scanner(self.plain).scan())

    def expect(self, snapshot):
        assert Scanner(self.ws.under).scan().visible() == snapshot.visible()
        assert Scanner(self.ws.path).scan().visible() == snapshot.visible()

    def arrive_at(self, snapshot):
        super().arrive_at(snapshot)
        shutil.rmtree(self.plain)
        subprocess.run(["cp", "-a", f"{self.ws.under}/.", self.plain], check=True)

    @precondition(lambda self: self.mounted and len(self.changes) > 4)
    @rule()
    def unmount(self):
        note("unmount")
        self.ws.unmount()
        self.mounted = False

    @precondition(Model.changed_something)
    @rule(which=picks)
    def read_the_past(self, which):
        ref = pick(self.changed_something(), which)
        if self.has_expired(ref) or (self.has_purged and ref not in self.live(whole=True)):
            return
        (before, linked_before), (after, linked_after) = map(as_git_sees, self.changes[ref])
        copy = self.ws.out / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        for path, (kind, executable, contents) in before.items():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(kind):
                os.symlink(contents, copy / path)
            else:
                (copy / path).write_bytes(contents)
                (copy / path).chmod(0o644 | executable)
        patch = os.fsencode(self.call("diff", ref=ref)["patch"])
        if not linked_before and not linked_after:
            command = ["git", "apply", "--allow-empty", "--whitespace=nowarn"]
            applied = subprocess.run(command, input=patch, cwd=copy, capture_output=True)
            assert applied.returncode == 0, applied.stderr
            assert as_git_sees(Scanner(copy).scan())[0] == after
            for path, (kind, _, contents) in before.items():
                assert stat.S_ISLNK(kind) or self.client.cat(ref, path) == contents, ascii(path)


@pytest.mark.timeout(60 + 20 * RUNS)
@pytest.mark.parametrize(
    ("accelerated", "level"),
    [(True, "default"), (False, "default"), (True, "low"), (True, "high")],
    ids=["accelerated", "pyfuse3", "low thresholds", "high thresholds"],
)
def test_random_histories(accelerated, level, monkeypatch):
    if level != "default":
        here = Path(__file__).parent
        monkeypatch.setenv("PYTHONPATH", f"{here / 'forced'}:{here.parent}")
        monkeypatch.setenv("THRESHOLDS", level)
    machine = seed(2 * SEED + accelerated)(lambda: History(accelerated))
    options = settings(
        max_examples=RUNS,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate, *([Phase.shrink] if RUNS > 50 else [])],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
