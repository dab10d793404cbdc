"""A model of whole trees, for random histories.

Each restore must give the tree that the model predicts or, where later changes leave that open, be exactly
taken back by `redo`: at once, or from under a stack of later restores.
"""

import contextlib

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from restore.model.operations import operations
from restore.model.snapshots import Scanner, taken_back
from support.scenes import done

from cowfs import CowfsError
from cowfs.store.reasons import Reason

KEEP_TURNS = 4
picks = st.integers(0, 1000)


def pick(items, number):
    """Small numbers, which Hypothesis favours, give the newest."""
    return list(items)[-1 - number % len(items)]


class Model(RuleBasedStateMachine):
    """A subclass gives it a `client`, and the methods `mount`, `operate` and `expect`."""

    client = None
    note = staticmethod(note)

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.changes = {}  # a turn's or step's ref -> the snapshots before and after it
        self.effective = []  # those of them that changed something
        self.checkpoints = {}
        self.redoable = []  # the snapshots before each of the latest unbroken run of restores
        self.tried = set()  # the turns that a restore may have left in part
        self.has_purged = False

    def watch(self, directory):
        self.scanner = Scanner(directory)
        self.now = self.scanner.scan()

    def teardown(self):
        with self.cleanup:
            assert self.client is None or self.client.check()["problems"] == []

    def arrive_at(self, snapshot):
        self.expect(snapshot)
        self.scanner.adopt(snapshot)
        self.now = snapshot

    def call(self, method, **params):
        self.note(f"{method} {params!a}")
        return self.client.call(method, params)

    def applied(self, report, expected):
        if expected.visible() != self.now.visible() or report["outcome"] != "nothing":
            done(report)
        if report["ref"]:
            self.redoable.append(self.now)
        self.arrive_at(expected)

    def live(self, whole=False):
        """The refs of the turns and steps that are not undone or evicted, newest first.

        `whole` leaves out those that a restore has tried in part, which a bare undo may pass over.
        """
        refs = []
        for turn in self.client.log(n=0, steps=True)["turns"]:
            steps = [step["id"] for step in reversed(turn["steps"]) if not step["undone"]]
            stands = not turn["undone"] and len(steps) == len(turn["steps"])
            if not whole or str(turn["id"]) not in self.tried:
                refs += [str(turn["id"]), *steps] if stands else steps
        return [ref for ref in refs if ref in self.changes]

    def changed_something(self):
        return self.effective

    def note_change(self, ref, before):
        self.changes[ref] = before, self.now
        if before.visible() != self.now.visible():
            self.effective.append(ref)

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
            self.note_change(step, before)
            if checkpoint == number + 1:
                self.call("checkpoint", name=f"at-{step}")
                self.checkpoints[f"at-{step}"] = self.now
        self.call("end")
        self.note(f"# that was turn {turn}")
        self.note_change(turn, start)

    @rule(first=operations, second=operations)
    def two_turns(self, first, second):
        self.turn([first], 0)
        self.turn([second], 0)

    @rule(numbers=operations)
    def a_person_edits(self, numbers):
        self.mount()
        self.note("# in no turn")
        self.operate(numbers)

    @precondition(changed_something)
    @rule(by_step=st.booleans())
    def undo_the_newest(self, by_step):
        params = {"steps": 1} if by_step else {}
        live = self.live()
        waiting = [
            ref
            for ref in self.live(whole=True)
            if ("." in ref) == by_step and ref in self.changed_something()
        ]
        if waiting:
            (target,) = [each["ref"] for each in self.call("undo", dry_run=True, **params)["targets"]]
            assert [*map(int, target.split("."))] >= [*map(int, waiting[0].split("."))]
            self.undo(target if target in live else None, params)

    @precondition(changed_something)
    @rule(
        which=picks,
        option=st.sampled_from(["force", "skip_conflicts", "merge", "keep_times"]),
        stays=st.booleans(),
    )
    def undo_any(self, which, option, stays):
        if live := [ref for ref in reversed(self.live()) if ref in self.changed_something()]:
            ref = pick(live, which)
            self.undo(ref, {"ref": ref, option: True}, stays)

    @precondition(changed_something)
    @rule(
        which=picks,
        path=picks,
        method=st.sampled_from(["undo", "restore"]),
        force=st.booleans(),
        stays=st.booleans(),
    )
    def take_back_one_path(self, which, path, method, force, stays):
        ref = pick(self.changed_something(), which)
        if not self.has_expired(ref) and (changes := self.client.show(ref)["changes"]):
            self.unpredicted(
                self.call(method, ref=ref, paths=[pick(changes, path)["path"]], force=force), stays
            )

    def undo(self, ref, params, stays=False):
        expected = taken_back(*self.changes[ref], self.now) if ref else None
        plan = self.call("undo", dry_run=True, **params)
        self.expect(self.now)
        report = self.call("undo", expect=plan["plan"], **params)
        if expected:
            self.applied(report, expected)
        else:
            self.unpredicted(report, stays, self.changes[ref][0] if ref else None)

    def unpredicted(self, report, stays=False, earlier=None):
        self.note(f"# {report['outcome']} {report['conflicts']!a}")
        if not report["ref"]:
            assert report["outcome"] != "done"
            self.expect(self.now)
            return
        assert report["left"] == []
        assert {each["reason"] for each in report["failures"]} <= (
            {str(Reason.PURGED)} if self.has_purged else set()
        )
        self.expect(Scanner(self.scanner.directory).scan())
        if stays:
            self.tried.update(each["ref"].split(".")[0] for each in report["targets"])
            self.redoable.append(self.now)
            if earlier:
                self.scanner.recognise_links(earlier, self.now)
            self.arrive_at(self.scanner.scan())
        else:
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
            report = self.call("restore", ref=ref, keep_times=keep_times)
            if self.has_purged and report["failures"]:
                self.unpredicted(report)
            else:
                self.applied(report, self.changes[ref][0])

    @precondition(changed_something)
    @rule(which=st.lists(picks, min_size=2, max_size=4))
    def stack_restores_and_redo_them(self, which):
        for each in which:
            self.restore(each, keep_times=False)
        while self.redoable:
            self.redo()

    @precondition(lambda self: self.redoable)
    @rule(which=picks, everything=st.booleans())
    def purge(self, which, everything):
        """Turns that are not undone, checkpoints and the other entries must be unaffected."""
        entries = [each["id"] for each in self.client.quarantine()["entries"] if each["type"] == "file"]
        if entries:
            chosen = entries if everything else [pick(entries, which)]
            contents = {each: self.client.quarantine_cat(each) for each in entries}
            kept = [each["id"] for each in self.call("quarantine.purge", ids=chosen)["kept"]]
            listed = [each["id"] for each in self.client.quarantine()["entries"] if each["type"] == "file"]
            assert listed == [each for each in entries if each in kept or each not in chosen]
            assert all(self.client.quarantine_cat(each) == contents[each] for each in listed)
            self.has_purged = True
            self.redoable.clear()

    @precondition(lambda self: self.checkpoints)
    @rule(which=picks)
    def restore_a_checkpoint(self, which):
        name = pick(self.checkpoints, which)
        self.applied(self.call("restore", ref=name), self.checkpoints[name])

    @precondition(lambda self: self.evicting and self.changes)
    @rule()
    def collect(self):
        self.call("gc")
