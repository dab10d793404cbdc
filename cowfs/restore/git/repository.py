"""One repository in a plan. Its refs are judged one by one, and then written as one unit."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from stat import S_IFDIR

from cowfs.git import config
from cowfs.git.editing import writes_for
from cowfs.git.files import Unknown
from cowfs.git.graph import Graph
from cowfs.git.layout import Role, is_shared, log_path, ref_of_log, role_of, split_worktree
from cowfs.git.objects import is_intact
from cowfs.git.refs import PACKED, STASH, Refs
from cowfs.history.deltas import Delta
from cowfs.history.gitevents import Narrator, short_name
from cowfs.history.gitviews import GitDirectory, Timeline, View
from cowfs.history.reader import is_under
from cowfs.history.sites import Site
from cowfs.restore.git import outside
from cowfs.restore.git.checkouts import Checkout
from cowfs.restore.git.files import Editing
from cowfs.restore.git.objects import Stock
from cowfs.restore.git.refs import Tribunal, Verdicts
from cowfs.restore.plan import Action, Plan
from cowfs.restore.unit import Bench, Unit

_LEFT_ALONE = "the repository is left as it is"
_NAMES_LISTED = 5
_TEXT_CATALOGUES = (b"shallow", b"info/grafts", b"/alternates", b"/packs", b"-chain")


class Repository(Unit):
    def __init__(self, bench: Bench, site: Site) -> None:
        super().__init__(bench, site.path)
        self._site = site
        self._directory = GitDirectory(bench.reader, bench.survey, site)
        self._tops: list[bytes] = [b""]  # what was asked for
        self._outcome = Plan()  # what to report if `bound` goes ahead

    def named(self) -> list[bytes]:
        return [self._site.inner(path) for path in self.bench.around.paths if is_under(path, [self.path])]

    @cached_property
    def _editing(self) -> Editing:
        return Editing(self.bench, self._directory, self.deltas)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._directory, self.deltas, self.ours, self.kept)

    def _checkouts(self) -> list[Checkout]:
        prefixes = {
            *self._timeline.now.worktrees(),
            *(split_worktree(path)[0] for path in self._editing.earlier),
        }
        return [
            Checkout(self.bench, self._directory, self._timeline, self._editing, each) for each in prefixes
        ]

    def plan(self, chosen: Sequence[Delta], plan: Plan) -> list[Action]:
        if not any(delta.kind for delta in self.deltas):
            return []
        directory = self._directory
        if not directory.entry(b"HEAD") and not directory.entry(b"objects"):
            return self._bring_back_whole(plan)
        if self._editing.earlier.get(b"objects", True) is None is self._editing.earlier.get(b"HEAD", True):
            return self._remove_whole(plan)
        if len({b"sha256" in self._config(files) for files in self._before_and_now()}) > 1 and self.kept:
            plan.failures.append(
                (self.path, f"{_LEFT_ALONE}: one with another hash function has taken its place")
            )
            return []
        if self.bench.around.paths and not is_under(self.path, self.bench.around.paths):
            sides = directory.sides(chosen, after=False)
            self._tops = [*self.named(), *sides]
        return self._take_back_ref_by_ref(plan)

    def _before_and_now(self) -> tuple[View, View]:
        return View(self._directory, self._editing.earlier), View(self._directory, {})

    @staticmethod
    def _config(files: View) -> bytes:
        with contextlib.suppress(Unknown):
            return files.read(b"config") or b""
        return b""

    def _tell_of_whole(self, exists: bool) -> None:
        self._outcome.git.append(Narrator(self._site, Graph(lambda _: None), True).whole(exists))

    def _bring_back_whole(self, plan: Plan) -> list[Action]:
        """Whatever can be had of a deleted repository is better than none, so nothing binds these."""
        gone = self._editing.later.get(b"objects", True) is None
        if not gone:
            plan.notes.append((self.path, f"{_LEFT_ALONE}: later work has removed it"))
            return []
        deltas: Sequence[Delta] = self.deltas
        if (
            self.kept
            and self.ours
            and self.kept[0].seq < self.ours[-1].seq
            and not self._timeline.is_undisturbed
        ):
            deltas = self.bench.reader.net([change for change in self.ours if change.seq > self.kept[-1].seq])
            plan.left.append(
                (self.path, "it comes back as it was when it was deleted, with others' work in it")
            )
        judge = self.bench.judge(plan)
        self._tell_of_whole(exists=True)
        found = (
            judge.judge(delta, bool(delta.interludes) or self.bench.options.force)
            for delta in deltas
            if delta.kind
        )
        return [action for action in found if action]

    def _remove_whole(self, plan: Plan) -> list[Action]:
        checkouts = self._checkouts()
        is_needed = any(is_under(path, [self.path]) for path in self.bench.survivors)
        if (
            is_needed
            or not self._timeline.is_undisturbed
            or any(each.index_has_moved() for each in checkouts)
        ):
            plan.notes.append((self.path, f"{_LEFT_ALONE}: later work has moved its refs, HEAD or index"))
        elif elsewhere := [each.lies_outside for each in checkouts if each.is_in_use_outside]:
            plan.left.append(
                (self.path, f"{_LEFT_ALONE}: its worktree {elsewhere[0]} lies outside the workspace")
            )
        else:
            by_role = dict(self._editing.by_role)
            settings = self._settings(by_role.pop(Role.SETTING, []), plan)
            self._tell_of_whole(exists=False)
            state = self._editing.force(delta for pairs in by_role.values() for _, delta in pairs)
            return self._bind([*state, *settings], plan)
        self.bench.survivors.update(self._site.path_of(each.prefix).rstrip(b"/") for each in checkouts)
        return []

    # A repository that was there before, and still is

    def _is_asked_for(self, path: bytes) -> bool:
        return is_under(path, self._tops)

    def _is_chosen(self, ref: bytes) -> bool:
        if self._is_asked_for(ref) or (ref == STASH and self._is_asked_for(log_path(ref))):
            return True
        worktree = split_worktree(ref)[0]
        if any(top.startswith(worktree + b"reftable") for top in self._tops):
            return True
        packed = [
            (refs.packed or {}).get(ref) for run in self._timeline.runs for refs in (run.before, run.after)
        ]
        return PACKED in self._tops and len(set(packed)) > 1

    def _take_back_ref_by_ref(self, plan: Plan) -> list[Action]:
        editing, timeline = self._editing, self._timeline
        is_interleaved = len(timeline.runs) > 1
        stock = Stock(
            self._directory, editing, [*(self.ours if is_interleaved else ()), *self.kept], timeline.now
        )
        plan.failures += editing.findings.failures
        editing.findings.failures.clear()
        if stock.stay_intact:
            plan.notes.append((self.path, "its objects stay intact, though they were damaged then"))
        catalogues = self._catalogues(stock)
        earlier = self._directory.sides(catalogues, after=False)
        stock.cut_history_at(earlier.get(b"shallow", self._directory.present(b"shallow")))
        tribunal = Tribunal(timeline, stock, self._is_chosen)
        checkouts = self._judge_checkouts(tribunal, stock)
        held = {each.branch for each in checkouts if not each.goes_back}
        verdicts = tribunal.decide(
            lambda ref: ref in held or any(each.owns(ref) and not each.goes_back for each in checkouts)
        )
        taken = {delta for each in checkouts if each.is_new or each.was_removed for delta in each.deltas}
        is_exact = self._can_go_back_exactly(verdicts, tribunal, checkouts)
        state = self._refs_as_files(taken) if is_exact else self._refs_rewritten(verdicts, checkouts, taken)
        for checkout in checkouts:
            actions = editing.force(checkout.deltas if checkout.goes_back else ())
            for action in actions:
                action.empties = action.removes and action.file_kind == S_IFDIR
            state += actions
        others = [*editing.by_role[Role.OTHER], *editing.by_role[Role.LOCK]]
        loose = editing.if_as_left(
            delta for path, delta in others if self._is_asked_for(path) and delta not in taken
        )
        self._outcome.git += tribunal.events(Narrator(self._site, stock.graph, True))
        self._sum_up(verdicts, tribunal, checkouts)
        state = self._bind([*state, *editing.force(catalogues)], plan, stock.actions)
        return [*state, *loose, *stock.actions, *self._settings_that_fit(is_exact, taken, plan)]

    def _catalogues(self, stock: Stock) -> list[Delta]:
        """They go back all together, where no later work depends on them. Otherwise only lost ones do."""
        pairs = [
            (path, delta) for path, delta in self._editing.by_role[Role.CATALOGUE] if self._is_asked_for(path)
        ]
        is_quiet = not stock.was_pruned and all(self._editing.is_as_left(delta) for _, delta in pairs)
        if pairs and is_quiet and self._tops == [b""] and self._timeline.is_undisturbed:
            return [delta for _, delta in pairs]
        now = View(self._directory, {})
        return [
            delta
            for path, delta in pairs
            if self._editing.is_as_left(delta)
            and (
                delta.kind == "deleted" and path.endswith(_TEXT_CATALOGUES[:3])
                if path.endswith(_TEXT_CATALOGUES)
                else delta.kind == "modified" and not stock.was_pruned and not is_intact(now, path)
            )
        ]

    def _judge_checkouts(self, tribunal: Tribunal, stock: Stock) -> list[Checkout]:
        checkouts = self._checkouts()
        for each in checkouts:
            own = [*each.paths, each.head, *filter(tribunal.wanted.__contains__, [each.branch or b""])]
            if any(map(self._is_chosen, own)):
                returns_to = [
                    ref
                    for ref in each.branches(tribunal)
                    if ref != each.branch or each.head not in tribunal.wanted
                ]
                if self._tops != [b""]:
                    self._tops += [*returns_to, *filter(each.owns, (*self._timeline.moves, each.head))]
                each.goes_back = not each.is_in_use_outside and each.is_free(tribunal, stock)
        held = {each.branch for each in checkouts if not each.goes_back} & tribunal.wanted.keys()
        for each in checkouts:
            each.goes_back &= held.isdisjoint(each.branches(tribunal))
        return checkouts

    def _storage(self, taken: set[Delta]) -> Iterator[tuple[bytes, Delta]]:
        for role in (Role.REF, Role.LOG):
            yield from ((path, delta) for path, delta in self._editing.by_role[role] if delta not in taken)

    def _can_go_back_exactly(self, verdicts: Verdicts, tribunal: Tribunal, checkouts: list[Checkout]) -> bool:
        """Whether putting the old files back gives just the refs and logs that were decided on."""
        storage = list(self._storage(set()))
        staying = [each for each in checkouts if not each.goes_back]
        if self._tops != [b""] or verdicts.staying or verdicts.failures:
            return False
        if any(
            each.owns(ref_of_log(path))
            for each in staying
            for path, _ in storage
            if path != PACKED and b"refs" not in path
        ):
            return False
        if not all(self._editing.is_as_left(delta) for _, delta in storage):
            return False
        now, update = self._timeline.now, verdicts.update
        then = Refs(
            View(self._directory, self._directory.sides((delta for _, delta in storage), after=False)), now
        )
        refs = {
            *self._timeline.moves,
            *(ref for path, _ in storage for ref in (path, ref_of_log(path)) if is_shared(ref)),
        }
        refs.update((then.packed or {}).keys() ^ (now.packed or {}).keys())
        logged = {ref for run in self._timeline.runs for ref in run.logged}
        return all(then.get(ref) == update.values.get(ref, now.get(ref)) for ref in refs) and all(
            {entry.new for entry in then.log(ref) or ()}
            == {entry.new for entry in update.logs.get(ref, now.log(ref)) or ()}
            for ref in logged
        )

    def _refs_as_files(self, taken: set[Delta]) -> list[Action]:
        return self._editing.force(delta for _, delta in self._storage(taken))

    def _refs_rewritten(
        self, verdicts: Verdicts, checkouts: list[Checkout], taken: set[Delta]
    ) -> list[Action]:
        editing, update = self._editing, verdicts.update
        whole = [each for each in checkouts if each.is_new or each.was_removed]
        for changes in (update.values, update.logs):
            for ref in [ref for ref in changes if any(each.owns(ref) for each in whole)]:
                del changes[ref]
        try:
            writes = writes_for(self._timeline.now, update, editing.can_write)
        except (Unknown, ValueError, OverflowError):
            editing.findings.failures.append((self.path, "its refs are in a state that cannot be edited"))
            return []
        # Git needs `refs/` itself, and a mode is no part of any ref's value.
        mended = [
            delta
            for path, delta in self._storage(taken)
            if self._is_asked_for(path)
            and path not in writes
            and (delta.kind == "metadata" or (delta.kind == "deleted" and split_worktree(path)[1] == b"refs"))
        ]
        return [
            *(each for path, data in writes.items() for each in editing.write(path, data)),
            *editing.if_as_left(mended),
        ]

    def _settings(self, pairs: Sequence[tuple[bytes, Delta]], plan: Plan) -> list[Action]:
        """Files like any other, except that git's own edits to `config` are merged."""
        actions = []
        judge = self.bench.judge(plan, self.bench.options.merge)
        for path, delta in pairs:
            if (
                path == b"config"
                and delta.old
                and delta.new
                and not delta.interludes
                and not self._editing.is_as_left(delta)
            ):
                old, new = (
                    self._config(View(self._directory, {path: s.version})) for s in (delta.old, delta.new)
                )
                present = self._config(View(self._directory, {}))
                if old and new and present and (merged := config.merge(new, present, old)) is not None:
                    actions += self._editing.write(path, merged) if merged != present else []
                    continue
            actions += filter(None, [judge.judge(delta, self.bench.options.force)])
        return actions

    def _settings_that_fit(self, is_exact: bool, taken: set[Delta], plan: Plan) -> list[Action]:
        pairs = [
            pair
            for pair in self._editing.by_role[Role.SETTING]
            if self._is_asked_for(pair[0]) and pair[1] not in taken
        ]
        if self._editing.later.get(b"HEAD", True) is None and self._directory.entry(b"HEAD"):
            # The work deleted the repository, and this one was made in its place.
            return self._editing.if_as_left(delta for _, delta in pairs)
        if not is_exact and bool(self._timeline.before.stack()) != bool(self._timeline.now.stack()):
            pairs = [pair for pair in pairs if pair[0] != b"config"]  # It names the format of the refs.
        return self._settings(pairs, plan)

    def _bind(self, state: list[Action], plan: Plan, objects: Sequence[Action] = ()) -> list[Action]:
        failures = self._editing.findings.failures or self.bench.lost_contents(state)
        if failures:
            plan.failures += [*failures, (self.path, f"{_LEFT_ALONE}: part of its earlier state is lost")]
        elif locks := [] if self.bench.options.force else list(self._locks(state)):
            reason = "git is at work there, or crashed: wait for it, or remove this file"
            plan.conflicts += [(self._site.path_of(lock), reason) for lock in locks]
            plan.ruled_out += [
                (self._site.path_of(lock), way) for lock in locks for way in ("force", "merge")
            ]
        else:
            self.bound, self.relies_on = state, list(objects)
            return state
        self._outcome = Plan()
        return []

    def _locks(self, state: list[Action]) -> Iterator[bytes]:
        """A git that holds one would rename it over what we restore."""
        made = self._editing.later
        for action in state:
            lock = self._site.inner(action.from_path) + b".lock"
            if role_of(lock) is Role.LOCK and not made.get(lock) and self._directory.entry(lock):
                yield lock

    def _sum_up(self, verdicts: Verdicts, tribunal: Tribunal, checkouts: list[Checkout]) -> None:
        outcome, staying = self._outcome, dict.fromkeys(verdicts.staying)
        for each in checkouts:
            at_stake = each.at_stake(tribunal) if any(map(self._is_chosen, (*each.paths, each.head))) else []
            where = f"the worktree {each.lies_outside} lies outside the workspace"
            path = self._site.path_of(each.prefix).rstrip(b"/")
            if each.is_new and not each.goes_back:
                self.bench.survivors.add(path)
            if at_stake and each.is_in_use_outside:
                outcome.left.append((path, f"{where}, so its files, HEAD, branch and index stay as they are"))
                staying = {ref: None for ref in staying if ref not in at_stake}
            elif (
                each.goes_back
                and each.was_removed
                and each.lies_outside
                and outside.is_gone(each.lies_outside)
            ):
                outcome.left.append((path, f"{where}, so its files stay deleted"))
            elif each.index_is_lost:
                outcome.failures.append((path + b"/index", "cannot go back: git has pruned what was staged"))
            elif not each.goes_back:
                staying.update(dict.fromkeys(at_stake))
        outcome.failures += [
            (self._site.path_of(ref), reason) for ref, reason in dict.fromkeys(verdicts.failures)
        ]
        if names := [short_name(ref) for ref in staying if ref not in dict(verdicts.failures)]:
            more = f" and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
            listed = ", ".join(names[:_NAMES_LISTED]) + more
            outcome.notes.append(
                (self.path, f"these stay as they are, as later work builds on them: {listed}")
            )
        for event in outcome.git:
            if event["kind"] == "rescued":
                ref, _ = verdicts.rescues[os.fsencode(event["ref"])]
                reason = f"later work holds this name; `{event['command']}` gives you the dropped commits"
                outcome.left.append((self._site.path_of(ref), reason))

    def give_up(self, plan: Plan) -> None:
        super().give_up(plan)
        self._outcome = Plan()
        plan.notes.append((self.path, f"{_LEFT_ALONE}: its refs and index go back only together"))

    def report(self, plan: Plan) -> None:
        plan.git += self._outcome.git
        plan.failures += self._outcome.failures
        plan.left += self._outcome.left
        plan.notes += self._outcome.notes
