"""Plans the restore of one git repository. Each ref is decided separately, and all are written together."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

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
from cowfs.restore.units.git import annex, catalogues, lfs, pushes, settings, shallow
from cowfs.restore.units.git.checkouts import Worktree, decide_checkouts
from cowfs.restore.units.git.files import GitFileActions
from cowfs.restore.units.git.objects import ObjectCheck
from cowfs.restore.units.git.refs import RefPlanner
from cowfs.restore.units.git.selection import RefSelection
from cowfs.restore.units.git.storage import RefWriter
from cowfs.restore.units.unit import PlanContext, Unit

_LEFT_ALONE = "the repository is left as it is"
_MAY_HAVE_LOST_A_REF = (
    "its refs were compacted underneath the mount, so one that was deleted cannot be told;"
    " `git fsck --lost-found` lists the commits that no ref names"
)
_OBJECTS_STAY = "the objects made since stay, as a part of the repository that does not go back may need them"
_NAMES_LISTED = 5


class Repository(Unit):
    """A git repository in a plan.

    It is restored or removed whole if the work deleted or created it, and otherwise ref by ref.
    """

    def __init__(self, context: PlanContext, site: ChangeSite) -> None:
        super().__init__(context, site.path)
        self._site = site
        self._directory = GitDirectory(context.reader, context.survey, site)
        self._outcome = Draft()  # what to report if `atomic_actions` goes ahead
        self._removes_objects = False

    def _named(self) -> list[bytes]:
        return [self._site.inner(path) for path in self.context.around.paths if is_under(path, [self.path])]

    @cached_property
    def _editing(self) -> GitFileActions:
        return GitFileActions(self.context, self._directory, self.deltas)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._directory, self.deltas, self.ours, self.kept)

    @cached_property
    def _checkouts(self) -> list[Worktree]:
        touched = (split_worktree(path)[0] for path in self._editing.earlier)
        prefixes = sorted({*self._timeline.now.worktrees(), *touched})
        return [
            Worktree(self.context, self._directory, self._timeline, self._editing, each) for each in prefixes
        ]

    def plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        actions = self._plan(chosen, plan)
        paths = self.context.around.paths
        for ref in self._erased_pushes:
            path = self._site.path_of(ref)
            if (not paths or is_under(path, paths)) and all(each.path != path for each in self._outcome.left):
                plan.left.append(Problem(path, Code.OUTSIDE_WORKSPACE, pushes.ERASED))
        return actions

    @cached_property
    def _erased_pushes(self) -> list[bytes]:
        return pushes.with_erased_logs(self.context, self._directory)

    def _plan(self, chosen: Sequence[Delta], plan: Draft) -> list[Action]:
        if not any(delta.kind for delta in self.deltas):
            return []
        directory, editing, paths = self._directory, self._editing, self.context.around.paths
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
        return self._take_back_ref_by_ref(RefSelection(self._timeline, tops), plan)

    def copies_of_objects(self, chosen: Sequence[Delta]) -> Iterator[Delta]:
        """`git annex add` moves a file in among the objects. The object stays, so the file returns as a copy.

        Call after `plan`.
        """
        for delta in () if self._removes_objects else chosen:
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
        """Whether a colocated `.jj` stays. jj would abandon the commits of a ref that moved without it."""
        return self._site.parent is not None and self._site.parent.path_of(b".jj") in self.context.held_back

    def _event_reader(self, graph: Graph) -> GitEventReader:
        return GitEventReader(self._site, graph, taking_back=not self.context.around.fork)

    def _report_whole(self, exists: bool) -> None:
        self._outcome.git.append(self._event_reader(Graph(lambda _: None)).whole(exists))

    def _bring_back_whole(self, plan: Draft) -> list[Action]:
        """Restores a deleted repository. Part of one is better than none, so the actions are not atomic."""
        if not self._editing.removed(b"objects"):
            plan.notes.append(
                Problem(self.path, Code.CHANGED_SINCE, f"{_LEFT_ALONE}: later work has removed it")
            )
            return []
        deltas: Sequence[Delta] = self.deltas
        is_interleaved = self.kept and self.ours and self.kept[0].seq < self.ours[-1].seq
        if is_interleaved and not self._timeline.is_undisturbed:
            deltas = self.context.reader.net(
                [change for change in self.ours if change.seq > self.kept[-1].seq]
            )
            plan.left.append(
                Problem(
                    self.path,
                    Code.CHANGED_SINCE,
                    "it comes back as it was when deleted, with others' work in it",
                )
            )
        check, force, known = (
            self.context.conflict_check(plan),
            self.context.options.force,
            len(plan.failures),
        )
        found = [check.action_for(delta, force or bool(delta.other_edits)) for delta in deltas if delta.kind]
        if len(plan.failures) == known:
            self._report_whole(exists=True)
        return [action for action in found if action]

    def _remove_whole(self, plan: Draft) -> list[Action]:
        """Removes a repository that the work created, unless it has been used since."""
        editing, checkouts = self._editing, self._checkouts
        is_needed = self._is_held_by_jj or any(is_under(path, [self.path]) for path in self.context.survivors)
        if is_needed or not self._timeline.is_undisturbed or any(map(Worktree.index_has_moved, checkouts)):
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
                self.context, self._directory, editing, editing.by_role[Role.SETTING], plan
            )
            for role in Role:
                actions += editing.force(
                    delta for _, delta in editing.by_role[role] if role is not Role.SETTING
                )
            self._report_whole(exists=False)
            self._removes_objects = True
            return self._make_atomic(actions, plan)
        self.context.survivors.update(each.path for each in checkouts)
        self.context.keeps_commits = True
        return []

    def _take_back_ref_by_ref(self, selection: RefSelection, plan: Draft) -> list[Action]:
        directory, editing, timeline = self._directory, self._editing, self._timeline
        object_check = ObjectCheck(directory, editing, [*self.ours, *self.kept], timeline.now)
        plan.failures += editing.findings.failures
        editing.findings.failures.clear()
        if object_check.stay_intact:
            plan.notes.append(
                Problem(self.path, Code.UNIT_STAYS, "its objects stay intact, though they were damaged then")
            )
        if self._is_held_by_jj:
            plan.notes.append(
                Problem(self.path, Code.UNIT_STAYS, f"{_LEFT_ALONE}: its refs go back only with .jj")
            )
            return object_check.actions
        lists = catalogues.going_back(directory, timeline, editing, object_check, selection)
        cuts = self._cut_history(selection, object_check, lists)
        ref_planner = RefPlanner(
            timeline,
            object_check,
            selection.has_ref,
            pushes.pushed_refs(self.context, timeline) | (timeline.moves.keys() & self._erased_pushes),
            self.context.around.fork,
        )
        decisions = ref_planner.decide(
            decide_checkouts(self._checkouts, selection, ref_planner, object_check)
        )
        stashed = (entry.new for entry in decisions.update.logs.get(STASH, ()))
        staged = (blob for each in self._checkouts if each.goes_back for blob in each.objects_to_stage())
        returning = cache(
            partial(lfs.pointer_blobs, object_check, [*decisions.update.values.values(), *stashed], staged)
        )
        lfs.bring_back(object_check, returning)
        self.context.returning_blobs.append(returning)
        storage = RefWriter(directory, timeline, editing, self._checkouts)
        is_exact = selection.is_all and not decisions.staying and not decisions.failures
        is_exact = is_exact and storage.can_be_put_back(decisions.update)
        state = storage.put_back() if is_exact else storage.edit(decisions.update, selection)
        state += (
            [action for each in self._checkouts for action in each.actions()] + editing.force(lists) + cuts
        )
        others = editing.if_as_left(delta for _, delta in self._files(selection, Role.OTHER, Role.LOCK))
        self._report_refs(ref_planner, self._event_reader(object_check.graph))
        if self.context.options.exact:
            if self._may_remove_objects(selection, ref_planner):
                self._removes_objects = True
                return self._make_atomic(editing.force(delta for delta in self.deltas if delta.kind), plan)
            if any(delta.old is None for _, delta in editing.by_role[Role.OBJECT]):
                plan.left.append(Problem(self._site.path_of(b"objects"), Code.UNIT_STAYS, _OBJECTS_STAY))
        state = self._make_atomic(state, plan, object_check.actions)
        actions = [*state, *others, *object_check.actions, *self._settings(selection, is_exact, plan)]
        new_refs = decisions.update.values if state else {}
        return annex.with_objects_listed(
            directory, editing, object_check.graph, timeline.now, new_refs, actions
        )

    def _may_remove_objects(self, selection: RefSelection, ref_planner: RefPlanner) -> bool:
        """Whether every file of the repository can go back, so that nothing can need the newer objects."""
        decisions = ref_planner.decisions
        return (
            selection.is_all
            and not (decisions.staying or decisions.failures or self._outcome.left or self._outcome.failures)
            and all(each.goes_back for each in self._checkouts)
            and self.context.around.is_fully_recorded(self.path)
        )

    def _cut_history(
        self, selection: RefSelection, object_check: ObjectCheck, lists: list[Delta]
    ) -> list[Action]:
        """Decides which commits will be shallow. `lists` are the catalogue files that are restored whole."""
        directory, editing, name = self._directory, self._editing, shallow.SHALLOW
        returning = directory.sides(lists, after=False)
        is_changed = any(path == name for path, _ in editing.by_role[Role.CATALOGUE])
        if is_changed and name not in returning and selection.has_file(name):
            return shallow.take_back(directory, self._timeline, editing, object_check, self._outcome)
        object_check.cut_history_at(
            shallow.present_entries(directory, returning.get(name, directory.present(name)))
        )
        return []

    def _files(self, selection: RefSelection, *roles: Role) -> Iterator[tuple[bytes, Delta]]:
        taken = {delta for each in self._checkouts if each.comes_or_goes for delta in each.deltas}
        for role in roles:
            files = self._editing.by_role[role]
            yield from (
                (path, delta) for path, delta in files if selection.has_file(path) and delta not in taken
            )

    def _settings(self, selection: RefSelection, is_exact: bool, plan: Draft) -> list[Action]:
        files = list(self._files(selection, Role.SETTING))
        if self._editing.removed(b"HEAD") and self._directory.entry(b"HEAD"):
            # The work deleted the repository, and this one was made in its place.
            return self._editing.if_as_left(delta for _, delta in files)
        if not is_exact and bool(self._timeline.before.stack()) != bool(self._timeline.now.stack()):
            files = [each for each in files if each[0] != settings.CONFIG]  # It names the format of the refs.
        return settings.take_back(self.context, self._directory, self._editing, files, plan)

    def _make_atomic(self, state: list[Action], plan: Draft, objects: Sequence[Action] = ()) -> list[Action]:
        """Makes `state` the unit's atomic actions, unless contents are lost or git holds a lock."""
        failures = self._editing.findings.failures or self.context.lost_contents(state)
        if failures:
            plan.failures += [
                *failures,
                Problem(self.path, Code.UNAVAILABLE, f"{_LEFT_ALONE}: part of its earlier state is lost"),
            ]
        elif not self.context.options.force and (locks := list(self._locks(state))):
            for lock in locks:
                plan.conflicts.append(
                    Problem(lock, Code.IN_USE, "git is at work there, or crashed: wait, or remove this file")
                )
                plan.ruled_out += [(lock, "force"), (lock, "merge")]
        else:
            self.atomic_actions, self.relies_on = state, list(objects)
            return state
        self._outcome = Draft()
        return []

    def _locks(self, state: list[Action]) -> Iterator[bytes]:
        """The lock files beside the files to restore. Git would rename its lock over the restored file."""
        for action in state:
            lock = self._site.inner(action.from_path) + b".lock"
            if not self._editing.later.get(lock) and self._directory.entry(lock):
                yield self._site.path_of(lock)

    def _report_refs(self, ref_planner: RefPlanner, event_reader: GitEventReader) -> None:
        """Writes the events, notes and failures to report if the atomic actions run."""
        outcome, decisions = self._outcome, ref_planner.decisions
        outcome.git += ref_planner.events(event_reader)
        staying = dict.fromkeys(ref for ref in decisions.staying if ref not in ref_planner.pushed)
        self.context.keeps_commits |= bool(decisions.staying)
        self._report_remotes(ref_planner)
        for each in self._checkouts:
            at_stake = each.at_stake(ref_planner) if each.is_chosen else []
            if each.is_new and not each.goes_back:
                self.context.survivors.add(each.path)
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
        failures = dict(decisions.failures)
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
                ref, _ = decisions.rescues[os.fsencode(event["ref"])]
                reason = f"later work holds this name; `{event['command']}` gives you the dropped commits"
                if self.context.around.fork:
                    # git refuses to merge over the adopted files while they are uncommitted.
                    reason = (
                        "later work holds this name; once you have committed the adopted files, "
                        f"`{event['command']}` joins the fork's commits to it"
                    )
                outcome.left += [Problem(self._site.path_of(ref), Code.NAME_TAKEN, reason)] * (
                    ref not in ref_planner.pushed
                )

    def _report_remotes(self, ref_planner: RefPlanner) -> None:
        outcome, decisions = self._outcome, ref_planner.decisions
        for ref in decisions.staying:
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
            ref for ref in decisions.update.values if ref.startswith(pushes.TRACKING) and not now.get(ref)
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
