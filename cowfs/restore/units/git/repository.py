"""One repository in a plan. Its refs are judged one by one, and then written as one unit."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from cowfs.git.graph import Graph
from cowfs.git.layout import Role, role_of, split_worktree
from cowfs.git.refs import STASH
from cowfs.history.git.events import GitEventReader, short_name
from cowfs.history.git.views import GitDirectory, Timeline
from cowfs.history.net_changes import Delta
from cowfs.history.reader import is_under
from cowfs.history.unit_locations import ChangeSite
from cowfs.restore.plan import Action, Draft
from cowfs.restore.problems import Code, Problem
from cowfs.restore.units.git import catalogues, lfs, pushes, settings, shallow
from cowfs.restore.units.git.checkouts import Checkout, judge_checkouts
from cowfs.restore.units.git.files import Editing
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.refs import RefPlanner
from cowfs.restore.units.git.selection import Selection
from cowfs.restore.units.git.storage import Storage
from cowfs.restore.units.unit import PlanContext, Unit

_LEFT_ALONE = "the repository is left as it is"
_MAY_HAVE_LOST_A_REF = (
    "its refs were compacted underneath the mount, so one that was deleted cannot be told;"
    " `git fsck --lost-found` lists the commits that no ref names"
)
_NAMES_LISTED = 5


class Repository(Unit):
    def __init__(self, bench: PlanContext, site: ChangeSite) -> None:
        super().__init__(bench, site.path)
        self._site = site
        self._directory = GitDirectory(bench.reader, bench.survey, site)
        self._outcome = Draft()  # what to report if `bound` goes ahead
        self._is_removed = False

    def _named(self) -> list[bytes]:
        return [self._site.inner(path) for path in self.bench.around.paths if is_under(path, [self.path])]

    @cached_property
    def _editing(self) -> Editing:
        return Editing(self.bench, self._directory, self.deltas)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._directory, self.deltas, self.ours, self.kept)

    @cached_property
    def _checkouts(self) -> list[Checkout]:
        touched = (split_worktree(path)[0] for path in self._editing.earlier)
        prefixes = sorted({*self._timeline.now.worktrees(), *touched})
        return [
            Checkout(self.bench, self._directory, self._timeline, self._editing, each) for each in prefixes
        ]

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        if not any(delta.kind for delta in self.deltas):
            return []
        directory, editing, paths = self._directory, self._editing, self.bench.around.paths
        if not directory.entry(b"HEAD") and not directory.entry(b"objects"):
            return self._bring_back_whole(plan)
        if editing.made(b"HEAD") and editing.made(b"objects"):
            return self._remove_whole(plan)
        if self.kept and settings.has_another_hash_function(directory, editing):
            plan.failures.append(
                Problem(
                    self.path, Code.UNIT_STAYS, f"{_LEFT_ALONE}: one with another hash function has its place"
                )
            )
            return []
        is_all = not paths or is_under(self.path, paths)
        tops = None if is_all else [*self._named(), *directory.sides(chosen, after=False)]
        return self._take_back_ref_by_ref(Selection(self._timeline, tops), plan)

    def copies_of_objects(self, chosen: Sequence[Delta]) -> Iterator[Delta]:
        """`git annex add` moves a file in among the objects. The object stays, so the file returns as a copy.

        Call after `plan`.
        """
        for delta in () if self._is_removed else chosen:
            path = self._directory.path(delta.new)
            if (
                delta.old
                and path
                and self._directory.path(delta.old) is None
                and role_of(path) is Role.OBJECT
            ):
                copy = Delta(delta.old, None, "deleted")
                copy.path = delta.old.path
                yield copy

    @property
    def _is_held_by_jj(self) -> bool:
        """A jj that shares the repository abandons the commits of a ref that goes back without it."""
        return self._site.parent is not None and self._site.parent.path_of(b".jj") in self.bench.held_back

    def _tell_of_whole(self, exists: bool) -> None:
        self._outcome.git.append(GitEventReader(self._site, Graph(lambda _: None), True).whole(exists))

    def _bring_back_whole(self, plan: Draft) -> list[Action]:
        """Whatever can be had of a deleted repository is better than none, so nothing binds these."""
        if not self._editing.removed(b"objects"):
            plan.notes.append(
                Problem(self.path, Code.CHANGED_SINCE, f"{_LEFT_ALONE}: later work has removed it")
            )
            return []
        deltas: Sequence[Delta] = self.deltas
        is_interleaved = self.kept and self.ours and self.kept[0].seq < self.ours[-1].seq
        if is_interleaved and not self._timeline.is_undisturbed:
            deltas = self.bench.reader.net([change for change in self.ours if change.seq > self.kept[-1].seq])
            plan.left.append(
                Problem(
                    self.path,
                    Code.CHANGED_SINCE,
                    "it comes back as it was when deleted, with others' work in it",
                )
            )
        judge, force, known = self.bench.judge(plan), self.bench.options.force, len(plan.failures)
        found = [judge.action_for(delta, force or bool(delta.other_edits)) for delta in deltas if delta.kind]
        if len(plan.failures) == known:
            self._tell_of_whole(exists=True)
        return [action for action in found if action]

    def _remove_whole(self, plan: Draft) -> list[Action]:
        editing, checkouts = self._editing, self._checkouts
        is_needed = self._is_held_by_jj or any(is_under(path, [self.path]) for path in self.bench.survivors)
        if is_needed or not self._timeline.is_undisturbed or any(map(Checkout.index_has_moved, checkouts)):
            plan.notes.append(
                Problem(
                    self.path,
                    Code.CHANGED_SINCE,
                    f"{_LEFT_ALONE}: later work has moved its refs, HEAD or index",
                )
            )
        elif tree := next((each.lies_outside for each in checkouts if each.is_in_use_outside), None):
            plan.left.append(
                Problem(
                    self.path,
                    Code.OUTSIDE_WORKSPACE,
                    f"{_LEFT_ALONE}: its worktree {tree} lies outside the workspace",
                )
            )
        else:
            actions = settings.take_back(
                self.bench, self._directory, editing, editing.by_role[Role.SETTING], plan
            )
            for role in Role:
                actions += editing.force(
                    delta for _, delta in editing.by_role[role] if role is not Role.SETTING
                )
            self._tell_of_whole(exists=False)
            self._is_removed = True
            return self._bind(actions, plan)
        self.bench.survivors.update(each.path for each in checkouts)
        self.bench.keeps_commits = True
        return []

    def _take_back_ref_by_ref(self, selection: Selection, plan: Draft) -> list[Action]:
        directory, editing, timeline = self._directory, self._editing, self._timeline
        stock = ObjectCheck(directory, editing, [*self.ours, *self.kept], timeline.now)
        plan.failures += editing.findings.failures
        editing.findings.failures.clear()
        if stock.stay_intact:
            plan.notes.append(
                Problem(self.path, Code.UNIT_STAYS, "its objects stay intact, though they were damaged then")
            )
        if self._is_held_by_jj:
            plan.notes.append(
                Problem(self.path, Code.UNIT_STAYS, f"{_LEFT_ALONE}: its refs go back only with .jj")
            )
            return stock.actions
        lists = catalogues.going_back(directory, timeline, editing, stock, selection)
        cuts = self._cut_history(selection, stock, lists)
        ref_planner = RefPlanner(timeline, stock, selection.has_ref, pushes.pushed_refs(self.bench, timeline))
        verdicts = ref_planner.decide(judge_checkouts(self._checkouts, selection, ref_planner, stock))
        stashed = (entry.new for entry in verdicts.update.logs.get(STASH, ()))
        staged = (blob for each in self._checkouts if each.goes_back for blob in each.objects_to_stage())
        lfs.bring_back(stock, [*verdicts.update.values.values(), *stashed], staged)
        storage = Storage(directory, timeline, editing, self._checkouts)
        is_exact = selection.is_all and not verdicts.staying and not verdicts.failures
        is_exact = is_exact and storage.can_be_put_back(verdicts.update)
        state = storage.put_back() if is_exact else storage.edit(verdicts.update, selection)
        state += (
            [action for each in self._checkouts for action in each.actions()] + editing.force(lists) + cuts
        )
        others = editing.if_as_left(delta for _, delta in self._files(selection, Role.OTHER, Role.LOCK))
        self._sum_up(ref_planner, GitEventReader(self._site, stock.graph, True))
        state = self._bind(state, plan, stock.actions)
        return [*state, *others, *stock.actions, *self._settings(selection, is_exact, plan)]

    def _cut_history(self, selection: Selection, stock: ObjectCheck, lists: list[Delta]) -> list[Action]:
        """Settles where the history will be shallow. `lists` are the catalogues that go back as they were."""
        directory, editing, name = self._directory, self._editing, shallow.SHALLOW
        returning = directory.sides(lists, after=False)
        is_changed = any(path == name for path, _ in editing.by_role[Role.CATALOGUE])
        if is_changed and name not in returning and selection.has_file(name):
            return shallow.take_back(directory, self._timeline, editing, stock, self._outcome)
        stock.cut_history_at(shallow.present_entries(directory, returning.get(name, directory.present(name))))
        return []

    def _files(self, selection: Selection, *roles: Role) -> Iterator[tuple[bytes, Delta]]:
        taken = {delta for each in self._checkouts if each.comes_or_goes for delta in each.deltas}
        for role in roles:
            files = self._editing.by_role[role]
            yield from (
                (path, delta) for path, delta in files if selection.has_file(path) and delta not in taken
            )

    def _settings(self, selection: Selection, is_exact: bool, plan: Draft) -> list[Action]:
        files = list(self._files(selection, Role.SETTING))
        if self._editing.removed(b"HEAD") and self._directory.entry(b"HEAD"):
            # The work deleted the repository, and this one was made in its place.
            return self._editing.if_as_left(delta for _, delta in files)
        if not is_exact and bool(self._timeline.before.stack()) != bool(self._timeline.now.stack()):
            files = [each for each in files if each[0] != settings.CONFIG]  # It names the format of the refs.
        return settings.take_back(self.bench, self._directory, self._editing, files, plan)

    def _bind(self, state: list[Action], plan: Draft, objects: Sequence[Action] = ()) -> list[Action]:
        failures = self._editing.findings.failures or self.bench.lost_contents(state)
        if failures:
            plan.failures += [
                *failures,
                Problem(self.path, Code.UNAVAILABLE, f"{_LEFT_ALONE}: part of its earlier state is lost"),
            ]
        elif not self.bench.options.force and (locks := list(self._locks(state))):
            for lock in locks:
                plan.conflicts.append(
                    Problem(lock, Code.IN_USE, "git is at work there, or crashed: wait, or remove this file")
                )
                plan.ruled_out += [(lock, "force"), (lock, "merge")]
        else:
            self.bound, self.relies_on = state, list(objects)
            return state
        self._outcome = Draft()
        return []

    def _locks(self, state: list[Action]) -> Iterator[bytes]:
        """A git that holds one would rename it over what we restore."""
        for action in state:
            lock = self._site.inner(action.from_path) + b".lock"
            if not self._editing.later.get(lock) and self._directory.entry(lock):
                yield self._site.path_of(lock)

    def _sum_up(self, ref_planner: RefPlanner, narrator: GitEventReader) -> None:
        outcome, verdicts = self._outcome, ref_planner.verdicts
        outcome.git += ref_planner.events(narrator)
        staying = dict.fromkeys(ref for ref in verdicts.staying if ref not in ref_planner.pushed)
        self.bench.keeps_commits |= bool(verdicts.staying)
        self._tell_of_remotes(ref_planner)
        for each in self._checkouts:
            at_stake = each.at_stake(ref_planner) if each.is_chosen else []
            if each.is_new and not each.goes_back:
                self.bench.survivors.add(each.path)
            if reason := each.what_stays_outside(bool(at_stake)):
                outcome.left.append(Problem(each.path, Code.OUTSIDE_WORKSPACE, reason))
                staying = {ref: None for ref in staying if ref not in at_stake}
            elif each.index_is_lost:
                outcome.failures.append(
                    Problem(
                        each.path + b"/index", Code.UNAVAILABLE, "cannot go back: git pruned what was staged"
                    )
                )
            elif not each.goes_back:
                staying.update(dict.fromkeys(at_stake))
        if self._timeline.may_have_lost_a_ref:
            outcome.left.append(Problem(self.path, Code.NOT_RECORDED, _MAY_HAVE_LOST_A_REF))
        failures = dict(verdicts.failures)
        outcome.failures += [
            Problem(self._site.path_of(ref), Code.UNAVAILABLE, reason) for ref, reason in failures.items()
        ]
        if names := [short_name(ref) for ref in staying if ref not in failures]:
            more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
            listed = ", ".join(names[:_NAMES_LISTED]) + more
            outcome.notes.append(
                Problem(self.path, Code.CHANGED_SINCE, f"later work builds on these, so they stay: {listed}")
            )
        for event in outcome.git:
            if event["kind"] == "rescued":
                ref, _ = verdicts.rescues[os.fsencode(event["ref"])]
                reason = f"later work holds this name; `{event['command']}` gives you the dropped commits"
                outcome.left += [Problem(self._site.path_of(ref), Code.NAME_TAKEN, reason)] * (
                    ref not in ref_planner.pushed
                )

    def _tell_of_remotes(self, ref_planner: RefPlanner) -> None:
        outcome, verdicts = self._outcome, ref_planner.verdicts
        for ref in verdicts.staying:
            if ref in ref_planner.pushed:
                outcome.left.append(
                    Problem(
                        self._site.path_of(ref),
                        Code.OUTSIDE_WORKSPACE,
                        pushes.why_it_stays(self._timeline, ref, ref_planner.wanted[ref]),
                    )
                )
        now = self._timeline.now
        returning = [
            ref for ref in verdicts.update.values if ref.startswith(pushes.TRACKING) and not now.get(ref)
        ]
        if returning:
            reason = (
                "the remote itself may no longer have what comes back here; `git fetch --prune` finds out"
            )
            outcome.notes.append(
                Problem(self._site.path_of(pushes.TRACKING.rstrip(b"/")), Code.OUTSIDE_WORKSPACE, reason)
            )

    def give_up(self, plan: Draft) -> None:
        super().give_up(plan)
        self._outcome = Draft()
        plan.notes.append(
            Problem(self.path, Code.UNIT_STAYS, f"{_LEFT_ALONE}: its refs and index go back only together")
        )

    def report(self, plan: Draft) -> None:
        if not any(each.path == self.path for each in plan.conflicts):
            plan.git += self._outcome.git
        plan.failures += self._outcome.failures
        plan.left += self._outcome.left
        plan.notes += self._outcome.notes
