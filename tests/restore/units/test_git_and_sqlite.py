"""Random work with real git and SQLite, by an agent and a person, mixed with every kind of restore.

After each step git and SQLite must find their files sound. After each restore every ref, the stash, the index
and the rows must be what the rules in docs/history.md say, worked out here from git's own answers.

COWFS_GIT_RUNS=2500 runs that many sequences for each format of refs, and COWFS_GIT_SEED other ones. They
share one mount, each in a directory of its own.
"""

import contextlib
import itertools
import os
import shutil
import sqlite3
import subprocess
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from restore.units.gits import INIT, State, git, require_sound, state_of, use_git_for

from cowfs import CowfsError

RUNS = int(os.environ.get("COWFS_GIT_RUNS", "12"))
SEED = int(os.environ.get("COWFS_GIT_SEED", "1"))
RESCUED = "refs/cowfs/rescued/"
COMMANDS = [
    "echo $N >n$N; git add n$N; git commit -qm $N",
    "echo $N >f; git commit -qam $N",
    "git branch -D $B",
    "git reset -q --hard HEAD~",
    "git stash clear",
    "echo $N >f; git stash -q",
    "git switch -q $B",
    "git rebase -q $B",
    "git fetch -q $UPSTREAM +$B:refs/remotes/origin/main",
    "echo $N >n$N; git add n$N",
    "git branch $B",
    "git commit -q --amend -m $N",
    "git stash drop -q",
    "git stash pop -q",
    "git rebase --abort",
    "git reset -q --soft HEAD~",
    "git branch -f $B HEAD~",
    "git branch -M $B",
    "git switch -q --detach",
    "git tag -f -a -m $N v",
    "git pack-refs --all",
    "git gc -q --prune=now",
    "git reflog expire --expire-unreachable=now HEAD main feat old; git prune",
    "touch -c -d 2001-01-01 f; git status -s",
]
WRITES = ["insert", "insert, leaving the log", "delete", "read", "open", "close"]
actions = st.lists(
    st.tuples(st.sampled_from(COMMANDS + WRITES), st.sampled_from(["feat", "main", "old", "feat/x"])),
    min_size=1,
    max_size=3,
)
flags = st.sampled_from([{"skip_conflicts": True}, {}, {"force": True}])
picks = st.integers(0, 5)


class World(NamedTuple):
    git: State
    rows: frozenset[int]


@dataclass
class Work:
    ref: str
    before: World
    after: World
    may_be_purged: bool = False
    was_tried: bool = False


def prepare(ws, ref_format):
    ws.sh(
        f"""cd $OUT; {INIT[ref_format]} template; cd template; mkdir .git/info; echo 'db*' >.git/info/exclude
        for n in 1 2 3; do echo $n >f; git add f; git commit -qm $n; done
        git branch old HEAD~2; git gc -q
        git switch -qc feat HEAD~; echo feat >f; git commit -qam feat; git switch -q main
        echo wip >f; git stash -q
        git clone -q . ../upstream; cd ../upstream; git branch old; git branch feat
        for b in main old feat; do git switch -q $b; git commit -q --allow-empty -m "up $b"; done
        sqlite3 ../template/db 'pragma journal_mode=wal; create table t(x); insert into t values (0)'"""
    )


class Sequence(RuleBasedStateMachine):
    def __init__(self, ws, numbers, tally):
        super().__init__()
        self.ws, self.client, self.numbers, self.tally = ws, ws.client, numbers, tally
        self.name = f"s{next(numbers)}"
        self.path, self.under = ws / self.name, ws.under / self.name
        shutil.copytree(ws.out / "template", self.under)
        self.works, self.app = [], None
        self.world = self.look()

    def teardown(self):
        self.close_app()
        self.tally["sequences"] += 1
        shutil.rmtree(self.under)

    def close_app(self):
        if self.app:
            self.app.close()
        self.app = None

    def look(self):
        require_sound(self.under)
        # A copy, as even a reader would replay the log and remove it.
        copy = self.ws.out / "db"
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{copy}{suffix}")
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self.under / f"db{suffix}", f"{copy}{suffix}")
        with contextlib.closing(sqlite3.connect(copy)) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
            return World(state_of(self.under), frozenset(x for (x,) in database.execute("select x from t")))

    def act(self, steps):
        for command, branch in steps:
            number = next(self.numbers)
            if command in COMMANDS:
                variables = {"N": str(number), "B": branch, "UPSTREAM": str(self.ws.out / "upstream")}
                # Many fail, as there is no such branch or a rebase is under way. That is part of the mix.
                subprocess.run(
                    ["sh", "-c", command], cwd=self.path, env=os.environ | variables, capture_output=True
                )
            else:
                self.write(command, number)

    def write(self, command, number):
        insert = f"insert into t values ({number})"
        if command == "close":
            self.close_app()
        elif command == "insert, leaving the log":
            script = ["sqlite3", self.path / "db", ".dbconfig no_ckpt_on_close on", insert]
            subprocess.run(script, check=True, capture_output=True)
        else:
            database = self.app or sqlite3.connect(self.path / "db", isolation_level=None)
            database.execute("pragma synchronous=off")
            database.execute(
                {"insert": insert, "delete": "delete from t"}.get(command, "select 1 from t")
            ).fetchall()
            if command == "open" or self.app:
                self.app = database
            else:
                database.close()

    @initialize(steps=actions, later=actions, flags=flags)
    def the_common_case(self, steps, later, flags):
        self.agent_then_person(steps, later, flags)

    @rule(steps=actions, later=st.just([]) | actions, flags=flags | st.none())
    def agent_then_person(self, steps, later, flags):
        """With `flags`, the turn is then undone."""
        before = self.world
        with self.client.turn() as turn:
            self.act(steps)
        self.world = self.look()
        self.works.append(Work(str(turn["id"]), before, self.world))
        if later:
            self.person(later)
        if flags is not None:
            self.undo(0, flags)

    @rule(steps=actions)
    def person(self, steps):
        self.act(steps)
        self.world = self.look()

    def attempt(self, method, params):
        """The report, or None where the work has been evicted. Nothing but a report may change anything."""
        found = self.world
        try:
            report = self.client.call(method, params)
        except CowfsError as error:
            assert error.code == "expired_ref", error.message
            report = None
        self.world = self.look()
        note(report and [report[key] for key in ("outcome", "ref", "conflicts", "failures", "left", "notes")])
        self.tally[f"{method} {report['outcome'] if report else 'expired'}"] += 1
        if report is None or report["outcome"] == "conflict":
            assert self.world == found
            return None
        if report["ref"]:
            self.works.append(Work(report["ref"], found, self.world))
        if self.app and self.world.rows != found.rows:
            assert params.get("force"), "a database was restored under a program that has it open"
        if self.app and any(unit["goes_back"] for unit in report["units"]):
            self.close_app()
            assert self.look() == self.world
        return report

    def pick(self, number):
        return self.works[-1 - number % len(self.works)]

    @rule(number=picks, flags=flags)
    def undo(self, number, flags):
        work, found = self.pick(number), self.world
        if report := self.attempt("undo", {"ref": work.ref, **flags}):
            self.check(work, found, report, flags)

    @rule(flags=flags)
    def redo(self, flags):
        # No precondition: those must repeat, and the clock decides whether git rewrites its index.
        if not any(work.ref.startswith("r") for work in self.works):
            return
        found, own = self.world, {work.ref: work for work in self.works}
        targets = self.client.call("redo", {"dry_run": True, **flags})["targets"]
        if targets and targets[0]["ref"] in own and (report := self.attempt("redo", flags)):
            self.check(own[report["targets"][0]["ref"]], found, report, flags)

    @rule(number=picks, flags=flags)
    def restore(self, number, flags):
        work = self.pick(number)
        if report := self.attempt("restore", {"ref": work.ref, **flags}):
            for each in self.works[self.works.index(work) :]:
                each.was_tried |= each.ref != report["ref"]
            if report["outcome"] in ("done", "nothing"):
                assert self.world == work.before
            else:
                assert self.app or any(each.may_be_purged for each in self.works), report

    @precondition(lambda self: not self.works[0].may_be_purged)
    @rule(method=st.sampled_from(["quarantine.purge", "gc"]))
    def forget(self, method):
        self.client.call(method, {} if method == "gc" else {"all": True})
        self.tally[method] += 1
        for work in self.works:
            work.may_be_purged |= method != "gc"
        assert self.look() == self.world

    def check(self, work, found, report, flags):
        """`found` is the world that the restore found. What is kept must hold always, the rest on exit 0."""
        is_promised = report["outcome"] != "partial" or not work.may_be_purged
        is_promised &= not work.was_tried
        work.was_tried = True
        old, new, was, now = work.before.git, work.after.git, found.git, self.world.git
        self.check_refs(old, new, was, now, report, is_promised)
        self.check_checkout(old, new, was, now, is_promised)
        lost = [entry for entry in old.stash if entry not in new.stash]
        kept = [entry for entry in was.stash if entry in old.stash or entry not in new.stash]
        assert {*kept} <= {*now.stash} <= {*was.stash, *lost}
        assert not is_promised or {*now.stash} == {*kept, *lost}
        assert self.world.rows in (found.rows, work.before.rows)
        if found.rows != work.after.rows and not flags.get("force"):
            assert self.world.rows == found.rows
        if work.before.rows != work.after.rows and report["outcome"] == "done" and is_promised:
            assert self.world.rows == work.before.rows

    def leads_to(self, tip, commit):
        return bool(tip) and not git(self.under, "rev-list", "-1", commit, f"^{tip}")

    def check_refs(self, old, new, was, now, report, is_promised):
        rescued = [value for ref, value in now.refs.items() if ref.startswith(RESCUED)]
        for ref in {*old.refs, *new.refs, *was.refs, *now.refs}:
            wanted, left, found, result = (state.refs.get(ref) for state in (old, new, was, now))
            if ref.startswith(RESCUED) and found is None:
                continue
            assert result == found or (found == left and result == wanted), ref
            if not is_promised or wanted in (left, result):
                continue
            clashes = any(
                f"{a}/".startswith(f"{b}/") for x in now.refs for a, b in ((x, ref), (ref, x)) if a != b
            )
            assert found != left or ref == now.head or clashes, f"{ref} did not go back"
            if wanted and not self.leads_to(left, wanted) and not self.leads_to(result, wanted):
                assert wanted in rescued and report["outcome"] == "partial", f"{ref} lost commits"
                self.tally["rescues"] += 1

    def check_checkout(self, old, new, was, now, is_promised):
        def checkout(state):
            return state.head, state.refs.get(state.head), state.staged

        if checkout(old) == checkout(new):
            assert checkout(now) == checkout(was) or was.head != new.head
        elif checkout(was) == checkout(new) and was.refs.get(old.head) == new.refs.get(old.head):
            is_blocked = old.head not in now.refs and old.head in old.refs
            assert checkout(now) == checkout(old) or (
                (is_blocked or not is_promised) and checkout(now) == checkout(was)
            )
        else:
            assert checkout(now) in (checkout(was), checkout(old))
            assert was.staged == new.staged or now.staged == was.staged


@pytest.mark.timeout(120 + 5 * RUNS)
@pytest.mark.parametrize("ref_format", INIT)
def test_git_and_sqlite_stay_true_through_any_mix_of_work_and_restores(ws, ref_format, monkeypatch):
    use_git_for(ref_format, monkeypatch)
    prepare(ws, ref_format)
    ws.mount("--keep-turns", "8")
    numbers, tally = itertools.count(1), Counter()
    budget = settings(
        max_examples=RUNS,
        stateful_step_count=5,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    try:
        run_state_machine_as_test(seed(SEED)(lambda: Sequence(ws, numbers, tally)), settings=budget)
    finally:
        print(dict(sorted(tally.items())))
    assert tally["undo done"]
