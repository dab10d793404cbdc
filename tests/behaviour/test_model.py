"""Random histories against a model of whole trees.

Each operation is also done to a plain directory, which the mount must match. Each restore must give the
tree that the model predicts or, where later changes leave that open, be exactly taken back by `redo`.

COWFS_MODEL_RUNS=200 runs that many histories in each mode, and COWFS_MODEL_SEED other ones.
"""

import contextlib
import os
import shutil
import stat
import subprocess

import pytest
from behaviour.operations import aim, operations, perform
from behaviour.scenes import done, scratch_workspace
from behaviour.snapshots import Scanner, taken_back
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from cowfs import CowfsError

RUNS = int(os.environ.get("COWFS_MODEL_RUNS", "5"))
SEED = int(os.environ.get("COWFS_MODEL_SEED", "1"))
KEEP_TURNS = 4
picks = st.integers(0, 1000)


def pick(items, number):
    """Small numbers, which Hypothesis favours, give the newest."""
    return list(items)[-1 - number % len(items)]


def as_git_sees(snapshot):
    """Leaves out hard links too, as a diff names only the path that was written."""
    paths = snapshot.paths()
    seen = {}
    for path, identity in paths.items():
        node = snapshot.nodes[identity]
        if stat.S_ISREG(node.mode) or stat.S_ISLNK(node.mode):
            seen[path] = (stat.S_IFMT(node.mode), node.mode & stat.S_IXUSR, node.contents)
    return seen, len(set(paths.values())) < len(paths)


class History(RuleBasedStateMachine):
    def __init__(self, accelerated):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.ws = self.cleanup.enter_context(scratch_workspace(accelerated))
        self.client, self.plain = self.ws.client, self.ws.out / "plain"
        self.plain.mkdir()
        self.scanner = Scanner(self.ws.under)
        self.now = self.scanner.scan()
        self.changes = {}  # a turn's or step's ref -> the snapshots before and after it
        self.checkpoints = {}
        self.redoable = []  # the snapshots before each of the latest unbroken run of restores
        self.mounted = False

    def teardown(self):
        with self.cleanup:
            assert self.client.check()["problems"] == []

    @initialize(first=st.lists(operations, min_size=3, max_size=6), evicting=st.booleans())
    def start(self, first, evicting):
        self.evicting = evicting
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
        self.expect(snapshot)
        self.scanner.adopt(snapshot)
        self.now = snapshot
        shutil.rmtree(self.plain)
        subprocess.run(["cp", "-a", f"{self.ws.under}/.", self.plain], check=True)

    def call(self, method, **params):
        note(f"{method} {params!a}")
        return self.client.call(method, params)

    def applied(self, report, expected):
        if expected.visible() != self.now.visible() or report["outcome"] != "nothing":
            done(report)
        if report["ref"]:
            self.redoable.append(self.now)
        self.arrive_at(expected)

    def live(self):
        """The refs of the turns and steps of which no part is undone or evicted, newest first."""
        refs = []
        for turn in self.client.log(n=0, steps=True)["turns"]:
            steps = [step["id"] for step in reversed(turn["steps"]) if not step["undone"]]
            whole = not turn["undone"] and len(steps) == len(turn["steps"])
            refs += [str(turn["id"]), *steps] if whole else steps
        return [ref for ref in refs if ref in self.changes]

    def changed_something(self):
        return [ref for ref, (before, after) in self.changes.items() if before.visible() != after.visible()]

    def has_expired(self, ref):
        try:
            self.client.show(ref)
        except CowfsError as error:
            assert (error.code, self.evicting) == ("expired_ref", True)
            assert int(ref.split(".")[0]) <= self.client.log(n=1)["turns"][0]["id"] - KEEP_TURNS
            return True
        return False

    @rule(steps=st.lists(operations, min_size=1, max_size=3), checkpoint=st.integers(0, 12))
    def turn(self, steps, checkpoint):
        self.mount()
        start, turn = self.now, str(self.call("begin")["id"])
        for number, numbers in enumerate(steps):
            before, step = self.now, self.call("step")["id"]
            self.operate(numbers)
            self.changes[step] = before, self.now
            if checkpoint == number + 1:
                self.call("checkpoint", name=f"at-{step}")
                self.checkpoints[f"at-{step}"] = self.now
        self.call("end")
        note(f"# that was turn {turn}")
        self.changes[turn] = start, self.now

    @rule(first=operations, second=operations)
    def two_turns(self, first, second):
        self.turn([first], 0)
        self.turn([second], 0)

    @rule(numbers=operations)
    def a_person_edits(self, numbers):
        self.mount()
        note("# in no turn")
        self.operate(numbers)

    @precondition(lambda self: self.mounted and len(self.changes) > 4)
    @rule()
    def unmount(self):
        note("unmount")
        self.ws.unmount()
        self.mounted = False

    @precondition(changed_something)
    @rule(by_step=st.booleans())
    def undo_the_newest(self, by_step):
        params = {"steps": 1} if by_step else {}
        live = self.live()
        waiting = [ref for ref in live if ("." in ref) == by_step and ref in self.changed_something()]
        if waiting:
            (target,) = [each["ref"] for each in self.call("undo", dry_run=True, **params)["targets"]]
            assert [*map(int, target.split("."))] >= [*map(int, waiting[0].split("."))]
            self.undo(target if target in live else None, params)

    @precondition(changed_something)
    @rule(which=picks, option=st.sampled_from(["force", "skip_conflicts", "merge", "keep_times"]))
    def undo_any(self, which, option):
        if live := [ref for ref in reversed(self.live()) if ref in self.changed_something()]:
            ref = pick(live, which)
            self.undo(ref, {"ref": ref, option: True})

    @precondition(changed_something)
    @rule(which=picks, path=picks, method=st.sampled_from(["undo", "restore"]), force=st.booleans())
    def take_back_one_path(self, which, path, method, force):
        ref = pick(self.changed_something(), which)
        if not self.has_expired(ref) and (changes := self.client.show(ref)["changes"]):
            self.unpredicted(self.call(method, ref=ref, paths=[pick(changes, path)["path"]], force=force))

    def undo(self, ref, params):
        expected = taken_back(*self.changes[ref], self.now) if ref else None
        plan = self.call("undo", dry_run=True, **params)
        self.expect(self.now)
        report = self.call("undo", expect=plan["plan"], **params)
        if expected:
            self.applied(report, expected)
        else:
            self.unpredicted(report)

    def unpredicted(self, report):
        note(f"# {report['outcome']} {report['conflicts']!a}")
        if not report["ref"]:
            assert report["outcome"] != "done"
            self.expect(self.now)
            return
        assert report["failures"] == []
        self.expect(Scanner(self.ws.under).scan())
        done(self.call("redo"))
        self.arrive_at(self.now)

    @precondition(lambda self: self.redoable)
    @rule()
    def redo(self):
        report = self.call("redo")
        assert report["outcome"] in ("done", "nothing"), report
        self.arrive_at(self.redoable.pop())

    @precondition(changed_something)
    @rule(which=picks, keep_times=st.booleans())
    def restore(self, which, keep_times):
        ref = pick(self.changed_something(), which)
        if not self.has_expired(ref):
            self.applied(self.call("restore", ref=ref, keep_times=keep_times), self.changes[ref][0])

    @precondition(lambda self: self.checkpoints)
    @rule(which=picks)
    def restore_a_checkpoint(self, which):
        name = pick(self.checkpoints, which)
        self.applied(self.call("restore", ref=name), self.checkpoints[name])

    @precondition(lambda self: self.evicting and self.changes)
    @rule()
    def collect(self):
        self.call("gc")

    @precondition(changed_something)
    @rule(which=picks)
    def read_the_past(self, which):
        ref = pick(self.changed_something(), which)
        if self.has_expired(ref):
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
@pytest.mark.parametrize("accelerated", [True, False], ids=["accelerated", "stock"])
def test_random_histories(accelerated):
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
