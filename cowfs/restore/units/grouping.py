"""Groups a restore's net changes by the repository or database that they belong to, and plans each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from stat import S_IFDIR, S_IFREG

from cowfs import units
from cowfs.history.net_changes import Delta, Side
from cowfs.history.unit_locations import ChangeSite, Markers
from cowfs.restore.plan import Action, Draft
from cowfs.restore.problems import Problem
from cowfs.restore.units.git import outside
from cowfs.restore.units.git.repository import Repository
from cowfs.restore.units.unit import PlanContext, Unit
from cowfs.restore.units.whole import UnitLocation, WholeUnit
from cowfs.store.records import Change, Place


def plan_units(
    context: PlanContext, deltas: Sequence[Delta], kept: Callable[[], list[Change]], plan: Draft
) -> tuple[list[Unit], list[Action], Sequence[Delta]]:
    """The units that `deltas` touch, the actions for them, and the deltas that belong to none."""
    grouping = _UnitGrouping(context)
    chosen = grouping.asked_for(deltas)
    actions: list[Action] = []
    if chosen:
        grouping.distribute(kept(), attrgetter("kept"))
        if any(unit.kept or any(delta.other_edits for delta in unit.deltas) for unit in chosen):
            grouping.distribute(context.around.changes, attrgetter("ours"))
    for unit, inside in chosen.items():
        actions += unit.plan(inside, plan)
    if deltas or context.around.turns:
        outside.report_outside_commits(context, plan)
    if not chosen:
        return [], [], deltas
    loose = [d for d in deltas if d not in grouping.owners and not outside.leads_to_survivor(context, d)]
    for unit, inside in chosen.items():
        if isinstance(unit, Repository):
            loose += unit.copies_of_objects(inside)
    return list(chosen), actions, loose


def without_split_units(
    units: Sequence[Unit], actions: list[Action], problems: Sequence[Problem], plan: Draft
) -> list[Action]:
    """The actions that remain after dropping every unit in which some action has a problem."""
    troubled = {each.path for each in problems}
    dropped: set[Action] = set()
    for unit in units if troubled else ():
        if unit.atomic_actions and any(
            action.path in troubled for action in (*unit.atomic_actions, *unit.relies_on)
        ):
            dropped.update(unit.atomic_actions)
            unit.give_up(plan)
    return [action for action in actions if action not in dropped] if dropped else actions


class _UnitGrouping:
    """Assigns each net change to the unit that owns its file."""

    def __init__(self, context: PlanContext) -> None:
        self._context = context
        self._survey = survey = context.survey
        self._tops: dict[ChangeSite, Unit] = {}
        self._file_groups: dict[ChangeSite, dict[UnitLocation, WholeUnit]] = {}
        self.owners: dict[Delta, Unit] = {}
        for site in survey.sites:
            markers = survey.markers(site)
            for delta in site.deltas:
                for side in (delta.old, delta.new):
                    if side and survey.site(side.place[0]) is site:
                        self._assign(delta, side, self._unit_of(site, markers, delta, side))
        for delta, unit in self.owners.items():
            unit.deltas.append(delta)
        self.units = list(dict.fromkeys(self.owners.values()))
        for unit in self.units:
            unit.deltas.sort(key=lambda delta: delta.path)
            self._follow(unit)

    def _unit_of(self, site: ChangeSite, markers: Markers, delta: Delta, side: Side) -> Unit | None:
        name, version = side.place[1], side.version
        if version.kind == S_IFREG and (site.top is None or site.top.kind is units.GIT):
            for kind in units.kinds_for_file(name, version.meta.size):
                if main := kind.main_file(markers, name):
                    return self._file_group(UnitLocation(kind, site, main))
        # A unit's top directory is created and deleted with the unit. Renaming it moves the unit whole, so a
        # rename needs no special care.
        own = site.children.get(name) if version.kind == S_IFDIR and delta.kind != "renamed" else None
        top = own if own and own.kind else site.top
        if top and top.kind and top not in self._tops:
            is_git = top.kind is units.GIT
            self._tops[top] = (
                Repository(self._context, top)
                if is_git
                else WholeUnit(self._context, UnitLocation(top.kind, top))
            )
        return self._tops[top] if top else None

    def _file_group(self, part: UnitLocation, whole: WholeUnit | None = None) -> WholeUnit:
        """The unit for a database that consists of several files in one directory."""
        groups = self._file_groups.setdefault(part.site, {})
        if part not in groups:
            groups[part] = whole or WholeUnit(self._context, part)
            if whole:
                whole.parts.append(part)
        return groups[part]

    def _assign(self, delta: Delta, side: Side, unit: Unit | None) -> None:
        other = self.owners.get(delta)
        if isinstance(unit, WholeUnit) and isinstance(other, WholeUnit) and unit is not other:
            self._join(other, unit)
        elif unit and (other is None or side is delta.old):
            self.owners[delta] = unit

    def _join(self, one: WholeUnit, other: WholeUnit) -> None:
        """Merges two units after a file was moved between them, since neither can then be restored alone."""
        one.parts += other.parts
        for part in other.parts:
            if part.main:
                self._file_groups[part.site][part] = one
            else:
                self._tops[part.site] = one
        self.owners.update([(delta, one) for delta, unit in self.owners.items() if unit is other])

    def _follow(self, unit: Unit) -> None:
        """Follows a one-file database that was renamed since, so that the logs at its new name count too."""
        if isinstance(unit, WholeUnit) and len(unit.deltas) == 1 and (new := unit.deltas[0].new):
            entry, _ = self._context.conflict_check(Draft()).find(new)
            directory = self._survey.directory_oid(entry.parent) if entry else 0
            if entry and directory and unit.parts[0].main and entry.node.kind == S_IFREG:
                part = UnitLocation(unit.parts[0].kind, self._survey.site(directory), entry.name)
                if part not in unit.parts and not unit.parts[0].holds(part.site, part.main):
                    unit.has_moved = self._file_group(part, unit) is unit

    def _units_at(self, place: Place) -> Iterator[Unit]:
        site = self._survey.site(place[0])
        if site.top in self._tops:
            yield self._tops[site.top]
        yield from (
            whole for part, whole in self._file_groups.get(site, {}).items() if part.holds(site, place[1])
        )

    def distribute(self, changes: Sequence[Change], list_of: Callable[[Unit], list[Change]]) -> None:
        """Appends to each unit's list all the changes of every file that was ever in that unit."""
        visitors: dict[int, set[Unit]] = {}
        for change in changes:
            for place in self._survey.places(change):
                for unit in self._units_at(place):
                    visitors.setdefault(change.oid, set()).add(unit)
        for change in changes:
            for unit in visitors.get(change.oid, ()):
                list_of(unit).append(change)

    def asked_for(self, deltas: Iterable[Delta]) -> dict[Unit, list[Delta]]:
        """The units that the request selects. Submodules come before the repository that holds them."""
        chosen: dict[Unit, list[Delta]] = {}
        for delta in deltas:
            if unit := self.owners.get(delta):
                chosen.setdefault(unit, []).append(delta)
        for unit in self.units:
            if unit.is_named():
                chosen.setdefault(unit, [])
        return dict(sorted(chosen.items(), key=lambda item: item[0].path, reverse=True))
